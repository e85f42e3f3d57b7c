//! Expected values come from tests/fixtures, which the scripts in tools/ write.

mod chat;
mod families;
mod files;
mod gemma_deepseek;
mod gguf;
mod gguf_layouts;
mod histories;
mod hybrids;
mod lora;
mod malformed_calls;
mod nn;
mod quantized;
mod replies;
mod settings;
mod support;
mod tokenizer;
mod vocabularies;
