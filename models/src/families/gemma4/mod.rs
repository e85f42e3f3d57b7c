//! Gemma 4: Gemma 3's blocks, with longer heads in the layers that see the whole context. The 26B
//! model has experts beside each MLP. In E2B and E4B each layer has an embedding of its own, and
//! the last layers attend to the KV cache of earlier ones.
//!
//! This file reads the settings, and [`model`] builds the graph.

mod model;

use serde_json::{Map, Value as Json, json};

use self::model::{Block, Gemma4, GemmaAttention};
use super::common::limits::{MAX_EXPERTS, MAX_HEAD_DIM, MAX_SIZE};
use super::common::{Family, ModelConfig, gguf_key, json_key, key};
use super::gemma3;
use crate::error::Result;
use crate::nn::{MixtureOfExperts, Mlp, Rope, TokenEmbedding};

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let is_unified = config.architecture.starts_with("gemma4_unified");
    config.set_json_defaults(json!({
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": if is_unified { 1024 } else { 512 },
        "hidden_size_per_layer_input": if is_unified { 0 } else { 256 },
        "tie_word_embeddings": true,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    }));
    // The tokens of an image see each other, but text stays causal.
    config.expect(json_key("use_bidirectional_attention"), "vision")?;
    config.expect(json_key("attention_bias"), false)?;

    let mut is_local = gemma3::local_layers(config)?;
    // transformers makes the last layer a global one, whatever the file says.
    if let Some(last) = is_local.last_mut().filter(|_| !config.is_gguf()) {
        *last = false;
    }
    let shared = config.get::<usize>(key("num_kv_shared_layers", "attention.shared_kv_layers"))?;
    let first_shared = config.num_layers.saturating_sub(shared.unwrap_or(0));
    let block = |index: usize| -> Result<Block> {
        let is_shared = index >= first_shared;
        let source = is_local[..first_shared].iter().rposition(|&x| x == is_local[index]);
        let no_source = || config.invalid(format!("layer {index} has no KV cache to share"));
        let kv_source = is_shared.then(|| source.ok_or_else(no_source)).transpose()?;
        let view = layer_view(config, index, is_local[index])?;
        // E2B makes up for the keys that a layer lacks with a wider MLP.
        let is_doubled = is_shared && config.flag(json_key("use_double_wide_mlp"))?;
        let mlp = gemma3::mlp(config, view.intermediate_size()? << usize::from(is_doubled))?;
        Ok(Block {
            attention: attention(&view, index, is_local[index])?,
            kv_source,
            experts: experts(config, &mlp)?,
            mlp,
        })
    };
    let per_layer_size = key("hidden_size_per_layer_input", "embedding_length_per_layer_input");
    let per_layer_size = match config.get::<usize>(per_layer_size)? {
        None | Some(0) => None,
        Some(_) => config.size(per_layer_size, MAX_HEAD_DIM)?,
    };
    let mut embedding = TokenEmbedding::new(config.vocab_size, config.hidden_size);
    embedding.scale = (config.hidden_size as f32).sqrt();
    Ok(Box::new(Gemma4 {
        embedding,
        per_layer_size,
        blocks: (0..config.num_layers).map(block).collect::<Result<_>>()?,
        norm: config.rms_norm()?,
        head: gemma3::lm_head(config)?,
    }))
}

/// Returns the attention of a layer, given its [`layer_view`].
fn attention(config: &ModelConfig, index: usize, is_local: bool) -> Result<GemmaAttention> {
    let rope = if is_local {
        gemma3::local_rope(config, config.head_dim()?)?
    } else {
        global_rope(config)?
    };
    let window = config.sliding_window()?.filter(|_| is_local);
    let mut heads = config.attention(rope)?.with_window(window);
    heads.scale = 1.0;
    let has = |name| config.gguf_has_tensor(&format!("blk.{index}.{name}.weight"));
    let keys_are_values = match config.is_gguf() {
        true => !has("attn_v") && !has("attn_qkv"),
        false => config.flag(json_key("attention_k_eq_v"))?,
    };
    Ok(GemmaAttention { heads, keys_are_values: keys_are_values && !is_local })
}

