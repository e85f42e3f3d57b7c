//! One GPU's two immediate command lists, and the events that order them.

use std::collections::{HashMap, VecDeque};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use strata_core::{Error, Result};

use super::api::{
    self, Address, Api, EventDescriptor, PoolDescriptor, QueueDescriptor, ZeFields, ZeHandle,
    ZeResult,
};
use super::context::SharedContext;
use super::discovery::PhysicalDevice;
use crate::common::DEFAULT_DEADLINE;
use crate::native::{GpuEvent, QueueKind};

const IN_ORDER: u32 = 2;
const ASYNCHRONOUS: u32 = 2;
const HOST_VISIBLE: u32 = 1;
const HOST_SCOPE: u32 = 4;

/// An open Intel GPU. Everything that the driver creates on it holds a reference to this.
pub(super) struct LevelZeroGpu {
    pub physical: PhysicalDevice,
    pub context: ZeHandle,
    /// The owner of `context`, which keeps it alive.
    shared: Option<Arc<SharedContext>>,
    /// For each GPU that has been asked about, whether this one can read its memory.
    pub peers: Mutex<HashMap<ZeHandle, bool>>,
    /// The waits for other GPUs, the oldest first.
    peer_waits: Mutex<VecDeque<PeerWait>>,
    /// The bytes that are allocated on the device.
    pub allocated: AtomicU64,
    /// The command list of the compute queue. All work takes effect in its order.
    queue: Mutex<ZeHandle>,
    /// The command list of the copy queue, for uploads that run beside the kernels.
    uploads: Mutex<ZeHandle>,
    /// The events that nobody waits for, the oldest first. They may not have been signalled yet.
    spare_events: Mutex<VecDeque<PooledEvent>>,
    /// Whether the last wait failed. Work may then still be running, so nothing is freed.
    is_stalled: AtomicBool,
}

/// An event in a pool of its own. There are few, and they are used again.
#[derive(Clone, Copy)]
struct PooledEvent {
    pool: ZeHandle,
    handle: ZeHandle,
}

/// A wait for another GPU. It belongs to the GPU that waits, which alone knows when `awaited` is
/// free again.
struct PeerWait {
    peer: ZeHandle,
    /// The event that the peer signals.
    awaited: PooledEvent,
    /// The event that this GPU signals once it has passed the wait.
    passed: PooledEvent,
}

impl LevelZeroGpu {
    pub fn open(physical: PhysicalDevice) -> Result<Arc<Self>> {
        let shared = SharedContext::of(&physical)
            .map_err(|status| failure(&physical, "starting", status))?;
        let context = shared.handle;
        let shared = Some(shared);
        let gpu = Self {
            physical,
            context,
            shared,
            peers: Mutex::default(),
            peer_waits: Mutex::default(),
            allocated: AtomicU64::default(),
            queue: Mutex::default(),
            uploads: Mutex::default(),
            spare_events: Mutex::default(),
            is_stalled: AtomicBool::default(),
        };
        let PhysicalDevice { device, compute_group, copy_group, .. } = gpu.physical;
        let groups = [compute_group, copy_group.unwrap_or(compute_group)];
        for (list, group) in [&gpu.queue, &gpu.uploads].into_iter().zip(groups) {
            let flags = IN_ORDER;
            let mode = ASYNCHRONOUS;
            let how = QueueDescriptor { group, index: 0, flags, mode, priority: 0 }.tagged();
            // SAFETY: it writes one handle.
            *list.lock() = gpu.make("starting", |f, to| unsafe {
                (f.create_immediate_list)(gpu.context, device, &how, to)
            })?;
        }
        Ok(Arc::new(gpu))
    }

    /// Makes a driver call, and turns a failure into an error that says what it was `doing`.
    pub fn call(&self, doing: &str, call: impl FnOnce(&Api) -> ZeResult) -> Result<()> {
        match call(self.physical.api) {
            0 => Ok(()),
            status => Err(failure(&self.physical, doing, status)),
        }
    }

