//! The thread that owns the scheduler. It never waits for a client.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use strata_engine::{Constraint, Event, Finish, Request, RequestId, Scheduler};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use crate::serve::error::public_message;
use crate::serve::monitor::Monitor;
use crate::serve::stats::Stats;
use crate::{Error, Result};

/// The thread's stack, which is as large as that of a main thread.
const STACK_BYTES: usize = 8 << 20;

/// A channel for the engine's events, each with its request's index in the [`Submission`].
type SchedulerEvents = UnboundedSender<(usize, Event)>;

/// The replies that one request asks for, and where to report on them.
pub struct Submission {
    pub requests: Vec<(Request, Option<Box<dyn Constraint>>)>,
    pub accepted: oneshot::Sender<Result<()>>,
    pub events: SchedulerEvents,
}

/// The handle of the scheduler's thread. Dropping it waits for the requests that are left, and then
/// frees the device.
pub struct SchedulerThread(Option<(mpsc::Sender<Submission>, JoinHandle<()>)>);

impl SchedulerThread {
    pub fn start(scheduler: Scheduler, monitor: Arc<Monitor>, stats: Arc<Stats>) -> Result<Self> {
        let (sender, submissions) = mpsc::channel();
        monitor.record_counters(scheduler.counters());
        let mut scheduler_loop =
            SchedulerLoop { scheduler, listeners: HashMap::new(), monitor, stats };
        let thread = thread::Builder::new().name("scheduler".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(move || scheduler_loop.run(&submissions));
        let thread =
            thread.map_err(|why| Error::internal(format!("cannot start a thread: {why}")))?;
        Ok(Self(Some((sender, thread))))
    }

    /// Queues a submission. If the thread has died, the submission's channels close.
    pub fn send(&self, submission: Submission) {
        if let Some((submissions, _)) = &self.0 {
            _ = submissions.send(submission);
        }
    }
}

impl Drop for SchedulerThread {
    fn drop(&mut self) {
        if let Some((submissions, thread)) = self.0.take() {
            drop(submissions);
            _ = thread.join();
        }
    }
}

/// The state of the scheduler's thread, which steps the engine and forwards its events.
struct SchedulerLoop {
    scheduler: Scheduler,
    listeners: HashMap<RequestId, (usize, SchedulerEvents)>,
    monitor: Arc<Monitor>,
    stats: Arc<Stats>,
}

impl SchedulerLoop {
    fn run(&mut self, submissions: &mpsc::Receiver<Submission>) {
        loop {
            if self.scheduler.is_idle() {
                let Ok(submission) = submissions.recv() else { return };
                self.submit(submission);
            }
            submissions.try_iter().for_each(|submission| self.submit(submission));
            let started = Instant::now();
            let events = self.scheduler.step();
            // First, so that a client who has seen an event finds the reports up to date.
            let counters = self.scheduler.counters();
            self.monitor.record_counters(counters);
            self.stats.record_step(started.elapsed(), counters, self.scheduler.engine().activity());
            if self.scheduler.broken().is_some() {
                let why = events.iter().rev().find_map(|(_, event)| match event {
                    Event::Failed(error) => Some(public_message(error)),
                    _ => None,
                });
                self.monitor.record_broken(why.as_deref().unwrap_or("the device has failed"));
            }
            events.into_iter().for_each(|(id, event)| self.forward(id, event));
        }
    }

    fn submit(&mut self, Submission { requests, accepted, events }: Submission) {
        let submitted =
            requests.into_iter().enumerate().try_for_each(|(index, (request, constraint))| {
                let id = self.scheduler.submit(request, constraint)?;
                self.listeners.insert(id, (index, events.clone()));
                Ok(())
            });
        _ = accepted.send(submitted);
    }

    fn forward(&mut self, id: RequestId, event: Event) {
        match &event {
            Event::Finished(summary) if summary.finish != Finish::Cancelled => {
                self.monitor.record_success();
            }
            Event::Failed(error) => self.monitor.record_failure(error),
            _ => {}
        }
        let is_last = matches!(event, Event::Finished(_) | Event::Failed(_));
        if let Some((index, events)) = self.listeners.get(&id) {
            _ = events.send((*index, event));
        }
        if is_last {
            self.listeners.remove(&id);
        }
    }
}

impl Drop for SchedulerLoop {
    fn drop(&mut self) {
        if thread::panicking() {
            self.monitor.record_broken("the scheduler has stopped");
        }
    }
}
