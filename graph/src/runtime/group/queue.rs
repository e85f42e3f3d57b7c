//! A thread for each member of a group, and what the threads know of one another.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Device, Error, Readback, Result};

/// Waking a thread takes longer than a small launch, so a thread waits awake for this long.
const SPIN: Duration = Duration::from_micros(200);
/// Long enough for an idle device to say so.
const GLANCE: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce() + Send>;

/// Runs each member's jobs in order. A job may wait only for one that was given earlier, so
/// members cannot wait for each other in a circle.
pub(super) struct Queues {
    pub shared: Arc<Shared>,
    jobs: Vec<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
}

pub(super) struct Shared {
    pub members: Vec<Arc<dyn Device>>,
    pub deadline: Duration,
    /// For each member, whether it waits for others within its driver, where we cannot see for whom.
    pub is_coupled: Vec<AtomicBool>,
    /// For each member, what its thread waits for.
    awaits: Vec<Mutex<Awaited>>,
    /// The first failure. Nothing runs after it, since all later work may depend on it.
    failure: OnceLock<Error>,
}

#[derive(Clone, Copy)]
enum Awaited {
    /// The thread of that member, which may be waiting too.
    Thread(usize),
    /// Work that the member's device has been given. A thread that awaits no other has its own here.
    Device(usize),
}

/// The result of a job that may not have run yet.
pub(super) struct Answer<T> {
    shared: Arc<Shared>,
    member: usize,
    result: Receiver<Result<T>>,
}

impl Queues {
    pub fn start(members: Vec<Arc<dyn Device>>, deadline: Duration) -> Result<Self> {
        let awaits = (0..members.len()).map(|member| Awaited::Device(member).into()).collect();
        let is_coupled = members.iter().map(|_| AtomicBool::new(false)).collect();
        let failure = OnceLock::new();
        let shared = Arc::new(Shared { members, deadline, is_coupled, awaits, failure });
        let mut queues = Self { shared, jobs: Vec::new(), threads: Vec::new() };
        for member in 0..queues.shared.members.len() {
            let (sender, jobs) = channel::<Job>();
            let serve = move || {
                while let Ok(job) = receive(&jobs, Duration::MAX) {
                    job();
                }
            };
            // Drivers expect a stack as deep as the main thread's.
            let thread = thread::Builder::new().name(format!("strata-queue-{member}"));
            let thread = thread.stack_size(8 << 20).spawn(serve);
            queues.threads.push(thread.map_err(|error| queues.shared.broken(member, error))?);
            queues.jobs.push(sender);
        }
        Ok(queues)
    }

    /// Queues work whose failure the next wait will report.
    pub fn tell(
        &self,
        member: usize,
        work: impl FnOnce(&dyn Device) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let shared = self.shared.clone();
        self.push(member, Box::new(move || drop(shared.run(member, work))))
    }

