//! Uploads of experts on the copy queue, in order with the pending work.

use std::sync::Arc;
use std::time::Duration;

use strata_core::{Error, Readback, Result};

use super::{BatchingQueue, PendingWork};
use crate::wgpu::api::Region;
use crate::wgpu::schedule::StagingUses;

/// An empty read that ends when a batch of uploads has.
struct UploadDone(Arc<BatchingQueue>, u64);

impl Readback for UploadDone {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        self.0.wait_for_uploads(Some(self.1), deadline).map(|()| Vec::new())
    }
}

impl BatchingQueue {
    /// Queues an upload from one buffer to another on the copy queue. It starts at the next flush,
    /// submission or use of a staging buffer.
    pub fn upload(
        self: &Arc<Self>,
        buffers: [&wgpu::Buffer; 2],
        regions: Vec<Region>,
        uses: &StagingUses,
    ) -> Result<Box<dyn Readback>> {
        let mut pending = self.pending.lock();
        let absent = || Error::Internal("the device has no copy queue".into());
        let batch = pending.uploads.as_mut().ok_or_else(absent)?.push(buffers, regions, uses)?;
        Ok(Box::new(UploadDone(self.clone(), batch)))
    }

    /// Puts the pending work after the last upload to a staging buffer, and before the next.
    pub fn order_use(&self, uses: &StagingUses) -> Result<()> {
        let mut pending = self.pending.lock();
        let Some(uploads) = &pending.uploads else { return Ok(()) };
        if uploads.would_delay_main(uses)? {
            self.submit_pending(&mut pending)?;
        }
        self.start_uploads(&mut pending)?;
        pending.uploads.iter().for_each(|uploads| uploads.note_use(uses));
        Ok(())
    }

    /// Submits to each queue that has commands.
    pub fn flush(&self) -> Result<()> {
        let mut pending = self.pending.lock();
        if !pending.commands.is_empty() {
            self.submit_pending(&mut pending)?;
        }
        self.start_uploads(&mut pending)
    }

    /// Waits for one batch of uploads, or for all.
    pub fn wait_for_uploads(&self, batch: Option<u64>, deadline: Duration) -> Result<()> {
        let mut pending = self.pending.lock();
        let Some(uploads) = &pending.uploads else { return Ok(()) };
        let api = uploads.api.clone();
        let batch = batch.unwrap_or(uploads.last_upload());
        if api.wait_for_upload(batch, Duration::ZERO)? {
            return Ok(());
        }
        self.start_uploads(&mut pending)?;
        drop(pending);
        self.submit_before_waiting()?;
        self.wait_until(deadline, |timeout| api.wait_for_upload(batch, timeout))
    }

    /// Submits the queued uploads, after any pending work that they wait for.
    fn start_uploads(&self, pending: &mut PendingWork) -> Result<()> {
        match &mut pending.uploads {
            Some(uploads) if uploads.waits_for_main() => self.submit_pending(pending).map(drop),
            Some(uploads) => uploads.submit_uploads(),
            None => Ok(()),
        }
    }
}
