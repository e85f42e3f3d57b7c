//! Anthropic's `/v1/messages`: its conversations in OpenAI's form, and our replies in its own.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_models::{Demands, Piece, ToolChoice};

use super::content::{self, text};
use super::endpoint::Endpoint;
use super::error::{Refusal, Result};
use super::fields::Fields;
use super::job::{Conversation, Generator, Job};
use super::limits::{self, MAX_TOOLS};
use super::messages::{effort, schema, set_calls, tool_call};
use super::new_id;
use super::replies::{Delta, End, Usage};
use crate::{Chat, Reasoning};

/// Claude Code opens its system prompt with this and a hash, which would defeat prefix reuse.
const BILLING_NOTE: &str = "x-anthropic-billing-header:";

pub fn conversation(fields: &mut Fields, generator: &Generator) -> Result<Conversation> {
    ["mcp_servers", "container"].iter().try_for_each(|x| fields.refuse_unless(x, &Value::Null))?;
    content::refuse_new_attachment(fields)?;
    if let Some(Value::Array(blocks)) = fields.values.get_mut("system") {
        blocks.retain(|block| !block["text"].as_str().is_some_and(|x| x.starts_with(BILLING_NOTE)));
    }
    let (mut chat, system) = (Chat::default(), text(fields, "system")?);
    for message in fields.objects("messages")? {
        add_message(&mut chat.messages, message)?;
    }
    if !system.is_empty() && !chat.messages.is_empty() {
        chat.push("system", &system).messages.rotate_right(1);
    }
    fields.check_len("tools", MAX_TOOLS)?;
    chat.tools = fields
        .objects("tools")?
        .into_iter()
        .filter(is_client_tool)
        .map(tool)
        .collect::<Result<_>>()?;
    chat.variables = fields.object("chat_template_kwargs")?.values;

    let mut output = fields.object("output_config")?;
    let reasoning = thinking(fields.object("thinking")?, effort(&mut output, "effort")?)?;
    chat.reasoning = reasoning.or(generator.defaults.reasoning).or(Some(Reasoning::Off));
    let mut demands = tool_choice(fields.object("tool_choice")?, &mut chat.tools)?;
    for mut format in [fields.object("output_format")?, output.object("format")?] {
        if !format.values.is_empty() {
            demands.schema = Some(schema(&mut format)?);
        }
    }
    let is_begun = |last: &Value| last["role"] == "assistant" && last["tool_calls"].is_null();
    let is_unfinished = chat.messages.last().is_some_and(is_begun);
    Ok(Conversation { chat, is_unfinished, demands })
}

/// The results of tools, which are blocks of a user's message here, become messages of their own.
fn add_message(messages: &mut Vec<Value>, mut fields: Fields) -> Result<()> {
    let role: String = fields.require("role")?;
    if !["user", "assistant", "system"].contains(&role.as_str()) {
        return Err(fields.invalid("role", "expected user or assistant"));
    }
    if !fields.peek("content").is_array() {
        if role != "assistant" && fields.peek("content").is_null() {
            return Err(fields.invalid("content", "this field is required"));
        }
        messages.push(json!({"role": role, "content": text(&mut fields, "content")?}));
        return Ok(());
    }
    let (mut message, before) = (json!({"role": role}), messages.len());
    let (mut texts, mut thoughts, mut calls) = (Vec::new(), Vec::<String>::new(), Vec::new());
    for mut block in fields.objects("content")? {
        match block.peek("type").as_str().unwrap_or_default().to_owned().as_str() {
            "thinking" => thoughts.extend(block.take("thinking")?),
            "redacted_thinking" => {}
            "tool_use" => {
                calls.push(tool_call(block.take("id")?, block.take("name")?, block.value("input")))
            }
            "tool_result" => {
                let id: Option<String> = block.take("tool_use_id")?;
                let mark = if block.flag("is_error")? { "Error: " } else { "" };
                let content = format!("{mark}{}", content::tool_result(&mut block));
                messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
            }
            _ => texts.push(content::text_or_note(block)?),
        }
    }
    limits::check(fields.path("content"), calls.len(), MAX_TOOLS, "tool calls")?;
    if messages.len() == before || !texts.is_empty() {
        message["content"] = texts.join("\n").into();
        if !thoughts.is_empty() {
            message["reasoning_content"] = thoughts.join("\n").into();
        }
        set_calls(&mut message, calls);
        messages.push(message);
    }
    Ok(())
}

/// A tool that Anthropic defines, such as its web search, has a type of its own and no schema.
/// Agents list such tools with every request, so they are not refused, but left out.
fn is_client_tool(tool: &Fields) -> bool {
    tool.peek("type").as_str().is_none_or(|kind| kind == "custom")
        || !tool.peek("input_schema").is_null()
}

fn tool(mut fields: Fields) -> Result<Value> {
    let mut function = json!({"name": fields.require::<String>("name")?});
    if let Some(description) = fields.take::<String>("description")? {
        function["description"] = description.into();
    }
    function["parameters"] = fields.require("input_schema")?;
    if fields.flag("strict")? {
        function["strict"] = true.into();
    }
    Ok(json!({"type": "function", "function": function}))
}

