//! Evaluates an [`Expr`] a run of elements at a time, so that walking the tree costs little.

use strata_core::task::{Expr, OperandId, View};
use strata_core::{Binary, Unary};

use super::memory::Operands;
use super::thread_pool::ThreadPool;

/// The most elements in a run.
pub(super) const RUN: usize = 128;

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
        }
    }

    fn load(&self, view: &View, out: &mut [f32]) {
        let step = view.strides.last().copied().unwrap_or(0);
        let mut start = view.offset + self.column * step;
        let mut row = self.row;
        for (len, stride) in self.shape.iter().zip(&view.strides).rev().skip(1) {
            start += row % len * stride;
            row /= len;
        }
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
