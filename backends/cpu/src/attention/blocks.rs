//! The ops of block-sparse attention, which pool the keys of each block of positions and choose the
//! best blocks for each row.

use strata_core::task::{OperandId, Task, TopBlocksWork};
use strata_core::{DType, Error, PADDING, Result};

use super::products::{self, KvProduct};
use super::split::SPLIT_KEYS;
use crate::matmul::{self, float};
use crate::memory::Operands;
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

/// Scores are kept for this many rows at a time.
const ROWS: usize = 32;

/// Writes the block that each position or slot completes, or [`PADDING`] if it completes none.
pub(crate) fn ids(x: &Operands, pool: &mut ThreadPool, len: usize, [ids, output]: [OperandId; 2]) {
    let ids = x.ids(ids);
    let len = len as u32;
    pool.fill(x.output(output), 1, 1, |row, out: &mut [u32], _| {
        let next = ids[row].wrapping_add(1);
        out[0] = if next.is_multiple_of(len) { (next / len).wrapping_sub(1) } else { PADDING };
    });
}

/// Writes the mean of the entries in each slot's block, up to that slot.
pub(crate) fn mean<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    len: usize,
    [state, slots, output]: [OperandId; 3],
) -> Result<()> {
    let [_, entries, entry_len] = x.spec(state).around(0);
    let dtype = x.spec(state).dtype;
    let decode = matmul::routines::<S>(dtype)?.decode;
    let stored = x.bytes(state);
    pool.fill(x.output(output), entry_len, len * entry_len, |row, out: &mut [f32], workspace| {
        let slot = x.ids(slots)[row] as usize;
        let [values] = workspace.floats([entry_len]);
        let count = if slot < entries { slot % len + 1 } else { 0 };
        out.fill(0.0);
        for entry in stored.chunks(dtype.bytes(entry_len)).skip(slot - slot % len).take(count) {
            decode(entry, values);
            out.iter_mut().zip(&*values).for_each(|(out, value)| *out += value / count as f32);
        }
    });
    Ok(())
}

fn most_blocks(task: &Task, work: &TopBlocksWork) -> usize {
    task.spec(work.table.pages).row_len() * (work.blocks.page_size / work.blocks.len)
}

pub(crate) fn scratch(task: &Task, work: &TopBlocksWork) -> Vec<usize> {
    vec![task.spec(work.q).shape[0].min(ROWS) * most_blocks(task, work) * size_of::<f32>()]
}

