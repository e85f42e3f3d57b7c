//! Readers for the files that make up a model.

#[cfg(unix)]
mod bus_error;
pub(crate) mod folder;
pub(crate) mod gguf;
#[cfg(feature = "download")]
mod hub;
pub(crate) mod mapped;
pub(crate) mod metadata;
pub(crate) mod pieces;
pub(crate) mod preview;
pub(crate) mod safetensors;
pub(crate) mod text;
pub(crate) mod weights;
