//! Reads the settings that the hybrids share. A key that is left out has the value that the
//! format's own reader gives it.

use strata_core::Unary;

use super::{DeltaNet, GatedAttention, Hybrid, Mixer, Mlp};
use crate::error::Result;
use crate::families::experts::Experts;
use crate::families::llama::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, check_heads,
};
use crate::families::rope::Rope;
use crate::families::{Hyperparameters, qwen3_moe};
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

const MAX_TAPS: usize = 16;
const INTERVAL: &str = "full_attention_interval";

impl Hybrid {
    /// `turned` is the share of a head that RoPE turns, where the file does not say.
    pub fn from_config(config: &Metadata, has_experts: bool, turned: f64) -> Result<Self> {
        config.expect("hidden_act", "silu")?;
        config.expect("attention_bias", false)?;
        config.expect("attn_output_gate", true)?;
        let layers = config.require_size("num_hidden_layers", MAX_LAYERS)?;
        let heads = config.require_size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = config.require_size("num_key_value_heads", MAX_HEADS)?;
        let head_dim = config.size("head_dim", MAX_HEAD_DIM)?.unwrap_or(256);
        check_heads(config, heads, kv_heads, head_dim)?;
        let rope = Rope::partial_from_config(config, head_dim, turned)?;
        let delta_net = DeltaNet {
            key_heads: config.require_size("linear_num_key_heads", MAX_HEADS)?,
            key_len: config.require_size("linear_key_head_dim", MAX_HEAD_DIM)?,
            value_heads: config.require_size("linear_num_value_heads", MAX_HEADS)?,
            value_len: config.require_size("linear_value_head_dim", MAX_HEAD_DIM)?,
            taps: Self::taps(config, "linear_conv_kernel_dim")?,
            output_gate: Unary::Silu,
        };
        let mlp = if has_experts {
            let routed = Experts::from_config(config, "moe_intermediate_size", qwen3_moe::arrange)?;
            let shared_inner = config.require_size("shared_expert_intermediate_size", MAX_WIDTH)?;
            Mlp::Experts { routed, shared_inner }
        } else {
            Mlp::Gated { inner: config.require_size("intermediate_size", MAX_WIDTH)? }
        };
        Ok(Self {
            hyperparameters: Hyperparameters {
                architecture: config.require("model_type")?,
                layers,
                vocabulary_rows: config.require_size("vocab_size", MAX_WIDTH)?,
                trained_context: config.require_size("max_position_embeddings", MAX_CONTEXT)?,
            },
            width: config.require_size("hidden_size", MAX_WIDTH)?,
            eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            mixers: config_mixers(config, layers)?,
            delta_net: checked(delta_net, config)?,
            attention: GatedAttention { heads, kv_heads, head_dim, rope, indexer: None },
            mlp,
            tied: config.get("tie_word_embeddings")?.unwrap_or(false),
        })
    }

    /// `keys` are those under the architecture's name, less any that the family has dealt with.
    pub fn from_gguf(architecture: &str, keys: &Metadata, weights: &Weights) -> Result<Self> {
        keys.expect("attention.causal", true)?;
        keys.refuse_others(GGUF_KEYS)?;
        let has = |part| weights.tensors.keys().any(|name| name.contains(part));
        if has(".nextn.") && !has("blk.0.") {
            let advice = "this is only an MTP head; give it to its model with `--draft-weights`";
            return Err(keys.invalid(advice));
        }
        let blocks = keys.require_size("block_count", MAX_LAYERS)?;
        let layers = blocks.saturating_sub(keys.get("nextn_predict_layers")?.unwrap_or(0));
        let heads = keys.require_size("attention.head_count", MAX_HEADS)?;
        let kv_heads = keys.require_size("attention.head_count_kv", MAX_HEADS)?;
        let head_dim = keys.require_size("attention.key_length", MAX_HEAD_DIM)?;
        check_heads(keys, heads, kv_heads, head_dim)?;
        keys.expect("attention.value_length", head_dim)?;
        let rope = Rope::partial_from_gguf(&keys.under("rope."), weights, head_dim)?;
        let mlp = if keys.get("expert_count")?.unwrap_or(0_usize) > 0 {
            let shared_inner = keys.require_size("expert_shared_feed_forward_length", MAX_WIDTH)?;
            let mut routed = Experts::from_gguf(keys)?;
            // A draft head may still come as safetensors.
            routed.arrange = qwen3_moe::arrange;
            Mlp::Experts { routed, shared_inner }
        } else {
            Mlp::Gated { inner: keys.require_size("feed_forward_length", MAX_WIDTH)? }
        };
        let eps = "attention.layer_norm_rms_epsilon";
        let embedding = weights.tensors.get("token_embd.weight");
        Ok(Self {
            hyperparameters: Hyperparameters {
                architecture: architecture.to_owned(),
                layers,
                vocabulary_rows: embedding.map_or(0, |table| table.spec().rows()),
                trained_context: keys.require_size("context_length", MAX_CONTEXT)?,
            },
            width: keys.require_size("embedding_length", MAX_WIDTH)?,
            eps: keys.positive(eps)?.ok_or_else(|| keys.missing(eps))? as f32,
            mixers: gguf_mixers(keys, layers)?,
            delta_net: gguf_delta_net(keys)?,
            attention: GatedAttention { heads, kv_heads, head_dim, rope, indexer: None },
            mlp,
            tied: true,
        })
    }

