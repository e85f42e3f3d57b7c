//! The [`Family`] that most models are.

use strata_core::Builder;
use strata_core::decoder::Step;

use super::expert_stacks::{self, ExpertLayout};
use super::family::{Family, Forward};
use crate::error::Result;
use crate::formats::weights::Weights;
use crate::nn::{Decoder, MixtureOfExperts, Params, TensorNames};

/// A family that is just a [`Decoder`], with what it takes to find its tensors in safetensors.
pub(crate) struct CausalLm {
    pub decoder: Decoder,
    /// The names that differ from the usual ones.
    pub tensor_names: &'static TensorNames,
    /// The experts that every layer has, and the way in which safetensors store them.
    pub experts: Option<(MixtureOfExperts, ExpertLayout)>,
}

impl CausalLm {
    /// Returns a family with the usual tensor names and no experts.
    pub fn new(decoder: Decoder) -> Self {
        Self { decoder, tensor_names: &[], experts: None }
    }

    /// Returns the family with `experts` in every layer.
    pub fn with_experts(self, experts: MixtureOfExperts, layout: ExpertLayout) -> Self {
        Self { experts: Some((experts, layout)), ..self }
    }
}

impl Family for CausalLm {
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        Ok(Forward { logits: self.decoder.forward(g, w, step)?, hidden: None })
    }

    fn tensor_names(&self) -> &TensorNames {
        self.tensor_names
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        let Some((experts, layout)) = &self.experts else { return Ok(()) };
        expert_stacks::stack_all_layers(weights, self.decoder.layers.len(), experts, *layout)
    }
}
