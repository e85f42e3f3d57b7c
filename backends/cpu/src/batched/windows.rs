//! The pixels that a window sees, pooling, and depthwise convolution.

use std::ops::Range;

use strata_core::task::{Gemm, OperandId};
use strata_core::{Reduce, Window};

use super::epilogue::Epilogue;
use crate::memory::Operands;
use crate::simd::{Simd, vectorized};
use crate::thread_pool::ThreadPool;

/// A batch of images with the window that slides over them.
pub(super) struct Windows<'a> {
    values: &'a [f32],
    window: Window,
    /// The height and width of the input.
    image: [usize; 2],
    /// The height and width of the output.
    places: [usize; 2],
    pub channels: usize,
}

/// One place of the window: its image, and its first tap within the padded image.
#[derive(Clone, Copy)]
struct Place {
    image: usize,
    corner: [usize; 2],
}

impl<'a> Windows<'a> {
    pub fn new(x: &Operands<'a>, window: Window, [input, output]: [OperandId; 2]) -> Self {
        let [from, to] = [input, output].map(|operand| &x.spec(operand).shape);
        let (image, places) = ([from[1], from[2]], [to[1], to[2]]);
        Self { values: x.floats(input), window, image, places, channels: from[3] }
    }

    /// Returns the window's places from a pixel of the output on.
    #[inline(always)]
    fn places_from(&self, pixel: usize) -> impl Iterator<Item = Place> {
        let [height, width] = self.places;
        let [down, across] = self.window.stride;
        let first = [pixel / width / height, pixel / width % height, pixel % width];
        let next = move |&[image, row, column]: &[usize; 3]| match column + 1 < width {
            true => Some([image, row, column + 1]),
            false if row + 1 < height => Some([image, row + 1, 0]),
            false => Some([image + 1, 0, 0]),
        };
        std::iter::successors(Some(first), next)
            .map(move |[image, row, column]| Place { image, corner: [row * down, column * across] })
    }

    /// Returns the input from the pixel that a tap sees on, or `None` if it sees padding.
    #[inline(always)]
    fn tap(&self, place: Place, tap: [usize; 2]) -> Option<&'a [f32]> {
        let Window { dilation, before, .. } = self.window;
        let row = (place.corner[0] + tap[0] * dilation[0]).wrapping_sub(before[0]);
        let column = (place.corner[1] + tap[1] * dilation[1]).wrapping_sub(before[1]);
        if row >= self.image[0] || column >= self.image[1] {
            return None;
        }
        let pixel = (place.image * self.image[0] + row) * self.image[1] + column;
        Some(&self.values[pixel * self.channels..])
    }

    /// Returns the 4 by 4 pixels that the windows of a tile of 2 by 2 see, with `zeros` for padding.
    /// `corner` is the tile's first row and column in an image of the output.
    pub fn patch(&self, image: usize, corner: [usize; 2], zeros: &'a [f32]) -> [[&'a [f32]; 4]; 4] {
        let pixel = |row, column| self.tap(Place { image, corner }, [row, column]).unwrap_or(zeros);
        std::array::from_fn(|row| std::array::from_fn(|column| pixel(row, column)))
    }

    /// Calls `visit` with each tap of a pixel's window that is inside the image, and what it sees.
    #[inline(always)]
    fn visit(&self, pixel: usize, mut visit: impl FnMut(usize, &[f32])) {
        let [height, width] = self.window.size;
        let Some(place) = self.places_from(pixel).next() else { return };
        for row in 0..height {
            for column in 0..width {
                if let Some(seen) = self.tap(place, [row, column]) {
                    visit(row * width + column, seen);
                }
            }
        }
    }

    /// Writes a range of the depth for each pixel from `first` on. The depth counts through the
    /// taps, and within each through `channels`.
    pub fn unfold<'r>(
        &self,
        first: usize,
        channels: Range<usize>,
        depth: Range<usize>,
        rows: impl Iterator<Item = &'r mut [f32]>,
    ) {
        let [len, width] = [channels.len(), self.window.size[1]];
        let is_contiguous = len == self.channels && self.window.dilation[1] == 1;
        let start = ([depth.start / len / width, depth.start / len % width], depth.start % len);
        for (place, row) in self.places_from(first).zip(rows) {
            let (mut tap, mut skipped) = start;
            let mut rest = &mut row[..depth.len()];
            while !rest.is_empty() {
                let seen = self.tap(place, tap);
                // The rest of a row of taps is one copy, if none of it is padding.
                let is_whole = is_contiguous
                    && seen.is_some()
                    && self.tap(place, [tap[0], width - 1]).is_some();
                let taps = if is_whole { width - tap[1] } else { 1 };
                let out;
                (out, rest) = rest.split_at_mut(rest.len().min(taps * len - skipped));
                match seen {
                    Some(x) => out.copy_from_slice(&x[channels.start + skipped..][..out.len()]),
                    None => out.fill(0.0),
                }
                tap = if tap[1] + taps < width { [tap[0], tap[1] + taps] } else { [tap[0] + 1, 0] };
                skipped = 0;
            }
        }
    }
}

pub(crate) fn pool<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    kind: Reduce,
    window: Window,
    operands: [OperandId; 2],
) {
    let windows = &Windows::new(x, window, operands);
    let len = windows.channels;
    pool.fill(x.output(operands[1]), len, len * window.taps(), |pixel, out: &mut [f32], _| {
        vectorized!(S, {
            let mut count = 0;
            out.fill(0.0);
            windows.visit(
                pixel,
                #[inline(always)]
                |_, seen| {
                    let pairs = out.iter_mut().zip(seen);
                    match kind == Reduce::Max && count > 0 {
                        true => pairs.for_each(|(top, &x)| *top = top.max(x)),
                        false => pairs.for_each(|(sum, &x)| *sum += x),
                    }
                    count += 1;
                },
            );
            if kind == Reduce::Mean && count > 0 {
                out.iter_mut().for_each(|sum| *sum /= count as f32);
            }
        })
    });
}

/// Runs a convolution in which each channel is a group of its own.
pub(super) fn depthwise<S: Simd>(x: &Operands, pool: &mut ThreadPool, work: &Gemm, window: Window) {
    let windows = &Windows::new(x, window, [work.a, work.output]);
    let epilogue = &Epilogue::new(x, work);
    let len = windows.channels;
    let weights = x.floats(work.b);
    pool.fill(x.output(work.output), len, len * window.taps(), |pixel, out, workspace| {
        let [sums] = workspace.floats([len]);
        vectorized!(S, {
            sums.fill(0.0);
            windows.visit(
                pixel,
                #[inline(always)]
                |tap, seen| {
                    for ((sum, x), weight) in sums.iter_mut().zip(seen).zip(&weights[tap * len..]) {
                        *sum += x * weight;
                    }
                },
            );
            epilogue.apply::<S>([pixel, 0], sums, out);
        })
    });
}
