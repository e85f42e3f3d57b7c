//! Dot products for the codebook formats, with a block's eight groups in the eight lanes.
//!
//! Looking entries up is most of the work, and it costs the same whichever lanes they go to. With a
//! group in each lane, products add up as integers, and scales and signs are unpacked once for the
//! whole block rather than once for each group.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use super::formats::{BlockFormat, Scales};
use super::q8::{Q8SuperBlock, TILE_ROWS};
use super::quantized::{self, prefetch_super_block};
use super::{Activations, PANEL_FLOATS, Routines, WeightRows};
use crate::expression::RUN;
use crate::simd::{Simd, Simd8, vectorized};

/// A super-block's quants, or the indices of a block's entries: eight lines, each with a word of
/// each group.
pub(super) type WordLines = [[u32; 8]; 8];

/// The super-blocks of each row whose quants are transposed at a time.
const SUPER_BLOCKS: usize = PANEL_FLOATS / TILE_ROWS / 64;

/// A format whose blocks can be unpacked with a group in each lane.
pub(super) trait Transposed: BlockFormat {
    /// Writes the indices of the block's entries, if they have to be put together from parts.
    #[inline(always)]
    fn indices<N: Simd8>(_block: &[u8], _indices: &mut WordLines) {}

    /// Returns, for each group, a bit for each weight that is negative.
    #[inline(always)]
    fn signs<N: Simd8>(_block: &[u8]) -> N::Ints {
        N::splat_ints(0)
    }

    /// Returns the eight quants of each group that start at `8 * quarter`, in two vectors.
    ///
    /// # Safety
    /// `indices` are zeros, or were written by [`Self::indices`].
    unsafe fn quarter<N: Simd8>(
        block: &[u8],
        indices: &WordLines,
        signs: N::Ints,
        quarter: usize,
    ) -> [N::Ints; 2];
}

pub(super) fn routines<S: Simd, F: Transposed>() -> Routines {
    quantized::routines_with::<S, F>(dots::<S::Simd8, F>)
}

fn dots<N: Simd8, F: Transposed>(
    weights: WeightRows,
    x: Activations,
    panel: &mut [f32],
    out: &mut [f32],
) {
    let mut row = 0;
    while row < x.rows {
        let out = &mut out[row * RUN..];
        row += match x.rows - row {
            1 => dot_rows::<N, F, 1>(weights, x, row, panel, out),
            2 => dot_rows::<N, F, 2>(weights, x, row, panel, out),
            _ => dot_rows::<N, F, TILE_ROWS>(weights, x, row, panel, out),
        };
    }
}

/// Takes the dot products of `R` rows from `first` on, and returns `R`.
fn dot_rows<N: Simd8, F: Transposed, const R: usize>(
    weights: WeightRows,
    x: Activations,
    first: usize,
    panel: &mut [f32],
    out: &mut [f32],
) -> usize {
    let rows: [_; R] = std::array::from_fn(|row| x.super_blocks(first + row));
    let quants: &mut [WordLines] = bytemuck::cast_slice_mut(panel);
    vectorized!(N, {
        for start in (0..rows[0].len()).step_by(SUPER_BLOCKS) {
            let len = SUPER_BLOCKS.min(rows[0].len() - start);
            let quants = quants[..len * R].as_chunks_mut::<R>().0;
            let mut super_blocks = rows;
            for row in 0..R {
                super_blocks[row] = &rows[row][start..][..len];
                for (super_block, quants) in super_blocks[row].iter().zip(&mut *quants) {
                    transpose::<N>(&super_block.quants, &mut quants[row]);
                }
            }
            // The indices are written a block ahead, so that reading them need not wait.
            let mut indices = [WordLines::default(); 2];
            let mut current = 0;
            F::indices::<N>(&weights.bytes[start * F::BYTES..][..F::BYTES], &mut indices[0]);
            for column in 0..weights.bytes.len() / weights.row_bytes {
                let at = column * weights.row_bytes + start * F::BYTES;
                let blocks = weights.bytes[at..][..len * F::BYTES].chunks_exact(F::BYTES);
                let mut sums = [N::zero(); R];
                for (index, (block, quants)) in blocks.zip(&*quants).enumerate() {
                    prefetch_super_block::<F>(block);
                    let next =
                        if index + 1 < len { (index + 1) * F::BYTES } else { weights.row_bytes };
                    if let Some(next) = weights.bytes.get(at + next..at + next + F::BYTES) {
                        F::indices::<N>(next, &mut indices[1 - current]);
                    }
                    let x = quantized::super_blocks_at(super_blocks, index);
                    add_block::<N, F, R>(block, &indices[current], quants, x, &mut sums);
                    current = 1 - current;
                }
                for row in 0..R {
                    let out = &mut out[row * RUN + column];
                    *out = if start == 0 { 0.0 } else { *out } + sums[row].sum();
                }
            }
        }
    });
    R
}

#[inline(always)]
fn transpose<N: Simd8>(from: &WordLines, to: &mut WordLines) {
    let mut lines = [N::zero(); 8];
    for line in 0..8 {
        lines[line] = N::from_bits(N::bytes(bytemuck::cast_slice(&from[line])));
    }
    let lines = N::transpose(lines);
    for line in 0..8 {
        lines[line].store(bytemuck::cast_slice_mut(&mut to[line]));
    }
}

/// Adds the products of one block of weights with each row to `sums`.
#[inline(always)]
fn add_block<N: Simd8, F: Transposed, const R: usize>(
    block: &[u8],
    indices: &WordLines,
    quants: &[WordLines; R],
    x: [&Q8SuperBlock; R],
    sums: &mut [N; R],
) {
    let Scales { scales, offsets } = F::scales::<N>(block);
    let signs = F::signs::<N>(block);
    let mut products = [N::splat_ints(0); R];
    let mut results = [N::zero(); R];
    macro_rules! quarters {
        ($($quarter:literal)*) => {$({
            // SAFETY: `dot_rows` has no other source of indices.
            let weights = unsafe { F::quarter::<N>(block, indices, signs, $quarter) };
            let half = $quarter / 2;
            for row in 0..R {
                let lines: &[u8] = bytemuck::cast_slice(&quants[row][2 * $quarter..]);
                let lines = [N::bytes(lines), N::bytes(&lines[32..])];
                products[row] = N::dot(F::BITS, products[row], weights, lines);
                if $quarter == 3 || ($quarter == 1 && F::HALVES) {
                    let sum = if F::HALVES { &x[row].half_sums[half] } else { &x[row].sums };
                    let total = N::total(F::BITS, products[row]) * N::load(&x[row].scales);
                    let shifted = offsets[half].mul_add(N::load(sum), results[row]);
                    results[row] = total.mul_add(scales[half], shifted);
                    products[row] = N::splat_ints(0);
                }
            }
        })*};
    }
    quarters!(0 1 2 3);
    for row in 0..R {
        sums[row] = sums[row] + results[row];
    }
}
