//! The routing of a mixture of experts: the choice of experts, and the weighted sum of their
//! outputs.

use strata_core::ExpertGroups;
use strata_core::task::{Expr, OperandId, Route, Weighting};

use super::expression::{ApplyUnary, ElementRun, RUN};
use super::memory::Operands;
use super::thread_pool::ThreadPool;

/// Writes the ids of each row's highest scores, best first, and optionally their weights.
pub(super) fn route(x: &Operands, pool: &mut ThreadPool, work: &Route) {
    let len = x.spec(work.scores).row_len();
    let k = x.spec(work.ids).row_len();
    let scores = x.floats(work.scores);
    let rows = work.rows.map(|rows| x.ids(rows));
    let zeros = vec![0.0; len];
    let bias = work.bias.map(|bias| x.floats(bias));
    let weights = work.weights.map(|(weighting, output)| (weighting, x.output::<f32>(output)));
    pool.fill(x.output(work.ids), k, len, |row, best: &mut [u32], _| {
        let source = rows.map_or(row, |rows| rows[row] as usize);
        let scores = scores.chunks(len).nth(source).unwrap_or(&zeros);
        let ranked = |id: usize| bias.map_or(scores[id], |bias| scores[id] + bias[id]);
        match work.groups {
            Some(groups) => choose_in_groups(best, groups, len, ranked),
            None => choose(best, 0..len, ranked),
        }
        if let Some((weighting, weights)) = &weights {
            // SAFETY: each row is given out once.
            let out = unsafe { weights.part(row * k..(row + 1) * k) };
            out.iter_mut().zip(&*best).for_each(|(out, &id)| *out = scores[id as usize]);
            weigh(*weighting, out);
        }
    });
}

/// Fills `best` with the `ids` that score highest. Of equal scores the earlier one wins.
fn choose(best: &mut [u32], ids: impl Iterator<Item = usize>, score: impl Fn(usize) -> f32) {
    let k = best.len();
    let beats = |a: f32, b: f32| a > b || a.is_nan() && !b.is_nan();
    for (seen, id) in ids.enumerate() {
        let own = score(id);
        let place = best[..seen.min(k)].partition_point(|&x| !beats(own, score(x as usize)));
        if place < k {
            best.copy_within(place..k - 1, place + 1);
            best[place] = id as u32;
        }
    }
}

fn choose_in_groups(
    best: &mut [u32],
    groups: ExpertGroups,
    len: usize,
    score: impl Fn(usize) -> f32,
) {
    let size = len / groups.count;
    let members = |group: usize| group * size..(group + 1) * size;
    let group_score = |group| {
        let mut two = [0; 2];
        choose(&mut two, members(group), &score);
        score(two[0] as usize) + score(two[1] as usize)
    };
    let group_scores = Vec::from_iter((0..groups.count).map(group_score));
    let mut kept = vec![0; groups.kept];
    choose(&mut kept, 0..groups.count, |group| group_scores[group]);
    kept.sort_unstable();
    choose(best, kept.iter().flat_map(|&group| members(group as usize)), &score);
}

/// Turns the chosen scores into weights.
fn weigh(weighting: Weighting, scores: &mut [f32]) {
    let eps = match weighting {
        Weighting::Unchanged => return,
        Weighting::Normalized { eps } => eps,
        Weighting::Softmax => {
            let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
            0.0
        }
    };
    let total = scores.iter().sum::<f32>() + eps;
    scores.iter_mut().for_each(|score| *score /= total);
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
