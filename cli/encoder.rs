//! `run` for an embedding model or a cross-encoder.

use strata_core::Tensor;
use strata_graph::{Encoder, Prompt, Settings};

use crate::failure::{Failure, Result};
use crate::function;

/// The flags that only an encoder takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Embedding models and cross-encoders")]
pub struct EncoderArgs {
    /// A text for a cross-encoder to score, with the prompt as the query. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    document: Vec<String>,
    /// Leave out the end of a text that is too long, rather than refuse it
    #[arg(long)]
    truncate: bool,
}

impl EncoderArgs {
    pub fn refuse_for_other_models(&self) -> Result {
        if self.document.is_empty() && !self.truncate {
            return Ok(());
        }
        Err(Failure::input("--document and --truncate are for BERT-family folders and GGUFs"))
    }

    /// Gives the prompt's `embedding`, or the documents' `scores`, as `files` ask.
    pub fn run(
        &self,
        mut encoder: Encoder,
        settings: &Settings,
        prompt: Option<Prompt>,
        files: &function::RunArgs,
        as_json: bool,
    ) -> Result {
        let (Some(Prompt::Text(text)), false, false) =
            (prompt, function::sets_generation(settings), files.has_inputs())
        else {
            return Err(Failure::input(
                "the model is an encoder: it takes a text from --prompt, --prompt-file or stdin, \
                 and no --input, nor any flag or key about generating",
            ));
        };
        encoder.set_truncate(self.truncate);
        let (name, values) = match (encoder.dimensions(), self.document.is_empty()) {
            (Some(_), true) => ("embedding", encoder.embed(&[text])?.concat()),
            (None, true) => {
                return Err(Failure::input("a cross-encoder needs a --document to score"));
            }
            (_, false) => ("scores", encoder.score(&text, &self.document)?),
        };
        let output = Tensor::from_f32(&[values.len()], values)?;
        files.report(&[(name, &output)], encoder.device().backend, encoder.mode(), as_json)
    }
}
