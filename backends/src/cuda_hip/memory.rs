//! The memory, copies and events of CUDA and HIP, for the shared transfers in [`crate::native`].

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::time::Duration;

use memmap2::MmapMut;
use strata_core::{Result, Storage};

use super::driver::{DriverHandle, VendorFunctions};
use super::gpu::{CudaHipGpu, NO_TIMING};
use crate::native::{Address, GpuEvent, MemoryKind, NativeGpu, QueueKind};

const HUGE_PAGE: usize = 2 << 20;
/// CUDA's `CUmemcpyAttributes`, for sources that are read in the order of the stream.
const IN_STREAM_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];

impl NativeGpu for CudaHipGpu {
    type Event = StreamEvent;

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Address> {
        // SAFETY: each writes one address.
        match kind {
            MemoryKind::Device => self.make(&format!("allocating {bytes} bytes"), |f, to| unsafe {
                (f.allocate)(to, bytes)
            }),
            MemoryKind::Pinned => {
                self.make(&pinning(bytes), |f, to| unsafe { (f.allocate_pinned)(to, bytes, 0) })
            }
        }
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, _: usize) {
        // SAFETY: the memory is the caller's, and idle.
        self.release(|f| unsafe {
            match kind {
                MemoryKind::Device => (f.free)(address),
                MemoryKind::Pinned => (f.free_pinned)(with_exposed_provenance_mut(address)),
            }
        });
    }

    /// The driver's own pinned memory comes in small pages, which one thread clears. Ours are huge
    /// where the system allows, so they are quicker to pin, and for the CPU to read.
    fn pin(self: &Arc<Self>, bytes: usize, fill: &dyn Fn(&mut [u8])) -> Result<Arc<dyn Storage>> {
        let len = if bytes > HUGE_PAGE { bytes.next_multiple_of(HUGE_PAGE) } else { bytes };
        let mut pages = MmapMut::map_anon(len).map_err(|_| self.out_of_memory(&pinning(bytes)))?;
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        fill(&mut pages[..bytes]);
        // SAFETY: the pages stay mapped until they are unregistered.
        self.call(&pinning(bytes), |f| unsafe { (f.register)(pages.as_mut_ptr(), len, 0) })?;
        Ok(Arc::new(RegisteredPages { gpu: self.clone(), pages: Some(pages) }))
    }

    unsafe fn clear(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY, here and below: the caller vouches for the memory.
        self.call("clearing", |f| unsafe { (f.fill)(address, 0, len, self.stream) })
    }

    unsafe fn upload(
        &self,
        queue: QueueKind,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        let from = with_exposed_provenance(from);
        self.call("writing", |f| unsafe { (f.upload)(to, from, len, self.stream_of(queue)) })
    }

    /// In a batch, the bus does not pause between copies, which gains a fifth for small experts.
    unsafe fn upload_batch(&self, copies: &[[usize; 3]]) -> bool {
        let VendorFunctions::Cuda { copy_batch: Some(copy), .. } = self.driver.vendor_functions
        else {
            return false;
        };
        let [to, from, lens] = [0, 1, 2].map(|i| Vec::from_iter(copies.iter().map(|x| x[i])));
        let [to, from, lens] = [to.as_ptr(), from.as_ptr(), lens.as_ptr()];
        let stream = self.stream_of(QueueKind::Copy);
        self.status(|_| unsafe {
            copy(to, from, lens, copies.len(), &IN_STREAM_ORDER, &0, 1, stream)
        }) == 0
    }

    unsafe fn download(&self, to: Address, from: Address, len: usize) -> Result<()> {
        let to = with_exposed_provenance_mut(to);
        self.call("reading", |f| unsafe { (f.download)(to, from, len, self.stream) })
    }

    fn record_event(self: &Arc<Self>, queue: QueueKind) -> Result<StreamEvent> {
        // SAFETY: it writes one handle.
        let create = || self.make("copying", |f, to| unsafe { (f.create_event)(to, NO_TIMING) });
        let spare = self.spare_events.lock().pop();
        let event = StreamEvent { gpu: self.clone(), handle: spare.map_or_else(create, Ok)? };
        // SAFETY: both handles are alive.
        self.call("copying", |f| unsafe { (f.record_event)(event.handle, self.stream_of(queue)) })?;
        Ok(event)
    }

    unsafe fn wait_for_event(&self, queue: QueueKind, event: &StreamEvent) -> Result<()> {
        // SAFETY: both handles are alive.
        self.call("copying", |f| unsafe { (f.await_event)(self.stream_of(queue), event.handle, 0) })
    }

    fn shares_memory(&self) -> bool {
        false
    }
}

fn pinning(bytes: usize) -> String {
    format!("pinning {bytes} bytes of the host's memory")
}

/// A recorded event. Dropping it frees it for reuse, since these drivers let an event be recorded
/// again while a stream still waits for it.
pub(super) struct StreamEvent {
    gpu: Arc<CudaHipGpu>,
    handle: DriverHandle,
}

impl GpuEvent for StreamEvent {
    fn is_complete(&self) -> bool {
        // SAFETY: the event is alive.
        matches!(self.gpu.is_done(|f| unsafe { (f.query_event)(self.handle) }), Ok(true))
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        // SAFETY: the event is alive.
        self.gpu.poll(deadline, |f| unsafe { (f.query_event)(self.handle) })
    }
}

impl Drop for StreamEvent {
    fn drop(&mut self) {
        self.gpu.spare_events.lock().push(self.handle);
    }
}

/// Host pages of our own that the driver has pinned.
struct RegisteredPages {
    gpu: Arc<CudaHipGpu>,
    pages: Option<MmapMut>,
}

impl Storage for RegisteredPages {
    fn bytes(&self) -> &[u8] {
        self.pages.as_deref().unwrap_or_default()
    }
}

impl Drop for RegisteredPages {
    fn drop(&mut self) {
        // A GPU that has stalled may still read them, so they are unmapped only if it has not.
        let mut pages = std::mem::ManuallyDrop::new(self.pages.take());
        self.gpu.release(|f| {
            // SAFETY: they are registered, and idle.
            pages.take().map_or(0, |mut pages| unsafe { (f.unregister)(pages.as_mut_ptr()) })
        });
    }
}
