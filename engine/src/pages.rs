//! Which pages of the KV cache belong to which sequence.

use strata_core::decoder::CacheShape;

use crate::{Error, Result};

pub(crate) const PAGE_SIZE: usize = 64;

pub(crate) struct Pages {
    context: usize,
    per_sequence: usize,
    /// The number of positions that each sequence holds.
    lengths: Vec<usize>,
    /// `[sequences, per_sequence]`. Entries past a sequence's length mean nothing.
    table: Vec<u32>,
    free: Vec<u32>,
}

impl Pages {
    pub fn new(shape: CacheShape, sequences: usize, context: usize) -> Self {
        Self {
            context,
            per_sequence: shape.pages_per_sequence,
            lengths: vec![0; sequences],
            table: vec![0; sequences * shape.pages_per_sequence],
            free: (0..shape.pages as u32).rev().collect(),
        }
    }

    pub fn table(&self) -> &[u32] {
        &self.table
    }

    pub fn len(&self, sequence: usize) -> Result<usize> {
        self.lengths.get(sequence).copied().ok_or_else(|| {
            Error::Input(format!("no sequence {sequence}: there are {}", self.lengths.len()))
        })
    }

    /// Adds a position to a sequence, and gives that position and its slot.
    pub fn push(&mut self, sequence: usize) -> Result<(u32, u32)> {
        let position = self.len(sequence)?;
        let full = || Error::Input(format!("the context of {} tokens is full", self.context));
        if position == self.context {
            return Err(full());
        }
        let page = &mut self.table[sequence * self.per_sequence + position / PAGE_SIZE];
        if position.is_multiple_of(PAGE_SIZE) {
            *page = self.free.pop().ok_or_else(full)?;
        }
        self.lengths[sequence] += 1;
        Ok((position as u32, *page * PAGE_SIZE as u32 + (position % PAGE_SIZE) as u32))
    }

    /// Keeps the first `len` positions. What the others wrote stays in the cache, where no row
    /// sees it before writing its own.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        let held = self.len(sequence)?;
        let len = len.min(held);
        let pages = &self.table[sequence * self.per_sequence..];
        self.free.extend(pages[len.div_ceil(PAGE_SIZE)..held.div_ceil(PAGE_SIZE)].iter().rev());
        self.lengths[sequence] = len;
        Ok(())
    }
}
