//! Reads the conversation of a request to `/v1/messages` into OpenAI's form.

use serde_json::{Value, json};
use strata_models::{ReplyConstraints, ToolChoice};

use crate::serve::api::content::{self, text};
use crate::serve::api::openai::request::{
    check_choice, effort, is_thinking_on, schema, set_calls, tool_call,
};
use crate::serve::error::Result;
use crate::serve::generation::generator::Generator;
use crate::serve::request::conversation::Conversation;
use crate::serve::request::fields::JsonFields;
use crate::serve::request::images;
use crate::serve::request::limits::{self, MAX_TOOLS};
use crate::{Chat, Reasoning};

/// The text with which Claude Code opens its system prompt. A hash follows it, which would defeat
/// prefix reuse.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Reads the system prompt, the messages, the tools and the output format.
pub fn conversation(fields: &mut JsonFields, generator: &Generator) -> Result<Conversation> {
    ["mcp_servers", "container"].iter().try_for_each(|x| fields.refuse_unless(x, &Value::Null))?;
    let images = images::take(fields, "messages", generator)?;
    content::refuse_new_attachment(fields, "messages")?;
    if let Some(Value::Array(blocks)) = fields.values.get_mut("system") {
        blocks
            .retain(|block| !block["text"].as_str().is_some_and(|x| x.starts_with(BILLING_HEADER)));
    }
    let mut chat = Chat { images, ..Chat::default() };
    let system = text(fields, "system")?;
    for message in fields.objects("messages")? {
        add_message(&mut chat.messages, message)?;
    }
    if !system.is_empty() && !chat.messages.is_empty() {
        chat.push("system", &system).messages.rotate_right(1);
    }
    fields.check_len("tools", MAX_TOOLS)?;
    let (own, others): (Vec<_>, _) = fields.objects("tools")?.into_iter().partition(is_client_tool);
    let left_out: Vec<_> =
        others.iter().filter_map(|tool| tool.peek("name").as_str()).map(String::from).collect();
    chat.tools = own.into_iter().map(tool).collect::<Result<_>>()?;
    chat.variables = fields.object("chat_template_kwargs")?.values;

    let mut output = fields.object("output_config")?;
    let reasoning = thinking(fields.object("thinking")?, effort(&mut output, "effort")?)?;
    chat.reasoning = reasoning.or(generator.defaults.reasoning).or(Some(Reasoning::Off));
    let mut constraints = tool_choice(fields.object("tool_choice")?, &mut chat.tools)?;
    check_choice(&constraints.choice, &chat.tools, &left_out)?;
    for mut format in [fields.object("output_format")?, output.object("format")?] {
        if !format.values.is_empty() {
            constraints.schema = Some(schema(&mut format)?);
        }
    }
    let is_begun = |last: &Value| last["role"] == "assistant" && last["tool_calls"].is_null();
    let continues_last_message = chat.messages.last().is_some_and(is_begun);
    Ok(Conversation { chat, continues_last_message, constraints })
}

/// Appends one message in OpenAI's form. Tool results, which are blocks of a user's message here,
/// become messages of their own.
fn add_message(messages: &mut Vec<Value>, mut fields: JsonFields) -> Result<()> {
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
    let mut message = json!({"role": role});
    let before = messages.len();
    let mut texts = Vec::new();
    let mut reasoning = Vec::<String>::new();
    let mut calls = Vec::new();
    for mut block in fields.objects("content")? {
        match block.peek("type").as_str().unwrap_or_default().to_owned().as_str() {
            "thinking" => reasoning.extend(block.take("thinking")?),
            "redacted_thinking" => {}
            "tool_use" => {
                calls.push(tool_call(block.take("id")?, block.take("name")?, block.value("input")))
            }
            "tool_result" => {
                let id: Option<String> = block.take("tool_use_id")?;
                let prefix = if block.flag("is_error")? { "Error: " } else { "" };
                let content = format!("{prefix}{}", content::tool_result(&mut block));
                messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
            }
            _ => texts.push(content::text_or_note(block)?),
        }
    }
    limits::check(fields.path("content"), calls.len(), MAX_TOOLS, "tool calls")?;
    if messages.len() == before || !texts.is_empty() {
        message["content"] = content::join(&texts).into();
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.join("\n").into();
        }
        set_calls(&mut message, calls);
        messages.push(message);
    }
    Ok(())
}

/// Returns whether the client runs this tool. A tool that Anthropic defines, such as its web
/// search, has a type of its own and no schema. Agents list such tools with every request, so they
/// are not refused, but left out.
fn is_client_tool(tool: &JsonFields) -> bool {
    tool.peek("type").as_str().is_none_or(|kind| kind == "custom")
        || !tool.peek("input_schema").is_null()
}

fn tool(mut fields: JsonFields) -> Result<Value> {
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

fn tool_choice(mut fields: JsonFields, tools: &mut Vec<Value>) -> Result<ReplyConstraints> {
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
    Ok(ReplyConstraints {
        choice,
        single_call: fields.flag("disable_parallel_tool_use")?,
        schema: None,
    })
}

/// Reads `thinking` as a reasoning effort, which follows from its budget unless `effort` is given.
fn thinking(mut fields: JsonFields, effort: Option<Reasoning>) -> Result<Option<Reasoning>> {
    let by_budget = match fields.integer("budget_tokens", 0..=i32::MAX)? {
        Some(..4096) => Reasoning::Low,
        Some(16384..) => Reasoning::High,
        _ => Reasoning::Medium,
    };
    let level = effort.unwrap_or(by_budget);
    Ok(is_thinking_on(&mut fields)?.map(|is_on| if is_on { level } else { Reasoning::Off }))
}
