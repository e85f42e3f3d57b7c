//! The order between uploads on the copy queue and the main queue's uses of their staging buffers.
//!
//! Each queue signals a timeline, and a staging buffer remembers its last value on both. Work is
//! submitted only after all that it waits for, so neither queue can block the other for good.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use strata_core::{Error, Result};

use super::api::{Command, Region};
use super::vulkan::{CopyBatch, VulkanApi};

/// Uploads join a batch until it has this many bytes. A batch costs the driver some microseconds,
/// but a use of one upload waits for all of its batch.
const BATCH_BYTES: usize = 8 << 20;

/// When each queue last used a staging buffer. It changes only under the lock of the pending work.
#[derive(Default)]
pub(super) struct StagingUses {
    /// The value that the copy queue signals after its last upload.
    last_upload: AtomicU64,
    /// The value that the main queue signals after its last use.
    last_use: AtomicU64,
}

/// What each queue has yet to submit.
pub(super) struct UploadSchedule {
    pub api: Arc<VulkanApi>,
    /// The batches that have not been submitted.
    batches: Vec<CopyBatch>,
    /// The value of the newest batch, and its bytes.
    last_upload: u64,
    batch_bytes: usize,
    /// The batch that the main queue's pending work waits for, if it uses a staging buffer.
    awaited: Option<u64>,
}

impl UploadSchedule {
    pub fn new(api: Arc<VulkanApi>) -> Self {
        Self { api, batches: Vec::new(), last_upload: 0, batch_bytes: 0, awaited: None }
    }

    pub fn last_upload(&self) -> u64 {
        self.last_upload
    }

    /// Queues an upload after all earlier `uses` of its target. Returns the value of its batch.
    pub fn push(
        &mut self,
        [from, to]: [&wgpu::Buffer; 2],
        regions: Vec<Region>,
        uses: &StagingUses,
    ) -> Result<u64> {
        let wait = uses.last_use.load(Relaxed);
        let bytes = regions.iter().map(|region| region.len).sum::<usize>();
        let copy = Command::Copy { from: from.clone(), to: to.clone(), regions };
        let is_free = self.api.has_computed(wait)?;
        let can_join = |batch: &&mut CopyBatch| {
            self.batch_bytes < BATCH_BYTES && (wait <= batch.wait || is_free)
        };
        if let Some(batch) = self.batches.last_mut().filter(can_join) {
            batch.wait = batch.wait.max(wait);
            batch.copies.push(copy);
            self.batch_bytes += bytes;
        } else {
            self.last_upload += 1;
            self.batches.push(CopyBatch { wait, signal: self.last_upload, copies: vec![copy] });
            self.batch_bytes = bytes;
        }
        uses.last_upload.store(self.last_upload, Relaxed);
        Ok(self.last_upload)
    }

    /// Returns whether a queued upload waits for the main queue's pending work.
    pub fn waits_for_main(&self) -> bool {
        self.batches.iter().any(|batch| batch.wait > self.api.submitted())
    }

    /// Returns whether a new use of a staging buffer would hold up pending work that needs only
    /// earlier uploads. The bus would then stand idle while that work caught up.
    pub fn would_delay_main(&self, uses: &StagingUses) -> Result<bool> {
        let upload = uses.last_upload.load(Relaxed);
        Ok(self.awaited.is_some_and(|awaited| awaited < upload)
            && !self.api.wait_for_upload(upload, Duration::ZERO)?)
    }

    /// Notes that the main queue's pending work uses a staging buffer, whose upload has been
    /// submitted.
    pub fn note_use(&mut self, uses: &StagingUses) {
        self.awaited = self.awaited.max(Some(uses.last_upload.load(Relaxed)));
        uses.last_use.store(self.api.submitted() + 1, Relaxed);
    }

    /// Has the main queue's pending work, which is about to be submitted, wait for its uploads.
    pub fn before_main(&mut self) {
        self.awaited.take().into_iter().for_each(|batch| self.api.await_upload(batch));
    }

    /// Submits the queued uploads, none of which may wait for pending work.
    pub fn submit_uploads(&mut self) -> Result<()> {
        if self.waits_for_main() {
            return Err(Error::Internal("an upload waits for work that was not submitted".into()));
        }
        if self.batches.is_empty() {
            return Ok(());
        }
        self.api.submit_uploads(std::mem::take(&mut self.batches))
    }
}
