//! Causal self-attention over the paged KV cache, plain or with an output gate.

use strata_core::decoder::TOKENS;
use strata_core::{Attention, Builder, Unary, Value, dims};

use super::linear::Linear;
use super::module::{SequenceModule, StepContext};
use super::norm::RmsNorm;
use super::params::Params;
use super::rope::Rope;
use crate::error::Result;

/// Causal self-attention (arXiv:1706.03762) with grouped queries (arXiv:2305.13245) and RoPE.
///
/// It reads the [`Linear`] layers `attn_q`, `attn_k` and `attn_v`, which may be fused as
/// `attn_qkv`, and `attn_output`.
///
/// ```
/// use strata_models::nn::{RmsNorm, Rope, SelfAttention};
///
/// // 32 heads of 128 elements share 8 KV heads, and a token sees the last 4096.
/// let attention = SelfAttention::new(4096, 32, 8, 128, Rope::new(1e6, 128))
///     .with_qk_norm(RmsNorm::new(128, 1e-6))
///     .with_window(Some(4096));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelfAttention {
    /// The length of a token's input and output.
    pub hidden_size: usize,
    /// The number of query heads.
    pub num_heads: usize,
    /// The number of key and value heads, which divides `num_heads`.
    pub num_kv_heads: usize,
    /// The length of each head.
    pub head_dim: usize,
    /// The rotation of queries and keys.
    pub rope: Rope,
    /// The factor on the products of queries and keys.
    pub scale: f32,
    /// How many tokens each token sees, itself included, if not all that came before.
    pub window: Option<usize>,
    /// Whether the projections to queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    pub output_bias: bool,
    /// A norm of each query and key head before RoPE. It reads `attn_q_norm` and `attn_k_norm`.
    pub qk_norm: Option<RmsNorm>,
    /// A norm of all query heads together, and of all key heads, with the same tensors.
    pub joint_qk_norm: Option<RmsNorm>,
    /// Whether each head's softmax has a learned term that stands for no key. It reads
    /// `attn_sinks.weight` `[num_heads]`.
    pub sinks: bool,
}

impl SelfAttention {
    /// Returns full attention with the scale `1 / sqrt(head_dim)`, and no biases, norms or sinks.
    pub fn new(
        hidden_size: usize,
        num_heads: usize,
        num_kv_heads: usize,
        head_dim: usize,
        rope: Rope,
    ) -> Self {
        Self {
            hidden_size,
            num_heads,
            num_kv_heads,
            head_dim,
            rope,
            scale: (head_dim as f32).sqrt().recip(),
            window: None,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            joint_qk_norm: None,
            sinks: false,
        }
    }

    /// Returns a copy with this sliding window.
    pub fn with_window(&self, window: Option<usize>) -> Self {
        Self { window, ..self.clone() }
    }

    /// Returns a copy with this RoPE, which may be [`Rope::none`].
    pub fn with_rope(&self, rope: Rope) -> Self {
        Self { rope, ..self.clone() }
    }

    /// Returns a copy that applies this kind of norm to each query and key head.
    pub fn with_qk_norm(&self, norm: RmsNorm) -> Self {
        Self { qk_norm: Some(norm.with_size(self.head_dim)), ..self.clone() }
    }

    /// Returns the projections to queries, keys and values. A query head has `query_dim` outputs.
    pub(crate) fn projections(&self, query_dim: usize) -> [Linear; 3] {
        let kv_size = self.num_kv_heads * self.head_dim;
        Linear::fused("attn_qkv", self.hidden_size, [self.num_heads * query_dim, kv_size, kv_size])
            .map(|linear| linear.with_bias(self.qkv_bias))
    }

    /// Applies the norm, if there is one, and then RoPE to the queries and keys.
    fn normalize_and_rotate(
        &self,
        g: &Builder,
        w: &Params,
        [mut q, mut k, v]: [Value; 3],
        context: &StepContext,
    ) -> Result<[Value; 3]> {
        if let Some(norm) = &self.qk_norm {
            q = norm.forward(g, w, "attn_q_norm", q)?;
            k = norm.forward(g, w, "attn_k_norm", k)?;
        }
        if self.rope.is_none() {
            return Ok([q, k, v]);
        }
        let [for_q, for_k] = context.query_and_key_rotations(g, &self.rope)?;
        Ok([self.rope.apply(g, q, for_q)?, self.rope.apply(g, k, for_k)?, v])
    }

