//! Writes a built-in family as a model.toml, with its layers rolled up into blocks.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use strata_core::decoder::{KvCacheShape, LOGITS, SLOTS, Step};
use strata_core::{Builder, DType, Dim, Graph, Node, Op, Tensor, Value};

use super::syntax::identifier;
use super::{RETURN, export_onnx, language, open, ops};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::formats::folder::{Download, hub_address};
use crate::formats::model_toml::settings::{FORMAT_VERSION, Settings};
use crate::formats::weights::Weights;

/// A node is written inside its only reader while the expression stays about this short.
const WIDTH: usize = 100;

/// Pairs of a name and an expression.
type NamedExpressions = Vec<(String, String)>;

/// Returns the text of a model.toml with `settings` and the graph of the model that they name. It
/// is read back and compared with the model first. `progress` is called as files download.
pub fn export(settings: &Settings, mut progress: impl FnMut(Download)) -> Result<String> {
    if let Some(file) = &settings.model.graph {
        return Err(file.invalid("the file holds its graph already"));
    }
    if settings.model.is_onnx() {
        return export_onnx::export(settings, &mut progress);
    }
    settings.model.refuse_adapters("a written graph")?;
    let model = Checkpoint::open(&settings.model, progress)?;
    let weights = &model.weights;
    let build = |size, logits: &dyn Fn(&Builder, &Step) -> Result<Value>| -> Result<Graph> {
        let dtype = if size == 1 { DType::F32 } else { DType::F16 };
        let page_size = 64 * size;
        // The graph is that for the longest context, where LongRoPE has its long factors.
        let pages_per_sequence = size * model.hyperparameters().trained_context.div_ceil(64);
        let cache = KvCacheShape { dtype, page_size, pages: size, pages_per_sequence };
        let g = Builder::new();
        g.output(LOGITS, logits(&g, &Step::declare(&g, cache)?)?)?;
        Ok(g.finish())
    };
    let graph = build(1, &|g, step| model.logits(g, step))?;
    let unused = open::unused(weights, &graph).chain(weights.copies.iter().map(String::as_str));
    let is_rearranged = |op: &Op| matches!(op, Op::ExpertMatMul { .. }) || op.is_recurrent();
    let is_rearranged =
        weights.is_renamed || graph.nodes().iter().any(|node| is_rearranged(&node.op));
    let text = format!(
        "version = {FORMAT_VERSION}\n\n{}\n[graph]\nkind = \"language-model\"\nmax_tokens = {}\n\
         unused_weights = {}\n{}{}",
        settings_text(settings)?,
        model.hyperparameters().trained_context,
        toml::Value::from(Vec::from_iter(unused)),
        if is_rearranged { "stack_experts = true\n" } else { "" },
        TomlWriter::new(&graph, weights).tables()?,
    );

    // Reading it back with another cache shows a size that was written as a mere number.
    let file = Settings::parse(&text, Path::new("the exported file"))?.model.graph;
    let read = file.map(|file| build(2, &|g, step| language::build(&file, weights, g, step)));
    if read.transpose()?.as_ref().map(outline)
        != Some(outline(&build(2, &|g, step| model.logits(g, step))?))
    {
        return Err(Error::unsupported(&weights.place, "writing this model as a graph", &[]));
    }
    Ok(text)
}

/// Returns the settings, with paths that hold wherever the file is saved.
pub(super) fn settings_text(settings: &Settings) -> Result<String> {
    let mut settings = settings.clone();
    let model = &mut settings.model;
    // A written graph has no draft head.
    model.draft_weights = None;
    model.mmproj = None;
    // Its frequencies and its `max_tokens` include YaRN.
    model.yarn_factor = None;
    model.yarn_original_context = None;
    for path in [&mut model.weights, &mut model.chat_template].into_iter().flatten() {
        if hub_address(path).is_none() {
            *path = std::path::absolute(&path).map_err(Error::io(path))?;
        }
    }
    // By way of text, which keeps an `f32` as short as it was given.
    let text = toml::to_string(&settings).map_err(|error| Error::invalid("the settings", error))?;
    let mut tables: toml::Table =
        text.parse().map_err(|error| Error::invalid("the settings", error))?;
    tables.retain(|_, table| table.as_table().is_some_and(|keys| !keys.is_empty()));
    Ok(tables.to_string())
}

