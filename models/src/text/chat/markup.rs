//! The tags and control tokens with which models mark reasoning and tool calls.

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
}

/// Returns whether a token counts as text, and not as a control token. Files disagree on which of
/// the markup tokens are special, so their names decide.
pub(super) fn reads_as_text(call_format: ToolCallFormat, tokenizer: &Tokenizer, id: u32) -> bool {
    let is_among = |names: &[&str]| names.iter().any(|x| x.as_bytes() == tokenizer.token_bytes(id));
    match call_format {
        ToolCallFormat::Harmony => !tokenizer.is_special(id) && !is_among(&HARMONY_TOKENS),
        _ => !tokenizer.is_special(id) || is_among(&TAGS),
    }
}
