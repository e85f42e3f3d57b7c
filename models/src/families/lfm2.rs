//! LFM2 (arXiv:2511.23404): most layers have a gated short convolution in place of attention. In
//! the larger models, all but the first few have experts that are chosen by biased sigmoids.

use std::sync::Arc;

use serde_json::json;
use strata_core::{Builder, Value};

use super::common::expert_stacks::{ExpertLayout, ExpertTensors, ROUTER};
use super::common::limits::MAX_SIZE;
use super::common::{CausalLm, Family, ModelConfig, json_key, key};
use crate::error::Result;
use crate::nn::{
    CausalConv1d, Decoder, DecoderLayer, Linear, MixtureOfExperts, Mlp, Params, RmsNorm,
    SequenceModule, StepContext, TensorNames,
};

const TENSOR_NAMES: &TensorNames = &[
    ("token_embd_norm", "model.embedding_norm"),
    ("attn_norm", "operator_norm"),
    ("attn_q_norm", "self_attn.q_layernorm"),
    ("attn_k_norm", "self_attn.k_layernorm"),
    ("attn_output", "self_attn.out_proj"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.conv", "conv.conv"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "feed_forward.w1"),
    ("ffn_up", "feed_forward.w3"),
    ("ffn_down", "feed_forward.w2"),
    ("exp_probs_b.bias", "feed_forward.expert_bias"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let has_experts = config.architecture.ends_with("moe");
    config.set_json_defaults(json!({
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "num_dense_layers": 2,
        "tie_word_embeddings": config.get(json_key("tie_embedding"))?.unwrap_or(true),
        "block_auto_adjust_ff_dim": !has_experts,
        "block_ffn_dim_multiplier": 1.0,
    }));
    let eps = config.positive(key("norm_eps", "attention.layer_norm_rms_epsilon"))?;
    let norm = RmsNorm::new(config.hidden_size, eps.unwrap_or(1e-5));
    let attention = config.attention(config.rope()?)?.with_qk_norm(norm);
    let kernel_size = config.conv_kernel_size(key("conv_L_cache", "shortconv.l_cache"))?;
    let conv = ShortConv { hidden_size: config.hidden_size, kernel_size };
    let mlp = Mlp::new(config.hidden_size, intermediate_size(config)?);
    let experts = has_experts.then(|| experts(config)).transpose()?;
    let num_dense: usize =
        config.get(key("num_dense_layers", "leading_dense_block_count"))?.unwrap_or(0);

    let layer = |(index, is_conv): (usize, bool)| {
        let mut layer = match is_conv {
            true => DecoderLayer::new(norm, conv, mlp.clone()),
            false => DecoderLayer::new(norm, attention.clone(), mlp.clone()),
        };
        if let Some(experts) = experts.as_ref().filter(|_| index >= num_dense) {
            layer.mlp = Arc::new(experts.clone());
        }
        layer
    };
    let layers = conv_layers(config)?.into_iter().enumerate().map(layer);
    let mut decoder = Decoder::new(config.vocab_size, norm, layers);
    decoder.norm_name = "token_embd_norm";
    decoder.head = config.lm_head()?;
    Ok(Box::new(CausalLm {
        tensor_names: TENSOR_NAMES,
        experts: experts.map(|experts| (experts, stack_experts as ExpertLayout)),
        dense_layers: (0..num_dense.min(config.num_layers)).collect(),
        ..CausalLm::new(decoder)
    }))
}

/// Returns for each layer whether it has the convolution. The first releases list the others.
fn conv_layers(config: &ModelConfig) -> Result<Vec<bool>> {
    let others: Option<Vec<usize>> = config.get(json_key("full_attn_idxs"))?;
    let is_conv = |index| others.as_ref().is_some_and(|others| !others.contains(&index));
    let listed = config.recurrent_layers(&["conv"])?;
    Ok(listed.unwrap_or_else(|| (0..config.num_layers).map(is_conv).collect()))
}

/// Returns the size of a dense MLP. A config.json may give one that is yet to be scaled and rounded.
fn intermediate_size(config: &ModelConfig) -> Result<usize> {
    let given = config.size(json_key("block_ff_dim"), MAX_SIZE)?;
    let size = given.map_or_else(|| config.intermediate_size(), Ok)?;
    if !config.flag(json_key("block_auto_adjust_ff_dim"))? {
        return Ok(size);
    }
    let size = 2 * size / 3;
    let multiplier: Option<f64> = config.get(json_key("block_ffn_dim_multiplier"))?;
    let multiple = config.size(json_key("block_multiple_of"), MAX_SIZE)?.unwrap_or(256);
    let scaled = |by: f64| ((by * size as f64) as usize).min(MAX_SIZE).next_multiple_of(multiple);
    Ok(multiplier.map_or(size, scaled))
}

fn experts(config: &ModelConfig) -> Result<MixtureOfExperts> {
    let mut experts = config.sigmoid_experts("moe_intermediate_size")?;
    if let Some(routing) = &mut experts.sigmoid {
        routing.selection_bias = config.get(json_key("use_expert_bias"))?.unwrap_or(true);
        routing.eps = 1e-6;
    }
    Ok(experts)
}

fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    layer.stack_each("feed_forward.experts", ["w1", "w3", "w2"])?;
    layer.rename("feed_forward.gate.weight", ROUTER)
}

/// A convolution between two gates: `out(c * conv(b * x))`, where `b`, `c` and `x` are projections.
#[derive(Clone, Copy)]
struct ShortConv {
    hidden_size: usize,
    kernel_size: usize,
}

impl SequenceModule for ShortConv {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let Self { hidden_size, kernel_size } = *self;
        let name = "shortconv.in_proj";
        let [b, c, x] = Linear::fused(name, hidden_size, [hidden_size; 3])
            .map(|linear| linear.forward(g, w, name, x));
        let conv = CausalConv1d { activation: None, ..CausalConv1d::new(hidden_size, kernel_size) };
        let y = conv.forward(g, w, "shortconv.conv", g.mul(b?, x?)?, context)?;
        Linear::new(hidden_size, hidden_size).forward(g, w, "shortconv.out_proj", g.mul(y, c?)?)
    }
}
