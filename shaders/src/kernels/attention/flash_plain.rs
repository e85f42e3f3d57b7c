//! Flash attention without matrix units.

use serde::Serialize;
use strata_core::{DType, Result};

use super::problem::AttentionProblem;
use super::tiles::{self, QueryTile};
use crate::builder::PlanBuilder;
use crate::target::Target;
use crate::template::Template;

/// The most queries that share each block of keys.
const MAX_QUERIES: usize = 64;
/// With more threads than this in a workgroup, each would get too few registers.
const MAX_THREADS: usize = 256;

/// How a workgroup of `flash_plain` divides its work.
#[derive(Clone, Copy, Serialize)]
pub(super) struct FlashPlain {
    /// The numbers of queries and keys.
    #[serde(flatten)]
    tile: QueryTile,
    /// The number of threads that share some queries.
    lanes: usize,
    /// The number of those queries.
    own_queries: usize,
    /// The number of elements of the queries and keys that are staged at once.
    depth: usize,
    /// The number of values that are staged at once.
    step_keys: usize,
}

impl Template for FlashPlain {
    const PATH: &'static str = "attention/flash_plain";
}

impl FlashPlain {
    /// Returns the largest tile that fits the device.
    pub fn new(target: &Target, problem: &AttentionProblem) -> Option<Self> {
        let &AttentionProblem { task, work, head_dim, value_dim, .. } = problem;
        let lens = [head_dim, value_dim, task.spec(work.v).row_len()];
        if !lens.iter().all(|len| len.is_multiple_of(8)) || value_dim > 512 {
            return None;
        }
        let [own_queries, own_keys] = target.tuning.flash_thread_tile;
        // Keys in f32 take twice the registers while they wait to be staged.
        let own_keys = if problem.has_kv_type(DType::F32) { own_keys.min(4) } else { own_keys };
        // A thread has two quads of each value. With fewer than 16 threads, each would have too
        // many queries to stage.
        let lanes = (value_dim / 8).next_power_of_two().max(16);
        // Rows that see selected blocks share no keys, so a tile has only the heads of one.
        let (queries, own_queries) = match work.selected {
            Some(_) => (problem.group().min(MAX_QUERIES), 4),
            None => (MAX_QUERIES, own_queries),
        };
        let teams =
            queries.div_ceil(own_queries).next_multiple_of(target.subgroup[1].div_ceil(lanes));
        let teams = teams.min(MAX_THREADS / lanes);
        let depth: usize = if head_dim.is_multiple_of(16) { 16 } else { 8 };

        let sized = |block: usize| Self {
            tile: QueryTile { queries: teams * own_queries, block, threads: teams * lanes },
            lanes,
            own_queries,
            depth,
            step_keys: (block * depth / value_dim.next_power_of_two()).clamp(1, lanes),
        };
        let blocks = [1, 2, 4].map(|divisor| ((lanes * own_keys).min(256) / divisor).max(lanes));
        blocks.map(sized).into_iter().find(|x| x.bytes(target, problem) <= target.workgroup_bytes)
    }

    /// Returns the workgroup memory that it needs.
    fn bytes(&self, target: &Target, problem: &AttentionProblem) -> usize {
        let QueryTile { queries, block, threads } = self.tile;
        let staged = ((queries + block) * (self.depth + 4)).max(self.step_keys * problem.value_dim);
        let weights = self.lanes * (queries + 4);
        let exchanges = if self.lanes > target.subgroup[0] { 8 * threads } else { 0 };
        4 * (staged + weights + block + exchanges) + self.tile.bytes(problem)
    }

    pub fn build(self, builder: &mut PlanBuilder, problem: &AttentionProblem) -> Result<()> {
        builder.name("tiled attention");
        tiles::dispatch(builder, problem, self.tile, &self)
    }
}
