//! Llama (arXiv:2302.13971), and the families that differ from it by a setting: Mistral has a
//! sliding window, Qwen2 has biases on queries, keys and values, and Qwen3 normalizes each head.
//! The families with experts start from its settings, and change a few.

mod settings;

use strata_core::decoder::{Step, TOKENS};
use strata_core::{Attention, Builder, RopeStyle, Unary, Value, dims};

use super::experts::Experts;
use super::params::{Names, Params};
use super::rope::Rope;
use super::{Family, Forward, Hyperparameters};
use crate::error::Result;
use crate::formats::weights::Weights;

pub(super) use settings::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, check_heads, windows,
};

const NAMES: &Names = &[
    ("token_embd", "model.embed_tokens"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_sinks", "self_attn.sinks"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];

pub(super) struct Llama {
    pub hyperparameters: Hyperparameters,
    width: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    eps: f32,
    rope: Rope,
    pub rope_style: RopeStyle,
    /// For each layer, how many keys a token sees.
    pub windows: Vec<Option<usize>>,
    qkv_bias: bool,
    output_bias: bool,
    logits_bias: bool,
    pub head_norms: bool,
    /// Whether each head's softmax has a learned term that stands for no key.
    pub sinks: bool,
    /// The name of the norm before the MLP.
    pub mlp_norm: &'static str,
    pub mlp: Mlp,
    pub multipliers: Multipliers,
    /// Whether the embedding may serve as the output head.
    tied: bool,
}

pub(super) enum Mlp {
    Gated { width: usize, biased: bool },
    Experts(Experts),
}

pub(super) struct Multipliers {
    pub embedding: f32,
    /// For the products of queries and keys.
    pub attention: f32,
    /// For what attention and the MLP add to the residual stream.
    pub residual: f32,
    pub logits: f32,
}

/// What every layer needs to know of the tokens in a step.
struct Rows<'a> {
    step: &'a Step,
    rotations: Value,
}

impl Family for Llama {
    fn hyperparameters(&self) -> &Hyperparameters {
        &self.hyperparameters
    }

    fn names(&self) -> &'static Names {
        NAMES
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        match &self.mlp {
            Mlp::Gated { .. } => Ok(()),
            Mlp::Experts(experts) => {
                experts.arrange(weights, self.hyperparameters.layers, self.width)
            }
        }
    }

    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        let table = [self.hyperparameters.vocabulary_rows, self.width];
        let Rope { frequencies, scale } = &self.rope;
        let rotations = g.rotations(step.paging.positions, frequencies, *scale as f32)?;
        let rows = Rows { step, rotations };

        let embedded = g.gather(w.weight("token_embd", &table)?, step.tokens)?;
        let mut x = scaled(g, embedded, self.multipliers.embedding)?;
        for (layer, &window) in self.windows.iter().enumerate() {
            let _scope = g.layer(format!("block.{layer}"));
            x = self.block(g, &w.layer(layer), x, &rows, window)?;
        }
        let x = w.rms_norm("output_norm", g.gather(x, step.wanted)?, self.width, self.eps)?;
        let head = if self.tied && !w.has_weight("output") { "token_embd" } else { "output" };
        let mut logits = w.linear(head, x, table, false)?;
        if self.logits_bias {
            logits = g.add(logits, w.bias("output", self.hyperparameters.vocabulary_rows)?)?;
        }
        let logits = scaled(g, logits, self.multipliers.logits)?;
        Ok(Forward { logits, hidden: None })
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
        let add = |x, y| -> Result<_> { Ok(g.add(x, scaled(g, y, self.multipliers.residual)?)?) };
        let h = w.rms_norm("attn_norm", x, self.width, self.eps)?;
        let x = add(x, self.attention(g, w, h, rows, window)?)?;
        let h = w.rms_norm(self.mlp_norm, x, self.width, self.eps)?;
        match &self.mlp {
            &Mlp::Gated { width, biased } => {
                add(x, gated_mlp(g, w, "", h, [width, self.width], biased)?)
            }
            Mlp::Experts(experts) => add(x, experts.mixture(g, w, h, self.width)?),
        }
    }

    fn attention(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        rows: &Rows,
        window: Option<usize>,
    ) -> Result<Value> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let merged = [(heads + 2 * kv_heads) * head_dim, self.width];
        let project = |name, first: usize, count: usize| -> Result<Value> {
            let outputs = first * head_dim..(first + count) * head_dim;
            let y = w.linear_within("attn_qkv", name, x, outputs, merged, self.qkv_bias)?;
            Ok(g.reshape(y, dims![TOKENS, count, head_dim])?)
        };
        let mut q = project("attn_q", 0, heads)?;
        let mut k = project("attn_k", heads, kv_heads)?;
        let v = project("attn_v", heads + kv_heads, kv_heads)?;
        if self.head_norms {
            q = w.rms_norm("attn_q_norm", q, self.head_dim, self.eps)?;
            k = w.rms_norm("attn_k_norm", k, self.head_dim, self.eps)?;
        }
        let q = g.rope(q, rows.rotations, self.rope_style)?;
        let k = g.rope(k, rows.rotations, self.rope_style)?;

        let settings = Attention { scale: self.multipliers.attention, window };
        let sinks = self.sinks.then(|| w.weight("attn_sinks", &[self.heads])).transpose()?;
        let heads = rows.step.attend(g, [q, k, v], sinks, settings)?;
        let joined_width = self.heads * self.head_dim;
        let joined = g.reshape(heads, dims![TOKENS, joined_width])?;
        w.linear("attn_output", joined, [self.width, joined_width], self.output_bias)
    }
}

/// `suffix` ends the names of its three matrices.
pub(super) fn gated_mlp(
    g: &Builder,
    w: &Params,
    suffix: &str,
    x: Value,
    [inner, width]: [usize; 2],
    biased: bool,
) -> Result<Value> {
    let gate = w.linear(&format!("ffn_gate{suffix}"), x, [inner, width], biased)?;
    let up = w.linear(&format!("ffn_up{suffix}"), x, [inner, width], biased)?;
    w.linear(&format!("ffn_down{suffix}"), swiglu(g, gate, up)?, [width, inner], biased)
}

pub(super) fn swiglu(g: &Builder, gate: Value, up: Value) -> Result<Value> {
    Ok(g.mul(g.unary(Unary::Silu, gate)?, up)?)
}

fn scaled(g: &Builder, x: Value, factor: f32) -> Result<Value> {
    Ok(if factor == 1.0 { x } else { g.mul(x, g.scalar(factor))? })
}
