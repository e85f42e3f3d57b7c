//! Messages between rank 0 and each other rank, and the watch that they keep on one another.
//!
//! MPI's calls have no deadline. So each side sends a pulse, and ends the job if the other's stops.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, MatchedReceiveVec, Source};
use strata_core::Options;

use crate::io::console::note;

/// MPI counts bytes in 31 bits, and a message has a heading.
pub const MAX_BYTES: usize = i32::MAX as usize - (1 << 16);
const PULSE: Duration = Duration::from_millis(200);
/// After a message, the next is looked for without a pause for this long, which covers a step.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_millis(1);
const HOST_BYTES: usize = 64;

pub struct Link {
    pub rank: usize,
    pub size: usize,
    hosts: Vec<String>,
    /// For each rank, the pulses of our own since we last heard from it. Counting pulses rather
    /// than seconds lets a job go on that was suspended as a whole.
    silences: Vec<AtomicU64>,
    deadline_ms: AtomicU64,
    is_closed: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Link {
    pub fn new() -> Arc<Self> {
        let world = SimpleCommunicator::world();
        let (rank, size) = (world.rank() as usize, world.size() as usize);
        let mut host = mpi::environment::processor_name().unwrap_or_default().into_bytes();
        host.resize(HOST_BYTES, b' ');
        let mut hosts = vec![0_u8; size * HOST_BYTES];
        world.all_gather_into(&host[..], &mut hosts[..]);
        let link = Arc::new(Self {
            rank,
            size,
            hosts: hosts
                .chunks(HOST_BYTES)
                .map(|x| String::from_utf8_lossy(x).trim().into())
                .collect(),
            silences: (0..size).map(|_| 0.into()).collect(),
            deadline_ms: 0.into(),
            is_closed: false.into(),
            threads: Mutex::default(),
        });
        link.set_deadline(Options::default().deadline);
        link.repeat(|link| {
            link.peers().for_each(|peer| link.send(peer, &[]));
            thread::sleep(PULSE);
        });
        // It makes no call to MPI, and goes on while that shuts down.
        let watcher = link.clone();
        thread::spawn(move || watcher.watch());
        link
    }

    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.hosts[rank])
    }

    pub fn set_deadline(&self, deadline: Duration) {
        self.deadline_ms.store(deadline.as_millis().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub fn deadline(&self) -> Duration {
        Duration::from_millis(self.deadline_ms.load(Relaxed))
    }

    pub fn peers(&self) -> std::ops::Range<usize> {
        if self.rank == 0 { 1..self.size } else { 0..1 }
    }

    pub fn send(&self, rank: usize, message: &[u8]) {
        if !self.is_closed.load(Relaxed) {
            SimpleCommunicator::world().process_at_rank(rank as i32).send(message);
        }
    }

    /// Hands each message that is not a pulse to `deliver`, on a thread of its own.
    pub fn listen(self: &Arc<Self>, deliver: impl Fn(Vec<u8>) + Send + 'static) {
        let mut latest = Instant::now();
        self.repeat(move |link| {
            let world = SimpleCommunicator::world();
            let Some(probed) = world.any_process().immediate_matched_probe() else {
                return if latest.elapsed() < SPIN {
                    thread::yield_now()
                } else {
                    thread::sleep(NAP)
                };
            };
            let (message, status) = probed.matched_receive_vec::<u8>();
            link.silences[status.source_rank() as usize].store(0, Relaxed);
            if !message.is_empty() {
                latest = Instant::now();
                deliver(message);
            }
        });
    }

    /// Ends the threads that call MPI. Every rank has to come here.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        let threads =
            std::mem::take(&mut *self.threads.lock().unwrap_or_else(PoisonError::into_inner));
        threads.into_iter().for_each(|thread| drop(thread.join()));
        // MPI may not shut down while a last pulse is on its way, so each side marks its end.
        let world = SimpleCommunicator::world();
        let peers = || self.peers().map(|peer| world.process_at_rank(peer as i32));
        peers().for_each(|peer| peer.send_with_tag(&0_u8, 1));
        peers().for_each(|peer| while peer.receive_vec::<u8>().1.tag() != 1 {});
    }

    fn repeat(self: &Arc<Self>, mut work: impl FnMut(&Self) + Send + 'static) {
        let link = self.clone();
        let thread = thread::spawn(move || {
            while !link.is_closed.load(Relaxed) {
                work(&link);
            }
        });
        self.threads.lock().unwrap_or_else(PoisonError::into_inner).push(thread);
    }

    fn watch(&self) {
        loop {
            thread::sleep(PULSE);
            for peer in self.peers() {
                let silence = self.silences[peer].fetch_add(1, Relaxed) + 1;
                if PULSE.as_millis() * u128::from(silence) > self.deadline().as_millis() {
                    let (peer, seconds) = (self.name(peer), self.deadline().as_secs_f32());
                    note(format_args!("error: {peer} gave no answer within {seconds} s"));
                    std::process::exit(1);
                }
            }
        }
    }
}
