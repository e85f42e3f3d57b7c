//! The ops that combine the elements along axes.

use strata_core::{Dim, Op, Reduce, Unary};

use super::super::array::{Array, Elem, product};
use super::super::call::{Call, axis_below};
use super::super::{Imported, require};
use super::Single;
use super::indexing::diagonals;
use super::shapes::without_axes;

/// The longest axis whose elements are multiplied, which takes a node for each.
const MAX_FACTORS: usize = 64;

pub(super) fn find(op: &str) -> Option<Single> {
    Some(match op {
        "ReduceSum" => |c| reduce(c, sum),
        "ReduceMean" => |c| reduce(c, mean),
        "ReduceMax" => |c| reduce(c, |c, x, axes| c.reduce(Reduce::Max, x, axes)),
        "ReduceMin" => |c| reduce(c, lowest),
        "ReduceProd" => |c| reduce(c, multiply),
        "ReduceL1" => |c| reduce(c, |c, x, axes| sum(c, &c.unary(Unary::Abs, x)?, axes)),
        "ReduceL2" => |c| reduce(c, length),
        "ReduceSumSquare" => |c| reduce(c, |c, x, axes| sum(c, &c.mul(x, x)?, axes)),
        "ReduceLogSum" => |c| reduce(c, |c, x, axes| c.unary(Unary::Log, sum(c, x, axes)?)),
        "ReduceLogSumExp" => |c| reduce(c, log_sum_exp),
        "GlobalAveragePool" => |c| global_pool(c, Reduce::Mean),
        "GlobalMaxPool" => |c| global_pool(c, Reduce::Max),
        "ArgMax" => |c| arg_max(c, c.arg(0)?),
        "ArgMin" => |c| arg_max(c, &c.neg(c.arg(0)?)?),
        "Softmax" => |c| normalize(c, |c, x, axis| c.softmax(x, axis)),
        "LogSoftmax" => |c| normalize(c, log_softmax),
        "LpNormalization" => unit_length,
        "CumSum" => cumulative_sum,
        _ => return None,
    })
}

/// A function that shrinks some axes to length 1.
type Reduction = fn(&Call, &Array, &[usize]) -> Imported<Array>;

fn reduce(c: &Call, reduction: Reduction) -> Imported<Array> {
    let x = c.arg(0)?;
    require(!x.shape.contains(&Dim::Fixed(0)), "tensors with no elements are not supported")?;
    let mut axes = c.axes(1, x.rank())?.unwrap_or_default();
    if !c.flag("noop_with_empty_axes") && axes.is_empty() {
        axes.extend(0..x.rank());
    }
    let y = reduction(c, x, &axes)?;
    // A mean or a root of integers is rounded towards zero.
    let is_exact = ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"].contains(&&*c.node.op);
    let y = if is_exact { y } else { c.cast(&y.typed(Elem::Float), x.elem)? };
    if c.int("keepdims", 1) == 0 { without_axes(c, &y, &axes) } else { Ok(y) }
}

fn sum(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    c.reduce(Reduce::Sum, x, axes)
}

fn mean(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    if x.elem == Elem::Float {
        return c.reduce(Reduce::Mean, x, axes);
    }
    let count = product(&Vec::from_iter(axes.iter().map(|&axis| x.shape[axis].clone())))?;
    c.quotient(&sum(c, x, axes)?, &(&count).into())
}

pub(super) fn lowest(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    c.neg(c.reduce(Reduce::Max, &c.neg(x)?, axes)?)
}

fn length(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    c.unary(Unary::Sqrt, sum(c, &c.mul(x, x)?, axes)?)
}

fn multiply(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    axes.iter().try_fold(x.clone(), |x, &axis| {
        let len = x.fixed(axis)?;
        require(len <= MAX_FACTORS, format_args!("it multiplies more than {MAX_FACTORS} numbers"))?;
        let entry = |place: usize| c.narrow(&x, axis, [place.into(), 1.into()], 1);
        (1..len).try_fold(entry(0)?, |product, place| c.mul(product, entry(place)?))
    })
}

