//! Phi-3 (arXiv:2404.14219) and Phi-4: Llama's blocks with fused matrices, and optionally partial
//! RoPE, LongRoPE and a sliding window in every layer.

use serde_json::json;

use super::common::{CausalLm, Family, ModelConfig, gguf_key};
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"rms_norm_eps": 1e-5}));
    let norm = config.rms_norm()?;
    let attention = config.attention(config.partial_rope(1.0)?)?.with_window(window(config)?);
    let mlp = config.mlp()?;

    let layer = |_| DecoderLayer::new(norm, attention.clone(), mlp.clone());
    let decoder = config.decoder((0..config.num_layers).map(layer))?;
    Ok(Box::new(CausalLm::new(decoder)))
}

/// Returns the window of every layer. The first GGUFs of Phi-3, Microsoft's among them, have no
/// key for it, so their context length has to tell which release they are.
fn window(config: &ModelConfig) -> Result<Option<usize>> {
    if !config.is_gguf() || config.has(gguf_key("attention.sliding_window")) {
        return config.sliding_window();
    }
    match config.context_length {
        4096 => Ok(Some(2047)),
        131_072 if !config.gguf_has_tensor("rope_factors_long.weight") => Err(config.invalid(
            "this 128k Phi-3 was converted without its LongRoPE factors; use a newer GGUF",
        )),
        _ => Ok(None),
    }
}
