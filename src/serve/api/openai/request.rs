//! Reads the conversation of a request to `/v1/chat/completions`.

use std::collections::HashSet;

use serde_json::{Value, json};
use strata_models::{ReplyConstraints, ToolChoice};

use crate::serve::api::content::{self, text};
use crate::serve::api::openai::custom_tools::{self, name_of};
use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::generation::generator::Generator;
use crate::serve::request::conversation::Conversation;
use crate::serve::request::fields::JsonFields;
use crate::serve::request::images;
use crate::serve::request::json::replace_lone_surrogates;
use crate::serve::request::limits::MAX_TOOLS;
use crate::{Chat, Reasoning};

/// Reads the messages, the tools and the response format.
pub fn conversation(fields: &mut JsonFields, generator: &Generator) -> Result<Conversation> {
    let images = images::take(fields, "messages", generator)?;
    content::refuse_new_attachment(fields, "messages")?;
    let messages = fields.objects("messages")?.into_iter().map(message);
    let messages: Vec<Value> = messages.collect::<Result<_>>()?;
    let (mut tools, left_out) = tools(fields)?;
    let constraints = ReplyConstraints {
        choice: tool_choice(fields, &mut tools)?,
        single_call: fields.take("parallel_tool_calls")? == Some(false),
        schema: response_format(fields)?,
    };
    check_choice(&constraints.choice, &tools, &left_out)?;
    let mut variables = fields.object("chat_template_kwargs")?.values;
    for key in ["add_generation_prompt", "enable_thinking"] {
        variables.extend(fields.take::<bool>(key)?.map(|flag| (key.into(), flag.into())));
    }
    let continues_last_message = fields.flag("continue_final_message")?;
    let chat = Chat { messages, tools, reasoning: reasoning(fields)?, variables, images };
    Ok(Conversation { chat, continues_last_message, constraints })
}

/// Reads the tools that the client runs, as functions, and returns the types of the others. A tool
/// that runs on OpenAI's servers, such as `web_search`, is not refused but left out, since agents
/// list such tools with every request.
fn tools(fields: &mut JsonFields) -> Result<(Vec<Value>, Vec<String>)> {
    fields.check_len("tools", MAX_TOOLS)?;
    let mut functions = Vec::new();
    let mut left_out = Vec::new();
    for (index, tool) in fields.take::<Vec<Value>>("tools")?.into_iter().flatten().enumerate() {
        if tool["function"].is_object() {
            functions.push(tool);
        } else if let Some(function) = custom_tools::as_function(&tool) {
            functions.push(function);
        } else if let Some(kind) = tool["type"].as_str().filter(|&kind| kind != "function") {
            left_out.push(kind.to_owned());
        } else {
            let problem = r#"expected {"type": "function", "function": {...}}"#;
            return Err(fields.invalid(&format!("tools[{index}]"), problem));
        }
    }
    Ok((functions, left_out))
}

/// Refuses a choice that only a tool in `left_out` could meet.
pub fn check_choice(choice: &ToolChoice, tools: &[Value], left_out: &[String]) -> Result<()> {
    let is_offered = |name: &str| tools.iter().any(|tool| name_of(tool) == Some(name));
    let forced = match choice {
        ToolChoice::Named(name) if !is_offered(name) => left_out.iter().find(|x| *x == name),
        ToolChoice::Required if tools.is_empty() => left_out.first(),
        _ => None,
    };
    forced.map_or(Ok(()), |name| Err(provider_tool_error(name)))
}

fn provider_tool_error(name: &str) -> ApiError {
    let problem = format!(
        "`{}` is a provider's own tool, which this server does not have; choose a tool that the \
         client runs, or `auto`",
        abbreviate(name)
    );
    ApiError::invalid("tool_choice", problem)
}

fn message(mut fields: JsonFields) -> Result<Value> {
    let role = match fields.require::<String>("role")?.as_str() {
        "developer" => "system".to_owned(),
        "function" => "tool".to_owned(),
        role @ ("system" | "user" | "assistant" | "tool") => role.to_owned(),
        role => {
            let problem =
                format!("expected system, developer, user, assistant or tool, not {role}");
            return Err(fields.invalid("role", problem));
        }
    };
    let content = match role.as_str() {
        "tool" => content::tool_result(&mut fields),
        "assistant" if fields.peek("content").is_null() => text(&mut fields, "refusal")?,
        _ if fields.peek("content").is_null() => {
            return Err(fields.invalid("content", "this field is required"));
        }
        _ => text(&mut fields, "content")?,
    };
    let mut message = json!({"role": role, "content": content});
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
    set_calls(&mut message, calls(&mut fields)?);
    Ok(message)
}

