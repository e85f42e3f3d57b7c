//! Translating a fused elementwise expression to WGSL.

use strata_core::task::Expr;
use strata_core::{Binary, Unary};

use crate::builder::DispatchBuilder;
use crate::template::Float;

/// Returns the WGSL for one element of an output, and binds the operands that it reads.
///
/// The shader must define the element's indices `i0`, `i1` and so on, and `product_0` or
/// `product_1` for an [`Expr::Product`]. An [`Expr::ExpertBias`] needs `expert` and `row_len`.
pub(super) fn to_wgsl(expression: &Expr, dispatch: &mut DispatchBuilder) -> String {
    match expression {
        Expr::Literal(value) => Float(*value).to_string(),
        Expr::Product(index) => format!("product_{index}"),
        Expr::ExpertBias(bias) => {
            format!("{}[expert * row_len + i1]", dispatch.read("bias", *bias, "f32"))
        }
        Expr::Load(view) => {
            let axes = view.strides.iter().enumerate().filter(|(_, stride)| **stride > 0);
            let steps: String =
                axes.map(|(axis, stride)| format!(" + i{axis} * {stride}u")).collect();
            format!("{}[{}u{steps}]", dispatch.read("operand", view.operand, "f32"), view.offset)
        }
        Expr::Unary(op, x) => {
            let x = to_wgsl(x, dispatch);
            match op {
                Unary::Neg => format!("(-{x})"),
                Unary::Rsqrt => format!("inverseSqrt({x})"),
                Unary::Tanh => format!("stable_tanh({x})"),
                Unary::Relu => format!("max({x}, 0.0)"),
                _ => format!("{}({x})", op.name()),
            }
        }
        Expr::Binary(op, a, b) => {
            let a = to_wgsl(a, dispatch);
            let b = to_wgsl(b, dispatch);
            match op {
                Binary::Add => format!("({a} + {b})"),
                Binary::Sub => format!("({a} - {b})"),
                Binary::Mul => format!("({a} * {b})"),
                Binary::Div => format!("({a} / {b})"),
                Binary::Maximum => format!("max({a}, {b})"),
                Binary::Minimum => format!("min({a}, {b})"),
                Binary::Pow => format!("signed_pow({a}, {b})"),
                Binary::Less => format!("select(0.0f, 1.0f, ({a}) < ({b}))"),
                Binary::Equal => format!("select(0.0f, 1.0f, {a} == {b})"),
            }
        }
        Expr::Where(condition, a, b) => {
            let [condition, a, b] = [condition, a, b].map(|x| to_wgsl(x, dispatch));
            format!("select({b}, {a}, {condition} != 0.0)")
        }
    }
}
