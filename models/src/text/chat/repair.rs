//! Changes a conversation that the template has refused, until the template takes it.
//!
//! An agent sends its whole history and all of its tools with every request, so one refusal would
//! end the conversation.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::history::{
    RESULT, content, drop_broken_arguments, in_plain_text, paragraphs, result_as_text,
};
use super::jinja::RenderError;
use super::{Chat, ChatTemplate};
use crate::text::tokenizer::Tokenizer;
use crate::vision::EncodedPrompt;

/// The repairs, mildest first. Each is kept when the next is tried.
const REPAIRS: [fn(&mut Chat); 8] = [
    shorten_ids,
    orphan_results_to_text,
    start_with_user,
    alternate_roles,
    |chat| chat.messages.iter_mut().for_each(drop_broken_arguments),
    add_empty_reasoning,
    |chat| chat.tools.iter_mut().for_each(normalize_tool),
    calls_to_text,
];

/// Encodes the chat, after as few repairs as it takes. If none helps, the first error is returned.
pub(super) fn encode(
    template: &ChatTemplate,
    mut chat: Chat,
    tokenizer: &Tokenizer,
    continues_last_message: bool,
) -> Result<EncodedPrompt, RenderError> {
    let refusal = match template.try_encode(&chat, tokenizer, continues_last_message) {
        Err(failure) if failure.is_refusal => failure,
        outcome => return outcome,
    };
    for repair in REPAIRS {
        let before = chat.clone();
        repair(&mut chat);
        if chat.messages == before.messages && chat.tools == before.tools {
            continue;
        }
        match template.try_encode(&chat, tokenizer, continues_last_message) {
            Err(failure) if failure.is_refusal => {}
            outcome => return outcome,
        }
    }
    Err(refusal)
}

/// Numbers the calls with ids of nine letters and digits, since Mistral's templates take no others.
fn shorten_ids(chat: &mut Chat) {
    let mut numbers = HashMap::new();
    let mut shorten = |id: &mut Value| {
        let next = numbers.len();
        *id = format!("call{:05}", numbers.entry(id.to_string()).or_insert(next)).into();
    };
    for message in &mut chat.messages {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        calls.into_iter().flatten().filter_map(|call| call.get_mut("id")).for_each(&mut shorten);
        message.get_mut("tool_call_id").into_iter().for_each(&mut shorten);
    }
}

/// Gives a tool result as the user's text if the history has lost its call.
fn orphan_results_to_text(chat: &mut Chat) {
    let mut follows_call = false;
    for message in &mut chat.messages {
        if message["role"] != "tool" {
            follows_call = message["tool_calls"].is_array();
        } else if !follows_call {
            *message = result_as_text(message);
        }
    }
}

/// Makes the user speak first. Compaction may have removed that message.
pub(super) fn start_with_user(chat: &mut Chat) {
    let messages = &mut chat.messages;
    let index = messages.iter().take_while(|message| message["role"] == "system").count();
    let is_user = |first: &Value| first["role"] == "user" && !content(first).starts_with(RESULT);
    if !messages.is_empty() && !messages.get(index).is_some_and(is_user) {
        messages.insert(index, json!({"role": "user", "content": "Continue."}));
    }
}

/// Joins neighbours with the same role, and drops the empty replies of cancelled requests.
fn alternate_roles(chat: &mut Chat) {
    let count = chat.messages.len();
    for (index, mut message) in std::mem::take(&mut chat.messages).into_iter().enumerate() {
        let is_empty = content(&message).is_empty() && !message["tool_calls"].is_array();
        if is_empty && message["role"] == "assistant" && index + 1 < count {
            continue;
        }
        let joins = |last: &mut Value| {
            last["role"] == message["role"]
                && last["role"] != "tool"
                && !last["tool_calls"].is_array()
        };
        if let Some(mut last) = chat.messages.pop_if(joins) {
            for key in ["content", "reasoning_content"] {
                if last[key].is_string() {
                    let text = message[key].as_str().unwrap_or("");
                    message[key] = paragraphs(last[key].take(), text);
                }
            }
        }
        chat.messages.push(message);
    }
}

/// Gives empty reasoning to each of the assistant's messages that has none. Most clients do not
/// send reasoning back, and some templates require it.
pub(super) fn add_empty_reasoning(chat: &mut Chat) {
    for message in chat.messages.iter_mut().filter(|message| message["role"] == "assistant") {
        if ["reasoning_content", "thinking", "reasoning"].iter().all(|key| message[key].is_null()) {
            message["reasoning_content"] = "".into();
        }
    }
}

/// Gives every call and result as text, which leaves only the user and the assistant.
fn calls_to_text(chat: &mut Chat) {
    chat.messages = in_plain_text(std::mem::take(&mut chat.messages), &[]);
    alternate_roles(chat);
}

fn normalize_tool(tool: &mut Value) {
    let Some(function) = tool.get_mut("function").filter(|value| value.is_object()) else { return };
    normalize_description(function);
    function["parameters"]["type"] = "object".into();
    normalize_schema(&mut function["parameters"]);
}

fn normalize_description(object: &mut Value) {
    match &mut object["description"] {
        Value::String(_) => {}
        absent @ Value::Null => *absent = "".into(),
        other => *other = other.to_string().into(),
    }
}

/// Gives a schema the shape that templates assume when they write it out as a type. Only the
/// prompt shows the result: calls are still read and constrained by the schema as it was sent.
fn normalize_schema(schema: &mut Value) {
    if !schema.is_object() {
        *schema = json!({});
    }
    normalize_description(schema);
    if let Some(types) = schema.get_mut("type").and_then(Value::as_array_mut)
        && let Some(index) = types.iter().position(|name| name == "null")
    {
        types.remove(index);
        schema["nullable"] = true.into();
    }
    if schema["type"] == "object" && !schema["properties"].is_object() {
        schema["properties"] = json!({});
    }
    let Some(keywords) = schema.as_object_mut() else { return };
    let has_options = keywords.contains_key("enum") || keywords.contains_key("oneOf");
    keywords.retain(|keyword, value| match keyword.as_str() {
        "required" | "enum" | "oneOf" | "anyOf" | "allOf" => value.is_array(),
        "properties" => value.is_object(),
        _ => true,
    });
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            // The default among options is printed bare, by adding it to a string.
            ("default", value) if has_options && !value.is_string() => {
                *value = value.to_string().into();
            }
            ("properties", Value::Object(all)) => all.values_mut().for_each(normalize_schema),
            ("oneOf" | "anyOf" | "allOf" | "items", Value::Array(all)) => {
                all.iter_mut().for_each(normalize_schema);
            }
            ("items", items) => normalize_schema(items),
            _ => {}
        }
    }
}
