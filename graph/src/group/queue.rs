//! A thread for each member of a group, and what the threads know of one another.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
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
    /// For each member, the one that its thread waits for, or else itself.
    awaits: Vec<AtomicUsize>,
    /// The first failure. Nothing runs after it, since all later work may depend on it.
    failure: OnceLock<Error>,
}

/// The result of a job that may not have run yet.
pub(super) struct Answer<T> {
    shared: Arc<Shared>,
    member: usize,
    result: Receiver<Result<T>>,
}

impl Queues {
    pub fn start(members: Vec<Arc<dyn Device>>, deadline: Duration) -> Result<Self> {
        let awaits = (0..members.len()).map(AtomicUsize::new).collect();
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
    fn holding_up(&self, member: usize) -> usize {
        self.awaits.iter().fold(member, |member, _| self.awaits[member].load(Relaxed))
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

    /// Has the thread of `asker` wait for it by `wait`.
    pub fn awaited_by<R>(self, asker: usize, wait: impl FnOnce(Self, Duration) -> R) -> R {
        let shared = self.shared.clone();
        shared.awaits[asker].store(self.member, Relaxed);
        let result = wait(self, shared.deadline);
        shared.awaits[asker].store(asker, Relaxed);
        result
    }
}

impl Readback for Answer<Box<dyn Readback>> {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let started = Instant::now();
        let read = self.get(deadline)?.wait(deadline.saturating_sub(started.elapsed()));
        read.map_err(|mut error| {
            if let Error::Timeout { waited, .. } = &mut error {
                *waited = deadline;
            }
            self.shared.fail(self.member, error)
        })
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
