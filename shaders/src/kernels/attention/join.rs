//! Joining the results of workgroups that have split a row's keys among them.

use serde::Serialize;
use strata_core::Result;

use super::problem::{AttentionProblem, KeysParams};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder};
use crate::template::Template;

/// The scratch buffers that hold the result of each split.
#[derive(Clone, Copy)]
pub(super) struct SplitResults {
    splits: usize,
    /// Each split's sum of values, before normalization.
    pub values: usize,
    /// Each split's highest score and its sum of weights.
    pub weights: usize,
}

/// From where a row's blocks of keys are counted. As many splits have a result as there are blocks
/// from there to the row's end.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FirstBlock {
    OfRow,
    OfSequence,
}

#[derive(Serialize)]
struct JoinParams {
    /// Each split's sum of values.
    split_values: BufferName,
    /// Each split's highest score and its sum of weights.
    split_weights: BufferName,
    /// The result.
    output: BufferName,
    /// Which keys a row sees, and so which splits had any.
    #[serde(flatten)]
    keys: KeysParams,
    /// The number of keys that a split takes in one step.
    block: usize,
    /// From where the blocks are counted.
    first_block: FirstBlock,
    /// The number of splits.
    splits: usize,
}

impl Template for JoinParams {
    const PATH: &'static str = "attention/attention_join";
}

impl SplitResults {
    pub fn new(builder: &mut PlanBuilder, problem: &AttentionProblem, splits: usize) -> Self {
        let count = problem.rows * problem.heads * splits;
        let values = builder.scratch(4 * count * problem.value_dim);
        Self { splits, values, weights: builder.scratch(8 * count) }
    }

    /// Adds the dispatch that joins them.
    pub fn join(
        self,
        builder: &mut PlanBuilder,
        problem: &AttentionProblem,
        block: usize,
        first_block: FirstBlock,
    ) -> Result<()> {
        let mut join = DispatchBuilder::new(64, problem.rows);
        let params = JoinParams {
            split_values: join.read("split_values", self.values, "f32"),
            split_weights: join.read("split_weights", self.weights, "vec2<f32>"),
            output: join.write("output", problem.work.output, "f32"),
            keys: problem.bind_keys(&mut join, true),
            block,
            first_block,
            splits: self.splits,
        };
        let grid = join.grid_for_threads(problem.rows * problem.heads * problem.value_dim);
        builder.dispatch(join, grid, &params)
    }
}
