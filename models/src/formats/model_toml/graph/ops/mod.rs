//! All that a file can call. An op's entry says both how it is read and how it is written, so
//! an op that is added here can be exported too.
//!
//! [`TABLE`] has an [`OpEntry`] for each op. [`sources`] reads weights, literals and state,
//! [`sequences`] the recurrent and block-sparse ops, and [`batched`] those on images and batches.

use std::sync::LazyLock;

use strata_core::{
    Attention, Binary, Builder, Dim, ExpertGroups, Keys, Norm, Op, Reduce, RopeStyle, ScaleGrowth,
    SizeExpr, Tensor, Unary, Value, reference,
};

use super::call::OpCall;
use super::eval::message;
use super::syntax::LineResult;
use super::value::ExprValue;
use super::{row_check, unknown};

mod batched;
mod sequences;
mod sources;

/// A function that evaluates a call of an op.
type ReadOp = for<'a> fn(&mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>>;
/// A function that returns, as text, the arguments that follow an op's inputs.
type WriteOp = fn(&Op) -> Vec<String>;

/// How one op, or one group of similar ops, is read from a file and written to one.
pub(super) struct OpEntry {
    /// As [`Op::name`] has them.
    names: Vec<&'static str>,
    /// The inputs come first.
    pub parameters: &'static [&'static str],
    pub read: ReadOp,
    pub write: WriteOp,
}

/// Writes the arguments of the op that matches a pattern.
macro_rules! writes {
    ($pattern:pat => $($argument:expr),*) => {
        |op| if let $pattern = op { vec![$($argument),*] } else { Vec::new() }
    };
}

const NOTHING: WriteOp = |_| Vec::new();