/// Returns what a graph computes, and in which order, without its names.
pub(super) fn outline(graph: &Graph) -> Vec<String> {
    let mut lines = Vec::new();
    let mut labels = Vec::<String>::new();
    for node in graph.nodes() {
        labels.push(match &node.op {
            Op::Constant(x) if x.spec().bytes() <= 1 << 16 => format!("{x:?} {:?}", x.bytes()),
            Op::Constant(x) => format!("{x:?} {}", node.name),
            // A file makes these where it first needs them.
            Op::Input => identifier(&node.name),
            Op::State => node.ty.to_string(),
            op if is_implied(graph, node) => format!("{op:?}"),
            op => {
                let inputs = Vec::from_iter(node.inputs.iter().map(|x| &labels[x.index()]));
                lines.push(format!("{op:?} {inputs:?} {}", node.ty));
                lines.len().to_string()
            }
        });
    }
    lines.extend(graph.outputs().map(|(_, value)| labels[value.index()].clone()));
    lines
}

/// Returns whether a file leaves the node out: it is given, or it finds the entries of a cache of
/// blocks.
fn is_implied(graph: &Graph, node: &Node) -> bool {
    let of_slots = || graph.input(SLOTS).is_ok_and(|slots| node.inputs == [slots]);
    node.op.is_leaf() || matches!(node.op, Op::BlockIds { .. }) && of_slots()
}

/// The nodes that a family puts in the scope `block.N`, where they take one value and give one.
struct ExportedLayer {
    index: usize,
    input: Value,
    result: Value,
}

/// Writes the nodes of a graph as the lines and blocks of a model.toml.
pub(super) struct TomlWriter<'a> {
    graph: &'a Graph,
    weights: &'a Weights,
    /// For each node, the places of its readers.
    readers: Vec<Vec<usize>>,
    pub names: HashMap<Value, String>,
    blocks: Vec<NamedExpressions>,
}

impl<'a> TomlWriter<'a> {
    pub fn new(graph: &'a Graph, weights: &'a Weights) -> Self {
        let mut readers = vec![Vec::new(); graph.nodes().len()];
        for (place, node) in graph.nodes().iter().enumerate() {
            node.inputs.iter().for_each(|input| readers[input.index()].push(place));
        }
        graph.outputs().for_each(|(_, output)| readers[output.index()].push(usize::MAX));
        let names = graph.inputs().map(|(name, value)| (value, name.into())).collect();
        Self { graph, weights, readers, names, blocks: Vec::new() }
    }

    fn tables(mut self) -> Result<String> {
        let graph = self.graph;
        let computed: Vec<_> = graph.values().filter(|&x| !is_implied(graph, &graph[x])).collect();
        let runs = computed.chunk_by(|&a, &b| layer_of(&graph[a]) == layer_of(&graph[b]));
        let mut nodes = NamedExpressions::new();
        // The block, the indices and the input of the last line, while it is a repeat.
        let mut repeat: Option<(usize, Range<usize>, String)> = None;
        for run in runs {
            let Some(layer) = self.layer(run) else {
                self.write(run, None, &mut nodes)?;
                repeat = None;
                continue;
            };
            let block = self.block(run, &layer)?;
            let input = self.names[&layer.input].clone();
            let follows = |(last, indices, _): &(_, Range<_>, _)| {
                (*last, indices.end) == (block, layer.index)
                    && nodes.last().is_some_and(|x| x.0 == input)
            };
            let (first, input) = match repeat.take().filter(follows) {
                Some((_, indices, first_input)) => {
                    nodes.pop();
                    self.names.remove(&layer.input);
                    (indices.start, first_input)
                }
                None => (layer.index, input),
            };
            let name = self.unused_name("h", &nodes);
            let count = layer.index + 1 - first;
            let from = if first == 0 { String::new() } else { format!(", first={first}") };
            nodes.push((
                name.clone(),
                format!("repeat({count}, {}, {input}{from})", block_name(block)),
            ));
            self.names.insert(layer.result, name);
            repeat = Some((block, first..layer.index + 1, input));
        }
        let outputs = graph.outputs().map(|(name, x)| (name.into(), self.argument(x, None)));
        let mut text = table("nodes", &nodes) + &table("outputs", &outputs.collect());
        for (index, lines) in self.blocks.iter().enumerate() {
            text += &table(&format!("blocks.\"{}(x, i)\"", block_name(index)), lines);
        }
        Ok(text)
    }