/// Takes the calls of a message, including those in the forms that other servers have written.
fn calls(message: &mut JsonFields) -> Result<Vec<Value>> {
    let read = |id, mut function: JsonFields| {
        let mut arguments = function.value("arguments").filter(|arguments| arguments != "");
        if let Some(Value::String(json)) = &mut arguments {
            replace_lone_surrogates(json);
        }
        let input = function.value("input").map(|input| json!({"input": input}));
        Ok(tool_call(id, function.take("name")?, arguments.or(input)))
    };
    message.check_len("tool_calls", MAX_TOOLS)?;
    let mut calls = Vec::new();
    for mut call in message.objects("tool_calls")? {
        let key = if call.peek("type") == "custom" { "custom" } else { "function" };
        calls.push(read(call.take("id")?, call.object(key)?));
    }
    if message.peek("function_call").is_object() {
        calls.push(read(None, message.object("function_call")?));
    }
    calls.into_iter().collect()
}

/// Makes a tool call in OpenAI's form. A call whose stream broke off may have been stored without
/// its name or its arguments.
pub fn tool_call(id: Option<String>, name: Option<String>, arguments: Option<Value>) -> Value {
    let name = name.unwrap_or_default();
    let arguments = arguments.unwrap_or_else(|| json!({}));
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// Sets `tool_calls` only if there are any, since templates take the mere presence of the key for a
/// call.
pub fn set_calls(message: &mut Value, calls: Vec<Value>) {
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
}

/// Reads `tool_choice`, and leaves in `tools` only those that the model may see.
fn tool_choice(fields: &mut JsonFields, tools: &mut Vec<Value>) -> Result<ToolChoice> {
    let choice = fields.value("tool_choice").unwrap_or_else(|| "auto".into());
    if let Some(name) = name_of(&choice) {
        return Ok(ToolChoice::Named(name.into()));
    }
    let known = ["function", "custom", "allowed_tools", "auto", "none", "required", "any", "tool"];
    if let Some(kind) = choice["type"].as_str().filter(|kind| !known.contains(kind)) {
        return Err(provider_tool_error(kind));
    }
    let mut mode = &choice;
    if let Some(allowed) = choice["allowed_tools"]["tools"].as_array() {
        let names: HashSet<_> = allowed.iter().map(name_of).collect();
        tools.retain(|tool| names.contains(&name_of(tool)));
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

fn response_format(fields: &mut JsonFields) -> Result<Option<Value>> {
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

pub fn schema(fields: &mut JsonFields) -> Result<Value> {
    fields.require("schema").map(Value::Object)
}

/// Reads the reasoning effort from OpenAI's field, from OpenRouter's, or from the `thinking` of GLM
/// and DeepSeek. Their clients may still send an effort when that is disabled.
fn reasoning(fields: &mut JsonFields) -> Result<Option<Reasoning>> {
    let mut nested = fields.object("reasoning")?;
    let thinks = match fields.peek("thinking") {
        Value::Object(_) => is_thinking_on(&mut fields.object("thinking")?)?,
        _ => None,
    };
    let enabled = nested.take("enabled")?.or(thinks);
    let switched = enabled.map(|is_on| if is_on { Reasoning::Medium } else { Reasoning::Off });
    let level = effort(fields, "reasoning_effort")?.or(effort(&mut nested, "effort")?);
    Ok(if thinks == Some(false) { Some(Reasoning::Off) } else { level.or(switched) })
}

/// Reads the `type` of the object `thinking`.
pub fn is_thinking_on(thinking: &mut JsonFields) -> Result<Option<bool>> {
    match thinking.take::<String>("type")?.as_deref() {
        None => Ok(None),
        Some("disabled") => Ok(Some(false)),
        Some("enabled" | "adaptive") => Ok(Some(true)),
        Some(_) => Err(thinking.invalid("type", "expected enabled, adaptive or disabled")),
    }
}

pub fn effort(fields: &mut JsonFields, key: &str) -> Result<Option<Reasoning>> {
    Ok(Some(match fields.take::<String>(key)?.as_deref() {
        None => return Ok(None),
        Some("none" | "off") => Reasoning::Off,
        Some("minimal" | "low") => Reasoning::Low,
        Some("medium") => Reasoning::Medium,
        Some("high" | "xhigh" | "max") => Reasoning::High,
        Some(_) => return Err(fields.invalid(key, "expected none, low, medium or high")),
    }))
}
