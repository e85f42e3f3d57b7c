//! OpenAI's routes: [`chat`], [`responses`], [`completions`] and [`embeddings`].
//!
//! [`request`] reads a chat's messages and tools. [`envelope`] holds the fields and the response
//! wrapper that chat and completions share.

pub mod chat;
pub mod completions;
mod custom_tools;
pub mod embeddings;
pub mod envelope;
pub mod request;
pub mod responses;
