//! Turns the parts of a reply into output items, and into the events that announce them.

use serde_json::{Value, json};
use strata_models::ReplyPart;

use crate::serve::api::openai::custom_tools;
use crate::serve::api::openai::responses::store::item_id;
use crate::serve::api::openai::responses::tools::{ClientTool, ClientTools};
use crate::serve::ids::new_id;

/// The kinds of item that a reply is made of.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    FunctionCall,
    CustomCall,
}

impl Kind {
    /// Returns how the types of the events about an item's text begin, and the text's key.
    fn text_names(self) -> (&'static str, &'static str) {
        match self {
            Self::Reasoning => ("reasoning_text", "text"),
            Self::Message => ("output_text", "text"),
            Self::FunctionCall => ("function_call_arguments", "arguments"),
            Self::CustomCall => ("custom_tool_call_input", "input"),
        }
    }

    /// Returns the content part that holds `text`. A call has none.
    fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(json!({"type": "output_text", "text": text, "annotations": []})),
            Self::FunctionCall | Self::CustomCall => None,
        }
    }
}

/// The item that the model is writing.
struct OpenItem {
    kind: Kind,
    index: usize,
    /// The item as it was announced, without its text.
    item: Value,
    text: String,
}

/// The output of one response.
pub struct Output {
    /// The items that are finished.
    pub items: Vec<Value>,
    /// The events that have not been sent yet. They have no sequence numbers.
    pub events: Vec<Value>,
    pub tools: ClientTools,
    response_id: String,
    open: Option<OpenItem>,
}

impl Output {
    pub fn new(response_id: String) -> Self {
        Self {
            items: Vec::new(),
            events: Vec::new(),
            tools: ClientTools::default(),
            response_id,
            open: None,
        }
    }

    pub fn push(&mut self, part: ReplyPart) {
        match part {
            ReplyPart::Reasoning(text) => self.add_prose(Kind::Reasoning, &text),
            ReplyPart::Text(text) => self.add_prose(Kind::Message, &text),
            ReplyPart::Call(name) => self.begin_call(self.tools.called(&name)),
            ReplyPart::Arguments(text) => self.add_text(&text),
        }
    }

    /// Finishes the open item, if there is one. `status` is `completed` or `incomplete`.
    pub fn close(&mut self, status: &str) {
        let Some(mut open) = self.open.take() else { return };
        // The input of a custom tool is inside JSON, so it is known only once that is whole.
        if open.kind == Kind::CustomCall {
            open.text = custom_tools::input(&open.text);
            self.events.push(open.text_event("delta", "delta", &open.text));
        }
        let (_, key) = open.kind.text_names();
        self.events.push(open.text_event("done", key, &open.text));
        match open.kind.part(&open.text) {
            Some(part) => {
                self.events.push(open.event("content_part.done", "part", part.clone()));
                open.item["content"] = json!([part]);
            }
            None => open.item[key] = open.text.as_str().into(),
        }
        open.item["status"] = status.into();
        self.events.push(open.item_event("done"));
        self.items.push(open.item);
    }

    fn add_prose(&mut self, kind: Kind, text: &str) {
        if !text.is_empty() && self.open.as_ref().is_none_or(|open| open.kind != kind) {
            let (prefix, item) = match kind {
                Kind::Reasoning => ("rs", json!({"type": "reasoning", "summary": []})),
                _ => ("msg", json!({"type": "message", "role": "assistant"})),
            };
            self.begin(kind, prefix, item);
        }
        self.add_text(text);
    }

    fn begin_call(&mut self, tool: ClientTool) {
        let (kind, prefix, type_name) = match tool.is_custom {
            true => (Kind::CustomCall, "ctc", "custom_tool_call"),
            false => (Kind::FunctionCall, "fc", "function_call"),
        };
        let mut item = json!({"type": type_name, "call_id": new_id("call_"), "name": tool.name});
        if let Some(namespace) = tool.namespace {
            item["namespace"] = namespace.into();
        }
        self.begin(kind, prefix, item);
    }

    fn begin(&mut self, kind: Kind, id_prefix: &str, mut item: Value) {
        self.close("completed");
        let index = self.items.len();
        let part = kind.part("");
        match part {
            Some(_) => item["content"] = json!([]),
            None => item[kind.text_names().1] = "".into(),
        }
        item["id"] = item_id(id_prefix, &self.response_id, index).into();
        item["status"] = "in_progress".into();
        let open = OpenItem { kind, index, item, text: String::new() };
        self.events.push(open.item_event("added"));
        self.events.extend(part.map(|part| open.event("content_part.added", "part", part)));
        self.open = Some(open);
    }

    fn add_text(&mut self, text: &str) {
        let Some(open) = self.open.as_mut().filter(|_| !text.is_empty()) else { return };
        open.text.push_str(text);
        if open.kind != Kind::CustomCall {
            self.events.push(open.text_event("delta", "delta", text));
        }
    }
}

impl OpenItem {
    fn item_event(&self, step: &str) -> Value {
        let kind = format!("response.output_item.{step}");
        json!({"type": kind, "output_index": self.index, "item": self.item})
    }

    fn text_event(&self, step: &str, key: &str, text: &str) -> Value {
        let (name, _) = self.kind.text_names();
        let mut event = self.event(&format!("{name}.{step}"), key, text.into());
        if self.kind == Kind::Message {
            event["logprobs"] = json!([]);
        }
        event
    }

    /// Makes an event about what is inside the item.
    fn event(&self, name: &str, key: &str, value: Value) -> Value {
        let mut event = json!({
            "type": format!("response.{name}"),
            "item_id": self.item["id"],
            "output_index": self.index,
            key: value,
        });
        if matches!(self.kind, Kind::Reasoning | Kind::Message) {
            event["content_index"] = 0.into();
        }
        event
    }
}
