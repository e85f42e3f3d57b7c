//! Llama (arXiv:2302.13971), and the families that differ from it by a setting: Mistral has a
//! sliding window, Qwen2 has biases on queries, keys and values, and Qwen3 normalizes each head.

mod settings;

use strata_core::decoder::{Step, TOKENS};
use strata_core::{Attention, Builder, RopeStyle, Unary, Value, dims};

use super::params::{Names, Params};
use super::rope::Rope;
use super::{Facts, Family};
use crate::error::Result;

/// The values of `model_type` in config.json.
pub(super) const MODEL_TYPES: &[&str] = &["llama", "mistral", "qwen2", "qwen3"];
/// The values of `general.architecture` in GGUF, where Mistral is a `llama`.
pub(super) const ARCHITECTURES: &[&str] = &["llama", "qwen2", "qwen3"];

const NAMES: &Names = &[
    ("token_embd", "model.embed_tokens"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];

pub(super) struct Llama {
    facts: Facts,
    width: usize,
    mlp_width: usize,
    heads: usize,
    kv_heads: usize,
    head_len: usize,
    eps: f32,
    rope: Rope,
    rope_style: RopeStyle,
    /// For each layer, how many keys a token sees.
    windows: Vec<Option<usize>>,
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    head_norms: bool,
    /// Whether the embedding may serve as the output head.
    tied: bool,
}

/// What every layer needs to know of the tokens in a step.
struct Rows<'a> {
    step: &'a Step,
    rotations: Value,
}

impl Family for Llama {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn names(&self) -> &'static Names {
        NAMES
    }

    fn logits(&self, g: &Builder, w: &Params, step: &Step) -> Result<Value> {
        let table = [self.facts.vocabulary_rows, self.width];
        let Rope { frequencies, scale } = &self.rope;
        let rotations = g.rotations(step.paging.positions, frequencies, *scale as f32)?;
        let rows = Rows { step, rotations };

        let mut x = g.gather(w.weight("token_embd", &table)?, step.tokens)?;
        for (layer, &window) in self.windows.iter().enumerate() {
            let _scope = g.scope(format!("block.{layer}"));
            x = self.block(g, &w.layer(layer), x, &rows, window)?;
        }
        let x = w.rms_norm("output_norm", g.gather(x, step.wanted)?, self.width, self.eps)?;
        let head = if self.tied && !w.has_weight("output") { "token_embd" } else { "output" };
        w.linear(head, x, table, false)
    }
}

impl Llama {
    fn block(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        rows: &Rows,
        window: Option<usize>,
    ) -> Result<Value> {
        let h = w.rms_norm("attn_norm", x, self.width, self.eps)?;
        let x = g.add(x, self.attention(g, w, h, rows, window)?)?;
        let h = w.rms_norm("ffn_norm", x, self.width, self.eps)?;
        Ok(g.add(x, self.gated_mlp(g, w, h)?)?)
    }

    fn attention(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        rows: &Rows,
        window: Option<usize>,
    ) -> Result<Value> {
        let project = |name, heads| -> Result<Value> {
            let y = w.linear(name, x, [heads * self.head_len, self.width], self.qkv_bias)?;
            Ok(g.reshape(y, dims![TOKENS, heads, self.head_len])?)
        };
        let mut q = project("attn_q", self.heads)?;
        let mut k = project("attn_k", self.kv_heads)?;
        let v = project("attn_v", self.kv_heads)?;
        if self.head_norms {
            q = w.rms_norm("attn_q_norm", q, self.head_len, self.eps)?;
            k = w.rms_norm("attn_k_norm", k, self.head_len, self.eps)?;
        }
        let q = g.rope(q, rows.rotations, self.rope_style)?;
        let k = g.rope(k, rows.rotations, self.rope_style)?;

        let settings = Attention { scale: (self.head_len as f32).sqrt().recip(), window };
        let heads = rows.step.attend(g, [q, k, v], None, settings)?;
        let joined_width = self.heads * self.head_len;
        let joined = g.reshape(heads, dims![TOKENS, joined_width])?;
        w.linear("attn_output", joined, [self.width, joined_width], self.output_bias)
    }

    fn gated_mlp(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let gate = w.linear("ffn_gate", x, [self.mlp_width, self.width], self.mlp_bias)?;
        let up = w.linear("ffn_up", x, [self.mlp_width, self.width], self.mlp_bias)?;
        let hidden = g.mul(g.unary(Unary::Silu, gate)?, up)?;
        w.linear("ffn_down", hidden, [self.width, self.mlp_width], self.mlp_bias)
    }
}
