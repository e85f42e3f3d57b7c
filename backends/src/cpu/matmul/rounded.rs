//! Activations in 8 bits, with a scale for each group of 32.
//!
//! One scale for 256 would save a little work, but a single outlier would then cost more than the
//! error that a task is allowed.

use bytemuck::{Pod, Zeroable};

use crate::cpu::math::ROUNDER;
use crate::cpu::simd::{Narrow, vectorized};

pub(super) const GROUP: usize = 32;
pub(super) const SPAN: usize = 8 * GROUP;

/// Eight groups, so that their scales make one vector. A row's last span may have fewer.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Span {
    /// Signed bytes, four to a word.
    pub quants: [[u32; 8]; 8],
    pub scales: [f32; 8],
    /// The sum of each group's rounded values, for the offsets of weights.
    pub sums: [f32; 8],
    /// The same for the first 16 values of each group, and for the second 16.
    pub half_sums: [[f32; 8]; 2],
}

// SAFETY: it is 384 bytes of numbers, with no padding.
unsafe impl Zeroable for Span {}
// SAFETY: as above.
unsafe impl Pod for Span {}

pub(super) fn round<N: Narrow>(values: &[f32], spans: &mut [Span]) {
    vectorized!(N, {
        for (values, span) in values.chunks(SPAN).zip(spans) {
            for (group, values) in values.as_chunks::<GROUP>().0.iter().enumerate() {
                round_group::<N>(values, span, group);
            }
        }
    })
}

#[inline(always)]
fn round_group<N: Narrow>(values: &[f32; GROUP], span: &mut Span, group: usize) {
    let (mut x, mut largest, mut zero_or_nan) = ([N::zero(); 4], N::zero(), N::zero());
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
    N::from_bits(N::to_bytes(x)).store(bytemuck::cast_slice_mut(&mut span.quants[group]));
    let [first, second] = [(x[0] + x[1]).sum(), (x[2] + x[3]).sum()];
    span.scales[group] = scale;
    span.sums[group] = scale * (first + second);
    (span.half_sums[0][group], span.half_sums[1][group]) = (scale * first, scale * second);
}
