//! Dot products for the codebook formats and Q2_0, with a block's eight groups in the eight lanes.
//!
//! Looking entries up is most of the work, and it costs the same whichever lanes they go to. With a
//! group in each lane, products add up as integers, and scales and signs are unpacked once for the
//! whole block rather than once for each group.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::formats::{BlockFormat, Scales};
use super::q8::{GROUP, Q8SuperBlock};
use super::super_blocks::{self, SuperBlockDots};
use super::{Routines, quantized};
use crate::simd::{Simd, Simd8};

/// A super-block's quants, or the indices of a block's entries: eight lines, each with a word of
/// each group.
pub(super) type WordLines = [[u32; 8]; 8];

/// A format whose blocks can be unpacked with a group in each lane.
pub(super) trait Transposed: BlockFormat {
    /// Whether a vector has the same field of four neighbouring bytes, and so every fourth quant.
    const BY_FIELDS: bool = false;

    /// Returns the scales of a super-block's groups. Here and below, small blocks come as many as
    /// make a super-block.
    #[inline(always)]
    fn lane_scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Self::scales::<N>(block)
    }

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
    quantized::routines_with::<S, F>(super_blocks::dots::<Lanes<S::Simd8, F>>)
}

struct Lanes<N, F>(PhantomData<(N, F)>);

/// What [`Transposed::indices`] and [`Transposed::signs`] give for one block.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Unpacked {
    indices: WordLines,
    signs: [u32; 8],
}

// SAFETY: it has only numbers.
unsafe impl Zeroable for Unpacked {}

impl<N: Simd8, F: Transposed> SuperBlockDots for Lanes<N, F> {
    type Format = F;
    type Sums = N;
    type Arranged = Q8SuperBlock;
    type Unpacked = Unpacked;

    #[inline(always)]
    fn arrange(x: &Q8SuperBlock, to: &mut Q8SuperBlock) {
        *to = *x;
        let order = |i| if F::BY_FIELDS { i / 16 * 16 + i % 4 * 4 + i % 16 / 4 } else { i };
        transpose::<N>(&x.quants, order, &mut to.quants);
    }

    #[inline(always)]
    fn unpack(block: &[u8], to: &mut Unpacked) {
        F::indices::<N>(block, &mut to.indices);
        N::from_bits(F::signs::<N>(block)).store(cast_slice_mut(&mut to.signs));
    }

    #[inline(always)]
    unsafe fn add<const R: usize>(
        block: &[u8],
        unpacked: &Unpacked,
        x: &[Q8SuperBlock; R],
        sums: &mut [N; R],
    ) {
        let Scales { scales, offsets } = F::lane_scales::<N>(block);
        let signs = N::bytes(cast_slice(&unpacked.signs));
        let mut products = [N::splat_ints(0); R];
        macro_rules! quarters {
            ($($quarter:literal)*) => {$({
                // SAFETY: the caller vouches for the indices.
                let weights = unsafe { F::quarter::<N>(block, &unpacked.indices, signs, $quarter) };
                let half = $quarter / 2;
                for row in 0..R {
                    let lines: &[u8] = cast_slice(&x[row].quants[2 * $quarter..]);
                    let lines = [N::bytes(lines), N::bytes(&lines[32..])];
                    products[row] = N::dot(F::BITS, products[row], weights, lines);
                    if $quarter == 3 || ($quarter == 1 && F::HALVES) {
                        let sum = if F::HALVES { &x[row].half_sums[half] } else { &x[row].sums };
                        let total = N::total(F::BITS, products[row]) * N::load(&x[row].scales);
                        let shifted = offsets[half].mul_add(N::load(sum), sums[row]);
                        sums[row] = total.mul_add(scales[half], shifted);
                        products[row] = N::splat_ints(0);
                    }
                }
            })*};
        }
        quarters!(0 1 2 3);
    }
}

/// Gives each group a lane. Its byte `i` is the group's quant `order(i)`.
#[inline(always)]
pub(super) fn transpose<N: Simd8>(
    from: &WordLines,
    order: impl Fn(usize) -> usize,
    to: &mut WordLines,
) {
    let mut lines = [N::zero(); 8];
    for line in 0..8 {
        let group: [u8; GROUP] = bytemuck::cast(from[line]);
        let mut ordered = group;
        for i in 0..GROUP {
            ordered[i] = group[order(i)];
        }
        lines[line] = N::from_bits(N::bytes(&ordered));
    }
    let lines = N::transpose(lines);
    for line in 0..8 {
        lines[line].store(cast_slice_mut(&mut to[line]));
    }
}
