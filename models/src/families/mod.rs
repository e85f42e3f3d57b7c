//! Model families: each reads its settings, and builds the graph from token ids to logits.

mod experts;
mod gpt_oss;
mod granite;
mod llama;
mod mixtral;
mod params;
mod qwen3_moe;
mod rope;
mod stacks;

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

    /// Brings tensors from safetensors into the arrangement that the graph reads.
    fn arrange(&self, weights: &mut Weights) -> Result<()>;

    /// `[wanted, vocabulary_rows]`.
    fn logits(&self, g: &Builder, w: &Params, step: &Step) -> Result<Value>;
}

/// The values of `model_type` in config.json.
const MODEL_TYPES: &[&str] =
    &["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "granitemoe", "gpt_oss"];
/// The values of `general.architecture` in GGUF, where Mistral and Mixtral are a `llama`.
const ARCHITECTURES: &[&str] = &["llama", "qwen2", "qwen3", "qwen3moe", "granitemoe", "gpt-oss"];

pub(crate) fn from_config(config: &Metadata) -> Result<Box<dyn Family>> {
    let name = config.require("model_type")?;
    if let Some(quantization) = config.nested("quantization_config")?
        && (name, quantization.get("quant_method")?) != ("gpt_oss", Some("mxfp4"))
    {
        let known = ["float safetensors", "gpt-oss in MXFP4", "GGUF"];
        return Err(config.unsupported("quantization_config", &known));
    }
    Ok(Box::new(match name {
        "llama" | "mistral" | "qwen2" | "qwen3" => Llama::from_config(name, config)?,
        "mixtral" => mixtral::from_config(config)?,
        "qwen3_moe" => qwen3_moe::from_config(config)?,
        "granitemoe" => granite::from_config(config)?,
        "gpt_oss" => gpt_oss::from_config(config)?,
        _ => return Err(config.unsupported("model_type", MODEL_TYPES)),
    }))
}

pub(crate) fn from_gguf(file: &Metadata, weights: &Weights) -> Result<Box<dyn Family>> {
    let name = file.require("general.architecture")?;
    let keys = &file.under(&format!("{name}."));
    Ok(Box::new(match name {
        "llama" if keys.get("expert_count")?.unwrap_or(0_usize) > 0 => {
            mixtral::from_gguf(keys, weights)?
        }
        "llama" | "qwen2" | "qwen3" => Llama::from_gguf(name, keys, weights)?,
        "qwen3moe" => qwen3_moe::from_gguf(keys, weights)?,
        "granitemoe" => granite::from_gguf(keys, weights)?,
        "gpt-oss" => gpt_oss::from_gguf(keys, weights)?,
        _ => return Err(file.unsupported("general.architecture", ARCHITECTURES)),
    }))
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