/// Returns the highest element, limited to finite numbers so that it can be subtracted.
fn finite_top(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    c.clamp(c.reduce(Reduce::Max, x, axes)?, f32::MIN, f32::MAX)
}

fn log_sum_exp(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    let top = finite_top(c, x, axes)?;
    c.add(c.unary(Unary::Log, sum(c, &c.unary(Unary::Exp, c.sub(x, &top)?)?, axes)?)?, top)
}

fn log_softmax(c: &Call, x: &Array, axis: usize) -> Imported<Array> {
    let shifted = c.sub(x, finite_top(c, x, &[axis])?)?;
    c.sub(&shifted, c.unary(Unary::Log, sum(c, &c.unary(Unary::Exp, &shifted)?, &[axis])?)?)
}

/// Applies a kind of softmax. Before opset 13 it is over all the axes from `axis` on.
fn normalize(c: &Call, along: fn(&Call, &Array, usize) -> Imported<Array>) -> Imported<Array> {
    let x = c.arg(0)?;
    if c.opset() >= 13 {
        return along(c, x, c.axis(x, -1)?);
    }
    let axis = c.axis(x, 1)?;
    let rows = c.splice(x, axis..x.rank(), &[product(&x.shape[axis..])?])?;
    c.reshape(&along(c, &rows, axis)?, x.shape.clone())
}

fn global_pool(c: &Call, kind: Reduce) -> Imported<Array> {
    let x = c.arg(0)?;
    require(x.rank() >= 2, "an input has too few axes")?;
    let pixels = c.splice(x, 2..x.rank(), &[product(&x.shape[2..])?])?;
    c.splice(&c.reduce(kind, &pixels, &[2])?, 2..3, &vec![1.into(); x.rank() - 2])
}

fn arg_max(c: &Call, x: &Array) -> Imported<Array> {
    let axis = c.axis(x, 0)?;
    let y = if c.flag("select_last_index") {
        let last = c.sub(&x.shape[axis], 1)?;
        let reversed = c.take(x, axis, &c.sub(&last, c.iota(&x.shape[axis])?)?)?;
        c.sub(last, c.argmax(&reversed, axis)?)?
    } else {
        c.argmax(x, axis)?
    };
    if c.int("keepdims", 1) == 0 { without_axes(c, &y, &[axis]) } else { Ok(y) }
}

fn unit_length(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let axes = [c.axis(x, -1)?];
    let size = match c.int("p", 2) {
        1 => sum(c, &c.unary(Unary::Abs, x)?, &axes)?,
        2 => length(c, x, &axes)?,
        _ => return Err("`p` must be 1 or 2".into()),
    };
    c.div(x, c.max(size, f32::MIN_POSITIVE)?)
}

/// Multiplies with a triangle of ones.
fn cumulative_sum(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let axis = axis_below(c.arg(1)?.integer("axis")?, x.rank())?;
    let ahead = diagonals(c, &x.shape[axis], &x.shape[axis])?;
    let ahead = if c.flag("reverse") { c.neg(ahead)? } else { ahead };
    let is_summed = c.less(if c.flag("exclusive") { 0 } else { -1 }, ahead)?;
    let last = x.rank() - 1;
    c.swap(&c.matmul(&c.swap(x, axis, last)?, &is_summed)?, axis, last)
}

pub(super) fn top_k(c: &Call) -> Imported<Vec<Array>> {
    let axis = c.axis(c.arg(0)?, -1)?;
    let last = c.arg(0)?.rank() - 1;
    let x = c.swap(c.arg(0)?, axis, last)?;
    let k = usize::try_from(c.arg(1)?.integer("K")?).map_err(|_| "`K` is negative")?;
    // The results are sorted in any case.
    c.attribute("sorted");
    let scores = if c.int("largest", 1) == 0 { c.neg(&x)? } else { x.clone() };
    let value = c.emit(Op::TopK { k, groups: None }, &[c.rows(&scores)?])?;
    let ids = Array::new(Elem::INT64, [&x.shape[..last], &[k.into()]].concat(), value);
    Ok(vec![c.swap(&c.pick(&x, &ids)?, axis, last)?, c.swap(&ids, axis, last)?])
}
