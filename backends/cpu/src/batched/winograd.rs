//! Convolutions of 3 by 3 by Winograd's F(2x2, 3x3), which takes 16 products for a tile of 2 by 2
//! pixels, in place of 36.
//!
//! The weights are transformed first, into 16 matrices. Each is multiplied with a signed sum of four
//! pixels of the input, and the product goes, with a sign, into up to four pixels of the tile.

use std::ops::Range;

use strata_core::task::{Gemm, Task};

use super::epilogue::Epilogue;
use super::gemm::{block_size, copies_len, multiply_block, sums_stride};
use super::windows::Windows;
use crate::memory::{Operands, SharedSlice, Workspace};
use crate::simd::{Simd, vectorized};
use crate::thread_pool::ThreadPool;

/// Along one axis, the factor of each tap in each of the four products.
const TAPS: [[f32; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];
/// For each product, its first pixel of the input, and its second with that one's sign.
const PIXELS: [(usize, usize, f32); 4] = [(0, 2, -1.0), (1, 2, 1.0), (2, 1, -1.0), (1, 3, -1.0)];
/// For each pixel of the output, the sign of each product.
const SIGNS: [[f32; 4]; 2] = [[1.0, 1.0, 1.0, 0.0], [0.0, 1.0, -1.0, -1.0]];
/// The most tiles and columns in a block, whose five arrays of sums stay in the second-level cache.
const BLOCK: [usize; 2] = [96, 256];
/// With fewer tiles or channels than these, the transforms cost more than they save. Large weights
/// leave the cache, and need more tiles still.
const MIN_TILES: usize = 96;
const MIN_CHANNELS: usize = 32;

/// Returns the number of images, and of tiles down and across each.
fn tiles(task: &Task, work: &Gemm) -> [usize; 3] {
    let shape = &task.spec(work.output).shape;
    [shape[0], shape[1].div_ceil(2), shape[2].div_ceil(2)]
}

pub(crate) fn suits(task: &Task, work: &Gemm) -> bool {
    let [channels, columns] = [work.a, work.output].map(|operand| task.spec(operand).row_len());
    work.window.is_some_and(|x| (x.size, x.stride, x.dilation) == ([3, 3], [1, 1], [1, 1]))
        && work.groups == 1
        && tiles(task, work).iter().product::<usize>() >= MIN_TILES.max(channels / 2)
        && channels.min(columns) >= MIN_CHANNELS
}

/// Returns the bytes of the transformed weights.
pub(crate) fn scratch(task: &Task, work: &Gemm) -> Vec<usize> {
    vec![4 * 16 * task.spec(work.b).elements() / 9]
}

pub(crate) fn run<S: Simd>(x: &Operands, pool: &mut ThreadPool, work: &Gemm) {
    let Some(window) = work.window else { return };
    let [channels, columns] = [work.a, work.output].map(|operand| x.spec(operand).row_len());
    let weights = x.scratch(0);
    transform::<S>(pool, x.floats(work.b), [channels, columns], weights);
    let shape = &x.spec(work.output).shape;
    let convolution = Convolution {
        windows: Windows::new(x, window, [work.a, work.output]),
        zeros: &vec![0.0; channels],
        // SAFETY: the transform has ended.
        weights: unsafe { weights.written() },
        tiles: tiles(x.task, work),
        shape: [shape[1], shape[2], columns],
        epilogue: Epilogue::new(x, work),
        output: x.output(work.output),
    };
    let rows = convolution.tiles.iter().product();
    let [height, width] = block_size::<S>([rows, columns], BLOCK, 1, pool.threads());
    let across = columns.div_ceil(width);
    pool.run(rows.div_ceil(height) * across, &|item, workspace| {
        let [row, column] = [item / across * height, item % across * width];
        let ranges = [row..rows.min(row + height), column..columns.min(column + width)];
        convolution.block::<S>(ranges, workspace);
    });
}

/// Writes the 16 matrices of weights, from the 9 of the taps.
fn transform<S: Simd>(
    pool: &mut ThreadPool,
    taps: &[f32],
    [channels, columns]: [usize; 2],
    weights: SharedSlice<f32>,
) {
    pool.for_rows(channels, 16 * columns, &|channel, _| {
        let row_of = |matrix: usize| {
            let start = (matrix * channels + channel) * columns;
            start..start + columns
        };
        for product in 0..16 {
            // SAFETY: this channel's rows belong to this call alone.
            let out = unsafe { weights.part(row_of(product)) };
            out.fill(0.0);
            for tap in 0..9 {
                let factor = TAPS[product / 4][tap / 3] * TAPS[product % 4][tap % 3];
                add_scaled::<S>(out, factor, &taps[row_of(tap)]);
            }
        }
    });
}

fn add_scaled<S: Simd>(sums: &mut [f32], factor: f32, terms: &[f32]) {
    if factor != 0.0 {
        vectorized!(S, { sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term) })
    }
}