#[rustfmt::skip]
static TABLE: LazyLock<Vec<OpEntry>> = LazyLock::new(|| vec![
    one("weight", &["name", "shape"], sources::weight, NOTHING),
    one("tensor", &["values"], sources::tensor, NOTHING),
    one("ids", &["values"], sources::ids, NOTHING),
    one("full", &["shape", "value"], sources::full, NOTHING),
    one("state", &["shape", "type"], sources::state, NOTHING),
    one("cache", &["entries", "block"], sources::cache, NOTHING),
    one("repeat", &["count", "block", "x", "first"], sources::repeat, NOTHING),
    one("shape", &["x"], |c| ExprValue::list(c.shape("x")?.iter().map(ExprValue::from).collect()), NOTHING),
    one("iota", &["len"], iota, writes!(Op::Iota(len) => dim(len))),
    each(Unary::ALL, Unary::name, &["x"], unary, NOTHING),
    each(Binary::ALL, Binary::name, &["a", "b"], binary, NOTHING),
    each(Reduce::ALL, Reduce::name, &["x", "axis"], reduce,
        writes!(Op::Reduce { axis, .. } => format!("axis={axis}"))),
    one("where", &["condition", "a", "b"], |c| c.apply(Op::Where, 3), NOTHING),
    one("to_float", &["ids"], |c| c.apply(Op::ToFloat, 1), NOTHING),
    one("to_ids", &["x"], |c| c.apply(Op::ToIds, 1), NOTHING),
    one("argmax", &["x", "axis"], |c| along_axis(c, Builder::argmax), NOTHING),
    one("softmax", &["x", "axis"], softmax, NOTHING),
    each(Norm::ALL, Norm::name, &["x", "weight", "eps"], norm,
        writes!(Op::Norm { eps, .. } => format!("eps={eps:?}"))),
    one("reshape", &["x", "shape"], reshape,
        writes!(Op::Reshape(shape) => dims(shape))),
    one("transpose", &["x", "axes"], transpose, writes!(Op::Transpose { axes } => format!("{axes:?}"))),
    one("slice", &["x", "axis", "start", "end"], slice,
        writes!(Op::Slice { axis, range } => format!("axis={axis}, start={}, end={}", range.start, range.end))),
    one("narrow", &["x", "axis", "start", "len", "step"], batched::narrow,
        writes!(Op::Narrow { axis, start, len, step } => format!("axis={axis}, start={}, len={}, step={step}", dim(start), dim(len)))),
    one("expand", &["x", "shape"], batched::expand, writes!(Op::Expand(shape) => dims(shape))),
    one("concat", &["a", "b", "axis"], concat, writes!(Op::Concat { axis } => format!("axis={axis}"))),
    one("gather", &["table", "ids"], |c| c.apply(Op::Gather, 2), NOTHING),
    one("scatter", &["state", "entries", "slots"], |c| c.apply(Op::Scatter, 3), NOTHING),
    one("matmul", &["x", "w"], |c| c.apply(Op::MatMul, 2), NOTHING),
    one("batch_matmul", &["a", "b"], |c| c.apply(Op::BatchMatMul, 2), NOTHING),
    one("conv", &["x", "w", "stride", "padding", "dilation", "groups"], batched::conv,
        writes!(Op::Conv { window, groups } => batched::write_window(window), format!("groups={groups}"))),
    one("pool", &["x", "kind", "size", "stride", "padding", "dilation"], batched::pool,
        writes!(Op::Pool { kind, window } => format!("'{}', {:?}", kind.name(), window.size), batched::write_window(window))),
    one("batch_attention", &["q", "k", "v", "bias", "scale"], batched::attention,
        writes!(Op::BatchAttention { scale, .. } => format!("scale={scale:?}"))),
    one("head_matmul", &["x", "w"], |c| c.apply(Op::HeadMatMul, 2), NOTHING),
    one("top_k", &["scores", "k", "groups", "kept_groups"], top_k, write_top_k),
    one("pick", &["x", "ids"], |c| c.apply(Op::Pick, 2), NOTHING),
    one("expert_matmul", &["x", "w", "ids", "bias"], expert_matmul, NOTHING),
    one("mix", &["y", "weights"], |c| c.apply(Op::Mix, 2), NOTHING),
    one("rotations", &["positions", "frequencies", "scale", "base", "len", "growth", "period"], rotations, write_rotations),
    one("rope", &["x", "rotations", "style"], rope,
        writes!(Op::Rope(style) => format!("style='{}'", style.name()))),
    one("attention", &["q", "k", "v", "sinks", "scale", "causal", "window", "positions", "sequences", "pages", "page_size",
        "chunk", "soft_cap", "value_dim", "span_ends"],
        attention, write_attention),
    one("convolve", &["x", "weight", "dilation", "state", "from", "to"], sequences::convolve,
        writes!(Op::Convolve { dilation } => format!("dilation={dilation}"))),
    one("delta_rule", &["qkv", "log_decay", "beta", "pairing", "eps", "shape", "state", "from", "to"], sequences::delta_rule,
        writes!(Op::DeltaRule(rule) => format!("pairing='{}', eps={:?}", rule.pairing.name(), rule.eps))),
    one("selective_scan", &["xbc", "dt", "gate", "ad", "shape", "state", "from", "to"], sequences::selective_scan, NOTHING),
    one("block_ids", &["ids", "block"], sequences::block_ids, writes!(Op::BlockIds { len } => format!("block={len}"))),
    one("block_mean", &["state", "block", "slots"], sequences::block_mean,
        writes!(Op::BlockMean { len } => format!("block={len}"))),
    one("top_blocks", &["q", "keys", "block", "count", "positions", "sequences", "pages", "page_size"], sequences::top_blocks,
        writes!(Op::TopBlocks { blocks, count } => format!("block={}, count={count}", blocks.len))),
    one("block_attention", &["q", "k", "v", "chosen", "block", "scale", "positions", "sequences", "pages", "page_size"],
        sequences::block_attention,
        writes!(Op::BlockAttention { blocks, scale } => format!("block={}, scale={scale:?}", blocks.len))),
    one("edit_logits", &["logits", "settings", "edits"], |c| c.apply(Op::EditLogits, 3), NOTHING),
    one("sample", &["logits", "settings", "vocabulary"], sample,
        writes!(Op::Sample { vocabulary } => format!("vocabulary={vocabulary}"))),
]);

pub(super) fn find(name: &str) -> Option<&'static OpEntry> {
    TABLE.iter().find(|entry| entry.names.contains(&name))
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    TABLE.iter().flat_map(|entry| entry.names.iter().copied())
}

/// Makes the entry of a single op.
fn one(name: &'static str, parameters: &'static [&str], read: ReadOp, write: WriteOp) -> OpEntry {
    OpEntry { names: vec![name], parameters, read, write }
}

