//! `perplexity`: measures how well a model predicts a text.

use std::path::PathBuf;

use serde_json::json;
use strata_models::read_text;

use crate::args::ModelArgs;
use crate::failure::Result;
use crate::io::console::{Progress, print_line};
use crate::load;

/// The tokens in a window if `--context` is not given, as in llama.cpp.
const DEFAULT_WINDOW: usize = 512;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The UTF-8 text to score, in windows of --context tokens [default: 512]
    #[arg(long, value_name = "FILE")]
    text_file: PathBuf,
}

pub fn main(args: Args) -> Result {
    let text = read_text(&args.text_file)?;
    let (model, mut engine) = load::engine(&args.model.settings()?, |config, model| {
        config.context.get_or_insert(DEFAULT_WINDOW.min(model.hyperparameters().trained_context));
        config.scores = true;
    })?;
    // llama.cpp drops a file's last line end.
    let tokens = model.encode_plain(text.strip_suffix('\n').unwrap_or(&text))?;
    let bos = model.encode("")?.first().copied().filter(|first| tokens.first() == Some(first));

    let context = engine.context();
    let mut done = 0;
    let windows = tokens.len() / context;
    let mut progress = Progress::counting("windows");
    let result = engine.perplexity(&tokens, bos, |so_far| {
        done += 1;
        progress.show(&format!("perplexity {:.4}", so_far.value()), done, windows as u64);
    })?;
    drop(progress);

    let value = result.value();
    let error = result.standard_error();
    let scored = result.tokens();
    if args.model.json {
        return print_line(json!({
            "perplexity": value,
            "standard_error": error,
            "scored_tokens": scored,
            "windows": windows,
            "context": context,
            "backend": engine.device().info().backend,
        }));
    }
    print_line(format_args!(
        "perplexity {value:.4} +/- {error:.4} over {scored} tokens in {windows} windows of {context}"
    ))
}
