//! The two products of one row's attention, with keys and with values, straight from the KV cache.
//!
//! Each query head has [`SPLIT_KEYS`] scores, and a run of floats that is padded to whole panels.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use super::kv_format::KvFormat;
use super::split::SPLIT_KEYS;
use crate::matmul::panel_width;
use crate::memory::CACHE_LINE;
use crate::simd::{Simd, prefetch, vectorized};

/// A product, which is given the KV cache's entries, the heads' inputs and their outputs.
pub(super) type KvProduct = fn(&[&[u8]], &[f32], &mut [f32]);

/// Entries are used in blocks of this many while the next block is fetched. They lie too far apart
/// for the hardware to see the pattern.
const BLOCK: usize = 16;

/// A product for a fixed number of heads. It is given a block of entries, the entries after it, the
/// heads' inputs, the length of a padded head, and the outputs.
type ProductTile = fn(&[&[u8]], &[&[u8]], &[f32], usize, &mut [f32]);

/// Writes the dot product of each query head with each key.
pub(super) fn score<S: Simd, E: KvFormat>(keys: &[&[u8]], queries: &[f32], scores: &mut [f32]) {
    let tiles = [score_tile::<S, E, 1>, score_tile::<S, E, 2>, score_tile::<S, E, 4>];
    let heads = scores.len() / SPLIT_KEYS;
    let stride = queries.len() / heads;
    for_each_tile(keys, heads, tiles, |tile, head, first, [block, next]| {
        tile(
            block,
            next,
            &queries[head * stride..],
            stride,
            &mut scores[head * SPLIT_KEYS + first..],
        );
    });
}

/// Adds the values, each times its weight, to `sums`.
pub(super) fn mix<S: Simd, E: KvFormat>(values: &[&[u8]], weights: &[f32], sums: &mut [f32]) {
    let tiles = [mix_tile::<S, E, 1>, mix_tile::<S, E, 2>, mix_tile::<S, E, 4>];
    let heads = weights.len() / SPLIT_KEYS;
    let stride = sums.len() / heads;
    for_each_tile(values, heads, tiles, |tile, head, first, [block, next]| {
        tile(
            block,
            next,
            &weights[head * SPLIT_KEYS + first..],
            stride,
            &mut sums[head * stride..],
        );
    });
}

/// Covers the entries and heads with `tiles`, which take 1, 2 and 4 heads. All heads are done with
/// a block before the next one starts.
fn for_each_tile(
    entries: &[&[u8]],
    heads: usize,
    tiles: [ProductTile; 3],
    mut call: impl FnMut(ProductTile, usize, usize, [&[&[u8]]; 2]),
) {
    entries.iter().take(BLOCK).for_each(|entry| prefetch_entry(entry));
    for (first, block) in (0..).step_by(BLOCK).zip(entries.chunks(BLOCK)) {
        let mut head = 0;
        let mut next = &entries[first + block.len()..];
        while head < heads {
            let size = (heads - head).ilog2().min(2) as usize;
            call(tiles[size], head, first, [block, std::mem::take(&mut next)]);
            head += 1 << size;
        }
    }
}

#[inline(always)]
fn prefetch_entry(entry: &[u8]) {
    entry.chunks(CACHE_LINE).for_each(|line| prefetch(line.as_ptr()));
}

fn score_tile<S: Simd, E: KvFormat, const H: usize>(
    keys: &[&[u8]],
    next: &[&[u8]],
    queries: &[f32],
    stride: usize,
    scores: &mut [f32],
) {
    let bytes = keys[0].len();
    let len = E::len(keys[0].len());
    assert!(len.next_multiple_of(S::LANES) <= stride && H * stride <= queries.len());
    vectorized!(S, {
        let scores = &mut scores[..(H - 1) * SPLIT_KEYS + BLOCK];
        for first in (0..keys.len().min(BLOCK)).step_by(2) {
            next.iter().skip(first).take(2).for_each(|key| prefetch_entry(key));
            let pair = [keys[first], keys[(first + 1).min(keys.len() - 1)]];
            let pair = [&pair[0][..bytes], &pair[1][..bytes]];
            let mut sums = [[S::zero(); 2]; H];
            for at in (0..len).step_by(S::LANES) {
                let keys = [E::vector(pair[0], at), E::vector(pair[1], at)];
                for head in 0..H {
                    // SAFETY: as asserted, each query is padded to whole vectors.
                    let query = unsafe { S::read(queries.as_ptr().add(head * stride + at)) };
                    let [a, b] = sums[head];
                    sums[head] = [query.mul_add(keys[0], a), query.mul_add(keys[1], b)];
                }
            }
            for head in 0..H {
                scores[head * SPLIT_KEYS + first] = sums[head][0].sum();
                scores[head * SPLIT_KEYS + first + 1] = sums[head][1].sum();
            }
        }
    })
}

fn mix_tile<S: Simd, E: KvFormat, const H: usize>(
    values: &[&[u8]],
    next: &[&[u8]],
    weights: &[f32],
    stride: usize,
    out: &mut [f32],
) {
    vectorized!(S, {
        let weights = &weights[..(H - 1) * SPLIT_KEYS + BLOCK];
        for column in (0..stride).step_by(panel_width::<S>()) {
            let mut sums = [[S::zero(); 2]; H];
            for (key, value) in (0..BLOCK).zip(values) {
                if let Some(next) = next.get(key) {
                    prefetch(next.as_ptr().wrapping_add(E::offset(column)));
                }
                let value: [S; 2] = E::pair(value, column);
                for head in 0..H {
                    let weight = S::splat(weights[head * SPLIT_KEYS + key]);
                    let [a, b] = sums[head];
                    sums[head] = [weight.mul_add(value[0], a), weight.mul_add(value[1], b)];
                }
            }
            for head in 0..H {
                let out = &mut out[head * stride + column..][..panel_width::<S>()];
                (S::load(out) + sums[head][0]).store(out);
                (S::load(&out[S::LANES..]) + sums[head][1]).store(&mut out[S::LANES..]);
            }
        }
    })
}
