//! The ops that carry state from row to row.

use rayon::prelude::*;

use super::math::to_f64;
use crate::task::{DeltaShape, ScanShape};
use crate::{DeltaRule, Error, Op, PADDING, Result, Spec, Tensor};

/// Returns the result of a recurrent node, and the state that it leaves.
pub fn advance(op: &Op, inputs: &[&Tensor], spec: &Spec) -> Result<[Tensor; 2]> {
    let (result, state) = match (op, inputs) {
        (Op::Convolve { dilation }, [state, x, weight, from, to]) => {
            let channels = x.spec().row_len();
            let x = to_f64(x);
            let weights = to_f64(weight);
            scan(state, [from, to], |row, history| {
                convolve(history, &x[row * channels..][..channels], &weights, *dilation)
            })?
        }
        (Op::DeltaRule(rule), [state, qkv, log_decay, beta, from, to]) => {
            let shape = DeltaShape::new(state.spec(), qkv.spec());
            let rows = [qkv, log_decay, beta].map(|x| (to_f64(x), x.spec().row_len()));
            scan(state, [from, to], |row, matrices| {
                let row = rows.each_ref().map(|(values, len)| &values[row * len..][..*len]);
                delta_rule(rule, shape, matrices, row)
            })?
        }
        (Op::SelectiveScan, [state, xbc, dt, gate, ad, from, to]) => {
            let shape = ScanShape::new(state.spec(), xbc.spec());
            let rows = [xbc, dt, gate].map(|x| (to_f64(x), x.spec().strides()[0]));
            let ad = to_f64(ad);
            scan(state, [from, to], |row, matrices| {
                let row = rows.each_ref().map(|(values, len)| &values[row * len..][..*len]);
                selective_scan(shape, matrices, row, &ad)
            })?
        }
        _ => return Err(Error::Input(format!("{} carries no state", op.name()))),
    };
    Ok([Tensor::from_f32(&spec.shape, result)?, Tensor::from_f32(inputs[0].shape(), state)?])
}

/// Returns the results of all rows, and the slots afterwards. `step` advances a state by one row.
fn scan(
    state: &Tensor,
    [from, to]: [&Tensor; 2],
    step: impl Fn(usize, &mut [f64]) -> Vec<f64>,
) -> Result<(Vec<f32>, Vec<f32>)> {
    let mut slots = state.to_f32();
    let [_, _, len] = state.spec().around(0);
    let mut current = vec![0.0; len];
    let mut results = Vec::new();
    for (row, (from, to)) in from.to_u32()?.into_iter().zip(to.to_u32()?).enumerate() {
        if from != PADDING {
            current = match slots.chunks(len).nth(from as usize) {
                Some(slot) => slot.iter().map(|&x| f64::from(x)).collect(),
                None => vec![0.0; len],
            };
        }
        results.extend(step(row, &mut current).into_iter().map(|x| x as f32));
        // Rounded as a slot would, so that it does not matter where a step ends.
        current.iter_mut().for_each(|x| *x = f64::from(*x as f32));
        if let Some(slot) = slots.chunks_mut(len).nth(to as usize) {
            slot.iter_mut().zip(&current).for_each(|(slot, &x)| *slot = x as f32);
        }
    }
    Ok((results, slots))
}

fn convolve(history: &mut [f64], x: &[f64], weights: &[f64], dilation: usize) -> Vec<f64> {
    let rows = [&*history, x].concat();
    let channels = x.len();
    history.copy_from_slice(&rows[channels..]);
    let sum = |(channel, weights): (usize, &[f64])| {
        let term =
            |(tap, weight): (usize, &f64)| weight * rows[tap * dilation * channels + channel];
        weights.iter().enumerate().map(term).sum()
    };
    weights.chunks(weights.len() / channels).enumerate().map(sum).collect()
}

fn delta_rule(
    rule: &DeltaRule,
    shape: DeltaShape,
    matrices: &mut [f64],
    [qkv, log_decay, beta]: [&[f64]; 3],
) -> Vec<f64> {
    let DeltaShape { key_len, value_len, .. } = shape;
    let unit = |x: &[f64]| {
        let length = (x.iter().map(|x| x * x).sum::<f64>() + f64::from(rule.eps)).sqrt();
        Vec::from_iter(x.iter().map(|x| x / length))
    };
    let times = |x: &[f64], matrix: &[f64]| {
        let mut sums = vec![0.0; value_len];
        for (x, row) in x.iter().zip(matrix.chunks(value_len)) {
            sums.iter_mut().zip(row).for_each(|(sum, element)| *sum += x * element);
        }
        sums
    };
    let head = |(head, matrix): (usize, &mut [f64])| {
        let [q, k, v] = shape.parts(head, rule.pairing).map(|part| &qkv[part]);
        let q = unit(q);
        let k = unit(k);
        let decay = log_decay[head].exp();
        matrix.iter_mut().for_each(|x| *x *= decay);
        let recalled = times(&k, matrix);
        for (k, row) in k.iter().zip(matrix.chunks_mut(value_len)) {
            for ((x, v), recalled) in row.iter_mut().zip(v).zip(&recalled) {
                *x += beta[head] * k * (v - recalled);
            }
        }
        times(&q, matrix).into_iter().map(move |x| x / (key_len as f64).sqrt())
    };
    // Small heads are not worth handing to another thread.
    let len = key_len * value_len;
    let heads = matrices.par_chunks_mut(len).with_min_len((1_usize << 16).div_ceil(len));
    heads.enumerate().flat_map_iter(head).collect()
}

fn selective_scan(
    shape: ScanShape,
    matrices: &mut [f64],
    [xbc, dt, gate]: [&[f64]; 3],
    ad: &[f64],
) -> Vec<f64> {
    let (a, d) = ad.split_at(shape.heads);
    let advance_line = |(index, line): (usize, &mut [f64])| {
        let head = index / shape.head_dim;
        let [_, b, c] = shape.parts(head).map(|part| &xbc[part]);
        let x = xbc[index];
        let decay = (a[head] * dt[head]).exp();
        line.iter_mut().zip(b).for_each(|(m, b)| *m = decay * *m + dt[head] * x * b);
        let sum: f64 = line.iter().zip(c).map(|(m, c)| m * c).sum();
        (sum + d[head] * x) * gate[index]
    };
    matrices.chunks_mut(shape.state_size).enumerate().map(advance_line).collect()
}
