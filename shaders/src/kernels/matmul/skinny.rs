//! GEMM for a few dozen rows, with NVIDIA's `mma` instruction. A team is a subgroup of 32 threads.

use serde::Serialize;
use strata_core::Result;

use super::input::{self, PreparedParams};
use super::problem::MatmulProblem;
use super::tiles::{self, OutputTile};
use crate::builder::{DispatchBuilder, PlanBuilder};
use crate::template::Template;

/// The most rows in a tile.
pub(super) const MAX_ROWS: usize = 32;
/// The rows of weights in a fragment.
const FRAGMENT: usize = 16;
/// The number of groups of depth in one step.
const STEP: usize = 4;
const TEAM_THREADS: usize = 32;
const MIN_TEAMS: usize = 4;
const MAX_SLICES: usize = 8;

#[derive(Serialize)]
struct GemmSkinnyParams {
    /// The converted input.
    #[serde(flatten)]
    input: PreparedParams,
    /// The words of workgroup memory for a codebook, or 0 if no format has one.
    codebook_words: usize,
    /// The number of fragments of each team.
    fragments: usize,
    /// The number of teams along the depth, whose sums are added at the end.
    slices: usize,
    /// The number of steps by which the loads of weights run ahead.
    ahead: usize,
    /// The number of steps that cover the depth.
    steps: usize,
}

impl Template for GemmSkinnyParams {
    const PATH: &'static str = "matmul/gemm_skinny";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &MatmulProblem) -> Result<()> {
    let groups = problem.groups();
    let steps = groups.div_ceil(STEP);
    let rows = problem.rows_per_matrix().next_power_of_two().clamp(8, MAX_ROWS);
    let busy_teams = builder.target.tuning.busy_threads / TEAM_THREADS;
    let is_compact = problem.segments.iter().all(|segment| segment.layout.row_bytes < 24 * groups);
    let team_count = |fragments: usize| problem.tile_count([rows, FRAGMENT * fragments]);
    // A second fragment halves the loads of inputs, which outweigh those of weights with many rows.
    let fragments =
        if is_compact && rows > 16 && team_count(2) * MAX_SLICES >= busy_teams { 2 } else { 1 };
    let slices = (busy_teams / team_count(fragments)).min(steps / 2).clamp(1, MAX_SLICES);
    let slices = 1 << slices.ilog2();
    let teams = MIN_TEAMS.div_ceil(slices);
    let ahead = if is_compact && fragments == 1 && steps >= 4 { 2 } else { 1 };

    let mut dispatch = DispatchBuilder::new(TEAM_THREADS * teams * slices, problem.rows);
    let input = input::prepare(builder, problem, &mut dispatch, STEP * steps)?;
    let codebook_words = problem.codebook_words();
    let params = GemmSkinnyParams { input, codebook_words, fragments, slices, ahead, steps };
    let tile = OutputTile::of_gemm(rows, FRAGMENT * fragments * teams);
    tiles::dispatch(builder, problem, dispatch, tile, &params)
}
