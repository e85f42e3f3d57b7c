//! RMS normalization and layer normalization.

use strata_core::{Builder, Tensor, Value};

use super::params::Params;
use crate::error::Result;
use crate::formats::weights::WeightFormat;

/// Root mean square normalization (arXiv:1910.07467): `x / sqrt(mean(x^2) + eps) * weight` along
/// the last axis. It reads `NAME.weight` `[size]`.
///
/// ```
/// # use strata_core::{Builder, Value};
/// # use strata_models::nn::{Params, RmsNorm};
/// # fn example(g: &Builder, w: &Params, x: Value) -> strata_models::Result<Value> {
/// RmsNorm::new(4096, 1e-6).forward(g, w, "attn_norm", x)
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The length of the last axis.
    pub size: usize,
    /// What is added to the mean of the squares.
    pub eps: f32,
    /// Whether the weight was trained as a difference from 1. Safetensors hold that difference,
    /// and a GGUF holds the sum.
    pub zero_centered: bool,
}

impl RmsNorm {
    /// Returns a norm whose weight is used as it is stored.
    pub fn new(size: usize, eps: f32) -> Self {
        Self { size, eps, zero_centered: false }
    }

    /// Returns the same kind of norm for an axis of another length, such as a head's.
    pub fn with_size(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// Adds the norm to `g`, with the weight under `name`.
    pub fn forward(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        let _scope = g.scope(name);
        Ok(g.rms_norm(x, self.weight(g, w, name, &[self.size])?, self.eps)?)
    }

    /// Adds the norm to `g` with no weight.
    pub fn unweighted(&self, g: &Builder, x: Value) -> Result<Value> {
        let ones = g.constant("ones", Tensor::from_f32(&[self.size], vec![1.0; self.size])?);
        Ok(g.rms_norm(x, ones, self.eps)?)
    }

    /// Adds a norm of `x [.., groups, size]` in which each group has weights of its own.
    pub fn forward_grouped(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        x: Value,
        groups: usize,
    ) -> Result<Value> {
        let _scope = g.scope(name);
        Ok(g.grouped_rms_norm(x, self.weight(g, w, name, &[groups, self.size])?, self.eps)?)
    }

    fn weight(&self, g: &Builder, w: &Params, name: &str, shape: &[usize]) -> Result<Value> {
        if !self.zero_centered {
            return w.weight(name, shape);
        }
        let stored = w.reshaped_weight(name, shape)?;
        Ok(match w.format() {
            WeightFormat::Gguf => stored,
            WeightFormat::Safetensors => g.add(stored, g.scalar(1.0))?,
        })
    }
}

/// Layer normalization (arXiv:1607.06450): `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`
/// along the last axis. It reads `NAME.weight` and `NAME.bias`, both `[size]`.
///
/// ```
/// # use strata_core::{Builder, Value};
/// # use strata_models::nn::{LayerNorm, Params};
/// # fn example(g: &Builder, w: &Params, x: Value) -> strata_models::Result<Value> {
/// LayerNorm::new(768, 1e-12).forward(g, w, "token_embd_norm", x)
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The length of the last axis.
    pub size: usize,
    /// What is added to the variance.
    pub eps: f32,
}

impl LayerNorm {
    /// Returns a norm with a weight and a bias.
    pub fn new(size: usize, eps: f32) -> Self {
        Self { size, eps }
    }

    /// Adds the norm to `g`, with the tensors under `name`.
    pub fn forward(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        let _scope = g.scope(name);
        let scaled = g.layer_norm(x, w.weight(name, &[self.size])?, self.eps)?;
        Ok(g.add(scaled, w.bias(name, &[self.size])?)?)
    }
}
