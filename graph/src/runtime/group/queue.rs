//! A thread and a queue for each member of a group, and the tracking of which member has stalled.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Device, Error, Readback, Result};

/// How long a thread spins before it sleeps, since waking one takes longer than a small launch.
const SPIN: Duration = Duration::from_micros(200);
/// A deadline that is long enough for an idle device to answer a wait.
const IDLE_CHECK: Duration = Duration::from_millis(100);

/// A call that waits for its turn on a member's thread.
type QueuedCall = Box<dyn FnOnce() + Send>;

/// The threads that run each member's calls in order. A call may wait only for one that was queued
/// earlier, so members cannot deadlock.
pub(super) struct Queues {
    pub shared: Arc<QueueState>,
    calls: Vec<Sender<QueuedCall>>,
    threads: Vec<JoinHandle<()>>,
}

/// The state that the threads share.
pub(super) struct QueueState {
    pub members: Vec<Arc<dyn Device>>,
    pub deadline: Duration,
    /// For each member, whether it waits for others inside its driver, which hides for whom.
    pub is_coupled: Vec<AtomicBool>,
    /// Whether a driver has refused a direct copy.
    pub has_peer_copy_failed: AtomicBool,
    /// For each member, what its thread waits for.
    awaits: Vec<Mutex<Awaited>>,
    /// The first failure. Nothing runs after it, since all later work may depend on it.
    failure: OnceLock<Error>,
}

/// What a member's thread is waiting for.
#[derive(Clone, Copy)]
enum Awaited {
    /// The thread of that member, which may be waiting too.
    Thread(usize),
    /// The queued work of that member's device. By default a thread waits for its own device.
    Device(usize),
}

/// The result of a call that may not have run yet.
pub(super) struct CallFuture<T> {
    shared: Arc<QueueState>,
    member: usize,
    result: Receiver<Result<T>>,
}

impl Queues {
    pub fn start(members: Vec<Arc<dyn Device>>, deadline: Duration) -> Result<Self> {
        let awaits = (0..members.len()).map(|member| Awaited::Device(member).into()).collect();
        let is_coupled = members.iter().map(|_| AtomicBool::new(false)).collect();
        let shared = Arc::new(QueueState {
            members,
            deadline,
            is_coupled,
            has_peer_copy_failed: AtomicBool::new(false),
            awaits,
            failure: OnceLock::new(),
        });
        let mut queues = Self { shared, calls: Vec::new(), threads: Vec::new() };
        for member in 0..queues.shared.members.len() {
            let (sender, calls) = channel::<QueuedCall>();
            let serve = move || {
                while let Ok(call) = receive(&calls, Duration::MAX) {
                    call();
                }
            };
            // Drivers expect a stack as deep as the main thread's.
            let thread = thread::Builder::new().name(format!("strata-queue-{member}"));
            let thread = thread.stack_size(8 << 20).spawn(serve);
            let failed = |error| {
                let message = format!("cannot start a thread for a device: {error}");
                queues.shared.fail(member, Error::Internal(message))
            };
            queues.threads.push(thread.map_err(failed)?);
            queues.calls.push(sender);
        }
        Ok(queues)
    }

    /// Queues work without waiting for its result. The next wait reports any failure.
    pub fn submit(
        &self,
        member: usize,
        work: impl FnOnce(&dyn Device) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let shared = self.shared.clone();
        self.push(member, Box::new(move || drop(shared.run(member, work))))
    }

