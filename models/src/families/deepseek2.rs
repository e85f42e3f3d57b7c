//! The architecture of DeepSeek-V3 (arXiv:2412.19437), which GLM-4.7-Flash and Kimi K2 share:
//! latent attention, a few dense layers, then experts. A head drafts the token after next.

use std::sync::Arc;

use serde_json::json;
use strata_core::RopeStyle;

use super::common::limits::{MAX_HEAD_DIM, MAX_HEADS, MAX_SIZE};
use super::common::{CausalLm, Family, ModelConfig, gguf_key, json_key, key, latent, mtp};
use super::qwen3_moe::stack_experts;
use crate::error::Result;
use crate::nn::{DecoderLayer, LatentAttention, Mlp, Rope, TensorNames};

const TENSOR_NAMES: &TensorNames = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    mtp::exclude_from_num_layers(config)?;
    set_defaults(config)?;
    config.expect(json_key("topk_method"), "noaux_tc")?;
    config.expect(json_key("moe_layer_freq"), 1)?;

    let norm = config.rms_norm()?;
    let attention = attention(config)?;
    let experts = config.sigmoid_experts("moe_intermediate_size")?;
    let dense_layers = dense_layers(config)?;
    let mlp = Mlp::new(config.hidden_size, config.intermediate_size()?);

    let sparse = DecoderLayer::new(norm, attention.clone(), experts.clone());
    let dense = DecoderLayer::new(norm, attention.clone(), mlp);
    let layer = |index| if dense_layers.contains(&index) { dense.clone() } else { sparse.clone() };
    let decoder = config.decoder((0..config.num_layers).map(layer))?;
    Ok(Box::new(CausalLm {
        tensor_names: TENSOR_NAMES,
        convert: Box::new(move |weights| latent::split_matrices(weights, &attention)),
        dense_layers,
        draft_block: Some(Arc::new(sparse)),
        ..CausalLm::new(decoder).with_experts(experts, stack_experts)
    }))
}

fn set_defaults(config: &mut ModelConfig) -> Result<()> {
    config.set_json_defaults(match config.architecture.as_str() {
        "glm4_moe_lite" => {
            json!({"rms_norm_eps": 1e-5, "q_lora_rank": 768, "routed_scaling_factor": 1.8})
        }
        _ => json!({"q_lora_rank": 1536, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}),
    });
    config.set_json_defaults(json!({"n_shared_experts": 1}));
    if !config.is_gguf() {
        return Ok(());
    }
    // The first GGUFs of GLM-4.7-Flash do not name their sigmoid, but only it comes with a bias.
    let has_bias = |layer| config.gguf_has_tensor(&format!("blk.{layer}.exp_probs_b.bias"));
    if !(0..config.num_layers).any(has_bias) {
        return Err(config.invalid("routing by softmax, as in DeepSeek-V2, is not supported"));
    }
    // The first GGUFs of DeepSeek-V3 and R1 leave out the groups that they were trained with.
    let experts = config.get::<usize>(gguf_key("expert_count"))?;
    if (config.num_layers, config.hidden_size, experts) == (61, 7168, Some(256)) {
        config.set_gguf_defaults(json!({"expert_group_count": 8, "expert_group_used_count": 4}));
    }
    Ok(())
}

/// Returns the layers that have an MLP in place of experts.
fn dense_layers(config: &ModelConfig) -> Result<Vec<usize>> {
    if let Some(types) = config.get::<Vec<&str>>(json_key("mlp_layer_types"))? {
        return Ok((0..types.len()).filter(|&layer| types[layer] != "sparse").collect());
    }
    let count = match config.architecture.as_str() {
        "glm4_moe_lite" => 1,
        "deepseek2" => config.get(gguf_key("leading_dense_block_count"))?.unwrap_or(0),
        _ => config.get(json_key("first_k_dense_replace"))?.unwrap_or(3),
    };
    Ok((0..config.num_layers.min(count)).collect())
}

fn attention(config: &ModelConfig) -> Result<LatentAttention> {
    config.expect(json_key("attention_bias"), false)?;
    config.ignore_gguf_keys(&["attention.head_count_kv"]);
    let size = |key| config.require_size(key, MAX_HEAD_DIM);
    let heads =
        config.require_size(key("num_attention_heads", "attention.head_count"), MAX_HEADS)?;
    let latent_size = size(key("kv_lora_rank", "attention.kv_lora_rank"))?;
    let rotary_dim = size(key("qk_rope_head_dim", "rope.dimension_count"))?;
    // Where a GGUF has the keys that end in `_mla`, the plain ones describe the cache.
    config.ignore_gguf_keys(&["attention.key_length", "attention.value_length"]);
    let key_length = config.first_present(&["attention.key_length_mla", "attention.key_length"]);
    let value_length =
        config.first_present(&["attention.value_length_mla", "attention.value_length"]);
    let given = size(key("qk_nope_head_dim", key_length))?;
    let unrotated_dim = if config.is_gguf() { given.saturating_sub(rotary_dim) } else { given };
    let dims = [unrotated_dim, size(key("v_head_dim", value_length))?];
    if unrotated_dim == 0 {
        return Err(
            config.invalid(format!("RoPE cannot turn {rotary_dim} of a head's {given} elements"))
        );
    }

    let (rope, sharpening) = rope(config, rotary_dim)?;
    let mut attention = LatentAttention::new(config.hidden_size, heads, latent_size, dims, rope);
    attention.query_rank = config.size(key("q_lora_rank", "attention.q_lora_rank"), MAX_SIZE)?;
    attention.scale *= sharpening.powi(2) as f32;
    Ok(attention)
}

/// Returns RoPE, and YaRN's factor on whole queries and keys. Other families have that factor only
/// on the rotated part.
fn rope(config: &ModelConfig, rotary_dim: usize) -> Result<(Rope, f64)> {
    let mut config =
        config.with(json!({"head_dim": rotary_dim}), json!({"attention.key_length": rotary_dim}));
    let mut take = |key| config.take_rope_setting(key).map(|x| x.filter(|&value| value != 0.0));
    // A GGUF has a tenth of one weight, which stands for both.
    let both = take(gguf_key("rope.scaling.yarn_log_multiplier"))?.map(|tenth| 10.0 * tenth);
    let rotated = take(json_key("mscale"))?.or(both);
    let whole = take(json_key("mscale_all_dim"))?.or(both);
    let factor = config.rope_setting(key("factor", "rope.scaling.factor"))?.unwrap_or(1.0);
    let mscale = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();

    let mut rope = config.rope()?;
    let given = config.rope_setting(json_key("attention_factor"))?;
    if let (Some(rotated), Some(whole), None) = (rotated, whole, given) {
        rope.scale = mscale(rotated) / mscale(whole);
    }
    if config.get(json_key("rope_interleave"))?.unwrap_or(true) {
        rope.style = RopeStyle::Interleaved;
    }
    Ok((rope, whole.map_or(1.0, mscale)))
}
