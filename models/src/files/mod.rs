//! Readers for the files that make up a model.

pub(crate) mod folder;
pub(crate) mod gguf;
#[cfg(feature = "download")]
mod hub;
mod mapped;
pub(crate) mod metadata;
pub(crate) mod pieces;
pub(crate) mod safetensors;
pub(crate) mod text;
pub(crate) mod weights;
