//! The ops of a mixture of experts: routing, the experts' products and their weighted sum.

use rayon::prelude::*;

use super::math::{dot, to_f64};
use crate::{ExpertGroups, Result, Tensor};

pub(super) fn top_k(scores: &Tensor, k: usize, groups: Option<ExpertGroups>) -> Result<Tensor> {
    let mut chosen = Vec::new();
    for row in scores.to_f32().chunks(scores.spec().row_len()) {
        let mut ids = best_first(row);
        if let Some(ExpertGroups { count, kept }) = groups {
            let size = row.len() / count;
            let score = |group: &[f32]| best_first(group)[..2].iter().map(|&id| group[id]).sum();
            let order = best_first(&Vec::from_iter(row.chunks(size).map(score)));
            ids.retain(|id| order[..kept].contains(&(id / size)));
        }
        chosen.extend(ids[..k].iter().map(|&id| id as u32));
    }
    Tensor::from_u32(&[scores.spec().rows(), k], chosen)
}

fn best_first(scores: &[f32]) -> Vec<usize> {
    let mut ids: Vec<usize> = (0..scores.len()).collect();
    ids.sort_by(|&a, &b| {
        let by_nan = scores[b].is_nan().cmp(&scores[a].is_nan());
        scores[b].partial_cmp(&scores[a]).unwrap_or(by_nan)
    });
    ids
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
