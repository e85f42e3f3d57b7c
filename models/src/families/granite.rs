//! Granite 3 and 4: Llama with four multipliers that keep training alike across model sizes. The
//! MLP may be experts. In Granite 4, most layers may be Mamba-2, and attention then has no RoPE.

use std::sync::Arc;

use serde_json::json;

use super::common::expert_stacks::{DOWN, ExpertLayout, ExpertTensors, ROUTER};
use super::common::limits::{MAX_HEADS, MAX_SIZE};
use super::common::{CausalLm, ConfigKey, Family, ModelConfig, gguf_key, json_key, key};
use crate::error::Result;
use crate::nn::{DecoderLayer, Mamba2, MixtureOfExperts, Mlp, Module, Rope, TensorNames};

const SHARED_SIZE: ConfigKey = key("shared_intermediate_size", "expert_shared_feed_forward_length");

const GRANITE_4_NAMES: &TensorNames = &[
    ("ssm_in", "mamba.in_proj"),
    ("ssm_conv1d", "mamba.conv1d"),
    ("ssm_dt.bias", "mamba.dt_bias"),
    ("ssm_a", "mamba.A_log"),
    ("ssm_d", "mamba.D"),
    ("ssm_norm", "mamba.norm"),
    ("ssm_out", "mamba.out_proj"),
    // One MLP is the shared expert, or all that a model without experts has.
    ("ffn_gate_up_shexp", "shared_mlp.input_linear"),
    ("ffn_down_shexp", "shared_mlp.output_linear"),
    ("ffn_gate_up", "shared_mlp.input_linear"),
    ("ffn_down", "shared_mlp.output_linear"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let is_granite_4 = config.architecture == "granitemoehybrid";
    if is_granite_4 {
        config.set_json_defaults(json!({"mamba_n_groups": 1, "mamba_d_state": 256}));
    }
    let multiplier = |key| config.positive(key).map(|value| value.unwrap_or(1.0));
    let norm = config.rms_norm()?;
    let mut attention = config.attention(rope(config, is_granite_4)?)?;
    let default_scale = if config.is_gguf() { attention.scale } else { 1.0 };
    attention.scale =
        config.positive(key("attention_multiplier", "attention.scale"))?.unwrap_or(default_scale);
    let experts = experts(config)?;
    let mlp: Arc<dyn Module> = match &experts {
        Some(experts) => Arc::new(experts.clone()),
        None if is_granite_4 => {
            Arc::new(Mlp::new(config.hidden_size, config.require_size(SHARED_SIZE, MAX_SIZE)?))
        }
        None => Arc::new(config.mlp()?),
    };
    let is_mamba = config.recurrent_layers(&["mamba", "linear_attention"])?.unwrap_or_default();
    let mamba = is_mamba.contains(&true).then(|| mamba(config)).transpose()?;
    // The converter writes Mamba's sizes even if no layer has it.
    config.ignore_gguf_keys(&["ssm."]);
    let residual_scale = multiplier(key("residual_multiplier", "residual_scale"))?;

    let layer = |(index, window): (usize, _)| DecoderLayer {
        norm,
        attention: match &mamba {
            Some(mamba) if is_mamba[index] => Arc::new(mamba.clone()),
            _ => Arc::new(attention.with_window(window)),
        },
        mlp: mlp.clone(),
        mlp_norm_name: "ffn_norm",
        residual_scale,
    };
    let mut decoder = config.decoder(config.full_windows()?.into_iter().enumerate().map(layer))?;
    decoder.embedding.scale = multiplier(key("embedding_multiplier", "embedding_scale"))?;
    decoder.head.scale = multiplier(key("logits_scaling", "logit_scale"))?.recip();
    Ok(Box::new(CausalLm {
        tensor_names: if is_granite_4 { GRANITE_4_NAMES } else { &[] },
        experts: experts.map(|experts| (experts, stack_experts as ExpertLayout)),
        ..CausalLm::new(decoder)
    }))
}

/// Returns RoPE, if it is on. The converter tells that by a key that was meant for something else.
fn rope(config: &ModelConfig, is_granite_4: bool) -> Result<Rope> {
    let rope = config.permuted_rope()?;
    let is_on = match is_granite_4 {
        true => config.get(json_key("position_embedding_type"))? == Some("rope"),
        false => config.get(gguf_key("rope.scaling.finetuned"))?.unwrap_or(true),
    };
    Ok(if is_on { rope } else { Rope::none() })
}

fn experts(config: &ModelConfig) -> Result<Option<MixtureOfExperts>> {
    config.expect(json_key("hidden_act"), "silu")?;
    if config.get(key("num_local_experts", "expert_count"))?.unwrap_or(0_usize) == 0 {
        return Ok(None);
    }
    let mut experts = config.experts("intermediate_size")?;
    let shared_size = config.size(SHARED_SIZE, MAX_SIZE)?;
    experts.shared_expert = shared_size.map(|size| Mlp::new(config.hidden_size, size));
    experts.weighs_shared_expert = false;
    Ok(Some(experts))
}

fn mamba(config: &ModelConfig) -> Result<Mamba2> {
    let expand = config.size(json_key("mamba_expand"), MAX_HEADS)?.unwrap_or(2);
    let inner_size = (!config.is_gguf()).then_some(expand * config.hidden_size);
    let names = ["mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"];
    Ok(Mamba2 { norm_eps: config.rms_norm()?.eps, ..config.mamba2(names, inner_size)? })
}

/// Finds one layer's experts in safetensors, where they are stacked with gates and ups fused.
fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    layer.split_gate_up("block_sparse_moe.input_linear.weight")?;
    layer.rename("block_sparse_moe.output_linear.weight", DOWN)?;
    layer.rename("block_sparse_moe.router.layer.weight", ROUTER)
}
