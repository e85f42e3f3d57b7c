//! Pooling the keys of blocks of positions, and choosing the best blocks for each row.

use strata_core::task::{OperandId, Task, TopBlocksWork};
use strata_core::{DType, Error, PADDING, Result};

use super::products::{self, Product};
use super::split::PIECE;
use crate::matmul::{self, float};
use crate::memory::Operands;
use crate::simd::Simd;
use crate::thread_pool::Pool;

/// Scores are kept for this many rows at a time.
const ROWS: usize = 32;

pub(crate) fn ids(x: &Operands, pool: &mut Pool, len: usize, [ids, output]: [OperandId; 2]) {
    let (ids, len) = (x.ids(ids), len as u32);
    pool.fill(x.output(output), 1, 1, |row, out: &mut [u32], _| {
        let next = ids[row].wrapping_add(1);
        out[0] = if next.is_multiple_of(len) { (next / len).wrapping_sub(1) } else { PADDING };
    });
}

pub(crate) fn mean<S: Simd>(
    x: &Operands,
    pool: &mut Pool,
    len: usize,
    [state, slots, output]: [OperandId; 3],
) -> Result<()> {
    let ([_, entries, width], dtype) = (x.spec(state).around(0), x.spec(state).dtype);
    let (decode, stored) = (matmul::routines::<S>(dtype)?.decode, x.bytes(state));
    pool.fill(x.output(output), width, len * width, |row, out: &mut [f32], workspace| {
        let (slot, [values]) = (x.ids(slots)[row] as usize, workspace.floats([width]));
        let count = if slot < entries { slot % len + 1 } else { 0 };
        out.fill(0.0);
        for entry in stored.chunks(dtype.bytes(width)).skip(slot - slot % len).take(count) {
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

pub(crate) fn choose<S: Simd>(x: &Operands, pool: &mut Pool, work: &TopBlocksWork) -> Result<()> {
    let ([_, heads, len], keys) = (x.spec(work.q).around(1), x.spec(work.keys));
    let score: Product = match keys.dtype {
        DType::F16 => products::score::<S, float::F16>,
        DType::F32 => products::score::<S, float::F32>,
        dtype => return Err(Error::Unsupported(format!("blocks cannot have {dtype} keys"))),
    };
    let outside = || Error::Input("top_blocks reaches outside its page table or cache".into());
    let rows = rows(x, work).ok_or_else(outside)?;
    let (count, most) = (x.spec(work.output).row_len(), most_blocks(x.task, work));
    let (per_page, bytes) = (work.blocks.page_size / work.blocks.len, keys.dtype.bytes(len));
    let (scratch, output) = (x.scratch::<f32>(0), x.output::<u32>(work.output));
    let (stored, stride) = (x.bytes(work.keys), len.next_multiple_of(S::LANES));

    for (first, rows) in (0..).step_by(ROWS).zip(rows.chunks(ROWS)) {
        let ranked = |row: &Row| if row.blocks > count { row.blocks } else { 0 };
        let pieces = rows.iter().map(ranked).max().unwrap_or(0).div_ceil(PIECE);
        // Rows come one after another for each piece, whose keys are then still in the cache.
        pool.run(pieces * rows.len(), &|item, workspace| {
            let (index, start) = (item % rows.len(), item / rows.len() * PIECE);
            let blocks = start..ranked(&rows[index]).min(start + PIECE);
            if blocks.is_empty() {
                return;
            }
            let [queries, dots] = workspace.floats([heads * stride, heads * PIECE]);
            let given = x.floats(work.q)[(first + index) * heads * len..].chunks(len);
            queries.fill(0.0);
            queries.chunks_mut(stride).zip(given).for_each(|(to, q)| to[..len].copy_from_slice(q));
            let mut entries = [&[][..]; PIECE];
            for (entry, block) in entries.iter_mut().zip(blocks.clone()) {
                let page = rows[index].pages[block / per_page] as usize;
                *entry = &stored[(page * per_page + block % per_page) * bytes..][..bytes];
            }
            score(&entries[..blocks.len()], queries, dots);
            // SAFETY: each item has a piece of its own.
            let out = unsafe { scratch.part(index * most + start..index * most + blocks.end) };
            out.fill(0.0);
            for dots in dots.chunks(PIECE) {
                out.iter_mut().zip(dots).for_each(|(out, dot)| *out += dot.max(0.0));
            }
        });
        // SAFETY: the job above was the only one to write it.
        let scores = unsafe { scratch.written() };
        pool.for_rows(rows.len(), count + pieces * PIECE, &|index, workspace| {
            let (row, blocks) = (first + index, rows[index].blocks);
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

/// The ids of the highest scores, rising. Of those that equal the lowest of them, the first.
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

struct Row<'a> {
    /// How many are whole.
    blocks: usize,
    pages: &'a [u32],
}

/// `None` if a row reaches outside the table or the cache.
fn rows<'a>(x: &Operands<'a>, work: &TopBlocksWork) -> Option<Vec<Row<'a>>> {
    let (table, per_page) = (work.table, work.blocks.page_size / work.blocks.len);
    let sequences = x.ids(table.pages).chunks(x.spec(table.pages).row_len());
    let stored = x.spec(work.keys).shape[0] / per_page;
    let row = |(&position, &sequence): (&u32, &u32)| {
        let blocks = position.wrapping_add(1) as usize / work.blocks.len;
        let own = sequences.clone().nth(sequence as usize).unwrap_or_default();
        let pages = own.get(..blocks.div_ceil(per_page))?;
        pages.iter().all(|&page| (page as usize) < stored).then_some(Row { blocks, pages })
    };
    x.ids(table.positions).iter().zip(x.ids(table.sequences)).map(row).collect()
}
