//! How a model writes its reasoning and its tool calls, as its template shows.

use std::sync::Arc;

use serde_json::Value;

use super::conversation::Chat;
use super::history::{
    self, describe_tools, drop_broken_arguments, fold_preamble, in_plain_text, push_or_join,
    with_single_calls,
};
use super::markup::{Markup, ToolCallFormat};
use super::probe::{self, Findings};
use super::prompt::{ChatPrompt, ReplyStart};
use super::repair::{self, start_with_user};
use super::template::ChatTemplate;
use super::tools::Tool;
use crate::error::Result;
use crate::text::tokenizer::Tokenizer;
use crate::vision::EncodedPrompt;

/// The way in which a model writes reasoning and tool calls, as detected from its chat template. If
/// the template has no known format for calls, the tools are described in the system message.
#[derive(Clone, Debug)]
pub struct ChatFormat {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    /// The template's own format for calls, or `None` if it has none that we can parse.
    native_call_format: Option<ToolCallFormat>,
    markup: Arc<Markup>,
    lists_tools: bool,
    takes_system_first: bool,
    takes_system_later: bool,
}

impl ChatFormat {
    /// Detects the format of a template.
    pub fn new(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let Findings { call_format, markup, lists_tools } = probe::examine(template, tokenizer);
        let (takes_system_first, takes_system_later) = history::system_message_support(template);
        let needs_null_content = probe::needs_null_content(template);
        Self {
            native_call_format: call_format,
            markup: markup.into(),
            lists_tools,
            takes_system_first,
            takes_system_later,
            template: ChatTemplate { needs_null_content, ..template.clone() },
            tokenizer: tokenizer.clone(),
        }
    }

    /// Returns the prompt for the assistant's next message. Each message's content must be a
    /// string.
    pub fn prompt(&self, chat: Chat) -> Result<ChatPrompt> {
        self.encode(chat, false)
    }

    /// Returns a prompt that continues the last message, which the assistant has begun.
    pub fn continuation_prompt(&self, chat: Chat) -> Result<ChatPrompt> {
        self.encode(chat, true)
    }

    fn encode(&self, mut chat: Chat, continues: bool) -> Result<ChatPrompt> {
        let tools = Tool::read_all(&mut chat.tools)?;
        let spare = (self.markup.form.is_some() && !tools.is_empty()).then(|| chat.clone());
        let prompt = repair::encode(&self.template, self.adapt(chat), &self.tokenizer, continues);
        let prompt = match (prompt, spare) {
            // The template took the sample tools, but cannot print these.
            (Err(failure), Some(chat)) if failure.is_refusal => {
                return self.without_own_calls().encode(chat, continues);
            }
            (prompt, _) => prompt?,
        };
        let start = if continues { ReplyStart::InAnswer } else { self.reply_start(&prompt.tokens) };
        Ok(self.chat_prompt(start, prompt, tools))
    }

    /// Returns this format with the tools in the system message, and calls in JSON.
    fn without_own_calls(&self) -> Self {
        let mut markup = Markup::clone(&self.markup);
        markup.form = None;
        Self { native_call_format: None, markup: markup.into(), ..self.clone() }
    }

    /// Returns a token that ends a turn, and that the model's files may not list among its stop
    /// tokens.
    pub fn end_of_call(&self) -> Option<u32> {
        match self.native_call_format? {
            ToolCallFormat::Harmony => self.tokenizer.token_id("<|call|>"),
            ToolCallFormat::Llama3 => self.tokenizer.token_id("<|eom_id|>"),
            ToolCallFormat::Probed => {
                self.tokenizer.token_id(self.markup.form.as_ref()?.end_of_call.as_ref()?)
            }
            ToolCallFormat::Json | ToolCallFormat::Xml => None,
        }
    }

    /// Returns whether [`ChatPrompt::grammar`] and [`ChatPrompt::parser`] see a token as its bytes,
    /// or only as an id.
    pub fn reads_as_text(&self, id: u32) -> bool {
        self.markup.reads_as_text(self.call_format(), &self.tokenizer, id)
    }

    fn call_format(&self) -> ToolCallFormat {
        self.native_call_format.unwrap_or(ToolCallFormat::Json)
    }

    fn chat_prompt(
        &self,
        reply_start: ReplyStart,
        EncodedPrompt { tokens, images }: EncodedPrompt,
        tools: Vec<Tool>,
    ) -> ChatPrompt {
        let call_format = self.call_format();
        let tokenizer = self.tokenizer.clone();
        let markup = self.markup.clone();
        ChatPrompt {
            tokens,
            images,
            call_format,
            markup,
            reply_start,
            tools: tools.into(),
            tokenizer,
        }
    }

    /// Returns where the reply starts, judged by the tags at the end of the prompt.
    fn reply_start(&self, prompt: &[u32]) -> ReplyStart {
        let Markup { thinks, think, end_think, end_think_opens_turn, .. } = &*self.markup;
        let last = &prompt[prompt.len().saturating_sub(2 * think.len().max(end_think.len()))..];
        let tail: Vec<u8> =
            last.iter().flat_map(|&id| self.tokenizer.token_bytes(id)).copied().collect();
        let ends_with = |tag: &str| tail.trim_ascii_end().ends_with(tag.as_bytes());
        if ends_with(think) {
            ReplyStart::InReasoning
        } else if *thinks && (*end_think_opens_turn || !ends_with(end_think)) {
            ReplyStart::MayReason
        } else {
            ReplyStart::BeforeAnswer
        }
    }

    /// Reshapes a conversation so that this template shows all of it.
    fn adapt(&self, mut chat: Chat) -> Chat {
        let mut messages = std::mem::take(&mut chat.messages);
        messages.retain(Value::is_object);
        history::order_results(&mut messages);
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
            Some(ToolCallFormat::Json | ToolCallFormat::Probed) => {}
        }
        if let Some(form) = &self.markup.form {
            messages.iter_mut().for_each(drop_broken_arguments);
            if form.separator.is_none() {
                messages = with_single_calls(messages);
            }
            if !self.lists_tools && !chat.tools.is_empty() {
                describe_tools(&mut messages, &chat.tools, &form.example());
            }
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
