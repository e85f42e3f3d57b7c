//! One response: what its request asks for, its body, and the events of its stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};

use crate::Image;
use crate::serve::api::content;
use crate::serve::api::endpoint::Endpoint;
use crate::serve::api::openai::envelope::{Serialized, refuse_unsupported, serialized};
use crate::serve::api::openai::request;
use crate::serve::api::openai::responses::input::History;
use crate::serve::api::openai::responses::output::Output;
use crate::serve::api::openai::responses::store::{RESPONSE_PREFIX, ResponseStore, StoredResponse};
use crate::serve::api::openai::responses::tools::ClientTools;
use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::{FinishReason, ReplyDelta};
use crate::serve::generation::replies::TokenUsage;
use crate::serve::ids::{new_id, unix_time};
use crate::serve::request::fields::JsonFields;
use crate::serve::request::images;
use crate::serve::request::limits::{self, MAX_TEXT_BYTES};

/// Fields that agents send with every request, and that leave the reply as it is.
const WITHOUT_EFFECT: [&str; 6] = [
    "include",
    "client_metadata",
    "stream_options",
    "prompt_cache_options",
    "max_tool_calls",
    "truncation",
];

/// The fields of a response. They are kept as text, which is much smaller than a `Value`.
type Body = BTreeMap<String, Serialized>;

/// The endpoint `/v1/responses`, with the state of one response.
pub struct Responses {
    id: String,
    body: Body,
    output: Output,
    /// The store, the conversation so far and its images, unless the request has `store: false`.
    to_store: Option<(Arc<ResponseStore>, Serialized, Vec<Image>)>,
    reasoning_tokens: usize,
    is_cut: bool,
    events_sent: usize,
}

impl Endpoint for Responses {
    /// Reads all but the conversation, which [`Responses::read_conversation`] adds.
    fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        model: String,
    ) -> Result<(GenerationParams, Self)> {
        let body = repeated_fields(fields)?;
        refuse_unsupported_here(fields)?;
        let mut params = generator.read_params(fields, "stop")?;
        if let Some(most) = fields.integer("max_output_tokens", 1..=i32::MAX)? {
            params.settings.max_new = Some(most as usize);
        }
        WITHOUT_EFFECT.iter().for_each(|key| _ = fields.value(key));
        let id = new_id(RESPONSE_PREFIX);
        let mut response = Self {
            id: id.clone(),
            body,
            output: Output::new(id.clone()),
            to_store: None,
            reasoning_tokens: 0,
            is_cut: false,
            events_sent: 0,
        };
        response.set(json!({
            "id": id, "object": "response", "created_at": unix_time(), "model": model,
            "status": "in_progress", "output": [],
            "error": null, "incomplete_details": null, "usage": null,
        }));
        Ok((params, response))
    }

    fn response(mut self, replies: Vec<ReplyDelta>, usage: TokenUsage) -> Response {
        replies.into_iter().for_each(|reply| self.add(reply));
        self.finish(usage);
        Json(self.body).into_response()
    }

    fn first_events(&mut self, _: TokenUsage) -> Vec<Event> {
        vec![self.status_event("created"), self.status_event("in_progress")]
    }

    fn delta_events(&mut self, delta: ReplyDelta) -> Vec<Event> {
        self.add(delta);
        self.output_events()
    }

    fn last_events(&mut self, usage: TokenUsage) -> Vec<Event> {
        let status = self.finish(usage);
        let mut events = self.output_events();
        events.push(self.status_event(status));
        events
    }

    /// The SDKs raise an exception at the event `error`, and Codex acts on `response.failed`.
    fn error_events(&mut self, error: &ApiError) -> Vec<Event> {
        let ApiError { message, param, code, .. } = error;
        self.set(json!({
            "status": "failed", "output": self.output.items, "store": false,
            "error": {"code": code.unwrap_or("server_error"), "message": message},
        }));
        let event = json!({
            "type": "error", "code": code, "message": message, "param": param,
            "error": error.for_openai()["error"],
        });
        vec![self.numbered(event), self.status_event("failed")]
    }

    /// Codex gives up on a stream that has no events for five minutes, and a comment is no event.
    fn keep_alive() -> Event {
        Event::default().event("keepalive").data(r#"{"type":"keepalive"}"#)
    }
}

impl Responses {
    /// Reads the instructions, the input, the tools and the output format into the prompt.
    pub fn read_conversation(
        &mut self,
        fields: &mut JsonFields,
        generator: &Generator,
        params: &mut GenerationParams,
        store: Arc<ResponseStore>,
    ) -> Result<()> {
        let images = images::take(fields, "input", generator)?;
        content::refuse_new_attachment(fields, "input")?;
        let mut history = History::read(fields, &store)?;
        history.images.extend(images);
        self.output.tools = ClientTools::rewrite(fields, &history.loaded_tools)?;
        let mut conversation = request::conversation(fields, generator)?;
        let format = output_schema(fields.object("text")?.object("format")?)?;
        conversation.constraints.schema = format.or(conversation.constraints.schema);
        let instructions = content::text(fields, "instructions")?;
        if !instructions.is_empty() {
            conversation.chat.push("system", &instructions);
        }
        if fields.take("store")? != Some(false) {
            self.to_store = Some((store, serialized(&history), history.images.clone()));
        }
        conversation.chat.images.extend(history.images);
        conversation.chat.messages.extend(history.messages);
        generator.add_conversation(params, conversation).map_err(with_own_field_names)
    }

