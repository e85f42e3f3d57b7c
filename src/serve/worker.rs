//! The thread that owns the scheduler. It never waits for a client.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use strata_engine::{Constraint, Event, Finish, Request, RequestId, Scheduler};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::monitor::Monitor;
use crate::{Error, Result};

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Events come with their request's index in its [`Order`].
type Events = UnboundedSender<(usize, Event)>;

pub struct Order {
    pub requests: Vec<(Request, Option<Box<dyn Constraint>>)>,
    pub accepted: oneshot::Sender<Result<()>>,
    pub events: Events,
}

/// Dropping it waits for the requests that are left, and then frees the device.
pub struct Worker(Option<(mpsc::Sender<Order>, JoinHandle<()>)>);

impl Worker {
    pub fn start(scheduler: Scheduler, monitor: Arc<Monitor>) -> Result<Self> {
        let (sender, orders) = mpsc::channel();
        monitor.note_counters(scheduler.counters());
        let mut desk = Desk { scheduler, listeners: HashMap::new(), monitor };
        let thread = thread::Builder::new().name("scheduler".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(move || desk.work(&orders));
        let thread = thread.map_err(|why| Error::Input(format!("cannot start a thread: {why}")))?;
        Ok(Self(Some((sender, thread))))
    }

    /// If the thread has died, the order's channels close.
    pub fn send(&self, order: Order) {
        if let Some((orders, _)) = &self.0 {
            _ = orders.send(order);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((orders, thread)) = self.0.take() {
            drop(orders);
            _ = thread.join();
        }
    }
}

struct Desk {
    scheduler: Scheduler,
    listeners: HashMap<RequestId, (usize, Events)>,
    monitor: Arc<Monitor>,
}

impl Desk {
    fn work(&mut self, orders: &mpsc::Receiver<Order>) {
        loop {
            if self.scheduler.is_idle() {
                let Ok(order) = orders.recv() else { return };
                self.take(order);
            }
            orders.try_iter().for_each(|order| self.take(order));
            let events = self.scheduler.step();
            // First, so that a client who has seen an event finds the reports up to date.
            self.monitor.note_counters(self.scheduler.counters());
            if let Some(why) = self.scheduler.broken() {
                self.monitor.note_broken(why);
            }
            events.into_iter().for_each(|(id, event)| self.pass_on(id, event));
        }
    }

    fn take(&mut self, Order { requests, accepted, events }: Order) {
        let submitted =
            requests.into_iter().enumerate().try_for_each(|(index, (request, guide))| {
                let id = self.scheduler.submit(request, guide)?;
                self.listeners.insert(id, (index, events.clone()));
                Ok(())
            });
        _ = accepted.send(submitted);
    }

    fn pass_on(&mut self, id: RequestId, event: Event) {
        match &event {
            Event::Finished(summary) if summary.finish != Finish::Cancelled => {
                self.monitor.note_success();
            }
            Event::Failed(error) => self.monitor.note_failure(error),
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

impl Drop for Desk {
    fn drop(&mut self) {
        self.monitor.note_broken("the scheduler has stopped");
    }
}
