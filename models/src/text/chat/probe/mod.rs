//! Works out how a model writes its replies, by rendering sample replies with its template.
//!
//! A sample's reasoning, text, names, keys and values are words that no template has, so whatever
//! stands between them is markup. [`layout`] finds the markup of reasoning and text, and [`calls`]
//! that of tool calls. A form of call counts only if our parser reads another sample back from it.

mod calls;
mod layout;

use serde_json::{Value, json};

use super::markup::{CALL, FUNCTION, Markup, ToolCallFormat};
use super::pattern::{ID, NAME, between};
use super::{Chat, ChatTemplate};
use crate::text::tokenizer::Tokenizer;

const QUESTION: &str = "probe_question";
const REASONING: &str = "probe_reasoning";
const TEXT: &str = "probe_text";
const RESULT: &str = "probe_result";
const DESCRIPTION: &str = "probe_description";
const FUNCTIONS: [&str; 2] = ["probe_first", "probe_second"];
/// Mistral's templates take only ids of nine characters.
const IDS: [&str; 2] = ["probeidAA", "probeidBB"];

/// What a template shows of its model's replies.
pub(super) struct Findings {
    /// The format of its calls, or `None` if it has none that we can parse.
    pub call_format: Option<ToolCallFormat>,
    pub markup: Markup,
    /// Whether the template tells the model about the tools.
    pub lists_tools: bool,
}

/// Probes a template.
pub(super) fn examine(template: &ChatTemplate, tokenizer: &Tokenizer) -> Findings {
    let probe = Probe { template };
    let named = probe.format_in_source();
    if named == Some(ToolCallFormat::Harmony) {
        return Findings { call_format: named, markup: Markup::common(), lists_tools: true };
    }
    let mut layout = layout::Layout::new(&probe, tokenizer);
    let form = calls::find_form(&probe, &mut layout);
    let mut markup = layout.markup;
    let call_format = match &form {
        Some(form) => Some(calls::common_format(form).unwrap_or(ToolCallFormat::Probed)),
        None => named.filter(|&format| !probe.contradicts(format)),
    };
    let is_probed = call_format == Some(ToolCallFormat::Probed);
    markup.set_form(form, is_probed, tokenizer);
    let prompt = probe.render(&[], json!({"add_generation_prompt": true}));
    let lists_tools = !is_probed || prompt.is_some_and(|text| text.contains(FUNCTIONS[0]));
    Findings { call_format, markup, lists_tools }
}

/// Returns whether the template follows a call that has empty content with an empty turn of the
/// assistant, and whether null content removes just that turn. Most templates fail on null content,
/// or print it.
pub(super) fn needs_null_content(template: &ChatTemplate) -> bool {
    let question = json!({"role": "user", "content": QUESTION});
    let result = json!({"role": "tool", "tool_call_id": IDS[0], "content": RESULT});
    let with_empty = message("", &[calls::arguments()]);
    let mut with_null = with_empty.clone();
    with_null["content"] = Value::Null;
    // As a variable, the messages reach the template unchanged.
    let render = |messages: Value| Probe { template }.render(&[], json!({"messages": messages}));
    let Some(clean) = render(json!([question, with_null, result])) else { return false };
    let Some(found) = render(json!([question, with_empty, result])) else { return false };
    found != clean && Some(found) == render(json!([question, with_null, message("", &[]), result]))
}

/// Renders sample conversations.
struct Probe<'a> {
    template: &'a ChatTemplate,
}

impl Probe<'_> {
    fn source(&self) -> &str {
        self.template.with_tools.as_ref().unwrap_or(&self.template.default).source()
    }

    /// Renders a question and `messages`, with reasoning on unless `variables` turn it off.
    fn render(&self, messages: &[Value], variables: Value) -> Option<String> {
        let mut chat = Chat { tools: tools(), ..Chat::default() };
        chat.push("user", QUESTION).messages.extend_from_slice(messages);
        chat.variables.insert("add_generation_prompt".into(), false.into());
        chat.variables.insert("enable_thinking".into(), true.into());
        chat.variables.extend(variables.as_object()?.clone());
        self.template.render(&chat).ok().or_else(|| {
            super::repair::add_empty_reasoning(&mut chat);
            self.template.render(&chat).ok()
        })
    }

    /// Returns what follows the question, with slots in place of names and ids.
    fn after_question(&self, messages: &[Value], variables: Value) -> Option<String> {
        let prompt = self.render(messages, variables)?;
        let slots = FUNCTIONS.map(|name| (name, NAME)).into_iter().chain(IDS.map(|id| (id, ID)));
        let rest = prompt.split_once(QUESTION)?.1.to_owned();
        Some(slots.fold(rest, |text, (sample, slot)| text.replace(sample, slot)))
    }

    fn reply(&self, message: Value) -> Option<String> {
        self.after_question(&[message], json!({}))
    }

    /// Returns the format that the template's source speaks of. This is all there is to go by if
    /// the template does not show calls, and Harmony has more kinds of message than samples show.
    fn format_in_source(&self) -> Option<ToolCallFormat> {
        let has = |text: &str| self.source().contains(text);
        if has("<|channel|>") && has("<|message|>") {
            Some(ToolCallFormat::Harmony)
        } else if has(CALL) && has(FUNCTION) {
            Some(ToolCallFormat::Xml)
        } else if has(CALL) && (has(r#""arguments""#) || has(r#"\"arguments\""#)) {
            Some(ToolCallFormat::Json)
        } else if has("<|start_header_id|>") && has("ipython") && has(r#""parameters""#) {
            Some(ToolCallFormat::Llama3)
        } else {
            None
        }
    }

    /// Returns whether the template shows a call in some other way than `format`.
    fn contradicts(&self, format: ToolCallFormat) -> bool {
        let reply = self.reply(message("", &[calls::arguments()]));
        let Some(reply) = reply.filter(|reply| reply.contains(NAME)) else { return false };
        let opens_with = |text: &str| {
            between(&reply, CALL, NAME).is_some_and(|head| head.trim_start().starts_with(text))
        };
        match format {
            ToolCallFormat::Json => !opens_with("{"),
            ToolCallFormat::Xml => !opens_with(FUNCTION),
            _ => false,
        }
    }
}

fn tools() -> Vec<Value> {
    let properties = calls::KEYS.into_iter().zip(calls::TYPES);
    let mut properties: Value = properties
        .map(|(key, kind)| (key, json!({"type": kind, "description": DESCRIPTION})))
        .collect();
    properties[calls::KEYS[3]]["items"] = json!({"type": "integer"});
    properties[calls::KEYS[4]]["additionalProperties"] = json!({"type": "integer"});
    let parameters = json!({"type": "object", "properties": properties, "required": []});
    let function =
        |name| json!({"name": name, "description": DESCRIPTION, "parameters": parameters});
    FUNCTIONS.map(|name| json!({"type": "function", "function": function(name)})).into()
}

/// Returns a message of the assistant, with a call for each of `arguments`.
fn message(text: &str, arguments: &[Value]) -> Value {
    let mut message = json!({"role": "assistant", "content": text});
    let call = |(index, arguments): (usize, &Value)| {
        let function = json!({"name": FUNCTIONS[index], "arguments": arguments});
        json!({"id": IDS[index], "type": "function", "function": function})
    };
    if !arguments.is_empty() {
        message["tool_calls"] = arguments.iter().enumerate().map(call).collect();
    }
    message
}
