//! `parity`: tells whether wrong output is the fault of the model or of the engine.
//!
//! The engine checks its launches against the reference, and a [`Baseline`] backend computes the
//! logits of the same tokens. [`report`] derives the verdict from both, and [`plot`] draws the
//! logits' agreement by position.

mod plot;
mod report;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use strata_backends::{Backend, Selection};
use strata_core::Gate;
use strata_core::compare::{MODEL_KL, MODEL_KL_QUANTIZED};
use strata_engine::parity::{check_nodes_with, probe_faulty_recording, replay};
use strata_engine::{Config, DEFAULT_CONTEXT, Engine, Error, ErrorKind};
use strata_graph::Settings;
use strata_models::{Checkpoint, read_token_ids};

use crate::args::{ModelArgs, output_file};
use crate::failure::{Failure, Result};
use crate::io::console::{Progress, print_line};
use crate::{function, load};
use report::{LogitComparison, ParityReport, ParityVerdict};

const DEFAULT_PROMPT: &str = "The keeper of the lighthouse counted the ships, and wrote";
/// The product of weights and tokens that the reference computes in a few seconds on two cores.
const REFERENCE_WORK: usize = 5_000_000_000;
/// Decoding a weight costs the reference as much as this many tokens do.
const DECODING_TOKENS: usize = 8;
/// After this long, the whole model is compared only on request.
const TIME_LIMIT: Duration = Duration::from_secs(19);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The raw text to start from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The tokens to generate after it in both modes
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    max_new: u16,
    /// Replay the token ids in this file, and compare the logits at every position
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    tokens_file: Option<PathBuf>,
    /// How many of those tokens were the prompt; the others get a decode step each
    #[arg(long, value_name = "N", default_value_t = 0, requires = "tokens_file")]
    prefill: usize,
    /// The backend that judges the whole model [default: reference if that is quick; else cpu
    /// with --tokens-file, and none without]
    #[arg(long, value_name = "NAME")]
    against: Option<Backend>,
    /// Also run random prompts of these lengths, as concurrent sequences
    #[arg(long, value_name = "N,N,...", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    lengths: Vec<u32>,
    /// Also leave a sum of a tensor split out of a recording, which the gate has to refuse
    #[arg(long)]
    drill: bool,
    /// Draw KL divergence and top-1 agreement by position
    #[arg(long, value_name = "FILE.svg", value_parser = output_file())]
    plot: Option<PathBuf>,
    #[command(flatten)]
    inputs: function::InputArgs,
}

