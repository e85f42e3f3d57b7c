//! Activations in 8 bits, with a scale for each group of 32.
//!
//! One scale for 256 would save a little work, but a single outlier would then cost more than the
//! error that a task is allowed.

use bytemuck::{Pod, Zeroable};

use crate::math::ROUNDER;
use crate::simd::{Simd8, vectorized};

/// The values that share a scale.
pub(super) const GROUP: usize = 32;
/// The values in a super-block, as in the K-quants.
pub(super) const SUPER_BLOCK: usize = 8 * GROUP;

/// The rows of activations in a register tile.
pub(super) const TILE_ROWS: usize = 4;

/// Eight groups of one row, for dot products. Their scales make one vector. A row's last
/// super-block may have fewer groups, and zeros in place of the others.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Q8SuperBlock {
    /// Signed bytes, four to a word.
    pub quants: [[u32; 8]; 8],
    pub scales: [f32; 8],
    /// The sum of each group's rounded values, for the offsets of weights.
    pub sums: [f32; 8],
    /// The same for the first 16 values of each group, and for the second 16.
    pub half_sums: [[f32; 8]; 2],
}

/// The same group of each row of a tile, for panels, so that the tile reads one stream. The fields
/// are those of [`Q8SuperBlock`].
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Q8Tile {
    pub quants: [[u32; 8]; TILE_ROWS],
    pub scales: [f32; TILE_ROWS],
    pub sums: [f32; TILE_ROWS],
    pub half_sums: [[f32; TILE_ROWS]; 2],
}

// SAFETY, for all four: they are whole cache lines of numbers, with no padding.
unsafe impl Zeroable for Q8SuperBlock {}
unsafe impl Pod for Q8SuperBlock {}
unsafe impl Zeroable for Q8Tile {}
unsafe impl Pod for Q8Tile {}

/// Rounds a group into one place of a [`Q8SuperBlock`] or a [`Q8Tile`].
macro_rules! round_into {
    ($to:expr, $place:expr, $values:expr) => {{
        let (scale, [first, second]) = round_group::<N>($values, &mut $to.quants[$place]);
        $to.scales[$place] = scale;
        $to.sums[$place] = scale * (first + second);
        $to.half_sums[0][$place] = scale * first;
        $to.half_sums[1][$place] = scale * second;
    }};
}

/// Rounds a row into super-blocks.
pub(super) fn into_super_blocks<N: Simd8>(row: &[f32], super_blocks: &mut [Q8SuperBlock]) {
    if !row.len().is_multiple_of(SUPER_BLOCK) {
        super_blocks[row.len() / SUPER_BLOCK] = Q8SuperBlock::zeroed();
    }
    vectorized!(N, {
        for (group, values) in row.as_chunks().0.iter().enumerate() {
            round_into!(super_blocks[group / 8], group % 8, values);
        }
    })
}

/// Rounds a row into row `place` of a tile.
pub(super) fn into_tiles<N: Simd8>(row: &[f32], q8_tiles: &mut [Q8Tile], place: usize) {
    vectorized!(N, {
        for (values, q8_tile) in row.as_chunks().0.iter().zip(q8_tiles) {
            round_into!(q8_tile, place, values);
        }
    })
}

/// Writes a group's quants, and returns its scale and the sums of the two halves of the quants.
#[inline(always)]
fn round_group<N: Simd8>(values: &[f32; GROUP], quants: &mut [u32; 8]) -> (f32, [f32; 2]) {
    let mut x = [N::zero(); 4];
    let mut largest = N::zero();
    let mut zero_or_nan = N::zero();
    for (i, x) in x.iter_mut().enumerate() {
        *x = N::load(&values[8 * i..]);
        largest = largest.max(x.abs());
        zero_or_nan = x.mul_add(N::zero(), zero_or_nan);
    }
    let largest = largest.highest();
    // A maximum drops NaN, which has to reach the logits to be noticed.
    let scale = largest / 127.0 + zero_or_nan.sum();
    let inverse = N::splat(if largest > 1e-35 { 127.0 / largest } else { 0.0 });
    for x in &mut x {
        *x = x.mul_add(inverse, N::splat(ROUNDER)) - N::splat(ROUNDER);
    }
    N::from_bits(N::to_bytes(x)).store(bytemuck::cast_slice_mut(quants));
    (scale, [(x[0] + x[1]).sum(), (x[2] + x[3]).sum()])
}
