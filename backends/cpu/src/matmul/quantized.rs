//! Integer products of any [`BlockFormat`] with rounded activations.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::formats::{BlockFormat, Scales};
use super::q8::{GROUP, Q8SuperBlock, Q8Tile, TILE_ROWS};
use super::{Activations, Dots, PANEL_FLOATS, PREFETCH_BYTES, Routines, WeightRows, panel_width};
use crate::expression::RUN;
use crate::memory::CACHE_LINE;
use crate::simd::{Simd, Simd8, prefetch, vectorized};

/// A group in a panel is twelve lines, each with a word for every weight row: eight lines of four
/// quants, then a line of scales and a line of offsets for each half of the group.
const GROUP_LINES: usize = 12;
const SCALE_LINE: usize = 8;

/// Repeats a block for each group of a super-block, so that its shifts and lanes are constants.
macro_rules! for_each_group {
    ($group:ident, $body:block) => {
        for_each_group!($group, $body, 0 1 2 3 4 5 6 7)
    };
    ($group:ident, $body:block, $($index:literal)*) => {{
        $({ let $group: usize = $index; $body })*
    }};
}

pub(super) fn routines<S: Simd, F: BlockFormat>() -> Routines {
    routines_with::<S, F>(dots::<S::Simd8, F>)
}

/// Returns the code for a format that has dot products of its own.
pub(super) fn routines_with<S: Simd, F: BlockFormat>(dots: Dots) -> Routines {
    const { assert!(F::BITS < 7 || F::HALVES == (F::BITS == 7)) };
    Routines {
        decode: decode::<S::Simd8, F>,
        dots,
        panel_depth: PANEL_FLOATS / (GROUP_LINES * panel_width::<S>()) * GROUP,
        pack: |weights, depth, panel| {
            pack::<S::Simd8, F>(weights, depth, panel, panel_width::<S>(), S::SIGNED_WEIGHTS);
        },
        // Once in a panel, formats differ in so little that they share a few kernels.
        multiply: match (F::BITS, F::HALVES) {
            (..=4, false) => multiply::<S, 4, 1, true>,
            (..=4, true) => multiply::<S, 4, 2, true>,
            (5..=6, false) => multiply::<S, 6, 1, true>,
            (5..=6, true) => multiply::<S, 6, 2, true>,
            (7, _) => multiply::<S, 7, 2, true>,
            _ if S::SIGNED_WEIGHTS && !F::HAS_OFFSETS => multiply::<S, 8, 1, false>,
            _ => multiply::<S, 8, 1, true>,
        },
    }
}

fn decode<N: Simd8, F: BlockFormat>(bytes: &[u8], out: &mut [f32]) {
    vectorized!(N, {
        for (block, out) in bytes.chunks_exact(F::BYTES).zip(out.chunks_mut(F::GROUPS * GROUP)) {
            let Scales { scales, offsets } = F::scales::<N>(block);
            for (group, out) in out.chunks_mut(GROUP).enumerate() {
                let words = N::from_bits(F::quants::<N>(block, group)).lanes();
                let quants: &[[i8; GROUP / 2]] = bytemuck::cast_slice(&words);
                for (half, out) in out.chunks_mut(GROUP / 2).enumerate() {
                    let scale = scales[half].lanes()[group];
                    let offset = offsets[half].lanes()[group];
                    for (out, &quant) in out.iter_mut().zip(&quants[half]) {
                        *out = scale * f32::from(quant) + offset;
                    }
                }
            }
        }
    })
}

fn dots<N: Simd8, F: BlockFormat>(
    weights: WeightRows,
    x: Activations,
    _: &mut [f32],
    out: &mut [f32],
) {
    let mut row = 0;
    while row < x.rows {
        let out = &mut out[row * RUN..];
        // A tile with a row to spare still beats unpacking the weights three times.
        row += match x.rows - row {
            3.. => dot_rows::<N, F, TILE_ROWS>(weights, x, row, out),
            2 => dot_rows::<N, F, 2>(weights, x, row, out),
            _ => dot_rows::<N, F, 1>(weights, x, row, out),
        };
    }
}

