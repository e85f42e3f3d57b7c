//! Gated DeltaNet: each head keeps a matrix from keys to values. A token lets it fade a little,
//! corrects what it holds for the token's key, and reads it with the token's query.

use strata_core::decoder::{Step, TOKENS};
use strata_core::{Builder, DeltaRule, Pairing, Unary, Value, dims};

use super::{in_heads, runs, short_convolution};
use crate::error::Result;
use crate::families::params::Params;
use crate::formats::weights::WeightFormat;

/// Of the norm of queries and keys. It is not a setting.
const UNIT_EPS: f32 = 1e-6;

#[derive(Clone)]
pub(in crate::families) struct DeltaNet {
    pub key_heads: usize,
    pub key_len: usize,
    pub value_heads: usize,
    pub value_len: usize,
    pub taps: usize,
    pub output_gate: Unary,
}

impl DeltaNet {
    pub(super) fn mix(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        step: &Step,
        width: usize,
        eps: f32,
    ) -> Result<Value> {
        let Self { value_heads: heads, key_len, value_len, .. } = *self;
        let values = heads * value_len;
        let channels = 2 * self.key_heads * key_len + values;
        let wide = [("attn_qkv", channels), ("attn_gate", values)];
        let [qkv, gate] = w.linears("attn_qkv_gate", x, wide, width)?;
        let narrow = [("ssm_beta", heads), ("ssm_alpha", heads)];
        let [beta, alpha] = w.linears("ssm_beta_alpha", x, narrow, width)?;

        let gate = in_heads(g, g.unary(self.output_gate, gate)?, heads, value_len)?;
        let beta = g.unary(Unary::Sigmoid, beta)?;
        let log_decay = self.log_decay(g, w, alpha)?;
        let qkv = short_convolution(g, w, "ssm_conv1d", qkv, step, [channels, self.taps, 1])?;

        // The converter reorders the value heads.
        let pairing =
            if w.format() == WeightFormat::Gguf { Pairing::Tiled } else { Pairing::Grouped };
        let memory = step.recurrent_state(g, "memory", &[heads, key_len, value_len])?;
        let rule = DeltaRule { pairing, eps: UNIT_EPS };
        let read = g.delta_rule(memory, [qkv, log_decay, beta], runs(g, step)?, rule)?;

        let gated = g.mul(w.rms_norm("ssm_norm", read, value_len, eps)?, gate)?;
        w.linear("ssm_out", g.reshape(gated, dims![TOKENS, values])?, [width, values], false)
    }

    /// `-exp(A_log) * softplus(alpha + dt_bias)`. A GGUF holds the first factor as it is.
    fn log_decay(&self, g: &Builder, w: &Params, alpha: Value) -> Result<Value> {
        let mut rate = w.bare("ssm_a", &[self.value_heads])?;
        if w.format() == WeightFormat::Safetensors {
            rate = g.unary(Unary::Neg, g.unary(Unary::Exp, rate)?)?;
        }
        let bias = w.bare("ssm_dt.bias", &[self.value_heads])?;
        Ok(g.mul(g.unary(Unary::Softplus, g.add(alpha, bias)?)?, rate)?)
    }
}
