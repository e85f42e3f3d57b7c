//! Qwen2 (arXiv:2407.10671): Llama's blocks with biases on queries, keys and values, and
//! optionally a sliding window in the later layers.

use serde_json::json;

use super::common::{CausalLm, Family, ModelConfig, json_key};
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let windows = windows(config)?;
    let norm = config.rms_norm()?;
    let mut attention = config.attention(config.rope()?)?;
    // No key of config.json tells of the biases.
    if !config.is_gguf() {
        attention.qkv_bias = true;
        attention.output_bias = false;
    }
    let mlp = config.mlp()?;

    let layer = |window| DecoderLayer::new(norm, attention.with_window(window), mlp.clone());
    let decoder = config.decoder(windows.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder)))
}

/// Returns each layer's window. With `use_sliding_window`, those from `max_window_layers` on have one.
pub(super) fn windows(config: &mut ModelConfig) -> Result<Vec<Option<usize>>> {
    if !config.flag(json_key("use_sliding_window"))? {
        return config.full_windows();
    }
    config.set_json_defaults(json!({"sliding_window": 4096}));
    config.sliding_windows(config.get(json_key("max_window_layers"))?.unwrap_or(28))
}
