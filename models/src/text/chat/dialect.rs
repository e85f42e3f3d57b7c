//! How a model writes its reasoning and its tool calls, as its template shows.

use std::sync::Arc;

use super::reply::{END_THINK, HARMONY_MARKS, TAGS, THINK};
use super::tools::Tool;
use super::{Chat, ChatTemplate, history, repair};
use crate::error::Result;
use crate::text::tokenizer::Tokenizer;

/// The form of a tool call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    /// gpt-oss: a message to `functions.NAME`.
    Harmony,
    /// Qwen and Hermes: `<tool_call>{"name": .., "arguments": ..}</tool_call>`.
    Json,
    /// Later Qwens: `<tool_call><function=NAME><parameter=KEY>..`.
    Xml,
    /// A reply that is nothing but `{"name": .., "parameters": ..}`.
    Llama3,
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Opening {
    MayThink,
    InThought,
    BeforeAnswer,
    InAnswer,
}

/// A model's way of holding a conversation with reasoning and tools. A model whose template knows
/// none of the forms is told of its tools in the system message.
#[derive(Clone, Debug)]
pub struct Dialect {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    /// `None` if the template has no form that we can read.
    pub(super) own_form: Option<Form>,
    thinks: bool,
    pub(super) takes_system_first: bool,
    pub(super) takes_system_later: bool,
}

/// A prompt, with what it takes to read the reply and to constrain it.
#[derive(Clone, Debug)]
pub struct Turn {
    /// The token ids.
    pub prompt: Vec<u32>,
    pub(super) form: Form,
    pub(super) opening: Opening,
    pub(super) tools: Arc<[Tool]>,
    pub(super) tokenizer: Tokenizer,
}

impl Dialect {
    /// Recognizes the dialect of a template.
    pub fn new(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let source = template.with_tools.as_ref().unwrap_or(&template.default).source();
        let has = |text: &str| source.contains(text);
        let own_form = if has("<|channel|>") && has("<|message|>") {
            Some(Form::Harmony)
        } else if has("<tool_call>") && has("<function=") {
            Some(Form::Xml)
        } else if has("<tool_call>") && (has(r#""arguments""#) || has(r#"\"arguments\""#)) {
            Some(Form::Json)
        } else if has("<|start_header_id|>") && has("ipython") && has(r#""parameters""#) {
            Some(Form::Llama3)
        } else {
            None
        };
        let (takes_system_first, takes_system_later) = history::system_places(template);
        Self {
            own_form,
            thinks: has(THINK) || has(END_THINK) || tokenizer.token_id(THINK).is_some(),
            takes_system_first,
            takes_system_later,
            template: template.clone(),
            tokenizer: tokenizer.clone(),
        }
    }

    /// The prompt for the assistant's next message. Each message's content must be a string.
    pub fn turn(&self, chat: Chat) -> Result<Turn> {
        let tools = Tool::read_all(&chat.tools)?;
        let prompt = repair::encode(&self.template, self.adapt(chat), &self.tokenizer, false)?;
        Ok(self.turn_of(self.opening(&prompt), prompt, tools))
    }

    /// The prompt for the rest of the last message, which the assistant has begun.
    pub fn unfinished_turn(&self, chat: Chat) -> Result<Turn> {
        let tools = Tool::read_all(&chat.tools)?;
        let prompt = repair::encode(&self.template, self.adapt(chat), &self.tokenizer, true)?;
        Ok(self.turn_of(Opening::InAnswer, prompt, tools))
    }

    /// A token that ends a turn, and that the model's files may not list among its stop tokens.
    pub fn end_of_call(&self) -> Option<u32> {
        match self.own_form? {
            Form::Harmony => self.tokenizer.token_id("<|call|>"),
            Form::Llama3 => self.tokenizer.token_id("<|eom_id|>"),
            Form::Json | Form::Xml => None,
        }
    }

    /// Whether [`Turn::grammar`] and [`Turn::parser`] see a token as its bytes, or only as an id.
    pub fn reads_as_text(&self, id: u32) -> bool {
        reads_as_text(self.form(), &self.tokenizer, id)
    }

    fn form(&self) -> Form {
        self.own_form.unwrap_or(Form::Json)
    }

    fn turn_of(&self, opening: Opening, prompt: Vec<u32>, tools: Vec<Tool>) -> Turn {
        let (form, tokenizer) = (self.form(), self.tokenizer.clone());
        Turn { prompt, form, opening, tools: tools.into(), tokenizer }
    }

    fn opening(&self, prompt: &[u32]) -> Opening {
        let last = &prompt[prompt.len().saturating_sub(2 * END_THINK.len())..];
        let tail: Vec<u8> =
            last.iter().flat_map(|&id| self.tokenizer.token_bytes(id)).copied().collect();
        let ends_with = |tag: &str| tail.trim_ascii_end().ends_with(tag.as_bytes());
        if ends_with(THINK) {
            Opening::InThought
        } else if self.thinks && !ends_with(END_THINK) {
            Opening::MayThink
        } else {
            Opening::BeforeAnswer
        }
    }
}

/// Files disagree on which of these tokens are special, so their names decide.
pub(super) fn reads_as_text(form: Form, tokenizer: &Tokenizer, id: u32) -> bool {
    let is_among = |names: &[&str]| names.iter().any(|x| x.as_bytes() == tokenizer.token_bytes(id));
    match form {
        Form::Harmony => !tokenizer.is_special(id) && !is_among(&HARMONY_MARKS),
        _ => !tokenizer.is_special(id) || is_among(&TAGS),
    }
}
