//! Generates one reply and shows it, for `run` and `chat`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::json;
use strata_graph::{Finish, Loop, Model, Options, Prompt, Timings, Tokens};

use crate::args::ModelArgs;
use crate::expert_stats;
use crate::failure::Result;
use crate::io::console::{Progress, note, print, print_line};
use crate::io::interrupt::CancelOnInterrupt;
use crate::io::npy_rows::RowWriter;
use crate::io::reasoning::ReasoningPrinter;

/// A reply that has been printed, and the reason that it ended.
pub struct ShownReply {
    pub text: String,
    pub finish: Finish,
    /// Whether the end of the context has cut it short.
    pub fills_context: bool,
}

/// Streams the text, or with `--json` prints one object at the end. A `printer` styles the text.
pub fn show(
    model: &mut Model,
    prompt: Prompt,
    args: &ModelArgs,
    logits_out: Option<&Path>,
    mut printer: Option<ReasoningPrinter>,
) -> Result<ShownReply> {
    let device = model.device().clone();
    let max_new = model.settings_mut().max_new;
    let has_text = model.checkpoint().tokenizer().is_some();
    let mut options = Options::default();
    options.logits = logits_out.is_some();
    let _ctrl_c = CancelOnInterrupt::with(&options.cancel);
    let mut progress = Progress::counting("tokens");
    let mut tokens = model.generate_with(prompt, &options, |done, total| {
        progress.show("prefill", done as u64, total as u64);
    })?;
    // Only now, so that a refused prompt leaves an earlier file as it was.
    let mut logits = logits_out.map(RowWriter::create).transpose()?;

    let mut text = String::new();
    let mut progress = Some(progress);
    let mut warned = false;
    while let Some(token) = tokens.next() {
        drop(progress.take());
        let token = token.inspect_err(|_| {
            if !text.is_empty() {
                note("")
            }
        })?;
        logits.iter_mut().try_for_each(|file| file.push(&token.logits))?;
        match &mut printer {
            Some(_) if tokens.finish() == Some(Finish::Stop) => {}
            Some(printer) => printer.push(token.id)?,
            None if args.json => {}
            None if has_text => print(&token.text)?,
            None => print(format!("{} ", token.id))?,
        }
        text += &token.text;
        if let Some(found) = tokens.found_loop().filter(|_| !warned) {
            warn_of_loop(found, &tokens, args, device.backend);
            warned = true;
        }
    }
    drop(progress);
    printer.map(ReasoningPrinter::finish).transpose()?;

    let finish = tokens.finish().unwrap_or(Finish::Length);
    let timings = tokens.timings();
    let mode = tokens.mode();
    let seed = tokens.seed();
    let [prefill, decode] = [(0, timings.prefill), (1, timings.decode)]
        .map(|(phase, time)| tokens.experts().map(|phases| (phases[phase], time)));
    if args.json {
        print_line(json!({
            "prompt_tokens": tokens.prompt(),
            "tokens": tokens.ids(),
            "text": text,
            "finish_reason": finish.name(),
            "seed": seed,
            "backend": device.backend,
            "device": device.name,
            "mode": mode.to_string(),
            "prefill_tok_s": timings.prefill_rate(),
            "decode_tok_s": timings.decode_rate(),
            "reused_tokens": timings.reused_tokens,
            "encoded_tiles": timings.encoded_tiles,
            "drafted_tokens": timings.drafted_tokens,
            "accepted_tokens": timings.accepted_tokens,
            "prefill_experts": prefill.map(expert_stats::json),
            "decode_experts": decode.map(expert_stats::json),
            "loop": tokens.found_loop().map(|found| json!({"position": found.position, "period": found.period})),
        }))?;
    } else {
        print_line("")?;
    }
    let fills_context = finish == Finish::Length && max_new != Some(tokens.ids().len());
    if fills_context {
        tracing::warn!("the reply stops here because the context is full; see --context");
    }
    let flag = if tokens.found_loop().is_some() { " (the output loops)" } else { "" };
    note(format_args!("{device}, {mode} mode, seed {seed}: {}{flag}", speeds(timings)));
    for (name, done) in [("prefill", prefill), ("decode", decode)] {
        done.filter(|(done, _)| done.choices() > 0).inspect(|&x| note(expert_stats::line(name, x)));
    }
    drop(tokens);
    // Later turns keep the seed, so that one `--seed` repeats a whole conversation.
    model.settings_mut().seed = Some(seed);
    Ok(ShownReply { text, finish, fills_context })
}

fn speeds(timings: Timings) -> String {
    let drafts = match (timings.accepted_tokens, timings.drafted_tokens) {
        (_, 0) => String::new(),
        (accepted, drafted) => format!(", {accepted} of {drafted} drafts accepted"),
    };
    format!(
        "prefill {} tokens at {:.1} tok/s, decode {} at {:.1} tok/s{drafts}",
        timings.prefill_tokens,
        timings.prefill_rate(),
        timings.decode_tokens,
        timings.decode_rate()
    )
}

fn warn_of_loop(found: Loop, tokens: &Tokens, args: &ModelArgs, backend: &str) {
    let file = save_ids(tokens).unwrap_or_else(|_| "FILE_OF_THE_TOKEN_IDS".into());
    note("");
    tracing::warn!(
        "from position {} on, the output repeats every {} tokens (--stop-on-loop ends it here)\n  \
         to learn whether the model or the engine is at fault:\n  \
         strata-graph parity {} --backend {backend} --prefill {} --tokens-file {}",
        found.position,
        found.period,
        Vec::from_iter(args.to_flags().iter().map(|word| quoted(word))).join(" "),
        tokens.prompt().len(),
        quoted(&file.display().to_string())
    );
}

/// Writes the ids of the prompt and the reply to a temporary file, for `parity` to replay.
fn save_ids(tokens: &Tokens) -> io::Result<PathBuf> {
    let ids: Vec<_> = tokens.prompt().iter().chain(tokens.ids()).map(u32::to_string).collect();
    let mut file =
        tempfile::Builder::new().prefix("strata-graph-loop-").suffix(".txt").tempfile()?;
    writeln!(file, "{}", ids.join(" "))?;
    Ok(file.keep()?.1)
}

/// Quotes `word` for a shell, if it needs that.
fn quoted(word: &str) -> String {
    let is_safe =
        |c: char| c.is_alphanumeric() || "/._-:=".contains(c) || std::path::is_separator(c);
    let is_plain = word.chars().all(is_safe);
    match is_plain {
        true => word.into(),
        // cmd.exe knows only these quotes, and no path on Windows has one.
        false if cfg!(windows) => format!("\"{word}\""),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
