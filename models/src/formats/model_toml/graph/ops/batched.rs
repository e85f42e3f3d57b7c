//! The ops on batches of images and sequences, and the layout ops that take named sizes.

use strata_core::{Dim, Op, Reduce, Window};

use super::super::call::OpCall;
use super::super::syntax::LineResult;
use super::super::value::ExprValue;
use super::choice;

pub(super) fn narrow<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let axis = c.axis()?;
    let [start, len] = [c.get("start", ExprValue::dim)?, c.get("len", ExprValue::dim)?];
    [&start, &len].into_iter().try_for_each(|dim| c.evaluator.check_known(dim))?;
    let step = c.optional("step", ExprValue::count)?.unwrap_or(1);
    c.apply(Op::Narrow { axis, start, len, step }, 1)
}

pub(super) fn expand<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let shape = c.list("shape", ExprValue::dim)?;
    shape.iter().try_for_each(|dim| c.evaluator.check_known(dim))?;
    c.apply(Op::Expand(shape), 1)
}

pub(super) fn conv<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let weights = c.shape("w")?;
    let size = [0, 1].map(|axis| weights.get(axis).and_then(Dim::fixed).unwrap_or(1));
    let groups = c.optional("groups", ExprValue::count)?.unwrap_or(1);
    let window = window(c, size)?;
    c.apply(Op::Conv { window, groups }, 2)
}

pub(super) fn pool<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let kind = c.get("kind", |kind| choice(Reduce::ALL, Reduce::name, &kind.text()?))?;
    let size = c.get("size", pair)?;
    let window = window(c, size)?;
    c.apply(Op::Pool { kind, window }, 1)
}

fn window(c: &mut OpCall, size: [usize; 2]) -> LineResult<Window> {
    let sides = |padding: &ExprValue| match padding.items() {
        Ok([top, left, bottom, right]) => {
            Ok([[top.count()?, left.count()?], [bottom.count()?, right.count()?]])
        }
        _ => Ok([pair(padding)?; 2]),
    };
    let [before, after] = c.optional("padding", sides)?.unwrap_or_default();
    let stride = c.optional("stride", pair)?.unwrap_or([1; 2]);
    let dilation = c.optional("dilation", pair)?.unwrap_or([1; 2]);
    Ok(Window { size, stride, dilation, before, after })
}

/// Reads a height and a width, or one number for both.
fn pair(item: &ExprValue) -> LineResult<[usize; 2]> {
    match item.items() {
        Ok([height, width]) => Ok([height.count()?, width.count()?]),
        Ok(_) => Err(item.is_not("a number, or a height and a width")),
        Err(_) => Ok([item.count()?; 2]),
    }
}

pub(super) fn write_window(&Window { stride, dilation, before, after, .. }: &Window) -> String {
    format!("stride={stride:?}, padding={:?}, dilation={dilation:?}", [before, after].concat())
}

pub(super) fn attention<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let head_dim = c.shape("q")?.last().and_then(Dim::fixed).unwrap_or(1);
    let scale = c.optional("scale", ExprValue::float)?.unwrap_or((head_dim as f32).sqrt().recip());
    let bias = c.has("bias");
    c.apply(Op::BatchAttention { scale, bias }, 3 + usize::from(bias))
}