/// Makes the entry of a group of ops that differ only in name, such as the unary ones.
fn each<T: Copy>(
    all: &[T],
    name: fn(T) -> &'static str,
    parameters: &'static [&str],
    read: ReadOp,
    write: WriteOp,
) -> OpEntry {
    OpEntry { names: all.iter().copied().map(name).collect(), parameters, read, write }
}

fn choice<T: Copy>(all: &[T], name: fn(T) -> &'static str, wanted: &str) -> LineResult<T> {
    let found = all.iter().copied().find(|&choice| name(choice) == wanted);
    found.ok_or_else(|| unknown("choice", wanted, all.iter().map(|&choice| name(choice))))
}

fn dim(dim: &Dim) -> String {
    SizeExpr::from(dim).formula("'")
}

/// Writes a shape as a list.
pub(super) fn dims(shape: &[Dim]) -> String {
    format!("[{}]", Vec::from_iter(shape.iter().map(dim)).join(", "))
}

fn iota<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let len = c.get("len", ExprValue::dim)?;
    c.evaluator.check_known(&len)?;
    c.apply(Op::Iota(len), 0)
}

fn unary<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let op = Op::Unary(choice(Unary::ALL, Unary::name, c.name)?);
    on_numbers(c, &op, &["x"])?.map_or_else(|| c.apply(op, 1), Ok)
}

fn binary<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let op = Op::Binary(choice(Binary::ALL, Binary::name, c.name)?);
    on_numbers(c, &op, &["a", "b"])?.map_or_else(|| c.apply(op, 2), Ok)
}

/// Computes an op at once if all its arguments are plain numbers, as in `scale=1 / sqrt(64)`.
fn on_numbers<'a>(
    c: &mut OpCall<'a, '_>,
    op: &Op,
    names: &[&str],
) -> LineResult<Option<ExprValue<'a>>> {
    let mut scalars = Vec::new();
    for name in names {
        match c.get(name, |item| Ok(item.float().ok()))? {
            Some(number) => scalars.push(Tensor::scalar(number)),
            None => return Ok(None),
        }
    }
    let result = reference::evaluate(op, &Vec::from_iter(&scalars), scalars[0].spec());
    match result.map_err(message)?.to_f32()[..] {
        [number] if number.is_finite() => Ok(Some(ExprValue::Number(number.into()))),
        _ => Err(format!("{} does not give a finite number here", op.name())),
    }
}

fn reduce<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let op = Op::Reduce { kind: choice(Reduce::ALL, Reduce::name, c.name)?, axis: c.axis()? };
    c.apply(op, 1)
}

fn softmax<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    if c.has("axis") && c.axis()? + 1 < c.shape("x")?.len() {
        return along_axis(c, Builder::softmax_along);
    }
    c.apply(Op::Softmax, 1)
}

/// Calls a function of the builder that adds several nodes.
fn along_axis<'a>(
    c: &mut OpCall<'a, '_>,
    add: fn(&Builder, Value, usize) -> strata_core::Result<Value>,
) -> LineResult<ExprValue<'a>> {
    let (x, axis) = (c.tensor("x")?, c.axis()?);
    if c.evaluator.step.is_some() && c.shape("x")?[axis].fixed().is_none() {
        return Err(row_check::refusal(c.name));
    }
    let _scope = c.evaluator.g.scope(c.evaluator.name());
    c.evaluator.added(add(c.evaluator.g, x, axis)).map(ExprValue::Tensor)
}

fn norm<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let kind = choice(Norm::ALL, Norm::name, c.name)?;
    let eps = c.get("eps", ExprValue::float)?;
    c.apply(Op::Norm { kind, eps }, 2)
}

fn reshape<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let shape = c.list("shape", |len| match len {
        ExprValue::Number(-1.0) => Ok(None),
        len => len.dim().map(Some),
    })?;
    let rest = match shape.iter().filter(|dim| dim.is_none()).count() {
        0 => Dim::Fixed(1),
        1 => remainder(&c.shape("x")?, &Vec::from_iter(shape.iter().flatten().cloned())),
        _ => return Err("reshape can work out only one -1".into()),
    };
    c.apply(Op::Reshape(shape.into_iter().map(|dim| dim.unwrap_or(rest.clone())).collect()), 1)
}

