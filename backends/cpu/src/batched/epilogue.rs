//! Turns rows of products into rows of the output.

use strata_core::task::{Expr, Gemm, View};
use strata_core::{Binary, Spec, Unary};

use crate::expression::{ElementRun, RUN};
use crate::math;
use crate::memory::Operands;
use crate::simd::{Simd, vectorized};

/// The epilogue of a [`Gemm`].
pub(super) struct Epilogue<'a> {
    x: &'a Operands<'a>,
    value: &'a Expr,
    spec: &'a Spec,
    /// Present if the expression has that form, which needs no walk of the tree for each row.
    sum: Option<ActivatedSum<'a>>,
}

/// The product plus some terms, such as a bias and a residual, and then any activation.
struct ActivatedSum<'a> {
    /// Each term's elements and the distance between its rows, in the order of addition.
    terms: Vec<(&'a [f32], usize)>,
    activation: Option<Unary>,
}

impl<'a> Epilogue<'a> {
    pub fn new(x: &'a Operands<'a>, work: &'a Gemm) -> Self {
        let spec = x.spec(work.output);
        let (activation, sum) = match &work.value {
            Expr::Unary(op, sum) => (Some(*op), &**sum),
            sum => (None, sum),
        };
        let sum = terms(x, spec, sum).map(|terms| ActivatedSum { terms, activation });
        Self { x, value: &work.value, spec, sum }
    }

    /// Writes a part of a row from `column` on. It may overwrite the `products`.
    pub fn apply<S: Simd>(&self, [row, column]: [usize; 2], products: &mut [f32], out: &mut [f32]) {
        let Some(ActivatedSum { terms, activation }) = &self.sum else {
            let unary = math::unary::<S>;
            let (operands, shape) = (self.x, &self.spec.shape[..]);
            for (at, out) in (0..).step_by(RUN).zip(out.chunks_mut(RUN)) {
                let (column, products) = (column + at, [&products[at..], &[]]);
                ElementRun { operands, unary, shape, row, column, expert: 0, products }
                    .evaluate(self.value, out);
            }
            return;
        };
        vectorized!(S, {
            let products = &mut products[..out.len()];
            for (values, stride) in terms {
                for (sum, term) in products.iter_mut().zip(&values[row * stride + column..]) {
                    *sum += term;
                }
            }
            if *activation == Some(Unary::Relu) {
                for (out, sum) in out.iter_mut().zip(products) {
                    *out = if *sum > 0.0 { *sum } else { 0.0 };
                }
            } else {
                activation.iter().for_each(|&op| math::unary::<S>(op, products));
                out.copy_from_slice(products);
            }
        })
    }
}

/// Returns what `sum` adds to the product, if it does nothing else.
fn terms<'a>(x: &Operands<'a>, spec: &Spec, sum: &Expr) -> Option<Vec<(&'a [f32], usize)>> {
    let Expr::Binary(Binary::Add, a, b) = sum else {
        return (*sum == Expr::Product(0)).then(Vec::new);
    };
    let ((Expr::Load(view), rest) | (rest, Expr::Load(view))) = (&**a, &**b) else { return None };
    let mut terms = terms(x, spec, rest)?;
    terms.push((&x.floats(view.operand)[view.offset..], row_stride(view, spec)?));
    Some(terms)
}

/// Returns the distance between a view's rows, if they are contiguous and evenly spaced.
fn row_stride(view: &View, spec: &Spec) -> Option<usize> {
    let axes = || spec.shape.iter().zip(spec.strides()).zip(&view.strides).rev();
    let is_same = |((&len, own), &stride): ((&usize, usize), &usize)| len == 1 || stride == own;
    if axes().all(is_same) {
        return Some(spec.row_len());
    }
    let repeats = axes().skip(1).all(|(_, &stride)| stride == 0);
    (repeats && axes().take(1).all(is_same)).then_some(0)
}
