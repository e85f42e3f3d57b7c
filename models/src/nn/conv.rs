//! The short causal convolution of recurrent layers.

use strata_core::{Builder, Unary, Value};

use super::module::StepContext;
use super::params::Params;
use crate::error::Result;

/// A causal convolution of each channel over the last few tokens, followed by SiLU, as in Mamba
/// (arXiv:2312.00752). Those tokens' inputs are kept as recurrent state.
///
/// It reads `NAME.weight` `[channels, kernel_size]`, and with a bias `NAME.bias`.
///
/// ```
/// # use strata_core::{Builder, Value};
/// # use strata_models::nn::{CausalConv1d, Params, StepContext};
/// # fn example(g: &Builder, w: &Params, x: Value, context: &StepContext) -> strata_models::Result<Value> {
/// CausalConv1d::new(8192, 4).forward(g, w, "ssm_conv1d", x, context)
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CausalConv1d {
    /// The length of a token's input and output.
    pub channels: usize,
    /// The number of tokens that each output depends on.
    pub kernel_size: usize,
    /// The distance between those tokens.
    pub dilation: usize,
    /// Whether a bias is added to each channel.
    pub bias: bool,
    /// The function of the result, which is SiLU unless it is changed.
    pub activation: Option<Unary>,
}

impl CausalConv1d {
    /// Returns a convolution over adjacent tokens.
    pub fn new(channels: usize, kernel_size: usize) -> Self {
        Self { channels, kernel_size, dilation: 1, bias: false, activation: Some(Unary::Silu) }
    }

    /// Adds the convolution of `x [tokens, channels]` to `g`, with the weight under `name`.
    pub fn forward(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        x: Value,
        context: &StepContext,
    ) -> Result<Value> {
        let Self { channels, kernel_size, dilation, bias, activation } = *self;
        let _scope = g.scope(name);
        let history = kernel_size.saturating_sub(1) * dilation;
        let state = context.step.recurrent_state(g, "inputs", &[history, channels])?;
        let weight = w.reshaped_weight(name, &[channels, kernel_size])?;
        let mut y = g.convolve(state, x, weight, context.runs(g)?, dilation)?;
        if bias {
            y = g.add(y, w.bias(name, &[channels])?)?;
        }
        Ok(activation.map_or(Ok(y), |function| g.unary(function, y))?)
    }
}
