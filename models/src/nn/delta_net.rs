//! Gated DeltaNet, a linear attention whose state has a fixed size.

use strata_core::decoder::TOKENS;
use strata_core::{Builder, DeltaRule, Pairing, Unary, Value, dims};

use super::attention::split_heads;
use super::conv::CausalConv1d;
use super::linear::Linear;
use super::module::{SequenceModule, StepContext};
use super::norm::RmsNorm;
use super::params::Params;
use crate::error::Result;
use crate::formats::weights::WeightFormat;

/// The epsilon of the L2 norm of queries and keys, which no model has as a setting.
const L2_NORM_EPS: f32 = 1e-6;

/// Gated DeltaNet (arXiv:2412.06464). Each head keeps a matrix from keys to values. A token decays
/// the matrix, corrects what it holds for the token's key, and reads it with the token's query.
///
/// | it reads | which is |
/// |---|---|
/// | `attn_qkv`, `attn_gate` | the projections to queries, keys and values, and to the output gate |
/// | `ssm_conv1d` | the [`CausalConv1d`] of queries, keys and values |
/// | `ssm_beta`, `ssm_alpha` | the projections to each head's update strength and decay |
/// | `ssm_a`, `ssm_dt.bias` | each head's rate of decay and its bias, with no `.weight` |
/// | `ssm_norm`, `ssm_out` | the norm of each head's result, and the output projection |
///
/// ```
/// use strata_models::nn::DeltaNet;
///
/// // 32 value heads share 16 key heads, and all have 128 elements.
/// let delta_net = DeltaNet::new(2048, 16, 128, 32, 128);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeltaNet {
    /// The length of a token's input and output.
    pub hidden_size: usize,
    /// The number of query and key heads, which divides `num_value_heads`.
    pub num_key_heads: usize,
    /// The length of each query and key head.
    pub key_head_dim: usize,
    /// The number of value heads.
    pub num_value_heads: usize,
    /// The length of each value head.
    pub value_head_dim: usize,
    /// The number of tokens in the convolution.
    pub conv_kernel_size: usize,
    /// The epsilon of the norm of each head's result.
    pub norm_eps: f32,
    /// The activation of the output gate.
    pub output_gate: Unary,
    /// Which key head serves each value head in a GGUF, whose converter may reorder them.
    pub gguf_pairing: Pairing,
}

impl DeltaNet {
    /// Returns a layer with a convolution over four tokens, an epsilon of 1e-6 and a SiLU gate.
    pub fn new(
        hidden_size: usize,
        num_key_heads: usize,
        key_head_dim: usize,
        num_value_heads: usize,
        value_head_dim: usize,
    ) -> Self {
        Self {
            hidden_size,
            num_key_heads,
            key_head_dim,
            num_value_heads,
            value_head_dim,
            conv_kernel_size: 4,
            norm_eps: 1e-6,
            output_gate: Unary::Silu,
            gguf_pairing: Pairing::Tiled,
        }
    }

    /// Returns `-exp(A_log) * softplus(alpha + dt_bias)`. A GGUF holds the first factor as it is.
    fn log_decay(&self, g: &Builder, w: &Params, alpha: Value) -> Result<Value> {
        let mut rate = w.tensor("ssm_a", &[self.num_value_heads])?;
        if w.format() == WeightFormat::Safetensors {
            rate = g.unary(Unary::Neg, g.unary(Unary::Exp, rate)?)?;
        }
        let bias = w.tensor("ssm_dt.bias", &[self.num_value_heads])?;
        Ok(g.mul(g.unary(Unary::Softplus, g.add(alpha, bias)?)?, rate)?)
    }
}

impl SequenceModule for DeltaNet {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let Self { hidden_size, num_value_heads: heads, key_head_dim, value_head_dim, .. } = *self;
        let value_size = heads * value_head_dim;
        let qkv_size = 2 * self.num_key_heads * key_head_dim + value_size;
        let [qkv, gate] = Linear::fused("attn_qkv_gate", hidden_size, [qkv_size, value_size]);
        let [beta, alpha] = Linear::fused("ssm_beta_alpha", hidden_size, [heads, heads]);
        let qkv = qkv.forward(g, w, "attn_qkv", x)?;
        let gate = gate.forward(g, w, "attn_gate", x)?;
        let beta = beta.forward(g, w, "ssm_beta", x)?;
        let alpha = alpha.forward(g, w, "ssm_alpha", x)?;

        let gate = split_heads(g, g.unary(self.output_gate, gate)?, heads, value_head_dim)?;
        let beta = g.unary(Unary::Sigmoid, beta)?;
        let log_decay = self.log_decay(g, w, alpha)?;
        let conv = CausalConv1d::new(qkv_size, self.conv_kernel_size);
        let qkv = conv.forward(g, w, "ssm_conv1d", qkv, context)?;

        let pairing = match w.format() {
            WeightFormat::Gguf => self.gguf_pairing,
            WeightFormat::Safetensors => Pairing::Grouped,
        };
        let state =
            context.step.recurrent_state(g, "memory", &[heads, key_head_dim, value_head_dim])?;
        let rule = DeltaRule { pairing, eps: L2_NORM_EPS };
        let y = g.delta_rule(state, [qkv, log_decay, beta], context.runs(g)?, rule)?;

        let y = RmsNorm::new(value_head_dim, self.norm_eps).forward(g, w, "ssm_norm", y)?;
        let y = g.reshape(g.mul(y, gate)?, dims![TOKENS, value_size])?;
        Linear::new(value_size, hidden_size).forward(g, w, "ssm_out", y)
    }
}
