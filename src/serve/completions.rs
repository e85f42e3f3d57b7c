//! `/v1/completions`: text or token ids, continued without a template.

use std::collections::BTreeMap;

use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};
use strata_models::Piece;

use super::endpoint::Endpoint;
use super::error::Result;
use super::fields::{Fields, Input};
use super::job::{Generator, Job};
use super::limits::MAX_TOP_LOGPROBS;
use super::openai::{Choice, Envelope, Serialized, serialized};
use super::replies::{Delta, Usage};

const OBJECT: &str = "text_completion";
/// OpenAI's default on this route alone.
const USUAL_LENGTH: usize = 16;

pub struct Completions {
    envelope: Envelope,
    /// For each reply, what still has to go before its text.
    echoes: Vec<String>,
    /// For each reply, the characters of its tokens so far.
    offsets: Vec<usize>,
    has_logprobs: bool,
}

impl Endpoint for Completions {
    fn read(fields: &mut Fields, generator: &Generator, model: String) -> Result<(Job, Self)> {
        let (mut job, envelope) = Envelope::read(fields, generator, "cmpl-", model)?;
        job.settings.max_new.get_or_insert(USUAL_LENGTH);
        job.logprobs =
            fields.integer("logprobs", 0..=MAX_TOP_LOGPROBS)?.map(|count| count as usize);
        fields.refuse_unless("response_format", &json!({"type": "text"}))?;
        fields.refuse_unless("tools", &Value::Null)?;
        let (echoes_prompt, has_logprobs) = (fields.flag("echo")?, job.logprobs.is_some());
        if echoes_prompt && (has_logprobs || job.copies > 1) {
            return Err(fields.invalid("echo", "it cannot go with `logprobs` or `n`"));
        }
        let (prompts, mut echoes) = (fields.inputs("prompt")?, Vec::new());
        generator.check_replies(prompts.len() * job.copies)?;
        for prompt in prompts {
            echoes.extend(echoes_prompt.then(|| {
                match (&prompt, generator.checkpoint.tokenizer()) {
                    (Input::Text(text), _) => text.clone(),
                    (Input::Tokens(ids), Some(tokenizer)) if ids.len() <= generator.context => {
                        tokenizer.decode(ids)
                    }
                    (Input::Tokens(_), _) => String::new(),
                }
            }));
            generator.add_raw_prompt(&mut job, prompt)?;
        }
        generator.limit_response(&mut job, envelope.gives_ids)?;
        Ok((job, Self { envelope, echoes, offsets: Vec::new(), has_logprobs }))
    }

    fn whole(mut self, replies: Vec<Delta>, usage: Usage) -> Response {
        let choices = replies.iter().map(|reply| self.choice(reply)).collect();
        self.envelope.response(OBJECT, choices, usage)
    }

    fn opening(&mut self, _: Usage) -> Vec<Event> {
        Vec::new()
    }

    fn delta(&mut self, delta: Delta) -> Vec<Event> {
        let choice = self.choice(&delta);
        vec![self.envelope.chunk(OBJECT, choice)]
    }

    fn closing(&mut self, usage: Usage) -> Vec<Event> {
        self.envelope.closing(OBJECT, usage)
    }
}

impl Completions {
    fn choice(&mut self, delta: &Delta) -> Choice {
        let mut text = self.echoes.get_mut(delta.index).map(std::mem::take).unwrap_or_default();
        for piece in &delta.pieces {
            if let Piece::Text(more) = piece {
                text += more;
            }
        }
        let logprobs = self.has_logprobs.then(|| self.logprobs(delta));
        self.envelope.choice(delta, "text", text.into(), logprobs)
    }

    fn logprobs(&mut self, delta: &Delta) -> Serialized {
        self.offsets.resize(self.offsets.len().max(delta.index + 1), 0);
        let (envelope, offset) = (&self.envelope, &mut self.offsets[delta.index]);
        let (mut tokens, mut chosen, mut top, mut offsets) = (vec![], vec![], vec![], vec![]);
        for (id, logprobs) in &delta.scores {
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