    pub fn out_of_memory(&self, doing: &str) -> Error {
        failure(&self.physical, doing, api::OUT_OF_DEVICE_MEMORY)
    }

    /// Makes a driver call that writes its result through a pointer, and returns that result.
    pub fn make<T: Default>(
        &self,
        doing: &str,
        call: impl FnOnce(&Api, *mut T) -> ZeResult,
    ) -> Result<T> {
        let mut made = T::default();
        self.call(doing, |api| call(api, &mut made))?;
        Ok(made)
    }

    /// Calls `append` with the compute queue's command list, which takes one thread at a time.
    pub fn append<T>(&self, append: impl FnOnce(ZeHandle) -> T) -> T {
        self.append_to(QueueKind::Compute, append)
    }

    fn append_to<T>(&self, queue: QueueKind, append: impl FnOnce(ZeHandle) -> T) -> T {
        let list = if queue == QueueKind::Compute { &self.queue } else { &self.uploads };
        append(*list.lock())
    }

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both places must have `len` bytes, and stay allocated until the copy has run.
    pub unsafe fn copy(
        &self,
        queue: QueueKind,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let no_event = ZeHandle::default();
        // SAFETY: the caller vouches for the memory.
        self.call("copying", |f| unsafe {
            self.append_to(queue, |list| (f.copy)(list, to, from, len, no_event, 0, ptr::null()))
        })
    }

    /// Has `queue` wait for an event.
    ///
    /// # Safety
    /// The event must be kept until `queue` has passed this wait.
    pub unsafe fn wait_in(&self, queue: QueueKind, event: &ListEvent) -> Result<()> {
        let event = &event.event.handle;
        // SAFETY: the caller vouches for the event's life.
        self.call("copying", |f| unsafe {
            self.append_to(queue, |list| (f.barrier)(list, ZeHandle::default(), 1, event))
        })
    }

