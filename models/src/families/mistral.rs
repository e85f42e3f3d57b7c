//! Mistral (arXiv:2310.06825): Llama's blocks with sliding-window attention.

use serde_json::json;

use super::common::{CausalLm, Family, ModelConfig};
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"sliding_window": 4096}));
    let norm = config.rms_norm()?;
    let attention = config.attention(config.permuted_rope()?)?;
    let mlp = config.mlp()?;

    let layer = |window| DecoderLayer::new(norm, attention.with_window(window), mlp.clone());
    let decoder = config.decoder(config.sliding_windows(0)?.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder)))
}
