//! Cases for the ops on blocks of a paged KV cache. Every entry that no row may see is NaN.

use super::case::Case;
use super::op_case::{CaseBuilder, gated_case};
use crate::verify::random::{encode, floats};
use crate::{DType, Op, PADDING, PagedBlocks, Result, Tensor, Value};

const BLOCKS: PagedBlocks = PagedBlocks { len: 4, page_size: 16 };
const COUNT: usize = 20;
/// Each row's sequence and position, over and over: far past the choice, at both of its edges,
/// with no whole block, with no other key, and as padding.
const ROWS: [(usize, u32); 9] =
    [(0, 1301), (1, 83), (0, PADDING), (1, 82), (2, 2), (2, 3), (1, 79), (1, 84), (0, 700)];
const PAGES: usize = 83;

pub(super) fn cases() -> Vec<Case> {
    vec![
        gated_case("blocks/pooling", &[9], |t| {
            let mut values = floats(&mut t.rng(), 12 * 10, 1.0);
            values[6 * 10..8 * 10].fill(f32::NAN);
            let state = t.initial_state(encode(DType::F16, &[12, 1, 10], values)?)?;
            let slots = t.ids(&[11, 0, PADDING, 3, 4, 5, 12, 10, 1])?;
            let mean = t.apply(Op::BlockMean { len: 4 }, &[state, slots])?;
            Ok(vec![mean, t.apply(Op::BlockIds { len: 4 }, &[slots])?])
        }),
        gated_case("blocks/top with ties", &[8, 65], top_blocks),
        gated_case("blocks/attention", &[8, 18], |t| attention(t, DType::F16)),
        gated_case("blocks/attention from int8", &[18], |t| attention(t, DType::Int8)),
    ]
}

/// Selects blocks with inputs that are small whole numbers, so every score is exact and many are
/// equal.
fn top_blocks(t: &CaseBuilder) -> Result<Vec<Value>> {
    let small = |len| Vec::from_iter((0..len).map(|_| f32::from(t.rng().i8(-1..=1))));
    let (table, inputs) = table(t)?;
    let mut keys = vec![f32::NAN; (3 * PAGES + 1) * 4 * 16];
    for (sequence, position) in ROWS {
        for block in 0..position.wrapping_add(1) as usize / 4 {
            let entry = table[sequence * PAGES + block / 4] * 4 + block % 4;
            keys[entry * 16..][..16].copy_from_slice(&small(16));
        }
    }
    let keys = t.initial_state(encode(DType::F16, &[keys.len() / 16, 1, 16], keys)?)?;
    let mut queries = small(t.rows * 3 * 16);
    // All the scores of this row are 0.
    queries[7 * 3 * 16..8 * 3 * 16].fill(0.0);
    let q = t.per_row(Tensor::from_f32(&[t.rows, 3, 16], queries)?)?;
    let op = Op::TopBlocks { blocks: BLOCKS, count: COUNT };
    Ok(vec![t.apply(op, &[&[q, keys], &inputs[..]].concat())?])
}

fn attention(t: &CaseBuilder, dtype: DType) -> Result<Vec<Value>> {
    const ENTRY: usize = 2 * 64;
    let (table, inputs) = table(t)?;
    let mut chosen = Vec::new();
    let mut seen = vec![false; (3 * PAGES + 1) * 16];
    for (sequence, position) in ROWS.into_iter().cycle().take(t.rows) {
        let end = position.wrapping_add(1) as usize;
        let mut ids = Vec::from_iter(0..end / 4);
        t.rng().shuffle(&mut ids);
        ids.truncate(COUNT);
        ids.sort();
        for key in ids.iter().flat_map(|id| 4 * id..4 * id + 4).chain(end - end % 4..end) {
            seen[table[sequence * PAGES + key / 16] * 16 + key % 16] = true;
        }
        chosen.extend((0..COUNT).map(|i| ids.get(i).map_or(PADDING, |&id| id as u32)));
    }
    let cache = || {
        let entry = |&seen: &bool| match seen {
            true => floats(&mut t.rng(), ENTRY, 1.0),
            false => vec![f32::NAN; ENTRY],
        };
        t.initial_state(encode(dtype, &[seen.len(), 2, 64], seen.iter().flat_map(entry).collect())?)
    };
    // Queries overflow f16, and scores are sharp enough for the softmax to be rescaled.
    let qkv = [t.floats(&[6, 64], 2e5)?, cache()?, cache()?];
    let chosen = t.per_row(Tensor::from_u32(&[t.rows, COUNT], chosen)?)?;
    let op = Op::BlockAttention { blocks: BLOCKS, scale: 1.0 / 2e5 };
    Ok(vec![t.apply(op, &[&qkv[..], &inputs, &[chosen]].concat())?])
}

/// Returns a shuffled page table for three sequences, and the inputs that lead through it.
fn table(t: &CaseBuilder) -> Result<(Vec<usize>, [Value; 3])> {
    let mut table = Vec::from_iter(1..=3 * PAGES);
    t.rng().shuffle(&mut table);
    let pages = Tensor::from_u32(&[3, PAGES], table.iter().map(|&page| page as u32).collect())?;
    let positions = ROWS.map(|row| row.1);
    let sequences = ROWS.map(|row| row.0 as u32);
    Ok((table, [t.ids(&positions)?, t.ids(&sequences)?, t.fixed(pages)?]))
}
