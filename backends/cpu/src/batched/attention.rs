//! Attention within each sequence of a batch.
//!
//! An item of work is some queries of one head. It copies the head's keys and values into panels,
//! and then takes a strip of queries at a time through both products.

use strata_core::task::BatchAttentionWork;

use super::panel::{copy_panel, transpose_panel};
use crate::math;
use crate::matmul::float::{StridedMatrix, multiply_add};
use crate::matmul::panel_width;
use crate::memory::Operands;
use crate::simd::{Simd, vectorized};
use crate::thread_pool::ThreadPool;

/// The queries whose scores are held at once.
const STRIP: usize = 24;

pub(crate) fn run<S: Simd>(x: &Operands, pool: &mut ThreadPool, work: &BatchAttentionWork) {
    let [batches, queries, heads, len] = [0, 1, 2, 3].map(|axis| x.spec(work.q).shape[axis]);
    let [keys, value_len] = [1, 3].map(|axis| x.spec(work.v).shape[axis]);
    let [q, k, v] = [work.q, work.k, work.v].map(|operand| x.floats(operand));
    let output = x.output::<f32>(work.output);
    let width = panel_width::<S>();
    let [padded_keys, padded_values] = [keys, value_len].map(|len| len.next_multiple_of(width));
    let share = queries.div_ceil((2 * pool.threads()).div_ceil(batches * heads));
    let share = share.next_multiple_of(STRIP);
    let parts = queries.div_ceil(share);

    pool.run(batches * heads * parts, &|item, workspace| {
        let [batch, head] = [item / parts / heads, item / parts % heads];
        let [key_panels, value_panels, scores, sums] = workspace.floats([
            padded_keys * len,
            keys * padded_values,
            STRIP * padded_keys,
            STRIP * padded_values,
        ]);
        let first_key = batch * keys * heads + head;
        for (at, panel) in (0..).step_by(width).zip(key_panels.chunks_mut(len * width)) {
            let rows = (&k[(first_key + at * heads) * len..], heads * len, width.min(keys - at));
            transpose_panel::<S::Simd8>(rows, work.scale, (panel, width));
        }
        for (at, panel) in (0..).step_by(width).zip(value_panels.chunks_mut(keys * width)) {
            let from = &v[first_key * value_len + at..];
            copy_panel::<S>(from, heads * value_len, width.min(value_len - at), panel);
        }

        let end = queries.min((item % parts + 1) * share);
        for first in (item % parts * share..end).step_by(STRIP) {
            let rows = STRIP.min(end - first);
            let entry = |row: usize| (batch * queries + first + row) * heads + head;
            let q = StridedMatrix { values: &q[entry(0) * len..], row: heads * len, step: 1 };
            multiply::<S>([rows, len], q, key_panels, (scores, padded_keys));
            let mut factors = [0.0; STRIP];
            for (row, scores) in scores.chunks_mut(padded_keys).take(rows).enumerate() {
                if let Some(bias) = &work.bias {
                    let at = [batch, head, first + row].into_iter().zip(&bias.strides);
                    let start: usize = at.map(|(index, stride)| index * stride).sum();
                    add::<S>(
                        &mut scores[..keys],
                        &x.floats(bias.operand)[start..],
                        bias.strides[3],
                    );
                }
                // Padding that is hidden lets the softmax run on whole vectors.
                scores[keys..].fill(f32::NEG_INFINITY);
                match scores.iter().all(|&score| score == f32::NEG_INFINITY) {
                    true => scores.fill(0.0),
                    false => factors[row] = math::exponentiate::<S>(scores).1.recip(),
                }
            }
            let weights = StridedMatrix { values: scores, row: padded_keys, step: 1 };
            multiply::<S>([rows, keys], weights, value_panels, (sums, padded_values));
            for (row, sums) in sums.chunks(padded_values).take(rows).enumerate() {
                let start = entry(row) * value_len;
                // SAFETY: this head of this query belongs to this item alone.
                let out = unsafe { output.part(start..start + value_len) };
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * factors[row]);
            }
        }
    });
}

/// Writes the product of `a` with each of the `panels`, side by side.
fn multiply<S: Simd>(
    [rows, depth]: [usize; 2],
    a: StridedMatrix,
    panels: &[f32],
    (out, stride): (&mut [f32], usize),
) {
    let width = panel_width::<S>();
    out[..rows * stride].fill(0.0);
    for (column, panel) in (0..).step_by(width).zip(panels.chunks(depth * width)) {
        multiply_add::<S>([rows, depth], a, (panel, width), (&mut out[column..], stride));
    }
}

/// Adds a bias whose elements are `step` apart, which is 0 or 1.
fn add<S: Simd>(scores: &mut [f32], bias: &[f32], step: usize) {
    vectorized!(S, {
        match step {
            0 => scores.iter_mut().for_each(|score| *score += bias[0]),
            _ => scores.iter_mut().zip(bias).for_each(|(score, bias)| *score += bias),
        }
    })
}