    pub fn ask<T: Send + 'static>(
        &self,
        member: usize,
        work: impl FnOnce(&dyn Device) -> Result<T> + Send + 'static,
    ) -> Result<Answer<T>> {
        let (shared, (sender, result)) = (self.shared.clone(), channel());
        self.push(member, Box::new(move || drop(sender.send(shared.run(member, work)))))?;
        Ok(Answer { shared: self.shared.clone(), member, result })
    }

    pub fn wait(&self, deadline: Duration) -> Result<()> {
        let ask = |member| self.ask(member, move |device| device.wait(deadline));
        let answers: Vec<_> = (0..self.jobs.len()).map(ask).collect::<Result<_>>()?;
        answers.into_iter().try_for_each(|answer| answer.get(deadline))
    }

    fn push(&self, member: usize, job: Job) -> Result<()> {
        self.shared.check()?;
        self.jobs[member].send(job).map_err(|_| self.shared.crashed(member))
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // After a failure a thread may be stuck in its driver, and is left behind.
        if self.wait(self.shared.deadline).is_ok() {
            self.jobs.clear();
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

impl Shared {
    /// Two members may be cards of one model, so a name ends in the member's place.
    pub fn name(&self, member: usize) -> String {
        format!("{} #{member}", self.members[member].info())
    }

    pub fn named(&self, member: usize, mut error: Error) -> Error {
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

    /// Gives the first failure, which is the cause of the later ones.
    fn fail(&self, member: usize, error: Error) -> Error {
        let first = || match error {
            Error::Timeout { waited, .. } => {
                Error::Timeout { device: self.suspects(member), waited }
            }
            error => self.named(member, error),
        };
        self.failure.get_or_init(first).clone()
    }

    fn broken(&self, member: usize, message: impl ToString) -> Error {
        self.fail(member, Error::Device { device: String::new(), message: message.to_string() })
    }

    fn crashed(&self, member: usize) -> Error {
        self.broken(member, "its thread crashed")
    }

    /// Who may have stalled, when `member` gives no answer.
    fn suspects(&self, member: usize) -> String {
        let is_coupled =
            |x: usize| self.is_coupled[member].load(Relaxed) && self.is_coupled[x].load(Relaxed);
        let is_stuck =
            |&x: &usize| x == member || is_coupled(x) && self.members[x].wait(GLANCE).is_err();
        let stuck = (0..self.members.len()).filter(is_stuck);
        Vec::from_iter(stuck.map(|x| self.name(x))).join(" or ")
    }

    /// The member at the end of the chain of those that wait for one another.
    fn holding_up(&self, mut member: usize) -> usize {
        for _ in &self.awaits {
            match *self.awaited(member) {
                Awaited::Thread(next) => member = next,
                Awaited::Device(last) => return last,
            }
        }
        member
    }

    fn awaiting<T>(&self, asker: usize, awaited: Awaited, wait: impl FnOnce() -> T) -> T {
        *self.awaited(asker) = awaited;
        let result = wait();
        *self.awaited(asker) = Awaited::Device(asker);
        result
    }

    fn awaited(&self, asker: usize) -> MutexGuard<'_, Awaited> {
        self.awaits[asker].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Answer<T> {
    pub fn get(&self, deadline: Duration) -> Result<T> {
        receive(&self.result, deadline).map_err(|error| match error {
            RecvTimeoutError::Disconnected => self.shared.crashed(self.member),
            RecvTimeoutError::Timeout => {
                let timeout = Error::Timeout { device: String::new(), waited: deadline };
                self.shared.fail(self.shared.holding_up(self.member), timeout)
            }
        })?
    }

    /// Has the thread of `asker` wait for it.
    pub fn awaited_by(&self, asker: usize) -> Result<T> {
        self.shared.awaiting(asker, Awaited::Thread(self.member), || self.get(self.shared.deadline))
    }
}

impl Answer<Box<dyn Readback>> {
    /// Has the thread of `asker` wait for the bytes.
    pub fn read_by(self, asker: usize) -> Result<Vec<u8>> {
        let (started, read) = (Instant::now(), self.awaited_by(asker)?);
        let finish = || self.finish(read, started, self.shared.deadline);
        self.shared.awaiting(asker, Awaited::Device(self.member), finish)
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

impl Readback for Answer<Box<dyn Readback>> {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let started = Instant::now();
        self.finish(self.get(deadline)?, started, deadline)
    }
}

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

    /// It says that it is waited for, and ends when its sender goes.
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
        let ((entered, has_entered), (_release, released)) = (channel(), channel());
        let stalled: Box<dyn Readback> = Box::new(Stalled(entered, released));
        let read = queues.ask(1, |_| Ok(stalled))?;
        let from_first = queues.ask(0, |_| read.read_by(0))?;
        queues.tell(1, move |_| from_first.awaited_by(1).map(drop))?;
        has_entered.recv().unwrap();
        let error = queues.wait(GLANCE).unwrap_err().to_string();
        assert!(error.contains("#1 gave no answer"), "{error}");
        Ok(())
    }
}
