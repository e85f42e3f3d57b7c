//! `/v1/completions`: text or token ids, continued without a template.

use std::collections::BTreeMap;

use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};
use strata_models::ReplyPart;

use crate::serve::api::endpoint::Endpoint;
use crate::serve::api::openai::envelope::{Envelope, ResponseChoice, Serialized, serialized};
use crate::serve::error::Result;
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::ReplyDelta;
use crate::serve::generation::replies::TokenUsage;
use crate::serve::request::fields::{JsonFields, TextOrTokens};
use crate::serve::request::limits::MAX_TOP_LOGPROBS;

const OBJECT: &str = "text_completion";
/// The default of `max_tokens`, which OpenAI has on this route alone.
const DEFAULT_MAX_TOKENS: usize = 16;

/// The endpoint `/v1/completions`, with the state of one response.
pub struct Completions {
    envelope: Envelope,
    /// For each reply, what still has to go before its text.
    echoes: Vec<String>,
    /// For each reply, the characters of its tokens so far.
    offsets: Vec<usize>,
    has_logprobs: bool,
}

impl Endpoint for Completions {
    fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        model: String,
    ) -> Result<(GenerationParams, Self)> {
        let (mut params, envelope) = Envelope::read(fields, generator, "cmpl-", model)?;
        params.settings.max_new.get_or_insert(DEFAULT_MAX_TOKENS);
        params.logprobs =
            fields.integer("logprobs", 0..=MAX_TOP_LOGPROBS)?.map(|count| count as usize);
        fields.refuse_unless("response_format", &json!({"type": "text"}))?;
        fields.refuse_unless("tools", &Value::Null)?;
        let echoes_prompt = fields.flag("echo")?;
        let has_logprobs = params.logprobs.is_some();
        if echoes_prompt && (has_logprobs || params.choices_per_prompt > 1) {
            return Err(fields.invalid("echo", "it cannot go with `logprobs` or `n`"));
        }
        let prompts = fields.inputs("prompt")?;
        let mut echoes = Vec::new();
        generator.check_replies("prompt", prompts.len())?;
        generator.check_replies("n", prompts.len() * params.choices_per_prompt)?;
        for prompt in prompts {
            echoes.extend(echoes_prompt.then(|| {
                match (&prompt, generator.checkpoint.tokenizer()) {
                    (TextOrTokens::Text(text), _) => text.clone(),
                    (TextOrTokens::Tokens(ids), Some(tokenizer))
                        if ids.len() <= generator.context =>
                    {
                        tokenizer.decode(ids)
                    }
                    (TextOrTokens::Tokens(_), _) => String::new(),
                }
            }));
            generator.add_raw_prompt(&mut params, prompt)?;
        }
        generator.limit_response(&mut params, envelope.returns_token_ids)?;
        Ok((params, Self { envelope, echoes, offsets: Vec::new(), has_logprobs }))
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
        let mut text = self.echoes.get_mut(delta.index).map(std::mem::take).unwrap_or_default();
        for part in &delta.parts {
            if let ReplyPart::Text(more) = part {
                text += more;
            }
        }
        let logprobs = self.has_logprobs.then(|| self.logprobs(delta));
        self.envelope.choice(delta, "text", text.into(), logprobs)
    }

    fn logprobs(&mut self, delta: &ReplyDelta) -> Serialized {
        self.offsets.resize(self.offsets.len().max(delta.index + 1), 0);
        let envelope = &self.envelope;
        let offset = &mut self.offsets[delta.index];
        let mut tokens = vec![];
        let mut chosen = vec![];
        let mut top = vec![];
        let mut offsets = vec![];
        for (id, logprobs) in &delta.logprobs {
            let listed = logprobs.top.iter().copied().chain([(*id, logprobs.chosen)]);
            let named: Value = listed.map(|(id, logprob)| (envelope.name(id), logprob)).collect();
            top.push(serialized(&named));
            tokens.push(envelope.name(*id));
            chosen.push(logprobs.chosen);
            offsets.push(*offset);
            let starts_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
            *offset += envelope.bytes(*id).iter().filter(starts_character).count();
        }
        serialized(&BTreeMap::from([
            ("tokens", serialized(&tokens)),
            ("token_logprobs", serialized(&chosen)),
            ("top_logprobs", serialized(&top)),
            ("text_offset", serialized(&offsets)),
        ]))
    }
}
