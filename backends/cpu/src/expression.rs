//! Evaluates an [`Expr`] a run of elements at a time, so that walking the tree costs little.

use strata_core::task::{Expr, OperandId, View};
use strata_core::{Binary, Unary};

use super::memory::Operands;
use super::thread_pool::ThreadPool;

/// The most elements in a run.
pub(super) const RUN: usize = 128;

/// Rows shorter than this, such as the colours of a pixel, cost more to find than to copy.
const SHORT_ROW: usize = 16;

/// A function that applies a unary op to floats in place.
pub(super) type ApplyUnary = fn(Unary, &mut [f32]);

/// A run of neighbouring elements in one row of an output.
pub(super) struct ElementRun<'a> {
    pub operands: &'a Operands<'a>,
    pub unary: ApplyUnary,
    pub shape: &'a [usize],
    pub row: usize,
    pub column: usize,
    pub expert: usize,
    /// For each product, its elements from `column` on.
    pub products: [&'a [f32]; 2],
}

impl ElementRun<'_> {
    /// Writes the value of `expr` for each element of the run.
    pub fn evaluate(&self, expr: &Expr, out: &mut [f32]) {
        match expr {
            Expr::Literal(value) => out.fill(*value),
            Expr::Load(view) => self.load(view, out),
            Expr::Product(index) => out.copy_from_slice(&self.products[*index][..out.len()]),
            Expr::ExpertBias(bias) => {
                let start = self.expert * self.operands.spec(*bias).row_len() + self.column;
                out.copy_from_slice(&self.operands.floats(*bias)[start..][..out.len()]);
            }
            Expr::Unary(op, x) => {
                self.evaluate(x, out);
                (self.unary)(*op, out);
            }
            Expr::Binary(op, a, b) => {
                self.evaluate(a, out);
                if let Expr::Product(index) = **b {
                    return binary(*op, out, self.products[index]);
                }
                let second = &mut [0.0; RUN][..out.len()];
                self.evaluate(b, second);
                binary(*op, out, second);
            }
            Expr::Where(condition, a, b) => {
                let [holds, other] = &mut [[0.0; RUN]; 2];
                self.evaluate(condition, &mut holds[..out.len()]);
                self.evaluate(a, out);
                self.evaluate(b, &mut other[..out.len()]);
                for (out, (&holds, &other)) in out.iter_mut().zip(holds.iter().zip(&*other)) {
                    *out = if holds != 0.0 { *out } else { other };
                }
            }
        }
    }

    fn load(&self, view: &View, out: &mut [f32]) {
        let step = view.strides.last().copied().unwrap_or(0);
        let start = row_start(view, self.shape, self.row) + self.column * step;
        let values = &self.operands.floats(view.operand)[start..];
        match step {
            1 => out.copy_from_slice(&values[..out.len()]),
            _ => out.iter_mut().enumerate().for_each(|(i, x)| *x = values[i * step]),
        }
    }
}

fn binary(op: Binary, a: &mut [f32], b: &[f32]) {
    fn each(a: &mut [f32], b: &[f32], function: impl Fn(f32, f32) -> f32) {
        a.iter_mut().zip(b).for_each(|(a, &b)| *a = function(*a, b));
    }
    match op {
        Binary::Add => each(a, b, |a, b| a + b),
        Binary::Sub => each(a, b, |a, b| a - b),
        Binary::Mul => each(a, b, |a, b| a * b),
        Binary::Div => each(a, b, |a, b| a / b),
        Binary::Maximum => each(a, b, f32::max),
        Binary::Minimum => each(a, b, f32::min),
        Binary::Pow => each(a, b, f32::powf),
        Binary::Less => each(a, b, |a, b| (a < b).into()),
        Binary::Equal => each(a, b, |a, b| (a == b).into()),
    }
}

/// Runs an elementwise task.
pub(super) fn map(
    operands: &Operands,
    pool: &mut ThreadPool,
    unary: ApplyUnary,
    value: &Expr,
    output: OperandId,
) {
    let spec = operands.spec(output);
    if let (Expr::Load(view), &[.., lines, len @ ..SHORT_ROW]) = (value, &spec.shape[..]) {
        return copy_short_rows(operands, pool, view, [lines, len], output);
    }
    pool.fill(operands.output(output), spec.row_len(), spec.row_len(), |row, out, _| {
        for (column, out) in (0..).step_by(RUN).zip(out.chunks_mut(RUN)) {
            let run = ElementRun {
                operands,
                unary,
                shape: &spec.shape,
                row,
                column,
                expert: 0,
                products: [&[]; 2],
            };
            run.evaluate(value, out);
        }
    });
}

/// Copies a view whose last two axes have `lines` rows of `len` elements.
fn copy_short_rows(
    operands: &Operands,
    pool: &mut ThreadPool,
    view: &View,
    [lines, len]: [usize; 2],
    output: OperandId,
) {
    let [line_step, step] = [2, 1].map(|back| view.strides[view.strides.len() - back]);
    let shape = &operands.spec(output).shape;
    pool.fill(operands.output(output), lines * len, lines * len, |matrix, out, _| {
        let values = &operands.floats(view.operand)[row_start(view, shape, matrix * lines)..];
        for (line, out) in out.chunks_exact_mut(len).enumerate() {
            out.iter_mut().enumerate().for_each(|(i, x)| *x = values[line * line_step + i * step]);
        }
    });
}

/// Returns where a view has the first element of a row of an output with that shape.
fn row_start(view: &View, shape: &[usize], mut row: usize) -> usize {
    let mut start = view.offset;
    for (len, stride) in shape.iter().zip(&view.strides).rev().skip(1) {
        start += row % len * stride;
        row /= len;
    }
    start
}
