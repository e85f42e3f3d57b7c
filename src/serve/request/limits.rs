//! The limits on a request. Each is above real use, and is checked before the work that it bounds.
//! docs/server.md lists them for users.

use std::fmt::Display;

use crate::serve::error::{ApiError, Result};

/// The most bytes in a request's line and headers.
pub const MAX_HEAD_BYTES: usize = 64 << 10;
/// The most values and keys in a body. Once parsed, each takes some 100 bytes.
pub const MAX_BODY_VALUES: usize = 2_000_000;
/// The most lists and objects in a body. Once parsed, each takes some 400 bytes.
pub const MAX_BODY_CONTAINERS: usize = 250_000;
/// The most bytes of text in a conversation, or in all the prompts or inputs of a request.
pub const MAX_TEXT_BYTES: usize = 8 << 20;
/// The most JSON values in a conversation, which is copied several times to be rendered.
pub const MAX_CONVERSATION_VALUES: usize = 250_000;
/// The most messages in a request, and the most parts in a message.
pub const MAX_MESSAGES: usize = 16_384;
/// The most tools in a request, and the most calls in a message.
pub const MAX_TOOLS: usize = 2048;
/// The most prompts or embedding inputs in a request, which is as many as OpenAI takes.
pub const MAX_INPUTS: usize = 2048;
/// The most tokens in an embedding input, for a graph that has no `max_tokens`.
pub const MAX_EMBEDDING_TOKENS: usize = 32_768;
pub const MAX_CHOICES_PER_PROMPT: i32 = 128;
pub const MAX_TOP_LOGPROBS: i32 = 20;
/// The most log-probabilities and token ids in a response that is not streamed.
pub const MAX_RESPONSE_ENTRIES: usize = 1 << 21;
/// The most tokens that may wait for the reader of a stream.
pub const MAX_UNREAD_TOKENS: usize = 1 << 18;
pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_BYTES: usize = 1024;
pub const MAX_STOP_TOKENS: usize = 1024;
pub const MAX_LOGIT_BIASES: usize = 65_536;
/// The most sequence breakers for DRY, and the most bytes in each.
pub const MAX_BREAKERS: usize = 64;
pub const MAX_BREAKER_BYTES: usize = 256;
pub const MAX_SAMPLERS: usize = 32;
pub const MAX_RESPONSE_FIELDS: usize = 64;

/// Returns the most bytes that are read of an embedding input, for a graph that takes `tokens`.
/// A tokenizer may drop spaces, or make one token of any word, so tokens do not bound its work.
pub fn max_embedding_bytes(tokens: usize) -> usize {
    tokens.saturating_mul(32).saturating_add(64 << 10)
}

/// Refuses a field that has more than `limit` of something, such as items.
pub fn check(param: impl Display, count: usize, limit: usize, unit: &str) -> Result<()> {
    let problem = || format!("it has {count} {unit}, and the limit is {limit}");
    if count > limit { Err(ApiError::invalid(param, problem())) } else { Ok(()) }
}

/// Refuses too much text with the code that makes an agent compact its history.
pub fn check_text(param: &str, bytes: usize) -> Result<()> {
    if bytes <= MAX_TEXT_BYTES {
        return Ok(());
    }
    let problem = format!(
        "prompt is too long: it has {bytes} bytes of text, and the limit is {MAX_TEXT_BYTES}"
    );
    Err(ApiError::invalid(param, problem).with_code("context_length_exceeded"))
}
