//! The steps from a family and its files to a graph.

use std::sync::Arc;

use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use super::config::ModelConfig;
use super::expert_stacks;
use super::family::{DraftHead, Family, Forward, Hyperparameters};
use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;
use crate::formats::weights::{WeightFormat, Weights};
use crate::nn::Params;

/// A model of one of the built-in families, without its weights.
pub(crate) struct BuiltInModel {
    pub hyperparameters: Hyperparameters,
    family: Box<dyn Family>,
    /// The constructor and the file's settings, from which the family can be made again.
    source: (Constructor, Metadata),
}

/// A family's function `build`.
pub(in crate::families) type Constructor = fn(&mut ModelConfig) -> Result<Box<dyn Family>>;

impl BuiltInModel {
    pub(in crate::families) fn new(build: Constructor, mut config: ModelConfig) -> Result<Self> {
        let source = (build, config.keys.without(&[]));
        let family = build(&mut config)?;
        config.refuse_unread_keys()?;
        let hyperparameters = Hyperparameters {
            architecture: config.architecture,
            num_layers: config.num_layers,
            vocabulary_rows: config.vocab_size,
            trained_context: config.context_length,
        };
        Ok(Self { hyperparameters, family, source })
    }

    /// Returns the model with its context extended by YaRN. See [`ModelConfig::extend_by_yarn`].
    pub fn with_yarn(
        &self,
        weights: &Weights,
        factor: f32,
        original: Option<usize>,
    ) -> Result<Self> {
        let (build, keys) = &self.source;
        let architecture = &self.hyperparameters.architecture;
        let mut config = match weights.format {
            WeightFormat::Gguf => ModelConfig::from_gguf(architecture, keys.without(&[]), weights)?,
            WeightFormat::Safetensors => ModelConfig::from_json(architecture, keys)?,
        };
        config.extend_by_yarn(factor.into(), original)?;
        Self::new(*build, config)
    }

    /// Leaves in `weights` what the graph reads, as it reads it. Returns any draft head's weights.
    pub fn arrange(&self, weights: &mut Weights) -> Result<Option<Weights>> {
        match weights.format {
            WeightFormat::Gguf => {
                expert_stacks::split_gates_from_ups(weights)?;
                expert_stacks::stack_separate_experts(weights)?;
                self.family.arrange_gguf(weights)?;
            }
            WeightFormat::Safetensors => self.family.arrange(weights)?,
        }
        weights.table = self.family.take_table(weights)?.map(Arc::from);
        let head = self.family.draft_head().map_or(Ok(None), |head| head.take_weights(weights));
        Ok(head.inspect_err(warn_of_draft_head).unwrap_or_default())
    }

    /// Adds the model to `g`, and refuses it if it has a tensor for which the graph has no use.
    pub fn forward(&self, weights: &Weights, g: &Builder, step: &Step) -> Result<Forward> {
        let params = Params::of_files(g, weights, self.family.tensor_names());
        let forward = self.family.forward(g, &params, step)?;
        params.check_all_used()?;
        Ok(forward)
    }

    /// Adds the draft head with the weights `own` to `g`, with the same check as [`Self::forward`].
    pub fn draft(
        &self,
        [shared, own]: [&Weights; 2],
        g: &Builder,
        step: &Step,
        hidden: Value,
    ) -> Result<Forward> {
        let _scope = g.scope("draft");
        let head = self.draft_head(&own.place)?;
        let [shared, own] =
            [shared, own].map(|x| Params::of_files(g, x, self.family.tensor_names()));
        let forward = head.draft(g, &shared, &own, step, hidden)?;
        own.check_all_used()?;
        Ok(forward)
    }

    /// Returns the draft head's weights out of those that `read` gets from a file of their own.
    /// Nothing is read for a family that has no head.
    pub fn read_draft_weights(
        &self,
        read: impl FnOnce() -> Result<Weights>,
    ) -> Result<Option<Weights>> {
        let head = self.draft_head("`draft_weights`")?;
        let mut weights = read()?;
        expert_stacks::split_gates_from_ups(&mut weights)?;
        head.take_weights(&mut weights)
    }

    /// Returns the length of a row of the draft head's input, if the family has a head.
    pub fn draft_hidden_size(&self) -> Option<usize> {
        self.family.draft_head().map(DraftHead::hidden_size)
    }

    fn draft_head(&self, place: &str) -> Result<&dyn DraftHead> {
        let problem = || format!("a {} model has no MTP head", self.hyperparameters.architecture);
        self.family.draft_head().ok_or_else(|| Error::invalid(place, problem()))
    }
}

/// Warns of a fault in a draft head that nobody asked for. A head only saves time, so the model
/// runs without it.
pub(crate) fn warn_of_draft_head(error: &Error) {
    tracing::warn!("{error}; going on without the MTP head");
}
