//! Mixtral (arXiv:2401.04088): Mistral with a mixture of experts in place of each MLP.

use serde_json::json;

use super::experts::{EXPERT_KEYS, Experts};
use super::llama::{Llama, Mlp, windows};
use super::stacks::{Layer, ROUTER};
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

pub(super) fn from_config(config: &Metadata) -> Result<Llama> {
    let defaults = json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null});
    let config = &config.with_defaults(defaults);
    let mut model = Llama::from_config("mixtral", config)?;
    model.windows = windows(config, model.hyperparameters.layers, Some(0))?;
    model.mlp = Mlp::Experts(Experts::from_config(config, "intermediate_size", arrange)?);
    Ok(model)
}

pub(super) fn from_gguf(keys: &Metadata, weights: &Weights) -> Result<Llama> {
    let mut model = Llama::from_gguf("llama", &keys.without(EXPERT_KEYS), weights)?;
    model.mlp = Mlp::Experts(Experts::from_gguf(keys)?);
    Ok(model)
}

fn arrange(layer: &mut Layer) -> Result<()> {
    layer.stack_each("block_sparse_moe.experts", ["w1", "w3", "w2"])?;
    layer.rename("block_sparse_moe.gate.weight", ROUTER)
}
