//! Qwen3.8-Flash-Next: the hybrid's layers with sparse attention, on several residual streams. One
//! layer first adds what a table of n-grams knows of the last few tokens.

mod ngrams;
mod settings;
mod streams;
mod table;

use strata_core::decoder::{Step, TOKENS};
use strata_core::{Builder, Value, dims};

use super::hybrid::{Hybrid, Mixer, NAMES, Rows};
use super::params::{Names, Params};
use super::{DraftHead, Family, Forward, Hyperparameters};
use crate::error::Result;
use crate::formats::weights::Weights;
use crate::host_input::HostInput;
use ngrams::Ngrams;
use streams::Streams;

pub(super) struct FlashNext {
    model: Hybrid,
    streams: Streams,
    ngrams: Option<Ngrams>,
}

impl FlashNext {
    fn block(&self, g: &Builder, w: &Params, mixer: Mixer, x: Value, rows: &Rows) -> Result<Value> {
        let Self { model, streams, .. } = self;
        let x = streams.around(g, w, "hc_attn", x, |h| model.mix(g, w, mixer, h, rows))?;
        streams.around(g, w, "hc_ffn", x, |h| model.mlp(g, w, h))
    }

    /// A head drafts from the streams as they are, before they are merged for the logits.
    fn finish(
        &self,
        g: &Builder,
        [w, shared]: [&Params; 2],
        name: &str,
        x: Value,
        step: &Step,
    ) -> Result<Forward> {
        let hidden = g.reshape(x, dims![TOKENS, self.width()])?;
        let merged = self.streams.merge(g, w, name, g.gather(x, step.wanted)?)?;
        Ok(Forward { logits: self.model.unembed(shared, merged)?, hidden: Some(hidden) })
    }

    /// Each of a head's streams starts from a projection of the next token and of that stream.
    fn join(&self, g: &Builder, w: &Params, token: Value, hidden: Value) -> Result<Value> {
        let width = self.model.width;
        if w.has_weight("nextn.eh_proj") {
            let both = g.concat(self.streams.repeat(g, token)?, hidden, 2)?;
            return w.linear("nextn.eh_proj", both, [width, 2 * width], false);
        }
        let token = w.linear("fc_embedding", token, [width, width], false)?;
        let hidden = w.linear("fc_hidden", hidden, [width, width], false)?;
        Ok(g.add(hidden, self.streams.as_one(g, token)?)?)
    }
}

impl Family for FlashNext {
    fn hyperparameters(&self) -> &Hyperparameters {
        &self.model.hyperparameters
    }

    fn names(&self) -> &'static Names {
        NAMES
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        self.model.arrange(weights)
    }

    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        let Self { model, streams, ngrams } = self;
        let rows = model.attention.rows(g, step)?;
        let mut x = streams.repeat(g, model.embed(g, w, step)?)?;
        for (layer, &mixer) in model.mixers.iter().enumerate() {
            let (_scope, w) = (g.layer(format!("block.{layer}")), &w.layer(layer));
            if let Some(ngrams) = ngrams.as_ref().filter(|ngrams| ngrams.layer == layer) {
                x = ngrams.add(g, w, streams, x, step)?;
            }
            x = self.block(g, w, mixer, x, &rows)?;
        }
        self.finish(g, [w, w], "output_hc", x, step)
    }

    fn take_table(&self, weights: &mut Weights) -> Result<Option<Box<dyn HostInput>>> {
        let Some(ngrams) = &self.ngrams else { return Ok(None) };
        Ok(Some(Box::new(ngrams.take_table(weights)?)))
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        Some(self)
    }
}

impl DraftHead for FlashNext {
    fn width(&self) -> usize {
        self.streams.count * self.streams.width
    }

    fn take(&self, weights: &mut Weights) -> Result<Option<Weights>> {
        self.model.take_head(weights)
    }

    fn draft(
        &self,
        g: &Builder,
        shared: &Params,
        own: &Params,
        step: &Step,
        hidden: Value,
    ) -> Result<Forward> {
        let head = Self { model: self.model.for_head(own.weights), ngrams: None, ..*self };
        let (Self { model, streams, .. }, [w, block]) = (&head, own.draft_head());
        let token = model.norm(g, &w, "nextn.enorm", model.embed(g, shared, step)?)?;
        let hidden = streams.norm(g, &w, "nextn.hnorm", streams.apart(g, hidden)?)?;
        let x = head.join(g, &w, token, hidden)?;
        let x = head.block(g, &block, Mixer::Attention, x, &model.attention.rows(g, step)?)?;
        head.finish(g, [&w, shared], "nextn.hc_head", x, step)
    }
}
