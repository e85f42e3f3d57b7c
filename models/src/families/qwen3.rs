//! Qwen3 (arXiv:2505.09388): Llama's blocks with a norm on each query and key head.

use serde_json::json;

use super::common::{CausalLm, Family, ModelConfig};
use super::qwen2;
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"head_dim": 128}));
    let windows = qwen2::windows(config)?;
    let norm = config.rms_norm()?;
    let attention = config.attention(config.rope()?)?.with_qk_norm(norm);
    let mlp = config.mlp()?;

    let layer = |window| DecoderLayer::new(norm, attention.with_window(window), mlp.clone());
    let decoder = config.decoder(windows.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder)))
}
