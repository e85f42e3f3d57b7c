//! Extends a model's context by YaRN where the user asks for it.

use serde_json::{Value, json};

use super::config::ModelConfig;
use super::limits::MAX_CONTEXT;
use super::rope::json_rope_keys;
use crate::error::Result;

impl ModelConfig<'_> {
    /// Gives the settings the keys of a file whose RoPE is stretched by `factor`, and the context
    /// that goes with them. `original` is the context before, if it is not the file's.
    pub(super) fn extend_by_yarn(&mut self, factor: f64, original: Option<usize>) -> Result<()> {
        let original = original.unwrap_or(self.context_length);
        let was_scaled = match self.is_gguf() {
            true => self.set_gguf_yarn(factor, original),
            false => self.set_json_yarn(factor, original)?,
        };
        if was_scaled {
            let problem = "the model already scales its RoPE, so `yarn_factor` cannot extend it";
            return Err(self.invalid(problem));
        }
        self.context_length = ((original as f64 * factor) as usize).min(MAX_CONTEXT);
        Ok(())
    }

    /// Returns whether the file had a scaling of its own.
    fn set_gguf_yarn(&mut self, factor: f64, original: usize) -> bool {
        let tensors = ["rope_freqs.weight", "rope_factors_long.weight"];
        let has_divisors = tensors.iter().any(|name| self.gguf_has_tensor(name));
        let values = &mut self.keys.values;
        let old_type = values.insert("rope.scaling.type".into(), "yarn".into());
        let old_factor = values.insert("rope.scaling.factor".into(), factor.into());
        let old_factor = old_factor.or_else(|| values.remove("rope.scale_linear"));
        values.insert("rope.scaling.original_context_length".into(), original.into());
        let is_on = old_type.is_none_or(|name| name != "none");
        has_divisors || is_on && old_factor.is_some_and(|factor| factor != 1.0)
    }

    /// Returns whether the file had a scaling of its own.
    fn set_json_yarn(&mut self, factor: f64, original: usize) -> Result<bool> {
        let mut all = Value::Object(json_rope_keys(&self.keys)?.values);
        // Where RoPE goes by the type of layer, only full attention sees further than before.
        let has_types = all["full_attention"].is_object();
        let keys = if has_types { &mut all["full_attention"] } else { &mut all };
        let was_scaled =
            ["rope_type", "type"].iter().any(|key| !keys[key].is_null() && keys[key] != "default");
        keys["rope_type"] = json!("yarn");
        keys["factor"] = json!(factor);
        keys["original_max_position_embeddings"] = json!(original);
        self.keys.values.remove("rope_scaling");
        self.keys.values.insert("rope_parameters".into(), all);
        Ok(was_scaled)
    }
}
