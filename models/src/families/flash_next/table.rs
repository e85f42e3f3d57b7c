//! Embeddings of hashed n-grams. The table is too large for most GPUs, and a token reads only a few
//! short rows of it, so the host looks them up and the graph takes the result.

use std::ops::Range;
use std::sync::OnceLock;

use rayon::prelude::*;
use strata_core::Tensor;

use crate::error::{Error, Result};
use crate::host_input::HostInput;

/// A copy to RAM gives up the file's pages after this many rows.
const ROWS_AT_ONCE: usize = 1 << 18;
/// Fewer lookups are not worth another thread.
const LOOKUPS_PER_THREAD: usize = 16;

/// The table of n-gram embeddings, which stays on the host.
#[derive(Debug)]
pub(super) struct NgramTable {
    place: String,
    hash: NgramHash,
    /// Matrices with rows of one length, which follow each other.
    shards: Vec<Tensor>,
    /// The first row of each shard.
    starts: Vec<usize>,
    scale: f32,
    in_ram: OnceLock<Vec<Tensor>>,
}

/// The hash from n-grams to rows of the table. Each head hashes the last few tokens to one of its
/// own rows. The first heads take two tokens, as many more take three, and so on.
#[derive(Clone, Debug)]
pub(super) struct NgramHash {
    /// One for each token of the longest n-gram, the latest first.
    pub multipliers: Vec<u64>,
    /// The rows of each head.
    pub heads: Vec<Range<u64>>,
    /// No n-gram reaches past this token, and it stands in for those that are not there.
    pub boundary: u32,
}

impl NgramHash {
    /// Returns each head's row of the table for the last of `tokens`.
    fn rows(&self, tokens: &[u32]) -> Vec<usize> {
        let mut latest_first = tokens.iter().rev().copied();
        let last = latest_first.next().unwrap_or(self.boundary);
        let earlier = latest_first.take_while(|&token| token != self.boundary);
        let earlier = earlier.chain(std::iter::repeat(self.boundary));

        let mut mixed = u64::from(last).wrapping_mul(self.multipliers[0]);
        let by_length = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        let mut rows = Vec::with_capacity(self.heads.len());
        for ((token, &multiplier), heads) in earlier.zip(&self.multipliers[1..]).zip(by_length) {
            mixed ^= u64::from(token).wrapping_mul(multiplier);
            rows.extend(heads.iter().map(|x| (x.start + mixed % (x.end - x.start)) as usize));
        }
        rows
    }
}

impl NgramTable {
    pub(super) fn new(
        place: &str,
        hash: NgramHash,
        shards: Vec<Tensor>,
        scale: f32,
    ) -> Result<Self> {
        let mut starts = Vec::new();
        let mut rows = 0;
        for shard in &shards {
            starts.push(rows);
            rows += shard.spec().rows();
        }
        if let Some(head) = hash.heads.iter().find(|x| x.is_empty() || x.end > rows as u64) {
            let problem = format!("the n-gram table has {rows} rows, and a head claims {head:?}");
            return Err(Error::invalid(place, problem));
        }
        Ok(Self { place: place.to_owned(), hash, shards, starts, scale, in_ram: OnceLock::new() })
    }

    /// Writes the row of the last of `tokens`, which are a sequence so far.
    fn fill(&self, tokens: &[u32], row: &mut [f32]) {
        let entries = Vec::from_iter(self.hash.rows(tokens).into_iter().map(|x| self.entry(x)));
        // Asking for them all first lets the disk seek them together.
        entries.iter().for_each(Tensor::prefetch);
        let values = entries.iter().flat_map(Tensor::to_f32);
        row.iter_mut().zip(values).for_each(|(to, value)| *to = value * self.scale);
    }

    /// Returns one row of the table.
    fn entry(&self, row: usize) -> Tensor {
        let shard = self.starts.partition_point(|&start| start <= row) - 1;
        let shards = self.in_ram.get().unwrap_or(&self.shards);
        let row = row - self.starts[shard];
        shards[shard].narrow(row..row + 1).expect("every head lies within the table")
    }

    /// Copies a shard to RAM.
    fn copy(&self, shard: &Tensor) -> Result<Tensor> {
        let rows = shard.spec().rows();
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact(shard.spec().bytes()).map_err(|_| {
            let advice = "there is no room in RAM for the n-gram table; set `ngram_table=disk`";
            Error::invalid(&self.place, advice)
        })?;
        for first in (0..rows).step_by(ROWS_AT_ONCE) {
            let piece = shard.narrow(first..rows.min(first + ROWS_AT_ONCE))?;
            bytes.extend_from_slice(piece.bytes());
            piece.release();
        }
        Ok(Tensor::new(shard.dtype(), shard.shape(), bytes)?)
    }
}

impl HostInput for NgramTable {
    fn width(&self) -> usize {
        self.hash.heads.len() * self.shards[0].spec().row_len()
    }

    fn history(&self) -> usize {
        self.hash.multipliers.len()
    }

    fn bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.spec().bytes()).sum()
    }

    fn load(&self) -> Result<()> {
        if !self.is_loaded() {
            let copies = self.shards.iter().map(|shard| self.copy(shard)).collect::<Result<_>>()?;
            self.in_ram.get_or_init(|| copies);
        }
        Ok(())
    }

    fn is_loaded(&self) -> bool {
        self.in_ram.get().is_some()
    }

    fn rows(&self, sequences: &[&[u32]]) -> Vec<f32> {
        let mut rows = vec![0.0; sequences.len() * self.width()];
        let jobs = rows.par_chunks_mut(self.width()).zip(sequences);
        jobs.with_min_len(LOOKUPS_PER_THREAD).for_each(|(row, tokens)| self.fill(tokens, row));
        rows
    }
}
