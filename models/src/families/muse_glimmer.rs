//! Muse Glimmer. As in Gemma, attention and the MLP have a norm after them too, and most layers have
//! a sliding window. The other layers have no RoPE, and attention has a gate on its output.

use serde_json::json;
use strata_core::decoder::TOKENS;
use strata_core::{Builder, Tensor, Unary, Value, dims};

use super::common::{CausalLm, Family, ModelConfig, json_key, keep_language_model, key};
use super::gemma3::{self, PostNorm};
use crate::error::Result;
use crate::formats::weights::{WeightFormat, Weights};
use crate::nn::{
    DecoderLayer, Linear, Params, RmsNorm, Rope, SelfAttention, SequenceModule, StepContext,
    TensorNames,
};

const TENSOR_NAMES: &TensorNames = &[
    ("attn_gate", "self_attn.gate_proj"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    // Every fourth layer, counted from the last, sees the whole context.
    let is_local = Vec::from_iter((0..config.num_layers).rev().map(|x| !x.is_multiple_of(4)));
    config.set_json_defaults(json!({
        "head_dim": 128,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "sliding_window_pattern": is_local,
        "final_logit_softcapping": 20.0,
        "output_multiplier": 26_f64.sqrt().recip(),
    }));
    config.set_gguf_defaults(json!({"attention.sliding_window_pattern": 4}));
    config.expect(json_key("hidden_activation"), "silu")?;

    let plain = config.rms_norm()?;
    let norm = RmsNorm { zero_centered: true, ..plain };
    let post_norm =
        RmsNorm { eps: config.positive(json_key("post_norm_eps"))?.unwrap_or(1e-8), ..norm };
    let attention = config.attention(config.permuted_rope()?)?.with_qk_norm(plain);
    let window = config.sliding_window()?;
    let mlp = config.mlp()?;

    let windows = gemma3::local_layers(config)?;
    let has_rope = match config.for_each_layer::<f64>(json_key("layer_rope_theta"))? {
        Some(bases) => bases.iter().map(|&base| base != 0.0).collect(),
        None if config.is_gguf() => windows.clone(),
        None => is_local,
    };
    let layer = |(is_local, has_rope): (bool, bool)| {
        let mut attention = attention.with_window(window.filter(|_| is_local));
        if !has_rope {
            attention.rope = Rope::none();
        }
        let attention = PostNorm(OutputGate(attention), post_norm);
        DecoderLayer::new(norm, attention, PostNorm(mlp.clone(), post_norm))
    };
    let mut decoder = config.decoder(windows.into_iter().zip(has_rope).map(layer))?;
    decoder.embedding.norm_eps = Some(plain.eps);
    decoder.head = gemma3::lm_head(config)?;
    decoder.head.scale = config.positive(key("output_multiplier", "logit_scale"))?.unwrap_or(1.0);

    let query_scale = config.positive(json_key("qk_scale_factor"))?.unwrap_or(3.87);
    let sizes = [config.num_layers, attention.head_dim];
    Ok(Box::new(CausalLm {
        tensor_names: TENSOR_NAMES,
        prepare: keep_language_model,
        convert: Box::new(move |weights| add_head_norms(weights, sizes, query_scale)),
        ..CausalLm::new(decoder)
    }))
}

/// Attention whose heads are multiplied by the sigmoid of the [`Linear`] layer `attn_gate`.
struct OutputGate(SelfAttention);

impl SequenceModule for OutputGate {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let size = self.0.num_heads * self.0.head_dim;
        let heads = g.reshape(self.0.heads(g, w, x, context)?, dims![TOKENS, size])?;
        let gate = Linear::new(self.0.hidden_size, size).forward(g, w, "attn_gate", x)?;
        self.0.project_output(g, w, g.mul(heads, g.unary(Unary::Sigmoid, gate)?)?)
    }

    fn rope(&self) -> Option<&Rope> {
        self.0.rope()
    }
}

/// Gives safetensors the weights that a GGUF has for the norms of query and key heads. Those norms
/// learn nothing, and the first only applies `query_scale`.
fn add_head_norms(
    weights: &mut Weights,
    [layers, head_dim]: [usize; 2],
    query_scale: f32,
) -> Result<()> {
    if weights.format == WeightFormat::Gguf {
        return Ok(());
    }
    for layer in 0..layers {
        for (part, scale) in [("q", query_scale), ("k", 1.0)] {
            let name = format!("model.layers.{layer}.self_attn.{part}_norm.weight");
            weights.tensors.insert(name, Tensor::from_f32(&[head_dim], vec![scale; head_dim])?);
        }
    }
    Ok(())
}
