//! `/v1/chat/completions`.

use std::collections::{BTreeMap, HashSet};

use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};
use strata_models::ReplyPart;

use crate::serve::api::endpoint::Endpoint;
use crate::serve::api::openai::envelope::{Envelope, Serialized, serialized};
use crate::serve::api::openai::{custom_tools, request};
use crate::serve::error::Result;
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::ReplyDelta;
use crate::serve::generation::replies::TokenUsage;
use crate::serve::ids::new_id;
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::MAX_TOP_LOGPROBS;

const CHUNK: &str = "chat.completion.chunk";

/// The endpoint `/v1/chat/completions`, with the state of one response.
pub struct ChatCompletions {
    envelope: Envelope,
    /// The calls of each reply.
    calls: Vec<ReplyCalls>,
    custom_tools: HashSet<String>,
    has_logprobs: bool,
}

/// How far one reply has come in its calls.
#[derive(Clone, Default)]
struct ReplyCalls {
    begun: usize,
    /// The arguments so far of a call to a custom tool, whose input is sent once it is whole.
    custom_arguments: Option<String>,
}

impl Endpoint for ChatCompletions {
    fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        model: String,
    ) -> Result<(GenerationParams, Self)> {
        let (mut params, envelope) = Envelope::read(fields, generator, "chatcmpl-", model)?;
        fields.refuse_unless("echo", &false.into())?;
        let has_logprobs = fields.flag("logprobs")?;
        let others = fields.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0) as usize;
        if others > 0 && !has_logprobs {
            return Err(fields.invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        params.logprobs = has_logprobs.then_some(others);
        let custom_tools = custom_tools::names(fields.peek("tools"));
        generator.add_conversation(&mut params, request::conversation(fields, generator)?)?;
        generator.limit_response(&mut params, envelope.returns_token_ids)?;
        let calls = vec![ReplyCalls::default(); params.choices_per_prompt];
        Ok((params, Self { envelope, calls, custom_tools, has_logprobs }))
    }

    fn response(mut self, replies: Vec<ReplyDelta>, usage: TokenUsage) -> Response {
        let choice = |reply: &ReplyDelta| {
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
        self.envelope.response_to_one_prompt("chat.completion", choices, usage)
    }

    fn first_events(&mut self, _: TokenUsage) -> Vec<Event> {
        let first = |index| {
            let role = json!({"role": "assistant", "content": ""});
            let nothing = ReplyDelta { index, ..ReplyDelta::default() };
            self.envelope.chunk(CHUNK, self.envelope.choice(&nothing, "delta", role, None))
        };
        (0..self.calls.len()).map(first).collect()
    }

    fn delta_events(&mut self, delta: ReplyDelta) -> Vec<Event> {
        let is_silent = delta.parts.is_empty() && delta.logprobs.is_empty() && delta.end.is_none();
        if is_silent && !self.envelope.returns_token_ids {
            return Vec::new();
        }
        let message = self.message(&delta, json!({}));
        let choice = self.envelope.choice(&delta, "delta", message, self.logprobs(&delta));
        vec![self.envelope.chunk(CHUNK, choice)]
    }

    fn last_events(&mut self, usage: TokenUsage) -> Vec<Event> {
        self.envelope.last_events(CHUNK, usage)
    }
}

impl ChatCompletions {
    /// Returns `message` with the delta's parts added to it.
    fn message(&mut self, delta: &ReplyDelta, mut message: Value) -> Value {
        let mut calls = Vec::new();
        let state = &mut self.calls[delta.index];
        for part in &delta.parts {
            match part {
                ReplyPart::Reasoning(text) => append(&mut message["reasoning_content"], text),
                ReplyPart::Text(text) => append(&mut message["content"], text),
                ReplyPart::Call(name) => {
                    state.begin(&mut calls, name, self.custom_tools.contains(name))
                }
                ReplyPart::Arguments(text) => state.add_arguments(&mut calls, text),
            }
        }
        if delta.end.is_some() {
            state.finish(&mut calls);
        }
        request::set_calls(&mut message, calls);
        message
    }

    fn logprobs(&self, delta: &ReplyDelta) -> Option<Serialized> {
        let entry = |(id, logprob): (u32, f32)| {
            let name = self.envelope.name(id);
            let bytes = self.envelope.bytes(id);
            json!({"token": name, "logprob": logprob, "bytes": bytes})
        };
        let content = delta.logprobs.iter().map(|(id, logprobs)| {
            let mut chosen = entry((*id, logprobs.chosen));
            chosen["top_logprobs"] = logprobs.top.iter().copied().map(entry).collect();
            serialized(&chosen)
        });
        self.has_logprobs
            .then(|| serialized(&BTreeMap::from([("content", Vec::from_iter(content))])))
    }
}

impl ReplyCalls {
    fn begin(&mut self, calls: &mut Vec<Value>, name: &str, is_custom: bool) {
        self.finish(calls);
        let (kind, key) = if is_custom { ("custom", "input") } else { ("function", "arguments") };
        calls.push(json!({
            "index": self.begun,
            "id": new_id("call_"),
            "type": kind,
            kind: {"name": name, key: ""},
        }));
        self.begun += 1;
        self.custom_arguments = is_custom.then(String::new);
    }

    fn add_arguments(&mut self, calls: &mut Vec<Value>, text: &str) {
        match &mut self.custom_arguments {
            Some(arguments) => arguments.push_str(text),
            None => append(&mut self.current(calls)["function"]["arguments"], text),
        }
    }

    /// Adds the input of a call to a custom tool, if one is under way.
    fn finish(&mut self, calls: &mut Vec<Value>) {
        if let Some(arguments) = self.custom_arguments.take() {
            self.current(calls)["custom"]["input"] = custom_tools::input(&arguments).into();
        }
    }

    /// Returns the entry of `calls` for the last call, which an earlier delta may have begun.
    fn current<'a>(&self, calls: &'a mut Vec<Value>) -> &'a mut Value {
        if calls.is_empty() {
            calls.push(json!({"index": self.begun - 1}));
        }
        let last = calls.len() - 1;
        &mut calls[last]
    }
}

fn append(field: &mut Value, more: &str) {
    match field {
        Value::String(text) => text.push_str(more),
        _ => *field = more.into(),
    }
}
