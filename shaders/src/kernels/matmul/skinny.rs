//! GEMM for a few dozen rows, with NVIDIA's `mma` instruction. A team is a subgroup of 32 threads.

use serde::Serialize;
use strata_core::Result;

use super::input::{self, PreparedParams};
use super::problem::MatmulProblem;
use super::split;
use super::tiles::OutputTile;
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
/// The fewest groups of depth that are worth a workgroup of their own.
const MIN_SPLIT_GROUPS: usize = 32;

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
    /// The number of steps that cover a workgroup's part of the depth.
    steps: usize,
}

impl Template for GemmSkinnyParams {
    const PATH: &'static str = "matmul/gemm_skinny";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &MatmulProblem) -> Result<()> {
    let tuning = &builder.target.tuning;
    let groups = problem.groups();
    let rows = problem.rows_per_matrix().next_power_of_two().clamp(8, MAX_ROWS);
    let busy_teams = tuning.busy_threads / TEAM_THREADS;
    let is_compact = problem.segments.iter().all(|segment| segment.layout.row_bytes < 24 * groups);
    let team_count = |fragments: usize| problem.tile_count([rows, FRAGMENT * fragments]);
    // With many rows the inputs outweigh the weights. A second fragment halves their loads.
    let fragments =
        if is_compact && rows > 8 && team_count(2) * MAX_SLICES >= busy_teams { 2 } else { 1 };
    // Teams of one slice share the inputs through the cache, so splits are better than slices there.
    let wide = OutputTile::of_gemm(rows, FRAGMENT * fragments * MIN_TEAMS);
    let splits = if rows > 8 {
        split::count(problem, wide, busy_teams / MIN_TEAMS, MIN_SPLIT_GROUPS)
    } else {
        1
    };
    let steps = groups.div_ceil(STEP * splits);
    let slices = (busy_teams / (splits * team_count(fragments))).clamp(1, MAX_SLICES).min(steps);
    let slices = 1 << slices.ilog2();
    let teams = if splits > 1 { MIN_TEAMS } else { MIN_TEAMS.div_ceil(slices) };
    let slices = slices.min(MAX_SLICES / teams).max(1);
    let ahead = if is_compact && fragments == 1 { 2 } else { 1 };

    let mut dispatch = DispatchBuilder::new(TEAM_THREADS * teams * slices, problem.rows);
    let input = input::prepare(builder, problem, &mut dispatch, STEP * steps * splits)?;
    let codebook_words = problem.codebook_words();
    let params = GemmSkinnyParams { input, codebook_words, fragments, slices, ahead, steps };
    let tile = OutputTile { splits, ..OutputTile::of_gemm(rows, FRAGMENT * fragments * teams) };
    split::dispatch(builder, problem, dispatch, tile, &params)
}
