//! `inspect`: a model's facts, and the tensors, graph, launches and kernels of one step.
//!
//! It makes the plan of a step, and prints a summary and one table for each flag. Only `--time` runs
//! the model. [`kernel`] prints a kernel's source for `--kernel`.

mod kernel;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use strata_core::{Graph, Op, Place, Plan, Tensor};
use strata_engine::profile::{self, Profile};
use strata_engine::{Bucket, Bytes, DEFAULT_CONTEXT, Engine, Memory, Output, Request};
use strata_graph::Settings;
use strata_graph::graph::Function;
use strata_models::Checkpoint;

use self::kernel::KernelArgs;
use crate::args::{ModelArgs, SamplingArgs};
use crate::failure::{Failure, Result};
use crate::io::console::{print, print_line, print_table};
use crate::{function, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// List the weights
    #[arg(long)]
    tensors: bool,
    /// List the graph's nodes
    #[arg(long)]
    graph: bool,
    /// List the launches of a step, with the ops fused into each
    #[arg(long)]
    plan: bool,
    /// Load the model and time each kernel of a step
    #[arg(long)]
    time: bool,
    /// Print nothing but the graph, in Graphviz's DOT language
    #[arg(long, conflicts_with_all = ["tensors", "graph", "plan", "time", "json"])]
    dot: bool,
    #[command(flatten)]
    source: KernelArgs,
    /// The tokens in the step; 1 is decode
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
    /// The tokens already in the cache when the step is timed
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// The sequences in the step, each with those tokens
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    sequences: u16,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    inputs: function::InputArgs,
}

/// A table whose rows print as columns of text, or as JSON objects.
struct Table {
    name: &'static str,
    columns: &'static [&'static str],
    rows: Vec<Vec<Value>>,
}

pub fn main(args: Args) -> Result {
    let mut settings = args.model.settings()?;
    if !settings.is_language_model() {
        return inspect_function(&args, &settings);
    }
    args.inputs.refuse_for_language_model()?;
    args.sampling.apply(&mut settings)?;
    let rows = usize::from(args.tokens);
    let needed = args.depth.saturating_add(rows);
    let mut setup = load::setup(&settings)?;
    let default_context = DEFAULT_CONTEXT.min(setup.checkpoint.hyperparameters().trained_context);
    let sequences = usize::from(args.sequences);
    if sequences > 1 {
        load::reserve_sequences(&mut setup.config, sequences, needed);
    }
    setup.config.context.get_or_insert(needed.max(default_context));
    let first = setup.machine.devices().next();
    let mut engine = match (setup.engine(), first) {
        // Nothing is loaded without --time, so a model that is too large can still be looked at.
        (Err(strata_graph::Error::NoRoom(why)), Some(device)) if !args.time => {
            tracing::warn!("{why}");
            Engine::new(&setup.checkpoint, device.clone(), &setup.config)?
        }
        (engine, _) => engine?,
    };
    let model = setup.checkpoint;
    if args.dot {
        return print(dot(engine.graph()));
    }
    engine.check_fits(needed)?;

    let plan = engine.plan(Bucket::holding(rows * sequences, sequences, Output::Token))?;
    if let Some(name) = &args.source.kernel {
        return print(args.source.render(name, &plan)?);
    }
    let mut summary = summary(&model, &engine, &plan);
    let memory = Memory::of([&plan])?;
    let mut tables = Vec::new();
    tables.extend(args.tensors.then(|| tensors(model.tensors())));
    tables.extend(args.graph.then(|| nodes(engine.graph())));
    tables.extend(args.plan.then(|| launches(&plan)));
    if args.time {
        let sampler = Request::from_settings(Vec::new(), &settings.generate, &model).sampler;
        let profile = profile::measure(&mut engine, sequences, rows, args.depth, sampler)?;
        summary.insert("step_us".into(), rounded(1e6 * profile.step_seconds));
        tables.push(kernels(&profile));
    }
    if args.model.json {
        print_json(summary, memory, tables)
    } else {
        print_text(&summary, memory, &tables)
    }
}

