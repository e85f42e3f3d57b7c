//! Copies between the host and the card, through pinned memory so that the host need not wait.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rayon::prelude::*;
use strata_core::{Readback, Result};

use super::{Address, Card, Mark, Memory, PATIENCE, Queue, Side};
use crate::common::{BYTES_PER_THREAD, LONE_COPY_BYTES, lock};

const PIECE_BYTES: usize = 16 << 20;
const SMALL_BYTES: usize = 64 << 10;

/// Pinned memory, and what ends its last use.
struct Stage<C: Card> {
    pinned: Memory<C>,
    used: Option<C::Mark>,
}

impl<C: Card> Stage<C> {
    fn wait(&self, deadline: Duration) -> Result<()> {
        self.used.as_ref().map_or(Ok(()), |mark| mark.wait(deadline))
    }
}

/// Stages of one size, the oldest first.
struct Pool<C: Card> {
    bytes: usize,
    most_in_flight: usize,
    stages: Mutex<VecDeque<Stage<C>>>,
}

pub(crate) struct Stages<C: Card> {
    card: Arc<C>,
    pools: [Pool<C>; 2],
}

impl<C: Card> Stages<C> {
    pub fn new(card: &Arc<C>, max_buffer: usize) -> Arc<Self> {
        let sizes = [(SMALL_BYTES, 64), (PIECE_BYTES.min(max_buffer), 2)];
        let pool =
            |(bytes, most_in_flight)| Pool { bytes, most_in_flight, stages: Mutex::default() };
        Arc::new(Self { card: card.clone(), pools: sizes.map(pool) })
    }

    pub(super) fn piece_bytes(&self) -> usize {
        self.pools[1].bytes
    }

    /// `to` must have room for `bytes`.
    pub fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.write_spaced(Queue::Work, to, &[bytes], 0)
    }

    /// Writes each of `sources` `stride` bytes after the one before. The gaps get anything.
    pub(super) fn write_spaced(
        &self,
        queue: Queue,
        to: Address,
        sources: &[&[u8]],
        stride: usize,
    ) -> Result<()> {
        let parts = parts(sources, stride, BYTES_PER_THREAD.min(self.piece_bytes()));
        let mut rest = &parts[..];
        while let Some(&(first, _)) = rest.first() {
            let fits = |(at, bytes): &Part| at + bytes.len() - first <= self.piece_bytes();
            let (piece, later) = rest.split_at(rest.partition_point(fits));
            // SAFETY: the stage has that many bytes, and is not touched again before its mark.
            self.lend_parts(queue, piece, |from, len| unsafe {
                self.card.upload(queue, to + first, from, len)
            })?;
            rest = later;
        }
        Ok(())
    }

    /// Puts `sources` end to end in pinned memory, for what `work` adds to a queue.
    pub(super) fn lend(
        &self,
        queue: Queue,
        sources: &[&[u8]],
        work: impl FnOnce(Address, usize) -> Result<()>,
    ) -> Result<()> {
        let mut end = 0;
        let parts = sources.iter().flat_map(|bytes| bytes.chunks(BYTES_PER_THREAD)).map(|bytes| {
            end += bytes.len();
            (end - bytes.len(), bytes)
        });
        self.lend_parts(queue, &Vec::from_iter(parts), work)
    }

    fn lend_parts(
        &self,
        queue: Queue,
        parts: &[Part],
        work: impl FnOnce(Address, usize) -> Result<()>,
    ) -> Result<()> {
        let (Some(&(first, _)), Some((last, end))) = (parts.first(), parts.last()) else {
            return Ok(());
        };
        let len = last + end.len() - first;
        let mut stage = self.take(len)?;
        // SAFETY: the stage is ours alone, idle, and long enough, and the parts do not overlap.
        let copy = |(at, bytes): &Part| unsafe {
            let to = stage.pinned.start().add(at - first);
            to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        };
        if len > LONE_COPY_BYTES {
            parts.par_iter().for_each(copy)
        } else {
            parts.iter().for_each(copy)
        }
        work(stage.pinned.address, len)?;
        stage.used = Some(self.card.mark(queue)?);
        self.keep(stage);
        Ok(())
    }

    /// `from` must have `len` bytes.
    pub fn read(self: &Arc<Self>, from: Address, len: usize) -> Result<Box<dyn Readback>> {
        let mut stage = self.take(len)?;
        // SAFETY: the stage is long enough, and is not touched before its mark.
        unsafe { self.card.download(stage.pinned.address, from, len) }?;
        stage.used = Some(self.card.mark(Queue::Work)?);
        Ok(Box::new(Read { stages: self.clone(), stage: Some(stage), len }))
    }

    /// An idle stage of at least `len` bytes.
    fn take(&self, len: usize) -> Result<Stage<C>> {
        let pool = self.pools.iter().find(|pool| len <= pool.bytes);
        let oldest = pool.and_then(|pool| {
            let mut stages = lock(&pool.stages);
            let is_full = stages.len() >= pool.most_in_flight;
            stages.pop_front_if(|oldest| is_full || oldest.used.iter().all(Mark::has_passed))
        });
        if let Some(stage) = oldest {
            return stage.wait(PATIENCE).map(|()| stage);
        }
        let bytes = pool.map_or(len, |pool| pool.bytes);
        Ok(Stage { pinned: Memory::new(&self.card, Side::Host, bytes)?, used: None })
    }

    fn keep(&self, stage: Stage<C>) {
        if let Some(pool) = self.pools.iter().find(|pool| pool.bytes == stage.pinned.bytes) {
            lock(&pool.stages).push_back(stage);
        }
    }
}

/// Some bytes, and their offset where they are going.
type Part<'a> = (usize, &'a [u8]);

fn parts<'a>(sources: &[&'a [u8]], stride: usize, most: usize) -> Vec<Part<'a>> {
    let each = sources.iter().enumerate();
    each.flat_map(|(i, &bytes)| (i * stride..).step_by(most).zip(bytes.chunks(most))).collect()
}

struct Read<C: Card> {
    stages: Arc<Stages<C>>,
    stage: Option<Stage<C>>,
    len: usize,
}

impl<C: Card> Readback for Read<C> {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Some(stage) = &self.stage else { return Ok(Vec::new()) };
        stage.wait(deadline)?;
        // SAFETY: the copy of that many bytes has ended.
        Ok(unsafe { std::slice::from_raw_parts(stage.pinned.start(), self.len) }.to_vec())
    }
}

impl<C: Card> Drop for Read<C> {
    fn drop(&mut self) {
        self.stage.take().into_iter().for_each(|stage| self.stages.keep(stage));
    }
}