    /// Stores the keys and values in the KV cache, and attends to what it holds.
    fn attend(
        &self,
        g: &Builder,
        w: &Params,
        qkv: [Value; 3],
        context: &StepContext,
    ) -> Result<Value> {
        let sinks = self.sinks.then(|| w.weight("attn_sinks", &[self.num_heads])).transpose()?;
        let settings = Attention::new(self.scale).with_window(self.window);
        Ok(context.step.attend(g, qkv, sinks, settings)?)
    }

    /// Adds all but the output projection, and returns `[tokens, num_heads, head_dim]`.
    pub(crate) fn heads(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        context: &StepContext,
    ) -> Result<Value> {
        let Self { num_heads, num_kv_heads, head_dim, .. } = *self;
        let [q, k, v] = self.projections(head_dim);
        let normed_heads = |linear: Linear, name: &str, heads: usize| {
            let mut y = linear.forward(g, w, name, x)?;
            if let Some(norm) = self.joint_qk_norm {
                y = norm.with_size(heads * head_dim).forward(g, w, &format!("{name}_norm"), y)?;
            }
            split_heads(g, y, heads, head_dim)
        };
        let q = normed_heads(q, "attn_q", num_heads)?;
        let k = normed_heads(k, "attn_k", num_kv_heads)?;
        let v = split_heads(g, v.forward(g, w, "attn_v", x)?, num_kv_heads, head_dim)?;
        let qkv = self.normalize_and_rotate(g, w, [q, k, v], context)?;
        self.attend(g, w, qkv, context)
    }

    /// Joins the heads, and projects them back to `hidden_size`.
    pub(crate) fn project_output(&self, g: &Builder, w: &Params, heads: Value) -> Result<Value> {
        let size = self.num_heads * self.head_dim;
        let output = Linear::new(size, self.hidden_size).with_bias(self.output_bias);
        output.forward(g, w, "attn_output", g.reshape(heads, dims![TOKENS, size])?)
    }
}

impl SequenceModule for SelfAttention {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        self.project_output(g, w, self.heads(g, w, x, context)?)
    }

    fn rope(&self) -> Option<&Rope> {
        Some(&self.rope).filter(|rope| !rope.is_none())
    }
}

/// Self-attention whose heads are multiplied by a sigmoid gate before the output projection
/// (arXiv:2505.06708).
///
/// It reads the tensors of [`SelfAttention`]. `attn_q` has twice the rows: for each head, those
/// of its query and then those of its gate.
///
/// ```
/// use strata_models::nn::{GatedAttention, Rope, SelfAttention};
///
/// // RoPE rotates only the first 64 of each head's 256 elements.
/// let attention = GatedAttention(SelfAttention::new(2048, 16, 2, 256, Rope::new(1e7, 64)));
/// ```
#[derive(Clone, Debug)]
pub struct GatedAttention(pub SelfAttention);

impl GatedAttention {
    /// Adds the layer to `g` with `attend` in place of dense attention. It takes the queries, keys
    /// and values after RoPE, and returns `[tokens, num_heads, head_dim]`.
    pub fn forward_with(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        context: &StepContext,
        attend: impl FnOnce([Value; 3]) -> Result<Value>,
    ) -> Result<Value> {
        let SelfAttention { num_heads, num_kv_heads, head_dim, .. } = self.0;
        let [q_and_gate, k, v] = self.0.projections(2 * head_dim);
        let q_and_gate = q_and_gate.forward(g, w, "attn_q", x)?;
        let k = k.forward(g, w, "attn_k", x)?;
        let v = v.forward(g, w, "attn_v", x)?;

        let q_and_gate = split_heads(g, q_and_gate, num_heads, 2 * head_dim)?;
        let k = split_heads(g, k, num_kv_heads, head_dim)?;
        let v = split_heads(g, v, num_kv_heads, head_dim)?;
        let q = g.slice(q_and_gate, 2, 0..head_dim)?;
        let heads = attend(self.0.normalize_and_rotate(g, w, [q, k, v], context)?)?;

        let gate = g.unary(Unary::Sigmoid, g.slice(q_and_gate, 2, head_dim..2 * head_dim)?)?;
        self.0.project_output(g, w, g.mul(heads, gate)?)
    }
}

impl SequenceModule for GatedAttention {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        self.forward_with(g, w, x, context, |qkv| self.0.attend(g, w, qkv, context))
    }

    fn rope(&self) -> Option<&Rope> {
        Some(&self.0.rope)
    }
}

/// Reshapes `x [tokens, heads * head_dim]` to `[tokens, heads, head_dim]`.
pub(crate) fn split_heads(g: &Builder, x: Value, heads: usize, head_dim: usize) -> Result<Value> {
    Ok(g.reshape(x, dims![TOKENS, heads, head_dim])?)
}
