//! Multi-head latent attention, whose KV cache holds one short vector for each token.

use std::ops::Range;

use strata_core::decoder::TOKENS;
use strata_core::{Attention, Builder, Value, dims};

use super::attention::split_heads;
use super::linear::Linear;
use super::module::{SequenceModule, StepContext};
use super::norm::RmsNorm;
use super::params::Params;
use super::rope::Rope;
use crate::error::Result;

/// Multi-head latent attention (MLA, arXiv:2405.04434), in its absorbed form.
///
/// Every head's key and value are linear in one latent vector, so the cache holds only that, with a
/// rotated key that all heads share after it. The key matrix is applied to each query instead, and
/// the value matrix to each result.
///
/// | it reads | for |
/// |---|---|
/// | `attn_q`, or `attn_q_a`, `attn_q_a_norm` and `attn_q_b` | the queries |
/// | `attn_kv_a_mqa` and `attn_kv_a_norm` | the latent and the rotated key |
/// | `attn_k_b.weight` `[num_heads, latent_size, unrotated_dim]` | the transposed key matrices |
/// | `attn_v_b.weight` `[num_heads, value_dim, latent_size]` | the value matrices |
/// | `attn_output` | the result |
///
/// ```
/// use strata_models::nn::{LatentAttention, Rope};
///
/// // A token takes 512 + 64 elements of the cache, where 128 plain heads would take 40,960.
/// let mut attention = LatentAttention::new(7168, 128, 512, [128, 128], Rope::new(1e4, 64));
/// attention.query_rank = Some(1536);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LatentAttention {
    /// The length of a token's input and output.
    pub hidden_size: usize,
    /// The number of heads.
    pub num_heads: usize,
    /// The length of the latent vector, which config.json calls `kv_lora_rank`.
    pub latent_size: usize,
    /// The length of the start of a query or key head, which RoPE leaves as it is.
    pub unrotated_dim: usize,
    /// The length of a value head.
    pub value_dim: usize,
    /// The rotation of the rest of a query or key head.
    pub rope: Rope,
    /// If set, queries are made from a normalized vector of this length.
    pub query_rank: Option<usize>,
    /// The `eps` of that norm, and of the latent's.
    pub norm_eps: f32,
    /// The factor on the products of queries and keys.
    pub scale: f32,
}

impl LatentAttention {
    /// Returns attention with the scale `1 / sqrt(head_dim)`, and queries of full rank.
    pub fn new(
        hidden_size: usize,
        num_heads: usize,
        latent_size: usize,
        [unrotated_dim, value_dim]: [usize; 2],
        rope: Rope,
    ) -> Self {
        let head_dim = unrotated_dim + 2 * rope.frequencies.len();
        Self {
            hidden_size,
            num_heads,
            latent_size,
            unrotated_dim,
            value_dim,
            rope,
            query_rank: None,
            norm_eps: 1e-6,
            scale: (head_dim as f32).sqrt().recip(),
        }
    }

    fn rotary_dim(&self) -> usize {
        2 * self.rope.frequencies.len()
    }

    /// Returns the two parts of each query head: the one without RoPE, and the one that gets it.
    fn queries(&self, g: &Builder, w: &Params, mut x: Value) -> Result<[Value; 2]> {
        let Self { hidden_size, num_heads, unrotated_dim, .. } = *self;
        if let Some(rank) = self.query_rank {
            x = Linear::new(hidden_size, rank).forward(g, w, "attn_q_a", x)?;
            x = RmsNorm::new(rank, self.norm_eps).forward(g, w, "attn_q_a_norm", x)?;
        }
        let (name, depth) = self.query_rank.map_or(("attn_q", hidden_size), |x| ("attn_q_b", x));
        let head_dim = unrotated_dim + self.rotary_dim();
        if w.is_modified(name) {
            let q = Linear::new(depth, num_heads * head_dim).forward(g, w, name, x)?;
            let q = split_heads(g, q, num_heads, head_dim)?;
            return Ok([g.slice(q, 2, 0..unrotated_dim)?, g.slice(q, 2, unrotated_dim..head_dim)?]);
        }
        let _scope = g.scope(name);
        let matrix = w.weight(name, &[num_heads * head_dim, depth])?;
        let matrices = g.reshape(matrix, dims![num_heads, head_dim, depth])?;
        // The weights are cut once, where cutting the result would take two launches in each step.
        let part = |rows: Range<usize>| {
            let len = rows.len();
            let matrix = g.reshape(g.slice(matrices, 1, rows)?, dims![num_heads * len, depth])?;
            split_heads(g, g.matmul(x, matrix)?, num_heads, len)
        };
        Ok([part(0..unrotated_dim)?, part(unrotated_dim..head_dim)?])
    }

    /// Returns the normalized latent and the key that gets RoPE, each as one head.
    fn latent_and_key(&self, g: &Builder, w: &Params, x: Value) -> Result<[Value; 2]> {
        const NAME: &str = "attn_kv_a_mqa";
        let [latent, key] =
            Linear::fused(NAME, self.hidden_size, [self.latent_size, self.rotary_dim()]);
        let latent = split_heads(g, latent.forward(g, w, NAME, x)?, 1, self.latent_size)?;
        let key = split_heads(g, key.forward(g, w, NAME, x)?, 1, self.rotary_dim())?;
        let norm = RmsNorm::new(self.latent_size, self.norm_eps);
        Ok([norm.forward(g, w, "attn_kv_a_norm", latent)?, key])
    }

    /// Multiplies each head of `x` by its own matrix in `NAME.weight`.
    fn project_heads(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        x: Value,
        [rows, depth]: [usize; 2],
    ) -> Result<Value> {
        let _scope = g.scope(name);
        let matrices = w.weight(name, &[self.num_heads, rows, depth])?;
        Ok(g.head_matmul(x, g.reshape(matrices, dims![self.num_heads * rows, depth])?)?)
    }
}

impl SequenceModule for LatentAttention {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let Self { latent_size, unrotated_dim, value_dim, .. } = *self;
        let [latent, k_rotated] = self.latent_and_key(g, w, x)?;
        let [q, q_rotated] = self.queries(g, w, x)?;
        let q = self.project_heads(g, w, "attn_k_b", q, [latent_size, unrotated_dim])?;

        let rotations = context.rotations(g, &self.rope)?;
        let q = g.concat(q, self.rope.apply(g, q_rotated, rotations)?, 2)?;
        let k = g.concat(latent, self.rope.apply(g, k_rotated, rotations)?, 2)?;
        let settings = Attention { value_dim: Some(latent_size), ..Attention::new(self.scale) };
        let heads = context.step.attend(g, [q, k, k], None, settings)?;

        let heads = self.project_heads(g, w, "attn_v_b", heads, [value_dim, latent_size])?;
        let size = self.num_heads * value_dim;
        let joined = g.reshape(heads, dims![TOKENS, size])?;
        Linear::new(size, self.hidden_size).forward(g, w, "attn_output", joined)
    }

    fn rope(&self) -> Option<&Rope> {
        Some(&self.rope)
    }
}
