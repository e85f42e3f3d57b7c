//! GPT-2: learned positions, layer norms, biases everywhere, and an MLP with GELU and no gate.

use serde_json::json;
use strata_core::decoder::Step;
use strata_core::{Builder, Unary};

use super::common::limits::MAX_SIZE;
use super::common::{Family, Forward, ModelConfig, json_key, key};
use crate::error::Result;
use crate::formats::lazy;
use crate::formats::weights::Weights;
use crate::nn::{
    LayerNorm, LmHead, Mlp, Module, Params, Rope, SelfAttention, SequenceModule, StepContext,
    TensorNames, TokenEmbedding,
};

const TENSOR_NAMES: &TensorNames = &[
    ("token_embd", "wte"),
    ("position_embd", "wpe"),
    ("output_norm", "ln_f"),
    ("attn_norm", "ln_1"),
    ("attn_qkv", "attn.c_attn"),
    ("attn_output", "attn.c_proj"),
    ("ffn_norm", "ln_2"),
    ("ffn_up", "mlp.c_fc"),
    ("ffn_down", "mlp.c_proj"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    config.set_json_defaults(json!({"tie_word_embeddings": true}));
    config.expect(json_key("activation_function"), "gelu_new")?;
    config.expect(json_key("scale_attn_weights"), true)?;
    config.expect(json_key("scale_attn_by_inverse_layer_idx"), false)?;
    config.ignore_gguf_keys(&["rope."]);
    let hidden_size = config.hidden_size;
    let eps = config.positive(key("layer_norm_epsilon", "attention.layer_norm_epsilon"))?;
    let size = config.size(key("n_inner", "feed_forward_length"), MAX_SIZE)?;
    let mlp = Mlp::new(hidden_size, size.unwrap_or(4 * hidden_size));
    let attention = config.attention(Rope::none())?;
    Ok(Box::new(Gpt2 {
        embedding: TokenEmbedding::new(config.vocab_size, hidden_size),
        positions: config.context_length,
        num_layers: config.num_layers,
        norm: LayerNorm::new(hidden_size, eps.unwrap_or(1e-5)),
        attention: SelfAttention { qkv_bias: true, output_bias: true, ..attention },
        mlp: Mlp { bias: true, ungated: Some(Unary::GeluTanh), ..mlp },
        head: config.lm_head()?,
    }))
}

struct Gpt2 {
    embedding: TokenEmbedding,
    /// The rows of the table of positions.
    positions: usize,
    num_layers: usize,
    norm: LayerNorm,
    attention: SelfAttention,
    mlp: Mlp,
    head: LmHead,
}

impl Family for Gpt2 {
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        let Self { embedding, norm, attention, mlp, head, .. } = self;
        let context = StepContext::new(step);
        let table = w.weight("position_embd", &[self.positions, norm.size])?;
        let tokens = embedding.forward(g, w, step.tokens)?;
        let mut x = g.add(tokens, g.gather(table, step.paging.positions)?)?;
        for index in 0..self.num_layers {
            let _scope = g.layer(format!("block.{index}"));
            let w = w.layer(index);
            let h = norm.forward(g, &w, "attn_norm", x)?;
            x = g.add(x, attention.forward(g, &w, h, &context)?)?;
            let h = norm.forward(g, &w, "ffn_norm", x)?;
            x = g.add(x, mlp.forward(g, &w, h)?)?;
        }
        let x = norm.forward(g, w, "output_norm", g.gather(x, step.wanted)?)?;
        Ok(Forward { logits: head.forward(g, w, x)?, hidden: None })
    }

    fn tensor_names(&self) -> &TensorNames {
        TENSOR_NAMES
    }

    /// Drops the stored causal masks, and transposes the layers' matrices, which are `[in, out]`.
    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        weights.split_off(|name| name.ends_with(".attn.bias") || name.ends_with(".masked_bias"));
        weights.rename_all("transformer.", "")?;
        weights.rename_all("h.", "model.layers.")?;
        for (name, tensor) in &mut weights.tensors {
            let is_float_matrix = tensor.shape().len() == 2 && tensor.dtype().block_len() == 1;
            if name.starts_with("model.layers.") && is_float_matrix {
                *tensor = lazy::transposed(tensor.clone())?;
            }
        }
        Ok(())
    }
}
