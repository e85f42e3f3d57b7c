//! Mamba-2, a state space model whose state has a fixed size.

use strata_core::decoder::TOKENS;
use strata_core::{Builder, Unary, Value, dims};

use super::attention::split_heads;
use super::conv::CausalConv1d;
use super::linear::Linear;
use super::module::{SequenceModule, StepContext};
use super::params::Params;
use crate::error::Result;
use crate::formats::weights::WeightFormat;

/// Mamba-2 (arXiv:2405.21060). Each head keeps a matrix. A token decays the matrix, adds to it the
/// product of its input with a vector `B`, and reads it with a vector `C`.
///
/// | it reads | which is |
/// |---|---|
/// | `ssm_in` | the projection to the gate, to the input, `B` and `C`, and to the step sizes |
/// | `ssm_conv1d` | the [`CausalConv1d`] of the input, `B` and `C` |
/// | `ssm_dt.bias` | the bias of each head's step size |
/// | `ssm_a`, `ssm_d` | each head's rate of decay and its skip connection, with no `.weight` |
/// | `ssm_norm`, `ssm_out` | the norm of each group's gated result, and the output projection |
///
/// ```
/// use strata_models::nn::Mamba2;
///
/// // 64 heads of 64 elements, in 8 groups that each have a `B` and a `C` of 128.
/// let mamba = Mamba2::new(2688, 64, 64, 8, 128);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mamba2 {
    /// The length of a token's input and output.
    pub hidden_size: usize,
    /// The number of heads.
    pub num_heads: usize,
    /// The length of each head.
    pub head_dim: usize,
    /// The number of groups of heads that share `B` and `C`, which divides `num_heads`.
    pub num_groups: usize,
    /// The length of `B` and of `C`.
    pub state_size: usize,
    /// The number of tokens in the convolution.
    pub conv_kernel_size: usize,
    /// Whether the convolution has a bias.
    pub conv_bias: bool,
    /// The epsilon of the norm.
    pub norm_eps: f32,
}

impl Mamba2 {
    /// Returns a layer with a biased convolution over four tokens, and an epsilon of 1e-5.
    pub fn new(
        hidden_size: usize,
        num_heads: usize,
        head_dim: usize,
        num_groups: usize,
        state_size: usize,
    ) -> Self {
        Self {
            hidden_size,
            num_heads,
            head_dim,
            num_groups,
            state_size,
            conv_kernel_size: 4,
            conv_bias: true,
            norm_eps: 1e-5,
        }
    }

    /// Returns `A` above `D`. Safetensors hold the logarithm of `-A`.
    fn decay_and_skip(&self, g: &Builder, w: &Params) -> Result<Value> {
        let heads = self.num_heads;
        let is_gguf = w.format() == WeightFormat::Gguf;
        let shape = if is_gguf { &[heads, 1][..] } else { &[heads] };
        let row = |name| -> Result<_> { Ok(g.reshape(w.tensor(name, shape)?, dims![1, heads])?) };
        let mut rate = row("ssm_a")?;
        if !is_gguf {
            rate = g.unary(Unary::Neg, g.unary(Unary::Exp, rate)?)?;
        }
        Ok(g.concat(rate, row("ssm_d")?, 0)?)
    }

    /// Normalizes each group of heads, and joins them all.
    fn normalize(&self, g: &Builder, w: &Params, heads: Value) -> Result<Value> {
        let _scope = g.scope("ssm_norm");
        let Self { num_groups, norm_eps, .. } = *self;
        let size = self.num_heads * self.head_dim;
        // A norm of the whole row fuses into the output projection.
        if num_groups == 1 {
            let weight = w.reshaped_weight("ssm_norm", &[size])?;
            return Ok(g.rms_norm(g.reshape(heads, dims![TOKENS, size])?, weight, norm_eps)?);
        }
        let weight = w.reshaped_weight("ssm_norm", &[num_groups, size / num_groups])?;
        let groups = split_heads(g, heads, num_groups, size / num_groups)?;
        Ok(g.reshape(g.grouped_rms_norm(groups, weight, norm_eps)?, dims![TOKENS, size])?)
    }
}

impl SequenceModule for Mamba2 {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let Self { hidden_size, num_heads, head_dim, state_size, .. } = *self;
        let inner_size = num_heads * head_dim;
        let xbc_size = inner_size + 2 * self.num_groups * state_size;
        let [gate, xbc, dt] =
            Linear::fused("ssm_in", hidden_size, [inner_size, xbc_size, num_heads])
                .map(|linear| linear.forward(g, w, "ssm_in", x));

        let gate = split_heads(g, g.unary(Unary::Silu, gate?)?, num_heads, head_dim)?;
        let dt = g.unary(Unary::Softplus, g.add(dt?, w.tensor("ssm_dt.bias", &[num_heads])?)?)?;
        let mut conv = CausalConv1d::new(xbc_size, self.conv_kernel_size);
        conv.bias = self.conv_bias;
        let xbc = conv.forward(g, w, "ssm_conv1d", xbc?, context)?;

        let state =
            context.step.recurrent_state(g, "memory", &[num_heads, head_dim, state_size])?;
        let inputs = [xbc, dt, gate, self.decay_and_skip(g, w)?];
        let y = self.normalize(g, w, g.selective_scan(state, inputs, context.runs(g)?)?)?;
        Linear::new(inner_size, hidden_size).forward(g, w, "ssm_out", y)
    }
}
