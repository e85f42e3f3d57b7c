//! Cases for routing, and for products with the chosen experts.

use super::case::Case;
use super::op_case::{CaseBuilder, case, gated_case};
use crate::{Binary, DType, ExpertGroups, Op, PADDING, Reduce, Result, Tensor, Unary, Value};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = routing();
    let row_counts = [[1, 33], [2, 70]];
    for (&dtype, rows) in DType::WEIGHTS.iter().zip(row_counts.iter().cycle()) {
        let depth = if dtype.block_len() > 1 { 3 * dtype.block_len() } else { 75 };
        cases.push(case(format!("experts/{dtype}/plain"), rows, move |t| {
            let ids = choices(t, 5, 3)?;
            Ok(vec![product(t, t.extremes(&[3, depth])?, dtype, [5, 43, depth], ids, false)?])
        }));
    }
    cases.push(case("experts/gated with biases and clamps", &[1, 8, 33], |t| {
        let x = t.rms_norm(t.extremes(&[96])?, t.weight(DType::F32, &[96], 1.0)?, 1e-6)?;
        let ids = choices(t, 7, 2)?;
        let [gate, up] = [(); 2].map(|()| product(t, x, DType::Q8_0, [7, 70, 96], ids, true));
        let gate = t.unary(Unary::Silu, t.binary(Binary::Minimum, gate?, t.scalar(1.5))?)?;
        Ok(vec![t.mul(gate, t.add(up?, t.scalar(1.0))?)?])
    }));
    cases.push(case("experts/all rows to one, and ids past the end", &[8, 130], |t| {
        let ids = Tensor::from_u32(&[t.rows, 2], [9, u32::MAX].repeat(t.rows))?;
        Ok(vec![product(t, t.extremes(&[64])?, DType::Q4_0, [10, 16, 64], t.per_row(ids)?, true)?])
    }));
    cases
}

fn routing() -> Vec<Case> {
    vec![
        case("route/softmax of the chosen", &[1, 33], |t| {
            let scores = t.floats(&[37], 3.0)?;
            let ids = t.top_k(scores, 4)?;
            Ok(vec![ids, t.softmax(t.pick(scores, ids)?)?])
        }),
        gated_case("route/biased, grouped and normalized", &[1, 33], |t| {
            let scores = t.unary(Unary::Sigmoid, t.floats(&[60], 2.0)?)?;
            let biased = t.add(scores, t.weight(DType::F32, &[60], 0.5)?)?;
            let groups = Some(ExpertGroups { count: 5, kept: 2 });
            let ids = t.apply(Op::TopK { k: 7, groups }, &[biased])?;
            let picked = t.pick(scores, ids)?;
            let total = t.add(t.reduce(Reduce::Sum, picked, 1)?, t.scalar(0.25))?;
            Ok(vec![ids, t.binary(Binary::Div, picked, total)?])
        }),
        gated_case("route/gathered rows, and one past the end", &[1, 33], gathered_rows),
        case("route/tied groups that just hold the choice", &[9], |t| {
            let scores = (0..t.rows * 320).map(|_| t.rng().i8(-3..0).into()).collect();
            let scores = t.per_row(Tensor::from_f32(&[t.rows, 320], scores)?)?;
            let groups = Some(ExpertGroups { count: 80, kept: 3 });
            let ids = t.apply(Op::TopK { k: 12, groups }, &[scores])?;
            Ok(vec![ids, t.pick(scores, ids)?])
        }),
        case("route/512 experts with ties and NaN", &[9], |t| {
            let levels = [0.0, -0.0, 1.0, -1.0, f32::NEG_INFINITY];
            let mut scores: Vec<_> =
                (0..t.rows * 512).map(|_| levels[t.rng().usize(..5)]).collect();
            scores[..512].fill(f32::NAN);
            scores[512..1024].fill(0.5);
            (scores[1500], scores[1501]) = (-f32::NAN, f32::INFINITY);
            Ok(vec![t.top_k(t.per_row(Tensor::from_f32(&[t.rows, 512], scores)?)?, 10)?])
        }),
        case("route/pick", &[9], |t| Ok(vec![t.pick(t.extremes(&[5])?, choices(t, 7, 3)?)?])),
        case("route/mix with a residual", &[1, 33], |t| {
            let mixed = t.mix(t.extremes(&[3, 67])?, t.floats(&[3], 1.0)?)?;
            Ok(vec![t.add(t.extremes(&[67])?, t.mul(mixed, t.scalar(0.22))?)?])
        }),
    ]
}

/// Adds a plain router and a biased one, whose rows take the scores of other rows.
fn gathered_rows(t: &CaseBuilder) -> Result<Vec<Value>> {
    let sources = (0..t.rows as u32).map(|row| if row == 5 { PADDING } else { row / 2 });
    let sources = t.per_row(Tensor::from_u32(&[t.rows], sources.collect())?)?;
    let [plain, scores] = [(); 2].map(|()| t.gather(t.floats(&[37], 3.0)?, sources));
    let scores = scores?;
    let ids = t.top_k(t.add(scores, t.weight(DType::F32, &[37], 0.5)?)?, 4)?;
    Ok(vec![t.top_k(plain?, 3)?, ids, t.softmax(t.pick(scores, ids)?)?])
}

/// Adds an input with `k` distinct expert ids for each row.
fn choices(t: &CaseBuilder, experts: u32, k: usize) -> Result<Value> {
    let row = |_| {
        let mut ids: Vec<_> = (0..experts).collect();
        t.rng().shuffle(&mut ids);
        ids.into_iter().take(k)
    };
    t.per_row(Tensor::from_u32(&[t.rows, k], (0..t.rows).flat_map(row).collect())?)
}

fn product(
    t: &CaseBuilder,
    x: Value,
    dtype: DType,
    shape: [usize; 3],
    ids: Value,
    biased: bool,
) -> Result<Value> {
    let bias = biased.then(|| t.weight(DType::F32, &shape[..2], 0.3)).transpose()?;
    t.expert_matmul(x, t.weight(dtype, &shape, (shape[2] as f32).sqrt().recip())?, ids, bias)
}
