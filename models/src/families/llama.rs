//! Llama (arXiv:2302.13971): pre-norm blocks of grouped-query attention with RoPE, and SwiGLU.

use super::common::{CausalLm, Family, ModelConfig};
use crate::error::Result;
use crate::nn::DecoderLayer;

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let norm = config.rms_norm()?;
    let attention = config.attention(config.permuted_rope()?)?;
    let mlp = config.mlp()?;
    // Llama has no window, but a GGUF of this architecture may be a Mistral.
    let windows =
        if config.is_gguf() { config.sliding_windows(0)? } else { config.full_windows()? };

    let layer = |window| DecoderLayer::new(norm, attention.with_window(window), mlp.clone());
    let decoder = config.decoder(windows.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder)))
}
