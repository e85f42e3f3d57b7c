//! Writes an ONNX model as a model.toml, with a line for each node of its graph.

use std::collections::HashSet;
use std::path::Path;

use strata_core::{Builder, Op};

use super::eval::{Evaluator, message};
use super::export::{TomlWriter, outline, settings_text, table};
use super::syntax::identifier;
use super::{open, ops};
use crate::error::{Error, Result};
use crate::formats::folder::Download;
use crate::formats::model_toml::settings::{FORMAT_VERSION, Settings};
use crate::formats::onnx;

/// The most elements of a constant that is written out because the file has no name for it.
const MAX_LITERAL: usize = 1 << 12;

/// Returns the text of the file, which is read back and compared with the model first.
pub(super) fn export(settings: &Settings, progress: &mut dyn FnMut(Download)) -> Result<String> {
    let (graph, weights) = onnx::read(&settings.model, progress)?;
    let refusal = || Error::unsupported(&weights.place, "writing this model as a graph", &[]);
    let mut writer = TomlWriter::new(&graph, &weights);
    let mut taken = HashSet::new();
    let mut inputs = Vec::new();
    let mut nodes = Vec::new();
    for value in graph.values() {
        let node = &graph[value];
        let (lines, text) = match &node.op {
            Op::Input => (&mut inputs, format!("{}{}", node.ty.dtype, ops::dims(&node.ty.shape))),
            Op::Constant(x) => {
                match x.spec().elements() <= MAX_LITERAL || weights.contains(&node.name) {
                    true => continue,
                    false => return Err(refusal()),
                }
            }
            _ => (&mut nodes, writer.expression(node, None)?),
        };
        let stem = identifier(&node.name);
        let name = if taken.contains(&stem) { format!("{stem}_{}", value.index()) } else { stem };
        taken.insert(name.clone());
        writer.names.insert(value, name.clone());
        lines.push((name, text));
    }
    let outputs = graph.outputs().map(|(name, x)| (identifier(name), writer.argument(x, None)));
    let text = format!(
        "version = {FORMAT_VERSION}\n\n{}\n[graph]\nunused_weights = {}\n{}{}{}",
        settings_text(settings)?,
        toml::Value::from(Vec::from_iter(open::unused(&weights, &graph))),
        table("inputs", &inputs),
        table("nodes", &nodes),
        table("outputs", &outputs.collect()),
    );

    let file = Settings::parse(&text, Path::new("the exported file"))?.model.graph;
    let g = Builder::new();
    let file = file.ok_or_else(refusal)?;
    Evaluator::new(&file, &g, &weights).build(|name, x| g.output(name, x).map_err(message))?;
    if outline(&g.finish()) == outline(&graph) { Ok(text) } else { Err(refusal()) }
}
