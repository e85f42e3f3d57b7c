//! The calls that are not one computed node: weights, literals, state and repetition.

use strata_core::decoder::Blocks;
use strata_core::{DType, Spec, Tensor};

use super::super::call::OpCall;
use super::super::eval::{Evaluator, message};
use super::super::syntax::LineResult;
use super::super::unknown;
use super::super::value::ExprValue;

const MAX_REPEAT: usize = 10_000;

pub(super) fn weight<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let name = c.get("name", ExprValue::text)?;
    let weights = c.evaluator.weights;
    let Some(tensor) = weights.tensors.get(&*name) else {
        return Err(match weights.unreadable.get(&*name) {
            Some(dtype) => format!("weight `{name}` is {dtype}; only floats can be read"),
            None if weights.tensors.is_empty() => {
                format!("weight `{name}` needs `weights` under [model]")
            }
            None => unknown("weight", &name, weights.tensors.keys().map(String::as_str)),
        });
    };
    if c.has("shape") && c.list("shape", ExprValue::count)? != tensor.shape() {
        let found = tensor.shape();
        let expected = c.list("shape", ExprValue::count)?;
        return Err(format!("weight `{name}` is {found:?}, not {expected:?}"));
    }
    let Evaluator { used_weights, g, .. } = c.evaluator;
    let value =
        *used_weights.entry(name.to_string()).or_insert_with(|| g.constant(&name, tensor.clone()));
    c.evaluator.added(Ok(value)).map(ExprValue::Tensor)
}

pub(super) fn tensor<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    literal(c, ExprValue::float, Tensor::from_f32)
}

pub(super) fn ids<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let id = |item: &ExprValue| u32::try_from(item.count()?).map_err(|_| item.is_not("a u32"));
    literal(c, id, Tensor::from_u32)
}

pub(super) fn full<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let shape = c.list("shape", ExprValue::count)?;
    let value = c.get("value", ExprValue::float)?;
    let len = Spec::new(DType::F32, shape.clone()).map_err(message)?.elements();
    // A float is far cheaper than an expression.
    c.evaluator.charge(len / 16)?;
    let tensor = Tensor::from_f32(&shape, vec![value; len]).map_err(message)?;
    let constant = c.evaluator.g.constant(&c.evaluator.name(), tensor);
    c.evaluator.added(Ok(constant)).map(ExprValue::Tensor)
}

/// Flattens nested lists a level at a time.
fn literal<'a, T>(
    c: &mut OpCall<'a, '_>,
    element: impl Fn(&ExprValue<'a>) -> LineResult<T>,
    tensor: fn(&[usize], Vec<T>) -> strata_core::Result<Tensor>,
) -> LineResult<ExprValue<'a>> {
    let mut level = vec![c.get("values", |item| Ok(item.clone()))?];
    let mut shape = Vec::new();
    while let Some(ExprValue::List { items, .. }) = level.first() {
        let len = items.len();
        let mut next = Vec::new();
        for row in &level {
            if row.items()?.len() != len {
                return Err(row.is_not(&format!("a list of {len}, like the first")));
            }
            c.evaluator.charge(len)?;
            next.extend_from_slice(row.items()?);
        }
        shape.push(len);
        level = next;
    }
    let values = level.iter().map(element).collect::<LineResult<_>>()?;
    let constant =
        c.evaluator.g.constant(&c.evaluator.name(), tensor(&shape, values).map_err(message)?);
    c.evaluator.added(Ok(constant)).map(ExprValue::Tensor)
}

pub(super) fn state<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    if c.evaluator.step.is_some() {
        // The engine rewinds, batches and pads sequences, and can do so only for state that it knows.
        return Err("a language model keeps its state with cache(entries)".into());
    }
    let shape = c.list("shape", ExprValue::count)?;
    let dtype = c.optional("type", |name| name.text()?.parse().map_err(message))?;
    let state = c.evaluator.g.state(&c.evaluator.name(), dtype.unwrap_or(DType::F32), &shape);
    c.evaluator.added(state).map(ExprValue::Tensor)
}

pub(super) fn cache<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let advice = "only a language model has a cache; other graphs use state and scatter";
    let step = c.evaluator.step.ok_or(advice)?;
    let entries = c.tensor("entries")?;
    let block = c.optional("block", ExprValue::count)?;
    let g = c.evaluator.g;
    let _scope = g.scope(c.evaluator.name());
    let stored = match block {
        Some(len) => Blocks::new(step, len).and_then(|blocks| blocks.store(g, "cache", entries)),
        None => step.store(g, "cache", entries),
    };
    c.evaluator.added(stored).map(ExprValue::Tensor)
}

pub(super) fn repeat<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let count = c.get("count", ExprValue::count)?;
    if count > MAX_REPEAT {
        return Err(format!("a repeat count of {count} is over the limit of {MAX_REPEAT}"));
    }
    let block = c.get("block", |item| match item {
        ExprValue::Block(block) if block.parameters.len() == 2 => Ok(*block),
        _ => Err(item.is_not("the name of a block with two parameters, such as layer(x, i)")),
    })?;
    let first = c.optional("first", ExprValue::count)?.unwrap_or(0);
    let mut x = c.get("x", |item| Ok(item.clone()))?;
    for index in first..first + count {
        c.evaluator.path.push(index.to_string());
        x = c.evaluator.enter(block, vec![(None, x), (None, ExprValue::Number(index as f64))])?;
        c.evaluator.path.pop();
    }
    Ok(x)
}