/// Takes the dot products of `R` rows from `first` on, and returns `R`.
fn dot_rows<N: Simd8, F: BlockFormat, const R: usize>(
    weights: WeightRows,
    x: Activations,
    first: usize,
    out: &mut [f32],
) -> usize {
    let rows: [_; R] = std::array::from_fn(|row| x.super_blocks(first + row));
    vectorized!(N, {
        for (column, stored) in weights.bytes.chunks_exact(weights.row_bytes).enumerate() {
            let mut sums = Sums { products: [[N::zero(); 2]; R], offsets: [N::zero(); R] };
            // As a constant, it spares the compiler the other branch.
            if const { F::GROUPS == 8 } {
                sums.add_large_blocks::<F>(stored, rows);
            } else {
                sums.add_small_blocks::<F>(stored, rows);
            }
            for row in 0..R {
                // Small blocks put their one offset in all eight lanes.
                let share = N::splat(if F::GROUPS == 8 { 1.0 } else { 1.0 / 8.0 });
                let [older, newer] = sums.products[row];
                out[row * RUN + column] = sums.offsets[row].mul_add(share, older + newer).sum();
            }
        }
    });
    R
}

/// The accumulators of the dot products of `R` rows with one row of weights.
struct Sums<N, const R: usize> {
    /// Two for each row, which alternate so that one addition need not wait for the last.
    products: [[N; 2]; R],
    offsets: [N; R],
}

impl<N: Simd8, const R: usize> Sums<N, R> {
    #[inline(always)]
    fn add_large_blocks<F: BlockFormat>(&mut self, stored: &[u8], rows: [&[Q8SuperBlock]; R]) {
        for (index, block) in stored.chunks_exact(F::BYTES).enumerate() {
            prefetch_super_block::<F>(block);
            let Scales { scales, offsets } = F::scales::<N>(block);
            let x = super_blocks_at(rows, index);
            let mut factors = [scales; R];
            for row in 0..R {
                let own = N::load(&x[row].scales);
                factors[row] = [scales[0] * own, scales[1] * own];
                let sum = &mut self.offsets[row];
                let halves = &x[row].half_sums;
                if F::HAS_OFFSETS && F::HALVES {
                    *sum = offsets[0].mul_add(N::load(&halves[0]), *sum);
                    *sum = offsets[1].mul_add(N::load(&halves[1]), *sum);
                } else if F::HAS_OFFSETS {
                    *sum = offsets[0].mul_add(N::load(&x[row].sums), *sum);
                }
            }
            for_each_group!(group, {
                let quants = F::quants::<N>(block, group);
                for row in 0..R {
                    self.add::<F>(row, group, quants, x[row], N::spread(factors[row], group));
                }
            });
        }
    }

    #[inline(always)]
    fn add_small_blocks<F: BlockFormat>(&mut self, stored: &[u8], rows: [&[Q8SuperBlock]; R]) {
        let super_blocks = stored.chunks_exact(F::SUPER_BLOCK_BYTES);
        let last = super_blocks.len();
        let rest = super_blocks.remainder();
        for (index, blocks) in super_blocks.enumerate() {
            prefetch_super_block::<F>(blocks);
            let x = super_blocks_at(rows, index);
            for_each_group!(group, {
                self.add_small_block::<F>(&blocks[group / F::GROUPS * F::BYTES..], x, group);
            });
        }
        prefetch_super_block::<F>(rest);
        for (first, block) in (0..8).step_by(F::GROUPS).zip(rest.chunks_exact(F::BYTES)) {
            for group in first..first + F::GROUPS {
                self.add_small_block::<F>(block, super_blocks_at(rows, last), group);
            }
        }
    }

