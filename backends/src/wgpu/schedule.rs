//! The order between uploads on the copy queue and the main queue's uses of their staging buffers.
//!
//! Each queue signals a timeline, and a staging buffer remembers its last value on both. Work is
//! submitted only after all that it waits for, so neither queue can block the other for good.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::vulkan::{BufferCopy, CopyBatch, CopyQueue, Region, VulkanBuffer};

/// Uploads join a batch until it has this many bytes. A batch costs the driver some microseconds,
/// but a use of one upload waits for all of its batch.
const BATCH_BYTES: usize = 8 << 20;

/// A staging buffer that both queues use. Its values change only under the main queue's lock.
pub(super) struct SharedStaging {
    pub buffer: VulkanBuffer,
    /// The value that the copy queue signals after its last upload.
    last_upload: AtomicU64,
    /// The value that the main queue signals after its last use.
    last_use: AtomicU64,
}

impl SharedStaging {
    pub fn new(buffer: VulkanBuffer) -> Self {
        Self { buffer, last_upload: AtomicU64::new(0), last_use: AtomicU64::new(0) }
    }
}

/// The copy queue, and what each queue has yet to submit.
pub(super) struct UploadSchedule {
    pub queue: CopyQueue,
    /// The batches that have not been submitted.
    batches: Vec<CopyBatch>,
    /// The value of the newest batch.
    last_upload: u64,
    /// The value of the newest submission to the main queue that used a staging buffer.
    last_use: u64,
    /// The batch that the main queue's pending work waits for, if it uses a staging buffer.
    awaited: Option<u64>,
}

impl UploadSchedule {
    pub fn new(queue: CopyQueue) -> Self {
        Self { queue, batches: Vec::new(), last_upload: 0, last_use: 0, awaited: None }
    }

    pub fn last_upload(&self) -> u64 {
        self.last_upload
    }

    /// Queues an upload after all earlier uses of its target. Returns the value of its batch.
    pub fn push(&mut self, from: &VulkanBuffer, regions: Vec<Region>, to: &SharedStaging) -> u64 {
        let wait = to.last_use.load(Relaxed);
        let copy = BufferCopy { from: from.clone(), to: to.buffer.clone(), regions };
        let can_join = |batch: &&mut CopyBatch| {
            let regions = batch.copies.iter().flat_map(|copy| &copy.regions);
            regions.map(|region| region.len).sum::<usize>() < BATCH_BYTES
                && to.last_upload.load(Relaxed) != batch.signal
                && (wait <= batch.wait || self.queue.used().has_reached(wait))
        };
        if let Some(batch) = self.batches.last_mut().filter(can_join) {
            batch.wait = batch.wait.max(wait);
            batch.copies.push(copy);
        } else {
            self.last_upload += 1;
            self.batches.push(CopyBatch { wait, signal: self.last_upload, copies: vec![copy] });
        }
        to.last_upload.store(self.last_upload, Relaxed);
        self.last_upload
    }

    /// Returns whether a queued upload waits for the main queue's pending work.
    pub fn waits_for_main(&self) -> bool {
        self.batches.iter().any(|batch| batch.wait > self.last_use)
    }

    /// Returns whether a use of `staging` would hold up pending work that needs only earlier
    /// uploads. The bus would then stand idle while that work caught up.
    pub fn would_delay_main(&self, staging: &SharedStaging) -> bool {
        let upload = staging.last_upload.load(Relaxed);
        self.awaited.is_some_and(|awaited| awaited < upload)
            && !self.queue.copied().has_reached(upload)
    }

    /// Notes that the main queue's pending work uses `staging`, whose upload has been submitted.
    pub fn note_use(&mut self, staging: &SharedStaging) {
        self.awaited = self.awaited.max(Some(staging.last_upload.load(Relaxed)));
        staging.last_use.store(self.last_use + 1, Relaxed);
    }

    /// Runs `submit`, which submits the main queue's pending work, with its wait and its signal.
    pub fn submit_main<T>(&mut self, main: &wgpu::Queue, submit: impl FnOnce() -> T) -> T {
        let Some(awaited) = self.awaited else { return submit() };
        let values = [awaited, self.last_use + 1];
        let (result, is_submitted) = self.queue.around_main(main, values, submit);
        if is_submitted {
            self.last_use += 1;
            self.awaited = None;
        }
        result
    }

    /// Submits the queued uploads, none of which may wait for pending work.
    pub fn submit_uploads(&mut self) -> Result<(), String> {
        if self.waits_for_main() {
            return Err("an upload waits for work that could not be submitted".into());
        }
        if self.batches.is_empty() {
            return Ok(());
        }
        self.queue.submit(std::mem::take(&mut self.batches))
    }
}
