//! The ops that carry state from row to row, and those on blocks of a paged cache. A language
//! model leaves out their state and their tables, which come from the engine.

use strata_core::{DeltaRule, Dim, Op, PagedBlocks, Pairing, Value};

use super::super::call::OpCall;
use super::super::eval::message;
use super::super::syntax::LineResult;
use super::super::value::ExprValue;
use super::choice;

pub(super) fn convolve<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let dilation = c.optional("dilation", ExprValue::count)?.unwrap_or(1);
    recurrent(c, Op::Convolve { dilation }, 2, |c| match c.shape("weight")?[..] {
        [Dim::Fixed(channels), Dim::Fixed(taps @ 2..)] if dilation > 0 => {
            Ok(vec![(taps - 1).saturating_mul(dilation), channels])
        }
        _ => Err("convolve needs a weight [C, K] with K >= 2, and a dilation of 1 or more".into()),
    })
}

pub(super) fn delta_rule<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let pairing = c.get("pairing", |name| choice(Pairing::ALL, Pairing::name, &name.text()?))?;
    let settings = DeltaRule { pairing, eps: c.optional("eps", ExprValue::float)?.unwrap_or(1e-6) };
    with_given_shape(c, Op::DeltaRule(settings), 3)
}

pub(super) fn selective_scan<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    with_given_shape(c, Op::SelectiveScan, 4)
}

/// Adds a recurrent op to which a language model gives the `shape` of one slot of the state.
fn with_given_shape<'a>(c: &mut OpCall<'a, '_>, op: Op, count: usize) -> LineResult<ExprValue<'a>> {
    if c.evaluator.step.is_none() && c.has("shape") {
        return Err(format!("{} takes its shape from `state`, but for a language model", c.name));
    }
    recurrent(c, op, count, |c| c.list("shape", ExprValue::count))
}

/// Adds a recurrent op with its state. The first `count` arguments are the op's own inputs, and
/// `shape` gives the shape of one slot of the state.
fn recurrent<'a>(
    c: &mut OpCall<'a, '_>,
    op: Op,
    count: usize,
    shape: impl FnOnce(&mut OpCall<'a, '_>) -> LineResult<Vec<usize>>,
) -> LineResult<ExprValue<'a>> {
    let own = c.tensors(count)?;
    let [state, from, to] = match c.evaluator.step {
        Some(step) => {
            refuse_given(c, &["state", "from", "to"])?;
            let shape = shape(c)?;
            let g = c.evaluator.g;
            let [from, to] = step.recurrence(g).map_err(message)?;
            let state = step.recurrent_state(g, &format!("{}.state", c.evaluator.name()), &shape);
            [c.evaluator.added(state)?, from, to]
        }
        None => [c.tensor("state")?, c.tensor("from")?, c.tensor("to")?],
    };
    c.evaluator.apply(op, &[&[state], &own[..], &[from, to]].concat()).map(ExprValue::Tensor)
}

pub(super) fn block_ids<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let len = c.get("block", ExprValue::count)?;
    c.apply(Op::BlockIds { len }, 1)
}

pub(super) fn block_mean<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let state = c.tensor("state")?;
    let len = c.get("block", ExprValue::count)?;
    let slots = match c.evaluator.step {
        Some(step) => {
            refuse_given(c, &["slots"])?;
            check_cache(c, "state", 1)?;
            if !step.paging.page_size.is_multiple_of(len) {
                return Err(format!("a page of the cache does not hold whole blocks of {len}"));
            }
            step.slots
        }
        None => c.tensor("slots")?,
    };
    c.evaluator.apply(Op::BlockMean { len }, &[state, slots]).map(ExprValue::Tensor)
}

pub(super) fn top_blocks<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let own = c.tensors(2)?;
    let (blocks, table) = paged(c)?;
    check_cache(c, "keys", blocks.len)?;
    let op = Op::TopBlocks { blocks, count: c.get("count", ExprValue::count)? };
    c.evaluator.apply(op, &[&own[..], &table].concat()).map(ExprValue::Tensor)
}

pub(super) fn block_attention<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let own = c.tensors(4)?;
    let (blocks, table) = paged(c)?;
    check_cache(c, "k", 1)?;
    let head_dim = c.shape("q")?.last().and_then(Dim::fixed).unwrap_or(1);
    let scale = c.optional("scale", ExprValue::float)?.unwrap_or((head_dim as f32).sqrt().recip());
    let inputs = [&own[..3], &table, &own[3..]].concat();
    c.evaluator.apply(Op::BlockAttention { blocks, scale }, &inputs).map(ExprValue::Tensor)
}

fn paged(c: &mut OpCall) -> LineResult<(PagedBlocks, [Value; 3])> {
    let len = c.get("block", ExprValue::count)?;
    let Some(paging) = c.evaluator.step.map(|step| step.paging) else {
        let table = [c.tensor("positions")?, c.tensor("sequences")?, c.tensor("pages")?];
        return Ok((PagedBlocks { len, page_size: c.get("page_size", ExprValue::count)? }, table));
    };
    refuse_given(c, &["positions", "sequences", "pages", "page_size"])?;
    let table = [paging.positions, paging.sequences, paging.pages];
    Ok((PagedBlocks { len, page_size: paging.page_size }, table))
}

/// Checks that, in a language model, an argument is a KV cache with an entry for every `span`
/// positions.
pub(super) fn check_cache(c: &mut OpCall, parameter: &str, span: usize) -> LineResult<()> {
    let Some(cache) = c.evaluator.step.map(|step| step.cache) else { return Ok(()) };
    let entries = c.shape(parameter)?.first().and_then(Dim::fixed).unwrap_or(0);
    if entries.saturating_mul(span) == cache.pages.saturating_mul(cache.page_size) {
        return Ok(());
    }
    let block = if span == 1 { String::new() } else { format!(", block={span}") };
    Err(format!("`{parameter}` of {} must be cache(entries{block})", c.name))
}

fn refuse_given(c: &OpCall, parameters: &[&str]) -> LineResult<()> {
    match parameters.iter().find(|parameter| c.has(parameter)) {
        Some(given) => {
            Err(format!("in a language model, the engine gives {} its `{given}`", c.name))
        }
        None => Ok(()),
    }
}