    #[inline(always)]
    fn add_small_block<F: BlockFormat>(
        &mut self,
        block: &[u8],
        x: [&Q8SuperBlock; R],
        group: usize,
    ) {
        let Scales { scales, offsets } = F::scales::<N>(block);
        let quants = F::quants::<N>(block, group % F::GROUPS);
        if F::HALVES {
            let scales = N::spread(scales, group % F::GROUPS);
            // Each half fills four lanes, and the sum of the offsets is divided by eight.
            let offsets = N::spread(offsets, group % F::GROUPS) * N::splat(2.0);
            for row in 0..R {
                self.add::<F>(row, group, quants, x[row], scales * N::splat(x[row].scales[group]));
                let halves = &x[row].half_sums;
                let sums = N::spread([N::load(&halves[0]), N::load(&halves[1])], group);
                self.offsets[row] = offsets.mul_add(sums, self.offsets[row]);
            }
            return;
        }
        for row in 0..R {
            self.add::<F>(row, group, quants, x[row], scales[0] * N::splat(x[row].scales[group]));
            if F::HAS_OFFSETS {
                let sum = N::splat(x[row].sums[group]);
                self.offsets[row] = offsets[0].mul_add(sum, self.offsets[row]);
            }
        }
    }

    #[inline(always)]
    fn add<F: BlockFormat>(
        &mut self,
        row: usize,
        group: usize,
        quants: N::Ints,
        x: &Q8SuperBlock,
        factor: N,
    ) {
        let x = N::bytes(bytemuck::cast_slice(&x.quants[group]));
        let [older, newer] = self.products[row];
        self.products[row] = [newer, N::products(F::BITS, quants, x).mul_add(factor, older)];
    }
}

#[inline(always)]
fn super_blocks_at<const R: usize>(rows: [&[Q8SuperBlock]; R], index: usize) -> [&Q8SuperBlock; R] {
    let mut super_blocks = [&rows[0][index]; R];
    for row in 1..R {
        super_blocks[row] = &rows[row][index];
    }
    super_blocks
}

/// Asks for a super-block's worth of the weights that come later.
#[inline(always)]
pub(super) fn prefetch_super_block<F: BlockFormat>(now: &[u8]) {
    for line in 0..F::SUPER_BLOCK_BYTES.div_ceil(CACHE_LINE) {
        prefetch(now.as_ptr().wrapping_add(PREFETCH_BYTES + line * CACHE_LINE));
    }
}

/// Unpacks weights into a panel, in the layout that [`GROUP_LINES`] describes.
fn pack<N: Simd8, F: BlockFormat>(
    weights: WeightRows,
    depth: Range<usize>,
    panel: &mut [f32],
    width: usize,
    signed: bool,
) {
    let blocks = depth.start / (F::GROUPS * GROUP)..depth.end / (F::GROUPS * GROUP);
    // Where the instruction wants unsigned weights, they gain 128 and the offsets take it back.
    let bias: u8 = if F::BITS == 8 && !signed { 128 } else { 0 };
    vectorized!(N, {
        for first in (0..width).step_by(8) {
            let rows = weights.eight(first);
            for (block, lines) in
                blocks.clone().zip(panel.chunks_mut(F::GROUPS * GROUP_LINES * width))
            {
                let mut stored = rows;
                for stored in &mut stored {
                    *stored = &stored[block * F::BYTES..][..F::BYTES];
                }
                pack_scales::<N, F>(stored, bias, &mut lines[first..], width);
                for group in 0..F::GROUPS {
                    let mut quants = [N::zero(); 8];
                    let bias = u32::from_ne_bytes([bias; 4]);
                    for lane in 0..8 {
                        let unpacked = F::quants::<N>(stored[lane], group);
                        quants[lane] = N::from_bits(N::xor(unpacked, N::splat_ints(bias)));
                    }
                    let quants = N::transpose(quants);
                    let lines = &mut lines[group * GROUP_LINES * width..];
                    for line in 0..8 {
                        quants[line].store(&mut lines[line * width + first..]);
                    }
                }
            }
        }
    })
}

