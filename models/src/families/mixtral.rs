//! Mixtral (arXiv:2401.04088): Mistral with a mixture of experts in place of each MLP.

use serde_json::json;

use super::common::expert_stacks::{ExpertTensors, ROUTER};
use super::common::{CausalLm, Family, ModelConfig};
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6}));
    let norm = config.rms_norm()?;
    let attention = config.attention(config.permuted_rope()?)?;
    let experts = config.experts("intermediate_size")?;

    let layer = |window| DecoderLayer::new(norm, attention.with_window(window), experts.clone());
    let decoder = config.decoder(config.sliding_windows(0)?.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder).with_experts(experts, stack_experts)))
}

/// Stacks one layer's experts from safetensors, where each has three tensors of its own.
pub(super) fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    layer.stack_each("block_sparse_moe.experts", ["w1", "w3", "w2"])?;
    layer.rename("block_sparse_moe.gate.weight", ROUTER)
}
