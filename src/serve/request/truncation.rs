//! What becomes of an input that is too long for an embedding model or a cross-encoder.

use std::fmt::Display;

use crate::serve::error::{ApiError, Result};
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::max_embedding_bytes;

/// The limits on each input of a request. One that is too long is cut only if the request says so,
/// with Ollama's field or vLLM's, because its client would not learn of the cut.
pub struct Truncation {
    /// The most tokens in an input.
    pub limit: usize,
    /// Whether a longer input is cut, rather than refused.
    pub truncates: bool,
    max_bytes: usize,
}

impl Truncation {
    /// Takes the request's fields, for a model that takes up to `max_tokens`.
    pub fn read(fields: &mut JsonFields, max_tokens: usize) -> Result<Self> {
        let key = "truncate_prompt_tokens";
        let highest = max_tokens.try_into().unwrap_or(i32::MAX);
        let (truncates, limit) =
            match (fields.flag("truncate")?, fields.integer(key, -1..=highest)?) {
                (_, Some(0)) => return Err(fields.invalid(key, "must be at least 1, or -1")),
                (_, Some(kept)) => (true, kept.try_into().unwrap_or(max_tokens)),
                (truncates, None) => (truncates, max_tokens),
            };
        Ok(Self { limit, truncates, max_bytes: max_embedding_bytes(max_tokens) })
    }

    /// Returns the part of a text that may be tokenized.
    pub fn start<'a>(&self, text: &'a str) -> &'a str {
        &text[..text.floor_char_boundary(self.max_bytes)]
    }

    /// Refuses an input with too many tokens or bytes, unless it may be cut.
    pub fn check(&self, param: impl Display, tokens: usize, bytes: usize) -> Result<()> {
        let Self { limit, truncates, max_bytes } = *self;
        if truncates || tokens <= limit && bytes <= max_bytes {
            return Ok(());
        }
        let excess = if tokens > limit {
            format!(
                "at least {tokens} tokens, and this model's maximum context length is {limit} tokens"
            )
        } else {
            format!("{bytes} bytes, and the limit is {max_bytes}")
        };
        let problem = format!(
            "it has {excess}; split it, or set `truncate` to true to have its end left out"
        );
        Err(ApiError::invalid(param, problem).with_code("context_length_exceeded"))
    }
}