    fn layer(&self, run: &[Value]) -> Option<ExportedLayer> {
        let places = run.first()?.index()..=run.last()?.index();
        let stays_inside = |x: &Value| self.readers[x.index()].iter().all(|at| places.contains(at));
        let mut inputs: Vec<_> = run.iter().flat_map(|&x| self.graph[x].inputs.clone()).collect();
        inputs
            .retain(|x| x < &run[0] && !is_implied(self.graph, &self.graph[*x]) && stays_inside(x));
        inputs.sort();
        inputs.dedup();
        let results: Vec<_> = run.iter().copied().filter(|x| !stays_inside(x)).collect();
        match (&inputs[..], &results[..]) {
            (&[input], &[result]) if Some(&result) == run.last() => {
                Some(ExportedLayer { index: layer_of(&self.graph[result])?, input, result })
            }
            _ => None,
        }
    }

    /// Writes a layer as a block, and returns its index in `blocks`. Layers whose lines are equal
    /// share one.
    fn block(&mut self, run: &[Value], layer: &ExportedLayer) -> Result<usize> {
        let outer = self.names.clone();
        let mut lines = NamedExpressions::new();
        self.names.insert(layer.input, "x".into());
        self.write(run, Some(layer.index), &mut lines)?;
        self.names = outer;
        lines.last_mut().into_iter().for_each(|line| line.0 = RETURN.into());
        Ok(self.blocks.iter().position(|other| *other == lines).unwrap_or_else(|| {
            self.blocks.push(lines);
            self.blocks.len() - 1
        }))
    }

    /// Appends the lines for a run of nodes. Only the node just before can be inlined into its
    /// reader, since order decides what is fused.
    fn write(
        &mut self,
        run: &[Value],
        layer: Option<usize>,
        lines: &mut NamedExpressions,
    ) -> Result<()> {
        let mut previous: Option<(Value, &str)> = None;
        for &value in run {
            let node = &self.graph[value];
            let mut scope = scope_of(node, layer);
            let mut text = self.expression(node, layer)?;
            let mut stem = if scope.is_empty() { node.op.name() } else { scope }.to_owned();
            // These only move a value, so its line keeps its name.
            let only_moves = matches!(node.op, Op::Reshape(_) | Op::Scatter);
            if let (Some((earlier, its_scope)), Some((its_name, inner))) = (previous, lines.last())
                && self.readers[earlier.index()] == [value.index()]
                && (scope.is_empty() || scope == its_scope)
                && (only_moves || text.len() + inner.len() <= WIDTH)
            {
                let is_term = infix(node).is_some() && infix(&self.graph[earlier]).is_some();
                let inner = if is_term { format!("({inner})") } else { inner.clone() };
                self.names.insert(earlier, inner);
                scope = its_scope;
                text = self.expression(node, layer)?;
                self.names.remove(&earlier);
                if only_moves || !scope.is_empty() {
                    stem = its_name.clone();
                }
                lines.pop();
            }
            let name = self.unused_name(&stem, lines);
            self.names.insert(value, name.clone());
            lines.push((name, text));
            previous = Some((value, scope));
        }
        Ok(())
    }

    pub fn expression(&self, node: &Node, layer: Option<usize>) -> Result<String> {
        let mut arguments: Vec<_> = node.inputs.iter().map(|&x| self.argument(x, layer)).collect();
        if let Some(operator) = infix(node) {
            return Ok(arguments.join(operator));
        }
        match node.op {
            Op::Scatter => return Ok(format!("cache({}{})", arguments[1], self.block_of(node))),
            // A language model's attention finds the page tables by itself.
            Op::Attention { .. } if arguments.len() >= 6 => drop(arguments.drain(3..6)),
            Op::BlockAttention { .. } => drop(arguments.drain(3..6)),
            Op::TopBlocks { .. } => arguments.truncate(2),
            Op::BlockMean { .. } => arguments.truncate(1),
            Op::Convolve { .. } => arguments = arguments[1..3].to_vec(),
            Op::DeltaRule(_) | Op::SelectiveScan => {
                let slot = Vec::from_iter(
                    self.graph[node.inputs[0]].ty.shape[1..].iter().map(Dim::to_string),
                );
                let own = &arguments[1..arguments.len() - 2];
                arguments = [own, &[format!("shape=[{}]", slot.join(", "))]].concat();
            }
            _ => {}
        }
        let name = node.op.name();
        let what = format!("writing the op {name}");
        let entry =
            ops::find(name).ok_or_else(|| Error::unsupported(&self.weights.place, what, &[]))?;
        arguments.extend((entry.write)(&node.op));
        Ok(format!("{name}({})", arguments.join(", ")))
    }

