//! The part of the queue that serves the expert cache: uploads on the copy queue, and small data
//! that travels with a submission.

use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_core::{Error, Readback, Result};

use super::{BatchingQueue, BoundDispatch, PendingWork};
use crate::wgpu::schedule::{SharedStaging, UploadSchedule};
use crate::wgpu::vulkan::{CopyQueue, Region, VulkanBuffer};

/// The most bytes that travel with one submission, for its dispatches to read.
pub(in crate::wgpu) const INLINE_BYTES: usize = 1 << 20;
/// Any device can bind a buffer at multiples of this.
const BINDING_ALIGNMENT: usize = 256;

/// A function that waits for bytes from another device, and writes them into inline data.
pub(in crate::wgpu) type InlineFill = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;

/// An empty read that ends when a batch of uploads has.
struct UploadDone(Arc<BatchingQueue>, u64);

impl Readback for UploadDone {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        self.0.wait_for_uploads(Some(self.1), deadline).map(|()| Vec::new())
    }
}

impl BatchingQueue {
    pub fn with_copy_queue(mut self, copy_queue: Option<CopyQueue>) -> Self {
        self.pending.get_mut().uploads = copy_queue.map(UploadSchedule::new);
        self
    }

    pub fn has_copy_queue(&self) -> bool {
        self.pending.lock().uploads.is_some()
    }

    /// Queues an upload on the copy queue. It starts at the next flush, submission or use of a
    /// staging buffer.
    pub fn upload(
        self: &Arc<Self>,
        from: &VulkanBuffer,
        regions: Vec<Region>,
        to: &SharedStaging,
    ) -> Result<Box<dyn Readback>> {
        let mut pending = self.pending.lock();
        let absent = || Error::Internal("the device has no copy queue".into());
        let batch = pending.uploads.as_mut().ok_or_else(absent)?.push(from, regions, to);
        Ok(Box::new(UploadDone(self.clone(), batch)))
    }

    /// Puts the pending work after the last upload to `staging`, and before the next.
    pub fn order_use(&self, staging: &SharedStaging) -> Result<()> {
        let mut pending = self.pending.lock();
        if pending.uploads.as_ref().is_some_and(|uploads| uploads.would_delay_main(staging)) {
            self.submit_pending(&mut pending)?;
        }
        self.start_uploads(&mut pending)?;
        pending.uploads.iter_mut().for_each(|uploads| uploads.note_use(staging));
        Ok(())
    }

    /// Submits to each queue that has commands.
    pub fn flush(&self) -> Result<()> {
        let mut pending = self.pending.lock();
        if pending.has_commands() {
            self.submit_pending(&mut pending)?;
        }
        self.start_uploads(&mut pending)
    }

    /// Submits the pending commands before the host waits, so that the device runs them meanwhile.
    /// A submission can itself wait for a read, so this never waits for the lock or for arrivals.
    pub(super) fn submit_before_waiting(&self) -> Result<()> {
        match self.pending.try_lock().filter(|x| x.has_commands() && !x.has_arrivals()) {
            Some(mut pending) => self.submit_pending(&mut pending).map(drop),
            None => Ok(()),
        }
    }

    /// Waits for one batch of uploads, or for all, and lets go of their buffers.
    pub fn wait_for_uploads(&self, batch: Option<u64>, deadline: Duration) -> Result<()> {
        let mut pending = self.pending.lock();
        let Some(uploads) = &pending.uploads else { return Ok(()) };
        let copied = uploads.queue.copied().clone();
        let batch = batch.unwrap_or(uploads.last_upload());
        if !copied.has_reached(batch) {
            self.start_uploads(&mut pending)?;
            drop(pending);
            self.submit_before_waiting()?;
            let started = Instant::now();
            while started.elapsed() < self.spin.min(deadline) && !copied.has_reached(batch) {
                std::hint::spin_loop();
            }
            if !copied.wait(batch, deadline).map_err(|error| self.failure(error))? {
                return Err(self.timeout(deadline));
            }
            pending = self.pending.lock();
        }
        pending.uploads.iter_mut().for_each(|uploads| uploads.queue.retire());
        Ok(())
    }

    /// Encodes the clearing of a buffer.
    pub fn clear(&self, buffer: &wgpu::Buffer) -> Result<()> {
        self.encode(|encoder| encoder.clear_buffer(buffer, 0, None))
    }

    /// Queues a dispatch that reads `parts`, which come to at most [`INLINE_BYTES`]. `bind` is given
    /// the place where they will lie, one after another. `fill` may rewrite them at the submission.
    pub fn dispatch_inline(
        &self,
        parts: &[&[u8]],
        fill: Option<InlineFill>,
        bind: impl FnOnce(wgpu::BufferBinding) -> Result<BoundDispatch>,
    ) -> Result<()> {
        let len = parts.iter().map(|part| part.len()).sum::<usize>();
        let len = len.next_multiple_of(BINDING_ALIGNMENT);
        let mut pending = self.pending.lock();
        if pending.inline.len() + len > INLINE_BYTES {
            self.submit_pending(&mut pending)?;
        }
        let buffer = pending.inline_buffer.take().map_or_else(|| self.storage(INLINE_BYTES), Ok)?;
        let offset = pending.inline.len();
        let bound = bind(wgpu::BufferBinding {
            buffer: pending.inline_buffer.insert(buffer),
            offset: offset as u64,
            size: wgpu::BufferSize::new(len as u64),
        })?;
        pending.dispatches.push(bound);
        parts.iter().for_each(|part| pending.inline.extend_from_slice(part));
        pending.inline.resize(offset + len, 0);
        pending.inline_arrivals.extend(fill.map(|fill| (offset, fill)));
        Ok(())
    }

    /// Hands `commands` to wgpu, with their inline data and in order with the copy queue.
    pub(super) fn submit_commands(
        &self,
        pending: &mut PendingWork,
        commands: Vec<wgpu::CommandBuffer>,
    ) -> Result<wgpu::SubmissionIndex> {
        for (offset, fill) in pending.inline_arrivals.drain(..) {
            fill(&mut pending.inline[offset..])?;
        }
        if let Some(buffer) = pending.inline_buffer.as_ref().filter(|_| !pending.inline.is_empty())
        {
            self.queue.write_buffer(buffer, 0, &pending.inline);
            pending.inline.clear();
        }
        let submit = || self.queue.submit(commands).ok_or_else(|| self.lost());
        let Some(uploads) = &mut pending.uploads else { return submit() };
        let submission = uploads.submit_main(&self.queue, submit)?;
        uploads.submit_uploads().map_err(|error| self.failure(error))?;
        Ok(submission)
    }

    /// Submits the queued uploads, after any pending work that they wait for.
    fn start_uploads(&self, pending: &mut PendingWork) -> Result<()> {
        match &mut pending.uploads {
            Some(uploads) if uploads.waits_for_main() => self.submit_pending(pending).map(drop),
            Some(uploads) => uploads.submit_uploads().map_err(|error| self.failure(error)),
            None => Ok(()),
        }
    }
}