/// Inspects a graph file that is not a language model.
fn inspect_function(args: &Args, settings: &Settings) -> Result {
    if (args.tokens, args.depth, args.sequences) != (1, 0, 1) {
        return Err(Failure::input("the graph is not a language model; use --size NAME=N"));
    }
    let mut function = Function::load_with(settings, load::download_bar())?;
    if args.dot {
        return print(dot(function.graph()));
    }
    let (given, sizes) = args.inputs.given(&function, None)?;
    let plan = function.plan(&sizes)?;
    if let Some(name) = &args.source.kernel {
        return print(args.source.render(name, &plan)?);
    }
    let device = function.device().clone();
    let graph = &plan.graph;
    let memory = Memory::of([&plan])?;
    let typed = |(name, value): (&str, strata_core::Value)| format!("{name}: {}", graph[value].ty);
    let entries = [
        ("inputs", json!(Vec::from_iter(graph.inputs().map(typed)))),
        ("outputs", json!(Vec::from_iter(graph.outputs().map(typed)))),
        ("backend", json!(device.info().backend)),
        ("device", json!(device.info().name)),
        ("step", json!(sizes.to_string())),
        ("nodes", json!(plan.stages.iter().map(|stage| stage.nodes.len()).sum::<usize>())),
        ("launches", json!(plan.stages.len())),
    ];
    let mut summary: Map<_, _> = entries.into_iter().map(|(name, x)| (name.into(), x)).collect();
    let constants = graph.nodes().iter().filter_map(|node| match &node.op {
        Op::Constant(tensor) => Some((&*node.name, tensor)),
        _ => None,
    });
    let mut tables = Vec::new();
    tables.extend(args.tensors.then(|| tensors(constants)));
    tables.extend(args.graph.then(|| nodes(graph)));
    tables.extend(args.plan.then(|| launches(&plan)));
    if args.time {
        function.run(&function::complete(graph, given, &sizes)?)?;
        let profile = profile::of_program(&*device, function.program(&sizes)?, |task| {
            task.cost(task.rows(), 0)
        })?;
        summary.insert("step_us".into(), rounded(1e6 * profile.step_seconds));
        tables.push(kernels(&profile));
    }
    if args.model.json {
        print_json(summary, memory, tables)
    } else {
        print_text(&summary, memory, &tables)
    }
}

fn summary(model: &Checkpoint, engine: &Engine, plan: &Plan) -> Map<String, Value> {
    let summary = model.hyperparameters();
    let mut types = BTreeMap::<_, usize>::new();
    for (_, tensor) in model.tensors() {
        *types.entry(tensor.dtype().name()).or_default() += tensor.spec().bytes();
    }
    let types: Vec<_> =
        types.iter().map(|(name, &len)| format!("{name} {}", Bytes(len as u64))).collect();
    let parameters: usize = model.tensors().map(|(_, tensor)| tensor.spec().elements()).sum();
    let entries = [
        ("architecture", json!(summary.architecture)),
        ("layers", json!(summary.num_layers)),
        ("parameters", json!(parameters)),
        ("weights", json!(types.join(", "))),
        ("vocabulary", json!(model.vocabulary())),
        ("tokenizer", json!(model.tokenizer().is_some())),
        ("chat_template", json!(model.chat_template().is_some())),
        ("stop_tokens", json!(model.stop_tokens())),
        ("trained_context", json!(summary.trained_context)),
        ("context", json!(engine.context())),
        ("backend", json!(engine.device().info().backend)),
        ("device", json!(engine.device().info().name)),
        ("prefill_chunk", json!(engine.chunk())),
        ("step", json!(plan.sizes.to_string())),
        ("nodes", json!(plan.stages.iter().map(|stage| stage.nodes.len()).sum::<usize>())),
        ("launches", json!(plan.stages.len())),
    ];
    entries.into_iter().chain(split(plan)).map(|(name, value)| (name.into(), value)).collect()
}

/// Returns what each device of a split holds, and what passes between them. It is empty for a
/// model on one device.
fn split(plan: &Plan) -> Vec<(&'static str, Value)> {
    let traffic = plan.traffic();
    let mut weights = BTreeMap::<_, usize>::new();
    for place in
        plan.places().into_iter().filter(|x| matches!(x, Place::Weight(_) | Place::Constant(_)))
    {
        *weights.entry(plan.device_of(place)).or_default() += plan.bytes(place).unwrap_or(0);
    }
    let entries = vec![
        ("weight_bytes_by_device", json!(Vec::from_iter(weights.into_values()))),
        ("transfers", json!(traffic.transfers)),
        ("transfer_bytes", json!(traffic.bytes)),
        ("transfers_in_series", json!(traffic.hops)),
    ];
    if traffic.transfers > 0 { entries } else { Vec::new() }
}

