//! `bench`: measures the speed of prefill and decode, or of any other graph.

use std::path::PathBuf;

use serde_json::json;
use strata_backends::system::peak_rss;
use strata_engine::bench::{self, Rates, Speeds, Workload};
use strata_engine::planner::{Account, Budget};
use strata_engine::{Bytes, Engine, Request};
use strata_graph::Draft;

use super::bench_graph;
use super::bench_image;
use crate::args::{ModelArgs, SamplingArgs, output_file};
use crate::failure::{Failure, Result};
use crate::io::console::{Progress, print_line, print_table};
use crate::{expert_stats, function, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The tokens to prefill, or several lengths such as 64,512; 0 skips that half
    #[arg(short, long, value_name = "N", default_value = "512", value_delimiter = ',')]
    prompt_tokens: Vec<usize>,
    /// The tokens to decode; 0 skips that half
    #[arg(short, long, value_name = "N", default_value_t = 128)]
    new_tokens: usize,
    /// The tokens already in the cache
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// The timed runs of each half, after one to warm up
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// The sequences that share each step
    #[arg(long, value_name = "N", default_value_t = 1)]
    sequences: usize,
    /// Measure the time to encode this image instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt_tokens", "new_tokens", "depth", "sequences"])]
    image: Option<PathBuf>,
    /// Write the image's embeddings, as a row of f32 for each token
    #[arg(long, value_name = "FILE.npy", requires = "image", value_parser = output_file())]
    embeddings_out: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    inputs: function::InputArgs,
    /// Write an output to a NumPy file
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = function::named::<PathBuf>)]
    output: Vec<(String, PathBuf)>,
}

impl Args {
    /// Returns a workload for each prompt length. Only the last one decodes.
    fn workloads(&self, generates: bool) -> Vec<Workload> {
        let each = self.prompt_tokens.iter().enumerate().map(|(index, &prompt)| {
            let new = if index + 1 == self.prompt_tokens.len() { self.new_tokens } else { 0 };
            Workload { prompt, new, depth: self.depth, repeats: self.repeats.into(), generates }
        });
        each.filter(|workload| workload.prompt > 0 || workload.new > 0).collect()
    }
}

pub fn main(args: Args) -> Result {
    let mut settings = args.model.settings()?;
    args.sampling.apply(&mut settings)?;
    if let Some(image) = &args.image {
        let output = args.embeddings_out.as_deref();
        return bench_image::main(&settings, image, output, args.repeats, args.model.json);
    }
    if !settings.is_language_model() {
        let is_default = (&args.prompt_tokens[..], args.new_tokens, args.depth, args.sequences)
            == (&[512], 128, 0, 1);
        if !is_default || function::sets_generation(&settings) {
            return Err(Failure::input("the graph is not a language model; use --size NAME=N"));
        }
        let repeats = args.repeats.into();
        return bench_graph::main(&settings, &args.inputs, &args.output, repeats, args.model.json);
    }
    args.inputs.refuse_for_language_model()?;
    function::refuse_if(!args.output.is_empty(), "--input and --output")?;
    if args.sequences > 1 && settings.generate.draft.is_some_and(|draft| draft != Draft::None) {
        tracing::warn!("several sequences are timed without drafts");
    }
    let workloads = args.workloads(settings.generate.draft.is_some());
    settings.generate.draft.get_or_insert(Draft::None);
    let Some(needed) = workloads.iter().map(Workload::context).max() else {
        return Err(Failure::input("-p 0 and -n 0 leave nothing to measure"));
    };
    let mut setup = load::setup(&settings)?;
    load::reserve_sequences(&mut setup.config, args.sequences, needed);
    let budget = setup.budget()?;
    let model = &setup.checkpoint;
    let mut engine = budget.engine(model)?;

    let template = Request::from_settings(Vec::new(), &settings.generate, model);
    if args.sequences > 1 && (template.penalties.have_effect() || template.dry.is_some()) {
        tracing::warn!("several sequences are timed without penalties");
    }
    let print = if args.model.json { print_json } else { print_text };
    for workload in workloads {
        let phases = u64::from(workload.prompt > 0) + u64::from(workload.new > 0);
        let runs = phases * (u64::from(args.repeats) + 1);
        let mut progress = Progress::counting("runs");
        let mut done = 0;
        let speeds = bench::measure(&mut engine, workload, &template, || {
            done += 1;
            progress.show("bench", done, runs);
        })?;
        drop(progress);
        print(&engine, &budget, workload, &speeds)?;
    }
    Ok(())
}