    /// Returns the argument that makes a scatter's cache one of blocks.
    fn block_of(&self, scatter: &Node) -> String {
        let is_pooled = self.readers[scatter.inputs[0].index()].iter().any(|&stored| {
            let mut readers =
                self.readers[stored].iter().filter_map(|&x| self.graph.nodes().get(x));
            readers.any(|reader| matches!(reader.op, Op::BlockMean { .. }))
        });
        match self.graph[scatter.inputs[2]].op {
            Op::BlockIds { len } => format!(", block={len}"),
            _ if is_pooled => ", block=1".into(),
            _ => String::new(),
        }
    }

    pub fn argument(&self, value: Value, layer: Option<usize>) -> String {
        let Node { name, op, .. } = &self.graph[value];
        match op {
            Op::Constant(_) if self.weights.contains(name) => {
                let general = layer.map(|index| name.replacen(&format!(".{index}."), ".{i}.", 1));
                format!("weight('{}')", general.as_ref().unwrap_or(name))
            }
            Op::Constant(tensor) => literal(tensor),
            _ => self.names.get(&value).cloned().unwrap_or_default(),
        }
    }

    /// Returns `stem`, numbered if need be so that it hides no other name.
    fn unused_name(&self, stem: &str, lines: &NamedExpressions) -> String {
        let stem = stem.replace('.', "_");
        let is_free = |name: &String| {
            let is_line = lines.iter().any(|(other, _)| other == name);
            let is_outer = self.names.values().any(|other| other == name);
            !is_line && !is_outer && !["x", "i"].contains(&&**name)
        };
        let mut names = std::iter::once(stem.clone()).chain((2..).map(|n| format!("{stem}_{n}")));
        names.find(is_free).unwrap_or_default()
    }
}

fn layer_of(node: &Node) -> Option<usize> {
    node.layer.as_deref()?.strip_prefix("block.")?.parse().ok()
}

/// Returns the node's path within its layer, without its own name.
fn scope_of(node: &Node, layer: Option<usize>) -> &str {
    let within = layer.and_then(|_| node.name.splitn(3, '.').nth(2)).unwrap_or(&node.name);
    within.rsplit_once('.').map_or("", |(scope, _)| scope)
}

fn infix(node: &Node) -> Option<&'static str> {
    let operators = [("add", " + "), ("sub", " - "), ("mul", " * "), ("div", " / ")];
    operators.into_iter().find(|(name, _)| *name == node.op.name()).map(|(_, operator)| operator)
}

fn block_name(index: usize) -> String {
    if index == 0 { "layer".into() } else { format!("layer_{}", index + 1) }
}

fn literal(tensor: &Tensor) -> String {
    let number = |value: &f32| format!("{value:?}").replace("inf", "infinity");
    let values = tensor.to_f32();
    if tensor.dtype() == DType::F32 && values.len() > 4 && values.iter().all(|x| *x == values[0]) {
        return format!("full({:?}, {})", tensor.shape(), number(&values[0]));
    }
    let (op, mut parts): (_, Vec<_>) = match tensor.to_u32() {
        Ok(ids) => ("ids", ids.iter().map(u32::to_string).collect()),
        Err(_) => ("tensor", tensor.to_f32().iter().map(number).collect()),
    };
    for &len in tensor.shape().iter().rev() {
        parts = parts.chunks(len).map(|row| format!("[{}]", row.join(", "))).collect();
    }
    match (op, tensor.shape()) {
        ("tensor", []) => parts.concat(),
        _ => format!("{op}({})", parts.concat()),
    }
}

pub(super) fn table(heading: &str, lines: &NamedExpressions) -> String {
    let line = |(name, text): &(String, String)| match wrapped(text) {
        rows if rows.len() == 1 => format!("{name} = \"{text}\"\n"),
        rows => format!("{name} = \"\"\"{}\"\"\"\n", rows.join("\n    ")),
    };
    format!("\n[{heading}]\n{}", String::from_iter(lines.iter().map(line)))
}

/// Breaks a long list after its commas.
fn wrapped(text: &str) -> Vec<String> {
    let width = if text.len() > 2 * WIDTH { WIDTH - 20 } else { usize::MAX };
    let mut rows: Vec<String> = Vec::new();
    for piece in text.split_inclusive(',') {
        match rows.last_mut() {
            Some(row) if row.len() < width => *row += piece,
            _ => rows.push(piece.trim_start().into()),
        }
    }
    rows
}
