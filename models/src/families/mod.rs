//! Model families: each reads its settings, and builds the graph from token ids to logits.

mod llama;
mod params;
mod rope;

use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use crate::error::Result;
use crate::files::metadata::Metadata;
use crate::files::weights::Weights;
use llama::Llama;
use params::{Names, Params};

/// What the engine and its user need to know of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Facts {
    /// As the model's files name it, such as `llama` or `qwen3`.
    pub architecture: String,
    /// The number of transformer blocks.
    pub layers: usize,
    /// The rows of the embedding and of the output head, and so the length of a row of logits.
    pub vocabulary_rows: usize,
    /// The longest sequence that the model was made for.
    pub trained_context: usize,
}

pub(crate) trait Family: Send + Sync {
    fn facts(&self) -> &Facts;

    /// For each of GGUF's names for a tensor, that in safetensors.
    fn names(&self) -> &'static Names;

    /// `[wanted, vocabulary_rows]`.
    fn logits(&self, g: &Builder, w: &Params, step: &Step) -> Result<Value>;
}

pub(crate) fn from_config(config: &Metadata) -> Result<Box<dyn Family>> {
    if config.nested("quantization_config")?.is_some() {
        return Err(config.unsupported("quantization_config", &["float safetensors", "GGUF"]));
    }
    match config.require("model_type")? {
        name if llama::MODEL_TYPES.contains(&name) => {
            Ok(Box::new(Llama::from_config(name, config)?))
        }
        _ => Err(config.unsupported("model_type", llama::MODEL_TYPES)),
    }
}

pub(crate) fn from_gguf(file: &Metadata, weights: &Weights) -> Result<Box<dyn Family>> {
    match file.require("general.architecture")? {
        name if llama::ARCHITECTURES.contains(&name) => {
            Ok(Box::new(Llama::from_gguf(name, &file.under(&format!("{name}.")), weights)?))
        }
        _ => Err(file.unsupported("general.architecture", llama::ARCHITECTURES)),
    }
}

/// Builds the graph, and refuses a model that has a tensor for which the graph has no use.
pub(crate) fn build(
    family: &dyn Family,
    weights: &Weights,
    g: &Builder,
    step: &Step,
) -> Result<Value> {
    let params = Params::new(g, weights, family.names());
    let logits = family.logits(g, &params, step)?;
    params.check_all_used()?;
    Ok(logits)
}
