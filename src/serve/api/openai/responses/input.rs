//! Turns input items into chat messages.
//!
//! An agent resends every item that it has ever received, from any provider. So an item of an
//! unknown type becomes a note to the model, and is never refused.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::Image;
use crate::serve::api::content::{self, text};
use crate::serve::api::openai::envelope::serialized;
use crate::serve::api::openai::request::tool_call;
use crate::serve::api::openai::responses::store::ResponseStore;
use crate::serve::api::openai::responses::tools::qualified_name;
use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::request::fields::JsonFields;
use crate::serve::request::json::replace_lone_surrogates;
use crate::serve::request::limits::{self, MAX_TEXT_BYTES, MAX_TOOLS};

/// What the model reads in place of an item that the store has dropped.
const FORGOTTEN: &str = "[an earlier item left out: it is no longer stored]";

/// A conversation without its instructions, which a later request does not inherit.
#[derive(Default, Serialize, Deserialize)]
pub struct History {
    /// Messages in chat's form.
    pub messages: Vec<Value>,
    /// The tools that items have added to those of the request.
    pub loaded_tools: Vec<Value>,
    /// The images whose markers the messages hold. The store keeps them apart.
    #[serde(skip)]
    pub images: Vec<Image>,
}

impl History {
    /// Reads `input`, after the conversation that `previous_response_id` names.
    pub fn read(fields: &mut JsonFields, store: &ResponseStore) -> Result<Self> {
        let mut history = match fields.take::<String>("previous_response_id")? {
            Some(id) => Self::after(&id, store)?,
            None if fields.peek("input").is_null() => {
                return Err(fields.invalid("input", "this field is required"));
            }
            None => Self::default(),
        };
        match fields.peek("input") {
            Value::String(_) => history.push("user", text(fields, "input")?),
            Value::Array(_) | Value::Null => history.add_all(fields.objects("input")?, store)?,
            _ => return Err(fields.invalid("input", "expected a string, or a list of items")),
        }
        // A provider's tools never reach the prompt, so nothing else bounds them along a chain.
        let tool_bytes = serialized(&history.loaded_tools).get().len();
        limits::check("input", tool_bytes, MAX_TEXT_BYTES, "bytes of tools")?;
        Ok(history)
    }

    /// Returns the conversation of a stored response, with its output at the end.
    fn after(id: &str, store: &ResponseStore) -> Result<Self> {
        let previous = store.get(id).ok_or_else(|| {
            let problem = format!(
                "`{}` is not stored, or no longer; send the whole conversation as `input`",
                abbreviate(id)
            );
            ApiError::invalid("previous_response_id", problem)
                .with_code("previous_response_not_found")
        })?;
        let mut history: Self =
            serde_json::from_str(previous.history.get()).map_err(ApiError::internal)?;
        history.images.clone_from(&previous.images);
        previous.output.iter().try_for_each(|item| history.add_stored(item))?;
        Ok(history)
    }

    fn add_all(&mut self, items: Vec<JsonFields>, store: &ResponseStore) -> Result<()> {
        let mut referenced_bytes = 0;
        for mut item in items {
            if kind_of(&item) != "item_reference" {
                self.add(item)?;
                continue;
            }
            let id: String = item.require("id")?;
            match store.item(&id) {
                Some(stored) => {
                    referenced_bytes += stored.get().len();
                    limits::check_text("input", referenced_bytes)?;
                    self.add_stored(&stored)?;
                }
                // The model can do without its earlier reasoning, so that needs no note.
                None if id.starts_with("rs_") => {}
                None => self.add_to_reply("content", FORGOTTEN),
            }
        }
        Ok(())
    }

    fn add_stored(&mut self, item: &RawValue) -> Result<()> {
        let item = serde_json::from_str(item.get()).map_err(ApiError::internal)?;
        self.add(JsonFields::at("input".into(), item)?)
    }

    fn add(&mut self, mut item: JsonFields) -> Result<()> {
        let kind = kind_of(&item).to_owned();
        // The client runs a call that has a `call_id`. A provider has run the others.
        let has_call_id = item.peek("call_id").is_string();
        match kind.as_str() {
            "message" => self.add_message(item)?,
            // Some clients send a part of a message without the message around it.
            "input_text" | "text" => self.push("user", item.require("text")?),
            "output_text" => self.add_to_reply("content", &item.require::<String>("text")?),
            "refusal" => self.add_to_reply("content", &item.require::<String>("refusal")?),
            "reasoning" => self.add_to_reply("reasoning_content", &reasoning(&item)),
            "additional_tools" => self.load_tools(&mut item)?,
            "function_call" | "custom_tool_call" => self.add_call(&kind, item)?,
            "function_call_output" | "custom_tool_call_output" => self.add_result(item)?,
            _ if kind.ends_with("_call") && has_call_id => self.add_call(&kind, item)?,
            _ if kind.ends_with("_call") => self.add_to_reply("content", &content::note(&kind)),
            _ if kind.ends_with("_output") => self.add_result(item)?,
            _ if item.peek("content").is_null() => self.push("user", content::note(&kind)),
            _ => self.push("user", content::tool_result(&mut item)),
        }
        Ok(())
    }

