//! The [`Family`] that most models are.

use std::sync::Arc;

use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use super::expert_stacks::{self, ExpertLayout};
use super::family::{DraftHead, Family, Forward};
use super::mtp;
use crate::error::Result;
use crate::formats::weights::{WeightFormat, Weights};
use crate::nn::{Decoder, MixtureOfExperts, Params, SequenceModule, TensorNames};

/// A function that replaces tensors of either format with those that the layers read.
type Convert = dyn Fn(&mut Weights) -> Result<()> + Send + Sync;

/// A family that is just a [`Decoder`], with what it takes to find its tensors in safetensors.
pub(crate) struct CausalLm {
    pub decoder: Decoder,
    /// The names that differ from the usual ones.
    pub tensor_names: &'static TensorNames,
    /// Drops or renames tensors from safetensors, before experts are stacked.
    pub prepare: fn(&mut Weights) -> Result<()>,
    /// Replaces tensors that the layers cannot read as they are stored. It may run twice.
    pub convert: Box<Convert>,
    /// The experts, and the way in which safetensors store them.
    pub experts: Option<(MixtureOfExperts, ExpertLayout)>,
    /// The layers that do not have those experts.
    pub dense_layers: Vec<usize>,
    /// The block of the head for multi-token prediction, in a family that has one.
    pub draft_block: Option<Arc<dyn SequenceModule>>,
}

impl CausalLm {
    /// Returns a family with the usual tensor names, no experts and no draft head.
    pub fn new(decoder: Decoder) -> Self {
        Self {
            decoder,
            tensor_names: &[],
            prepare: |_| Ok(()),
            convert: Box::new(|_| Ok(())),
            experts: None,
            dense_layers: Vec::new(),
            draft_block: None,
        }
    }

    /// Returns the family with `experts` in every layer but the [`Self::dense_layers`].
    pub fn with_experts(self, experts: MixtureOfExperts, layout: ExpertLayout) -> Self {
        Self { experts: Some((experts, layout)), ..self }
    }
}

impl Family for CausalLm {
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        match self.draft_block {
            Some(_) => mtp::forward(&self.decoder, g, w, step),
            None => Ok(Forward { logits: self.decoder.forward(g, w, step)?, hidden: None }),
        }
    }

    fn tensor_names(&self) -> &TensorNames {
        self.tensor_names
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        (self.prepare)(weights)?;
        (self.convert)(weights)?;
        let Some((experts, layout)) = &self.experts else { return Ok(()) };
        for index in (0..self.decoder.layers.len()).filter(|x| !self.dense_layers.contains(x)) {
            let prefix = format!("model.layers.{index}.");
            expert_stacks::stack_layer(weights, &prefix, experts, *layout)?;
        }
        Ok(())
    }

    fn arrange_gguf(&self, weights: &mut Weights) -> Result<()> {
        (self.convert)(weights)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        self.draft_block.as_ref().map(|_| self as _)
    }
}

impl DraftHead for CausalLm {
    fn hidden_size(&self) -> usize {
        self.decoder.embedding.hidden_size
    }

    fn take_weights(&self, weights: &mut Weights) -> Result<Option<Weights>> {
        // A head in a file of its own has not been through `arrange`.
        (self.convert)(weights)?;
        if weights.format == WeightFormat::Gguf {
            return mtp::take_head(weights);
        }
        (self.prepare)(weights)?;
        mtp::rename_extra_layers(weights, self.decoder.layers.len())?;
        let Some(mut head) = mtp::take_head(weights)? else { return Ok(None) };
        if let Some((experts, layout)) = &self.experts {
            expert_stacks::stack_layer(&mut head, mtp::BLOCK_PREFIX, experts, *layout)?;
        }
        Ok(Some(head))
    }

    fn draft(
        &self,
        g: &Builder,
        shared: &Params,
        own: &Params,
        step: &Step,
        hidden: Value,
    ) -> Result<Forward> {
        let no_head = || own.weights.invalid("nextn.eh_proj", "has no place in this architecture");
        let block = self.draft_block.as_deref().ok_or_else(no_head)?;
        mtp::draft(&self.decoder, block, g, [shared, own], step, hidden)
    }
}