fn print_json(engine: &Engine, budget: &Budget, workload: Workload, speeds: &Speeds) -> Result {
    let device = engine.device().info();
    let memory = engine.memory()?;
    print_line(json!({
        "backend": device.backend,
        "device": device.name,
        "mode": engine.mode().to_string(),
        "kernels_for": budget.config().kernels_for,
        "prefill_tok_s": speeds.prefill.as_ref().map(Rates::median),
        "decode_tok_s": speeds.decode.as_ref().map(Rates::median),
        "prefill_runs": speeds.prefill.as_ref().map(Rates::samples),
        "decode_runs": speeds.decode.as_ref().map(Rates::samples),
        "prefill_experts": speeds.prefill.as_ref().and_then(Rates::experts).map(expert_stats::json),
        "decode_experts": speeds.decode.as_ref().and_then(Rates::experts).map(expert_stats::json),
        "drafted_tokens": speeds.decode.as_ref().map(|rates| rates.drafted_tokens),
        "accepted_tokens": speeds.decode.as_ref().map(|rates| rates.accepted_tokens),
        "prompt_tokens": workload.prompt,
        "new_tokens": workload.new,
        "depth": workload.depth,
        "sequences": engine.sequences(),
        "prefill_chunk": engine.chunk(),
        "peak_rss_bytes": peak_rss(),
        "planned_bytes": Vec::from_iter(budget.devices.iter().map(Account::total)),
        "device_bytes": memory.total(),
        "weight_bytes": memory.weights,
        "kv_bytes": memory.kv,
        "scratch_bytes": memory.scratch,
    }))
}

fn print_text(engine: &Engine, budget: &Budget, workload: Workload, speeds: &Speeds) -> Result {
    let device = engine.device().info();
    let mode = engine.mode();
    let sequences = engine.sequences();
    print_line(format_args!(
        "{device}, {mode} mode, depth {}, sequences {sequences}",
        workload.depth
    ))?;
    let phases =
        [("prefill", workload.prompt, &speeds.prefill), ("decode", workload.new, &speeds.decode)];
    let rows = phases.into_iter().filter_map(|(name, tokens, rates)| {
        let median = rates.as_ref()?.median();
        let [lowest, highest] = rates.as_ref()?.range();
        let rates = [median, lowest, highest].map(|rate| format!("{rate:.1}"));
        Some([name.into(), tokens.to_string()].into_iter().chain(rates).collect())
    });
    print_table(&["", "tokens", "median tok/s", "lowest", "highest"], rows)?;
    for (name, _, rates) in phases {
        let done = rates.as_ref().and_then(Rates::experts);
        done.map_or(Ok(()), |done| print_line(expert_stats::line(name, done)))?;
    }
    if let Some(Rates { drafted_tokens: drafted @ 1.., accepted_tokens, .. }) = &speeds.decode {
        print_line(format_args!("{accepted_tokens} of {drafted} drafts accepted"))?;
    }
    for account in budget.devices.iter().chain([&budget.ram]) {
        print_line(format_args!("planned for {}: {}", account.name, Bytes(account.total())))?;
    }
    peak_rss().map_or(Ok(()), |bytes| print_line(format_args!("peak RSS {}", Bytes(bytes))))
}
