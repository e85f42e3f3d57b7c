//! Qwen3-MoE (arXiv:2505.09388): Qwen3 with many small experts in place of each MLP.

use serde_json::json;

use super::common::expert_stacks::{ExpertTensors, ROUTER};
use super::common::{CausalLm, Family, ModelConfig, json_key};
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"sliding_window": 4096}));
    refuse_dense_layers(config)?;
    let norm = config.rms_norm()?;
    let attention = config.attention(config.rope()?)?.with_qk_norm(norm);
    let mut experts = config.experts("moe_intermediate_size")?;
    experts.normalize_top_k = config.is_gguf() || config.flag(json_key("norm_topk_prob"))?;
    let windows = match config.flag(json_key("use_sliding_window"))? {
        true => config.sliding_windows(0)?,
        false => config.full_windows()?,
    };

    let layer = |window| DecoderLayer::new(norm, attention.with_window(window), experts.clone());
    let decoder = config.decoder(windows.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder).with_experts(experts, stack_experts)))
}

/// Refuses a config.json in which some layers have a dense MLP, as no release does.
pub(super) fn refuse_dense_layers(config: &ModelConfig) -> Result<()> {
    config.expect(json_key("decoder_sparse_step"), 1)?;
    let dense_layers = json_key("mlp_only_layers");
    if config.get::<Vec<usize>>(dense_layers)?.is_some_and(|layers| !layers.is_empty()) {
        return Err(config.unsupported(dense_layers, &["[]"]));
    }
    Ok(())
}

/// Stacks one layer's experts from safetensors. Qwen's later releases, and transformers 5 if asked
/// to, save them already stacked.
pub(super) fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    layer.stack_either("mlp.experts")?;
    layer.rename("mlp.gate.weight", ROUTER)
}
