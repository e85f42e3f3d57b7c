//! Devices on several machines, in one job under `mpirun`.
//!
//! Every rank starts with [`MpiWorld::join`]. Rank 0 then calls [`MpiWorld::open`], which gives a
//! group with one device of each rank, and uses it like any other. The other ranks call
//! [`MpiWorld::serve`], and need no model file.
//!
//! A call to another rank's device starts in `remote`, is encoded by `message`, travels over the
//! `link`, and is carried out by `worker`.

mod link;
mod message;
mod remote;
mod worker;

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use mpi::Threading;
use mpi::environment::Universe;
use parking_lot::Mutex;
use strata_core::{Device, Error, Group, Options, Result};

use link::Link;
use message::OpenRequest;
use remote::{RemoteDevice, RpcClient};

/// A launcher sets one of these environment variables.
const LAUNCHER_VARIABLES: [&str; 3] = ["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"];

/// This process's membership of an MPI job.
pub struct MpiWorld {
    /// Dropping the universe finalizes MPI, which waits for every rank and so must be asked for.
    universe: Mutex<Option<ManuallyDrop<Universe>>>,
    link: Arc<Link>,
    /// Only rank 0 has a client.
    client: Option<Arc<RpcClient>>,
}

impl MpiWorld {
    /// Starts MPI. Returns `None`, and starts nothing, if no launcher started this process.
    ///
    /// `on_timeout` is called on another thread when a rank has been silent for the deadline. It
    /// has to end the process, since a call into MPI cannot be interrupted.
    pub fn join(on_timeout: fn(Error) -> !) -> Result<Option<Self>> {
        if LAUNCHER_VARIABLES.iter().all(|name| std::env::var_os(name).is_none()) {
            return Ok(None);
        }
        let (universe, threading) = mpi::initialize_with_threading(Threading::Multiple)
            .ok_or_else(|| Error::Input("this process has already started MPI".into()))?;
        if threading != Threading::Multiple {
            let problem = "this MPI lacks MPI_THREAD_MULTIPLE; use MPICH or Open MPI";
            return Err(Error::Unsupported(problem.into()));
        }
        let universe = Mutex::new(Some(ManuallyDrop::new(universe)));
        let link = Link::start(on_timeout)?;
        let client = (link.rank == 0).then(|| RpcClient::start(&link)).transpose()?;
        Ok(Some(Self { universe, link, client }))
    }

    /// Returns this process's rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.link.rank
    }

    /// Returns the number of ranks in the job.
    pub fn size(&self) -> usize {
        self.link.size
    }

    /// Opens a device on each rank, and returns them as one group. Only rank 0 may call it, and
    /// each call replaces the devices of the last.
    ///
    /// `devices` is a list as `--device` takes it, with one entry for each rank or one for all.
    /// `deadline` is also how long a rank may be silent from now on.
    pub fn open(
        &self,
        backend: Option<&str>,
        devices: Option<&str>,
        threads: Option<usize>,
        deadline: Option<Duration>,
    ) -> Result<Arc<dyn Device>> {
        let Some(client) = &self.client else {
            return Err(Error::Input("only rank 0 opens devices; the others call `serve`".into()));
        };
        let ranks = self.size();
        let list = devices.unwrap_or("0");
        let entries = Vec::from_iter(list.split(','));
        if ![1, ranks].contains(&entries.len()) {
            let needs = format!("{ranks} ranks take one device for each, or one for all");
            return Err(Error::Input(format!("{needs}; found {list}")));
        }
        let deadline = deadline.unwrap_or_else(|| Options::default().deadline);
        self.link.set_deadline(deadline);
        let request = |rank: usize| OpenRequest {
            backend: backend.map(String::from),
            device: entries[rank % entries.len()].into(),
            threads,
            deadline,
        };
        let mut devices = vec![worker::open_local(&request(0))?];
        for rank in 1..ranks {
            devices.push(Arc::new(RemoteDevice::open(client, rank, request(rank))?));
        }
        Group::of(devices, deadline)
    }

    /// Carries out the calls of rank 0 until that finalizes. Every other rank has to call it right
    /// after joining.
    pub fn serve(&self) -> Result<()> {
        if self.rank() == 0 {
            return Err(Error::Input("rank 0 does not serve; it calls `open`".into()));
        }
        worker::serve(&self.link)
    }

    /// Ends the job in order. Every rank has to call it, on the thread that joined.
    ///
    /// After a device has failed, exit without it: a rank may be stuck, and the launcher ends all
    /// ranks when one exits without finalizing.
    pub fn finalize(&self) {
        let Some(universe) = self.universe.lock().take() else { return };
        if let Some(client) = &self.client {
            client.stop_workers();
        }
        self.link.close();
        drop(ManuallyDrop::into_inner(universe));
        self.link.stop_monitor();
    }
}
