//! `run`: answers one prompt, embeds or scores a text, or runs a graph on NumPy files.

use std::path::PathBuf;

use strata_graph::{Chat, Encoder, Finish, Image, Prompt, Settings};
use strata_models::{read_text, read_token_ids};

use crate::args::{ModelArgs, ReplyArgs, SamplingArgs, output_file};
use crate::failure::{Failure, Result};
use crate::io::stdin;
use crate::load::Loaded;
use crate::{encoder, function, load, reply};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Write the logits of each generated token, as a row of f32
    #[arg(long, value_name = "FILE.npy", value_parser = output_file())]
    logits_out: Option<PathBuf>,
    /// Write how much each expert was used, for runtime.expert_profile
    #[arg(long, value_name = "FILE", value_parser = output_file())]
    save_expert_profile: Option<PathBuf>,
    #[command(flatten)]
    prompt: PromptArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    function: function::RunArgs,
    #[command(flatten)]
    encoder: encoder::EncoderArgs,
}

/// The flags that say where the prompt comes from.
#[derive(clap::Args)]
#[command(next_help_heading = "Prompt")]
struct PromptArgs {
    /// The user's message, as with --prompt
    #[arg(value_name = "PROMPT", group = "source")]
    message: Option<String>,
    /// The user's message. Text that is piped to stdin comes before it
    #[arg(short, long, value_name = "TEXT", group = "source", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A UTF-8 file that holds the message
    #[arg(short = 'f', long, alias = "file", value_name = "FILE", group = "source")]
    prompt_file: Option<PathBuf>,
    /// A file of token ids, separated by commas, spaces or lines
    #[arg(long, value_name = "FILE", group = "source", conflicts_with = "system")]
    tokens_file: Option<PathBuf>,
    /// A PNG, JPEG or WebP file to show before the message; repeat the flag for more
    #[arg(long, value_name = "FILE", conflicts_with_all = ["tokens_file", "raw"])]
    image: Vec<PathBuf>,
    /// Continue the text without a chat template, reading special tokens in it as such
    #[arg(long, conflicts_with = "system")]
    raw: bool,
}

pub fn main(args: Args) -> Result {
    let mut settings = args.model.settings()?;
    args.reply.apply(&mut settings);
    args.sampling.apply(&mut settings)?;
    if args.prompt.raw {
        settings.generate.raw = Some(true);
    }
    let prompt = args.prompt.read(&settings)?;
    if !settings.is_language_model() {
        args.encoder.refuse_for_other_models()?;
        return match args.logits_out {
            Some(_) => Err(Failure::input("the graph is not a language model; use --output")),
            None => args.function.run(&settings, prompt, args.model.json),
        };
    }
    let refusal =
        args.function.refuse_for_language_model().and(args.encoder.refuse_for_other_models());
    if refusal.is_err() && !Encoder::is_named_by(&settings)? {
        return refusal;
    }
    let mut model = match load::model_or_encoder(&settings)? {
        Loaded::Language(model) => *model,
        Loaded::Encoder(_) if args.logits_out.is_some() => {
            return Err(Failure::input("an encoder has no logits; use --output"));
        }
        Loaded::Encoder(encoder) => {
            return args.encoder.run(*encoder, &settings, prompt, &args.function, args.model.json);
        }
    };
    let prompt = prompt.ok_or_else(|| {
        Failure::input("no prompt: give --prompt, --prompt-file, --tokens-file, text on stdin, or `prompt` under [generate]")
    })?;
    let reply = reply::show(&mut model, prompt, &args.model, args.logits_out.as_deref(), None)?;
    if let Some(path) = args.save_expert_profile
        && !model.save_expert_profile(path)?
    {
        tracing::warn!("the model ran without an expert cache, so no profile was saved");
    }
    match reply.finish {
        Finish::Cancelled => Err(Failure::Interrupted),
        _ => Ok(()),
    }
}

impl PromptArgs {
    /// Returns the prompt from the flags, the settings and stdin, or `None` if none has one.
    fn read(self, settings: &Settings) -> Result<Option<Prompt>> {
        if let Some(path) = self.tokens_file {
            return Ok(Some(Prompt::Tokens(read_token_ids(path)?)));
        }
        let is_raw = settings.generate.raw == Some(true);
        let given = match &self.prompt_file {
            Some(path) => Some(
                message(read_text(path)?, is_raw)
                    .ok_or_else(|| Failure::input(format!("{}: holds no text", path.display())))?,
            ),
            None => self.message.or(self.prompt).or(settings.generate.prompt.clone()),
        };
        // A graph that is given no prompt may take no text at all.
        let takes_text = settings.is_language_model() || given.is_some();
        let is_read = self.prompt_file.as_deref().is_some_and(stdin::is_named_by);
        let piped = match takes_text && !is_read {
            true => message(stdin::piped_text()?, is_raw),
            false => None,
        };
        let separator = if is_raw { "" } else { "\n\n" };
        let text = piped.into_iter().chain(given).reduce(|piped, given| piped + separator + &given);
        if self.image.is_empty() {
            return Ok(text.map(Prompt::Text));
        }
        if is_raw || !settings.is_language_model() {
            return Err(Failure::input("--image needs a language model and its chat template"));
        }
        let images =
            self.image.iter().map(Image::open).collect::<strata_models::Result<Vec<_>>>()?;
        let mut chat = Chat::default();
        chat.push_with_images("user", &images, &text.unwrap_or_default());
        Ok(Some(Prompt::Chat(chat)))
    }
}

/// Returns the message in the text of a file or a pipe, if there is one.
fn message(mut text: String, is_raw: bool) -> Option<String> {
    // Blank lines at a file's end are no part of a message, but a raw prompt may need them.
    if !is_raw {
        text.truncate(text.trim_end().len());
    }
    Some(text).filter(|text| !text.is_empty())
}
