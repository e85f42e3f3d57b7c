//! MiniMax-M2: attention with partial RoPE and a norm over all heads of queries and of keys, and
//! experts that are chosen by biased sigmoids.

use serde_json::json;

use super::common::limits::MAX_HEAD_DIM;
use super::common::{CausalLm, Family, ModelConfig, json_key};
use super::mixtral::stack_experts;
use crate::error::Result;
use crate::nn::{DecoderLayer, TensorNames};

const TENSOR_NAMES: &TensorNames =
    &[("exp_probs_b.bias", "block_sparse_moe.e_score_correction_bias")];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"head_dim": 128, "rope_theta": 5e6}));
    let head_dim = config.head_dim()?;
    let rotary_dim = config.size(json_key("rotary_dim"), MAX_HEAD_DIM)?.unwrap_or(head_dim);
    let norm = config.rms_norm()?;
    let mut attention =
        config.attention(config.partial_rope(rotary_dim as f64 / head_dim as f64)?)?;
    attention.joint_qk_norm = Some(norm);
    let experts = config.sigmoid_experts("intermediate_size")?;

    let layer = |_| DecoderLayer::new(norm, attention.clone(), experts.clone());
    let decoder = config.decoder((0..config.num_layers).map(layer))?;
    let family = CausalLm::new(decoder).with_experts(experts, stack_experts);
    Ok(Box::new(CausalLm { tensor_names: TENSOR_NAMES, ..family }))
}