/// Writes the ids of the blocks whose pooled keys score highest for each row.
pub(crate) fn choose<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    work: &TopBlocksWork,
) -> Result<()> {
    let [_, heads, len] = x.spec(work.q).around(1);
    let keys = x.spec(work.keys);
    let score: KvProduct = match keys.dtype {
        DType::F16 => products::score::<S, float::F16>,
        DType::F32 => products::score::<S, float::F32>,
        dtype => return Err(Error::Unsupported(format!("blocks cannot have {dtype} keys"))),
    };
    let outside = || Error::Input("top_blocks reaches outside its page table or cache".into());
    let rows = rows(x, work).ok_or_else(outside)?;
    let count = x.spec(work.output).row_len();
    let most = most_blocks(x.task, work);
    let per_page = work.blocks.page_size / work.blocks.len;
    let bytes = keys.dtype.bytes(len);
    let scratch = x.scratch::<f32>(0);
    let output = x.output::<u32>(work.output);
    let stored = x.bytes(work.keys);
    let stride = len.next_multiple_of(S::LANES);

    for (first, rows) in (0..).step_by(ROWS).zip(rows.chunks(ROWS)) {
        let ranked = |row: &RowBlocks| if row.blocks > count { row.blocks } else { 0 };
        let splits = rows.iter().map(ranked).max().unwrap_or(0).div_ceil(SPLIT_KEYS);
        // Rows come one after another for each split, whose keys are then still in the cache.
        pool.run(splits * rows.len(), &|item, workspace| {
            let index = item % rows.len();
            let start = item / rows.len() * SPLIT_KEYS;
            let blocks = start..ranked(&rows[index]).min(start + SPLIT_KEYS);
            if blocks.is_empty() {
                return;
            }
            let [queries, dots] = workspace.floats([heads * stride, heads * SPLIT_KEYS]);
            let given = x.floats(work.q)[(first + index) * heads * len..].chunks(len);
            queries.fill(0.0);
            queries.chunks_mut(stride).zip(given).for_each(|(to, q)| to[..len].copy_from_slice(q));
            let mut entries = [&[][..]; SPLIT_KEYS];
            for (entry, block) in entries.iter_mut().zip(blocks.clone()) {
                let page = rows[index].pages[block / per_page] as usize;
                *entry = &stored[(page * per_page + block % per_page) * bytes..][..bytes];
            }
            score(&entries[..blocks.len()], queries, dots);
            // SAFETY: each item has a split of its own.
            let out = unsafe { scratch.part(index * most + start..index * most + blocks.end) };
            out.fill(0.0);
            for dots in dots.chunks(SPLIT_KEYS) {
                out.iter_mut().zip(dots).for_each(|(out, dot)| *out += dot.max(0.0));
            }
        });
        // SAFETY: the loop above was the only one to write it.
        let scores = unsafe { scratch.written() };
        pool.for_rows(rows.len(), count + splits * SPLIT_KEYS, &|index, workspace| {
            let row = first + index;
            let blocks = rows[index].blocks;
            // SAFETY: each row is given out once.
            let out = unsafe { output.part(row * count..(row + 1) * count) };
            if blocks > count {
                let [copy] = workspace.floats([blocks]);
                return best(&scores[index * most..][..blocks], copy, out);
            }
            out.fill(PADDING);
            out.iter_mut().zip(0..blocks as u32).for_each(|(out, id)| *out = id);
        });
    }
    Ok(())
}

/// Writes the ids of the highest scores, in rising order of id. Among equal scores, the first win.
fn best(scores: &[f32], copy: &mut [f32], ids: &mut [u32]) {
    copy.copy_from_slice(scores);
    let (above, &mut lowest, _) = copy.select_nth_unstable_by(ids.len() - 1, |a, b| b.total_cmp(a));
    let mut ties = ids.len() - above.iter().filter(|&&score| score > lowest).count();
    let chosen = scores.iter().zip(0..).filter(|&(&score, _)| {
        let is_tie = score == lowest && ties > 0;
        ties -= usize::from(is_tie);
        is_tie || score > lowest
    });
    ids.iter_mut().zip(chosen).for_each(|(out, (_, id))| *out = id);
}

/// The blocks that one row can choose from.
struct RowBlocks<'a> {
    /// The number of whole blocks.
    blocks: usize,
    pages: &'a [u32],
}

/// Returns the blocks of each row, or `None` if a row reaches outside the page table or the KV
/// cache.
fn rows<'a>(x: &Operands<'a>, work: &TopBlocksWork) -> Option<Vec<RowBlocks<'a>>> {
    let table = work.table;
    let per_page = work.blocks.page_size / work.blocks.len;
    let sequences = x.ids(table.pages).chunks(x.spec(table.pages).row_len());
    let stored = x.spec(work.keys).shape[0] / per_page;
    let row = |(&position, &sequence): (&u32, &u32)| {
        let blocks = position.wrapping_add(1) as usize / work.blocks.len;
        let own = sequences.clone().nth(sequence as usize).unwrap_or_default();
        let pages = own.get(..blocks.div_ceil(per_page))?;
        pages.iter().all(|&page| (page as usize) < stored).then_some(RowBlocks { blocks, pages })
    };
    x.ids(table.positions).iter().zip(x.ids(table.sequences)).map(row).collect()
}
