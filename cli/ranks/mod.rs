//! One job on several machines, under `mpirun`. Rank 0 runs the command as usual, with a device of
//! each other rank in its group. Those ranks do what their device is told, and need no model file.

mod link;
mod message;
mod remote;
mod serve;

use std::sync::{Arc, OnceLock};

use strata_backends::Selection;
use strata_core::{Device, Group, Options};
use strata_graph::{ErrorKind, RuntimeSettings};

use crate::failure::{Failure, Result};
use link::Link;
use remote::{Caller, Remote};

/// Launchers set one of these. Without a launcher, MPI is not started.
const LAUNCHED: [&str; 3] = ["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"];

static CALLER: OnceLock<Arc<Caller>> = OnceLock::new();

/// Runs `command` on rank 0, and serves it on the others.
pub fn run(command: impl FnOnce() -> Result) -> Result {
    if LAUNCHED.iter().all(|name| std::env::var_os(name).is_none()) {
        return command();
    }
    let started = mpi::initialize_with_threading(mpi::Threading::Multiple);
    let Some((universe, mpi::Threading::Multiple)) = started else {
        return Err(Failure::input("this MPI lacks MPI_THREAD_MULTIPLE; use MPICH or Open MPI"));
    };
    let link = Link::new();
    let result = if link.rank == 0 { lead(&link, command) } else { serve::serve(&link) };
    if matches!(result, Err(Failure::Error(ErrorKind::Failed, _))) {
        // A rank may be stuck, and the launcher ends them all when one leaves without a word.
        std::mem::forget(universe);
    } else {
        link.close();
    }
    result
}

fn lead(link: &Arc<Link>, command: impl FnOnce() -> Result) -> Result {
    let caller = CALLER.get_or_init(|| Caller::start(link));
    let result = command();
    if !matches!(result, Err(Failure::Error(ErrorKind::Failed, _))) {
        caller.dismiss();
    }
    result
}

/// A device of each rank, as one, or `None` where this process is alone. `device` names one for
/// each rank, or one for all of them.
pub fn device(runtime: &RuntimeSettings) -> Result<Option<Arc<dyn Device>>> {
    let Some(caller) = CALLER.get().filter(|caller| caller.link.size > 1) else { return Ok(None) };
    let (ranks, list) = (caller.link.size, runtime.device.as_deref().unwrap_or("0"));
    let entries = Vec::from_iter(list.split(','));
    if ![1, ranks].contains(&entries.len()) {
        let needs = format!("{ranks} ranks take one device for each, or one for all");
        return Err(Failure::input(format!("{needs}; found {list}")));
    }
    let deadline = runtime.deadline().unwrap_or_else(|| Options::default().deadline);
    caller.link.set_deadline(deadline);
    let choice = |rank: usize| message::Choice {
        backend: runtime.backend.clone(),
        device: entries[rank % entries.len()].into(),
        threads: runtime.threads,
        deadline,
    };
    let mut devices = vec![open(&choice(0))?];
    for rank in 1..ranks {
        devices.push(Arc::new(Remote::open(caller, rank, choice(rank))?));
    }
    Ok(Some(Group::of(devices, deadline)?))
}

fn open(choice: &message::Choice) -> strata_core::Result<Arc<dyn Device>> {
    let mut selection =
        Selection::parse(choice.backend.as_deref(), Some(&choice.device), choice.threads)?;
    selection.deadline = Some(choice.deadline);
    strata_backends::open(selection)
}
