//! One card's two immediate lists, and the events that order them.

use std::collections::{HashMap, VecDeque};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_core::{Error, Result};

use super::api::{
    self, Address, Api, EventDescriptor, Fields, Object, PoolDescriptor, QueueDescriptor, Status,
};
use super::context::Context;
use super::discovery::Card;
use crate::common::lock;
use crate::native::{Mark, PATIENCE, Queue};

const IN_ORDER: u32 = 2;
const ASYNCHRONOUS: u32 = 2;
const HOST_VISIBLE: u32 = 1;
const HOST_SCOPE: u32 = 4;

pub(super) struct Gpu {
    pub card: Card,
    pub context: Object,
    /// It keeps `context` alive.
    shared: Option<Arc<Context>>,
    /// For each card that has been asked about, whether this one can read its memory.
    pub peers: Mutex<HashMap<Object, bool>>,
    /// The waits for other cards, the oldest first.
    meetings: Mutex<VecDeque<Meeting>>,
    /// The bytes that are allocated on the device.
    pub allocated: AtomicU64,
    /// All work takes effect in the order of this list.
    queue: Mutex<Object>,
    /// On a copy engine, for uploads that run beside the queue.
    uploads: Mutex<Object>,
    /// Those that nobody waits for, the oldest first. They may not have been signalled yet.
    spare_events: Mutex<VecDeque<Event>>,
    /// Whether the last wait failed. Work may then still be running, so nothing is freed.
    is_stalled: AtomicBool,
}

/// An event in a pool of its own. There are few, and they are used again.
#[derive(Clone, Copy)]
struct Event {
    pool: Object,
    handle: Object,
}

/// It belongs to the card that waits, which alone knows when `awaited` is free again.
struct Meeting {
    peer: Object,
    awaited: Event,
    passed: Event,
}

impl Gpu {
    pub fn open(card: Card) -> Result<Arc<Self>> {
        let shared = Context::of(&card).map_err(|status| failure(&card, "starting", status))?;
        let (peers, meetings, allocated, queue, uploads, spare_events, is_stalled) =
            Default::default();
        let (context, shared) = (shared.handle, Some(shared));
        let gpu = Self {
            card,
            context,
            shared,
            peers,
            meetings,
            allocated,
            queue,
            uploads,
            spare_events,
            is_stalled,
        };
        let Card { device, compute_group, copy_group, .. } = gpu.card;
        let groups = [compute_group, copy_group.unwrap_or(compute_group)];
        for (list, group) in [&gpu.queue, &gpu.uploads].into_iter().zip(groups) {
            let (flags, mode) = (IN_ORDER, ASYNCHRONOUS);
            let how = QueueDescriptor { group, index: 0, flags, mode, priority: 0 }.tagged();
            // SAFETY: it writes one handle.
            *lock(list) = gpu.make("starting", |f, to| unsafe {
                (f.create_immediate_list)(gpu.context, device, &how, to)
            })?;
        }
        Ok(Arc::new(gpu))
    }

    pub fn call(&self, doing: &str, call: impl FnOnce(&Api) -> Status) -> Result<()> {
        match call(self.card.api) {
            0 => Ok(()),
            status => Err(failure(&self.card, doing, status)),
        }
    }

    pub fn out_of_memory(&self, doing: &str) -> Error {
        failure(&self.card, doing, api::OUT_OF_DEVICE_MEMORY)
    }

    /// A call that gives its result through a pointer.
    pub fn make<T: Default>(
        &self,
        doing: &str,
        call: impl FnOnce(&Api, *mut T) -> Status,
    ) -> Result<T> {
        let mut made = T::default();
        self.call(doing, |api| call(api, &mut made))?;
        Ok(made)
    }

    /// Lends the queue, which takes one thread at a time.
    pub fn append<T>(&self, append: impl FnOnce(Object) -> T) -> T {
        self.append_to(Queue::Work, append)
    }

    fn append_to<T>(&self, queue: Queue, append: impl FnOnce(Object) -> T) -> T {
        append(*lock(if queue == Queue::Work { &self.queue } else { &self.uploads }))
    }

    /// # Safety
    /// Both places must have `len` bytes, and stay allocated until the copy has run.
    pub unsafe fn copy(&self, queue: Queue, to: Address, from: Address, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let no_event = Object::default();
        // SAFETY: the caller vouches for the memory.
        self.call("copying", |f| unsafe {
            self.append_to(queue, |list| (f.copy)(list, to, from, len, no_event, 0, ptr::null()))
        })
    }

    /// # Safety
    /// The point must be kept until `queue` has passed this wait.
    pub unsafe fn wait_in(&self, queue: Queue, point: &Point) -> Result<()> {
        let event = &point.event.handle;
        // SAFETY: the caller vouches for the event's life.
        self.call("copying", |f| unsafe {
            self.append_to(queue, |list| (f.barrier)(list, Object::default(), 1, event))
        })
    }

    /// Has the queue wait for all that the queue of `peer` holds now.
    pub fn follow_peer(&self, peer: &Self) -> Result<()> {
        let (doing, mut meetings) = ("copying from a peer", lock(&self.meetings));
        let oldest = meetings.iter().position(|meeting| meeting.peer == peer.card.device);
        let spare = oldest.filter(|&at| self.has_passed(meetings[at].passed));
        let awaited = match spare.and_then(|at| meetings.remove(at)) {
            Some(Meeting { awaited, passed, .. }) => {
                lock(&self.spare_events).push_front(passed);
                self.reset(doing, awaited)?
            }
            None => self.create_event(doing, peer)?,
        };
        // SAFETY, of both: the event stays until this queue has passed it.
        peer.call(doing, |f| unsafe {
            peer.append(|list| (f.barrier)(list, awaited.handle, 0, ptr::null()))
        })?;
        let passed = self.signal(doing, |f, passed| unsafe {
            self.append(|list| (f.barrier)(list, passed, 1, &awaited.handle))
        })?;
        meetings.push_back(Meeting { peer: peer.card.device, awaited, passed });
        Ok(())
    }

