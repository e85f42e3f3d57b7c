//! Attention, with and without a paged KV cache.

use rayon::prelude::*;

use super::math::{dot, softmax, to_f64};
use crate::{Attention, Error, Keys, PADDING, Result, Tensor};

pub(super) fn attention(
    settings: &Attention,
    keys: Keys,
    has_sinks: bool,
    inputs: &[&Tensor],
) -> Result<Vec<f64>> {
    let sinks = has_sinks.then(|| to_f64(inputs[inputs.len() - 1]));
    let visible = visible_slots(settings, keys, inputs[0].shape()[0], inputs)?;
    Ok(attend(settings.scale, inputs, sinks, &visible))
}

/// Attends each row to its `visible` slots. `inputs` start with the queries, the keys and the
/// values.
pub(super) fn attend(
    scale: f32,
    inputs: &[&Tensor],
    sinks: Option<Vec<f64>>,
    visible: &[Vec<usize>],
) -> Vec<f64> {
    let q = to_f64(inputs[0]);
    let k = inputs[1];
    let v = inputs[2];
    let [_, heads, len] = inputs[0].spec().around(1);
    let kv_heads = k.shape()[1];
    let attend = |(i, query): (usize, &[f64])| {
        let slots = &visible[i / heads];
        let head = i % heads;
        let entry = |cache: &Tensor, slot: usize| {
            let start = (slot * kv_heads + head / (heads / kv_heads)) * len;
            cache.decode(start..start + len)
        };
        let score = |&slot: &usize| f64::from(scale) * dot(query, &entry(k, slot));
        let mut scores: Vec<_> = slots.iter().map(score).collect();
        // A sink takes its share of the softmax, and has no value.
        scores.extend(sinks.as_ref().map(|sinks| sinks[head]));
        let mut result = vec![0.0; len];
        for (&slot, weight) in slots.iter().zip(softmax(&scores)) {
            for (sum, value) in result.iter_mut().zip(entry(v, slot)) {
                *sum += weight * f64::from(value);
            }
        }
        result
    };
    q.par_chunks(len).enumerate().flat_map_iter(attend).collect()
}

/// Returns, for each row, the slots of the keys that it sees.
pub(super) fn visible_slots(
    settings: &Attention,
    keys: Keys,
    rows: usize,
    inputs: &[&Tensor],
) -> Result<Vec<Vec<usize>>> {
    let up_to =
        |last: usize| (last + 1).saturating_sub(settings.window.unwrap_or(usize::MAX))..=last;
    let page_size = match keys {
        Keys::Rows { causal } => {
            let last = |row| if causal { row } else { rows - 1 };
            return Ok((0..rows).map(|row| up_to(last(row)).collect()).collect());
        }
        Keys::Paged { page_size } => page_size,
    };
    let positions = inputs[3].to_u32()?;
    let sequences = inputs[4].to_u32()?;
    let table = inputs[5].to_u32()?;
    let row_slots = |(position, sequence): (u32, u32)| {
        if position == PADDING {
            return Some(Vec::new());
        }
        let pages = table.chunks(inputs[5].spec().row_len()).nth(sequence as usize)?;
        let slot = |j: usize| Some(*pages.get(j / page_size)? as usize * page_size + j % page_size);
        up_to(position as usize).map(|j| slot(j).filter(|&at| at < inputs[1].shape()[0])).collect()
    };
    let slots: Option<_> = positions.into_iter().zip(sequences).map(row_slots).collect();
    slots.ok_or_else(|| Error::Input("attention reaches outside its page table or cache".into()))
}
