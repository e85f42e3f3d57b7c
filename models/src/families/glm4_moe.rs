//! GLM-4.5 (arXiv:2508.06471) to 4.7: attention with partial RoPE, a few dense layers, and then
//! experts with DeepSeek-V3's routing. A head drafts the token after next.

use std::sync::Arc;

use serde_json::json;

use super::common::{CausalLm, Family, ModelConfig, json_key, key, mtp};
use super::qwen3_moe::stack_experts;
use crate::error::Result;
use crate::nn::{DecoderLayer, Mlp, TensorNames};

const TENSOR_NAMES: &TensorNames = &[
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    mtp::exclude_from_num_layers(config)?;
    config.set_json_defaults(
        json!({"rms_norm_eps": 1e-5, "n_shared_experts": 1, "first_k_dense_replace": 1}),
    );
    let norm = config.rms_norm()?;
    let mut attention = config.attention(config.partial_rope(0.5)?)?;
    attention.output_bias = false;
    if config.flag(json_key("use_qk_norm"))? || config.gguf_has_tensor("blk.0.attn_q_norm.weight") {
        attention = attention.with_qk_norm(norm);
    }
    let experts = config.sigmoid_experts("moe_intermediate_size")?;
    let mlp = Mlp::new(config.hidden_size, config.intermediate_size()?);
    let num_dense: Option<usize> =
        config.get(key("first_k_dense_replace", "leading_dense_block_count"))?;
    let num_dense = num_dense.unwrap_or(0).min(config.num_layers);

    let sparse = DecoderLayer::new(norm, attention, experts.clone());
    let sparse = DecoderLayer { mlp_norm_name: "post_attention_norm", ..sparse };
    let dense = DecoderLayer { mlp: Arc::new(mlp), ..sparse.clone() };
    let layer = |index| if index < num_dense { dense.clone() } else { sparse.clone() };
    let decoder = config.decoder((0..config.num_layers).map(layer))?;
    Ok(Box::new(CausalLm {
        tensor_names: TENSOR_NAMES,
        dense_layers: (0..num_dense).collect(),
        draft_block: Some(Arc::new(sparse)),
        ..CausalLm::new(decoder).with_experts(experts, stack_experts)
    }))
}
