//! The two kinds of layer, and what the layers of one step share.

use std::cell::RefCell;

use strata_core::decoder::{AXIS_POSITIONS, Step};
use strata_core::{Builder, Runs, Value};

use super::params::Params;
use super::rope::Rope;
use crate::error::Result;

/// A layer that transforms each token by itself, such as an MLP.
pub trait Module: Send + Sync {
    /// Adds the layer to `g`. Both `x` and the result are `[tokens, hidden_size]`.
    fn forward(&self, g: &Builder, w: &Params, x: Value) -> Result<Value>;
}

/// A layer that also reads the earlier tokens of each sequence, such as attention.
pub trait SequenceModule: Send + Sync {
    /// Adds the layer to `g`, with its KV cache or recurrent state. Both `x` and the result are
    /// `[tokens, hidden_size]`.
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value>;

    /// Returns the layer's RoPE, so that a decoder can compute the rotations before any layer.
    fn rope(&self) -> Option<&Rope> {
        None
    }
}

/// What the layers need to know of the tokens in a step.
pub struct StepContext<'a> {
    /// The graph's inputs: token ids, positions, and places in the KV cache.
    pub step: &'a Step,
    rotations: RefCell<Vec<(Rope, [Value; 2])>>,
}

impl<'a> StepContext<'a> {
    /// Returns the context for the inputs that [`Step::declare`] has added to a graph.
    pub fn new(step: &'a Step) -> Self {
        Self { step, rotations: RefCell::default() }
    }

    /// Returns the rotations of `rope` at the tokens' positions. The first call adds them to the
    /// graph, and all layers with an equal [`Rope`] share them.
    pub fn rotations(&self, g: &Builder, rope: &Rope) -> Result<Value> {
        Ok(self.query_and_key_rotations(g, rope)?[1])
    }

    /// Returns the rotations for queries and for keys, which differ by any [`Rope::query_growth`].
    pub fn query_and_key_rotations(&self, g: &Builder, rope: &Rope) -> Result<[Value; 2]> {
        let mut known = self.rotations.borrow_mut();
        if let Some((_, rotations)) = known.iter().find(|(other, _)| other == rope) {
            return Ok(*rotations);
        }
        let Step { cache, paging, .. } = self.step;
        let chosen = rope.for_context(cache.pages_per_sequence.saturating_mul(cache.page_size));
        let mut rotations = match self.rotations_on_axes(g, &chosen, AXIS_POSITIONS)? {
            Some(rotations) => [rotations; 2],
            None => [chosen.rotations(g, paging.positions)?; 2],
        };
        if rope.query_growth.is_some() {
            rotations[0] = chosen.query_rotations(g, paging.positions)?;
        }
        known.push((rope.clone(), rotations));
        Ok(rotations)
    }

    /// Returns the rotations at the positions in the inputs `names`, if the model has positions on
    /// three axes. The axes take turns at the pairs, until each has had its section.
    pub(crate) fn rotations_on_axes(
        &self,
        g: &Builder,
        rope: &Rope,
        names: [&str; 3],
    ) -> Result<Option<Value>> {
        let Some(sections) = self.step.images.and_then(|images| images.rope_sections) else {
            return Ok(None);
        };
        let axis_of = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
        rope.rotations_on_axes(g, &self.step.axis_positions(g, names)?, axis_of).map(Some)
    }

    /// Returns where each sequence's recurrent state is read from and written to.
    pub fn runs(&self, g: &Builder) -> Result<Runs> {
        let [from, to] = self.step.recurrence(g)?;
        Ok(Runs { from, to })
    }
}