    /// The end of all that a queue holds now.
    pub fn end_of(self: &Arc<Self>, queue: Queue) -> Result<Point> {
        Ok(Point { gpu: self.clone(), event: self.signal_end(queue)? })
    }

    pub fn wait(&self, deadline: Duration) -> Result<()> {
        [Queue::Work, Queue::Copies].into_iter().try_for_each(|queue| {
            let event = self.signal_end(queue)?;
            let waited = self.await_event(event, deadline);
            lock(&self.spare_events).push_back(event);
            waited
        })
    }

    /// Hands something back to the driver, once no queued work can be using it.
    pub fn release(&self, call: impl FnOnce(&Api) -> Status) {
        let deadline = if self.is_stalled.load(Relaxed) { Duration::ZERO } else { PATIENCE };
        if self.wait(deadline).is_ok() {
            call(self.card.api);
        }
    }

    fn signal_end(&self, queue: Queue) -> Result<Event> {
        // SAFETY: both handles are alive.
        self.signal("running", |f, event| unsafe {
            self.append_to(queue, |list| (f.barrier)(list, event, 0, ptr::null()))
        })
    }

    /// Gives `append` an event to signal.
    fn signal(&self, doing: &str, append: impl FnOnce(&Api, Object) -> Status) -> Result<Event> {
        let spare = lock(&self.spare_events).pop_front_if(|event| self.has_passed(*event));
        let event =
            spare.map_or_else(|| self.create_event(doing, self), |x| self.reset(doing, x))?;
        self.call(doing, |f| append(f, event.handle)).inspect_err(|_| self.destroy_event(event))?;
        Ok(event)
    }

    fn reset(&self, doing: &str, event: Event) -> Result<Event> {
        // SAFETY: it has been signalled, and nothing waits for it.
        self.call(doing, |f| unsafe { (f.reset_event)(event.handle) }).map(|()| event)
    }

    /// One that both this card and `peer` see. They may be the same.
    fn create_event(&self, doing: &str, peer: &Self) -> Result<Event> {
        let devices = [self.card.device, peer.card.device];
        let count = if devices[0] == devices[1] { 1 } else { 2 };
        let one = PoolDescriptor { flags: HOST_VISIBLE, count: 1 }.tagged();
        let how = EventDescriptor { index: 0, signal_scope: HOST_SCOPE, wait_scope: HOST_SCOPE };
        // SAFETY: each writes one handle.
        unsafe {
            let devices = devices.as_ptr();
            let pool =
                self.make(doing, |f, to| (f.create_pool)(self.context, &one, count, devices, to))?;
            let handle = self.make(doing, |f, to| (f.create_event)(pool, &how.tagged(), to))?;
            Ok(Event { pool, handle })
        }
    }

    fn destroy_event(&self, event: Event) {
        // SAFETY: both are ours, and no list has them.
        unsafe {
            (self.card.api.destroy_event)(event.handle);
            (self.card.api.destroy_pool)(event.pool);
        }
    }

    fn has_passed(&self, event: Event) -> bool {
        // SAFETY: the event is alive.
        unsafe { (self.card.api.await_event)(event.handle, 0) == 0 }
    }

    fn await_event(&self, event: Event, deadline: Duration) -> Result<()> {
        // The largest value means no deadline.
        let nanoseconds = deadline.as_nanos().min(i64::MAX as u128) as u64;
        // SAFETY: the event is alive.
        let status = unsafe { (self.card.api.await_event)(event.handle, nanoseconds) };
        self.is_stalled.store(status != 0, Relaxed);
        if status == api::NOT_READY {
            return Err(Error::Timeout { device: self.card.info.to_string(), waited: deadline });
        }
        self.call("running", |_| status)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let lists = [&self.queue, &self.uploads].map(|list| *lock(list));
        if lists.contains(&Object::default()) {
            return;
        }
        // The context has to outlast lists that are still running.
        let mut context = ManuallyDrop::new(self.shared.take());
        self.release(|f| {
            let meetings = std::mem::take(&mut *lock(&self.meetings));
            let events = meetings.into_iter().flat_map(|x| [x.awaited, x.passed]);
            events.chain(lock(&self.spare_events).drain(..)).for_each(|x| self.destroy_event(x));
            // SAFETY: all that uses the lists holds `self`, and so is gone.
            let status = unsafe { (f.destroy_list)(lists[0]) | (f.destroy_list)(lists[1]) };
            *context = None;
            status
        });
    }
}

fn failure(card: &Card, doing: &str, status: Status) -> Error {
    let device = card.info.to_string();
    let message = match status {
        api::OUT_OF_DEVICE_MEMORY | api::OUT_OF_HOST_MEMORY => {
            let doing = format!("{doing}; close other programs, or use a smaller model or context");
            return Error::OutOfMemory { device, doing };
        }
        api::DEVICE_LOST | api::REQUIRES_RESET => "the device was lost".into(),
        _ => format!("Level Zero gave error {status:#x} while {doing}"),
    };
    Error::Device { device, message }
}

/// A point in the card's work.
pub(super) struct Point {
    gpu: Arc<Gpu>,
    event: Event,
}

impl Mark for Point {
    fn has_passed(&self) -> bool {
        self.gpu.has_passed(self.event)
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.await_event(self.event, deadline)
    }
}

impl Drop for Point {
    fn drop(&mut self) {
        lock(&self.gpu.spare_events).push_back(self.event);
    }
}
