//! The loop around dot products that take a whole super-block of weights at a time.
//!
//! Such a kernel leaves the weights in whatever order is cheapest to unpack, and rearranges the
//! activations to match. Those are rearranged once for many rows of weights.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::slice::from_raw_parts;

use bytemuck::{Pod, Zeroable};

use super::formats::BlockFormat;
use super::q8::{Q8SuperBlock, TILE_ROWS};
use super::quantized::prefetch_super_block;
use super::{Activations, PANEL_FLOATS, WeightRows};
use crate::expression::RUN;
use crate::simd::Simd;

/// The super-blocks of each row of activations that are rearranged at a time.
const SUPER_BLOCKS: usize = 4 * PANEL_FLOATS / TILE_ROWS / size_of::<Q8SuperBlock>();

/// The dot products of one format, on one instruction set.
pub(super) trait SuperBlockDots {
    type Format: BlockFormat;
    type Sums: Simd;
    /// A super-block of activations as the kernel reads it, in the room of a [`Q8SuperBlock`].
    type Arranged: Pod;
    /// What is unpacked of the weights a row ahead, so that their products need not wait for it.
    type Unpacked: Zeroable + Copy;

    /// Runs `body` with the kernel's target features.
    #[inline(always)]
    fn enable(body: impl FnOnce()) {
        Self::Sums::enable(body)
    }

    fn arrange(x: &Q8SuperBlock, to: &mut Self::Arranged);

    #[inline(always)]
    fn unpack(_blocks: &[u8], _to: &mut Self::Unpacked) {}

    /// Adds the products of a super-block of weights with each row to `sums`.
    ///
    /// # Safety
    /// `unpacked` is all zeros, or was written by [`Self::unpack`].
    unsafe fn add<const R: usize>(
        blocks: &[u8],
        unpacked: &Self::Unpacked,
        x: &[Self::Arranged; R],
        sums: &mut [Self::Sums; R],
    );
}

pub(super) fn dots<K: SuperBlockDots>(
    weights: WeightRows,
    x: Activations,
    panel: &mut [f32],
    out: &mut [f32],
) {
    let mut row = 0;
    while row < x.rows {
        let out = &mut out[row * RUN..];
        row += match x.rows - row {
            1 => dot_rows::<K, 1>(weights, x, row, panel, out),
            2 => dot_rows::<K, 2>(weights, x, row, panel, out),
            _ => dot_rows::<K, TILE_ROWS>(weights, x, row, panel, out),
        };
    }
}

/// Takes the dot products of `R` rows from `first` on, and returns `R`.
fn dot_rows<K: SuperBlockDots, const R: usize>(
    weights: WeightRows,
    x: Activations,
    first: usize,
    panel: &mut [f32],
    out: &mut [f32],
) -> usize {
    let rows: [_; R] = std::array::from_fn(|row| x.super_blocks(first + row));
    let arranged = bytemuck::cast_slice_mut::<_, K::Arranged>(panel).as_chunks_mut::<R>().0;
    let columns = weights.bytes.len() / weights.row_bytes;
    let mut unpacked = [K::Unpacked::zeroed(); SUPER_BLOCKS];
    K::enable(
        #[inline(always)]
        move || {
            let size = K::Format::SUPER_BLOCK_BYTES;
            for start in (0..rows[0].len()).step_by(SUPER_BLOCKS) {
                let len = SUPER_BLOCKS.min(rows[0].len() - start);
                let arranged = &mut arranged[..len];
                for (index, arranged) in arranged.iter_mut().enumerate() {
                    for row in 0..R {
                        K::arrange(&rows[row][start + index], &mut arranged[row]);
                    }
                }
                // A row that ends within a super-block goes on into the next, against zeros.
                let at = |column: usize| column.min(columns - 1) * weights.row_bytes + start * size;
                let span = len * size;
                let is_short = at(columns) + span > weights.bytes.len();
                let tail = weights.bytes.len().saturating_sub(span);
                let padded =
                    if is_short { pad(&weights.bytes[tail..], 2 * span) } else { Vec::new() };
                let blocks_of = |column| match weights.bytes.get(at(column)..at(column) + span) {
                    Some(blocks) => blocks,
                    None => &padded[at(column) - tail..][..span],
                };
                for (blocks, unpacked) in blocks_of(0).chunks_exact(size).zip(&mut unpacked) {
                    K::unpack(blocks, unpacked);
                }
                for column in 0..columns {
                    let mut sums = [K::Sums::zero(); R];
                    let [own, next] = [blocks_of(column).as_ptr(), blocks_of(column + 1).as_ptr()];
                    for (index, (x, unpacked)) in arranged.iter().zip(&mut unpacked).enumerate() {
                        // SAFETY: both rows have `len` super-blocks.
                        let blocks = unsafe { from_raw_parts(own.add(index * size), size) };
                        let next = unsafe { from_raw_parts(next.add(index * size), size) };
                        prefetch_super_block::<K::Format>(blocks);
                        // SAFETY: only `unpack` writes it.
                        unsafe { K::add(blocks, unpacked, x, &mut sums) };
                        K::unpack(next, unpacked);
                    }
                    for row in 0..R {
                        let out = &mut out[row * RUN + column];
                        *out = if start == 0 { 0.0 } else { *out } + sums[row].sum();
                    }
                }
            }
        },
    );
    R
}

/// Returns `bytes` with zeros up to a length of `len`.
fn pad(bytes: &[u8], len: usize) -> Vec<u8> {
    let mut padded = vec![0; len];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}