pub fn main(args: Args) -> Result {
    let settings = args.model.settings()?;
    if !settings.is_language_model() {
        let is_of_tokens = args.tokens_file.is_some() || !args.lengths.is_empty() || args.drill;
        if is_of_tokens || args.against.is_some() || args.plot.is_some() {
            return Err(Failure::input(
                "--tokens-file, --lengths, --drill, --against and --plot need a language model",
            ));
        }
        return args.inputs.parity(&settings, args.prompt.as_deref(), args.model.json);
    }
    args.inputs.refuse_for_language_model()?;
    let known = args.tokens_file.as_ref().map(read_token_ids).transpose()?;
    if known.as_ref().is_some_and(Vec::is_empty) {
        return Err(Failure::input("the tokens file has no tokens"));
    }
    let steps = usize::from(args.max_new);
    let lengths = Vec::from_iter(args.lengths.iter().map(|&len| len as usize));
    let (model, mut engine) = load::engine(&settings, |config, model| {
        config.gate = Some(Gate::Open);
        config.sequences = lengths.len().max(1);
        let len = lengths.iter().map(|len| len + steps).chain(known.as_ref().map(Vec::len)).max();
        let len = len.filter(|&len| len > DEFAULT_CONTEXT);
        config.context =
            config.context.or(len.map(|x| x.min(model.hyperparameters().trained_context)));
    })?;
    let mut prompt = match &args.prompt {
        None if model.tokenizer().is_none() => {
            (0..12).map(|i| i * 31 % model.vocabulary() as u32).collect()
        }
        text => model.encode(text.as_deref().unwrap_or(DEFAULT_PROMPT))?,
    };
    if args.prompt.is_none() {
        prompt.truncate(engine.context());
    }

    let baseline = Baseline { model: &model, settings: &settings, against: args.against };
    let drill = args.drill.then(|| probe_faulty_recording(&mut engine)).transpose()?;
    let (findings, comparison) = if let Some(tokens) = &known {
        let backend = baseline.backend(tokens.len()).unwrap_or(Backend::Cpu);
        let comparison = baseline.compare(&mut engine, backend, tokens, args.prefill)?;
        let suspect = comparison.first_bad_position().map(|position| &tokens[..=position]);
        (check_nodes_with(&mut engine, &prompt, steps, suspect, &lengths)?, Some(comparison))
    } else {
        let started = Instant::now();
        let findings = check_nodes_with(&mut engine, &prompt, steps, None, &lengths)?;
        let tokens = &findings.tokens[..findings.tokens.len().min(engine.context())];
        let is_wanted = args.against.is_some() || args.plot.is_some();
        let backend = baseline.backend(tokens.len()).or(is_wanted.then_some(Backend::Cpu));
        let backend = backend.filter(|_| is_wanted || started.elapsed() < TIME_LIMIT);
        let comparison = backend.map(|x| baseline.compare(&mut engine, x, tokens, prompt.len()));
        (findings, comparison.transpose()?)
    };

    let report = ParityReport {
        settings: &settings,
        model: &model,
        engine: &engine,
        findings,
        comparison,
        drill,
    };
    print_line(if args.model.json { report.json().to_string() } else { report.to_string() })?;
    if let Some((path, comparison)) = args.plot.as_ref().zip(report.comparison.as_ref()) {
        std::fs::write(path, plot::svg(comparison)).map_err(Failure::writing(path.display()))?;
    }
    let device = engine.device().info();
    let refuse = |message| Err(Failure::Error(ErrorKind::Wrong, message));
    match report.verdict() {
        ParityVerdict::Passed => Ok(()),
        ParityVerdict::Engine => refuse(format!("{device} computes this model wrongly")),
        ParityVerdict::Model => refuse("this model's logits are not finite on any device".into()),
    }
}

/// What it takes to run the model on a second backend, whose logits count as the right ones.
struct Baseline<'a> {
    model: &'a Checkpoint,
    settings: &'a Settings,
    against: Option<Backend>,
}

impl Baseline<'_> {
    /// Returns the backend that `--against` names, or else the reference if it is quick enough.
    fn backend(&self, tokens: usize) -> Option<Backend> {
        let weights: usize = self.model.tensors().map(|(_, x)| x.spec().elements()).sum();
        let is_quick = weights.saturating_mul(tokens + DECODING_TOKENS) <= REFERENCE_WORK;
        self.against.or(is_quick.then_some(Backend::Reference))
    }

    /// Runs `tokens` on the engine and on the backend `against`, and compares their logits.
    fn compare(
        &self,
        engine: &mut Engine,
        against: Backend,
        tokens: &[u32],
        prefill: usize,
    ) -> Result<LogitComparison> {
        engine.check_fits(tokens.len())?;
        let mut config = Config::from_settings(self.settings)?;
        config.context = Some(tokens.len());
        config.mode = None;
        config.gate = None;
        config.split = None;
        config.layers = None;
        config.shares = None;
        let mut selection = Selection::from(against);
        selection.threads = self.settings.runtime.threads;
        let mut baseline_engine =
            Engine::new(self.model, strata_backends::open(selection)?, &config)?;

        if baseline_engine.device().info().to_string() == engine.device().info().to_string() {
            tracing::warn!(
                "the {against} backend is judging itself, which shows only that prefill and decode \
                 agree; --against reference is slower and independent"
            );
        }
        let mut progress = Progress::counting("tokens");
        let show = |done| progress.show("replaying", done as u64, tokens.len() as u64);
        let (positions, non_finite) =
            match replay(engine, &mut baseline_engine, tokens, prefill, show) {
                Err(Error::NonFinite { position }) => (Vec::new(), Some(position)),
                result => (result?, None),
            };
        let is_quantized = self.model.tensors().any(|(_, tensor)| tensor.dtype().is_quantized());
        let bound =
            if is_quantized || config.kv.is_quantized() { MODEL_KL_QUANTIZED } else { MODEL_KL };
        Ok(LogitComparison {
            against: baseline_engine.device().info().backend,
            bound,
            positions,
            non_finite,
        })
    }
}
