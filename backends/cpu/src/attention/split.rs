//! Split-KV attention for one row at a time, as in decoding.

use std::ops::Range;

use super::{AttentionProblem, Positions};
use crate::math;
use crate::matmul::panel_width;
use crate::memory::{SharedSlice, Workspace};
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

/// A row's keys are split at multiples of this position.
pub(super) const SPLIT_KEYS: usize = 256;

/// Returns the floats in a partial result. For each query head it has the highest score, the sum of
/// the weights at that score, and the weighted sum of the values.
pub(super) fn partial_len(heads: usize, value_dim: usize) -> usize {
    heads * (2 + value_dim)
}

fn splits(keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let split =
        |index: usize| keys.start.max(index * SPLIT_KEYS)..keys.end.min((index + 1) * SPLIT_KEYS);
    (keys.start / SPLIT_KEYS..keys.end.div_ceil(SPLIT_KEYS)).map(split)
}

/// Attends for a few rows. Threads share out the splits of all rows, and then the merging.
pub(super) fn few_rows<S: Simd>(
    problem: &AttentionProblem,
    pool: &mut ThreadPool,
    scratch: SharedSlice<f32>,
) {
    let kv_heads = problem.kv_heads;
    let size = partial_len(problem.group, problem.value_dim);
    let rows = problem.rows.iter().enumerate();
    let all: Vec<_> = rows.flat_map(|(i, row)| splits(&row.keys).map(move |x| (i, x))).collect();
    pool.run(all.len() * kv_heads, &|item, workspace| {
        let (row, keys) = all[item / kv_heads].clone();
        // SAFETY: each item has a place of its own.
        let out = unsafe { scratch.part(item * size..(item + 1) * size) };
        let buffers = workspace.floats(buffer_lens::<S>(problem));
        attend_split::<S>(
            problem,
            &Positions { row, kv_head: item % kv_heads, keys },
            buffers,
            out,
        );
    });

    // SAFETY: the loop above was the only one to write it.
    let partials = unsafe { scratch.written() };
    let cost = size * all.len().div_ceil(problem.rows.len()).max(1);
    pool.for_rows(problem.rows.len() * kv_heads, cost, &|item, workspace| {
        let row = item / kv_heads;
        let kv_head = item % kv_heads;
        let [total] = workspace.floats([size]);
        start(problem, kv_head, total);
        for (index, _) in all.iter().enumerate().filter(|(_, split)| split.0 == row) {
            merge(
                total,
                &partials[(index * kv_heads + kv_head) * size..][..size],
                problem.value_dim,
            );
        }
        finish(problem, row, kv_head, total);
    });
}

/// Attends for one row and KV head on one thread, with the same sums as [`few_rows`].
pub(super) fn whole_row<S: Simd>(
    problem: &AttentionProblem,
    row: usize,
    kv_head: usize,
    workspace: &mut Workspace,
) {
    let [scores, heads] = buffer_lens::<S>(problem);
    let size = partial_len(problem.group, problem.value_dim);
    let [scores, heads, total, partial] = workspace.floats([scores, heads, size, size]);
    start(problem, kv_head, total);
    for keys in splits(&problem.rows[row].keys) {
        attend_split::<S>(problem, &Positions { row, kv_head, keys }, [scores, heads], partial);
        merge(total, partial, problem.value_dim);
    }
    finish(problem, row, kv_head, total);
}

/// Sets a total to the result for no keys, which is the attention sink if there is one.
fn start(problem: &AttentionProblem, kv_head: usize, total: &mut [f32]) {
    total.fill(0.0);
    for (head, total) in total.chunks_mut(2 + problem.value_dim).enumerate() {
        (total[0], total[1]) = problem.sink(kv_head, head);
    }
}

/// Adds a split's partial result to a total.
fn merge(total: &mut [f32], partial: &[f32], value_dim: usize) {
    for (total, partial) in total.chunks_mut(2 + value_dim).zip(partial.chunks(2 + value_dim)) {
        let top = total[0].max(partial[0]);
        let old = (total[0] - top).exp();
        let new = (partial[0] - top).exp();
        total[0] = top;
        total[1..].iter_mut().zip(&partial[1..]).for_each(|(a, b)| *a = *a * old + b * new);
    }
}

/// Divides a total by the sum of its weights, and writes it to the output.
fn finish(problem: &AttentionProblem, row: usize, kv_head: usize, total: &[f32]) {
    // SAFETY: each pair of a row and a KV head is finished once.
    let out = unsafe { problem.output.part(problem.place(row, kv_head)) };
    if problem.rows[row].keys.is_empty() {
        return out.fill(0.0);
    }
    for (out, total) in out.chunks_mut(problem.value_dim).zip(total.chunks(2 + problem.value_dim)) {
        out.iter_mut().zip(&total[2..]).for_each(|(out, sum)| *out = sum / total[1]);
    }
}

/// Returns the lengths of two buffers: one for scores, and one for queries and later for sums.
/// Heads are padded to whole panels.
fn buffer_lens<S: Simd>(problem: &AttentionProblem) -> [usize; 2] {
    [SPLIT_KEYS, problem.head_dim.max(problem.value_dim).next_multiple_of(panel_width::<S>())]
        .map(|len| problem.group * len)
}

/// Writes the partial result of one split.
fn attend_split<S: Simd>(
    problem: &AttentionProblem,
    at: &Positions,
    [scores, heads]: [&mut [f32]; 2],
    out: &mut [f32],
) {
    let head_dim = problem.head_dim;
    let value_dim = problem.value_dim;
    let count = at.keys.len();
    let mut entries = [&[][..]; SPLIT_KEYS];
    let stride = head_dim.next_multiple_of(panel_width::<S>());
    let queries = &mut heads[..problem.group * stride];
    queries.fill(0.0);
    let given = problem.queries(at.row, at.kv_head).chunks(head_dim);
    for (query, given) in queries.chunks_mut(stride).zip(given) {
        query.iter_mut().zip(given).for_each(|(query, given)| *query = given * problem.scale);
    }
    entries.iter_mut().zip(problem.entries(problem.keys, at)).for_each(|(to, key)| *to = key);
    (problem.keys.score)(&entries[..count], queries, scores);

    for (scores, out) in scores.chunks_mut(SPLIT_KEYS).zip(out.chunks_mut(2 + value_dim)) {
        problem.cap::<S>(&mut scores[..count]);
        (out[0], out[1]) = math::exponentiate::<S>(&mut scores[..count]);
    }

    let stride = value_dim.next_multiple_of(panel_width::<S>());
    let heads = &mut heads[..problem.group * stride];
    heads.fill(0.0);
    entries.iter_mut().zip(problem.entries(problem.values, at)).for_each(|(to, value)| *to = value);
    (problem.values.mix)(&entries[..count], scores, heads);
    for (sums, out) in heads.chunks(stride).zip(out.chunks_mut(2 + value_dim)) {
        out[2..].copy_from_slice(&sums[..value_dim]);
    }
}
