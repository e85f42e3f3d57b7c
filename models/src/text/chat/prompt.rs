//! An encoded conversation, and what it implies for the reply.

use std::sync::Arc;

use super::markup::{Markup, ToolCallFormat};
use super::tools::Tool;
use crate::error::Result;
use crate::text::tokenizer::Tokenizer;
use crate::vision::ImageSpan;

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
    /// The runs of those tokens that stand for images.
    pub images: Vec<ImageSpan>,
    pub(super) call_format: ToolCallFormat,
    pub(super) markup: Arc<Markup>,
    pub(super) reply_start: ReplyStart,
    pub(super) tools: Arc<[Tool]>,
    pub(super) tokenizer: Tokenizer,
}

impl ChatPrompt {
    /// Returns the tokens that end the reply's reasoning: first those that leave the model free to
    /// answer or to call a tool, and then any for a model that has begun to reason again. The list
    /// is empty if the reply cannot reason.
    pub fn reasoning_closers(&self) -> Result<Vec<Vec<u32>>> {
        let texts = match (self.call_format, self.reply_start) {
            (_, ReplyStart::InAnswer) => vec![],
            (ToolCallFormat::Harmony, _) => vec![
                "<|end|><|start|>assistant",
                "<|end|><|start|>assistant<|channel|>final<|message|>",
            ],
            (_, ReplyStart::BeforeAnswer) => vec![],
            _ => vec![self.markup.end_think.as_str()],
        };
        texts.into_iter().map(|text| self.tokenizer.encode_markup(text)).collect()
    }
}
