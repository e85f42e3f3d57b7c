//! How a model writes its reasoning and its tool calls, as its template shows.

use serde_json::Value;

use super::conversation::Chat;
use super::history::{
    self, drop_broken_arguments, fold_preamble, in_plain_text, push_or_join, with_single_calls,
};
use super::markup::{END_THINK, THINK, ToolCallFormat, reads_as_text};
use super::prompt::{ChatPrompt, ReplyStart};
use super::repair::{self, start_with_user};
use super::template::ChatTemplate;
use super::tools::Tool;
use crate::error::Result;
use crate::text::tokenizer::Tokenizer;

/// The way in which a model writes reasoning and tool calls, as detected from its chat template. If
/// the template has no known format for calls, the tools are described in the system message.
#[derive(Clone, Debug)]
pub struct ChatFormat {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    /// The template's own format for calls, or `None` if it has none that we can parse.
    native_call_format: Option<ToolCallFormat>,
    thinks: bool,
    takes_system_first: bool,
    takes_system_later: bool,
}

impl ChatFormat {
    /// Detects the format of a template.
    pub fn new(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let source = template.with_tools.as_ref().unwrap_or(&template.default).source();
        let has = |text: &str| source.contains(text);
        let native_call_format = if has("<|channel|>") && has("<|message|>") {
            Some(ToolCallFormat::Harmony)
        } else if has("<tool_call>") && has("<function=") {
            Some(ToolCallFormat::Xml)
        } else if has("<tool_call>") && (has(r#""arguments""#) || has(r#"\"arguments\""#)) {
            Some(ToolCallFormat::Json)
        } else if has("<|start_header_id|>") && has("ipython") && has(r#""parameters""#) {
            Some(ToolCallFormat::Llama3)
        } else {
            None
        };
        let (takes_system_first, takes_system_later) = history::system_message_support(template);
        Self {
            native_call_format,
            thinks: has(THINK) || has(END_THINK) || tokenizer.token_id(THINK).is_some(),
            takes_system_first,
            takes_system_later,
            template: template.clone(),
            tokenizer: tokenizer.clone(),
        }
    }

    /// Returns the prompt for the assistant's next message. Each message's content must be a
    /// string.
    pub fn prompt(&self, mut chat: Chat) -> Result<ChatPrompt> {
        let tools = Tool::read_all(&mut chat.tools)?;
        let prompt = repair::encode(&self.template, self.adapt(chat), &self.tokenizer, false)?;
        Ok(self.chat_prompt(self.reply_start(&prompt), prompt, tools))
    }

    /// Returns a prompt that continues the last message, which the assistant has begun.
    pub fn continuation_prompt(&self, mut chat: Chat) -> Result<ChatPrompt> {
        let tools = Tool::read_all(&mut chat.tools)?;
        let prompt = repair::encode(&self.template, self.adapt(chat), &self.tokenizer, true)?;
        Ok(self.chat_prompt(ReplyStart::InAnswer, prompt, tools))
    }

    /// Returns a token that ends a turn, and that the model's files may not list among its stop
    /// tokens.
    pub fn end_of_call(&self) -> Option<u32> {
        match self.native_call_format? {
            ToolCallFormat::Harmony => self.tokenizer.token_id("<|call|>"),
            ToolCallFormat::Llama3 => self.tokenizer.token_id("<|eom_id|>"),
            ToolCallFormat::Json | ToolCallFormat::Xml => None,
        }
    }

    /// Returns whether [`ChatPrompt::grammar`] and [`ChatPrompt::parser`] see a token as its bytes,
    /// or only as an id.
    pub fn reads_as_text(&self, id: u32) -> bool {
        reads_as_text(self.call_format(), &self.tokenizer, id)
    }

    fn call_format(&self) -> ToolCallFormat {
        self.native_call_format.unwrap_or(ToolCallFormat::Json)
    }

    fn chat_prompt(
        &self,
        reply_start: ReplyStart,
        tokens: Vec<u32>,
        tools: Vec<Tool>,
    ) -> ChatPrompt {
        let call_format = self.call_format();
        let tokenizer = self.tokenizer.clone();
        ChatPrompt { tokens, call_format, reply_start, tools: tools.into(), tokenizer }
    }

    /// Returns where the reply starts, judged by the tags at the end of the prompt.
    fn reply_start(&self, prompt: &[u32]) -> ReplyStart {
        let last = &prompt[prompt.len().saturating_sub(2 * END_THINK.len())..];
        let tail: Vec<u8> =
            last.iter().flat_map(|&id| self.tokenizer.token_bytes(id)).copied().collect();
        let ends_with = |tag: &str| tail.trim_ascii_end().ends_with(tag.as_bytes());
        if ends_with(THINK) {
            ReplyStart::InReasoning
        } else if self.thinks && !ends_with(END_THINK) {
            ReplyStart::MayReason
        } else {
            ReplyStart::BeforeAnswer
        }
    }

    /// Reshapes a conversation so that this template shows all of it.
    fn adapt(&self, mut chat: Chat) -> Chat {
        let mut messages = std::mem::take(&mut chat.messages);
        messages.retain(Value::is_object);
        match self.native_call_format {
            None => messages = in_plain_text(messages, &std::mem::take(&mut chat.tools)),
            Some(ToolCallFormat::Harmony) => {
                messages = with_single_calls(messages);
                messages.iter_mut().for_each(fold_preamble);
                for function in chat.tools.iter_mut().map(|tool| &mut tool["function"]) {
                    function["description"] = function["description"].as_str().unwrap_or("").into();
                }
            }
            Some(ToolCallFormat::Llama3) => messages = with_single_calls(messages),
            Some(ToolCallFormat::Xml) => messages.iter_mut().for_each(drop_broken_arguments),
            Some(ToolCallFormat::Json) => {}
        }
        chat.messages = self.with_system_placed(messages);
        // This form's templates put the tools in the first message, which they take for the user's.
        if self.native_call_format == Some(ToolCallFormat::Llama3) && !chat.tools.is_empty() {
            start_with_user(&mut chat);
        }
        chat
    }

    /// Joins the leading system messages into one. A system message that the template would not
    /// show becomes a user's message.
    fn with_system_placed(&self, messages: Vec<Value>) -> Vec<Value> {
        let mut placed = Vec::<Value>::new();
        let mut follows_converted = false;
        for mut message in messages {
            let is_system = message["role"] == "system";
            let is_leading = placed.iter().all(|earlier| earlier["role"] == "system");
            let is_taken =
                if is_leading { self.takes_system_first } else { self.takes_system_later };
            let is_converted = is_system && !is_taken;
            if is_converted {
                message["role"] = "user".into();
            }
            if is_converted || follows_converted || (is_system && is_leading) {
                push_or_join(&mut placed, message);
            } else {
                placed.push(message);
            }
            follows_converted = is_converted;
        }
        placed
    }
}
