//! The request and response formats of OpenAI's, Anthropic's and llama.cpp's APIs.
//!
//! Each route that generates text implements [`endpoint::Endpoint`], which reads a request's fields
//! and writes its replies, whole or as a stream. [`content`] reads the parts of a message for both.

pub mod anthropic;
pub mod content;
pub mod endpoint;
pub mod llama_cpp;
pub mod openai;
pub mod rerank;
pub mod tokenize;
