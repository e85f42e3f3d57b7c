//! Products of float weights with float activations.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use strata_core::DType;

use super::q8::TILE_ROWS;
use super::{Activations, PREFETCH_BYTES, Routines, WeightRows, panel_width};
use crate::expression::RUN;
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, Simd8, prefetch, vectorized};

/// A way to store floats.
pub trait Element: 'static {
    const BYTES: usize;

    /// Reads a vector as floats.
    ///
    /// # Safety
    /// A whole vector is there.
    unsafe fn read<S: Simd>(from: *const u8) -> S;

    /// Returns where element `at` of a row starts.
    #[inline(always)]
    fn offset(at: usize) -> usize {
        at * Self::BYTES
    }

    /// Applies any scale to a vector that was read from element `at` of `row`.
    #[inline(always)]
    fn scaled<S: Simd>(vector: S, _row: &[u8], _at: usize) -> S {
        vector
    }

    /// Loads the first elements, with zeros if there are less than a vector of them.
    #[inline(always)]
    fn load<S: Simd>(from: &[u8]) -> S {
        if from.len() >= S::LANES * Self::BYTES {
            // SAFETY: just checked.
            return unsafe { Self::read(from.as_ptr()) };
        }
        // SAFETY: the padding is as large as any vector.
        unsafe { Self::read(padded(from).as_ptr()) }
    }
}

#[cold]
fn padded(bytes: &[u8]) -> [u8; 4 * MAX_LANES] {
    let mut padded = [0; 4 * MAX_LANES];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

macro_rules! element {
    ($name:ident, $bytes:literal, $read:ident) => {
        pub struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn read<S: Simd>(from: *const u8) -> S {
                // SAFETY: as the caller promises.
                unsafe { S::$read(from.cast()) }
            }
        }
    };
}

element!(F32, 4, read);
element!(F16, 2, read_f16);
element!(BF16, 2, read_bf16);
element!(F8, 1, read_f8);

/// Blocks of 8-bit floats, each followed by its scale. No vector crosses the end of a block.
struct F8Block;

impl F8Block {
    const LEN: usize = DType::F8_BLOCK.block_len();
    const BLOCK_BYTES: usize = DType::F8_BLOCK.block_bytes();
}

impl Element for F8Block {
    const BYTES: usize = 1;

    #[inline(always)]
    unsafe fn read<S: Simd>(from: *const u8) -> S {
        // SAFETY: as the caller promises.
        unsafe { F8::read(from) }
    }

    #[inline(always)]
    fn offset(at: usize) -> usize {
        at / Self::LEN * Self::BLOCK_BYTES + at % Self::LEN
    }

    #[inline(always)]
    fn scaled<S: Simd>(vector: S, row: &[u8], at: usize) -> S {
        let scale = &row[at / Self::LEN * Self::BLOCK_BYTES + Self::LEN..][..4];
        vector * S::splat(bytemuck::pod_read_unaligned(scale))
    }
}

pub(super) fn f8_block_routines<S: Simd>() -> Routines {
    Routines { decode: decode_f8_blocks::<S>, ..routines::<S, F8Block>() }
}

fn decode_f8_blocks<S: Simd>(bytes: &[u8], out: &mut [f32]) {
    vectorized!(S, {
        for at in (0..out.len()).step_by(S::LANES) {
            let vector: S = F8Block::load(&bytes[F8Block::offset(at)..]);
            F8Block::scaled(vector, bytes, at).store(&mut out[at..]);
        }
    })
}

pub(super) fn routines<S: Simd, E: Element>() -> Routines {
    Routines {
        decode: decode::<S, E>,
        dots: dots::<S, E>,
        panel_depth: 4096 / panel_width::<S>(),
        pack: |weights, depth, panel| {
            pack::<S::Simd8, E>(weights, depth, panel, panel_width::<S>())
        },
        multiply: |panel, x, depth, out| {
            let values = &x.floats[x.first * x.depth + depth.start..];
            let rows = StridedMatrix { values, row: x.depth, step: 1 };
            multiply_add::<S>([x.rows, depth.len()], rows, (panel, panel_width::<S>()), (out, RUN));
        },
    }
}

pub fn decode<S: Simd, E: Element>(bytes: &[u8], out: &mut [f32]) {
    vectorized!(S, {
        let (whole, rest) = out.split_at_mut(out.len() / S::LANES * S::LANES);
        let chunks = bytes.chunks_exact(S::LANES * E::BYTES);
        if !rest.is_empty() {
            rest.copy_from_slice(&E::load::<S>(chunks.remainder()).lanes()[..rest.len()]);
        }
        for (bytes, out) in chunks.zip(whole.chunks_exact_mut(S::LANES)) {
            E::load::<S>(bytes).store(out);
        }
    })
}

fn dots<S: Simd, E: Element>(weights: WeightRows, x: Activations, _: &mut [f32], out: &mut [f32]) {
    let mut row = 0;
    while row < x.rows {
        let out = &mut out[row * RUN..];
        row += match x.rows - row {
            3.. => dot_rows::<S, E, TILE_ROWS>(weights, x, row, out),
            _ => dot_rows::<S, E, 1>(weights, x, row, out),
        };
    }
}

