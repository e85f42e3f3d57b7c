//! Attention, with and without a paged KV cache.

use rayon::prelude::*;

use super::math::{dot, softmax, to_f64};
use crate::{Attention, Error, Keys, PADDING, Result, Tensor};

pub(super) fn attention(
    settings: &Attention,
    keys: Keys,
    has_spans: bool,
    has_sinks: bool,
    inputs: &[&Tensor],
) -> Result<Vec<f64>> {
    let sinks = has_sinks.then(|| to_f64(inputs[inputs.len() - 1]));
    let table = &inputs[..inputs.len().min(6 + usize::from(has_spans))];
    let visible = visible_slots(settings, keys, inputs[0].shape()[0], table)?;
    Ok(attend(settings, inputs, sinks, &visible))
}

/// Attends each row to its `visible` slots. `inputs` start with the queries, the keys and the
/// values.
pub(super) fn attend(
    settings: &Attention,
    inputs: &[&Tensor],
    sinks: Option<Vec<f64>>,
    visible: &[Vec<usize>],
) -> Vec<f64> {
    let q = to_f64(inputs[0]);
    let k = inputs[1];
    let v = inputs[2];
    let [_, heads, len] = inputs[0].spec().around(1);
    let kv_heads = k.shape()[1];
    let value_dim = settings.value_dim.unwrap_or(v.shape()[2]);
    let capped = |score: f64| match settings.soft_cap.map(f64::from) {
        Some(cap) => cap * (score / cap).tanh(),
        None => score,
    };
    let attend = |(i, query): (usize, &[f64])| {
        let slots = &visible[i / heads];
        let head = i % heads;
        let entry = |cache: &Tensor, slot: usize| {
            let len = cache.shape()[2];
            let start = (slot * kv_heads + head / (heads / kv_heads)) * len;
            cache.decode(start..start + len)
        };
        let score = |&slot: &usize| capped(f64::from(settings.scale) * dot(query, &entry(k, slot)));
        let mut scores: Vec<_> = slots.iter().map(score).collect();
        // A sink takes its share of the softmax, and has no value.
        scores.extend(sinks.as_ref().map(|sinks| sinks[head]));
        let mut result = vec![0.0; value_dim];
        for (&slot, weight) in slots.iter().zip(softmax(&scores)) {
            for (sum, value) in result.iter_mut().zip(entry(v, slot)) {
                *sum += weight * f64::from(value);
            }
        }
        result
    };
    q.par_chunks(len).enumerate().flat_map_iter(attend).collect()
}

/// Returns, for each row, the slots of the keys that it sees. If `inputs` go on past the page table,
/// the next one has the ends of the spans.
pub(super) fn visible_slots(
    settings: &Attention,
    keys: Keys,
    rows: usize,
    inputs: &[&Tensor],
) -> Result<Vec<Vec<usize>>> {
    let first = |position: usize| {
        let in_window = (position + 1).saturating_sub(settings.window.unwrap_or(usize::MAX));
        in_window.max(settings.chunk.map_or(0, |chunk| position / chunk * chunk))
    };
    let page_size = match keys {
        Keys::Rows { causal } => {
            let last = |row| if causal { row } else { rows - 1 };
            return Ok((0..rows).map(|row| (first(row)..=last(row)).collect()).collect());
        }
        Keys::Paged { page_size } => page_size,
    };
    let positions = inputs[3].to_u32()?;
    let sequences = inputs[4].to_u32()?;
    let table = inputs[5].to_u32()?;
    let span_ends = inputs.get(6).map_or(Ok(vec![PADDING; rows]), |ends| ends.to_u32())?;
    let row_slots = |((position, sequence), span_end): ((u32, u32), u32)| {
        if position == PADDING {
            return Some(Vec::new());
        }
        let pages = table.chunks(inputs[5].spec().row_len()).nth(sequence as usize)?;
        let slot = |j: usize| Some(*pages.get(j / page_size)? as usize * page_size + j % page_size);
        let last = if span_end == PADDING { position } else { span_end.max(position) };
        (first(position as usize)..=last as usize)
            .map(|j| slot(j).filter(|&at| at < inputs[1].shape()[0]))
            .collect()
    };
    let slots: Option<_> =
        positions.into_iter().zip(sequences).zip(span_ends).map(row_slots).collect();
    slots.ok_or_else(|| Error::Input("attention reaches outside its page table or cache".into()))
}
