//! Vectorized functions of runs of floats.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LOG2_E};

use strata_core::Unary;

use super::simd::{Simd, vectorized};

/// Adding this to a small float leaves it rounded to a whole number in the low bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Replaces each vector `$x` of a slice with `$value`.
macro_rules! map_vectors {
    ($simd:ty, $values:expr, |$x:ident| $value:expr) => {
        for chunk in $values.chunks_mut(<$simd>::LANES) {
            let whole = chunk.len() == <$simd>::LANES;
            let $x = if whole { <$simd>::load(chunk) } else { <$simd>::load_part(chunk, 0.0) };
            let result: $simd = $value;
            match whole {
                true => result.store(chunk),
                false => chunk.copy_from_slice(&result.lanes()[..chunk.len()]),
            }
        }
    };
}

/// Folds each vector `$x` of a slice, the last one filled up with `$filler`, into `$total`.
macro_rules! fold_vectors {
    ($simd:ty, $values:expr, $filler:expr, |$total:ident = $start:expr, $x:ident| $value:expr) => {{
        let mut $total = <$simd>::splat($start);
        let chunks = $values.chunks_exact(<$simd>::LANES);
        let rest = chunks.remainder();
        for chunk in chunks {
            let $x = <$simd>::load(chunk);
            $total = $value;
        }
        if !rest.is_empty() {
            let $x = <$simd>::load_part(rest, $filler);
            $total = $value;
        }
        $total
    }};
}

/// Evaluates a polynomial whose `coefficients` start with the highest power.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: S, coefficients: [f32; N]) -> S {
    let mut value = S::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, S::splat(coefficient));
    }
    value
}

/// Returns e to the power `x`, good to about 3e-7. It keeps NaN, and gives 0 where the result would
/// be near subnormal.
#[inline(always)]
pub(super) fn exp<S: Simd>(x: S) -> S {
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let lowest = S::splat(-86.0);
    let highest = S::splat(89.0);
    let clamped = x.if_below(lowest, lowest, highest.if_below(x, highest, x));
    // This makes 2^(n - 1) and the series makes up for it, since 2^128 is no float.
    let biased = clamped.mul_add(S::splat(LOG2_E), S::splat(ROUNDER + 126.0));
    let n = biased - S::splat(ROUNDER + 126.0);
    let rest = n.mul_add(S::splat(-LN_2[1]), n.mul_add(S::splat(-LN_2[0]), clamped));
    let series = [2.0 / 720.0, 2.0 / 120.0, 2.0 / 24.0, 2.0 / 6.0, 1.0, 2.0, 2.0];
    x.if_below(lowest, S::zero(), polynomial(rest, series) * biased.into_exponent())
}

/// Returns `x` times the sigmoid of `gate`.
#[inline(always)]
fn gated<S: Simd>(x: S, gate: S) -> S {
    x / (S::splat(1.0) + exp(S::zero() - gate))
}

/// Returns one less the error function of `z`, which is not negative. It is formula 7.1.26 of
/// Abramowitz and Stegun, good to 1.5e-7.
#[inline(always)]
fn erfc<S: Simd>(z: S) -> S {
    let one = S::splat(1.0);
    let t = one / z.mul_add(S::splat(0.327_591_1), one);
    let series = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6, 0.0];
    polynomial(t, series) * exp(S::zero() - z * z)
}

/// Returns the error function. Near 0 it is Taylor's series, which keeps small values accurate.
#[inline(always)]
fn erf<S: Simd>(x: S) -> S {
    let near = x * S::splat(FRAC_2_SQRT_PI) * polynomial(x * x, [0.1, -1.0 / 3.0, 1.0]);
    let far = S::splat(1.0) - erfc(x.abs());
    x.abs().if_below(S::splat(0.1), near, x.if_below(S::zero(), S::zero() - far, far))
}

/// Returns the exact GELU.
#[inline(always)]
fn gelu<S: Simd>(x: S) -> S {
    let tail = S::splat(0.5) * erfc(x.abs() * S::splat(FRAC_1_SQRT_2));
    x * x.if_below(S::zero(), tail, S::splat(1.0) - tail)
}