/// Returns the length that `taken` leaves of `shape`. If there is none, the builder refuses this
/// guess.
fn remainder(shape: &[Dim], taken: &[Dim]) -> Dim {
    let rest = || {
        let [all, taken] = [SizeExpr::product(shape).ok()?, SizeExpr::product(taken).ok()?];
        let rest = all.over(&taken).ok().filter(|rest| rest.times(&taken).is_ok_and(|x| x == all));
        rest?.try_into().ok()
    };
    rest().or(shape.first().cloned()).unwrap_or(Dim::Fixed(1))
}

fn transpose<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let rank = c.shape("x")?.len();
    let axes = match c.has("axes") {
        true => c.list("axes", |axis| axis.index_below(rank))?,
        false => (0..rank).rev().collect(),
    };
    c.apply(Op::Transpose { axes }, 1)
}

fn slice<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let axis = c.axis()?;
    let range = c.get("start", ExprValue::count)?..c.get("end", ExprValue::count)?;
    c.apply(Op::Slice { axis, range }, 1)
}

fn concat<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let axis = c.axis()?;
    c.apply(Op::Concat { axis }, 2)
}

fn top_k<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let k = c.get("k", ExprValue::count)?;
    let mut groups = None;
    if c.has("groups") || c.has("kept_groups") {
        let count = c.get("groups", ExprValue::count)?;
        groups = Some(ExpertGroups { count, kept: c.get("kept_groups", ExprValue::count)? });
    }
    c.apply(Op::TopK { k, groups }, 1)
}

fn write_top_k(op: &Op) -> Vec<String> {
    let Op::TopK { k, groups } = op else { return Vec::new() };
    let groups = groups.map(|x| format!("groups={}, kept_groups={}", x.count, x.kept));
    [format!("k={k}")].into_iter().chain(groups).collect()
}

fn expert_matmul<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let bias = c.has("bias");
    c.apply(Op::ExpertMatMul { bias }, 3 + usize::from(bias))
}

fn rotations<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let frequencies = match (c.has("frequencies"), c.optional("base", ExprValue::number)?) {
        (true, None) if !c.has("len") => c.list("frequencies", ExprValue::number)?,
        (false, Some(base)) => {
            let len = c.get("len", ExprValue::count)?;
            c.evaluator.charge(len)?;
            if len % 2 == 1 {
                return Err(format!("rotations turn pairs, so `len` is even, not {len}"));
            }
            (0..len / 2).map(|pair| base.powf(-2.0 * pair as f64 / len as f64)).collect()
        }
        _ => return Err("rotations takes either `frequencies`, or `base` and `len`".into()),
    };
    let scale = c.optional("scale", ExprValue::float)?.unwrap_or(1.0);
    let mut growth = None;
    if c.has("growth") || c.has("period") {
        let period = c.get("period", ExprValue::count)?.try_into().unwrap_or(u32::MAX);
        growth = Some(ScaleGrowth { rate: c.get("growth", ExprValue::float)?, period });
    }
    c.apply(Op::Rotations { frequencies: frequencies.into(), scale, growth }, 1)
}

fn write_rotations(op: &Op) -> Vec<String> {
    let Op::Rotations { frequencies, scale, growth } = op else { return Vec::new() };
    let growth = growth.map(|x| format!("growth={:?}, period={}", x.rate, x.period));
    [format!("{frequencies:?}, scale={scale:?}")].into_iter().chain(growth).collect()
}

fn rope<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let style = c.get("style", |style| choice(RopeStyle::ALL, RopeStyle::name, &style.text()?))?;
    c.apply(Op::Rope(style), 2)
}

