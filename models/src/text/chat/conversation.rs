//! A conversation, and the variables that it gives to a chat template.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{Error, Result, suggestion};
use crate::vision::Image;

/// How long a model that can think should do so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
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
    /// The images of the messages. Each is shown wherever a message's text has its
    /// [`Image::marker`].
    pub images: Vec<Image>,
}

impl Chat {
    /// Appends a message of plain text.
    pub fn push(&mut self, role: &str, content: &str) -> &mut Self {
        self.messages.push(json!({"role": role, "content": content}));
        self
    }

    /// Appends a message in which `images` come before the text.
    pub fn push_with_images(&mut self, role: &str, images: &[Image], text: &str) -> &mut Self {
        self.images.extend_from_slice(images);
        self.push(role, &(images.iter().map(Image::marker).collect::<String>() + text))
    }

    /// Returns the variables that a template is rendered with.
    pub(super) fn context(&self) -> Value {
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

/// Returns a message in the form that templates read. Clients send a tool call back with null
/// content and its arguments as JSON text, but templates add the content to a string and walk the
/// arguments.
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
