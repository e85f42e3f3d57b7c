//! Qwen3-MoE (arXiv:2505.09388): Qwen3 with many narrow experts in place of each MLP.

use super::experts::{EXPERT_KEYS, Experts};
use super::llama::{Llama, Mlp, windows};
use super::stacks::{DOWN, Layer, ROUTER};
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

pub(super) fn from_config(config: &Metadata) -> Result<Llama> {
    config.expect("decoder_sparse_step", 1)?;
    if config.get::<Vec<usize>>("mlp_only_layers")?.is_some_and(|dense| !dense.is_empty()) {
        return Err(config.unsupported("mlp_only_layers", &["[]"]));
    }
    let mut experts = Experts::from_config(config, "moe_intermediate_size", arrange)?;
    experts.normalized = config.get("norm_topk_prob")?.unwrap_or(false);
    let is_windowed = config.get("use_sliding_window")?.unwrap_or(false);

    let mut model = Llama::from_config("qwen3_moe", config)?;
    model.windows = windows(config, model.hyperparameters.layers, is_windowed.then_some(0))?;
    model.head_norms = true;
    model.mlp = Mlp::Experts(experts);
    Ok(model)
}

pub(super) fn from_gguf(keys: &Metadata, weights: &Weights) -> Result<Llama> {
    let mut model = Llama::from_gguf("qwen3moe", &keys.without(EXPERT_KEYS), weights)?;
    model.head_norms = true;
    model.mlp = Mlp::Experts(Experts::from_gguf(keys)?);
    Ok(model)
}

/// Qwen's later releases, and transformers 5 if asked to, save the experts already stacked.
pub(super) fn arrange(layer: &mut Layer) -> Result<()> {
    if layer.has("mlp.experts.gate_up_proj") {
        layer.stack_halves("mlp.experts.gate_up_proj")?;
        layer.rename("mlp.experts.down_proj", DOWN)?;
    } else {
        layer.stack_each("mlp.experts", ["gate_proj", "up_proj", "down_proj"])?;
    }
    layer.rename("mlp.gate.weight", ROUTER)
}
