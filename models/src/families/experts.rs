//! A sparse mixture of experts (arXiv:1701.06538): a router scores the experts for each token, and
//! the token's result is a weighted sum over the best few, each of which is a gated MLP.

use std::sync::Arc;

use strata_core::{Builder, Value};

use super::llama::{MAX_WIDTH, swiglu};
use super::params::Params;
use super::stacks::Layer;
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

pub(super) const MAX_EXPERTS: usize = 1024;

/// The keys that [`Experts::from_gguf`] reads, and that a dense model does not have.
pub(super) const EXPERT_KEYS: &[&str] = &["expert_count", "expert_feed_forward_length"];

/// Joins a gate and an up projection.
type Activation = dyn Fn(&Builder, Value, Value) -> Result<Value> + Send + Sync;
/// Finds one layer's experts and router in the family's safetensors.
type Arrange = fn(&mut Layer) -> Result<()>;

#[derive(Clone)]
pub(super) struct Experts {
    pub count: usize,
    chosen: usize,
    /// The width within an expert.
    inner: usize,
    /// Whether the softmax is over the chosen experts alone, so that their shares add up to 1.
    pub normalized: bool,
    pub biased: bool,
    pub activation: Arc<Activation>,
    pub arrange: Arrange,
}

impl Experts {
    pub fn from_config(config: &Metadata, inner_key: &str, arrange: Arrange) -> Result<Self> {
        let is_local = config.values.contains_key("num_local_experts");
        let count_key = if is_local { "num_local_experts" } else { "num_experts" };
        Self::read(config, [count_key, "num_experts_per_tok", inner_key], arrange)
    }

    pub fn from_gguf(keys: &Metadata) -> Result<Self> {
        let own = "expert_feed_forward_length";
        let inner_key = if keys.values.contains_key(own) { own } else { "feed_forward_length" };
        Self::read(keys, ["expert_count", "expert_used_count", inner_key], |_| Ok(()))
    }

    fn read(
        source: &Metadata,
        [count, chosen, inner]: [&str; 3],
        arrange: Arrange,
    ) -> Result<Self> {
        let count = source.require_size(count, MAX_EXPERTS)?;
        Ok(Self {
            count,
            chosen: source.require_size(chosen, count)?,
            inner: source.require_size(inner, MAX_WIDTH)?,
            normalized: true,
            biased: false,
            activation: Arc::new(swiglu),
            arrange,
        })
    }

    pub fn arrange(&self, weights: &mut Weights, layers: usize, width: usize) -> Result<()> {
        let mut prefixes = (0..layers).map(|index| format!("model.layers.{index}."));
        prefixes.try_for_each(|prefix| self.arrange_layer(weights, &prefix, width))
    }

    pub fn arrange_layer(&self, weights: &mut Weights, prefix: &str, width: usize) -> Result<()> {
        (self.arrange)(&mut Layer {
            weights,
            prefix,
            experts: self.count,
            inner: self.inner,
            width,
        })
    }

    pub fn mixture(&self, g: &Builder, w: &Params, x: Value, width: usize) -> Result<Value> {
        let Self { count, inner, biased, .. } = *self;
        let scores = w.linear("ffn_gate_inp", x, [count, width], biased)?;
        let ids = g.top_k(scores, self.chosen)?;
        let shares = match self.normalized {
            true => g.softmax(g.pick(scores, ids)?)?,
            false => g.pick(g.softmax(scores)?, ids)?,
        };
        let gate = w.experts("ffn_gate_exps", [x, ids], [count, inner, width], biased)?;
        let up = w.experts("ffn_up_exps", [x, ids], [count, inner, width], biased)?;
        let hidden = (self.activation)(g, gate, up)?;
        let results = w.experts("ffn_down_exps", [hidden, ids], [count, width, inner], biased)?;
        Ok(g.mix(results, shares)?)
    }
}
