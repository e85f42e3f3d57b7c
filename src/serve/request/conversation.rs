//! The conversation of a request, in the one form that both APIs are read into.

use serde_json::Value;
use strata_models::ReplyConstraints;

use crate::Chat;
use crate::serve::error::{ApiError, Result};
use crate::serve::request::json;
use crate::serve::request::limits::{self, MAX_CONVERSATION_VALUES};

/// A conversation in OpenAI's form, and what the reply to it has to be.
#[derive(Default)]
pub struct Conversation {
    pub chat: Chat,
    /// Whether the reply goes on with the last message.
    pub continues_last_message: bool,
    pub constraints: ReplyConstraints,
}

impl Conversation {
    /// Refuses a conversation that is too large to render and tokenize.
    pub fn check_size(&self) -> Result<()> {
        let Chat { messages, tools, variables, .. } = &self.chat;
        limits::check("messages", messages.len(), limits::MAX_MESSAGES, "items")?;
        let mut size = ConversationSize::default();
        size.add("tools", tools)?;
        size.add("response_format", &self.constraints.schema)?;
        size.add("chat_template_kwargs", variables.values())?;
        size.add("messages", messages)
    }
}

/// The running size of a conversation: its messages, tools, schema and template variables.
#[derive(Default)]
struct ConversationSize {
    bytes: usize,
    values: usize,
}

impl ConversationSize {
    /// Adds the entries of the field `param`, which is named if they take the total past a limit.
    fn add<'a>(&mut self, param: &str, all: impl IntoIterator<Item = &'a Value>) -> Result<()> {
        let mut pending = Vec::from_iter(all);
        while let Some(value) = pending.pop() {
            self.values += 1;
            match value {
                Value::String(text) => self.bytes += text.len(),
                Value::Array(items) => pending.extend(items),
                Value::Object(entries) => {
                    self.bytes += entries.keys().map(String::len).sum::<usize>();
                    pending.extend(entries.values());
                    // The arguments of a call are JSON text, which is parsed for the template.
                    if let Some(Value::String(arguments)) = entries.get("arguments") {
                        self.values += json::count(arguments)?.values;
                    }
                }
                _ => {}
            }
            if self.values + pending.len() > MAX_CONVERSATION_VALUES {
                let problem = format!(
                    "the conversation is over the limit of {MAX_CONVERSATION_VALUES} JSON values"
                );
                return Err(ApiError::invalid(param, problem));
            }
        }
        limits::check_text(param, self.bytes)
    }
}
