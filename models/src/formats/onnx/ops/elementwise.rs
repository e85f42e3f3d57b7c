//! Arithmetic, logic, activations and casts.

use strata_core::{Binary, Unary};

use super::super::array::{Array, Elem};
use super::super::call::Call;
use super::super::{Imported, refuse, require};
use super::Single;

pub(super) fn find(op: &str) -> Option<Single> {
    Some(match op {
        "Identity" => |c| c.arg(0).cloned(),
        "Dropout" => dropout,
        "Cast" => |c| c.cast(c.arg(0)?, Elem::of(c.int("to", 0))?.0),
        "CastLike" => |c| c.cast(c.arg(0)?, c.arg(1)?.elem),

        "Add" => |c| c.wrapped(fold(c, Binary::Add)?),
        "Sub" => |c| c.wrapped(fold(c, Binary::Sub)?),
        "Mul" => |c| c.wrapped(fold(c, Binary::Mul)?),
        "Div" => divide,
        "Mod" => modulo,
        "Pow" => power,
        "Sum" => |c| fold(c, Binary::Add),
        "Mean" => |c| c.div(fold(c, Binary::Add)?, c.node.inputs.len() as f32),
        "Max" | "Or" => |c| fold(c, Binary::Maximum),
        "Min" | "And" => |c| fold(c, Binary::Minimum),
        "Xor" => |c| c.not(fold(c, Binary::Equal)?),
        "Not" => |c| c.not(c.arg(0)?),
        "Equal" => |c| fold(c, Binary::Equal),
        "Less" => |c| c.less(c.arg(0)?, c.arg(1)?),
        "Greater" => |c| c.less(c.arg(1)?, c.arg(0)?),
        "LessOrEqual" => |c| at_most(c, c.arg(0)?, c.arg(1)?),
        "GreaterOrEqual" => |c| at_most(c, c.arg(1)?, c.arg(0)?),
        "Where" => |c| c.select(c.arg(0)?, c.arg(1)?, c.arg(2)?),
        "IsNaN" => |c| Ok(unary(c, Unary::IsNan)?.typed(Elem::Bool)),
        "IsInf" => is_infinite,
        "Clip" => clip,

        "Abs" => |c| unary(c, Unary::Abs),
        "Neg" => |c| c.neg(c.arg(0)?),
        "Sign" => {
            |c| Ok(c.sub(c.less(0, c.arg(0)?)?, c.less(c.arg(0)?, 0)?)?.typed(c.arg(0)?.elem))
        }
        "Floor" => |c| unary(c, Unary::Floor),
        "Ceil" => |c| c.ceil(c.arg(0)?),
        "Round" => |c| unary(c, Unary::Round),
        "Reciprocal" => |c| c.div(1.0, c.arg(0)?),
        "Sqrt" => |c| unary(c, Unary::Sqrt),
        "Exp" => |c| unary(c, Unary::Exp),
        "Log" => |c| unary(c, Unary::Log),
        "Erf" => |c| unary(c, Unary::Erf),
        "Sin" => |c| unary(c, Unary::Sin),
        "Cos" => |c| unary(c, Unary::Cos),
        "Tanh" => |c| unary(c, Unary::Tanh),

        "Relu" => |c| unary(c, Unary::Relu),
        "Sigmoid" => |c| unary(c, Unary::Sigmoid),
        "Softplus" => |c| unary(c, Unary::Softplus),
        "Softsign" => |c| c.div(c.arg(0)?, c.add(unary(c, Unary::Abs)?, 1.0)?),
        "Gelu" => |c| match c.choice("approximate", &["none", "tanh"])? {
            "none" => unary(c, Unary::Gelu),
            _ => unary(c, Unary::GeluTanh),
        },
        "Swish" => |c| {
            let gate = c.unary(Unary::Sigmoid, c.mul(c.arg(0)?, c.float("alpha", 1.0))?)?;
            c.mul(c.arg(0)?, gate)
        },
        "Mish" => |c| c.mul(c.arg(0)?, c.unary(Unary::Tanh, unary(c, Unary::Softplus)?)?),
        "LeakyRelu" => |c| below_zero(c, c.mul(c.arg(0)?, c.float("alpha", 0.01))?),
        "PRelu" => |c| below_zero(c, c.mul(c.arg(0)?, c.arg(1)?)?),
        "Elu" => |c| elu(c, c.float("alpha", 1.0), 1.0),
        "Celu" => |c| elu(c, c.float("alpha", 1.0), c.float("alpha", 1.0).recip()),
        "Selu" => {
            |c| c.mul(elu(c, c.float("alpha", 1.673_263_2), 1.0)?, c.float("gamma", 1.050_701))
        }
        "ThresholdedRelu" => {
            |c| c.select(c.less(c.float("alpha", 1.0), c.arg(0)?)?, c.arg(0)?, 0.0)
        }
        "HardSigmoid" => |c| hard_sigmoid(c, c.float("alpha", 0.2), c.float("beta", 0.5)),
        "HardSwish" => |c| c.mul(c.arg(0)?, hard_sigmoid(c, 1.0 / 6.0, 0.5)?),
        _ => return None,
    })
}

