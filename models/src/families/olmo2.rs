//! OLMo 2 (arXiv:2501.00656) and OLMo 3: blocks that normalize the result of each part in place of
//! its input. In OLMo 3, three layers of four have a sliding window.

use serde_json::json;
use strata_core::{Builder, Value};

use super::common::{CausalLm, Family, ModelConfig, gguf_key};
use crate::error::Result;
use crate::nn::{
    Mlp, Module, Params, RmsNorm, Rope, SelfAttention, SequenceModule, StepContext, TensorNames,
};

const TENSOR_NAMES: &TensorNames = &[("post_ffw_norm", "post_feedforward_layernorm")];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"rms_norm_eps": 1e-5}));
    if config.architecture == "olmo3" {
        config.set_json_defaults(json!({"sliding_window": 4096, "rope_theta": 5e5}));
    }
    let norm = config.rms_norm()?;
    let [full_rope, window_rope] = config.full_and_window_ropes()?;
    let mut full = config.attention(full_rope)?;
    full.joint_qk_norm = Some(norm);
    let mlp = config.mlp()?;

    let layer = |window| {
        let attention = match window {
            Some(_) => full.with_rope(window_rope.clone()).with_window(window),
            None => full.clone(),
        };
        PostNormLayer { norm, attention, mlp: mlp.clone() }
    };
    let decoder = config.decoder(windows(config)?.into_iter().map(layer))?;
    Ok(Box::new(CausalLm { tensor_names: TENSOR_NAMES, ..CausalLm::new(decoder) }))
}

/// Returns each layer's window. Unless the file lists the layers, every fourth has none.
fn windows(config: &ModelConfig) -> Result<Vec<Option<usize>>> {
    if config.layer_types()?.is_some() {
        return config.sliding_windows(0);
    }
    let window = config.sliding_window()?;
    let usual = || (1..=config.num_layers).map(|nth| !nth.is_multiple_of(4)).collect();
    let pattern: Vec<bool> =
        config.for_each_layer(gguf_key("attention.sliding_window_pattern"))?.unwrap_or_else(usual);
    Ok(pattern.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// `x += norm(attention(x))`, and then `x += norm(mlp(x))`.
struct PostNormLayer {
    norm: RmsNorm,
    attention: SelfAttention,
    mlp: Mlp,
}

impl SequenceModule for PostNormLayer {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let h = self.attention.forward(g, w, x, context)?;
        let x = g.add(x, self.norm.forward(g, w, "post_attention_norm", h)?)?;
        let h = self.mlp.forward(g, w, x)?;
        Ok(g.add(x, self.norm.forward(g, w, "post_ffw_norm", h)?)?)
    }

    fn rope(&self) -> Option<&Rope> {
        self.attention.rope()
    }
}
