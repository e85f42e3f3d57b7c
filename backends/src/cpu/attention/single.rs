//! Attention for one row at a time, as in decoding.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{Entries, Problem};
use crate::cpu::math;
use crate::cpu::matmul::{Strided, multiply_add, panel_width};
use crate::cpu::memory::{Shared, Workspace};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Simd, vectorized};

/// Pieces end at multiples of this position.
pub(super) const PIECE: usize = 256;
/// How many keys or values are decoded at a time.
const BLOCK: usize = 16;

/// For each query head: the highest score, the sum of the weights at that score, and the
/// weighted sum of the values.
pub(super) struct Partial;

impl Partial {
    pub fn floats(heads: usize, len: usize) -> usize {
        heads * (2 + len)
    }
}

fn pieces(keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let piece = |index: usize| keys.start.max(index * PIECE)..keys.end.min((index + 1) * PIECE);
    (keys.start / PIECE..keys.end.div_ceil(PIECE)).map(piece)
}

/// Threads share out the pieces of all rows, and then the merging.
pub(super) fn few_rows<S: Simd>(problem: &Problem, pool: &mut Pool, scratch: Shared<f32>) {
    let (kv_heads, size) = (problem.kv_heads, Partial::floats(problem.group, problem.len));
    let rows = problem.rows.iter().enumerate();
    let all: Vec<_> = rows.flat_map(|(i, row)| pieces(&row.keys).map(move |x| (i, x))).collect();
    pool.run(all.len() * kv_heads, &|item, workspace| {
        let (row, keys) = all[item / kv_heads].clone();
        // SAFETY: each item has a place of its own.
        let out = unsafe { scratch.part(item * size..(item + 1) * size) };
        let buffers = workspace.floats(buffer_lens::<S>(problem));
        piece::<S>(problem, &Entries { row, kv_head: item % kv_heads, keys }, buffers, out);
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
    let ([a, b, c, d], size) =
        (buffer_lens::<S>(problem), Partial::floats(problem.group, problem.len));
    let [a, b, c, d, total, partial] = workspace.floats([a, b, c, d, size, size]);
    start(problem, kv_head, total);
    for keys in pieces(&problem.rows[row].keys) {
        piece::<S>(problem, &Entries { row, kv_head, keys }, [a, b, c, d], partial);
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

/// Queries, a block of keys or values, scores, and sums. Heads are padded to whole panels.
fn buffer_lens<S: Simd>(problem: &Problem) -> [usize; 4] {
    let stride = problem.len.next_multiple_of(panel_width::<S>());
    [problem.group * stride, BLOCK * stride, problem.group * PIECE, problem.group * stride]
}

fn piece<S: Simd>(problem: &Problem, at: &Entries, buffers: [&mut [f32]; 4], out: &mut [f32]) {
    let ([queries, block, scores, sums], len) = (buffers, problem.len);
    let (stride, blocks) = (block.len() / BLOCK, at.keys.len().div_ceil(BLOCK));
    if stride > len {
        queries.fill(0.0);
        block.fill(0.0);
    }
    let given = problem.queries[problem.place(at.row, at.kv_head)].chunks(len);
    for (query, given) in queries.chunks_mut(stride).zip(given) {
        query.iter_mut().zip(given).for_each(|(query, given)| *query = given * problem.scale);
    }

    for index in 0..blocks {
        let keys = at.block(index, BLOCK);
        problem.fetch(problem.keys, &keys, block, stride);
        match index + 1 < blocks {
            true => problem.prefetch::<S>(problem.keys, &at.block(index + 1, BLOCK)),
            false => problem.prefetch::<S>(problem.values, &at.block(0, BLOCK)),
        }
        score::<S>(queries, block, stride, keys.keys.len(), &mut scores[index * BLOCK..]);
    }
    for (scores, out) in scores.chunks_mut(PIECE).zip(out.chunks_mut(2 + len)) {
        (out[0], out[1]) = math::exponentiate::<S>(&mut scores[..at.keys.len()]);
    }

    sums.fill(0.0);
    for index in 0..blocks {
        let values = at.block(index, BLOCK);
        problem.fetch(problem.values, &values, block, stride);
        problem.prefetch::<S>(problem.values, &at.block(index + 1, BLOCK));
        let weights = Strided { values: &scores[index * BLOCK..], row: PIECE, step: 1 };
        for column in (0..stride).step_by(panel_width::<S>()) {
            let (block, sums) = ((&block[column..], stride), (&mut sums[column..], stride));
            multiply_add::<S>([problem.group, values.keys.len()], weights, block, sums);
        }
    }
    for (sums, out) in sums.chunks(stride).zip(out.chunks_mut(2 + len)) {
        out[2..].copy_from_slice(&sums[..len]);
    }
}

/// Scores the first `count` keys of a block, eight at a time. Each query has [`PIECE`] scores.
fn score<S: Simd>(queries: &[f32], block: &[f32], stride: usize, count: usize, scores: &mut [f32]) {
    assert!(stride.is_multiple_of(S::LANES));
    vectorized!(S, {
        for (head, query) in queries.chunks_exact(stride).enumerate() {
            for (first, keys) in (0..count).step_by(8).zip(block.chunks_exact(8 * stride)) {
                let mut sums = [S::zero(); 8];
                for (index, query) in query.chunks_exact(S::LANES).enumerate() {
                    let query = S::load(query);
                    for key in 0..8 {
                        // SAFETY: each of the eight keys is as long as the query.
                        let at = unsafe { keys.as_ptr().add(key * stride + index * S::LANES) };
                        sums[key] = query.mul_add(unsafe { S::read(at) }, sums[key]);
                    }
                }
                let scores = &mut scores[head * PIECE + first..][..8];
                for key in 0..8 {
                    scores[key] = sums[key].sum();
                }
            }
        }
    })
}