#[inline(always)]
fn pack_scales<N: Simd8, F: BlockFormat>(
    blocks: [&[u8]; 8],
    bias: u8,
    lines: &mut [f32],
    width: usize,
) {
    let mut by_line = [[N::zero(); 8]; 4];
    for lane in 0..8 {
        let Scales { scales, offsets } = F::scales::<N>(blocks[lane]);
        for half in 0..2 {
            by_line[2 * half][lane] = scales[half];
            by_line[2 * half + 1][lane] =
                scales[half].mul_add(N::splat(-f32::from(bias)), offsets[half]);
        }
    }
    for line in 0..if F::HALVES { 4 } else { 2 } {
        let by_group = N::transpose(by_line[line]);
        for group in 0..F::GROUPS {
            by_group[group].store(&mut lines[(group * GROUP_LINES + SCALE_LINE + line) * width..]);
        }
    }
}

/// Adds the products with one panel to `out`. `PARTS` is the number of scales in a group.
fn multiply<S: Simd, const BITS: u32, const PARTS: usize, const OFFSETS: bool>(
    panel: &[f32],
    x: Activations,
    depth: Range<usize>,
    out: &mut [f32],
) {
    vectorized!(S, {
        for first in (0..x.rows).step_by(TILE_ROWS) {
            let out = &mut out[first * RUN..][..(TILE_ROWS - 1) * RUN + panel_width::<S>()];
            let q8_tiles = &x.q8_tiles(first)[depth.start / GROUP..depth.end / GROUP];
            let mut results = [[S::zero(); 2]; TILE_ROWS];
            for (lines, q8_tile) in
                panel.chunks_exact(GROUP_LINES * panel_width::<S>()).zip(q8_tiles)
            {
                for part in 0..PARTS {
                    tile::<S, BITS, PARTS, OFFSETS>(lines, q8_tile, part, &mut results);
                }
            }
            for row in 0..TILE_ROWS {
                for vector in 0..2 {
                    let out = &mut out[row * RUN + vector * S::LANES..];
                    (S::load(out) + results[row][vector]).store(out);
                }
            }
        }
    })
}

/// Adds the products of weights that share a scale.
#[inline(always)]
fn tile<S: Simd, const BITS: u32, const PARTS: usize, const OFFSETS: bool>(
    lines: &[f32],
    x: &Q8Tile,
    part: usize,
    results: &mut [[S; 2]; TILE_ROWS],
) {
    let at = |line: usize, vector: usize| &lines[(2 * line + vector) * S::LANES..];
    let mut sums = [[S::splat_ints(0); 2]; TILE_ROWS];
    for step in 0..4 / PARTS {
        let line = 2 * (step + part * 4 / PARTS);
        let mut weights = [[S::splat_ints(0); 2]; 2];
        for i in 0..4 {
            weights[i % 2][i / 2] = S::load(at(line + i / 2, i % 2)).to_bits();
        }
        for row in 0..TILE_ROWS {
            let quants = &x.quants[row];
            let quants = [S::splat_ints(quants[line]), S::splat_ints(quants[line + 1])];
            for vector in 0..2 {
                sums[row][vector] = S::dot(BITS, sums[row][vector], weights[vector], quants);
            }
        }
    }
    for row in 0..TILE_ROWS {
        let sum = if PARTS == 1 { x.sums[row] } else { x.half_sums[part][row] };
        for vector in 0..2 {
            let scale = S::load(at(SCALE_LINE + 2 * part, vector)) * S::splat(x.scales[row]);
            let result = &mut results[row][vector];
            if OFFSETS {
                let offsets = S::load(at(SCALE_LINE + 2 * part + 1, vector));
                *result = offsets.mul_add(S::splat(sum), *result);
            }
            *result = S::total(BITS, sums[row][vector]).mul_add(scale, *result);
        }
    }
}
