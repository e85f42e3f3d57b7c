//! From text and conversations to tokens, and back.
//!
//! [`tokenizer`] encodes and decodes text. [`chat`] renders a conversation with the model's chat
//! template, and parses the reply into reasoning, text and tool calls. [`generation_config`] reads
//! both from a model's files, together with its stop tokens and sampling defaults. [`fim`] writes
//! the prompt for filling in the middle of a text.

pub(crate) mod chat;
pub(crate) mod fim;
pub(crate) mod generation_config;
pub(crate) mod tokenizer;
