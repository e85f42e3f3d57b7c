//! The routing of a mixture of experts: the choice of experts, and the weighted sum of their
//! outputs.

use strata_core::task::{Expr, OperandId};

use super::expression::{ApplyUnary, ElementRun, RUN};
use super::memory::Operands;
use super::thread_pool::ThreadPool;

/// Writes the ids of each row's highest scores, best first, and optionally their softmax.
pub(super) fn route(
    x: &Operands,
    pool: &mut ThreadPool,
    [scores, ids]: [OperandId; 2],
    weights: Option<OperandId>,
) {
    let len = x.spec(scores).row_len();
    let k = x.spec(ids).row_len();
    let scores = x.floats(scores);
    let weights = weights.map(|weights| x.output::<f32>(weights));
    pool.fill(x.output(ids), k, len, |row, best: &mut [u32], _| {
        let scores = &scores[row * len..][..len];
        let beats = |a: f32, b: f32| a > b || a.is_nan() && !b.is_nan();
        for (id, &score) in scores.iter().enumerate() {
            let place = best[..id.min(k)].partition_point(|&x| !beats(score, scores[x as usize]));
            if place < k {
                best.copy_within(place..k - 1, place + 1);
                best[place] = id as u32;
            }
        }
        // SAFETY: each row is given out once.
        let Some(out) = weights.map(|weights| unsafe { weights.part(row * k..(row + 1) * k) })
        else {
            return;
        };
        let weight = |&id: &u32| (scores[id as usize] - scores[best[0] as usize]).exp();
        let total: f32 = best.iter().map(weight).sum();
        out.iter_mut().zip(&*best).for_each(|(out, id)| *out = weight(id) / total);
    });
}

/// Writes the elements of each row that its ids name.
pub(super) fn pick(x: &Operands, pool: &mut ThreadPool, [input, ids, output]: [OperandId; 3]) {
    let len = x.spec(input).row_len();
    let k = x.spec(ids).row_len();
    pool.fill(x.output(output), k, k, |row, out: &mut [f32], _| {
        let values = &x.floats(input)[row * len..][..len];
        for (out, &id) in out.iter_mut().zip(&x.ids(ids)[row * k..]) {
            *out = values.get(id as usize).copied().unwrap_or(0.0);
        }
    });
}

/// Sums the outputs of each row's experts by their weights, and evaluates `value` on the sum.
pub(super) fn mix(
    operands: &Operands,
    pool: &mut ThreadPool,
    unary: ApplyUnary,
    value: &Expr,
    [input, weights, output]: [OperandId; 3],
) {
    let [_, k, len] = operands.spec(input).around(1);
    let shape = &operands.spec(output).shape;
    let input = operands.floats(input);
    let weights = operands.floats(weights);
    pool.fill(operands.output(output), len, k * len, |row, out: &mut [f32], _| {
        for (column, out) in (0..).step_by(RUN).zip(out.chunks_mut(RUN)) {
            let sums = &mut [0.0; RUN][..out.len()];
            for (choice, weight) in weights.iter().enumerate().skip(row * k).take(k) {
                let values = &input[choice * len + column..];
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
            }
            let run = ElementRun {
                operands,
                unary,
                shape,
                row,
                column,
                expert: 0,
                products: [sums, &[]],
            };
            run.evaluate(value, out);
        }
    });
}