fn attention<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    const TABLES: [&str; 3] = ["positions", "sequences", "pages"];
    let mut inputs = c.tensors(3)?;
    let has_pages = c.has("page_size") || TABLES.iter().any(|table| c.has(table));
    let keys = match c.evaluator.step {
        Some(_) if has_pages => return Err("a language model's pages come from the engine".into()),
        Some(_) if c.has("span_ends") => {
            return Err("a language model's rows cannot see ahead, so it has no `span_ends`".into());
        }
        Some(step) if c.evaluator.type_of(inputs[1])?.shape.first().is_some_and(is_fixed) => {
            sequences::check_cache(c, "k", 1)?;
            inputs.extend([step.paging.positions, step.paging.sequences, step.paging.pages]);
            Keys::Paged { page_size: step.paging.page_size }
        }
        Some(_) => return Err("a language model needs attention(q, cache(k), cache(v))".into()),
        None if has_pages => {
            inputs.extend(
                TABLES.map(|table| c.tensor(table)).into_iter().collect::<LineResult<Vec<_>>>()?,
            );
            Keys::Paged { page_size: c.get("page_size", ExprValue::count)? }
        }
        None => Keys::Rows { causal: c.get("causal", ExprValue::flag)? },
    };
    if matches!(keys, Keys::Paged { .. }) && c.optional("causal", ExprValue::flag)? == Some(false) {
        return Err("attention to a cache is always causal".into());
    }
    let span_ends = c.has("span_ends").then(|| c.tensor("span_ends")).transpose()?;
    inputs.extend(span_ends);
    let sinks = c.has("sinks").then(|| c.tensor("sinks")).transpose()?;
    inputs.extend(sinks);
    let head_dim = c.shape("q")?.last().and_then(Dim::fixed).unwrap_or(1);
    let settings = Attention {
        scale: c.optional("scale", ExprValue::float)?.unwrap_or((head_dim as f32).sqrt().recip()),
        window: c.optional("window", ExprValue::count)?,
        chunk: c.optional("chunk", ExprValue::count)?,
        soft_cap: c.optional("soft_cap", ExprValue::float)?,
        value_dim: c.optional("value_dim", ExprValue::count)?,
    };
    let op = Op::Attention { settings, keys, spans: span_ends.is_some(), sinks: sinks.is_some() };
    c.evaluator.apply(op, &inputs).map(ExprValue::Tensor)
}

fn is_fixed(dim: &Dim) -> bool {
    dim.fixed().is_some()
}

fn write_attention(op: &Op) -> Vec<String> {
    let Op::Attention { settings, keys, .. } = op else { return Vec::new() };
    let mut arguments = vec![format!("scale={:?}", settings.scale)];
    arguments.extend(settings.window.map(|window| format!("window={window}")));
    arguments.extend(settings.chunk.map(|chunk| format!("chunk={chunk}")));
    arguments.extend(settings.soft_cap.map(|cap| format!("soft_cap={cap:?}")));
    arguments.extend(settings.value_dim.map(|len| format!("value_dim={len}")));
    if let Keys::Rows { causal } = keys {
        arguments.push(format!("causal={causal}"));
    }
    arguments
}

fn sample<'a>(c: &mut OpCall<'a, '_>) -> LineResult<ExprValue<'a>> {
    let vocabulary = c.get("vocabulary", ExprValue::count)?;
    c.apply(Op::Sample { vocabulary }, 2)
}

#[cfg(test)]
mod tests {
    /// `Op` is open to more variants, so the compiler cannot see to this.
    #[test]
    fn every_op_of_the_graph_has_an_entry() {
        let source = read("graph/src/ir/op.rs");
        let names: Vec<_> =
            source.lines().filter_map(|x| x.split_once("=> \"")?.1.strip_suffix("\",")).collect();
        assert!(names.contains(&"matmul"), "`Op::name` has moved");
        // Only the pass that splits a graph makes transfers, and `export` comes before it.
        let unwritten = ["input", "constant", "transfer"];
        for name in names.into_iter().filter(|name| !unwritten.contains(name)) {
            assert!(super::find(name).is_some(), "model.toml cannot read or write the op {name}");
        }
    }

    fn read(path: &str) -> String {
        std::fs::read_to_string(format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn the_reference_has_every_op_with_its_parameters() {
        let page = read("docs/model-toml.md");
        for entry in super::TABLE.iter() {
            let signature = format!("({})`", entry.parameters.join(", "));
            for name in &entry.names {
                let lists =
                    |line: &str| line.contains(&format!("`{name}")) && line.contains(&signature);
                assert!(page.lines().any(lists), "docs/model-toml.md lacks {name}{signature}");
            }
        }
    }
}
