//! The ops of indexed attention, which work on blocks of positions.

use super::attention::{attend, visible_slots};
use super::math::{dot, to_f64};
use crate::{Attention, Keys, PADDING, PagedBlocks, Result, Tensor};

pub(super) fn block_ids(ids: &Tensor, len: usize) -> Result<Tensor> {
    let is_last = |id: u32| id != PADDING && id as usize % len == len - 1;
    let block = |id: u32| if is_last(id) { (id as usize / len) as u32 } else { PADDING };
    Tensor::from_u32(ids.shape(), ids.to_u32()?.into_iter().map(block).collect())
}

pub(super) fn block_mean(state: &Tensor, slots: &[u32], len: usize) -> Vec<f64> {
    let [_, entries, entry_len] = state.spec().around(0);
    let mean = |slot: usize| {
        let mut means = vec![0.0; entry_len];
        for entry in (slot - slot % len..=slot).filter(|_| slot < entries) {
            for (mean, x) in
                means.iter_mut().zip(state.decode(entry * entry_len..(entry + 1) * entry_len))
            {
                *mean += f64::from(x) / (slot % len + 1) as f64;
            }
        }
        means
    };
    slots.iter().flat_map(|&slot| mean(slot as usize)).collect()
}

/// Returns, for each row of a [`crate::Op::TopBlocks`], the score of each whole block.
pub(crate) fn block_scores(blocks: PagedBlocks, inputs: &[&Tensor]) -> Result<Vec<Vec<f64>>> {
    let q = to_f64(inputs[0]);
    let keys = inputs[1];
    let [rows, heads, len] = inputs[0].spec().around(1);
    // Treat the blocks as the positions of a KV cache with shorter pages. A row with no whole block
    // wraps round to `PADDING`.
    let last = |position: u32| (position.wrapping_add(1) / blocks.len as u32).wrapping_sub(1);
    let last = Tensor::from_u32(&[rows], inputs[2].to_u32()?.into_iter().map(last).collect())?;
    let paged = Keys::Paged { page_size: blocks.page_size / blocks.len };
    let table = [inputs[0], keys, keys, &last, inputs[3], inputs[4]];
    let row = |(q, entries): (&[f64], Vec<usize>)| {
        let score = |entry: usize| {
            let key = keys.decode(entry * len..(entry + 1) * len);
            q.chunks(len).map(|head| dot(head, &key)).filter(|&x| x > 0.0).fold(0.0, |a, b| a + b)
        };
        Vec::from_iter(entries.into_iter().map(score))
    };
    Ok(q.chunks(heads * len).zip(visible_slots(&ALL_KEYS, paged, rows, &table)?).map(row).collect())
}

const ALL_KEYS: Attention = Attention::new(1.0);

pub(super) fn top_blocks(blocks: PagedBlocks, count: usize, inputs: &[&Tensor]) -> Result<Tensor> {
    let best = |scores: Vec<f64>| {
        let mut ids = Vec::from_iter(0..scores.len() as u32);
        ids.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
        ids.resize(count, PADDING);
        ids.sort();
        ids
    };
    let chosen = block_scores(blocks, inputs)?.into_iter().flat_map(best).collect();
    Tensor::from_u32(&[inputs[0].shape()[0], count], chosen)
}

pub(super) fn attention(blocks: PagedBlocks, scale: f32, inputs: &[&Tensor]) -> Result<Vec<f64>> {
    let PagedBlocks { len, page_size } = blocks;
    let chosen = inputs[6];
    let all = visible_slots(&ALL_KEYS, Keys::Paged { page_size }, chosen.shape()[0], &inputs[..6])?;
    let seen = |(slots, ids): (Vec<usize>, &[u32])| {
        let whole = slots.len() / len;
        let block = |&id: &u32| &slots[(id as usize).min(whole - 1) * len..][..len];
        ids.iter().take(whole).flat_map(block).chain(&slots[whole * len..]).copied().collect()
    };
    let ids = chosen.to_u32()?;
    let visible: Vec<Vec<_>> =
        all.into_iter().zip(ids.chunks(chosen.shape()[1])).map(seen).collect();
    Ok(attend(&Attention::new(scale), inputs, None, &visible))
}
