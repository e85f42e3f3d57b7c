//! An elementwise expression as WGSL, over the indices `i0`, `i1` and so on.

use strata_core::task::Expr;
use strata_core::{Binary, Unary};

use crate::draft::{Draft, float};

/// With [`Expr::ExpertBias`], the shader must define `expert` and `row_len`.
pub(crate) fn wgsl(expression: &Expr, draft: &mut Draft) -> String {
    match expression {
        Expr::Literal(value) => float(*value),
        Expr::Product(index) => format!("product_{index}"),
        Expr::ExpertBias(bias) => {
            format!("{}[expert * row_len + i1]", draft.read("bias", *bias, "f32"))
        }
        Expr::Load(view) => {
            let axes = view.strides.iter().enumerate().filter(|(_, stride)| **stride > 0);
            let steps: String =
                axes.map(|(axis, stride)| format!(" + i{axis} * {stride}u")).collect();
            format!("{}[{}u{steps}]", draft.read("operand", view.operand, "f32"), view.offset)
        }
        Expr::Unary(op, x) => {
            let x = wgsl(x, draft);
            match op {
                Unary::Neg => format!("(-{x})"),
                Unary::Rsqrt => format!("inverseSqrt({x})"),
                Unary::Tanh => format!("steady_tanh({x})"),
                Unary::Relu => format!("max({x}, 0.0)"),
                _ => format!("{}({x})", op.name()),
            }
        }
        Expr::Binary(op, a, b) => {
            let (a, b) = (wgsl(a, draft), wgsl(b, draft));
            match op {
                Binary::Add => format!("({a} + {b})"),
                Binary::Sub => format!("({a} - {b})"),
                Binary::Mul => format!("({a} * {b})"),
                Binary::Div => format!("({a} / {b})"),
                Binary::Maximum => format!("max({a}, {b})"),
                Binary::Minimum => format!("min({a}, {b})"),
            }
        }
    }
}
