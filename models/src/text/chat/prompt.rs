//! An encoded conversation, and what it implies for the reply.

use std::sync::Arc;

use super::markup::ToolCallFormat;
use super::tools::Tool;
use crate::text::tokenizer::Tokenizer;

/// The point in the assistant's message at which the prompt ends and the reply starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ReplyStart {
    MayReason,
    InReasoning,
    BeforeAnswer,
    InAnswer,
}

/// A prompt, with what it takes to read the reply and to constrain it.
#[derive(Clone, Debug)]
pub struct ChatPrompt {
    /// The token ids.
    pub tokens: Vec<u32>,
    pub(super) call_format: ToolCallFormat,
    pub(super) reply_start: ReplyStart,
    pub(super) tools: Arc<[Tool]>,
    pub(super) tokenizer: Tokenizer,
}
