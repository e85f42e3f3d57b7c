//! Reads the family's settings. A key that is left out has the value that the format's own
//! reader gives it: transformers for config.json, and llama.cpp for GGUF.

use strata_core::RopeStyle;

use super::{Llama, Mlp, Multipliers};
use crate::error::Result;
use crate::families::Hyperparameters;
use crate::families::rope::Rope;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

pub const MAX_LAYERS: usize = 1 << 12;
pub const MAX_HEADS: usize = 1 << 12;
pub const MAX_HEAD_DIM: usize = 1 << 12;
pub const MAX_WIDTH: usize = 1 << 24;
pub const MAX_CONTEXT: usize = 1 << 31;

impl Llama {
    pub fn from_config(model_type: &str, config: &Metadata) -> Result<Self> {
        config.expect("hidden_act", "silu")?;
        config.expect("is_causal", true)?;
        let layers = config.require_size("num_hidden_layers", MAX_LAYERS)?;
        let width = config.require_size("hidden_size", MAX_WIDTH)?;
        let heads = config.require_size("num_attention_heads", MAX_HEADS)?;
        let usual_head_dim = if model_type == "qwen3" { 128 } else { width / heads };
        let head_dim = config.size("head_dim", MAX_HEAD_DIM)?.unwrap_or(usual_head_dim);
        let kv_heads = config.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        check_heads(config, heads, kv_heads, head_dim)?;
        let flag = |key| config.get(key).map(|flag| flag.unwrap_or(false));
        Ok(Self {
            hyperparameters: Hyperparameters {
                architecture: model_type.to_owned(),
                layers,
                vocabulary_rows: config.require_size("vocab_size", MAX_WIDTH)?,
                trained_context: config.require_size("max_position_embeddings", MAX_CONTEXT)?,
            },
            width,
            heads,
            kv_heads,
            head_dim,
            eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            rope: Rope::from_config(config, head_dim)?,
            rope_style: RopeStyle::Halves,
            windows: windows(config, layers, first_windowed(model_type, config)?)?,
            qkv_bias: model_type == "qwen2" || flag("attention_bias")?,
            output_bias: model_type != "qwen2" && flag("attention_bias")?,
            logits_bias: false,
            head_norms: model_type == "qwen3",
            sinks: false,
            mlp_norm: "ffn_norm",
            mlp: Mlp::Gated {
                width: config.require_size("intermediate_size", MAX_WIDTH)?,
                biased: flag("mlp_bias")?,
            },
            multipliers: Multipliers::usual(head_dim),
            tied: flag("tie_word_embeddings")?,
        })
    }

    /// `keys` are those under the architecture's name.
    pub fn from_gguf(architecture: &str, keys: &Metadata, weights: &Weights) -> Result<Self> {
        keys.expect("expert_count", 0)?;
        keys.expect("attention.causal", true)?;
        keys.refuse_others(GGUF_KEYS)?;
        let layers = keys.require_size("block_count", MAX_LAYERS)?;
        let width = keys.require_size("embedding_length", MAX_WIDTH)?;
        let heads = keys.require_size("attention.head_count", MAX_HEADS)?;
        let kv_heads = keys.size("attention.head_count_kv", MAX_HEADS)?.unwrap_or(heads);
        let head_dim = keys.size("attention.key_length", MAX_HEAD_DIM)?.unwrap_or(width / heads);
        check_heads(keys, heads, kv_heads, head_dim)?;
        keys.expect("attention.value_length", head_dim)?;
        let eps = "attention.layer_norm_rms_epsilon";
        let embedding = weights.tensors.get("token_embd.weight");
        let is_llama = architecture == "llama";
        let trained_context = keys.require_size("context_length", MAX_CONTEXT)?;
        let window = keys.get::<usize>("attention.sliding_window")?;
        if !is_llama && window.is_some_and(|window| window < trained_context) {
            // Only some of Qwen's layers have a window, and the file does not say which.
            return Err(keys.unsupported("attention.sliding_window", &[]));
        }
        Ok(Self {
            hyperparameters: Hyperparameters {
                architecture: architecture.to_owned(),
                layers,
                vocabulary_rows: embedding
                    .and_then(|table| table.shape().first().copied())
                    .unwrap_or(0),
                trained_context,
            },
            width,
            heads,
            kv_heads,
            head_dim,
            eps: keys.positive(eps)?.ok_or_else(|| keys.missing(eps))? as f32,
            rope: Rope::from_gguf(&keys.under("rope."), weights, head_dim)?,
            // For Llama alone, the converter reorders the rows of Q and K.
            rope_style: if is_llama { RopeStyle::Interleaved } else { RopeStyle::Halves },
            windows: vec![window; layers],
            qkv_bias: weights.contains("blk.0.attn_q.bias")
                || weights.contains("blk.0.attn_qkv.bias"),
            output_bias: weights.contains("blk.0.attn_output.bias"),
            logits_bias: weights.contains("output.bias"),
            head_norms: architecture == "qwen3",
            sinks: false,
            mlp_norm: "ffn_norm",
            mlp: Mlp::Gated {
                width: keys.require_size("feed_forward_length", MAX_WIDTH)?,
                biased: weights.contains("blk.0.ffn_up.bias"),
            },
            multipliers: Multipliers::usual(head_dim),
            tied: true,
        })
    }
}

impl Multipliers {
    fn usual(head_dim: usize) -> Self {
        let attention = (head_dim as f32).sqrt().recip();
        Self { embedding: 1.0, attention, residual: 1.0, logits: 1.0 }
    }
}

/// Every key under the architecture's name describes the computation, so others are refused.
const GGUF_KEYS: &[&str] = &[
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "expert_count",
    "expert_used_count",
    "feed_forward_length",
    "rope.",
    "vocab_size",
];

pub fn check_heads(
    source: &Metadata,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
) -> Result<()> {
    if !heads.is_multiple_of(kv_heads) {
        return Err(source.invalid(format!("{heads} heads cannot share {kv_heads} KV heads")));
    }
    if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
        let needs = format!("an even number up to {MAX_HEAD_DIM}");
        return Err(source.invalid(format!("a head has {head_dim} elements; expected {needs}")));
    }
    Ok(())
}

fn first_windowed(model_type: &str, config: &Metadata) -> Result<Option<usize>> {
    Ok(match model_type {
        "mistral" => Some(0),
        "qwen2" | "qwen3" if config.get("use_sliding_window")? == Some(true) => {
            config.get("max_window_layers")?.or(Some(28))
        }
        _ => None,
    })
}

/// Each layer's window. Without `layer_types`, the layers from `first_windowed` on have one.
pub fn windows(
    config: &Metadata,
    layers: usize,
    first_windowed: Option<usize>,
) -> Result<Vec<Option<usize>>> {
    let Some(first_windowed) = first_windowed else { return Ok(vec![None; layers]) };
    // Null means no window, but a key that is left out means the default.
    let is_given = config.values.contains_key("sliding_window");
    let window = if is_given { config.size("sliding_window", MAX_CONTEXT)? } else { Some(4096) };
    let Some(kinds) = config.get::<Vec<&str>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_windowed)).collect());
    };
    if kinds.len() != layers {
        return Err(config.invalid(format!("{layers} layers have {} `layer_types`", kinds.len())));
    }
    let window_of = |kind| match kind {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(window),
        _ => Err(config.unsupported("layer_types", &["full_attention", "sliding_attention"])),
    };
    kinds.into_iter().map(window_of).collect()
}
