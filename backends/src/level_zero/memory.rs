//! Memory on the card, and memory of the host that the card can reach.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::{Error, Result};

use super::api::{Address, DeviceMemoryDescriptor, Fields, HostMemoryDescriptor};
use super::gpu::Gpu;

const ALIGNMENT: usize = 64;
/// What is left to the driver and the desktop, or a sixteenth of a small memory.
const RESERVE: u64 = 256 << 20;

/// It holds anything at first.
pub(super) struct Memory {
    gpu: Arc<Gpu>,
    pub address: Address,
    pub bytes: usize,
    /// Its part of [`Gpu::allocated`].
    counted: u64,
}

impl Memory {
    /// Kernels read whole vectors, so the size is rounded up.
    pub fn on_device(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let (info, bytes) = (&gpu.card.info, bytes.max(1).next_multiple_of(16));
        if bytes > info.max_buffer {
            let most = info.max_buffer;
            return Err(Error::Unsupported(format!(
                "{info} binds at most {most} bytes, not {bytes}"
            )));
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
        Ok(Self { gpu: gpu.clone(), address, bytes, counted: bytes as u64 })
    }

    pub fn on_host(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let doing = format!("pinning {bytes} bytes of the host's memory");
        let plain = HostMemoryDescriptor::blank().tagged();
        // SAFETY: it writes one address.
        let address = gpu.make(&doing, |f, to| unsafe {
            (f.allocate_host)(gpu.context, &plain, bytes, ALIGNMENT, to)
        })?;
        Ok(Self { gpu: gpu.clone(), address, bytes, counted: 0 })
    }

    /// The address of `len` bytes, if they are in this memory and it belongs to `gpu`.
    pub fn span(&self, gpu: &Arc<Gpu>, offset: usize, len: usize) -> Result<Address> {
        if !Arc::ptr_eq(gpu, &self.gpu) {
            return Err(Error::Input("a buffer was given to a device that did not make it".into()));
        }
        if offset.saturating_add(len) > self.bytes {
            let bytes = self.bytes;
            return Err(Error::Input(format!("{len} bytes at {offset} leave a buffer of {bytes}")));
        }
        Ok(self.address + offset)
    }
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

impl Drop for Memory {
    fn drop(&mut self) {
        self.gpu.release(|f| {
            self.gpu.allocated.fetch_sub(self.counted, Relaxed);
            // SAFETY: the memory is ours, and idle.
            unsafe { (f.free)(self.gpu.context, self.address) }
        });
    }
}
