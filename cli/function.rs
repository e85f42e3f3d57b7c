//! The commands' side of graphs that are not language models.

use std::path::PathBuf;

use serde_json::{Value, json};
use strata_core::{DType, Dim, Gate, Graph, Mode, Op, Sizes, Tensor};
use strata_graph::graph::Function;
use strata_graph::{ErrorKind, GenerateSettings, Prompt, Settings};

use crate::failure::{Failure, Result};
use crate::io::console::print_line;
use crate::io::npy;
use crate::load;

/// The value of a named size that neither an input nor `--size` gives.
const DEFAULT_SIZE: usize = 8;
const MAX_SYNTHETIC_ELEMENTS: usize = 1 << 28;
/// How many elements of an output are printed as text.
const SHOWN: usize = 16;

/// The input tensors of a graph, by name.
pub type Inputs = Vec<(String, Tensor)>;

/// The flags with which `run` reads a graph's inputs and writes its outputs.
#[derive(clap::Args)]
#[command(next_help_heading = "Graphs that are not language models")]
pub struct RunArgs {
    /// Read an input from a NumPy file
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named::<PathBuf>)]
    input: Vec<(String, PathBuf)>,
    /// Write an output to a NumPy file [default: print every output]
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named::<PathBuf>)]
    output: Vec<(String, PathBuf)>,
}

/// The input flags of `parity`, `inspect` and `bench`, which make up any input that is not given.
#[derive(clap::Args)]
#[command(next_help_heading = "Graphs that are not language models")]
pub struct InputArgs {
    /// Read an input from a NumPy file [default: made up]
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named::<PathBuf>)]
    input: Vec<(String, PathBuf)>,
    /// A named size of the inputs that are made up [default: 8]
    #[arg(long, value_name = "NAME=N", value_parser = named::<usize>)]
    size: Vec<(String, usize)>,
}

/// Parses a flag's `NAME=VALUE`.
pub fn named<T: std::str::FromStr>(text: &str) -> std::result::Result<(String, T), &'static str> {
    let pair = text.split_once('=').filter(|(name, value)| !name.is_empty() && !value.is_empty());
    let pair = pair.and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)));
    pair.ok_or("expected a name, `=` and a value")
}

pub fn refuse_if(given: bool, flags: &str) -> Result {
    let problem = || Failure::input(format!("{flags} are for graphs that are not language models"));
    if given { Err(problem()) } else { Ok(()) }
}

impl RunArgs {
    pub fn refuse_for_language_model(&self) -> Result {
        refuse_if(!self.input.is_empty() || !self.output.is_empty(), "--input and --output")
    }

    pub fn run(&self, settings: &Settings, prompt: Option<Prompt>, as_json: bool) -> Result {
        if sets_generation(settings) || matches!(prompt, Some(Prompt::Tokens(_))) {
            return Err(Failure::input(
                "the graph is not a language model: it takes --input and --prompt, and no flag or \
                 key about generating",
            ));
        }
        let mut function = Function::load_with(settings, load::download_bar())?;
        self.output.iter().try_for_each(|(name, _)| function.graph().output(name).map(drop))?;
        let text = if let Some(Prompt::Text(text)) = &prompt { Some(&**text) } else { None };
        let outputs = function.run(&read_inputs(&function, &self.input, text)?)?;

        let outputs: Vec<_> = function.graph().outputs().map(|(x, _)| (x, &outputs[x])).collect();
        if let Some((name, _)) = outputs.iter().find(|(_, x)| x.to_f32().iter().any(|x| x.is_nan()))
        {
            let problem =
                format!("output \"{name}\" holds NaN; `parity` tells if the device is at fault");
            return Err(Failure::Error(ErrorKind::Wrong, problem));
        }
        self.report(&outputs, function.device().info().backend, function.mode(), as_json)
    }

    pub fn has_inputs(&self) -> bool {
        !self.input.is_empty()
    }

    /// Writes the outputs that `--output` names, or else prints them all.
    pub fn report(
        &self,
        outputs: &[(&str, &Tensor)],
        backend: &str,
        mode: Mode,
        as_json: bool,
    ) -> Result {
        let names = Vec::from_iter(outputs.iter().map(|(name, _)| *name));
        if let Some((name, _)) =
            self.output.iter().find(|(name, _)| !names.contains(&name.as_str()))
        {
            let names = names.join(", ");
            return Err(Failure::input(format!("there is no output \"{name}\", only {names}")));
        }
        for (name, tensor) in outputs {
            let mut files = self.output.iter().filter(|(wanted, _)| wanted == name);
            files.try_for_each(|(_, path)| npy::write(path, tensor))?;
        }
        if as_json {
            let outputs =
                outputs.iter().map(|(name, x)| (*name, describe(x, self.output.is_empty())));
            let mode = mode.to_string();
            print_line(
                json!({"outputs": outputs.collect::<Value>(), "backend": backend, "mode": mode}),
            )
        } else if self.output.is_empty() {
            outputs.iter().try_for_each(|(name, tensor)| print_line(summary(name, tensor)))
        } else {
            Ok(())
        }
    }
}

/// Returns whether any `[generate]` key but the prompt is set.
pub fn sets_generation(settings: &Settings) -> bool {
    let mut only_prompt = GenerateSettings::default();
    only_prompt.prompt = settings.generate.prompt.clone();
    settings.generate != only_prompt
}

