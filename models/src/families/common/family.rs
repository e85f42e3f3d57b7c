//! What a family implements, and what it tells the engine.

use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use crate::error::Result;
use crate::formats::weights::Weights;
use crate::host_input::HostInput;
use crate::nn::{Params, TensorNames};

/// What the engine and its user need to know of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// The name that the model's files give its family, such as `llama` or `qwen3`.
    pub architecture: String,
    /// The number of transformer blocks.
    pub num_layers: usize,
    /// The rows of the embedding and of the output head, and so the length of a row of logits.
    pub vocabulary_rows: usize,
    /// The longest sequence that the model was made for.
    pub trained_context: usize,
}

/// What a model, or its draft head, computes in a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Forward {
    /// The logits: `[wanted, vocabulary_rows]`.
    pub logits: Value,
    /// The input of the draft head, in the families that have one: `[tokens, draft_hidden_size]`.
    pub hidden: Option<Value>,
}

/// A model whose settings have been read, and that can add itself to a graph.
pub(crate) trait Family: Send + Sync {
    /// Adds the model to `g`, from token ids to logits.
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward>;

    /// Returns the names that the family's safetensors have, where they are not the usual ones.
    fn tensor_names(&self) -> &TensorNames;

    /// Brings tensors from safetensors into the arrangement that the graph reads.
    fn arrange(&self, weights: &mut Weights) -> Result<()>;

    /// Does the same for the tensors of a GGUF, which most families read as they are.
    fn arrange_gguf(&self, _weights: &mut Weights) -> Result<()> {
        Ok(())
    }

    /// Takes out of `weights` the table that is looked up on the host, if the family has one.
    fn take_table(&self, _weights: &mut Weights) -> Result<Option<Box<dyn HostInput>>> {
        Ok(None)
    }

    /// Returns the family's draft head, whether or not this model's files have its weights.
    fn draft_head(&self) -> Option<&dyn DraftHead> {
        None
    }
}

/// A head for multi-token prediction (MTP): one more block, which guesses the token after next.
pub(crate) trait DraftHead {
    /// Returns the length of a row of [`Forward::hidden`].
    fn hidden_size(&self) -> usize;

    /// Takes the head's tensors out of a model's, or out of a file that has little else.
    fn take_weights(&self, weights: &mut Weights) -> Result<Option<Weights>>;

    /// Adds the head to `g`. `shared` are the model's weights, for the embedding and the output.
    fn draft(
        &self,
        g: &Builder,
        shared: &Params,
        own: &Params,
        step: &Step,
        hidden: Value,
    ) -> Result<Forward>;
}
