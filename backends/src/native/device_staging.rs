//! A staging buffer in device memory. The copy queue fills it, and kernels then read it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use strata_core::Result;
use strata_core::offload::StagingBuffer;

use super::driver::{Address, GpuEvent, MemoryKind, NativeGpu, QueueKind};
use super::memory::NativeAllocation;
use super::progress::{Position, QueueProgress};

/// How many uploads' events are let go at once, since asking about an event takes time.
const UPLOADS_AT_ONCE: usize = 4;

pub(super) struct DeviceStaging<G: NativeGpu> {
    /// Dropping this waits for both queues, so it is declared before the events.
    memory: NativeAllocation<G>,
    progress: Arc<QueueProgress<G>>,
    uses: Mutex<Uses<G::Event>>,
}

/// The uses of a staging buffer that may not have ended.
struct Uses<E> {
    /// The latest uploads, the oldest first.
    uploads: VecDeque<Upload<E>>,
    /// The end of the kernels that read the latest upload, if any do.
    read: Option<Position>,
}

/// The events of one upload. They are kept until a later upload has ended, which has waited for
/// all that waited for them.
struct Upload<E> {
    _start: Option<E>,
    end: Arc<E>,
}

impl<G: NativeGpu> DeviceStaging<G> {
    pub fn new(progress: &Arc<QueueProgress<G>>, bytes: usize) -> Result<Self> {
        Ok(Self {
            memory: NativeAllocation::new(&progress.gpu, MemoryKind::Device, bytes)?,
            progress: progress.clone(),
            uses: Mutex::new(Uses { uploads: VecDeque::new(), read: None }),
        })
    }

    /// Returns the contents of a staging buffer, if it belongs to `gpu`.
    pub fn of<'a>(buffer: &'a StagingBuffer, gpu: &Arc<G>) -> Result<&'a Self> {
        let staging = buffer.0.get::<Self>()?;
        staging.memory.address_of(gpu, 0, 0).map(|_| staging)
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes
    }

    /// Has `upload` write the first `len` bytes on the copy queue, after all earlier uses. Returns
    /// the event that ends it.
    pub fn fill(
        &self,
        len: usize,
        upload: impl FnOnce(Address) -> Result<()>,
    ) -> Result<Arc<G::Event>> {
        let gpu = &self.progress.gpu;
        let address = self.memory.address_of(gpu, 0, len)?;
        let mut uses = self.uses.lock();
        let is_being_read = uses.read.is_some_and(|read| !self.progress.has_passed(read));
        let start = is_being_read.then(|| gpu.record_event(QueueKind::Compute)).transpose()?;
        if let Some(start) = &start {
            // SAFETY: it is kept with the upload.
            unsafe { gpu.wait_for_event(QueueKind::Copy, start) }?;
        }
        let result = upload(address);
        let end = Arc::new(gpu.record_event(QueueKind::Copy)?);
        if uses.uploads.get(UPLOADS_AT_ONCE).is_some_and(|later| later.end.is_complete()) {
            uses.uploads.drain(..UPLOADS_AT_ONCE);
        }
        uses.uploads.push_back(Upload { _start: start, end: end.clone() });
        uses.read = None;
        result.map(|()| end)
    }

    /// Has `work` read the first `len` bytes on the compute queue, after the latest upload.
    pub fn read(&self, len: usize, work: impl FnOnce(Address) -> Result<()>) -> Result<()> {
        let gpu = &self.progress.gpu;
        let address = self.memory.address_of(gpu, 0, len)?;
        let mut uses = self.uses.lock();
        if let Some(upload) = uses.uploads.back().filter(|_| uses.read.is_none()) {
            // SAFETY: it is kept until the next upload has ended.
            unsafe { gpu.wait_for_event(QueueKind::Compute, &upload.end) }?;
        }
        let result = work(address);
        uses.read = Some(self.progress.position());
        result
    }
}
