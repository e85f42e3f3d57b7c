//! Takes the language model out of the safetensors of a model that also sees or hears.

use crate::error::Result;
use crate::formats::weights::Weights;

/// Drops any tower that is left, such as one for sound, and gives the language model's tensors their usual names.
pub fn keep_language_model(weights: &mut Weights) -> Result<()> {
    let is_text = |name: &str| name.contains("language_model.");
    if weights.tensors.keys().any(|name| is_text(name)) {
        weights.split_off(|name| !is_text(name) && !name.starts_with("lm_head."));
    }
    weights.rename_all("model.language_model.", "model.")?;
    weights.rename_all("language_model.", "")
}
