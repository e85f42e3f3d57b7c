//! Copies between the host and the GPU. They pass through pinned buffers, so the host need not
//! wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rayon::prelude::*;
use strata_core::{Buffer, Readback, Result};

use super::driver::{Address, GpuEvent, MemoryKind, NativeGpu, QueueKind};
use super::memory::{NativeAllocation, address_of};
use super::progress::{Milestone, Position, QueueProgress};
use crate::common::{BYTES_PER_THREAD, DEFAULT_DEADLINE, SERIAL_COPY_BYTES};

/// The size of a large pinned buffer. A longer write is cut into chunks of this size.
const CHUNK_BYTES: usize = 16 << 20;
/// The size of a small pinned buffer, for the inputs and results of a step.
const SMALL_BYTES: usize = 64 << 10;

/// A pinned buffer, and the end of its last use.
struct PinnedBuffer<G: NativeGpu> {
    memory: NativeAllocation<G>,
    last_use: LastUse<G>,
}

enum LastUse<G: NativeGpu> {
    /// A small use on the compute queue, which is not worth an event.
    Before(Position),
    Event(G::Event),
}

/// The reusable pinned buffers of one size, the oldest first.
struct SizeClass<G: NativeGpu> {
    bytes: usize,
    most_in_flight: usize,
    buffers: Mutex<VecDeque<PinnedBuffer<G>>>,
}

/// A pool of pinned buffers, and the writes and reads that pass through them.
pub(crate) struct StagingPool<G: NativeGpu> {
    gpu: Arc<G>,
    pub(super) progress: Arc<QueueProgress<G>>,
    classes: [SizeClass<G>; 2],
}

impl<G: NativeGpu> StagingPool<G> {
    pub fn new(gpu: &Arc<G>, max_buffer: usize) -> Arc<Self> {
        let sizes = [(SMALL_BYTES, 256), (CHUNK_BYTES.min(max_buffer), 2)];
        let class = |(bytes, most_in_flight)| SizeClass {
            bytes,
            most_in_flight,
            buffers: Mutex::default(),
        };
        let progress = Arc::new(QueueProgress::new(gpu));
        Arc::new(Self { gpu: gpu.clone(), progress, classes: sizes.map(class) })
    }

    pub(super) fn chunk_bytes(&self) -> usize {
        self.classes[1].bytes
    }

