//! Flash attention on the matrix units.

use serde::Serialize;
use strata_core::{DType, Result};

use super::problem::AttentionProblem;
use super::tiles::{self, QueryTile};
use crate::builder::PlanBuilder;
use crate::kernels::matrices::MatrixLayout;
use crate::target::Target;
use crate::template::Template;

/// With more threads than this in a workgroup, each would get too few registers.
const MAX_THREADS: usize = 256;

/// How a workgroup of `flash` divides its work.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Flash {
    /// The numbers of queries and keys.
    #[serde(flatten)]
    tile: QueryTile,
    /// The size of the matrices, and how they are staged.
    #[serde(flatten)]
    layout: MatrixLayout,
    /// The number of subgroups that share the elements of a head.
    parts: usize,
    /// The number of rows of the array that holds keys and values, and at first the queries.
    staged_rows: usize,
    /// Whether the next keys and values are loaded into registers during a step.
    prefetch: bool,
}

impl Template for Flash {
    const PATH: &'static str = "attention/flash";
}

impl Flash {
    /// Returns the largest tile that fits the device.
    pub fn new(target: &Target, problem: &AttentionProblem) -> Option<Self> {
        let &AttentionProblem { head_dim, value_dim, .. } = problem;
        let tuning = &target.tuning;
        let layout = MatrixLayout::of(target)?;
        let size = layout.size;
        let subgroup = target.subgroup[1];
        if !head_dim.is_multiple_of(size) || !value_dim.is_multiple_of(size) {
            return None;
        }
        // Where rows share no keys, a tile has only the heads of one.
        let (max_teams, min_parts) = match problem.rows_share_keys() {
            true => (tuning.flash_teams, 1),
            false => {
                (problem.group().div_ceil(size).next_power_of_two(), (value_dim / size).min(2))
            }
        };
        // A little more than the limit is allowed, for the positional part of a latent key.
        let depth = (head_dim + value_dim) / 2 * 8 / 9;
        // Every query needs a thread for its softmax.
        let parts = (depth.div_ceil(tuning.flash_depth).max(min_parts).max(size / subgroup))
            .next_power_of_two();
        let max_teams = max_teams.min(MAX_THREADS / (parts * subgroup)).max(1);

        let sized = |teams: usize, block: usize| {
            let queries = teams * size;
            let query_rows = (2 * queries * parts).div_ceil(head_dim.max(value_dim)) * size;
            Self {
                tile: QueryTile { queries, block, threads: teams * parts * subgroup },
                layout,
                parts,
                staged_rows: query_rows.max(2 * block),
                // Widening int8 takes the registers in which the next block would wait.
                prefetch: tuning.flash_prefetch && !problem.has_kv_type(DType::Int8),
            }
        };
        let blocks = [1, 2, 4].map(|divisor| (tuning.flash_block / divisor).max(size));
        let teams = [1, 2, 4].map(|divisor| max_teams.div_ceil(divisor));
        let mut all = teams.into_iter().flat_map(|teams| blocks.map(|block| sized(teams, block)));
        all.find(|flash| {
            let QueryTile { block, threads, .. } = flash.tile;
            // A thread's part of the next block waits in what registers its sums leave.
            let waiting = block * (head_dim + value_dim) / threads;
            (block == size || waiting * value_dim <= 64 * tuning.flash_depth * parts)
                && threads <= target.max_threads
                && flash.bytes(target, problem) <= target.workgroup_bytes
        })
    }

    /// Returns the workgroup memory that it needs.
    fn bytes(&self, target: &Target, problem: &AttentionProblem) -> usize {
        let QueryTile { queries, block, threads } = self.tile;
        let staged =
            self.layout.staged_bytes(self.staged_rows, problem.head_dim.max(problem.value_dim));
        let scores = self.parts * queries * (4 * block + 32);
        let exchanges = if threads / queries > target.subgroup[0] { 8 * threads } else { 0 };
        staged
            + scores
            + self.layout.staged_bytes(queries, block)
            + exchanges
            + self.tile.bytes(problem)
            + 16
    }

    pub fn build(self, builder: &mut PlanBuilder, problem: &AttentionProblem) -> Result<()> {
        builder.name("flash attention");
        tiles::dispatch(builder, problem, self.tile, &self)
    }
}
