//! Reads, writes and restores regions of a program's buffers.

use std::ops::Range;

use crate::offload::Snapshot;
use crate::{Buffer, Program, Result};

/// Bytes that are a NaN as `F32` and as `F16`, and an id past any table.
const POISON: [u8; 4] = 0x7fff_7fff_u32.to_le_bytes();
const CHUNK_BYTES: usize = 1 << 20;
/// The limit on queued writes, because a driver holds a copy of each until it has happened.
const WRITES_IN_FLIGHT: usize = 16;

/// A buffer, and some of its bytes.
pub(super) type Region<'a> = (&'a Buffer, Range<usize>);

/// Returns the first `bytes` of a buffer, in whole words.
pub(super) fn start_of(buffer: &Buffer, bytes: usize) -> Region<'_> {
    (buffer, 0..bytes.next_multiple_of(4))
}

/// Returns the regions of some entries of `len` bytes each. Neighbours share one.
pub(super) fn entries<'a>(buffer: &'a Buffer, len: usize, indices: &[usize]) -> Vec<Region<'a>> {
    let runs = indices.chunk_by(|a, b| a + 1 == *b);
    runs.map(|run| (buffer, run[0] * len..(run[0] + run.len()) * len)).collect()
}

impl Program {
    /// Reads regions, which need not be whole words.
    pub(super) fn fetch(&self, regions: &[Region]) -> Result<Vec<Vec<u8>>> {
        let queue = |(buffer, range): &Region| {
            let start = range.start / 4 * 4;
            self.device().read(buffer, start, range.end.next_multiple_of(4) - start)
        };
        let reads: Vec<_> = regions.iter().map(queue).collect::<Result<_>>()?;
        let trimmed = reads.into_iter().zip(regions).map(|(read, (_, range))| {
            let mut bytes = read.wait(self.deadline())?;
            bytes.drain(..range.start % 4);
            bytes.truncate(range.len());
            Ok(bytes)
        });
        trimmed.collect()
    }

    pub(super) fn put(&self, regions: &[Region], contents: &[Vec<u8>]) -> Result<()> {
        let mut pairs = regions.iter().zip(contents);
        pairs.try_for_each(|((buffer, range), bytes)| {
            self.device().write(buffer, range.start, bytes)
        })
    }

    /// Repeats `pattern` over a region.
    pub(super) fn fill(&self, (buffer, range): &Region, pattern: &[u8]) -> Result<()> {
        for (count, start) in (1..).zip(range.clone().step_by(pattern.len())) {
            self.device().write(buffer, start, &pattern[..pattern.len().min(range.end - start)])?;
            if count % WRITES_IN_FLIGHT == 0 {
                self.wait()?;
            }
        }
        Ok(())
    }

    /// Fills a region with [`POISON`].
    pub(super) fn poison(&self, region: &Region) -> Result<()> {
        self.fill(region, &POISON.repeat(region.1.len().clamp(4, CHUNK_BYTES) / 4))
    }

    /// Runs `work`, and then puts back what `regions` held, and the state of any expert cache.
    pub(super) fn preserving<T>(
        &self,
        regions: &[Region],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let saved = self.fetch(regions)?;
        let snapshot = Snapshot::of(self.device())?;
        let result = work();
        let restored = self.put(regions, &saved).and_then(|()| snapshot.restore(self.device()));
        result.and_then(|value| restored.map(|()| value))
    }
}