fn read_inputs(
    function: &Function,
    files: &[(String, PathBuf)],
    text: Option<&str>,
) -> Result<Inputs> {
    let graph = function.graph();
    let mut inputs = Inputs::new();
    for (name, path) in files {
        inputs.push((name.clone(), npy::read(path, graph[graph.input(name)?].ty.dtype)?));
    }
    inputs.extend(text.map(|text| function.encode(text)).transpose()?);
    Ok(inputs)
}

fn describe(tensor: &Tensor, with_values: bool) -> Value {
    let mut summary = json!({"type": tensor.dtype().name(), "shape": tensor.shape()});
    if with_values {
        summary["values"] =
            tensor.to_u32().map_or_else(|_| json!(tensor.to_f32()), |ids| json!(ids));
    }
    summary
}

fn summary(name: &str, tensor: &Tensor) -> String {
    let values: Vec<_> = match tensor.to_u32() {
        Ok(ids) => ids.iter().take(SHOWN).map(u32::to_string).collect(),
        Err(_) => tensor.to_f32().iter().take(SHOWN).map(|value| format!("{value:?}")).collect(),
    };
    let more =
        if tensor.spec().elements() > SHOWN { " ... (--output writes them all)" } else { "" };
    format!("{name}: {} = {}{more}", tensor.spec(), values.join(" "))
}

impl InputArgs {
    pub fn refuse_for_language_model(&self) -> Result {
        refuse_if(!self.input.is_empty() || !self.size.is_empty(), "--input and --size")
    }

    pub fn parity(&self, settings: &Settings, text: Option<&str>, as_json: bool) -> Result {
        let mut function = Function::load_with(settings, load::download_bar())?;
        function.set_gate(Gate::Open);
        let (given, sizes) = self.given(&function, text)?;
        let parity = function.parity(&complete(function.graph(), given, &sizes)?)?;
        let device = function.device().info();
        if as_json {
            print_line(json!({
                "passed": parity.passed(),
                "backend": device.backend,
                "device": device.name,
                "step": sizes.to_string(),
                "eager_equals_graph": parity.unfaithful.is_none(),
                "launches": parity.launches,
                "share_of_bound": parity.share_of_bound,
                "mismatch": parity.wrong.as_ref().or(parity.unfaithful.as_ref()),
                "first_non_finite": parity.non_finite,
            }))?;
        } else {
            let verdict = if parity.passed() { "passed" } else { "FAILED" };
            print_line(format_args!("{device}, {sizes}\n{parity}\nverdict: {verdict}"))?;
        }
        let wrong =
            || Failure::Error(ErrorKind::Wrong, format!("{device} computes this graph wrongly"));
        parity.passed().then_some(()).ok_or_else(wrong)
    }

    /// Returns the inputs that were given, and the sizes that they and `--size` settle.
    pub fn given(&self, function: &Function, text: Option<&str>) -> Result<(Inputs, Sizes)> {
        let graph = function.graph();
        let inputs = read_inputs(function, &self.input, text)?;
        let mut sizes = Sizes::new();
        for dim in graph.inputs().flat_map(|(_, input)| &graph[input].ty.shape) {
            if let Dim::Named(name) = dim {
                sizes = sizes.with(name, DEFAULT_SIZE);
            }
        }
        for (name, len) in &self.size {
            let unknown =
                || Failure::input(format!("the graph has no size \"{name}\"; it has: {sizes}"));
            sizes.get(name).ok_or_else(unknown)?;
            sizes = sizes.with(name, *len);
        }
        for (name, tensor) in &inputs {
            for (dim, &len) in graph[graph.input(name)?].ty.shape.iter().zip(tensor.shape()) {
                if let Dim::Named(name) = dim {
                    sizes = sizes.with(name, len);
                }
            }
        }
        Ok((inputs, sizes))
    }
}

/// Returns `inputs` with made-up values for those that are missing: floats from 0 to 1, ids that
/// fit their tables, and ones for a mask.
pub fn complete(graph: &Graph, mut inputs: Inputs, sizes: &Sizes) -> Result<Inputs> {
    let lookups = graph.lookups();
    for (name, input) in graph.inputs() {
        if inputs.iter().any(|(given, _)| given == name) {
            continue;
        }
        let spec = graph[input].ty.resolve(sizes)?;
        if spec.elements() > MAX_SYNTHETIC_ELEMENTS {
            return Err(Failure::input(format!(
                "input \"{name}\" ({spec}) is too large to make up"
            )));
        }
        let indices = 0..spec.elements();
        let tensor = if spec.dtype == DType::U32 {
            let table_lens =
                lookups.iter().filter(|x| x.ids == input).flat_map(|x| x.capacity(sizes));
            let table_len = table_lens.min().unwrap_or(usize::MAX).max(1);
            let is_distinct = lookups.iter().any(|x| x.ids == input && x.distinct);
            let is_mask = table_len == usize::MAX
                && (graph.nodes().iter())
                    .any(|x| matches!(x.op, Op::ToFloat) && graph.owner(x.inputs[0]) == input);
            let id = |index: usize| match is_distinct && index >= table_len {
                true => strata_core::PADDING,
                false if is_mask => 1,
                false => (index % table_len) as u32,
            };
            Tensor::from_u32(&spec.shape, indices.map(id).collect())
        } else {
            // Multiples of the golden ratio spread evenly.
            let spread =
                |index| ((index + 1) as f64 * std::f64::consts::GOLDEN_RATIO).fract() as f32;
            Tensor::from_f32(&spec.shape, indices.map(spread).collect())
        };
        inputs.push((name.into(), tensor?));
    }
    Ok(inputs)
}