/// The operands of a task.
struct Convolution<'a> {
    windows: Windows<'a>,
    /// A pixel of padding.
    zeros: &'a [f32],
    weights: &'a [f32],
    tiles: [usize; 3],
    /// The height, the width and the channels of an image of the output.
    shape: [usize; 3],
    epilogue: Epilogue<'a>,
    output: SharedSlice<'a, f32>,
}

impl Convolution<'_> {
    /// Returns a tile's image, and its first row and column there.
    fn place(&self, tile: usize) -> (usize, [usize; 2]) {
        let [_, down, across] = self.tiles;
        (tile / across / down, [tile / across % down * 2, tile % across * 2])
    }

    fn block<S: Simd>(&self, [tiles, columns]: [Range<usize>; 2], workspace: &mut Workspace) {
        let [height, width, row_len] = self.shape;
        let stride = sums_stride(columns.len());
        let len = tiles.len() * stride;
        let [sums, totals, copies] = workspace.floats([len, 4 * len, copies_len::<S>(tiles.len())]);
        let places = tiles.map(|tile| self.place(tile));
        let patches = places.clone().map(|(image, at)| self.windows.patch(image, at, self.zeros));
        let patches = Vec::from_iter(patches);
        totals.fill(0.0);
        let matrices = self.weights.chunks(self.zeros.len() * row_len).take(16);
        for (product, b) in matrices.enumerate() {
            let [down, across] = [product / 4, product % 4];
            multiply_block::<S>((b, row_len), columns.clone(), sums, copies, |depth, rows| {
                for (patch, out) in patches.iter().zip(rows) {
                    sum_pixels::<S>(patch, [down, across], depth.start, &mut out[..depth.len()]);
                }
            });
            for (pixel, totals) in totals.chunks_mut(len).enumerate() {
                add_scaled::<S>(totals, SIGNS[pixel / 2][down] * SIGNS[pixel % 2][across], sums);
            }
        }
        for (pixel, totals) in totals.chunks_mut(len).enumerate() {
            for ((image, corner), totals) in places.clone().zip(totals.chunks_mut(stride)) {
                let [down, across] = [corner[0] + pixel / 2, corner[1] + pixel % 2];
                if down < height && across < width {
                    let row = (image * height + down) * width + across;
                    let own = row * row_len + columns.start..row * row_len + columns.end;
                    // SAFETY: these columns of this pixel belong to this item alone.
                    let out = unsafe { self.output.part(own) };
                    self.epilogue.apply::<S>([row, columns.start], totals, out);
                }
            }
        }
    }
}

/// Writes one product's signed sum of four pixels, from channel `first` on.
fn sum_pixels<S: Simd>(
    patch: &[[&[f32]; 4]; 4],
    product: [usize; 2],
    first: usize,
    out: &mut [f32],
) {
    let [(upper, lower, lower_sign), (left, right, right_sign)] = product.map(|i| PIXELS[i]);
    vectorized!(S, {
        let pixel = |row: usize, column: usize| &patch[row][column][first..][..out.len()];
        let [a, b, c, d] =
            [pixel(upper, left), pixel(upper, right), pixel(lower, left), pixel(lower, right)];
        for (i, out) in out.iter_mut().enumerate() {
            *out = a[i] + right_sign * b[i] + lower_sign * (c[i] + right_sign * d[i]);
        }
    })
}
