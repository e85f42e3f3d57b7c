//! Reads the conversation of a request to `/v1/chat/completions`.

use serde_json::{Value, json};
use strata_models::{Demands, ToolChoice};

use super::error::Result;
use super::fields::Fields;
use super::job::Conversation;
use crate::{Chat, Reasoning};

pub fn conversation(fields: &mut Fields) -> Result<Conversation> {
    let messages = fields.objects("messages")?.into_iter().map(message);
    let messages: Vec<Value> = messages.collect::<Result<_>>()?;
    let mut tools: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    if let Some(index) = tools.iter().position(|tool| !tool["function"].is_object()) {
        let problem = r#"only {"type": "function", "function": {...}} is supported"#;
        return Err(fields.invalid(&format!("tools[{index}]"), problem));
    }
    let demands = Demands {
        choice: tool_choice(fields, &mut tools)?,
        single_call: fields.take("parallel_tool_calls")? == Some(false),
        schema: response_format(fields)?,
    };
    let mut variables = fields.object("chat_template_kwargs")?.values;
    for key in ["add_generation_prompt", "enable_thinking"] {
        variables.extend(fields.take::<bool>(key)?.map(|flag| (key.into(), flag.into())));
    }
    let is_unfinished = fields.flag("continue_final_message")?;
    let chat = Chat { messages, tools, reasoning: reasoning(fields)?, variables };
    Ok(Conversation { chat, is_unfinished, demands })
}

fn message(mut fields: Fields) -> Result<Value> {
    let role = match fields.require::<String>("role")?.as_str() {
        "developer" => "system".to_owned(),
        role @ ("system" | "user" | "assistant" | "tool") => role.to_owned(),
        role => {
            let problem =
                format!("expected system, developer, user, assistant or tool, not {role}");
            return Err(fields.invalid("role", problem));
        }
    };
    if role != "assistant" && fields.peek("content").is_null() {
        return Err(fields.invalid("content", "this field is required"));
    }
    ["function_call", "audio"].iter().try_for_each(|x| fields.refuse_unless(x, &Value::Null))?;
    let mut message = json!({"role": role, "content": text(&mut fields, "content")?});
    for key in ["name", "tool_call_id"] {
        if let Some(text) = fields.take::<String>(key)? {
            message[key] = text.into();
        }
    }
    for key in ["reasoning", "reasoning_content"] {
        if let Some(reasoning @ Value::String(_)) = fields.value(key) {
            message["reasoning_content"] = reasoning;
        }
    }
    let calls = fields.objects("tool_calls")?.into_iter().map(|mut call| {
        let mut function = call.object("function")?;
        let arguments = function.value("arguments").filter(|arguments| arguments != "");
        Ok(tool_call(call.take("id")?, function.require("name")?, arguments))
    });
    set_calls(&mut message, calls.collect::<Result<_>>()?);
    Ok(message)
}

pub fn tool_call(id: Option<String>, name: String, arguments: Option<Value>) -> Value {
    let function = json!({"name": name, "arguments": arguments.unwrap_or_else(|| json!({}))});
    json!({"id": id, "type": "function", "function": function})
}

/// Templates take the mere presence of the key for a call.
pub fn set_calls(message: &mut Value, calls: Vec<Value>) {
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
}

/// A string, or parts that are all text, with a line break between them.
pub fn text(fields: &mut Fields, key: &str) -> Result<String> {
    match fields.peek(key) {
        Value::Null | Value::String(_) => Ok(fields.take(key)?.unwrap_or_default()),
        Value::Array(_) => {
            let parts = fields.objects(key)?.into_iter().map(|mut part| text_of_part(&mut part));
            Ok(parts.collect::<Result<Vec<_>>>()?.join("\n"))
        }
        _ => Err(fields.invalid(key, "expected a string, or a list of parts")),
    }
}

pub fn text_of_part(part: &mut Fields) -> Result<String> {
    match part.require::<String>("type")?.as_str() {
        "text" | "input_text" | "output_text" => part.require("text"),
        "refusal" => part.require("refusal"),
        "tool_reference" => part.require("tool_name"),
        kind => {
            let problem = format!("this server takes only text, and no `{kind}`");
            Err(part.invalid("type", problem).with_code("unsupported_content"))
        }
    }
}

/// Leaves in `tools` those that the model may see.
fn tool_choice(fields: &mut Fields, tools: &mut Vec<Value>) -> Result<ToolChoice> {
    let choice = fields.value("tool_choice").unwrap_or_else(|| "auto".into());
    if let Some(name) = choice["function"]["name"].as_str() {
        return Ok(ToolChoice::Named(name.into()));
    }
    let mut mode = &choice;
    if let Some(allowed) = choice["allowed_tools"]["tools"].as_array() {
        let is_same = |a: &Value, b: &Value| a["function"]["name"] == b["function"]["name"];
        tools.retain(|tool| allowed.iter().any(|other| is_same(tool, other)));
        mode = &choice["allowed_tools"]["mode"];
    }
    match mode.as_str() {
        Some("auto") => {}
        Some("none") => tools.clear(),
        Some("required" | "any") => return Ok(ToolChoice::Required),
        _ => {
            let named = r#"{"type": "function", "function": {"name": ...}}"#;
            let problem = format!(r#"expected "auto", "none", "required" or {named}"#);
            return Err(fields.invalid("tool_choice", problem));
        }
    }
    Ok(ToolChoice::Auto)
}

fn response_format(fields: &mut Fields) -> Result<Option<Value>> {
    let mut format = fields.object("response_format")?;
    if format.values.is_empty() {
        return Ok(None);
    }
    match format.require::<String>("type")?.as_str() {
        "text" => Ok(None),
        // llama.cpp's clients put a schema here.
        "json_object" => Ok(Some(format.value("schema").unwrap_or(json!({"type": "object"})))),
        "json_schema" => schema(&mut format.object("json_schema")?).map(Some),
        _ => Err(format.invalid("type", "expected text, json_object or json_schema")),
    }
}

pub fn schema(fields: &mut Fields) -> Result<Value> {
    fields.require("schema").map(Value::Object)
}

/// OpenAI's field, or OpenRouter's.
fn reasoning(fields: &mut Fields) -> Result<Option<Reasoning>> {
    let mut nested = fields.object("reasoning")?;
    let enabled = nested.take("enabled")?;
    let switched = enabled.map(|is_on| if is_on { Reasoning::Medium } else { Reasoning::Off });
    Ok(effort(fields, "reasoning_effort")?.or(effort(&mut nested, "effort")?).or(switched))
}

pub fn effort(fields: &mut Fields, key: &str) -> Result<Option<Reasoning>> {
    Ok(Some(match fields.take::<String>(key)?.as_deref() {
        None => return Ok(None),
        Some("none" | "off") => Reasoning::Off,
        Some("minimal" | "low") => Reasoning::Low,
        Some("medium") => Reasoning::Medium,
        Some("high" | "xhigh" | "max") => Reasoning::High,
        Some(_) => return Err(fields.invalid(key, "expected none, low, medium or high")),
    }))
}
