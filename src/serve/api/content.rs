//! Turns the content of a message, in either API, into the text that the model reads.
//!
//! An agent sends its whole history with every request, so one refused part would end its
//! conversation for good. A part that is not text therefore becomes a note to the model. If the
//! model sees, its images have already become text: see [`crate::serve::request::images`].

use serde_json::Value;
use strata_models::Image;

use crate::serve::error::{Result, abbreviate};
use crate::serve::request::fields::JsonFields;

/// Returns the index of the message that the user has just written. A request with tools has none,
/// because agents put their tools' images in a user's message, and join a refused message to the
/// next one.
pub fn newest_message(request: &JsonFields, key: &str) -> Option<usize> {
    let has_tools = request.peek("tools").as_array().is_some_and(|tools| !tools.is_empty());
    let (last, earlier) = request.peek(key).as_array()?.split_last()?;
    let loads_tools = earlier.iter().any(|item| item["type"] == "additional_tools");
    (!has_tools && !loads_tools && last["role"] == "user").then_some(earlier.len())
}

/// Refuses an image or a file in the [`newest_message`], since the reply would be about something
/// that the model has not seen.
pub fn refuse_new_attachment(request: &JsonFields, key: &str) -> Result<()> {
    let Some(newest) = newest_message(request, key) else { return Ok(()) };
    let parts = request.peek(key)[newest]["content"].as_array();
    for (index, part) in parts.into_iter().flatten().enumerate() {
        let kind = part["type"].as_str().unwrap_or("text");
        if kind != "tool_result" && text_of_part(part).is_none() && kind != "text" {
            let param = format!("{key}[{newest}].content[{index}].type");
            let problem = format!("this model takes no `{kind}`");
            return Err(request.invalid(&param, problem).with_code("unsupported_content"));
        }
    }
    Ok(())
}

/// Joins the texts of parts by line breaks. An image has none beside it, as in transformers.
pub fn join(parts: &[String]) -> String {
    let mut joined = parts.first().cloned().unwrap_or_default();
    for pair in parts.windows(2) {
        joined.extend((!pair.iter().any(|part| Image::is_marker(part))).then_some('\n'));
        joined += &pair[1];
    }
    joined
}

/// Takes a string, or a list of parts, which it [joins](join).
pub fn text(fields: &mut JsonFields, key: &str) -> Result<String> {
    match fields.peek(key) {
        Value::Null | Value::String(_) => Ok(fields.take(key)?.unwrap_or_default()),
        Value::Array(_) => {
            let parts = fields.objects(key)?.into_iter().filter(|part| !is_reasoning(part));
            Ok(join(&parts.map(text_or_note).collect::<Result<Vec<_>>>()?))
        }
        _ => Err(fields.invalid(key, "expected a string, or a list of parts")),
    }
}

/// Takes a tool's result. Clients pass on whatever a tool returned, so any JSON is accepted.
pub fn tool_result(fields: &mut JsonFields) -> String {
    let text = |value: &Value| match (value, value["type"].as_str()) {
        (Value::Null, _) => String::new(),
        (Value::String(text), _) => text.clone(),
        (_, Some(kind)) if is_attachment(kind, value) => {
            text_of_part(value).unwrap_or_else(|| note(kind))
        }
        _ => text_of_part(value).unwrap_or_else(|| value.to_string()),
    };
    match fields.value("content").unwrap_or_default() {
        Value::Array(parts) if parts.iter().all(|part| part["type"].is_string()) => {
            join(&Vec::from_iter(parts.iter().map(text)))
        }
        value => text(&value),
    }
}

/// Returns the text of a part, or a note that the part was left out.
pub fn text_or_note(mut part: JsonFields) -> Result<String> {
    let kind = part.take::<String>("type")?.unwrap_or_else(|| "text".into());
    if kind == "text" {
        return match part.take("text")? {
            Some(text) => Ok(text),
            None if part.values.keys().all(|key| key == "cache_control") => Ok(String::new()),
            None => Err(part.invalid("text", "this field is required")),
        };
    }
    part.values.insert("type".into(), kind.as_str().into());
    Ok(text_of_part(&part.values.into()).unwrap_or_else(|| note(&kind)))
}

/// Returns `None` for a part that holds no text, such as an image.
fn text_of_part(part: &Value) -> Option<String> {
    let text = match part["type"].as_str()? {
        "text" | "input_text" | "output_text" => &part["text"],
        "refusal" => &part["refusal"],
        "tool_reference" => &part["tool_name"],
        "resource" => &part["resource"]["text"],
        "compaction" | "search_result" | "mcp_tool_result" => &part["content"],
        "document" if part["source"]["type"] == "text" => &part["source"]["data"],
        "document" => &part["source"]["content"],
        _ => return None,
    };
    let Value::Array(parts) = text else { return text.as_str().map(str::to_owned) };
    let inner = |part: &Value| {
        text_of_part(part).unwrap_or_else(|| note(part["type"].as_str().unwrap_or_default()))
    };
    Some(join(&Vec::from_iter(parts.iter().map(inner))))
}

/// Tells an image or a file from a tool's own data that happens to have a `type`.
fn is_attachment(kind: &str, part: &Value) -> bool {
    let medium = kind.trim_start_matches("input_").trim_end_matches("_url");
    let payloads = [kind, "source", "data", "file_data", "image_url"];
    ["image", "audio", "video", "file", "document", "resource"].contains(&medium)
        && payloads.iter().any(|key| part.get(key).is_some())
}

/// Returns whether a part is reasoning, which some clients send back from another model.
fn is_reasoning(part: &JsonFields) -> bool {
    matches!(part.peek("type").as_str(), Some("thinking" | "redacted_thinking" | "reasoning"))
}

/// Returns what the model reads in place of something that is not text.
pub fn note(kind: &str) -> String {
    format!("[{} left out: this model reads only text]", abbreviate(kind))
}
