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
}

impl UploadSchedule {
    pub fn new(api: Arc<VulkanApi>) -> Self {
        Self { api, batches: Vec::new(), last_upload: 0, batch_bytes: 0 }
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
        if let Some(batch) = self.batches.last_mut()
            && self.batch_bytes < BATCH_BYTES
            && (wait <= batch.wait || self.api.has_computed(wait)?)
        {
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
        Ok(self.api.awaited_upload().is_some_and(|awaited| awaited < upload)
            && !self.api.wait_for_upload(upload, Duration::ZERO)?)
    }

    /// Notes that the main queue's pending work uses a staging buffer, whose upload has been
    /// submitted.
    pub fn note_use(&self, uses: &StagingUses) {
        self.api.await_upload(uses.last_upload.load(Relaxed));
        uses.last_use.store(self.api.submitted() + 1, Relaxed);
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
