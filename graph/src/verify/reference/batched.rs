//! The ops on batches of images and sequences. Each row of a result is computed by itself, so that
//! the gate can afford a sample of them.

use rayon::prelude::*;

use super::math::{dot, softmax};
use crate::{Op, Reduce, Spec, Tensor, Window};

/// Returns whether [`rows`] computes the op.
pub(crate) fn is_batched(op: &Op) -> bool {
    matches!(op, Op::BatchMatMul | Op::Conv { .. } | Op::Pool { .. } | Op::BatchAttention { .. })
}

/// Returns the `wanted` runs along the last axis of a result.
pub(crate) fn rows(op: &Op, inputs: &[&Tensor], result: &Spec, wanted: &[usize]) -> Vec<f64> {
    let values = Vec::from_iter(inputs.iter().map(|x| x.to_f32()));
    let x = Vec::from_iter(inputs.iter().zip(&values).map(|(x, values)| (x.shape(), &values[..])));
    let row = |&row: &usize| match *op {
        Op::Conv { window, groups } => conv(window, groups, [x[0], x[1]], result, row),
        Op::Pool { kind, window } => pool(kind, window, x[0], result, row),
        Op::BatchAttention { scale, .. } => attention(scale.into(), &x, row),
        _ => matmul([x[0], x[1]], result, row),
    };
    wanted.par_iter().flat_map_iter(row).collect()
}

/// A tensor's shape and its elements.
type Array<'a> = (&'a [usize], &'a [f32]);

fn matmul([(a_shape, a), (b_shape, b)]: [Array; 2], result: &Spec, row: usize) -> Vec<f64> {
    let [depth, len] = [b_shape[b_shape.len() - 2], result.row_len()];
    let matrix = if b_shape.len() == 2 { 0 } else { row / a_shape[a_shape.len() - 2] };
    let mut sums = vec![0.0; len];
    for k in 0..depth {
        add_multiple(&mut sums, a[row * depth + k].into(), &b[(matrix * depth + k) * len..]);
    }
    sums
}

fn add_multiple(sums: &mut [f64], factor: f64, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, &x)| *sum += factor * f64::from(x));
}

/// Returns each tap of a pixel's window that is inside the image, with the channels that it sees.
fn taps<'a>(
    window: Window,
    (shape, x): Array<'a>,
    result: &Spec,
    pixel: usize,
) -> Vec<(usize, &'a [f32])> {
    let [height, width] = [result.shape[1], result.shape[2]];
    let image = pixel / (height * width);
    let place = [pixel / width % height, pixel % width];
    let seen = |tap: usize| {
        let along = |axis: usize, tap: usize| {
            let padded = place[axis] * window.stride[axis] + tap * window.dilation[axis];
            padded.checked_sub(window.before[axis]).filter(|&at| at < shape[1 + axis])
        };
        let [row, column] = [along(0, tap / window.size[1])?, along(1, tap % window.size[1])?];
        Some((tap, &x[((image * shape[1] + row) * shape[2] + column) * shape[3]..][..shape[3]]))
    };
    (0..window.taps()).filter_map(seen).collect()
}

fn conv(window: Window, groups: usize, [x, w]: [Array; 2], result: &Spec, row: usize) -> Vec<f64> {
    let [depth, len] = [w.0[2], w.0[3]];
    let mut sums = vec![0.0; len];
    for (tap, channels) in taps(window, x, result, row) {
        for (channel, &value) in channels.iter().enumerate() {
            let first = channel / depth * (len / groups);
            let weights = &w.1[(tap * depth + channel % depth) * len + first..];
            add_multiple(&mut sums[first..][..len / groups], value.into(), weights);
        }
    }
    sums
}

fn pool(kind: Reduce, window: Window, x: Array, result: &Spec, row: usize) -> Vec<f64> {
    let taps = taps(window, x, result, row);
    let channel = |channel: usize| {
        let seen = taps.iter().map(|(_, channels)| f64::from(channels[channel]));
        match kind {
            _ if taps.is_empty() => 0.0,
            Reduce::Sum => seen.sum(),
            Reduce::Mean => seen.sum::<f64>() / taps.len() as f64,
            Reduce::Max => seen.fold(f64::NEG_INFINITY, f64::max),
        }
    };
    (0..result.row_len()).map(channel).collect()
}

fn attention(scale: f64, inputs: &[Array], row: usize) -> Vec<f64> {
    let [(q_shape, q), (k_shape, k), (v_shape, v)] = [inputs[0], inputs[1], inputs[2]];
    let [queries, heads, len] = [q_shape[1], q_shape[2], q_shape[3]];
    let [keys, value_len] = [k_shape[1], v_shape[3]];
    let [batch, query, head] = [row / heads / queries, row / heads % queries, row % heads];
    let q = Vec::from_iter(q[row * len..][..len].iter().map(|&x| f64::from(x)));
    let entry = |key: usize| (batch * keys + key) * heads + head;
    let bias = |key: usize| {
        inputs.get(3).map_or(0.0, |&(shape, bias)| {
            let axes = shape.iter().zip([batch, head, query, key]);
            f64::from(bias[axes.fold(0, |at, (len, index)| at * len + index % len)])
        })
    };
    let score = |key: usize| scale * dot(&q, &k[entry(key) * len..][..len]) + bias(key);
    let scores = Vec::from_iter((0..keys).map(score));
    let mut sums = vec![0.0; value_len];
    if scores.iter().any(|&score| score != f64::NEG_INFINITY) {
        for (key, weight) in softmax(&scores).into_iter().enumerate() {
            add_multiple(&mut sums, weight, &v[entry(key) * value_len..]);
        }
    }
    sums
}