fn tool_choice(mut fields: Fields, tools: &mut Vec<Value>) -> Result<Demands> {
    let choice = match fields.take::<String>("type")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => {
            tools.clear();
            ToolChoice::Auto
        }
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(fields.require("name")?),
        Some(_) => return Err(fields.invalid("type", "expected auto, none, any or tool")),
    };
    Ok(Demands { choice, single_call: fields.flag("disable_parallel_tool_use")?, schema: None })
}

fn thinking(mut fields: Fields, effort: Option<Reasoning>) -> Result<Option<Reasoning>> {
    let by_budget = match fields.integer("budget_tokens", 0..=i32::MAX)? {
        Some(..4096) => Reasoning::Low,
        Some(16384..) => Reasoning::High,
        _ => Reasoning::Medium,
    };
    match fields.take::<String>("type")?.as_deref() {
        None => Ok(None),
        Some("disabled") => Ok(Some(Reasoning::Off)),
        Some("enabled" | "adaptive") => Ok(effort.or(Some(by_budget))),
        Some(_) => Err(fields.invalid("type", "expected enabled, adaptive or disabled")),
    }
}

pub struct Messages {
    model: String,
    /// A client that did not ask for thinking expects its first block to be the answer.
    shows_thinking: bool,
    blocks: usize,
    /// The type of the deltas of the block that is open.
    open: Option<&'static str>,
    end: Option<End>,
}

impl Endpoint for Messages {
    fn read(fields: &mut Fields, generator: &Generator, model: String) -> Result<(Job, Self)> {
        let mut job = generator.job(fields, "stop_sequences")?;
        let thinking = &fields.peek("thinking")["type"];
        let shows_thinking = thinking == "enabled" || thinking == "adaptive";
        generator.add_conversation(&mut job, conversation(fields, generator)?)?;
        Ok((job, Self { model, shows_thinking, blocks: 0, open: None, end: None }))
    }

    fn whole(mut self, replies: Vec<Delta>, usage: Usage) -> Response {
        let mut blocks = Vec::new();
        for Delta { pieces, end, .. } in replies {
            let (mut pieces, mut has_calls) = (self.shown(pieces).into_iter().peekable(), false);
            while let Some(piece) = pieces.next() {
                let mut block = block(&piece);
                if let Some(Piece::Arguments(json)) =
                    pieces.next_if(|next| matches!(next, Piece::Arguments(_)))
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
            self.end =
                if end == Some(End::Calls) && !has_calls { Some(End::StopToken) } else { end };
        }
        Json(self.message(blocks, usage)).into_response()
    }

    fn opening(&mut self, usage: Usage) -> Vec<Event> {
        vec![event(json!({"type": "message_start", "message": self.message(Vec::new(), usage)}))]
    }

    fn delta(&mut self, delta: Delta) -> Vec<Event> {
        let mut events = Vec::new();
        for piece in self.shown(delta.pieces) {
            let (kind, key, text, empty) = match piece {
                Piece::Reasoning(text) => {
                    ("thinking_delta", "thinking", text, Piece::Reasoning(String::new()))
                }
                Piece::Text(text) => ("text_delta", "text", text, Piece::Text(String::new())),
                Piece::Call(name) => {
                    events.extend(self.close_block());
                    ("input_json_delta", "partial_json", String::new(), Piece::Call(name))
                }
                Piece::Arguments(text) => {
                    ("input_json_delta", "partial_json", text, Piece::Call(String::new()))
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

    fn closing(&mut self, usage: Usage) -> Vec<Event> {
        let (reason, sequence) = self.stop();
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        let last = json!({"type": "message_delta", "delta": delta, "usage": counts(usage)});
        let last = [last, json!({"type": "message_stop"})].map(event);
        self.close_block().into_iter().chain(last).collect()
    }

    fn failure(refusal: &Refusal) -> Event {
        event(refusal.for_anthropic())
    }

    fn keep_alive() -> Event {
        event(json!({"type": "ping"}))
    }
}

impl Messages {
    fn shown(&self, mut pieces: Vec<Piece>) -> Vec<Piece> {
        pieces.retain(|piece| self.shows_thinking || !matches!(piece, Piece::Reasoning(_)));
        pieces
    }

    fn message(&self, content: Vec<Value>, usage: Usage) -> Value {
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

    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.end {
            None => (None, None),
            Some(End::StopToken) => (Some("end_turn"), None),
            Some(End::StopString(string)) => (Some("stop_sequence"), Some(string)),
            Some(End::Calls) => (Some("tool_use"), None),
            Some(End::Length) => (Some("max_tokens"), None),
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

fn block(piece: &Piece) -> Value {
    match piece {
        Piece::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Piece::Text(text) | Piece::Arguments(text) => json!({"type": "text", "text": text}),
        Piece::Call(name) => {
            json!({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}})
        }
    }
}

fn counts(Usage { prompt, reused, generated }: Usage) -> Value {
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