pub(super) fn unary<S: Simd>(op: Unary, values: &mut [f32]) {
    fn each(values: &mut [f32], function: impl Fn(f32) -> f32) {
        values.iter_mut().for_each(|x| *x = function(*x));
    }
    match op {
        Unary::Neg => each(values, |x| -x),
        Unary::Abs => each(values, f32::abs),
        Unary::Log => each(values, f32::ln),
        Unary::Sqrt => each(values, f32::sqrt),
        Unary::Rsqrt => each(values, |x| x.sqrt().recip()),
        Unary::Tanh => each(values, f32::tanh),
        Unary::Relu => each(values, |x| x.max(0.0)),
        Unary::Relu2 => each(values, |x| x.max(0.0) * x.max(0.0)),
        Unary::Softplus => each(values, |x| if x > 20.0 { x } else { x.exp().ln_1p() }),
        Unary::Sin => each(values, f32::sin),
        Unary::Cos => each(values, f32::cos),
        Unary::Floor => vectorized!(S, { values.iter_mut().for_each(|x| *x = x.floor()) }),
        Unary::Round => {
            vectorized!(S, { values.iter_mut().for_each(|x| *x = x.round_ties_even()) })
        }
        Unary::IsNan => each(values, |x| x.is_nan().into()),
        Unary::Erf => vectorized!(S, { map_vectors!(S, values, |x| erf(x)) }),
        Unary::Exp => vectorized!(S, { map_vectors!(S, values, |x| exp(x)) }),
        Unary::Sigmoid => vectorized!(S, { map_vectors!(S, values, |x| gated(S::splat(1.0), x)) }),
        Unary::Silu => vectorized!(S, { map_vectors!(S, values, |x| gated(x, x)) }),
        Unary::Gelu => vectorized!(S, { map_vectors!(S, values, |x| gelu(x)) }),
        Unary::GeluTanh => vectorized!(S, {
            let slope = 2.0 * FRAC_2_PI.sqrt();
            map_vectors!(S, values, |x| gated(x, x * polynomial(x * x, [0.044715 * slope, slope])));
        }),
    }
}

pub(super) fn highest<S: Simd>(values: &[f32]) -> f32 {
    const LOWEST: f32 = f32::NEG_INFINITY;
    vectorized!(S, { fold_vectors!(S, values, LOWEST, |top = LOWEST, x| top.max(x)).highest() })
}

pub(super) fn sum<S: Simd>(values: &[f32]) -> f32 {
    vectorized!(S, { fold_vectors!(S, values, 0.0, |sum = 0.0, x| sum + x).sum() })
}

pub(super) fn dot<S: Simd>(a: &[f32], b: &[f32]) -> f32 {
    vectorized!(S, {
        let a = a.chunks_exact(S::LANES);
        let b = b.chunks_exact(S::LANES);
        let mut sum = S::zero();
        if !a.remainder().is_empty() {
            sum = S::load_part(a.remainder(), 0.0) * S::load_part(b.remainder(), 0.0);
        }
        for (a, b) in a.zip(b) {
            sum = S::load(a).mul_add(S::load(b), sum);
        }
        sum.sum()
    })
}

pub(super) fn all_finite<S: Simd>(values: &[f32]) -> bool {
    vectorized!(S, {
        fold_vectors!(S, values, 0.0, |sum = 0.0, x| x.mul_add(S::zero(), sum)).sum() == 0.0
    })
}

/// Returns the sum of `exp((x - top) * scale)`.
pub(super) fn exp_sum<S: Simd>(values: &[f32], top: f32, scale: f32) -> f32 {
    vectorized!(S, {
        let top = S::splat(top);
        let scale = S::splat(scale);
        fold_vectors!(S, values, f32::NEG_INFINITY, |sum = 0.0, x| sum + exp((x - top) * scale))
            .sum()
    })
}

/// Replaces each value with `exp(x - top)`, and gives the highest value `top` and the new sum.
pub(super) fn exponentiate<S: Simd>(values: &mut [f32]) -> (f32, f32) {
    let top = highest::<S>(values);
    let shifted = &mut *values;
    vectorized!(S, { map_vectors!(S, shifted, |x| exp(x - S::splat(top))) });
    (top, sum::<S>(values))
}

/// Replaces each value with `cap * tanh(x / cap)`.
pub(super) fn soft_cap<S: Simd>(values: &mut [f32], cap: f32) {
    vectorized!(S, {
        let slope = S::splat(2.0 / cap);
        map_vectors!(S, values, |x| gated(S::splat(2.0 * cap), x * slope) - S::splat(cap));
    })
}

/// Scales `values` to a root mean square of 1, and multiplies them by `weight`.
pub(super) fn rms_norm<S: Simd>(values: &mut [f32], weight: &[f32], eps: f32) {
    vectorized!(S, {
        let squares = fold_vectors!(S, values, 0.0, |sum = 0.0, x| x.mul_add(x, sum)).sum();
        let scale = (squares / values.len() as f32 + eps).sqrt().recip();
        for (x, weight) in values.iter_mut().zip(weight) {
            *x = *x * scale * weight;
        }
    })
}
