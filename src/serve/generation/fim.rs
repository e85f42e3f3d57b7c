//! Adds fill-in-the-middle prompts to a request.

use strata_models::{FimFile, FimFormat};

use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::request::fields::TextOrTokens;
use crate::serve::request::limits;

/// A prompt that is cut to fit leaves the reply up to this fraction of the context.
const REPLY_DIVISOR: usize = 4;

impl Generator {
    /// Adds the prompt for what goes between `prefix` and `suffix`, which has to fit whole.
    pub fn add_fim_prompt(
        &self,
        params: &mut GenerationParams,
        prefix: &str,
        suffix: &str,
    ) -> Result<()> {
        let prompt = self.fim_format(params, "suffix")?.prompt(prefix, suffix);
        let prompt = prompt.map_err(|error| self.encoding_error("prompt", error))?;
        self.add_raw_prompt(params, TextOrTokens::Tokens(prompt))
    }

    /// Adds such a prompt with other files before it. Returns whether it had to be cut to fit.
    pub fn add_infill_prompt(
        &self,
        params: &mut GenerationParams,
        prefix: &str,
        suffix: &str,
        files: &[FimFile],
    ) -> Result<bool> {
        let file_bytes: usize = files.iter().map(|file| file.name.len() + file.text.len()).sum();
        limits::check_text("input_prefix", prefix.len() + suffix.len() + file_bytes)?;
        let reply = params.settings.max_new.unwrap_or(usize::MAX).min(self.context / REPLY_DIVISOR);
        let format = self.fim_format(params, "input_prefix")?;
        let prompt = format.prompt_within(prefix, suffix, files, self.context - reply);
        let (prompt, is_cut) =
            prompt.map_err(|error| self.encoding_error("input_prefix", error))?;
        self.add_raw_prompt(params, TextOrTokens::Tokens(prompt)).map(|()| is_cut)
    }

    /// Returns the model's format, and makes the tokens that end a middle end the replies.
    fn fim_format(&self, params: &mut GenerationParams, param: &str) -> Result<FimFormat> {
        let format = self.tokenizer.as_ref().and_then(FimFormat::of).ok_or_else(|| {
            let problem = "this model cannot fill in the middle: it has no FIM tokens, such as \
                           <|fim_prefix|>; use a code model, or continue the prefix alone";
            ApiError::invalid(param, problem).with_code("unsupported_parameter")
        })?;
        if params.settings.ignore_eos != Some(true) {
            let vocabulary = self.checkpoint.vocabulary() as u32;
            params.stop_tokens.extend(format.stop_tokens().filter(|&id| id < vocabulary));
            params.stop_tokens.sort_unstable();
            params.stop_tokens.dedup();
        }
        Ok(format)
    }
}
