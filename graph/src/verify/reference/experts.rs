//! The ops of a mixture of experts: routing, the experts' products and their weighted sum.

use rayon::prelude::*;

use super::math::{dot, to_f64};
use crate::{Result, Tensor};

pub(super) fn top_k(scores: &Tensor, k: usize) -> Result<Tensor> {
    let mut chosen = Vec::new();
    for row in scores.to_f32().chunks(scores.spec().row_len()) {
        let mut ids: Vec<usize> = (0..row.len()).collect();
        ids.sort_by(|&a, &b| {
            let by_nan = row[b].is_nan().cmp(&row[a].is_nan());
            row[b].partial_cmp(&row[a]).unwrap_or(by_nan)
        });
        chosen.extend(ids[..k].iter().map(|&id| id as u32));
    }
    Tensor::from_u32(&[scores.spec().rows(), k], chosen)
}

pub(super) fn pick(x: &Tensor, ids: &Tensor) -> Result<Vec<f64>> {
    let values = to_f64(x);
    let chosen = ids.to_u32()?;
    let rows = values.chunks(x.spec().row_len()).zip(chosen.chunks(ids.spec().row_len()));
    let picked = rows.flat_map(|(row, ids)| ids.iter().map(|&id| row.get(id as usize)));
    Ok(picked.map(|value| value.copied().unwrap_or(0.0)).collect())
}

pub(super) fn matmul(x: &Tensor, w: &Tensor, ids: &[u32], bias: Option<&Tensor>) -> Vec<f64> {
    let [experts, len, depth] = w.spec().around(1);
    let rows = to_f64(x);
    let bias = bias.map(to_f64);
    let choices_per_row = ids.len() / x.spec().rows();
    let element = |i: usize| {
        let (choice, column) = (i / len, i % len);
        let weight_row = (ids[choice] as usize).min(experts - 1) * len + column;
        let weights = w.decode(weight_row * depth..(weight_row + 1) * depth);
        let product = dot(&rows[choice / choices_per_row * depth..][..depth], &weights);
        product + bias.as_ref().map_or(0.0, |bias| bias[weight_row])
    };
    (0..ids.len() * len).into_par_iter().map(element).collect()
}

pub(super) fn mix(y: &Tensor, weights: &Tensor) -> Vec<f64> {
    let [rows, k, len] = y.spec().around(1);
    let y = to_f64(y);
    let weights = to_f64(weights);
    let element = |i: usize| {
        let choices = i / len * k..(i / len + 1) * k;
        choices.map(|choice| weights[choice] * y[choice * len + i % len]).sum()
    };
    (0..rows * len).map(element).collect()
}
