//! Attention for one row at a time, as in decoding.

use std::ops::Range;

use super::{Positions, Problem};
use crate::math;
use crate::matmul::panel_width;
use crate::memory::{Shared, Workspace};
use crate::simd::Simd;
use crate::thread_pool::Pool;

/// Pieces end at multiples of this position.
pub(super) const PIECE: usize = 256;

/// A partial result has, for each query head: the highest score, the sum of the weights at that
/// score, and the weighted sum of the values.
pub(super) fn partial_len(heads: usize, len: usize) -> usize {
    heads * (2 + len)
}

fn pieces(keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let piece = |index: usize| keys.start.max(index * PIECE)..keys.end.min((index + 1) * PIECE);
    (keys.start / PIECE..keys.end.div_ceil(PIECE)).map(piece)
}

/// Threads share out the pieces of all rows, and then the merging.
pub(super) fn few_rows<S: Simd>(problem: &Problem, pool: &mut Pool, scratch: Shared<f32>) {
    let (kv_heads, size) = (problem.kv_heads, partial_len(problem.group, problem.len));
    let rows = problem.rows.iter().enumerate();
    let all: Vec<_> = rows.flat_map(|(i, row)| pieces(&row.keys).map(move |x| (i, x))).collect();
    pool.run(all.len() * kv_heads, &|item, workspace| {
        let (row, keys) = all[item / kv_heads].clone();
        // SAFETY: each item has a place of its own.
        let out = unsafe { scratch.part(item * size..(item + 1) * size) };
        let buffers = workspace.floats(buffer_lens::<S>(problem));
        piece::<S>(problem, &Positions { row, kv_head: item % kv_heads, keys }, buffers, out);
    });

    // SAFETY: the job above was the only one to write it.
    let partials = unsafe { scratch.written() };
    let cost = size * all.len().div_ceil(problem.rows.len()).max(1);
    pool.for_rows(problem.rows.len() * kv_heads, cost, &|item, workspace| {
        let (row, kv_head, [total]) = (item / kv_heads, item % kv_heads, workspace.floats([size]));
        start(problem, kv_head, total);
        for (index, _) in all.iter().enumerate().filter(|(_, piece)| piece.0 == row) {
            merge(total, &partials[(index * kv_heads + kv_head) * size..][..size], problem.len);
        }
        finish(problem, row, kv_head, total);
    });
}

/// The same sums as [`few_rows`], on one thread.
pub(super) fn whole_row<S: Simd>(
    problem: &Problem,
    row: usize,
    kv_head: usize,
    workspace: &mut Workspace,
) {
    let ([scores, heads], size) =
        (buffer_lens::<S>(problem), partial_len(problem.group, problem.len));
    let [scores, heads, total, partial] = workspace.floats([scores, heads, size, size]);
    start(problem, kv_head, total);
    for keys in pieces(&problem.rows[row].keys) {
        piece::<S>(problem, &Positions { row, kv_head, keys }, [scores, heads], partial);
        merge(total, partial, problem.len);
    }
    finish(problem, row, kv_head, total);
}

fn start(problem: &Problem, kv_head: usize, total: &mut [f32]) {
    total.fill(0.0);
    for (head, total) in total.chunks_mut(2 + problem.len).enumerate() {
        (total[0], total[1]) = problem.sink(kv_head, head);
    }
}

fn merge(total: &mut [f32], partial: &[f32], len: usize) {
    for (total, partial) in total.chunks_mut(2 + len).zip(partial.chunks(2 + len)) {
        let top = total[0].max(partial[0]);
        let (old, new) = ((total[0] - top).exp(), (partial[0] - top).exp());
        total[0] = top;
        total[1..].iter_mut().zip(&partial[1..]).for_each(|(a, b)| *a = *a * old + b * new);
    }
}

fn finish(problem: &Problem, row: usize, kv_head: usize, total: &[f32]) {
    // SAFETY: each pair of a row and a KV head is finished once.
    let out = unsafe { problem.output.part(problem.place(row, kv_head)) };
    if problem.rows[row].keys.is_empty() {
        return out.fill(0.0);
    }
    for (out, total) in out.chunks_mut(problem.len).zip(total.chunks(2 + problem.len)) {
        out.iter_mut().zip(&total[2..]).for_each(|(out, sum)| *out = sum / total[1]);
    }
}

/// Scores, and queries that later give way to sums. Heads are padded to whole panels.
fn buffer_lens<S: Simd>(problem: &Problem) -> [usize; 2] {
    [PIECE, problem.len.next_multiple_of(panel_width::<S>())].map(|len| problem.group * len)
}

fn piece<S: Simd>(
    problem: &Problem,
    at: &Positions,
    [scores, heads]: [&mut [f32]; 2],
    out: &mut [f32],
) {
    let (len, stride, count) = (problem.len, heads.len() / problem.group, at.keys.len());
    let mut entries = [&[][..]; PIECE];
    heads.fill(0.0);
    let given = problem.queries[problem.place(at.row, at.kv_head)].chunks(len);
    for (query, given) in heads.chunks_mut(stride).zip(given) {
        query.iter_mut().zip(given).for_each(|(query, given)| *query = given * problem.scale);
    }
    entries.iter_mut().zip(problem.entries(problem.keys, at)).for_each(|(to, key)| *to = key);
    (problem.keys.score)(&entries[..count], heads, scores);

    for (scores, out) in scores.chunks_mut(PIECE).zip(out.chunks_mut(2 + len)) {
        (out[0], out[1]) = math::exponentiate::<S>(&mut scores[..count]);
    }

    heads.fill(0.0);
    entries.iter_mut().zip(problem.entries(problem.values, at)).for_each(|(to, value)| *to = value);
    (problem.values.mix)(&entries[..count], scores, heads);
    for (sums, out) in heads.chunks(stride).zip(out.chunks_mut(2 + len)) {
        out[2..].copy_from_slice(&sums[..len]);
    }
}
