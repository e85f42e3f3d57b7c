//! Gemma 3 (arXiv:2503.19786). Attention and the MLP each have a norm after them as well as before.
//! Five layers in six have a sliding window, with a RoPE of their own.

use serde_json::{Map, Value as Json, json};
use strata_core::{Builder, Unary, Value};

use super::common::limits::{MAX_HEADS, MAX_LAYERS};
use super::common::{CausalLm, Family, ModelConfig, gguf_key, json_key, keep_language_model, key};
use crate::error::Result;
use crate::nn::{
    DecoderLayer, GatedActivation, LmHead, Mlp, Module, Params, RmsNorm, Rope, SequenceModule,
    StepContext, TensorNames,
};

const TENSOR_NAMES: &TensorNames =
    &[("ffn_norm", "pre_feedforward_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm")];
/// The GGUF key for the base of RoPE in the layers that have a window.
const LOCAL_BASE: &str = "rope.freq_base_swa";
/// The number of layers of the 27B model.
const LAYERS_OF_27B: usize = 62;

/// Returns the settings that the released config.json files leave to transformers' defaults.
pub(super) fn defaults() -> Json {
    json!({
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": true,
    })
}

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.expect(json_key("use_bidirectional_attention"), false)?;
    let soft_cap = key("attn_logit_softcapping", "attn_logit_softcapping");
    if config.positive(soft_cap)?.is_some() {
        return Err(config.unsupported(soft_cap, &["null"]));
    }
    let norm = RmsNorm { zero_centered: true, ..config.rms_norm()? };
    let mut global = config.attention(global_view(config)?.rope()?)?.with_qk_norm(norm);
    global.scale = query_scalar(config)?.sqrt().recip();
    let mut local = global.with_window(config.sliding_window()?);
    local.rope = local_rope(config, local.head_dim)?;
    let mlp = mlp(config, config.intermediate_size()?)?;

    let layer = |is_local| {
        let attention = if is_local { local.clone() } else { global.clone() };
        DecoderLayer::new(norm, PostNorm(attention, norm), PostNorm(mlp.clone(), norm))
    };
    let mut decoder = config.decoder(local_layers(config)?.into_iter().map(layer))?;
    decoder.embedding.scale = (config.hidden_size as f32).sqrt();
    decoder.norm = norm;
    decoder.head = lm_head(config)?;
    Ok(Box::new(CausalLm {
        tensor_names: TENSOR_NAMES,
        prepare: keep_language_model,
        ..CausalLm::new(decoder)
    }))
}

/// A part of a block, and the norm after it.
pub(super) struct PostNorm<M>(pub M, pub RmsNorm);

impl<M: SequenceModule> SequenceModule for PostNorm<M> {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        self.1.forward(g, w, "post_attention_norm", self.0.forward(g, w, x, context)?)
    }

    fn rope(&self) -> Option<&Rope> {
        self.0.rope()
    }
}

impl<M: Module> Module for PostNorm<M> {
    fn forward(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        self.1.forward(g, w, "post_ffw_norm", self.0.forward(g, w, x)?)
    }
}

/// Returns the number whose square root divides the scores. A GGUF does not have it. It is the
/// length of a head in every release but the largest.
fn query_scalar(config: &ModelConfig) -> Result<f32> {
    let heads =
        config.require_size(key("num_attention_heads", "attention.head_count"), MAX_HEADS)?;
    let usual = match config.num_layers {
        LAYERS_OF_27B => config.hidden_size / heads,
        _ => config.head_dim()?,
    };
    Ok(config.positive(json_key("query_pre_attn_scalar"))?.unwrap_or(usual as f32))
}

/// Returns for each layer whether it has the window. A file lists them, or else gives the interval
/// between the layers that have none.
pub(super) fn local_layers(config: &ModelConfig) -> Result<Vec<bool>> {
    let pattern = key("sliding_window_pattern", "attention.sliding_window_pattern");
    let count = config.num_layers;
    if config.layer_types()?.is_some() {
        return Ok(config.sliding_windows(0)?.iter().map(Option::is_some).collect());
    }
    if config.sliding_window()?.is_none() {
        return Ok(vec![false; count]);
    }
    if config.get::<Json>(pattern)?.is_some_and(|x| x.is_array()) {
        return config.for_each_layer(pattern)?.ok_or_else(|| config.missing(pattern));
    }
    let interval = config.size(pattern, MAX_LAYERS)?.unwrap_or(6);
    Ok((1..=count).map(|nth| !nth.is_multiple_of(interval)).collect())
}

/// Returns the settings with the RoPE of the layers that have no window as the only one.
pub(super) fn global_view<'a>(config: &ModelConfig<'a>) -> Result<ModelConfig<'a>> {
    if config.is_gguf() {
        // Ollama's own files have no such key, and lack the scaling too.
        config.require::<f64>(gguf_key("rope.freq_base"))?;
    }
    let theta = config.get::<f64>(json_key("rope_theta"))?.unwrap_or(1e6);
    let json =
        json!({"rope_parameters": rope_keys(config, "full_attention")?, "rope_theta": theta});
    Ok(config.with(json, json!({LOCAL_BASE: null, "rope.dimension_count_swa": null})))
}

/// Returns the RoPE of the layers that have a window.
pub(super) fn local_rope(config: &ModelConfig, head_dim: usize) -> Result<Rope> {
    let theta = config.positive(key("rope_local_base_freq", LOCAL_BASE))?.map_or(1e4, f64::from);
    if config.is_gguf() {
        config.expect(gguf_key("rope.dimension_count_swa"), head_dim)?;
        return Ok(Rope::new(theta, head_dim));
    }
    let keys = rope_keys(config, "sliding_attention")?;
    let json = json!({"rope_parameters": keys, "rope_scaling": null, "rope_theta": theta});
    config.with(json, json!({})).rope()
}

/// Returns config.json's settings of RoPE for one kind of layer, or null.
pub(super) fn rope_keys(config: &ModelConfig, layer_type: &str) -> Result<Json> {
    let all: Map<String, Json> = config.get(json_key("rope_parameters"))?.unwrap_or_default();
    // Settings that are not by kind of layer are for those that see the whole context.
    if layer_type == "full_attention" && !all.values().any(Json::is_object) {
        return Ok(all.into());
    }
    Ok(all.get(layer_type).cloned().unwrap_or_default())
}

/// Returns an MLP with GELU.
pub(super) fn mlp(config: &ModelConfig, intermediate_size: usize) -> Result<Mlp> {
    config.expect(json_key("hidden_activation"), "gelu_pytorch_tanh")?;
    let mut mlp = Mlp::new(config.hidden_size, intermediate_size);
    mlp.activation = GatedActivation::of_gate(Unary::GeluTanh);
    Ok(mlp)
}

/// Returns the projection to logits, with the file's soft cap.
pub(super) fn lm_head(config: &ModelConfig) -> Result<LmHead> {
    let mut head = config.lm_head()?;
    head.soft_cap = config.positive(key("final_logit_softcapping", "final_logit_softcapping"))?;
    Ok(head)
}
