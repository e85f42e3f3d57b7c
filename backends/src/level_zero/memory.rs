//! The memory, copies and events of Level Zero, for the shared transfers in [`crate::native`].

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::{DeviceKind, Error, Result, Storage};

use super::api::{DeviceMemoryDescriptor, HostMemoryDescriptor, ZeFields, ZeHandle};
use super::gpu::{LevelZeroGpu, ListEvent};
use crate::native::{Address, MemoryKind, NativeAllocation, NativeGpu, QueueKind};

const ALIGNMENT: usize = 64;
/// The memory that is left to the driver and the desktop, unless a sixteenth of the total is less.
const HEADROOM: u64 = 256 << 20;

impl NativeGpu for LevelZeroGpu {
    type Event = ListEvent;

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Address> {
        if kind == MemoryKind::Device {
            return on_device(self, bytes);
        }
        let doing = format!("pinning {bytes} bytes of the host's memory");
        let plain = HostMemoryDescriptor::blank().tagged();
        // SAFETY: it writes one address.
        self.make(&doing, |f, to| unsafe {
            (f.allocate_host)(self.context, &plain, bytes, ALIGNMENT, to)
        })
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, bytes: usize) {
        self.release(|f| {
            self.allocated
                .fetch_sub(if kind == MemoryKind::Device { bytes as u64 } else { 0 }, Relaxed);
            // SAFETY: the memory is the caller's, and idle.
            unsafe { (f.free)(self.context, address) }
        });
    }

    fn pin(self: &Arc<Self>, bytes: usize, fill: &dyn Fn(&mut [u8])) -> Result<Arc<dyn Storage>> {
        let memory = NativeAllocation::new(self, MemoryKind::Pinned, bytes)?;
        // SAFETY: the memory is ours alone, and at least that long.
        fill(unsafe { std::slice::from_raw_parts_mut(memory.start(), bytes) });
        Ok(Arc::new(PinnedStorage(memory, bytes)))
    }

    unsafe fn clear(&self, address: Address, len: usize) -> Result<()> {
        static ZERO: u32 = 0;
        let no_event = ZeHandle::default();
        // SAFETY, here and below: the caller vouches for the memory.
        self.call("clearing", |f| unsafe {
            self.append(|queue| (f.fill)(queue, address, &ZERO, 4, len, no_event, 0, ptr::null()))
        })
    }

    unsafe fn upload(
        &self,
        queue: QueueKind,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        unsafe { self.copy(queue, to, from, len) }
    }

    unsafe fn download(&self, to: Address, from: Address, len: usize) -> Result<()> {
        unsafe { self.copy(QueueKind::Compute, to, from, len) }
    }

    fn record_event(self: &Arc<Self>, queue: QueueKind) -> Result<ListEvent> {
        self.end_of(queue)
    }

    unsafe fn wait_for_event(&self, queue: QueueKind, event: &ListEvent) -> Result<()> {
        // SAFETY: the caller vouches for the event's life.
        unsafe { self.wait_in(queue, event) }
    }

    fn shares_memory(&self) -> bool {
        self.physical.info.kind == DeviceKind::Integrated
    }
}

/// Allocates device memory, if there is room for it.
fn on_device(gpu: &LevelZeroGpu, bytes: usize) -> Result<Address> {
    let info = &gpu.physical.info;
    if bytes > info.max_buffer {
        let most = info.max_buffer;
        return Err(Error::Unsupported(format!("{info} binds at most {most} bytes, not {bytes}")));
    }
    let doing = format!("allocating {bytes} bytes");
    // Past the free memory, the xe driver livelocks the machine instead of refusing.
    let is_short = |room: &u64| bytes as u64 > *room;
    // Counting the TTM pool is slow, so that is done only when there is no room without it.
    let short = room(gpu, 0).filter(is_short).and_then(|_| room(gpu, pooled_bytes(gpu)));
    if let Some(room) = short.filter(is_short) {
        return Err(gpu.out_of_memory(&format!("{doing} with {room} left")));
    }
    let plain = DeviceMemoryDescriptor::blank().tagged();
    // SAFETY: it writes one address.
    let address = gpu.make(&doing, |f, to| unsafe {
        (f.allocate)(gpu.context, &plain, bytes, ALIGNMENT, gpu.physical.device, to)
    })?;
    gpu.allocated.fetch_add(bytes as u64, Relaxed);
    Ok(address)
}

/// Returns how many bytes may still be allocated, if `pooled` more are free than the driver says.
/// The driver may not count memory that has not been used yet, so our own count is a bound too.
fn room(gpu: &LevelZeroGpu, pooled: u64) -> Option<u64> {
    let total = gpu.physical.info.memory;
    let uncounted = total.map(|total| total.saturating_sub(gpu.allocated.load(Relaxed)));
    let free = gpu.physical.free_memory().map(|free| free.saturating_add(pooled));
    Some(uncounted.into_iter().chain(free).min()?.saturating_sub(headroom(total)))
}

/// Returns the freed pages that the kernel keeps for an integrated GPU, which the driver leaves out
/// of its free memory.
fn pooled_bytes(gpu: &LevelZeroGpu) -> u64 {
    let ram = gpu.shares_memory().then(|| strata_system::read_ram("/".as_ref())).flatten();
    ram.and_then(|ram| ram.driver_pool.bytes).unwrap_or(0)
}

/// Returns how much of a memory of `total` bytes is never allocated.
pub(super) fn headroom(total: Option<u64>) -> u64 {
    total.map_or(HEADROOM, |total| HEADROOM.min(total / 16))
}

/// Pinned memory, and how many of its bytes were written.
struct PinnedStorage(NativeAllocation<LevelZeroGpu>, usize);

impl Storage for PinnedStorage {
    fn bytes(&self) -> &[u8] {
        // SAFETY: nothing writes them again.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.1) }
    }
}