/// Returns the settings with one layer's sizes under the usual keys.
fn layer_view<'a>(
    config: &ModelConfig<'a>,
    index: usize,
    is_local: bool,
) -> Result<ModelConfig<'a>> {
    let mut gguf = json!({});
    for name in ["attention.head_count_kv", "feed_forward_length"] {
        if config.get::<Json>(gguf_key(name))?.is_some_and(|value| value.is_array()) {
            let values = config.for_each_layer::<Json>(gguf_key(name))?;
            gguf[name] = values.map(|mut values| values.swap_remove(index)).into();
        }
    }
    for (usual, local) in [
        ("attention.key_length", "attention.key_length_swa"),
        ("attention.value_length", "attention.value_length_swa"),
    ] {
        if let Some(len) = config.get::<usize>(gguf_key(local))?.filter(|_| is_local) {
            gguf[usual] = len.into();
        }
    }
    Ok(config.with(json_overrides(config, index, is_local)?, gguf))
}

/// Returns the keys of config.json that have other values in one layer. The released files have
/// two keys for that, and transformers now saves an object for each layer.
fn json_overrides(config: &ModelConfig, index: usize, is_local: bool) -> Result<Json> {
    const KNOWN: [&str; 2] = ["head_dim", "num_key_value_heads"];
    let by_layer = json_key("per_layer_config");
    if let Some(layers) = config.get::<Map<String, Json>>(by_layer)? {
        let own = layers.into_iter().find(|(layer, _)| layer.parse() == Ok(index));
        let own = own.map_or(json!({}), |(_, keys)| keys);
        let is_known = own.as_object().is_some_and(|x| x.keys().all(|key| KNOWN.contains(&&**key)));
        return if is_known { Ok(own) } else { Err(config.unsupported(by_layer, &KNOWN)) };
    }
    let mut own = json!({});
    if !is_local {
        own["head_dim"] = config.get(json_key("global_head_dim"))?.unwrap_or(512_usize).into();
        let kv_heads = config.get::<usize>(json_key("num_global_key_value_heads"))?;
        if let (Some(count), true) = (kv_heads, config.flag(json_key("attention_k_eq_v"))?) {
            own["num_key_value_heads"] = count.into();
        }
    }
    Ok(own)
}

/// Returns proportional RoPE, which has the frequencies of a whole head but turns only the fastest
/// pairs. A GGUF stops the others with huge divisors.
fn global_rope(config: &ModelConfig) -> Result<Rope> {
    let view = gemma3::global_view(config)?;
    let mut keys = gemma3::rope_keys(config, "full_attention")?;
    if keys["rope_type"] != "proportional" {
        return view.rope();
    }
    let share = keys["partial_rotary_factor"].take().as_f64().unwrap_or(1.0);
    keys["rope_type"] = if keys["factor"].is_null() { "default" } else { "linear" }.into();
    let mut rope = view.with(json!({"rope_parameters": keys}), json!({})).rope()?;
    let turned = (share * rope.frequencies.len() as f64) as usize;
    rope.frequencies.iter_mut().skip(turned).for_each(|frequency| *frequency = 0.0);
    Ok(rope)
}

/// Returns the experts that run beside `mlp`, if the model has any.
fn experts(config: &ModelConfig, mlp: &Mlp) -> Result<Option<MixtureOfExperts>> {
    let count = key("num_experts", "expert_count");
    let has_experts = config.flag(json_key("enable_moe_block"))?
        || config.get(gguf_key("expert_count"))?.unwrap_or(0_usize) > 0;
    if !has_experts {
        return Ok(None);
    }
    let count = config.require_size(count, MAX_EXPERTS)?;
    let top_k = config.require_size(key("top_k_experts", "expert_used_count"), count)?;
    let size = config.first_present(&["expert_intermediate_size", "moe_intermediate_size"]);
    let size = config.require_size(key(size, "expert_feed_forward_length"), MAX_SIZE)?;
    let mut experts = MixtureOfExperts::new(config.hidden_size, size, count, top_k);
    experts.activation = mlp.activation.clone();
    Ok(Some(experts))
}
