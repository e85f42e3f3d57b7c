//! One card's context, its two immediate lists, and the events that order them.

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_core::{Error, Result};

use super::api::{
    self, Address, Api, ContextDescriptor, EventDescriptor, Fields, Object, PoolDescriptor,
    QueueDescriptor, Status,
};
use super::card::Card;
use crate::recipes::lock;

/// For the waits that the caller gives no deadline for.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
const IN_ORDER: u32 = 2;
const ASYNCHRONOUS: u32 = 2;
const HOST_VISIBLE: u32 = 1;
const HOST_SCOPE: u32 = 4;

pub(super) struct Gpu {
    pub card: Card,
    pub context: Object,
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

impl Gpu {
    pub fn open(card: Card) -> Result<Arc<Self>> {
        let (context, allocated, queue, uploads, spare_events, is_stalled) = Default::default();
        let mut gpu = Self { card, context, allocated, queue, uploads, spare_events, is_stalled };
        let Card { driver, device, compute_group, copy_group, .. } = gpu.card;
        let plain = ContextDescriptor::blank().tagged();
        // SAFETY, here and below: each writes one handle.
        gpu.context =
            gpu.make("starting", |f, to| unsafe { (f.create_context)(driver, &plain, to) })?;
        let groups = [compute_group, copy_group.unwrap_or(compute_group)];
        for (list, group) in [&gpu.queue, &gpu.uploads].into_iter().zip(groups) {
            let (flags, mode) = (IN_ORDER, ASYNCHRONOUS);
            let how = QueueDescriptor { group, index: 0, flags, mode, priority: 0 }.tagged();
            *lock(list) = gpu.make("starting", |f, to| unsafe {
                (f.create_immediate_list)(gpu.context, device, &how, to)
            })?;
        }
        Ok(Arc::new(gpu))
    }

    pub fn call(&self, doing: &str, call: impl FnOnce(&Api) -> Status) -> Result<()> {
        let status = call(self.card.api);
        let message = match status {
            0 => return Ok(()),
            api::OUT_OF_DEVICE_MEMORY | api::OUT_OF_HOST_MEMORY => {
                return Err(self.out_of_memory(doing));
            }
            api::DEVICE_LOST | api::REQUIRES_RESET => "the device was lost".into(),
            _ => format!("Level Zero gave error {status:#x} while {doing}"),
        };
        Err(Error::Device { device: self.card.info.to_string(), message })
    }

    pub fn out_of_memory(&self, doing: &str) -> Error {
        let doing = format!("{doing}; close other programs, or use a smaller model or context");
        Error::OutOfMemory { device: self.card.info.to_string(), doing }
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
        append(*lock(&self.queue))
    }

    /// # Safety
    /// Both places must have `len` bytes, and stay allocated until the copy has run.
    pub unsafe fn copy(&self, to: Address, from: Address, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the memory.
        self.call("copying", |f| unsafe {
            self.append(|queue| (f.copy)(queue, to, from, len, Object::default(), 0, ptr::null()))
        })
    }

    /// A copy that runs beside the work that is queued, and before any that is queued later.
    ///
    /// # Safety
    /// As for [`Self::copy`], and no queued work may use `to`. The mark must be kept until the
    /// queue has passed this point.
    pub unsafe fn upload(self: &Arc<Self>, to: Address, from: Address, len: usize) -> Result<Mark> {
        // SAFETY: the caller vouches for the memory, and for the event's life.
        unsafe {
            let event = self.signal("uploading", |f, event| {
                (f.copy)(*lock(&self.uploads), to, from, len, event, 0, ptr::null())
            })?;
            let mark = Mark { gpu: self.clone(), event };
            self.call("uploading", |f| {
                self.append(|queue| (f.barrier)(queue, Object::default(), 1, &event.handle))
            })?;
            Ok(mark)
        }
    }

    /// The end of all work that is queued now.
    pub fn mark(self: &Arc<Self>) -> Result<Mark> {
        Ok(Mark { gpu: self.clone(), event: self.signal_end()? })
    }

    pub fn wait(&self, deadline: Duration) -> Result<()> {
        let event = self.signal_end()?;
        let waited = self.await_event(event, deadline);
        lock(&self.spare_events).push_back(event);
        waited
    }

    /// Hands something back to the driver, once no queued work can be using it.
    pub fn release(&self, call: impl FnOnce(&Api) -> Status) {
        let deadline = if self.is_stalled.load(Relaxed) { Duration::ZERO } else { PATIENCE };
        if self.wait(deadline).is_ok() {
            call(self.card.api);
        }
    }

    fn signal_end(&self) -> Result<Event> {
        // SAFETY: both handles are alive.
        self.signal("running", |f, event| unsafe {
            self.append(|queue| (f.barrier)(queue, event, 0, ptr::null()))
        })
    }

    /// Gives `append` an event to signal.
    fn signal(&self, doing: &str, append: impl FnOnce(&Api, Object) -> Status) -> Result<Event> {
        let spare = lock(&self.spare_events).pop_front_if(|event| self.has_passed(*event));
        let event = match spare {
            // SAFETY: it has been signalled, and nothing waits for it.
            Some(x) => self.call(doing, |f| unsafe { (f.reset_event)(x.handle) }).map(|()| x)?,
            None => self.create_event(doing)?,
        };
        self.call(doing, |f| append(f, event.handle)).inspect_err(|_| self.destroy_event(event))?;
        Ok(event)
    }

    fn create_event(&self, doing: &str) -> Result<Event> {
        let one = PoolDescriptor { flags: HOST_VISIBLE, count: 1 }.tagged();
        let how = EventDescriptor { index: 0, signal_scope: HOST_SCOPE, wait_scope: HOST_SCOPE };
        // SAFETY: each writes one handle.
        unsafe {
            let device = &self.card.device;
            let pool =
                self.make(doing, |f, to| (f.create_pool)(self.context, &one, 1, device, to))?;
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
        self.release(|f| {
            lock(&self.spare_events).drain(..).for_each(|event| self.destroy_event(event));
            // SAFETY: all that was made in the context holds `self`, and so is gone.
            unsafe {
                (f.destroy_list)(lists[0]);
                (f.destroy_list)(lists[1]);
                (f.destroy_context)(self.context)
            }
        });
    }
}

/// A point in the card's work.
pub(super) struct Mark {
    gpu: Arc<Gpu>,
    event: Event,
}

impl Mark {
    pub fn has_passed(&self) -> bool {
        self.gpu.has_passed(self.event)
    }

    pub fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.await_event(self.event, deadline)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        lock(&self.gpu.spare_events).push_back(self.event);
    }
}
