//! Granite MoE: Llama with a mixture of experts in place of each MLP, and four multipliers that
//! keep training alike across model sizes.

use super::common::expert_stacks::{DOWN, ExpertTensors, ROUTER};
use super::common::{CausalLm, Family, ModelConfig, key};
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let multiplier = |key| config.positive(key).map(|value| value.unwrap_or(1.0));
    let norm = config.rms_norm()?;
    let mut attention = config.attention(config.permuted_rope()?)?;
    let default_scale = if config.is_gguf() { attention.scale } else { 1.0 };
    attention.scale =
        config.positive(key("attention_multiplier", "attention.scale"))?.unwrap_or(default_scale);
    let experts = config.experts("intermediate_size")?;
    let residual_scale = multiplier(key("residual_multiplier", "residual_scale"))?;

    let layer = |window| DecoderLayer {
        residual_scale,
        ..DecoderLayer::new(norm, attention.with_window(window), experts.clone())
    };
    let mut decoder = config.decoder(config.full_windows()?.into_iter().map(layer))?;
    decoder.embedding.scale = multiplier(key("embedding_multiplier", "embedding_scale"))?;
    decoder.head.scale = multiplier(key("logits_scaling", "logit_scale"))?.recip();
    Ok(Box::new(CausalLm::new(decoder).with_experts(experts, stack_experts)))
}

/// Finds one layer's experts in safetensors, where they are stacked with gates and ups fused.
fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    layer.split_gate_up("block_sparse_moe.input_linear.weight")?;
    layer.rename("block_sparse_moe.output_linear.weight", DOWN)?;
    layer.rename("block_sparse_moe.router.layer.weight", ROUTER)
}