fn unary(c: &Call, op: Unary) -> Imported<Array> {
    c.unary(op, c.arg(0)?)
}

/// Combines all the inputs, from the left.
fn fold(c: &Call, op: Binary) -> Imported<Array> {
    c.args()?[1..].iter().try_fold(c.arg(0)?.clone(), |all, &next| c.binary(op, all, next))
}

fn dropout(c: &Call) -> Imported<Array> {
    c.attribute("ratio");
    let is_training = c.optional(2).is_some_and(|mode| mode.number() != Some(0.0));
    require(!is_training, "training is not supported")?;
    c.arg(0).cloned()
}

fn divide(c: &Call) -> Imported<Array> {
    let [a, b] = [c.arg(0)?, c.arg(1)?];
    if a.elem == Elem::Float { c.div(a, b) } else { c.quotient(a, b) }
}

fn modulo(c: &Call) -> Imported<Array> {
    let [a, b] = [c.arg(0)?, c.arg(1)?];
    require(a.elem != Elem::Float, "the remainder of floats is not supported")?;
    let rest = c.sub(a, c.mul(c.quotient(a, b)?, b)?)?;
    // A size is never negative, and neither then is its remainder.
    let is_size = |x: &Array| {
        x.sizes("").is_ok_and(|sizes| sizes.iter().all(|x| x.lowest().is_some_and(|x| x >= 0)))
    };
    if c.flag("fmod") || is_size(a) && is_size(b) {
        return Ok(rest);
    }
    c.select(c.less(c.mul(&rest, b)?, 0)?, c.add(&rest, b)?, &rest)
}

fn power(c: &Call) -> Imported<Array> {
    let [x, exponent] = [c.arg(0)?, c.arg(1)?];
    let y = match exponent.number().filter(|_| exponent.rank() <= x.rank()) {
        Some(2.0) => c.mul(x, x)?,
        Some(3.0) => c.mul(c.mul(x, x)?, x)?,
        _ => c.binary(Binary::Pow, x, exponent)?,
    };
    match x.elem {
        Elem::Float => Ok(y),
        _ if exponent.number().is_some_and(|x| x == 2.0 || x == 3.0) => c.wrapped(y),
        _ if y.items().is_some() => c.cast(&y, x.elem),
        // A GPU's power may be just below the whole number that it should be.
        _ => refuse("this power of integers is not supported"),
    }
}

fn at_most(c: &Call, a: &Array, b: &Array) -> Imported<Array> {
    match a.elem {
        // With a NaN, both comparisons are false.
        Elem::Float => c.max(c.less(a, b)?, c.binary(Binary::Equal, a, b)?),
        _ => c.not(c.less(b, a)?),
    }
}

fn is_infinite(c: &Call) -> Imported<Array> {
    let above = c.mul(c.less(f32::MAX, c.arg(0)?)?, c.int("detect_positive", 1).clamp(0, 1))?;
    let below = c.mul(c.less(c.arg(0)?, f32::MIN)?, c.int("detect_negative", 1).clamp(0, 1))?;
    c.max(above, below)
}

fn clip(c: &Call) -> Imported<Array> {
    // The limits are attributes before opset 11.
    let limit =
        |name, place| c.attribute(name).map(|x| x.float.into()).or(c.optional(place).cloned());
    let x = c.arg(0)?;
    let x = limit("min", 1).map_or(Ok(x.clone()), |lowest| c.max(x, lowest))?;
    limit("max", 2).map_or(Ok(x.clone()), |highest| c.min(&x, highest))
}

/// Returns `negative` where the input is below 0, and the input elsewhere.
fn below_zero(c: &Call, negative: Array) -> Imported<Array> {
    c.select(c.less(c.arg(0)?, 0.0)?, negative, c.arg(0)?)
}

fn elu(c: &Call, alpha: f32, rate: f32) -> Imported<Array> {
    let curve = c.unary(Unary::Exp, c.mul(c.min(c.arg(0)?, 0.0)?, rate)?)?;
    c.add(unary(c, Unary::Relu)?, c.mul(c.sub(curve, 1.0)?, alpha)?)
}

fn hard_sigmoid(c: &Call, slope: f32, middle: f32) -> Imported<Array> {
    c.clamp(c.add(c.mul(c.arg(0)?, slope)?, middle)?, 0.0, 1.0)
}
