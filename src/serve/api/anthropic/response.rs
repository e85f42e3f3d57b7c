//! Writes a reply as one of Anthropic's messages, or as the events of its stream.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_models::ReplyPart;

use crate::serve::api::anthropic::request::conversation;
use crate::serve::api::endpoint::Endpoint;
use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::{FinishReason, ReplyDelta};
use crate::serve::generation::replies::TokenUsage;
use crate::serve::ids::new_id;
use crate::serve::request::fields::JsonFields;

/// The endpoint `/v1/messages`, with the state of one response.
pub struct AnthropicMessages {
    model: String,
    /// A client that did not ask for thinking expects its first block to be the answer.
    shows_thinking: bool,
    blocks: usize,
    /// The type of the deltas of the block that is open.
    open: Option<&'static str>,
    end: Option<FinishReason>,
}

impl Endpoint for AnthropicMessages {
    fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        model: String,
    ) -> Result<(GenerationParams, Self)> {
        let mut params = generator.read_params(fields, "stop_sequences")?;
        let thinking = &fields.peek("thinking")["type"];
        let shows_thinking = thinking == "enabled" || thinking == "adaptive";
        generator.add_conversation(&mut params, conversation(fields, generator)?)?;
        Ok((params, Self { model, shows_thinking, blocks: 0, open: None, end: None }))
    }

    fn response(mut self, replies: Vec<ReplyDelta>, usage: TokenUsage) -> Response {
        let mut blocks = Vec::new();
        for ReplyDelta { parts, end, .. } in replies {
            let mut parts = self.shown(parts).into_iter().peekable();
            let mut has_calls = false;
            while let Some(part) = parts.next() {
                let mut block = block(&part);
                if let Some(ReplyPart::Arguments(json)) =
                    parts.next_if(|next| matches!(next, ReplyPart::Arguments(_)))
                {
                    // A call that is cut short or malformed has no input that could be acted on.
                    match serde_json::from_str(&json) {
                        Ok(input) => block["input"] = Value::Object(input),
                        Err(_) => block = json!({"type": "text", "text": json}),
                    }
                }
                has_calls |= block["type"] == "tool_use";
                blocks.push(block);
            }
            self.end = if end == Some(FinishReason::Calls) && !has_calls {
                Some(FinishReason::StopToken)
            } else {
                end
            };
        }
        Json(self.message(blocks, usage)).into_response()
    }

    fn first_events(&mut self, usage: TokenUsage) -> Vec<Event> {
        vec![event(json!({"type": "message_start", "message": self.message(Vec::new(), usage)}))]
    }

    fn delta_events(&mut self, delta: ReplyDelta) -> Vec<Event> {
        let mut events = Vec::new();
        for part in self.shown(delta.parts) {
            let (kind, key, text, empty) = match part {
                ReplyPart::Reasoning(text) => {
                    ("thinking_delta", "thinking", text, ReplyPart::Reasoning(String::new()))
                }
                ReplyPart::Text(text) => {
                    ("text_delta", "text", text, ReplyPart::Text(String::new()))
                }
                ReplyPart::Call(name) => {
                    events.extend(self.close_block());
                    ("input_json_delta", "partial_json", String::new(), ReplyPart::Call(name))
                }
                ReplyPart::Arguments(text) => {
                    ("input_json_delta", "partial_json", text, ReplyPart::Call(String::new()))
                }
            };
            if self.open != Some(kind) {
                events.extend(self.close_block());
                events.push(self.of_block("content_block_start", "content_block", block(&empty)));
                self.open = Some(kind);
            }
            events.push(self.of_block(
                "content_block_delta",
                "delta",
                json!({"type": kind, key: text}),
            ));
        }
        self.end = delta.end;
        events
    }

    fn last_events(&mut self, usage: TokenUsage) -> Vec<Event> {
        let (reason, sequence) = self.stop();
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        let last = json!({"type": "message_delta", "delta": delta, "usage": counts(usage)});
        let last = [last, json!({"type": "message_stop"})].map(event);
        self.close_block().into_iter().chain(last).collect()
    }

    fn error_events(&mut self, error: &ApiError) -> Vec<Event> {
        vec![event(error.for_anthropic())]
    }

    fn keep_alive() -> Event {
        event(json!({"type": "ping"}))
    }
}

impl AnthropicMessages {
    /// Drops the reasoning, unless the client has asked for it.
    fn shown(&self, mut parts: Vec<ReplyPart>) -> Vec<ReplyPart> {
        parts.retain(|part| self.shows_thinking || !matches!(part, ReplyPart::Reasoning(_)));
        parts
    }

    fn message(&self, content: Vec<Value>, usage: TokenUsage) -> Value {
        let (reason, sequence) = self.stop();
        json!({
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": counts(usage),
        })
    }

    /// Returns the response's `stop_reason` and `stop_sequence`.
    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.end {
            None => (None, None),
            Some(FinishReason::StopToken) => (Some("end_turn"), None),
            Some(FinishReason::StopString(string)) => (Some("stop_sequence"), Some(string)),
            Some(FinishReason::Calls) => (Some("tool_use"), None),
            Some(FinishReason::Length) => (Some("max_tokens"), None),
        }
    }

    fn of_block(&self, kind: &str, key: &str, value: Value) -> Event {
        event(json!({"type": kind, "index": self.blocks, key: value}))
    }

    fn close_block(&mut self) -> Option<Event> {
        self.open.take()?;
        self.blocks += 1;
        Some(event(json!({"type": "content_block_stop", "index": self.blocks - 1})))
    }
}

fn block(part: &ReplyPart) -> Value {
    match part {
        ReplyPart::Reasoning(text) => {
            json!({"type": "thinking", "thinking": text, "signature": ""})
        }
        ReplyPart::Text(text) | ReplyPart::Arguments(text) => json!({"type": "text", "text": text}),
        ReplyPart::Call(name) => {
            json!({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}})
        }
    }
}

fn counts(TokenUsage { prompt, reused, generated }: TokenUsage) -> Value {
    json!({
        "input_tokens": prompt.saturating_sub(reused),
        "cache_read_input_tokens": reused,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    })
}

fn event(data: Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