    /// Queues a write on the compute queue. `to` must have room for `bytes`.
    pub fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.write_spaced(QueueKind::Compute, to, &[bytes], 0)
    }

    /// Queues a write of each of `sources`, `stride` bytes after the start of the one before. The
    /// gaps between them are left undefined.
    pub(super) fn write_spaced(
        &self,
        queue: QueueKind,
        to: Address,
        sources: &[&[u8]],
        stride: usize,
    ) -> Result<()> {
        let parts = parts(sources, stride, BYTES_PER_THREAD.min(self.chunk_bytes()));
        let mut rest = &parts[..];
        while let Some(&(first, _)) = rest.first() {
            let fits = |(at, bytes): &CopyPart| at + bytes.len() - first <= self.chunk_bytes();
            let (chunk, later) = rest.split_at(rest.partition_point(fits));
            // SAFETY: the buffer has that many bytes, and is not touched again before its event.
            self.with_staged_parts(queue, chunk, |from, len| unsafe {
                self.gpu.upload(queue, to + first, from, len)
            })?;
            rest = later;
        }
        Ok(())
    }

    /// Copies `sources` end to end into a pinned buffer, and calls `work` with its address and
    /// length. The buffer is not reused until what `work` adds to `queue` has run.
    pub(super) fn with_staged(
        &self,
        queue: QueueKind,
        sources: &[&[u8]],
        work: impl FnOnce(Address, usize) -> Result<()>,
    ) -> Result<()> {
        let mut end = 0;
        let parts = sources.iter().flat_map(|bytes| bytes.chunks(BYTES_PER_THREAD)).map(|bytes| {
            end += bytes.len();
            (end - bytes.len(), bytes)
        });
        self.with_staged_parts(queue, &Vec::from_iter(parts), work)
    }

    fn with_staged_parts(
        &self,
        queue: QueueKind,
        parts: &[CopyPart],
        work: impl FnOnce(Address, usize) -> Result<()>,
    ) -> Result<()> {
        let (Some(&(first, _)), Some((last, end))) = (parts.first(), parts.last()) else {
            return Ok(());
        };
        let len = last + end.len() - first;
        let mut buffer = self.take(len)?;
        // SAFETY: the buffer is ours alone, idle, and long enough, and the parts do not overlap.
        let copy = |(at, bytes): &CopyPart| unsafe {
            let to = buffer.memory.start().add(at - first);
            to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        };
        if len > SERIAL_COPY_BYTES {
            parts.par_iter().for_each(copy)
        } else {
            parts.iter().for_each(copy)
        }
        work(buffer.memory.address, len)?;
        buffer.last_use = match queue {
            QueueKind::Compute if len <= SMALL_BYTES => LastUse::Before(self.progress.position()),
            _ => LastUse::Event(self.gpu.record_event(queue)?),
        };
        self.keep(buffer);
        Ok(())
    }

    /// Queues one read that joins `parts`. Each is a buffer, an offset and a length.
    pub fn read(self: &Arc<Self>, parts: &[(&Buffer, usize, usize)]) -> Result<Box<dyn Readback>> {
        let located = |&(from, at, len): &_| Ok((address_of(&self.gpu, from, at, len)?, len));
        let parts = parts.iter().map(located).collect::<Result<Vec<_>>>()?;
        self.read_with(parts.iter().map(|&(_, len)| len).sum(), |start| {
            // SAFETY: the buffer is long enough, and is not touched before its event.
            let download =
                |to, &(from, len)| unsafe { self.gpu.download(to, from, len).map(|()| to + len) };
            parts.iter().try_fold(start, download).map(drop)
        })
    }

    /// Returns a read of `len` bytes, which the work that `fill` queues writes at the given address.
    pub(super) fn read_with(
        self: &Arc<Self>,
        len: usize,
        fill: impl FnOnce(Address) -> Result<()>,
    ) -> Result<Box<dyn Readback>> {
        let mut buffer = self.take(len)?;
        fill(buffer.memory.address)?;
        buffer.last_use = LastUse::Before(self.progress.position());
        let end = self.progress.record()?;
        Ok(Box::new(PinnedReadback { pool: self.clone(), buffer: Some(buffer), end, len }))
    }

    /// Returns an idle pinned buffer of at least `len` bytes. It waits for the oldest if too many
    /// are in flight.
    fn take(&self, len: usize) -> Result<PinnedBuffer<G>> {
        let class = self.classes.iter().find(|class| len <= class.bytes);
        let oldest = class.and_then(|class| {
            let mut buffers = class.buffers.lock();
            let is_full = buffers.len() >= class.most_in_flight;
            buffers.pop_front_if(|oldest| is_full || self.has_ended(&oldest.last_use))
        });
        if let Some(buffer) = oldest {
            match &buffer.last_use {
                LastUse::Event(event) => event.wait(DEFAULT_DEADLINE)?,
                LastUse::Before(position) if self.progress.has_passed(*position) => {}
                LastUse::Before(_) => {
                    self.progress.wait(&self.progress.record()?, DEFAULT_DEADLINE)?
                }
            }
            return Ok(buffer);
        }
        let bytes = class.map_or(len, |class| class.bytes);
        Ok(PinnedBuffer {
            memory: NativeAllocation::new(&self.gpu, MemoryKind::Pinned, bytes)?,
            last_use: LastUse::Before(Position::default()),
        })
    }

    fn has_ended(&self, last_use: &LastUse<G>) -> bool {
        match last_use {
            LastUse::Before(position) => self.progress.has_passed(*position),
            LastUse::Event(event) => event.is_complete(),
        }
    }

    /// Puts a buffer back for reuse, unless it has a size that the pool does not keep.
    fn keep(&self, buffer: PinnedBuffer<G>) {
        if let Some(class) = self.classes.iter().find(|class| class.bytes == buffer.memory.bytes) {
            class.buffers.lock().push_back(buffer);
        }
    }
}

/// Some bytes, and their offset in the destination.
type CopyPart<'a> = (usize, &'a [u8]);

/// Cuts `sources`, which go `stride` bytes apart, into parts of at most `most` bytes.
fn parts<'a>(sources: &[&'a [u8]], stride: usize, most: usize) -> Vec<CopyPart<'a>> {
    let each = sources.iter().enumerate();
    each.flat_map(|(i, &bytes)| (i * stride..).step_by(most).zip(bytes.chunks(most))).collect()
}

/// A queued read, whose bytes arrive in a pinned buffer.
struct PinnedReadback<G: NativeGpu> {
    pool: Arc<StagingPool<G>>,
    buffer: Option<PinnedBuffer<G>>,
    end: Milestone<G>,
    len: usize,
}

impl<G: NativeGpu> Readback for PinnedReadback<G> {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Some(buffer) = &self.buffer else { return Ok(Vec::new()) };
        self.pool.progress.wait(&self.end, deadline)?;
        // SAFETY: the copy of that many bytes has ended.
        Ok(unsafe { std::slice::from_raw_parts(buffer.memory.start(), self.len) }.to_vec())
    }
}

impl<G: NativeGpu> Drop for PinnedReadback<G> {
    fn drop(&mut self) {
        self.buffer.take().into_iter().for_each(|buffer| self.pool.keep(buffer));
    }
}
