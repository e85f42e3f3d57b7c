//! Batched matrix products, and convolutions as products with their unfolded windows.
//!
//! An item of work is a block of the output. For each part of the depth it copies its rows of `a`
//! side by side, and multiplies them with one panel of `b` after another. The rows and the sums stay
//! in the second-level cache, and the panel in the first.

use std::ops::Range;
use std::slice::ChunksMut;

use strata_core::task::{Gemm, GemmShape};

use super::epilogue::Epilogue;
use super::panel::{DEPTH, LINE, ROW_STRIDE, Upcoming, copy_panel, multiply, tile_rows};
use super::windows::{self, Windows};
use crate::matmul::panel_width;
use crate::memory::{Operands, SharedSlice, Workspace};
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

/// The most rows and columns in a block.
const BLOCK: [usize; 2] = [264, 512];
/// Copying an element takes about as long as this many multiplications.
const COPY_COST: usize = 12;

pub(crate) fn run<S: Simd>(x: &Operands, pool: &mut ThreadPool, work: &Gemm) {
    let shape = GemmShape::new(x.task, work);
    if let Some(window) = work.window
        && (work.groups, shape.depth) == (shape.columns, window.taps())
    {
        return windows::depthwise::<S>(x, pool, work, window);
    }
    let product = Product {
        shape,
        groups: work.groups,
        a: x.floats(work.a),
        windows: work.window.map(|window| Windows::new(x, window, [work.a, work.output])),
        b: x.floats(work.b),
        epilogue: Epilogue::new(x, work),
        output: x.output(work.output),
    };
    let matrices = shape.batches * work.groups;
    let columns = shape.columns / work.groups;
    let [height, width] = block_size::<S>([shape.rows, columns], BLOCK, matrices, pool.threads());
    let [down, across] = [shape.rows.div_ceil(height), columns.div_ceil(width)];
    pool.run(matrices * down * across, &|item, workspace| {
        let matrix = item / across / down;
        let [batch, group] = [matrix / work.groups, matrix % work.groups];
        let part = |first: usize, index: usize, size: usize, len: usize| {
            first + index * size..first + len.min((index + 1) * size)
        };
        let rows = part(batch * shape.rows, item / across % down, height, shape.rows);
        let own_columns = part(group * columns, item % across, width, columns);
        product.block::<S>([batch, group], rows, own_columns, workspace);
    });
}

/// Returns the rows and columns of the blocks with which the last thread finishes soonest. They are
/// at most about `largest`.
pub(super) fn block_size<S: Simd>(
    matrix: [usize; 2],
    largest: [usize; 2],
    matrices: usize,
    threads: usize,
) -> [usize; 2] {
    // Each size that cuts an axis into about equal parts, with their number.
    let cuts = |axis: usize, step: usize| {
        let fewest = matrix[axis].div_ceil(largest[axis]);
        let counts = fewest..fewest + threads.min(16);
        let sizes = counts.map(|count| matrix[axis].div_ceil(count).next_multiple_of(step));
        let mut cuts = Vec::from_iter(sizes.map(|size| (size, matrix[axis].div_ceil(size))));
        cuts.dedup();
        cuts
    };
    let [heights, widths] = [cuts(0, tile_rows::<S>()), cuts(1, panel_width::<S>())];
    let time = |&(&(height, down), &(width, across)): &(&(usize, usize), &(usize, usize))| {
        let turns = (matrices * down * across).div_ceil(threads);
        turns * (height * width + COPY_COST * (height + width))
    };
    let blocks = heights.iter().flat_map(|height| widths.iter().map(move |width| (height, width)));
    blocks.min_by_key(time).map_or(largest, |(height, width)| [height.0, width.0])
}

/// Returns the distance between the rows of a block's sums, which is an odd number of lines.
pub(super) fn sums_stride(columns: usize) -> usize {
    columns.next_multiple_of(2 * LINE) + LINE
}

/// Returns the floats that [`multiply_block`] needs for its copies of both operands.
pub(super) fn copies_len<S: Simd>(rows: usize) -> usize {
    rows * ROW_STRIDE + DEPTH * panel_width::<S>()
}

/// Fills `sums` with the products of some rows and some columns of the matrix `b`. `copy_rows` writes
/// a range of the depth of each of those rows.
pub(super) fn multiply_block<S: Simd>(
    (b, row_len): (&[f32], usize),
    columns: Range<usize>,
    sums: &mut [f32],
    copies: &mut [f32],
    copy_rows: impl Fn(Range<usize>, ChunksMut<f32>),
) {
    let [depth, width, stride] =
        [b.len() / row_len, panel_width::<S>(), sums_stride(columns.len())];
    let rows = sums.len() / stride;
    let (a, panel) = copies.split_at_mut(rows * ROW_STRIDE);
    let step = depth.div_ceil(depth.div_ceil(DEPTH)).next_multiple_of(LINE);
    for start in (0..depth).step_by(step) {
        let len = step.min(depth - start);
        copy_rows(start..start + len, a.chunks_mut(ROW_STRIDE));
        for column in columns.clone().step_by(width) {
            let from = &b[start * row_len + column..];
            let used = width.min(columns.end - column);
            copy_panel::<S>(from, row_len, used, &mut panel[..len * width]);

            let next = match column + width < columns.end {
                true => start * row_len + column + width,
                false => (start + step) * row_len + columns.start,
            };
            let upcoming =
                Upcoming { next: b.as_ptr().wrapping_add(next), stride: row_len, rows: step };
            let out = (&mut sums[column - columns.start..], stride, start > 0);
            multiply::<S>(rows, a, &panel[..len * width], out, upcoming);
        }
    }
}

/// The operands of a task.
struct Product<'a> {
    shape: GemmShape,
    groups: usize,
    a: &'a [f32],
    windows: Option<Windows<'a>>,
    b: &'a [f32],
    epilogue: Epilogue<'a>,
    output: SharedSlice<'a, f32>,
}

impl Product<'_> {
    fn block<S: Simd>(
        &self,
        [batch, group]: [usize; 2],
        rows: Range<usize>,
        columns: Range<usize>,
        workspace: &mut Workspace,
    ) {
        let GemmShape { depth, columns: row_len, .. } = self.shape;
        let stride = sums_stride(columns.len());
        let [sums, copies] = workspace.floats([rows.len() * stride, copies_len::<S>(rows.len())]);
        let b = &self.b[batch * depth * row_len..][..depth * row_len];
        multiply_block::<S>((b, row_len), columns.clone(), sums, copies, |depth, out| {
            self.copy_rows(group, rows.start, depth, out);
        });
        for (row, sums) in rows.zip(sums.chunks_mut(stride)) {
            let start = row * row_len;
            // SAFETY: these columns of these rows belong to this item alone.
            let out = unsafe { self.output.part(start + columns.start..start + columns.end) };
            self.epilogue.apply::<S>([row, columns.start], sums, out);
        }
    }

    /// Copies a range of the depth of the rows of `a` from `first` on.
    fn copy_rows<'r>(
        &self,
        group: usize,
        first: usize,
        depth: Range<usize>,
        rows: impl Iterator<Item = &'r mut [f32]>,
    ) {
        if let Some(windows) = &self.windows {
            let len = windows.channels / self.groups;
            return windows.unfold(first, group * len..(group + 1) * len, depth, rows);
        }
        for (row, out) in self.a[first * self.shape.depth..].chunks(self.shape.depth).zip(rows) {
            out[..depth.len()].copy_from_slice(&row[depth.clone()]);
        }
    }
}