    /// Has the compute queue wait for all that is now in the compute queue of `peer`.
    pub fn wait_for_peer(&self, peer: &Self) -> Result<()> {
        let doing = "copying from a peer";
        let mut peer_waits = self.peer_waits.lock();
        let oldest = peer_waits.iter().position(|wait| wait.peer == peer.physical.device);
        let spare = oldest.filter(|&at| self.is_complete(peer_waits[at].passed));
        let awaited = match spare.and_then(|at| peer_waits.remove(at)) {
            Some(PeerWait { awaited, passed, .. }) => {
                self.spare_events.lock().push_front(passed);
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
        peer_waits.push_back(PeerWait { peer: peer.physical.device, awaited, passed });
        Ok(())
    }

    /// Returns an event that completes once all the work that is now in `queue` has run.
    pub fn end_of(self: &Arc<Self>, queue: QueueKind) -> Result<ListEvent> {
        Ok(ListEvent { gpu: self.clone(), event: self.signal_end(queue)? })
    }

    /// Waits for the work that is now in both queues.
    pub fn wait(&self, deadline: Duration) -> Result<()> {
        [QueueKind::Compute, QueueKind::Copy].into_iter().try_for_each(|queue| {
            let event = self.signal_end(queue)?;
            let waited = self.await_event(event, deadline);
            self.spare_events.lock().push_back(event);
            waited
        })
    }

    /// Hands something back to the driver, once no queued work can be using it.
    pub fn release(&self, call: impl FnOnce(&Api) -> ZeResult) {
        let deadline =
            if self.is_stalled.load(Relaxed) { Duration::ZERO } else { DEFAULT_DEADLINE };
        if self.wait(deadline).is_ok() {
            call(self.physical.api);
        }
    }

    fn signal_end(&self, queue: QueueKind) -> Result<PooledEvent> {
        // SAFETY: both handles are alive.
        self.signal("running", |f, event| unsafe {
            self.append_to(queue, |list| (f.barrier)(list, event, 0, ptr::null()))
        })
    }

    /// Gives `append` an event to signal.
    fn signal(
        &self,
        doing: &str,
        append: impl FnOnce(&Api, ZeHandle) -> ZeResult,
    ) -> Result<PooledEvent> {
        let spare = self.spare_events.lock().pop_front_if(|event| self.is_complete(*event));
        let event =
            spare.map_or_else(|| self.create_event(doing, self), |x| self.reset(doing, x))?;
        self.call(doing, |f| append(f, event.handle)).inspect_err(|_| self.destroy_event(event))?;
        Ok(event)
    }

    fn reset(&self, doing: &str, event: PooledEvent) -> Result<PooledEvent> {
        // SAFETY: it has been signalled, and nothing waits for it.
        self.call(doing, |f| unsafe { (f.reset_event)(event.handle) }).map(|()| event)
    }

    /// Creates an event that both this GPU and `peer` see. They may be the same GPU.
    fn create_event(&self, doing: &str, peer: &Self) -> Result<PooledEvent> {
        let devices = [self.physical.device, peer.physical.device];
        let count = if devices[0] == devices[1] { 1 } else { 2 };
        let one = PoolDescriptor { flags: HOST_VISIBLE, count: 1 }.tagged();
        let how = EventDescriptor { index: 0, signal_scope: HOST_SCOPE, wait_scope: HOST_SCOPE };
        // SAFETY: each writes one handle.
        unsafe {
            let devices = devices.as_ptr();
            let pool =
                self.make(doing, |f, to| (f.create_pool)(self.context, &one, count, devices, to))?;
            let handle = self.make(doing, |f, to| (f.create_event)(pool, &how.tagged(), to))?;
            Ok(PooledEvent { pool, handle })
        }
    }

    fn destroy_event(&self, event: PooledEvent) {
        // SAFETY: both are ours, and no list has them.
        unsafe {
            (self.physical.api.destroy_event)(event.handle);
            (self.physical.api.destroy_pool)(event.pool);
        }
    }

    fn is_complete(&self, event: PooledEvent) -> bool {
        // SAFETY: the event is alive.
        unsafe { (self.physical.api.await_event)(event.handle, 0) == 0 }
    }

    fn await_event(&self, event: PooledEvent, deadline: Duration) -> Result<()> {
        // The largest value means no deadline.
        let nanoseconds = deadline.as_nanos().min(i64::MAX as u128) as u64;
        // SAFETY: the event is alive.
        let status = unsafe { (self.physical.api.await_event)(event.handle, nanoseconds) };
        self.is_stalled.store(status != 0, Relaxed);
        if status == api::NOT_READY {
            return Err(Error::Timeout {
                device: self.physical.info.to_string(),
                waited: deadline,
            });
        }
        self.call("running", |_| status)
    }
}

impl Drop for LevelZeroGpu {
    fn drop(&mut self) {
        let lists = [&self.queue, &self.uploads].map(|list| *list.lock());
        if lists.contains(&ZeHandle::default()) {
            return;
        }
        // The context has to outlast lists that are still running.
        let mut context = ManuallyDrop::new(self.shared.take());
        self.release(|f| {
            let peer_waits = std::mem::take(&mut *self.peer_waits.lock());
            let events = peer_waits.into_iter().flat_map(|x| [x.awaited, x.passed]);
            events.chain(self.spare_events.lock().drain(..)).for_each(|x| self.destroy_event(x));
            // SAFETY: all that uses the lists holds `self`, and so is gone.
            let status = unsafe { (f.destroy_list)(lists[0]) | (f.destroy_list)(lists[1]) };
            *context = None;
            status
        });
    }
}

fn failure(physical: &PhysicalDevice, doing: &str, status: ZeResult) -> Error {
    let device = physical.info.to_string();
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

/// An event in one of the GPU's command lists. Dropping it frees the event for reuse.
pub(super) struct ListEvent {
    gpu: Arc<LevelZeroGpu>,
    event: PooledEvent,
}

impl GpuEvent for ListEvent {
    fn is_complete(&self) -> bool {
        self.gpu.is_complete(self.event)
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.await_event(self.event, deadline)
    }
}

impl Drop for ListEvent {
    fn drop(&mut self) {
        self.gpu.spare_events.lock().push_back(self.event);
    }
}
