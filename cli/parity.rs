use std::path::PathBuf;

use serde_json::json;
use strata_backends::Backend;
use strata_core::Mode;
use strata_core::compare::{MODEL_KL, MODEL_KL_QUANTIZED, argmax, kl_divergence, relative_error};
use strata_engine::{Config, Engine, ErrorKind, Request};
use strata_graph::Settings;
use strata_models::{Checkpoint, read_token_ids};

use crate::args::ModelArgs;
use crate::console::print_line;
use crate::failure::{Failure, Result};
use crate::load;

const USUAL_PROMPT: &str = "The keeper of the lighthouse counted the ships, and wrote";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The raw text to start from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file of token ids to start from
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    tokens_file: Option<PathBuf>,
    /// The tokens to generate and compare
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    max_new: u16,
    /// The backend that judges
    #[arg(long, value_name = "NAME", default_value = "reference")]
    against: Backend,
}

/// The tokens that were generated, and the logits that each came from.
struct Trace {
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

pub fn main(args: Args) -> Result {
    let settings = args.model.settings()?;
    let (model, mut engine) = load::engine(&settings, |_, _| {})?;
    let prompt = match (&args.tokens_file, &args.prompt) {
        (Some(path), _) => read_token_ids(path)?,
        (None, None) if model.tokenizer().is_none() => {
            (0..12).map(|i| i * 31 % model.vocabulary() as u32).collect()
        }
        (None, text) => model.encode(text.as_deref().unwrap_or(USUAL_PROMPT))?,
    };
    let eager = trace(&mut engine, Mode::Eager, &prompt, args.max_new.into())?;
    let graph = trace(&mut engine, Mode::Graph, &prompt, args.max_new.into())?;
    let device = engine.device().info().clone();
    drop(engine);
    let expected = judge(&model, &settings, args.against, &prompt, &eager.tokens)?;

    let bits = |row: &[f32]| row.iter().map(|logit| logit.to_bits()).collect::<Vec<_>>();
    let first_difference =
        eager.logits.iter().zip(&graph.logits).position(|(a, b)| bits(a) != bits(b));
    let (steps, pairs) = (expected.len(), || eager.logits.iter().zip(&expected));
    let kl =
        pairs().map(|(found, expected)| kl_divergence(found, expected)).sum::<f64>() / steps as f64;
    let error = pairs()
        .map(|(found, expected)| relative_error(found, expected, found.len()))
        .fold(0.0, f64::max);
    let agreeing = pairs().filter(|(found, expected)| argmax(found) == argmax(expected)).count();
    let is_quantized = model.tensors().any(|(_, tensor)| tensor.dtype().is_quantized());
    let bound = if is_quantized { MODEL_KL_QUANTIZED } else { MODEL_KL };
    let passed = first_difference.is_none() && kl < bound;

    if args.model.json {
        print_line(json!({
            "passed": passed,
            "backend": device.backend,
            "device": device.name,
            "against": args.against.name(),
            "steps": steps,
            "eager_equals_graph": first_difference.is_none(),
            "mean_kl": kl,
            "kl_bound": bound,
            "relative_error": error,
            "top_1_agreement": agreeing as f64 / steps as f64,
        }))?;
    } else {
        print_line(format_args!("{device}, {} prompt tokens and {steps} steps", prompt.len()))?;
        print_line(
            first_difference.map_or("eager against graph: equal to the bit".into(), |step| {
                format!("eager against graph: they differ from step {step} on")
            }),
        )?;
        print_line(format_args!(
            "against {}: mean KL {kl:.1e} (bound {bound:.0e}), relative error {error:.1e}, the same top token in {agreeing} of {steps}",
            args.against
        ))?;
    }
    let mismatch =
        || Failure::Error(ErrorKind::Wrong, format!("{device} computes this model wrongly"));
    passed.then_some(()).ok_or_else(mismatch)
}

fn trace(engine: &mut Engine, mode: Mode, prompt: &[u32], steps: usize) -> Result<Trace> {
    engine.set_mode(mode);
    let mut request = Request::new(prompt.to_vec(), steps);
    request.logits = true;
    let sampled = engine
        .generate(request, |_, _| {})?
        .map(|token| token.map(|token| (token.id, token.logits)));
    let (tokens, logits) = sampled.collect::<strata_engine::Result<_>>()?;
    Ok(Trace { tokens, logits })
}

/// The logits from which `backend` would have drawn each of `generated`.
fn judge(
    model: &Checkpoint,
    settings: &Settings,
    backend: Backend,
    prompt: &[u32],
    generated: &[u32],
) -> Result<Vec<Vec<f32>>> {
    let tokens = [prompt, &generated[..generated.len() - 1]].concat();
    let mut config = Config::from_settings(settings)?;
    config.context = Some(tokens.len());
    let mut engine = Engine::new(model, strata_backends::open(backend)?, &config)?;
    let mut rows = Vec::new();
    engine.score(&tokens, prompt.len() - 1, |_, logits| rows.push(logits.to_vec()))?;
    Ok(rows)
}