    fn add_message(&mut self, mut item: JsonFields) -> Result<()> {
        let role: String = item.require("role")?;
        if role != "assistant" && item.peek("content").is_null() {
            return Err(item.invalid("content", "this field is required"));
        }
        let content = text(&mut item, "content")?;
        match role.as_str() {
            "assistant" => self.add_to_reply("content", &content),
            "system" | "developer" => self.push("system", content),
            "user" => self.push("user", content),
            _ => {
                let problem = format!("expected system, developer, user or assistant, not {role}");
                return Err(item.invalid("role", problem));
            }
        }
        Ok(())
    }

    /// Adds a call. One to a tool that OpenAI defines, such as `shell_call`, is named by its type.
    fn add_call(&mut self, kind: &str, mut item: JsonFields) -> Result<()> {
        let name = item.take::<String>("name")?;
        let name = name.as_deref().unwrap_or(kind.trim_end_matches("_call"));
        let name = qualified_name(item.peek("namespace").as_str(), name);
        let input = item.value("input").map(|input| json!({"input": input}));
        let given = ["arguments", "action", "operation"].iter().find_map(|key| item.value(key));
        let arguments = given.filter(|given| given != "").or(input).map(|arguments| {
            let mut json = arguments.as_str().map_or_else(|| arguments.to_string(), String::from);
            replace_lone_surrogates(&mut json);
            Value::String(json)
        });
        let call = tool_call(item.take("call_id")?, Some(name), arguments);
        match &mut self.reply()["tool_calls"] {
            Value::Array(calls) => {
                limits::check("input", calls.len() + 1, MAX_TOOLS, "tool calls in a row")?;
                calls.push(call);
            }
            absent => *absent = json!([call]),
        }
        Ok(())
    }

    /// Adds the output of a call. That of a search for tools is the tools that it has found.
    fn add_result(&mut self, mut item: JsonFields) -> Result<()> {
        let found = item.peek("tools").as_array();
        let names = found.map(|tools| tools.iter().map(|tool| tool["name"].clone()).collect());
        self.load_tools(&mut item)?;
        let output = item.value("output").or(names).unwrap_or_default();
        item.values.insert("content".into(), output);
        let mut result = json!({"role": "tool", "content": content::tool_result(&mut item)});
        if let Some(id) = item.take::<String>("call_id")? {
            result["tool_call_id"] = id.into();
        }
        self.messages.push(result);
        Ok(())
    }

    fn load_tools(&mut self, item: &mut JsonFields) -> Result<()> {
        self.loaded_tools.extend(item.take::<Vec<Value>>("tools")?.unwrap_or_default());
        Ok(())
    }

    fn push(&mut self, role: &str, content: String) {
        self.messages.push(json!({"role": role, "content": content}));
    }

    /// Returns the assistant's message at the end. Its reasoning, its text and each of its calls
    /// are separate items, but templates expect them in one message.
    fn reply(&mut self) -> &mut Value {
        if self.messages.last().is_none_or(|last| last["role"] != "assistant") {
            self.push("assistant", String::new());
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    /// Appends text to a field of the assistant's message, on a line of its own.
    fn add_to_reply(&mut self, key: &str, more: &str) {
        if more.is_empty() {
            return;
        }
        match &mut self.reply()[key] {
            Value::String(text) if !text.is_empty() => {
                if !text.ends_with('\n') && !more.starts_with('\n') {
                    text.push('\n');
                }
                text.push_str(more);
            }
            empty => *empty = more.into(),
        }
    }
}

/// Returns an item's type, which a message and a reference may leave out.
fn kind_of(item: &JsonFields) -> &str {
    let is_reference = item.peek("role").is_null() && item.peek("id").is_string();
    item.peek("type").as_str().unwrap_or(if is_reference { "item_reference" } else { "message" })
}

/// Returns the text of a reasoning item, or else its summary. An encrypted one has neither.
fn reasoning(item: &JsonFields) -> String {
    let texts = ["content", "summary"].map(|key| {
        let parts = item.peek(key).as_array().into_iter().flatten();
        parts.filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
    });
    texts.into_iter().find(|text| !text.is_empty()).unwrap_or_default()
}
