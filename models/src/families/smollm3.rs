//! SmolLM3: Llama in which every fourth layer has no RoPE.

use serde_json::{Value, json};

use super::common::limits::MAX_LAYERS;
use super::common::{CausalLm, Family, ModelConfig, json_key, key};
use crate::error::Result;
use crate::nn::{DecoderLayer, Rope};

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(
        json!({"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": true}),
    );
    config.expect(json_key("use_sliding_window"), false)?;
    let norm = config.rms_norm()?;
    let attention = config.attention(config.permuted_rope()?)?;
    let mlp = config.mlp()?;

    let layer = |has_rope| match has_rope {
        true => DecoderLayer::new(norm, attention.clone(), mlp.clone()),
        false => DecoderLayer::new(norm, attention.with_rope(Rope::none()), mlp.clone()),
    };
    let decoder = config.decoder(layers_with_rope(config)?.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder)))
}

/// Returns for each layer whether it has RoPE. In spite of its name, `no_rope_layers` has a 1 for
/// those that do.
fn layers_with_rope(config: &ModelConfig) -> Result<Vec<bool>> {
    let listed = config.for_each_layer::<Value>(key("no_rope_layers", "attention.rope_pattern"))?;
    let interval = config.size(json_key("no_rope_layer_interval"), MAX_LAYERS)?.unwrap_or(4);
    Ok(match listed {
        Some(flags) => flags.into_iter().map(|flag| flag != 0 && flag != false).collect(),
        None => (1..=config.num_layers).map(|nth| !nth.is_multiple_of(interval)).collect(),
    })
}
