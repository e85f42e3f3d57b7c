//! Mistral Small 3 and Ministral 3, without their vision towers: Mistral's blocks, in the second
//! with YaRN and with queries that grow longer with the position.

use serde_json::json;
use strata_core::ScaleGrowth;

use super::common::{CausalLm, Family, ModelConfig, json_key, keep_language_model, key};
use crate::error::Result;
use crate::nn::{DecoderLayer, Rope};

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    if config.has(json_key("kv_lora_rank")) {
        return Err(config.invalid("this is Mistral 4, whose latent attention is not supported"));
    }
    config.set_json_defaults(json!({"rms_norm_eps": 1e-5}));
    let norm = config.rms_norm()?;
    let rope = rope(config)?;
    let attention = config.attention(rope)?;
    let mlp = config.mlp()?;

    let layer = |window| DecoderLayer::new(norm, attention.with_window(window), mlp.clone());
    let decoder = config.decoder(config.sliding_windows(0)?.into_iter().map(layer))?;
    Ok(Box::new(CausalLm { prepare: keep_language_model, ..CausalLm::new(decoder) }))
}

fn rope(config: &mut ModelConfig) -> Result<Rope> {
    let mut take = |key| config.take_rope_setting(key).map(|x| x.filter(|&value| value != 0.0));
    take(json_key("max_position_embeddings"))?;
    let rate = take(key("llama_4_scaling_beta", "attention.temperature_scale"))?;
    let mscale = take(json_key("mscale"))?;
    let mscale_all_dim = take(key("mscale_all_dim", "rope.scaling.yarn_log_multiplier"))?;
    let mut rope = config.permuted_rope()?;

    // These two weigh the logarithm in YaRN's scale, above and below the line of a fraction.
    let mscale = mscale.or(config.is_gguf().then_some(1.0));
    let is_scale_given = config.rope_setting(json_key("attention_factor"))?.is_some();
    if let Some((above, below)) = mscale.zip(mscale_all_dim).filter(|_| !is_scale_given) {
        let logarithm = rope.scale - 1.0;
        rope.scale = (1.0 + above * logarithm) / (1.0 + below * logarithm);
    }
    if let Some(rate) = rate {
        let period =
            key("original_max_position_embeddings", "rope.scaling.original_context_length");
        let period = config.rope_setting(period)?.ok_or_else(|| config.missing(period))?;
        rope.query_growth = Some(ScaleGrowth { rate: rate as f32, period: period as u32 });
    }
    Ok(rope)
}
