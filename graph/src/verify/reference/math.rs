//! The arithmetic that several ops share.

use crate::Tensor;

pub(super) fn to_f64(x: &Tensor) -> Vec<f64> {
    x.to_f32().into_iter().map(f64::from).collect()
}

pub(super) fn dot(a: &[f64], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| a * f64::from(b)).sum()
}

pub(super) fn softmax(row: &[f64]) -> Vec<f64> {
    let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<_> = row.iter().map(|x| (x - max).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}
