//! What all families share: reading settings and tensors from either file format.
//!
//! [`ModelConfig`] reads single keys (`config.rs`) and whole layers (`layers.rs`, `rope.rs`). A
//! family returns a [`Family`], which for most is a [`CausalLm`] around a decoder. Before that,
//! `ollama.rs` and `gguf_keys.rs` reduce the many ways of writing a GGUF to one. After it,
//! `expert_stacks.rs` and `mtp.rs` arrange the tensors of experts and of draft heads.

mod built_in;
mod causal_lm;
mod config;
pub(super) mod expert_stacks;
mod family;
pub(super) mod gguf_keys;
pub(super) mod latent;
mod layers;
pub(crate) mod limits;
pub(super) mod mtp;
mod multimodal;
pub(crate) mod ollama;
mod rope;
mod yarn;

pub(super) use built_in::Constructor;
pub(crate) use built_in::{BuiltInModel, warn_of_draft_head};
pub(super) use causal_lm::CausalLm;
pub(super) use config::{ConfigKey, ModelConfig, gguf_key, json_key, key};
pub(super) use family::{DraftHead, Family};
pub use family::{Forward, Hyperparameters};
pub(super) use multimodal::keep_language_model;
