//! Memory, copies and events, as the shared transfers need them.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::{DeviceKind, Error, Result, Storage};

use super::api::{DeviceMemoryDescriptor, Fields, HostMemoryDescriptor, Object};
use super::gpu::{Gpu, Point};
use crate::native::{Address, Card, Memory, Queue, Side};

const ALIGNMENT: usize = 64;
/// What is left to the driver and the desktop, or a sixteenth of a small memory.
const RESERVE: u64 = 256 << 20;

impl Card for Gpu {
    type Mark = Point;

    fn reserve(&self, side: Side, bytes: usize) -> Result<Address> {
        if side == Side::Device {
            return on_device(self, bytes);
        }
        let doing = format!("pinning {bytes} bytes of the host's memory");
        let plain = HostMemoryDescriptor::blank().tagged();
        // SAFETY: it writes one address.
        self.make(&doing, |f, to| unsafe {
            (f.allocate_host)(self.context, &plain, bytes, ALIGNMENT, to)
        })
    }

    unsafe fn free(&self, side: Side, address: Address, bytes: usize) {
        self.release(|f| {
            self.allocated.fetch_sub(if side == Side::Device { bytes as u64 } else { 0 }, Relaxed);
            // SAFETY: the memory is the caller's, and idle.
            unsafe { (f.free)(self.context, address) }
        });
    }

    fn pin(self: &Arc<Self>, bytes: usize, fill: &dyn Fn(&mut [u8])) -> Result<Arc<dyn Storage>> {
        let memory = Memory::new(self, Side::Host, bytes)?;
        // SAFETY: the memory is ours alone, and at least that long.
        fill(unsafe { std::slice::from_raw_parts_mut(memory.start(), bytes) });
        Ok(Arc::new(Filled(memory, bytes)))
    }

    unsafe fn clear(&self, address: Address, len: usize) -> Result<()> {
        static ZERO: u32 = 0;
        let no_event = Object::default();
        // SAFETY, here and below: the caller vouches for the memory.
        self.call("clearing", |f| unsafe {
            self.append(|queue| (f.fill)(queue, address, &ZERO, 4, len, no_event, 0, ptr::null()))
        })
    }

    unsafe fn upload(&self, queue: Queue, to: Address, from: Address, len: usize) -> Result<()> {
        unsafe { self.copy(queue, to, from, len) }
    }

    unsafe fn download(&self, to: Address, from: Address, len: usize) -> Result<()> {
        unsafe { self.copy(Queue::Work, to, from, len) }
    }

    fn mark(self: &Arc<Self>, queue: Queue) -> Result<Point> {
        self.end_of(queue)
    }

    unsafe fn follow(&self, queue: Queue, mark: &Point) -> Result<()> {
        // SAFETY: the caller vouches for the event's life.
        unsafe { self.wait_in(queue, mark) }
    }

    fn shares_memory(&self) -> bool {
        self.card.info.kind == DeviceKind::Integrated
    }
}

fn on_device(gpu: &Gpu, bytes: usize) -> Result<Address> {
    let info = &gpu.card.info;
    if bytes > info.max_buffer {
        let most = info.max_buffer;
        return Err(Error::Unsupported(format!("{info} binds at most {most} bytes, not {bytes}")));
    }
    let doing = format!("allocating {bytes} bytes");
    // Past the free memory, the xe driver livelocks the machine instead of refusing.
    if let Some(room) = room(gpu).filter(|&room| bytes as u64 > room) {
        return Err(gpu.out_of_memory(&format!("{doing} with {room} left")));
    }
    let plain = DeviceMemoryDescriptor::blank().tagged();
    // SAFETY: it writes one address.
    let address = gpu.make(&doing, |f, to| unsafe {
        (f.allocate)(gpu.context, &plain, bytes, ALIGNMENT, gpu.card.device, to)
    })?;
    gpu.allocated.fetch_add(bytes as u64, Relaxed);
    Ok(address)
}

/// The driver may not count memory that has not been used yet, so our own count is a bound too.
fn room(gpu: &Gpu) -> Option<u64> {
    let total = gpu.card.info.memory;
    let uncounted = total.map(|total| total.saturating_sub(gpu.allocated.load(Relaxed)));
    Some(uncounted.into_iter().chain(gpu.card.free_memory()).min()?.saturating_sub(reserve(total)))
}

pub(super) fn reserve(total: Option<u64>) -> u64 {
    total.map_or(RESERVE, |total| RESERVE.min(total / 16))
}

/// Pinned memory, and how many of its bytes were written.
struct Filled(Memory<Gpu>, usize);

impl Storage for Filled {
    fn bytes(&self) -> &[u8] {
        // SAFETY: nothing writes them again.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.1) }
    }
}
