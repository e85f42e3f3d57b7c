//! The ops that take little of a model's time: reductions, norms, softmax, gather and the like.

use strata_core::task::{Expr, OperandId};
use strata_core::{DType, Norm, PADDING, Reduce, Result, ScaleGrowth};

use super::expression::{ElementRun, RUN};
use super::memory::Operands;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use super::{math, matmul};

pub(super) fn iota(x: &Operands, pool: &mut ThreadPool, output: OperandId) {
    pool.fill(x.output(output), 1, 1, |i, out, _| out[0] = i as u32);
}

/// Converts ids to floats, or floats to ids.
pub(super) fn convert(x: &Operands, pool: &mut ThreadPool, [input, output]: [OperandId; 2]) {
    if x.spec(output).dtype == DType::U32 {
        let values = x.floats(input);
        pool.fill(x.output(output), 1, 1, |i, out, _| {
            out[0] = if values[i] >= 0.0 { values[i] as u32 } else { PADDING };
        });
    } else {
        let ids = x.ids(input);
        pool.fill(x.output(output), 1, 1, |i, out, _| out[0] = ids[i] as f32);
    }
}

pub(super) fn reduce(
    x: &Operands,
    pool: &mut ThreadPool,
    kind: Reduce,
    axis: usize,
    [input, output]: [OperandId; 2],
) {
    let [_, len, inner] = x.spec(input).around(axis);
    let values = x.floats(input);
    let start = if kind == Reduce::Max { f64::NEG_INFINITY } else { 0.0 };
    let count = if kind == Reduce::Mean { len as f64 } else { 1.0 };
    pool.fill(x.output(output), inner, len * inner, |row, out: &mut [f32], _| {
        for (column, out) in (0..).step_by(RUN).zip(out.chunks_mut(RUN)) {
            let totals = &mut [start; RUN][..out.len()];
            for line in values[row * len * inner..][..len * inner].chunks(inner) {
                let pairs = totals.iter_mut().zip(&line[column..]);
                match kind {
                    Reduce::Max => pairs.for_each(|(total, &x)| *total = total.max(x.into())),
                    _ => pairs.for_each(|(total, &x)| *total += f64::from(x)),
                }
            }
            out.iter_mut().zip(totals).for_each(|(out, total)| *out = (*total / count) as f32);
        }
    });
}

pub(super) fn softmax<S: Simd>(x: &Operands, pool: &mut ThreadPool, operands: [OperandId; 2]) {
    change_rows(x, pool, operands, &|_, row| {
        let (_, total) = math::exponentiate::<S>(row);
        row.iter_mut().for_each(|value| *value /= total);
    });
}

pub(super) fn norm<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    kind: Norm,
    eps: f32,
    value: &Expr,
    [input, weight, output]: [OperandId; 3],
) {
    let unary = math::unary::<S>;
    let shape = &x.spec(output).shape;
    change_rows(x, pool, [input, output], &|index, row| {
        if kind == Norm::Layer {
            let mean = math::sum::<S>(row) / row.len() as f32;
            row.iter_mut().for_each(|value| *value -= mean);
        }
        math::rms_norm::<S>(row, x.floats(weight), eps);
        if *value == Expr::Product(0) {
            return;
        }
        for (column, out) in (0..).step_by(RUN).zip(row.chunks_mut(RUN)) {
            let normed = &mut [0.0; RUN][..out.len()];
            normed.copy_from_slice(out);
            let products = [&*normed, &[]];
            ElementRun { operands: x, unary, shape, row: index, column, expert: 0, products }
                .evaluate(value, out);
        }
    });
}

/// Copies each row of the input to the output, and has `change` rewrite it there.
fn change_rows(
    x: &Operands,
    pool: &mut ThreadPool,
    [input, output]: [OperandId; 2],
    change: &(dyn Fn(usize, &mut [f32]) + Sync),
) {
    let len = x.spec(input).row_len();
    let values = x.floats(input);
    pool.fill(x.output(output), len, len, |row, out, _| {
        out.copy_from_slice(&values[row * len..][..len]);
        change(row, out);
    });
}

pub(super) fn concat(
    x: &Operands,
    pool: &mut ThreadPool,
    axis: usize,
    inputs: [OperandId; 2],
    output: OperandId,
) {
    let [a, b] = inputs.map(|input| x.spec(input).shape[axis..].iter().product::<usize>());
    let [first, second] = inputs.map(|input| x.floats(input));
    pool.fill(x.output(output), a + b, a + b, |row, out, _| {
        out[..a].copy_from_slice(&first[row * a..][..a]);
        out[a..].copy_from_slice(&second[row * b..][..b]);
    });
}

pub(super) fn gather<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    [table, ids, output]: [OperandId; 3],
) -> Result<()> {
    let [_, _, len] = x.spec(table).around(0);
    let dtype = x.spec(table).dtype;
    let decode = matmul::routines::<S>(dtype)?.decode;
    let table = x.bytes(table);
    let ids = x.ids(ids);
    pool.fill(x.output(output), len, len, |row, out, _| {
        match table.chunks(dtype.bytes(len)).nth(ids[row] as usize) {
            Some(entry) => decode(entry, out),
            None => out.fill(0.0),
        }
    });
    Ok(())
}

/// Writes RoPE's cosines and sines for each position. Angles are in f64, because floats near
/// 262,144 radians are 0.03 apart.
pub(super) fn rotations(
    x: &Operands,
    pool: &mut ThreadPool,
    frequencies: &[f64],
    scale: f32,
    growth: Option<ScaleGrowth>,
    [positions, output]: [OperandId; 2],
) {
    let positions = x.ids(positions);
    let pairs = frequencies.len();
    pool.fill(x.output(output), 2 * pairs, 32 * pairs, |row, out, _| {
        let grown = |x: ScaleGrowth| x.rate * ((positions[row] / x.period) as f32).ln_1p();
        let scale = scale * (1.0 + growth.map_or(0.0, grown));
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = (f64::from(positions[row]) * frequency).sin_cos();
            (out[pair], out[pairs + pair]) = (scale * cos as f32, scale * sin as f32);
        }
    });
}
