//! Flash attention for consecutive rows, as in prefill.
//!
//! Each query has a lane, so both products are the float matrix kernel, and the running softmax
//! needs no sum across lanes.

use std::ops::Range;

use super::{AttentionProblem, Positions};
use crate::math::exp;
use crate::matmul::float::{StridedMatrix, multiply_add};
use crate::matmul::panel_width;
use crate::memory::Workspace;
use crate::simd::{Simd, vectorized};

/// About how many queries share the decoding of a block.
pub(super) const QUERIES: usize = 128;
const BLOCK: usize = 48;

/// The queries of one panel and their running results, in lines with a float for each query.
struct QueryPanel<'a> {
    queries: &'a mut [f32],
    sums: &'a mut [f32],
    /// The highest score so far, and the sum of the weights at that score.
    tops: &'a mut [f32],
    totals: &'a mut [f32],
}

impl<'a> QueryPanel<'a> {
    fn lines(problem: &AttentionProblem) -> usize {
        problem.head_dim + problem.value_dim + 2
    }

    fn new(memory: &'a mut [f32], width: usize, head_dim: usize) -> Self {
        let (tops, rest) = memory.split_at_mut(width);
        let (totals, rest) = rest.split_at_mut(width);
        let (queries, sums) = rest.split_at_mut(head_dim * width);
        Self { queries, sums, tops, totals }
    }
}

/// Attends for consecutive rows of one sequence, and one KV head.
pub(super) fn attend<S: Simd>(
    problem: &AttentionProblem,
    rows: Range<usize>,
    kv_head: usize,
    workspace: &mut Workspace,
) {
    let width = panel_width::<S>();
    let head_dim = problem.head_dim;
    let value_dim = problem.value_dim;
    let count = rows.len() * problem.group;
    let size = QueryPanel::lines(problem) * width;
    let [panels, keys, values, scores] = workspace.floats([
        count.div_ceil(width) * size,
        BLOCK * head_dim,
        BLOCK * value_dim,
        BLOCK * width,
    ]);
    // A query is a row and one of its heads.
    let queries = |panel: usize| {
        let lanes = panel * width..count.min((panel + 1) * width);
        lanes.map(|query| (rows.start + query / problem.group, query % problem.group))
    };

    panels.fill(0.0);
    for (index, memory) in panels.chunks_mut(size).enumerate() {
        let panel = QueryPanel::new(memory, width, head_dim);
        for (lane, (row, head)) in queries(index).enumerate() {
            let query = &problem.queries(row, kv_head)[head * head_dim..][..head_dim];
            let column = panel.queries[lane..].iter_mut().step_by(width);
            column.zip(query).for_each(|(to, from)| *to = from * problem.scale);
            (panel.tops[lane], panel.totals[lane]) = problem.sink(kv_head, head);
        }
    }

    let seen = |row: usize| &problem.rows[row].keys;
    let all = Positions {
        row: rows.start,
        kv_head,
        keys: seen(rows.start).start..seen(rows.end - 1).end,
    };
    for index in 0..all.keys.len().div_ceil(BLOCK) {
        let block = all.block(index, BLOCK);
        problem.decode(problem.keys, &block, keys);
        problem.decode(problem.values, &block, values);
        for (index, memory) in panels.chunks_mut(size).enumerate() {
            let row_of = |query: usize| rows.start + query.min(count - 1) / problem.group;
            let first = seen(row_of(index * width));
            let last = seen(row_of((index + 1) * width - 1));
            let used = block.keys.start.max(first.start)..block.keys.end.min(last.end);
            if used.is_empty() {
                continue;
            }
            let mut panel = QueryPanel::new(memory, width, head_dim);
            let skipped = used.start - block.keys.start;
            let scores = &mut scores[..used.len() * width];
            scores.fill(0.0);
            let keys =
                StridedMatrix { values: &keys[skipped * head_dim..], row: head_dim, step: 1 };
            multiply_add::<S>(
                [used.len(), head_dim],
                keys,
                (panel.queries, width),
                (scores, width),
            );
            problem.cap::<S>(scores);
            if used.start < last.start || used.end > first.end {
                mask(scores, width, &used, queries(index).map(|(row, _)| seen(row)));
            }
            weigh::<S>(scores, &mut panel);
            let values =
                StridedMatrix { values: &values[skipped * value_dim..], row: 1, step: value_dim };
            multiply_add::<S>(
                [value_dim, used.len()],
                values,
                (scores, width),
                (panel.sums, width),
            );
        }
    }

    for (index, memory) in panels.chunks_mut(size).enumerate() {
        let panel = QueryPanel::new(memory, width, head_dim);
        for (lane, (row, head)) in queries(index).enumerate() {
            // SAFETY: these rows of this KV head belong to this item alone.
            let out = &mut unsafe { problem.output.part(problem.place(row, kv_head)) }
                [head * value_dim..];
            let column = panel.sums[lane..].iter().step_by(width);
            let scale = panel.totals[lane].recip();
            out.iter_mut().zip(column).for_each(|(out, sum)| *out = sum * scale);
        }
    }
}

/// Sets the scores of the keys that each query does not see to minus infinity.
fn mask<'a>(
    scores: &mut [f32],
    width: usize,
    keys: &Range<usize>,
    seen: impl Iterator<Item = &'a Range<usize>>,
) {
    for (lane, seen) in seen.enumerate() {
        let hidden =
            (keys.start..seen.start.min(keys.end)).chain(seen.end.max(keys.start)..keys.end);
        hidden.for_each(|key| scores[(key - keys.start) * width + lane] = f32::NEG_INFINITY);
    }
}

/// Turns scores into weights, and scales the running results to the new highest score. That
/// starts out finite, so a block that is all masked changes nothing.
fn weigh<S: Simd>(scores: &mut [f32], panel: &mut QueryPanel) {
    vectorized!(S, {
        for at in [0, S::LANES] {
            let old = S::load(&panel.tops[at..]);
            let mut top = old;
            for line in scores.chunks_exact(panel_width::<S>()) {
                top = top.max(S::load(&line[at..]));
            }
            let shrink = exp(old - top);
            let mut total = S::load(&panel.totals[at..]) * shrink;
            for line in scores.chunks_exact_mut(panel_width::<S>()) {
                let weight = exp(S::load(&line[at..]) - top);
                weight.store(&mut line[at..]);
                total = total + weight;
            }
            for line in panel.sums.chunks_exact_mut(panel_width::<S>()) {
                (S::load(&line[at..]) * shrink).store(&mut line[at..]);
            }
            top.store(&mut panel.tops[at..]);
            total.store(&mut panel.totals[at..]);
        }
    })
}
