//! The reference for kernels that round to 8 bits.
//!
//! A value that lies half way between two levels may go to either, since devices differ in the
//! last bits of a division. So the functions here give the results on both sides of every such tie,
//! and anything between them is right.

use rayon::prelude::*;

use super::ops::evaluate;
use crate::ir::quant::{INT8_GROUP, int8_scale};
use crate::{Op, Result, Rounding, Spec, Tensor};

/// A value is a tie if it is within this share of itself from half way. That is about 30 units in
/// the last place of f32, and a norm, a division and a product together lose under 10.
const TIE: f64 = 4e-6;
/// The same share for entries of a KV cache, whose small values may be what RoPE leaves of large
/// ones.
const CACHE_TIE: f32 = 1e-4;

/// A row of activations after rounding.
struct RoundedRow {
    /// The rounded values. A tie stays half way between its two levels.
    values: Vec<f32>,
    /// The place of each tie, and how far it may go either way.
    ties: Vec<(usize, f64)>,
}

impl RoundedRow {
    fn new(row: &[f32], rounding: Rounding) -> Self {
        let mut rounded = Self { values: row.to_vec(), ties: Vec::new() };
        let Some(len) = rounding.group_len() else { return rounded };
        for (first, group) in (0..).step_by(len).zip(rounded.values.chunks_mut(len)) {
            let largest = group.iter().fold(f32::MIN_POSITIVE, |largest, x| x.abs().max(largest));
            let step = f64::from(largest) / 127.0;
            for (place, value) in (first..).zip(group) {
                let steps = f64::from(*value) / step;
                let half_way = steps.floor() + 0.5;
                let is_tie = (steps - half_way).abs() <= TIE * steps.abs();
                rounded.ties.extend(is_tie.then_some((place, step / 2.0)));
                *value = (step * if is_tie { half_way } else { steps.round() }) as f32;
            }
        }
        rounded
    }

    /// Returns how far the ties can move the product with row `row` of `weights`.
    fn slack(&self, weights: &Tensor, row: usize) -> f32 {
        let block_len = weights.dtype().block_len();
        let in_block = |ties: &[(usize, f64)]| {
            let start = row * self.values.len() + ties[0].0 / block_len * block_len;
            let block = weights.decode(start..start + block_len);
            let moves = ties.iter().map(|&(at, by)| by * f64::from(block[at % block_len].abs()));
            moves.sum::<f64>()
        };
        let blocks = self.ties.chunk_by(|a, b| a.0 / block_len == b.0 / block_len);
        blocks.map(in_block).sum::<f64>() as f32
    }
}

/// Returns the lowest and the highest result of any kind of matrix product, or its only result if
/// there is no tie. `roundings` has an entry for each row of the result.
pub(crate) fn rounded_product(
    op: &Op,
    inputs: &[Tensor],
    spec: &Spec,
    roundings: &[Rounding],
) -> Result<Vec<Tensor>> {
    let input = &inputs[0];
    let weights = &inputs[1];
    let mut inputs = Vec::from_iter(inputs);
    if !weights.dtype().is_quantized() {
        return Ok(vec![evaluate(op, &inputs, spec)?]);
    }
    let values = input.to_f32();
    let depth = input.spec().row_len();
    let choices = spec.rows() / input.spec().rows();
    let round = |(row, &how)| RoundedRow::new(&values[row / choices * depth..][..depth], how);
    let rows: Vec<_> = (0_usize..).zip(roundings).map(round).collect();
    let shape = [&spec.shape[..spec.shape.len() - 1], &[depth]].concat();
    let rounded = Tensor::from_f32(&shape, rows.iter().flat_map(|x| &x.values).copied().collect())?;
    inputs[0] = &rounded;
    let middle = evaluate(op, &inputs, spec)?;
    if rows.iter().all(|row| row.ties.is_empty()) {
        return Ok(vec![middle]);
    }

    let ids = inputs.get(2).map(|ids| ids.to_u32()).transpose()?;
    let len = spec.row_len();
    let last_expert = weights.spec().rows() / len - 1;
    // Without ids, rows take the matrices in turn, as heads do.
    let expert = |row: usize| {
        ids.as_ref().map_or(row % (last_expert + 1), |ids| last_expert.min(ids[row] as usize))
    };
    let slack = |i: usize| rows[i / len].slack(weights, expert(i / len) * len + i % len);
    let slack: Vec<_> = (0..spec.elements()).into_par_iter().map(slack).collect();
    let moved = |sign: f32| {
        let values = middle.to_f32().into_iter().zip(&slack).map(|(x, slack)| x + sign * slack);
        Tensor::from_f32(&spec.shape, values.collect())
    };
    Ok(vec![moved(-1.0)?, moved(1.0)?])
}

/// Returns what an int8 KV cache may hold for `entries`, with the scales and the values on either
/// side of their ties.
pub(crate) fn rounded_entries(entries: &Tensor) -> Result<Vec<Tensor>> {
    let values = entries.to_f32();
    let round_with = |(for_scale, for_value): (f32, f32)| {
        let runs = values.chunks(INT8_GROUP).flat_map(|run| {
            let scale = int8_scale(&Vec::from_iter(run.iter().map(|x| x * for_scale)));
            run.iter().map(move |x| (x * for_value / scale).round_ties_even() * scale)
        });
        Tensor::from_f32(entries.shape(), runs.collect())
    };
    let (low, high) = (1.0 - CACHE_TIE, 1.0 + CACHE_TIE);
    [(low, low), (low, high), (high, low), (high, high)].into_iter().map(round_with).collect()
}
