//! What Qwen's hybrids share. Most layers mix tokens with a Gated DeltaNet, whose state has a fixed
//! size, and every few with gated attention. The MLP is experts, beside one that all tokens share.

mod attention;
mod delta_net;
mod files;
mod settings;

use strata_core::decoder::{Step, TOKENS};
use strata_core::{Builder, Runs, Unary, Value, dims};

use super::Hyperparameters;
use super::experts::Experts;
use super::llama::gated_mlp;
use super::params::Params;
use crate::error::Result;
use attention::GatedAttention;
use delta_net::DeltaNet;

pub(super) use attention::{Indexer, Rows};
pub(super) use files::NAMES;

#[derive(Clone)]
pub(super) struct Hybrid {
    pub hyperparameters: Hyperparameters,
    pub width: usize,
    pub eps: f32,
    pub mixers: Vec<Mixer>,
    pub delta_net: DeltaNet,
    pub attention: GatedAttention,
    mlp: Mlp,
    /// Whether the embedding may serve as the output head.
    tied: bool,
}

/// How a layer mixes tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mixer {
    DeltaNet,
    Attention,
}

#[derive(Clone)]
enum Mlp {
    Gated { inner: usize },
    Experts { routed: Experts, shared_inner: usize },
}

impl Hybrid {
    pub fn embed(&self, g: &Builder, w: &Params, step: &Step) -> Result<Value> {
        let table = w.weight("token_embd", &[self.hyperparameters.vocabulary_rows, self.width])?;
        Ok(g.gather(table, step.tokens)?)
    }

    pub fn unembed(&self, w: &Params, x: Value) -> Result<Value> {
        let head = if self.tied && !w.has_weight("output") { "token_embd" } else { "output" };
        w.linear(head, x, [self.hyperparameters.vocabulary_rows, self.width], false)
    }

    pub fn norm(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        centred_norm(g, w, name, x, self.width, self.eps)
    }

    pub fn mix(&self, g: &Builder, w: &Params, by: Mixer, x: Value, rows: &Rows) -> Result<Value> {
        match by {
            Mixer::DeltaNet => self.delta_net.mix(g, w, x, rows.step, self.width, self.eps),
            Mixer::Attention => self.attention.mix(g, w, x, rows, self.width, self.eps),
        }
    }

    pub fn mlp(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let width = self.width;
        match &self.mlp {
            &Mlp::Gated { inner } => gated_mlp(g, w, "", x, [inner, width], false),
            Mlp::Experts { routed, shared_inner } => {
                let score = g.matmul(x, w.reshaped("ffn_gate_inp_shexp", &[1, width])?)?;
                let share = g.unary(Unary::Sigmoid, score)?;
                let shared = gated_mlp(g, w, "_shexp", x, [*shared_inner, width], false)?;
                let shared = g.mul(shared, share)?;
                Ok(g.add(routed.mixture(g, w, x, width)?, shared)?)
            }
        }
    }
}

/// An RMS norm whose weight was trained as a difference from 1.
fn centred_norm(
    g: &Builder,
    w: &Params,
    name: &str,
    x: Value,
    len: usize,
    eps: f32,
) -> Result<Value> {
    let _scope = g.scope(name);
    Ok(g.rms_norm(x, w.centred(name, &[len])?, eps)?)
}

fn in_heads(g: &Builder, x: Value, heads: usize, len: usize) -> Result<Value> {
    Ok(g.reshape(x, dims![TOKENS, heads, len])?)
}

fn runs(g: &Builder, step: &Step) -> Result<Runs> {
    let [from, to] = step.recurrence(g)?;
    Ok(Runs { from, to })
}

/// A causal convolution of each channel, and then SiLU. The last few inputs are recurrent state.
pub(super) fn short_convolution(
    g: &Builder,
    w: &Params,
    name: &str,
    x: Value,
    step: &Step,
    [channels, taps, dilation]: [usize; 3],
) -> Result<Value> {
    let _scope = g.scope(name);
    let earlier = step.recurrent_state(g, "inputs", &[(taps - 1) * dilation, channels])?;
    let y =
        g.convolve(earlier, x, w.reshaped(name, &[channels, taps])?, runs(g, step)?, dilation)?;
    Ok(g.unary(Unary::Silu, y)?)
}
