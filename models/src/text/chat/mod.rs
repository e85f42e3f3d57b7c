//! From a conversation to the prompt that a model was trained on, and from its reply back.

mod dialect;
mod effort;
mod end_of_turn;
mod grammar;
mod history;
mod jinja;
mod literal;
mod repair;
mod reply;
mod schema;
mod tools;

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{Error, Result, suggestion};
use crate::formats::text_file::read_text_up_to;
use crate::text::tokenizer::Tokenizer;
pub use dialect::{Dialect, Turn};
pub use grammar::{Demands, ToolChoice};
use jinja::{Failure, Program};
pub use reply::{Piece, ReplyParser};

/// How long a model that can think should do so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reasoning {
    /// Not at all, or as little as the model allows.
    Off,
    /// Briefly.
    Low,
    /// For a moderate time.
    Medium,
    /// At length.
    High,
}

impl FromStr for Reasoning {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::deserialize(Value::from(name)).map_err(|_| {
            let advice = suggestion(name, &["off", "low", "medium", "high"]);
            Error::invalid("reasoning", format!("unknown value `{name}`; {advice}"))
        })
    }
}

/// A conversation that awaits the assistant's next message.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// Messages in OpenAI's form: objects with a `role`, a `content`, and perhaps `tool_calls`.
    pub messages: Vec<Value>,
    /// The tools on offer, in OpenAI's form.
    pub tools: Vec<Value>,
    /// `None` leaves the choice to the template.
    pub reasoning: Option<Reasoning>,
    /// More variables for the template. They override ours, such as `add_generation_prompt`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// Appends a message of plain text.
    pub fn push(&mut self, role: &str, content: &str) -> &mut Self {
        self.messages.push(json!({"role": role, "content": content}));
        self
    }

    fn context(&self) -> Value {
        let mut context = json!({
            "messages": self.messages.iter().map(as_templates_expect).collect::<Value>(),
            "tools": (!self.tools.is_empty()).then_some(&self.tools),
            "documents": null,
            "add_generation_prompt": true,
        });
        if let Some(reasoning) = self.reasoning {
            context["enable_thinking"] = json!(reasoning != Reasoning::Off);
        }
        for (name, value) in &self.variables {
            context[name] = value.clone();
        }
        context
    }
}

/// Clients send a tool call back with null content and its arguments as JSON text, but templates
/// add the content to a string and walk the arguments.
fn as_templates_expect(message: &Value) -> Value {
    let Some(mut message) = message.as_object().cloned() else { return message.clone() };
    if message.get("content").is_none_or(Value::is_null) {
        message.insert("content".into(), "".into());
    }
    if message.get("tool_calls").is_some_and(Value::is_null) {
        message.shift_remove("tool_calls");
    }
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str)
        {
            *arguments = Value::Object(object);
        }
    }
    // Templates know earlier reasoning under two names, and clients under three.
    let names = ["reasoning_content", "thinking", "reasoning"];
    let mut given = names.iter().filter_map(|name| message.get(*name));
    if let Some(reasoning) = given.find(|value| !value.is_null()).cloned() {
        message.entry("thinking").or_insert(reasoning.clone());
        message.insert("reasoning_content".into(), reasoning);
    }
    Value::Object(message)
}

/// A model's Jinja chat template, rendered as Hugging Face transformers renders it.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    default: Program,
    /// The template named `tool_use`, for chats with tools.
    with_tools: Option<Program>,
    /// `bos_token` and the like.
    named_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// A template from its source; `name` is for messages. Faults in it show when it is rendered.
    pub fn new(name: &str, source: &str) -> Self {
        Self {
            default: Program::new(name, source),
            with_tools: None,
            named_tokens: BTreeMap::new(),
        }
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(&path.display().to_string(), &Self::read_source(path)?))
    }

    pub(crate) fn read_source(path: &Path) -> Result<String> {
        read_text_up_to(path, jinja::MAX_SOURCE_BYTES as u64)
    }

    pub(crate) fn with_tool_use(self, source: Option<&str>) -> Self {
        let name = format!("{} (tool_use)", self.default.name());
        Self { with_tools: source.map(|source| Program::new(&name, source)), ..self }
    }

    pub(crate) fn with_named_tokens(self, named_tokens: BTreeMap<String, String>) -> Self {
        Self { named_tokens, ..self }
    }

    /// The prompt as text.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        Ok(self.program(chat).render(&self.named_tokens, &self.context(chat))?)
    }

    /// The prompt as token ids. Only the template can write a special token: one that is typed
    /// in a message stays text. If a GGUF asks for BOS and the template has none, it is added.
    pub fn encode(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(self.try_encode(chat, tokenizer, false)?)
    }

    /// As [`Self::encode`]. With `is_unfinished`, the prompt ends with the last message's text.
    fn try_encode(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        is_unfinished: bool,
    ) -> Result<Vec<u32>, Failure> {
        const CUT: &str = "\u{fffc}cut\u{fffc}";
        let program = self.program(chat);
        let mut context = self.context(chat);
        let stand_ins = literal::disguise(tokenizer, &mut context, program.source())?;
        context[jinja::UNESCAPED] = stand_ins.keys().collect::<String>().into();
        if is_unfinished {
            context["add_generation_prompt"] = false.into();
            if let Some(last) = context["messages"].as_array_mut().and_then(|all| all.last_mut())
                && let Some(Value::String(content)) = last.get_mut("content")
            {
                content.push_str(CUT);
            }
        }
        let mut prompt = program.render(&self.named_tokens, &context)?;
        if is_unfinished {
            let problem = "the template leaves the last message out, so it cannot be continued";
            let end = prompt.rfind(CUT).ok_or(Error::invalid("chat", problem))?;
            prompt.truncate(end);
        }
        let restore = |letter| stand_ins.get(&letter).copied().unwrap_or(letter);
        Ok(tokenizer.encode_chat(&prompt, restore)?)
    }

    fn context(&self, chat: &Chat) -> Value {
        let mut context = chat.context();
        if !chat.variables.contains_key("reasoning_effort")
            && let Some(name) = chat.reasoning.and_then(|level| self.effort_name(chat, level))
        {
            context["reasoning_effort"] = name.into();
        }
        context
    }

    fn program(&self, chat: &Chat) -> &Program {
        self.with_tools.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.default)
    }
}
