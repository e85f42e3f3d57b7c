//! Anthropic's `/v1/messages`.
//!
//! [`request`] translates a conversation into OpenAI's form, which chat templates expect, and
//! [`response`] writes the reply as content blocks.

pub mod request;
pub mod response;