    fn add(&mut self, delta: ReplyDelta) {
        delta.parts.into_iter().for_each(|part| self.output.push(part));
        self.reasoning_tokens += delta.reasoning_tokens;
        self.is_cut |= delta.end == Some(FinishReason::Length);
    }

    /// Completes the body and stores it. Returns the response's status.
    fn finish(&mut self, usage: TokenUsage) -> &'static str {
        let status = if self.is_cut { "incomplete" } else { "completed" };
        self.output.close(status);
        self.set(json!({
            "status": status,
            "completed_at": (!self.is_cut).then(unix_time),
            "incomplete_details": self.is_cut.then(|| json!({"reason": "max_output_tokens"})),
            "output": self.output.items,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.reused, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": usage.prompt + usage.generated,
            },
        }));
        if let Some((store, history, images)) = self.to_store.take() {
            let output = self.output.items.iter().map(serialized).collect();
            let stored = StoredResponse { body: serialized(&self.body), history, images, output };
            let is_stored = store.insert(&self.id, stored);
            self.set(json!({"store": is_stored}));
        }
        status
    }

    /// Sets each of `fields` in the body.
    fn set(&mut self, fields: Value) {
        for (key, value) in fields.as_object().into_iter().flatten() {
            self.body.insert(key.clone(), serialized(value));
        }
    }

    fn output_events(&mut self) -> Vec<Event> {
        let events = std::mem::take(&mut self.output.events);
        events.into_iter().map(|event| self.numbered(event)).collect()
    }

    fn numbered(&mut self, mut event: Value) -> Event {
        event["sequence_number"] = self.next_number().into();
        Event::default().event(event["type"].as_str().unwrap_or_default()).data(event.to_string())
    }

    /// Makes an event that carries the whole response.
    fn status_event(&mut self, status: &str) -> Event {
        #[derive(Serialize)]
        struct StatusEvent<'a> {
            r#type: &'a str,
            sequence_number: usize,
            response: &'a Body,
        }
        let kind = format!("response.{status}");
        let sequence_number = self.next_number();
        let event = StatusEvent { r#type: &kind, sequence_number, response: &self.body };
        Event::default().event(&kind).data(serialized(&event).get())
    }

    fn next_number(&mut self) -> usize {
        self.events_sent += 1;
        self.events_sent - 1
    }
}

/// Returns the fields of the request that its response repeats, with defaults for absent ones.
fn repeated_fields(fields: &JsonFields) -> Result<Body> {
    let defaults = json!({
        "instructions": null, "previous_response_id": null, "store": true, "metadata": {},
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        "text": {"format": {"type": "text"}}, "reasoning": null,
        "temperature": null, "top_p": null, "max_output_tokens": null,
    });
    let mut body = Body::new();
    let mut bytes = 0;
    for (key, default) in defaults.as_object().into_iter().flatten() {
        let value = serialized(fields.values.get(key).unwrap_or(default));
        bytes += value.get().len();
        limits::check(key, bytes, MAX_TEXT_BYTES, "bytes with the other settings")?;
        body.insert(key.clone(), value);
    }
    Ok(body)
}

/// Refuses what would change the reply and is not implemented on this route.
fn refuse_unsupported_here(fields: &mut JsonFields) -> Result<()> {
    refuse_unsupported(fields)?;
    if !fields.peek("messages").is_null() {
        return Err(fields.invalid("messages", "this route takes the conversation as `input`"));
    }
    let include = fields.peek("include").as_array();
    if include.is_some_and(|names| names.contains(&"message.output_text.logprobs".into())) {
        let problem = "this route has no log-probabilities; use /v1/chat/completions";
        return Err(fields.invalid("include", problem).with_code("unsupported_parameter"));
    }
    let neutral = json!({
        "background": false, "conversation": null, "prompt": null, "top_logprobs": 0, "n": 1,
    });
    let mut neutral = neutral.as_object().into_iter().flatten();
    neutral.try_for_each(|(key, neutral)| fields.refuse_unless(key, neutral))
}

/// Reads `text.format`.
fn output_schema(mut format: JsonFields) -> Result<Option<Value>> {
    match format.take::<String>("type")?.as_deref() {
        None if format.values.is_empty() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") => request::schema(&mut format).map(Some),
        _ => Err(format.invalid("type", "expected text, json_object or json_schema")),
    }
}

/// Renames the field at fault in an error, from chat's name for it to this API's.
fn with_own_field_names(mut error: ApiError) -> ApiError {
    for (chat, own) in [("messages", "input"), ("response_format", "text.format")] {
        if let Some(param) = error.param.as_mut().filter(|param| param.starts_with(chat)) {
            param.replace_range(..chat.len(), own);
            error.message = error.message.replacen(chat, own, 1);
        }
    }
    error
}