/// Takes the dot products of `R` rows from `first` on, and returns `R`.
fn dot_rows<S: Simd, E: Element, const R: usize>(
    weights: WeightRows,
    x: Activations,
    first: usize,
    out: &mut [f32],
) -> usize {
    const STEP: usize = 32;
    let rows: [_; R] = std::array::from_fn(|row| x.floats(first + row));
    assert_eq!(weights.row_bytes, E::offset(x.depth));
    vectorized!(S, {
        let whole = x.depth / STEP * STEP;
        for (column, stored) in weights.bytes.chunks_exact(weights.row_bytes).enumerate() {
            let mut sums = [[S::zero(); 2]; R];
            for start in (0..whole).step_by(STEP) {
                for line in 0..(STEP * E::BYTES).div_ceil(CACHE_LINE) {
                    let ahead = E::offset(start) + PREFETCH_BYTES + line * CACHE_LINE;
                    prefetch(stored.as_ptr().wrapping_add(ahead));
                }
                for vector in 0..STEP / S::LANES {
                    let at = start + vector * S::LANES;
                    // SAFETY: here and below, `at` is a vector short of the depth or more.
                    let weight: S = unsafe { E::read(stored.as_ptr().add(E::offset(at))) };
                    let weight = E::scaled(weight, stored, at);
                    for row in 0..R {
                        let x = unsafe { S::read(rows[row].as_ptr().add(at)) };
                        sums[row][vector % 2] = weight.mul_add(x, sums[row][vector % 2]);
                    }
                }
            }
            for row in 0..R {
                let mut sum = sums[row][0] + sums[row][1];
                for at in (whole..x.depth).step_by(S::LANES) {
                    let x = F32::load(bytemuck::cast_slice(&rows[row][at..]));
                    let weight: S = E::load(&stored[E::offset(at)..]);
                    sum = E::scaled(weight, stored, at).mul_add(x, sum);
                }
                out[row * RUN + column] = sum.sum();
            }
        }
    });
    R
}

/// Unpacks weights into a panel, which gets a line of `width` floats for each step of the depth.
fn pack<N: Simd8, E: Element>(
    weights: WeightRows,
    depth: Range<usize>,
    panel: &mut [f32],
    width: usize,
) {
    vectorized!(N, {
        for first in (0..width).step_by(8) {
            let rows = weights.eight(first);
            for (at, lines) in depth.clone().step_by(8).zip(panel.chunks_exact_mut(8 * width)) {
                let mut square = [N::zero(); 8];
                for lane in 0..8 {
                    let row = rows[lane];
                    square[lane] = E::scaled(E::load(&row[E::offset(at)..]), row, at);
                }
                let square = N::transpose(square);
                for line in 0..8 {
                    square[line].store(&mut lines[line * width + first..]);
                }
            }
        }
    })
}

/// A matrix whose element `[i][k]` is `values[i * row + k * step]`.
#[derive(Clone, Copy)]
pub struct StridedMatrix<'a> {
    pub values: &'a [f32],
    pub row: usize,
    pub step: usize,
}

/// Adds `a [rows, depth]` times `b [depth, panel_width]` to `out [rows, panel_width]`. The last
/// two come with the distance between their rows.
pub fn multiply_add<S: Simd>(
    [rows, depth]: [usize; 2],
    a: StridedMatrix,
    b: (&[f32], usize),
    (out, stride): (&mut [f32], usize),
) {
    vectorized!(S, {
        let mut row = 0;
        while row < rows {
            let a = StridedMatrix { values: &a.values[row * a.row..], ..a };
            let out = (&mut out[row * stride..], stride);
            // Six rows fill the registers. Eight are better as two fours than as six and two.
            row += match rows - row {
                6 | 9.. => tile::<S, 6>(depth, a, b, out),
                4 | 5 | 7 | 8 => tile::<S, 4>(depth, a, b, out),
                3 => tile::<S, 3>(depth, a, b, out),
                2 => tile::<S, 2>(depth, a, b, out),
                _ => tile::<S, 1>(depth, a, b, out),
            };
        }
    })
}

/// Multiplies one register tile of `R` rows, and returns `R`.
#[inline(always)]
fn tile<S: Simd, const R: usize>(
    depth: usize,
    a: StridedMatrix,
    (b, b_stride): (&[f32], usize),
    (out, stride): (&mut [f32], usize),
) -> usize {
    assert!(depth > 0 && (R - 1) * a.row + (depth - 1) * a.step < a.values.len());
    assert!((depth - 1) * b_stride + panel_width::<S>() <= b.len());
    let mut sums = [[S::zero(); 2]; R];
    for k in 0..depth {
        // SAFETY: here and below, the assertions cover the farthest element.
        let line = unsafe { b.as_ptr().add(k * b_stride) };
        let line = unsafe { [S::read(line), S::read(line.add(S::LANES))] };
        for row in 0..R {
            let x = S::splat(unsafe { *a.values.get_unchecked(row * a.row + k * a.step) });
            sums[row] = [line[0].mul_add(x, sums[row][0]), line[1].mul_add(x, sums[row][1])];
        }
    }
    for row in 0..R {
        let out = &mut out[row * stride..][..panel_width::<S>()];
        (S::load(out) + sums[row][0]).store(out);
        (S::load(&out[S::LANES..]) + sums[row][1]).store(&mut out[S::LANES..]);
    }
    R
}
