//! `/v1/chat/completions`.

use std::collections::BTreeMap;

use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};
use strata_models::Piece;

use super::endpoint::Endpoint;
use super::error::Result;
use super::fields::Fields;
use super::job::{Generator, Job};
use super::limits::MAX_TOP_LOGPROBS;
use super::openai::{Envelope, Serialized, serialized};
use super::replies::{Delta, Usage};
use super::{messages, new_id};

const CHUNK: &str = "chat.completion.chunk";

pub struct ChatCompletions {
    envelope: Envelope,
    /// For each reply, how many calls it has begun.
    calls: Vec<usize>,
    has_logprobs: bool,
}

impl Endpoint for ChatCompletions {
    fn read(fields: &mut Fields, generator: &Generator, model: String) -> Result<(Job, Self)> {
        let (mut job, envelope) = Envelope::read(fields, generator, "chatcmpl-", model)?;
        fields.refuse_unless("echo", &false.into())?;
        let has_logprobs = fields.flag("logprobs")?;
        let others = fields.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0) as usize;
        if others > 0 && !has_logprobs {
            return Err(fields.invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        job.logprobs = has_logprobs.then_some(others);
        generator.add_conversation(&mut job, messages::conversation(fields)?)?;
        generator.limit_response(&mut job, envelope.gives_ids)?;
        let calls = vec![0; job.copies];
        Ok((job, Self { envelope, calls, has_logprobs }))
    }

    fn whole(mut self, replies: Vec<Delta>, usage: Usage) -> Response {
        let choice = |reply: &Delta| {
            let mut message = self.message(reply, json!({"role": "assistant", "content": null}));
            match message.get_mut("tool_calls").and_then(Value::as_array_mut) {
                Some(calls) => calls.iter_mut().flat_map(Value::as_object_mut).for_each(|call| {
                    call.shift_remove("index");
                }),
                None => append(&mut message["content"], ""),
            }
            self.envelope.choice(reply, "message", message, self.logprobs(reply))
        };
        let choices = replies.iter().map(choice).collect();
        self.envelope.response("chat.completion", choices, usage)
    }

    fn opening(&mut self, _: Usage) -> Vec<Event> {
        let first = |index| {
            let role = json!({"role": "assistant", "content": ""});
            let nothing = Delta { index, ..Delta::default() };
            self.envelope.chunk(CHUNK, self.envelope.choice(&nothing, "delta", role, None))
        };
        (0..self.calls.len()).map(first).collect()
    }

    fn delta(&mut self, delta: Delta) -> Vec<Event> {
        let is_silent = delta.pieces.is_empty() && delta.scores.is_empty() && delta.end.is_none();
        if is_silent && !self.envelope.gives_ids {
            return Vec::new();
        }
        let message = self.message(&delta, json!({}));
        let choice = self.envelope.choice(&delta, "delta", message, self.logprobs(&delta));
        vec![self.envelope.chunk(CHUNK, choice)]
    }

    fn closing(&mut self, usage: Usage) -> Vec<Event> {
        self.envelope.closing(CHUNK, usage)
    }
}

impl ChatCompletions {
    /// `message` with the pieces added to it.
    fn message(&mut self, delta: &Delta, mut message: Value) -> Value {
        let (mut calls, begun) = (Vec::new(), &mut self.calls[delta.index]);
        for piece in &delta.pieces {
            match piece {
                Piece::Reasoning(text) => append(&mut message["reasoning_content"], text),
                Piece::Text(text) => append(&mut message["content"], text),
                Piece::Call(name) => {
                    calls.push(json!({
                        "index": *begun,
                        "id": new_id("call_"),
                        "type": "function",
                        "function": {"name": name, "arguments": ""},
                    }));
                    *begun += 1;
                }
                Piece::Arguments(text) => match calls.last_mut() {
                    Some(call) => append(&mut call["function"]["arguments"], text),
                    None => {
                        calls.push(json!({"index": *begun - 1, "function": {"arguments": text}}))
                    }
                },
            }
        }
        messages::set_calls(&mut message, calls);
        message
    }

    fn logprobs(&self, delta: &Delta) -> Option<Serialized> {
        let entry = |(id, logprob): (u32, f32)| {
            let (name, bytes) = (self.envelope.name(id), self.envelope.bytes(id));
            json!({"token": name, "logprob": logprob, "bytes": bytes})
        };
        let content = delta.scores.iter().map(|(id, logprobs)| {
            let mut chosen = entry((*id, logprobs.chosen));
            chosen["top_logprobs"] = logprobs.top.iter().copied().map(entry).collect();
            serialized(&chosen)
        });
        self.has_logprobs
            .then(|| serialized(&BTreeMap::from([("content", Vec::from_iter(content))])))
    }
}

fn append(field: &mut Value, more: &str) {
    match field {
        Value::String(text) => text.push_str(more),
        _ => *field = more.into(),
    }
}