    /// Whether the shares of the chosen experts add up to 1, as they do unless this is called.
    pub fn normalize_shares(&mut self, normalized: bool) {
        if let Mlp::Experts { routed, .. } = &mut self.mlp {
            routed.normalized = normalized;
        }
    }

    /// The length of a convolution.
    pub fn taps(source: &Metadata, key: &str) -> Result<usize> {
        match source.size(key, MAX_TAPS)?.unwrap_or(4) {
            1 => Err(source.unsupported(key, &[&format!("2 to {MAX_TAPS}")])),
            taps => Ok(taps),
        }
    }
}

const GGUF_KEYS: &[&str] = &[
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "attention.recurrent_layers",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "expert_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
    INTERVAL,
    "nextn_predict_layers",
    "rope.",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "vocab_size",
];

/// GGUF describes a DeltaNet by Mamba's keys.
fn gguf_delta_net(keys: &Metadata) -> Result<DeltaNet> {
    let value_heads = keys.require_size("ssm.time_step_rank", MAX_HEADS)?;
    let delta_net = DeltaNet {
        key_heads: keys.require_size("ssm.group_count", MAX_HEADS)?,
        key_len: keys.require_size("ssm.state_size", MAX_HEAD_DIM)?,
        value_heads,
        value_len: keys.require_size("ssm.inner_size", value_heads * MAX_HEAD_DIM)? / value_heads,
        taps: Hybrid::taps(keys, "ssm.conv_kernel")?,
        output_gate: Unary::Silu,
    };
    checked(delta_net, keys)
}

fn checked(delta_net: DeltaNet, source: &Metadata) -> Result<DeltaNet> {
    let DeltaNet { key_heads, value_heads, .. } = delta_net;
    if !value_heads.is_multiple_of(key_heads) {
        let problem = format!("{value_heads} value heads cannot share {key_heads} key heads");
        return Err(source.invalid(problem));
    }
    Ok(delta_net)
}

fn config_mixers(config: &Metadata, layers: usize) -> Result<Vec<Mixer>> {
    let Some(kinds) = config.get::<Vec<&str>>("layer_types")? else {
        return by_interval(config, layers);
    };
    if kinds.len() != layers {
        return Err(config.invalid(format!("{layers} layers have {} `layer_types`", kinds.len())));
    }
    // Whether attention has an indexer goes by the family: released files call both kinds full.
    let mixer = |kind| match kind {
        "linear_attention" => Ok(Mixer::DeltaNet),
        "full_attention" | "indexed_attention" => Ok(Mixer::Attention),
        _ => Err(config.unsupported("layer_types", &["linear_attention", "full_attention"])),
    };
    kinds.into_iter().map(mixer).collect()
}

fn gguf_mixers(keys: &Metadata, layers: usize) -> Result<Vec<Mixer>> {
    let key = "attention.recurrent_layers";
    let Some(flags) = keys.get::<Vec<bool>>(key)? else { return by_interval(keys, layers) };
    let problem = || keys.invalid(format!("`{key}` tells of {} of {layers} layers", flags.len()));
    let mixer = |&is_recurrent| if is_recurrent { Mixer::DeltaNet } else { Mixer::Attention };
    Ok(flags.get(..layers).ok_or_else(problem)?.iter().map(mixer).collect())
}

fn by_interval(source: &Metadata, layers: usize) -> Result<Vec<Mixer>> {
    let interval = source.size(INTERVAL, MAX_LAYERS)?.unwrap_or(4);
    let mixer =
        |nth: usize| if nth.is_multiple_of(interval) { Mixer::Attention } else { Mixer::DeltaNet };
    Ok((1..=layers).map(mixer).collect())
}
