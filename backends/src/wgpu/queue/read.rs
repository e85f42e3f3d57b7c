//! Reads from the device, whose bytes arrive in mapped buffers.

use std::sync::Arc;
use std::time::Duration;

use strata_core::{Readback, Result};
use wgpu::BufferUsages;

use super::BatchingQueue;
use crate::wgpu::api::{Region, Submission};

/// Reads up to this size reuse their buffers, so that decoding and short prompts allocate nothing.
const SMALL_READ: usize = 8 << 20;
/// The size of the smallest buffer for reads.
const MIN_READ: usize = 128 << 10;

/// A read that has been submitted.
struct MappedReadback {
    queue: Arc<BatchingQueue>,
    buffer: wgpu::Buffer,
    submission: Submission,
    len: usize,
}

impl BatchingQueue {
    /// Submits one read that joins `parts`. Each part is a buffer, an offset and a length.
    pub fn read(
        self: &Arc<Self>,
        parts: &[(&wgpu::Buffer, usize, usize)],
    ) -> Result<Box<dyn Readback>> {
        let len = parts.iter().map(|(_, _, len)| len).sum::<usize>();
        let size = if len <= SMALL_READ { len.next_power_of_two().max(MIN_READ) } else { len };
        let spare = self.spare_reads.lock().extract_if(.., |x| x.size() == size as u64).next();
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = spare.map_or_else(|| self.api.allocate(size, usage), Ok)?;
        let mut to = 0;
        for &(source, from, len) in parts {
            self.copy(source, &buffer, vec![Region { from, to, len }]);
            to += len;
        }
        let submission = self.submit()?;
        Ok(Box::new(MappedReadback { queue: self.clone(), buffer, submission, len }))
    }
}

impl Readback for MappedReadback {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Self { queue, buffer, submission, len } = *self;
        queue.submit_before_waiting()?;
        queue.wait(&submission, deadline)?;
        queue.api.map(&buffer)?;
        let bytes =
            buffer.get_mapped_range(..).map_err(|error| queue.gpu.failure(error))?[..len].to_vec();
        if len <= SMALL_READ {
            queue.api.unmap(&buffer)?;
            queue.spare_reads.lock().push(buffer);
        }
        Ok(bytes)
    }
}
