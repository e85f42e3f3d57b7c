//! Readers for the files that make up a model.
//!
//! A [`folder::Folder`] finds a model's files by name, on disk or on the Hugging Face Hub (`hub`).
//! [`gguf`] and [`safetensors`] map the weight files into memory ([`mapped`]). Either format gives
//! the same two things: [`weights::Weights`], the tensors by name, and [`metadata::Metadata`], the
//! keys of a GGUF header or of a config.json. [`model_toml`] reads this project's own file, which
//! names the weights, holds the settings and may describe a graph. [`quantized`] turns the matrices
//! of quantized safetensors into block formats, and [`lora`] reads adapters. [`onnx`] reads a
//! model that brings its own graph.

#[cfg(unix)]
mod bus_error;
pub(crate) mod folder;
pub(crate) mod gguf;
#[cfg(feature = "download")]
pub(crate) mod hub;
pub(crate) mod hub_name;
pub(crate) mod lazy;
pub(crate) mod lora;
pub(crate) mod mapped;
pub(crate) mod metadata;
pub(crate) mod model_toml;
#[cfg_attr(not(feature = "onnx"), path = "no_onnx.rs")]
pub(crate) mod onnx;
pub(crate) mod preview;
pub(crate) mod quantized;
pub(crate) mod safetensors;
mod source;
pub(crate) mod text_file;
pub(crate) mod weights;
