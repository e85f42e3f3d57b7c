//! `/v1/completions`: text or token ids, continued without a template.

use axum::response::Response;
use axum::response::sse::Event;
use serde::Serialize;
use serde_json::{Map, Value, json};
use strata_engine::Logprobs;
use strata_models::ReplyPart;

use crate::serve::api::endpoint::Endpoint;
use crate::serve::api::openai::envelope::{Envelope, ResponseChoice, Serialized, serialized};
use crate::serve::error::Result;
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::ReplyDelta;
use crate::serve::generation::replies::TokenUsage;
use crate::serve::request::fields::{JsonFields, TextOrTokens};
use crate::serve::request::limits::{self, MAX_TOP_LOGPROBS};

const OBJECT: &str = "text_completion";
/// The default of `max_tokens`, which OpenAI has on this route alone.
const DEFAULT_MAX_TOKENS: usize = 16;

/// The endpoint `/v1/completions`, with the state of one response.
pub struct Completions {
    envelope: Envelope,
    /// For each reply, what still has to go before its text. It is empty without `echo`.
    echoes: Vec<String>,
    /// For each reply, the characters of its text so far.
    offsets: Vec<usize>,
    /// How many alternatives each token has, if log-probabilities are wanted.
    alternatives: Option<usize>,
}

/// The log-probabilities of a choice, with an item in each list for each token.
#[derive(Default, Serialize)]
struct ChoiceLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Serialized>>,
    text_offset: Vec<usize>,
}

impl Endpoint for Completions {
    fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        model: String,
    ) -> Result<(GenerationParams, Self)> {
        let suffix = fields.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty());
        let (mut params, envelope) = Envelope::read(fields, generator, "cmpl-", model)?;
        params.settings.max_new.get_or_insert(DEFAULT_MAX_TOKENS);
        params.logprobs =
            fields.integer("logprobs", 0..=MAX_TOP_LOGPROBS)?.map(|count| count as usize);
        fields.refuse_unless("response_format", &json!({"type": "text"}))?;
        fields.refuse_unless("tools", &Value::Null)?;
        let echoes_prompt = fields.flag("echo")?;
        if echoes_prompt && suffix.is_some() {
            return Err(fields.invalid("echo", "it cannot go with `suffix`"));
        }
        if echoes_prompt {
            params.prompt_logprobs = params.prompt_logprobs.max(params.logprobs);
        }
        let prompts = fields.inputs("prompt")?;
        generator.check_replies("prompt", prompts.len())?;
        generator.check_replies("n", prompts.len() * params.choices_per_prompt)?;
        limits::check_text("suffix", prompts.len() * suffix.as_ref().map_or(0, String::len))?;
        let mut echoes = Vec::new();
        for prompt in prompts {
            let echo = echoes_prompt.then(|| echo(&prompt, generator));
            match (prompt, &suffix) {
                (prompt, None) => generator.add_raw_prompt(&mut params, prompt)?,
                (TextOrTokens::Text(prefix), Some(suffix)) => {
                    generator.add_fim_prompt(&mut params, &prefix, suffix)?;
                }
                _ => return Err(fields.invalid("prompt", "with `suffix`, it has to be text")),
            }
            echoes.extend(echo.into_iter().flat_map(|echo| vec![echo; params.choices_per_prompt]));
        }
        generator.limit_response(&mut params, envelope.returns_token_ids)?;
        let offsets = vec![0; params.replies()];
        let alternatives = params.logprobs;
        Ok((params, Self { envelope, echoes, offsets, alternatives }))
    }

    fn response(mut self, replies: Vec<ReplyDelta>, usage: TokenUsage) -> Response {
        let choices = replies.iter().map(|reply| self.choice(reply)).collect();
        self.envelope.response(OBJECT, choices, usage)
    }

    fn first_events(&mut self, _: TokenUsage) -> Vec<Event> {
        Vec::new()
    }

    fn delta_events(&mut self, delta: ReplyDelta) -> Vec<Event> {
        let choice = self.choice(&delta);
        vec![self.envelope.chunk(OBJECT, choice)]
    }

    fn last_events(&mut self, usage: TokenUsage) -> Vec<Event> {
        self.envelope.last_events(OBJECT, usage)
    }
}

impl Completions {
    fn choice(&mut self, delta: &ReplyDelta) -> ResponseChoice {
        let echo = self.echoes.get_mut(delta.index).map(std::mem::take);
        let logprobs = self.alternatives.map(|_| self.logprobs(delta, echo.as_deref()));
        let mut text = echo.unwrap_or_default();
        for part in &delta.parts {
            if let ReplyPart::Text(more) = part {
                text += more;
            }
        }
        self.envelope.choice(delta, "text", text.into(), logprobs)
    }

    /// Lists the delta's tokens, after those of the prompt if it is echoed.
    fn logprobs(&mut self, delta: &ReplyDelta, echo: Option<&str>) -> Serialized {
        let mut listed = ChoiceLogprobs::default();
        let mut offset = self.offsets[delta.index];
        if let Some(echo) = echo {
            let mut rest = echo.as_bytes();
            for (id, logprobs) in &delta.prompt_logprobs {
                self.list(&mut listed, *id, logprobs.as_ref(), offset);
                // The text lacks what the tokenizer has added: BOS, or a space before a word.
                let bytes = self.envelope.bytes(*id);
                let forms = [bytes, bytes.strip_prefix(b" ").unwrap_or(bytes)];
                let shown =
                    forms.into_iter().find(|form| rest.starts_with(form)).unwrap_or_default();
                rest = &rest[shown.len()..];
                offset += characters(shown);
            }
            offset += characters(rest);
        }
        for (id, logprobs) in &delta.logprobs {
            self.list(&mut listed, *id, Some(logprobs), offset);
            offset += characters(self.envelope.bytes(*id));
        }
        self.offsets[delta.index] = offset;
        serialized(&listed)
    }

    /// Adds one token. Clients compare its number with the highest alternative to learn whether it
    /// was the likeliest, so both are written as `f64`.
    fn list(
        &self,
        listed: &mut ChoiceLogprobs,
        id: u32,
        logprobs: Option<&Logprobs>,
        offset: usize,
    ) {
        let named = |logprobs: &Logprobs| {
            let top = logprobs.top.iter().copied().take(self.alternatives.unwrap_or(0));
            let mut named = Map::new();
            for (id, logprob) in top.chain([(id, logprobs.chosen)]) {
                // Two tokens may have one text, which then shows the likelier.
                named.entry(self.envelope.name(id)).or_insert(f64::from(logprob).into());
            }
            serialized(&named)
        };
        listed.tokens.push(self.envelope.name(id));
        listed.token_logprobs.push(logprobs.map(|logprobs| logprobs.chosen.into()));
        listed.top_logprobs.push(logprobs.map(named));
        listed.text_offset.push(offset);
    }
}

/// Returns the text of a prompt, or nothing for token ids that will be refused.
fn echo(prompt: &TextOrTokens, generator: &Generator) -> String {
    match (prompt, generator.checkpoint.tokenizer()) {
        (TextOrTokens::Text(text), _) => text.clone(),
        (TextOrTokens::Tokens(ids), Some(tokenizer)) if ids.len() <= generator.context => {
            tokenizer.decode(ids)
        }
        (TextOrTokens::Tokens(_), _) => String::new(),
    }
}

/// Counts the characters that start in some bytes of UTF-8.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count()
}
