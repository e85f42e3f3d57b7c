//! The tags and control tokens with which models mark reasoning and tool calls.

use std::collections::HashSet;

use super::call_form::CallForm;
use crate::text::tokenizer::Tokenizer;

pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";
pub(super) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";
pub(super) const TAGS: [&str; 4] = [THINK, END_THINK, CALL, END_CALL];
pub(super) const FUNCTION: &str = "<function=";
pub(super) const END_FUNCTION: &str = "</function>";
pub(super) const FENCE: &str = "```";
/// The end of a parameter's value in the XML format. A grammar allows it nowhere else.
pub(super) const END_VALUE: &str = "\n</parameter>";

/// The keys under which a call in JSON has its function's name, and its arguments.
pub(super) const NAME_KEYS: [&str; 4] = ["name", "function", "tool", "tool_name"];
pub(super) const ARGUMENT_KEYS: [&str; 3] = ["arguments", "parameters", "args"];

pub(super) const CHANNEL: &str = "<|channel|>";
pub(super) const CONSTRAIN: &str = "<|constrain|>";
pub(super) const MESSAGE: &str = "<|message|>";
pub(super) const HARMONY_TOKENS: [&str; 7] =
    ["<|start|>", CHANNEL, CONSTRAIN, MESSAGE, "<|end|>", "<|return|>", "<|call|>"];

/// The way in which a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ToolCallFormat {
    /// gpt-oss: a message to `functions.NAME`.
    Harmony,
    /// Qwen and Hermes: `<tool_call>{"name": .., "arguments": ..}</tool_call>`.
    Json,
    /// Later Qwens: `<tool_call><function=NAME><parameter=KEY>..`.
    Xml,
    /// A reply that is nothing but `{"name": .., "parameters": ..}`.
    Llama3,
    /// Any other, which [`Markup::form`] describes.
    Probed,
}

/// The markers of one model's replies.
#[derive(Clone, Debug, Default)]
pub(super) struct Markup {
    /// Whether the model can reason.
    pub thinks: bool,
    pub think: String,
    pub end_think: String,
    /// Whether every prompt ends as reasoning does, so that this does not mean that it is off.
    pub end_think_opens_turn: bool,
    /// What opens an answer, and then what opens a text before calls, if the model marks its text.
    pub answer_openers: Vec<String>,
    pub answer_closers: Vec<String>,
    /// What ends a text before calls.
    pub preamble_closer: Option<String>,
    /// What the template writes before calls that have no text.
    pub empty_text: String,
    pub form: Option<CallForm>,
    /// The control tokens in all of these.
    control_tokens: HashSet<u32>,
}

impl Markup {
    /// Returns the markup of a model that has `<think>` and no markers of its own.
    pub fn common() -> Self {
        Self { think: THINK.into(), end_think: END_THINK.into(), ..Self::default() }
    }

    /// Completes the markup with the control tokens in it and in the model's form of call. The form
    /// itself is kept only if `is_probed`, since the other formats have their own parsers.
    pub fn set_form(&mut self, form: Option<CallForm>, is_probed: bool, tokenizer: &Tokenizer) {
        // The template has shown too little for us to take anything out of the model's text.
        if !is_probed && self.think == THINK {
            self.answer_openers.clear();
            self.answer_closers.clear();
            self.preamble_closer = None;
        }
        let mut pieces: Vec<&str> = form.iter().flat_map(CallForm::pieces).collect();
        pieces.extend(self.text_markers().chain([self.think.as_str(), &self.end_think]));
        let is_used = |token: &&str| pieces.iter().any(|piece| piece.contains(token));
        let used = tokenizer.special_tokens().filter(is_used);
        self.control_tokens = used.filter_map(|token| tokenizer.token_id(token)).collect();
        self.form = form.filter(|_| is_probed);
    }

    /// Returns the markers around the answer's text, which are no part of it.
    pub fn text_markers(&self) -> impl Iterator<Item = &str> {
        let around = self.answer_openers.iter().chain(&self.answer_closers);
        around.chain(&self.preamble_closer).map(String::as_str)
    }

    /// Returns whether a token counts as text, and not as a control token. Files disagree on which
    /// of the markup tokens are special, so their names decide.
    pub fn reads_as_text(&self, format: ToolCallFormat, tokenizer: &Tokenizer, id: u32) -> bool {
        let is_among =
            |names: &[&str]| names.iter().any(|x| x.as_bytes() == tokenizer.token_bytes(id));
        match format {
            ToolCallFormat::Harmony => !tokenizer.is_special(id) && !is_among(&HARMONY_TOKENS),
            _ => !tokenizer.is_special(id) || is_among(&TAGS) || self.control_tokens.contains(&id),
        }
    }
}