    /// Queues work, and returns a handle to its result.
    pub fn request<T: Send + 'static>(
        &self,
        member: usize,
        work: impl FnOnce(&dyn Device) -> Result<T> + Send + 'static,
    ) -> Result<CallFuture<T>> {
        let shared = self.shared.clone();
        let (sender, result) = channel();
        self.push(member, Box::new(move || drop(sender.send(shared.run(member, work)))))?;
        Ok(CallFuture { shared: self.shared.clone(), member, result })
    }

    pub fn wait(&self, deadline: Duration) -> Result<()> {
        let request = |member| self.request(member, move |device| device.wait(deadline));
        let futures: Vec<_> = (0..self.calls.len()).map(request).collect::<Result<_>>()?;
        futures.into_iter().try_for_each(|future| future.get(deadline))
    }

    fn push(&self, member: usize, call: QueuedCall) -> Result<()> {
        self.shared.check()?;
        self.calls[member].send(call).map_err(|_| self.shared.crashed(member))
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // After a failure a thread may be stuck in its driver, and is left behind.
        if self.wait(self.shared.deadline).is_ok() {
            self.calls.clear();
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

impl QueueState {
    /// Returns a member's name. It ends in the member's index, since two GPUs may be of one model.
    pub fn name(&self, member: usize) -> String {
        format!("{} #{member}", self.members[member].info())
    }

    /// Puts a member's name in an error that names a device.
    pub fn name_member(&self, member: usize, mut error: Error) -> Error {
        if let Error::OutOfMemory { device, .. }
        | Error::Device { device, .. }
        | Error::Timeout { device, .. } = &mut error
        {
            *device = self.name(member);
        }
        error
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn run<T>(&self, member: usize, work: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        self.check()?;
        work(&*self.members[member]).map_err(|error| self.fail(member, error))
    }

    /// Records a failure, and returns the group's first, which is the cause of the later ones.
    fn fail(&self, member: usize, error: Error) -> Error {
        let first = || match error {
            Error::Timeout { waited, .. } => {
                Error::Timeout { device: self.stalled_names(member), waited }
            }
            error => self.name_member(member, error),
        };
        self.failure.get_or_init(first).clone()
    }

    fn crashed(&self, member: usize) -> Error {
        let message = "its thread crashed".into();
        self.fail(member, Error::Device { device: String::new(), message })
    }

    /// Returns the names of the members that may have stalled, when `member` gives no answer.
    fn stalled_names(&self, member: usize) -> String {
        let is_coupled =
            |x: usize| self.is_coupled[member].load(Relaxed) && self.is_coupled[x].load(Relaxed);
        let is_stuck =
            |&x: &usize| x == member || is_coupled(x) && self.members[x].wait(IDLE_CHECK).is_err();
        let stuck = (0..self.members.len()).filter(is_stuck);
        Vec::from_iter(stuck.map(|x| self.name(x))).join(" or ")
    }

    /// Returns the member at the end of the chain of those that wait for one another.
    fn blocking_member(&self, mut member: usize) -> usize {
        for _ in &self.awaits {
            match *self.awaits[member].lock() {
                Awaited::Thread(next) => member = next,
                Awaited::Device(last) => return last,
            }
        }
        member
    }

    /// Runs `wait`, and records meanwhile what the thread of `waiter` is waiting for.
    fn awaiting<T>(&self, waiter: usize, awaited: Awaited, wait: impl FnOnce() -> T) -> T {
        *self.awaits[waiter].lock() = awaited;
        let result = wait();
        *self.awaits[waiter].lock() = Awaited::Device(waiter);
        result
    }
}

impl<T> CallFuture<T> {
    pub fn get(&self, deadline: Duration) -> Result<T> {
        receive(&self.result, deadline).map_err(|error| match error {
            RecvTimeoutError::Disconnected => self.shared.crashed(self.member),
            RecvTimeoutError::Timeout => {
                let timeout = Error::Timeout { device: String::new(), waited: deadline };
                self.shared.fail(self.shared.blocking_member(self.member), timeout)
            }
        })?
    }

    /// Waits for the result on the thread of member `waiter`.
    pub fn awaited_by(&self, waiter: usize) -> Result<T> {
        self.shared
            .awaiting(waiter, Awaited::Thread(self.member), || self.get(self.shared.deadline))
    }
}

impl CallFuture<Box<dyn Readback>> {
    /// Waits for the bytes on the thread of member `waiter`.
    pub fn read_by(self, waiter: usize) -> Result<Vec<u8>> {
        let started = Instant::now();
        let read = self.awaited_by(waiter)?;
        let finish = || self.finish(read, started, self.shared.deadline);
        self.shared.awaiting(waiter, Awaited::Device(self.member), finish)
    }

    fn finish(
        &self,
        read: Box<dyn Readback>,
        started: Instant,
        deadline: Duration,
    ) -> Result<Vec<u8>> {
        read.wait(deadline.saturating_sub(started.elapsed())).map_err(|mut error| {
            if let Error::Timeout { waited, .. } = &mut error {
                *waited = deadline;
            }
            self.shared.fail(self.member, error)
        })
    }
}

impl Readback for CallFuture<Box<dyn Readback>> {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let started = Instant::now();
        self.finish(self.get(deadline)?, started, deadline)
    }
}

/// Receives a message, spinning briefly before it blocks.
fn receive<T>(receiver: &Receiver<T>, deadline: Duration) -> Result<T, RecvTimeoutError> {
    let started = Instant::now();
    while started.elapsed() < SPIN {
        match receiver.try_recv() {
            Ok(message) => return Ok(message),
            Err(_) => thread::yield_now(),
        }
    }
    receiver.recv_timeout(deadline)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::ReferenceDevice;

    /// A read that signals when it is waited for, and then blocks until the test ends.
    struct Stalled(Sender<()>, Receiver<()>);

    impl Readback for Stalled {
        fn wait(self: Box<Self>, _: Duration) -> Result<Vec<u8>> {
            self.0.send(()).unwrap();
            _ = self.1.recv();
            Ok(Vec::new())
        }
    }

    #[test]
    fn a_stalled_device_is_named_though_its_thread_waits_for_another() -> Result<()> {
        let members = [(); 2].map(|()| Arc::new(ReferenceDevice::default()) as _);
        let queues = Queues::start(members.into(), Duration::from_secs(60))?;
        let (entered, has_entered) = channel();
        let (_release, released) = channel();
        let stalled: Box<dyn Readback> = Box::new(Stalled(entered, released));
        let read = queues.request(1, |_| Ok(stalled))?;
        let from_first = queues.request(0, |_| read.read_by(0))?;
        queues.submit(1, move |_| from_first.awaited_by(1).map(drop))?;
        has_entered.recv().unwrap();
        let error = queues.wait(IDLE_CHECK).unwrap_err().to_string();
        assert!(error.contains("#1 gave no answer"), "{error}");
        Ok(())
    }
}
