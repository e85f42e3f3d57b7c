//! The transport between rank 0 and each other rank.
//!
//! MPI's calls have no deadline. So each side sends heartbeats, which are empty messages, and ends
//! the job if those of the other side stop.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, MatchedReceiveVec, Source};
use parking_lot::Mutex;
use strata_core::{Error, Options, Result};

/// The most raw bytes in one message. MPI counts bytes in 31 bits, and a message has a header.
pub const MAX_BYTES: usize = i32::MAX as usize - (1 << 16);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// After a message, the listener polls without a pause for this long, which covers a step.
const SPIN: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
const HOST_NAME_BYTES: usize = 64;
/// The tag of the last message that a rank sends.
const END_TAG: i32 = 1;

/// This rank's connection to its peers, with the threads that send heartbeats and receive.
pub struct Link {
    pub rank: usize,
    pub size: usize,
    /// The host name of each rank.
    hosts: Vec<String>,
    /// For each rank, the heartbeat intervals since we last heard from it. Counting intervals
    /// rather than seconds lets a job go on that was suspended as a whole.
    missed_heartbeats: Vec<AtomicU64>,
    deadline_ms: AtomicU64,
    is_closed: AtomicBool,
    is_monitored: AtomicBool,
    /// The threads that call MPI, which have to end before it is finalized.
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Link {
    /// Exchanges host names with all ranks, and starts the heartbeats.
    pub fn start(on_timeout: fn(Error) -> !) -> Result<Arc<Self>> {
        let world = SimpleCommunicator::world();
        let rank = world.rank() as usize;
        let size = world.size() as usize;
        let mut host = mpi::environment::processor_name().unwrap_or_default().into_bytes();
        host.resize(HOST_NAME_BYTES, b' ');
        let mut hosts = vec![0_u8; size * HOST_NAME_BYTES];
        world.all_gather_into(&host[..], &mut hosts[..]);
        let link = Arc::new(Self {
            rank,
            size,
            hosts: hosts
                .chunks(HOST_NAME_BYTES)
                .map(|x| String::from_utf8_lossy(x).trim().into())
                .collect(),
            missed_heartbeats: (0..size).map(|_| 0.into()).collect(),
            deadline_ms: 0.into(),
            is_closed: false.into(),
            is_monitored: true.into(),
            threads: Mutex::default(),
        });
        link.set_deadline(Options::default().deadline);
        link.repeat(|link| {
            link.peers().for_each(|peer| link.send(peer, &[]));
            thread::sleep(HEARTBEAT_INTERVAL);
        })?;
        // The monitor makes no call to MPI, so it can go on while that is finalized.
        let monitored = link.clone();
        spawn(move || monitored.monitor(on_timeout))?;
        Ok(link)
    }

    /// Returns the name of a rank in messages.
    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.hosts[rank])
    }

    pub fn set_deadline(&self, deadline: Duration) {
        self.deadline_ms.store(deadline.as_millis().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub fn deadline(&self) -> Duration {
        Duration::from_millis(self.deadline_ms.load(Relaxed))
    }

    /// Returns the ranks that this one talks to. All traffic passes through rank 0.
    pub fn peers(&self) -> std::ops::Range<usize> {
        if self.rank == 0 { 1..self.size } else { 0..1 }
    }

    /// Sends a message, or drops it if the link is closed.
    pub fn send(&self, rank: usize, message: &[u8]) {
        if !self.is_closed.load(Relaxed) {
            SimpleCommunicator::world().process_at_rank(rank as i32).send(message);
        }
    }

    /// Hands each message that is not a heartbeat to `deliver`, on a thread of its own.
    pub fn listen(self: &Arc<Self>, deliver: impl Fn(Vec<u8>) + Send + 'static) -> Result<()> {
        let mut latest = Instant::now();
        self.repeat(move |link| {
            let world = SimpleCommunicator::world();
            let Some(probed) = world.any_process().immediate_matched_probe() else {
                return if latest.elapsed() < SPIN {
                    thread::yield_now()
                } else {
                    thread::sleep(POLL_INTERVAL)
                };
            };
            let (message, status) = probed.matched_receive_vec::<u8>();
            link.missed_heartbeats[status.source_rank() as usize].store(0, Relaxed);
            if !message.is_empty() {
                latest = Instant::now();
                deliver(message);
            }
        })
    }

    /// Ends the threads that call MPI. Every rank has to call it.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(|thread| drop(thread.join()));
        // MPI may not be finalized while a heartbeat is in flight, so each side marks its end.
        let world = SimpleCommunicator::world();
        let peers = || self.peers().map(|peer| world.process_at_rank(peer as i32));
        peers().for_each(|peer| peer.send_with_tag(&0_u8, END_TAG));
        peers().for_each(|peer| while peer.receive_vec::<u8>().1.tag() != END_TAG {});
    }

    /// Stops watching for heartbeats, once MPI has been finalized.
    pub fn stop_monitor(&self) {
        self.is_monitored.store(false, Relaxed);
    }

    /// Runs `work` over and over on a new thread, until the link is closed.
    fn repeat(self: &Arc<Self>, mut work: impl FnMut(&Self) + Send + 'static) -> Result<()> {
        let link = self.clone();
        let thread = spawn(move || {
            while !link.is_closed.load(Relaxed) {
                work(&link);
            }
        })?;
        self.threads.lock().push(thread);
        Ok(())
    }

    /// Calls `on_timeout` if a peer stays silent for the deadline.
    fn monitor(&self, on_timeout: fn(Error) -> !) {
        loop {
            thread::sleep(HEARTBEAT_INTERVAL);
            if !self.is_monitored.load(Relaxed) {
                return;
            }
            let waited = self.deadline();
            for peer in self.peers() {
                let missed = self.missed_heartbeats[peer].fetch_add(1, Relaxed) + 1;
                if HEARTBEAT_INTERVAL.as_millis() * u128::from(missed) > waited.as_millis() {
                    on_timeout(Error::Timeout { device: self.name(peer), waited });
                }
            }
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().spawn(work);
    thread.map_err(|error| Error::Internal(format!("cannot start a thread for MPI: {error}")))
}