fn tensors<'a>(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Table {
    let rows = tensors.map(|(name, tensor)| {
        vec![
            json!(name),
            json!(tensor.dtype().name()),
            json!(tensor.shape()),
            json!(tensor.spec().bytes()),
        ]
    });
    Table { name: "tensors", columns: &["name", "type", "shape", "bytes"], rows: rows.collect() }
}

fn nodes(graph: &Graph) -> Table {
    let rows = graph.nodes().iter().enumerate().map(|(index, node)| {
        let inputs: Value = node.inputs.iter().map(|input| input.index()).collect();
        vec![
            json!(index),
            json!(node.name),
            json!(node.op.name()),
            inputs,
            json!(node.ty.to_string()),
        ]
    });
    Table {
        name: "graph",
        columns: &["node", "name", "op", "inputs", "type"],
        rows: rows.collect(),
    }
}

fn launches(plan: &Plan) -> Table {
    let rows = plan.stages.iter().enumerate().map(|(index, stage)| {
        let nodes: Vec<_> = stage.nodes.iter().map(|&node| &plan.graph[node]).collect();
        let ops: Vec<_> = nodes.iter().map(|node| node.op.name()).collect();
        let last = nodes.last().map(|node| &node.name);
        vec![json!(index), json!(stage.kernel.name), json!(last), json!(ops.join(" "))]
    });
    Table { name: "plan", columns: &["launch", "kernel", "node", "ops"], rows: rows.collect() }
}

fn kernels(profile: &Profile) -> Table {
    let rows = profile.kernels.iter().map(|time| {
        let each = 1e6 * time.seconds;
        let tflops = time.flops / time.seconds / 1e12;
        vec![
            json!(time.kernel),
            json!(time.launches),
            rounded(each),
            rounded(each * time.launches as f64),
            rounded(time.bytes / time.seconds / 1e9),
            if time.flops > 0.0 { rounded(tflops) } else { Value::Null },
            json!(time.node),
            json!(time.shapes),
        ]
    });
    let columns =
        &["kernel", "launches", "us_each", "us_total", "gb_s", "tflop_s", "node", "shapes"];
    Table { name: "kernels", columns, rows: rows.collect() }
}

/// Returns a number rounded to three decimals.
fn rounded(value: f64) -> Value {
    json!((value * 1e3).round() / 1e3)
}

fn print_json(mut summary: Map<String, Value>, memory: Memory, tables: Vec<Table>) -> Result {
    let bytes = json!({"weights": memory.weights, "kv": memory.kv, "scratch": memory.scratch});
    summary.insert("memory".into(), bytes);
    for Table { name, columns, rows } in tables {
        let object = |row: Vec<Value>| columns.iter().copied().zip(row).collect::<Value>();
        summary.insert(name.into(), rows.into_iter().map(object).collect());
    }
    print_line(Value::Object(summary))
}

fn print_text(summary: &Map<String, Value>, memory: Memory, tables: &[Table]) -> Result {
    summary
        .iter()
        .try_for_each(|(name, value)| print_line(format_args!("{name:16} {}", cell(value))))?;
    print_line(format_args!("{:16} {memory}", "memory"))?;
    tables.iter().try_for_each(|table| {
        print_line("")?;
        print_table(table.columns, table.rows.iter().map(|row| row.iter().map(cell).collect()))
    })
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => {
            format!("{:.2}", number.as_f64().unwrap_or(0.0))
        }
        other => other.to_string(),
    }
}

/// Returns the graph in Graphviz's DOT language.
fn dot(graph: &Graph) -> String {
    let mut lines = vec!["digraph model {".to_owned()];
    for (index, node) in graph.nodes().iter().enumerate() {
        let shape = match node.op {
            Op::Input => "invhouse",
            Op::State => "cylinder",
            Op::Constant(_) => "note",
            _ => "box",
        };
        let label = json!(format!("{}\n{}", node.name, node.ty));
        lines.push(format!("  n{index} [shape={shape}, label={label}];"));
        lines.extend(node.inputs.iter().map(|input| format!("  n{} -> n{index};", input.index())));
    }
    for (name, value) in graph.outputs() {
        lines.push(format!("  {0} [shape=house];\n  n{1} -> {0};", json!(name), value.index()));
    }
    lines.join("\n") + "\n}\n"
}
