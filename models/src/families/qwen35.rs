//! Qwen3.5 and Qwen3.6, dense or with experts: the hybrid's layers on one residual stream.

use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use super::hybrid::{Hybrid, Mixer, NAMES, Rows};
use super::params::{Names, Params};
use super::{DraftHead, Family, Forward, Hyperparameters};
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

pub(super) struct Qwen35(Hybrid);

impl Qwen35 {
    pub fn from_config(config: &Metadata, has_experts: bool) -> Result<Self> {
        Hybrid::from_config(config, has_experts, 0.25).map(Self)
    }

    pub fn from_gguf(architecture: &str, keys: &Metadata, weights: &Weights) -> Result<Self> {
        Hybrid::from_gguf(architecture, keys, weights).map(Self)
    }

    fn block(&self, g: &Builder, w: &Params, mixer: Mixer, x: Value, rows: &Rows) -> Result<Value> {
        let Self(model) = self;
        let x = g.add(x, model.mix(g, w, mixer, model.norm(g, w, "attn_norm", x)?, rows)?)?;
        Ok(g.add(x, model.mlp(g, w, model.norm(g, w, "post_attention_norm", x)?)?)?)
    }
}

impl Family for Qwen35 {
    fn hyperparameters(&self) -> &Hyperparameters {
        &self.0.hyperparameters
    }

    fn names(&self) -> &'static Names {
        NAMES
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        self.0.arrange(weights)
    }

    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        let Self(model) = self;
        let rows = model.attention.rows(g, step)?;
        let mut x = model.embed(g, w, step)?;
        for (layer, &mixer) in model.mixers.iter().enumerate() {
            let _scope = g.layer(format!("block.{layer}"));
            x = self.block(g, &w.layer(layer), mixer, x, &rows)?;
        }
        let hidden = Some(model.norm(g, w, "output_norm", x)?);
        let wanted = model.norm(g, w, "output_norm", g.gather(x, step.wanted)?)?;
        Ok(Forward { logits: model.unembed(w, wanted)?, hidden })
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        Some(self)
    }
}

impl DraftHead for Qwen35 {
    fn width(&self) -> usize {
        self.0.width
    }

    fn take(&self, weights: &mut Weights) -> Result<Option<Weights>> {
        self.0.take_head(weights)
    }

    fn draft(
        &self,
        g: &Builder,
        shared: &Params,
        own: &Params,
        step: &Step,
        hidden: Value,
    ) -> Result<Forward> {
        let (head, [w, block]) = (Self(self.0.for_head(own.weights)), own.draft_head());
        let Self(model) = &head;
        let token = model.norm(g, &w, "nextn.enorm", model.embed(g, shared, step)?)?;
        let both = g.concat(token, model.norm(g, &w, "nextn.hnorm", hidden)?, 1)?;
        let x = w.linear("nextn.eh_proj", both, [model.width, 2 * model.width], false)?;
        let x = head.block(g, &block, Mixer::Attention, x, &model.attention.rows(g, step)?)?;
        let hidden = model.norm(g, &w, "nextn.shared_head_norm", x)?;
        let logits = model.unembed(shared, g.gather(hidden, step.wanted)?)?;
        Ok(Forward { logits, hidden: Some(hidden) })
    }
}
