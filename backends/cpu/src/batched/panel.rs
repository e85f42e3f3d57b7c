//! Panels, which are some columns of a matrix side by side, and their products with rows.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use crate::matmul::panel_width;
use crate::simd::{Simd, Simd8, prefetch, vectorized};

/// The most depth in a panel.
pub(super) const DEPTH: usize = 192;
/// The floats in a cache line.
pub(super) const LINE: usize = 16;
/// The distance between the copied rows. As a constant it needs no registers, and as an odd number
/// of lines it spreads them over the cache's sets.
pub(super) const ROW_STRIDE: usize = DEPTH + LINE;
/// The steps of the depth between two prefetches.
const UNROLL: usize = 4;

/// Returns the rows of the largest register tile. AVX-512 has twice as many registers as the rest.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    if S::LANES == 16 { 12 } else { 6 }
}

/// The rows of a matrix that the next panel is copied from, which are fetched one by one meanwhile.
pub(super) struct Upcoming {
    /// It may point anywhere, since it is never read.
    pub next: *const f32,
    pub stride: usize,
    pub rows: usize,
}

/// Writes `a [rows, depth]` times `panel` to `out`, whose rows are `stride` apart. With `adds`, the
/// products are added to what is there.
pub(super) fn multiply<S: Simd>(
    rows: usize,
    a: &[f32],
    panel: &[f32],
    (out, stride, adds): (&mut [f32], usize, bool),
    mut upcoming: Upcoming,
) {
    vectorized!(S, {
        let mut row = 0;
        while row < rows {
            let a = &a[row * ROW_STRIDE..];
            let out = (&mut out[row * stride..], stride, adds);
            let ahead = &mut upcoming;
            // A tile of fewer than four rows waits for its own sums, so the last rows avoid one.
            row += match rows - row {
                12 | 16.. if tile_rows::<S>() == 12 => tile::<S, 12>(a, panel, out, ahead),
                6 | 10.. => tile::<S, 6>(a, panel, out, ahead),
                5 | 9 => tile::<S, 5>(a, panel, out, ahead),
                4 | 7 | 8 => tile::<S, 4>(a, panel, out, ahead),
                3 => tile::<S, 3>(a, panel, out, ahead),
                2 => tile::<S, 2>(a, panel, out, ahead),
                _ => tile::<S, 1>(a, panel, out, ahead),
            };
        }
    })
}

/// Multiplies one register tile of `R` rows, and returns `R`.
#[inline(always)]
fn tile<S: Simd, const R: usize>(
    a: &[f32],
    panel: &[f32],
    (out, stride, adds): (&mut [f32], usize, bool),
    upcoming: &mut Upcoming,
) -> usize {
    let width = panel_width::<S>();
    let depth = panel.len() / width;
    assert!((R - 1) * ROW_STRIDE + depth <= a.len() && (R - 1) * stride + width <= out.len());
    let mut sums = [[S::zero(); 2]; R];
    let fetched = upcoming.rows.min(depth / UNROLL);
    let mut ahead = upcoming.next;
    for start in (0..fetched).map(|turn| turn * UNROLL) {
        for line in 0..width / LINE {
            prefetch(ahead.wrapping_add(line * LINE).cast());
        }
        ahead = ahead.wrapping_add(upcoming.stride);
        for k in 0..UNROLL {
            // SAFETY: here and below, the step is within the depth.
            unsafe { step(a, panel, start + k, &mut sums) };
        }
    }
    (upcoming.next, upcoming.rows) = (ahead, upcoming.rows - fetched);
    for k in fetched * UNROLL..depth {
        unsafe { step(a, panel, k, &mut sums) };
    }
    for row in 0..R {
        for half in 0..2 {
            // SAFETY: the assertion covers the farthest element.
            unsafe {
                let to = out.as_mut_ptr().add(row * stride + half * S::LANES);
                (if adds { S::read(to) + sums[row][half] } else { sums[row][half] }).write(to);
            }
        }
    }
    R
}

/// Adds the products at depth `k`.
///
/// # Safety
/// The panel and each of the rows have that depth.
#[inline(always)]
unsafe fn step<S: Simd, const R: usize>(
    a: &[f32],
    panel: &[f32],
    k: usize,
    sums: &mut [[S; 2]; R],
) {
    // SAFETY: here and below, as the caller promises.
    let line = unsafe { panel.as_ptr().add(k * panel_width::<S>()) };
    let line = unsafe { [S::read(line), S::read(line.add(S::LANES))] };
    for row in 0..R {
        let x = S::splat(unsafe { *a.as_ptr().add(k).add(row * ROW_STRIDE) });
        sums[row] = [line[0].mul_add(x, sums[row][0]), line[1].mul_add(x, sums[row][1])];
    }
}

/// Fills a panel with the first `used` elements of rows that are `stride` apart, and then zeros.
pub(super) fn copy_panel<S: Simd>(from: &[f32], stride: usize, used: usize, panel: &mut [f32]) {
    vectorized!(S, {
        for (row, line) in panel.chunks_exact_mut(panel_width::<S>()).enumerate() {
            let row = &from[row * stride..][..used];
            if used == panel_width::<S>() {
                S::load(row).store(line);
                S::load(&row[S::LANES..]).store(&mut line[S::LANES..]);
            } else {
                line[..used].copy_from_slice(row);
                line[used..].fill(0.0);
            }
        }
    })
}

/// Fills a panel with the transpose of `used` rows that are `stride` apart, times `scale`.
pub(super) fn transpose_panel<N: Simd8>(
    (from, stride, used): (&[f32], usize, usize),
    scale: f32,
    (panel, width): (&mut [f32], usize),
) {
    let depth = panel.len() / width;
    vectorized!(N, {
        for first in (0..width).step_by(8) {
            for at in (0..depth).step_by(8) {
                let len = 8.min(depth - at);
                let mut square = [N::zero(); 8];
                for lane in 0..8 {
                    // The last row stands in for any past the end.
                    let row = &from[(first + lane).min(used - 1) * stride + at..][..len];
                    let row = if len == 8 { N::load(row) } else { N::load_part(row, 0.0) };
                    square[lane] = row * N::splat(scale);
                }
                for (k, line) in N::transpose(square).into_iter().enumerate().take(len) {
                    line.store(&mut panel[(at + k) * width + first..]);
                }
            }
        }
    })
}
