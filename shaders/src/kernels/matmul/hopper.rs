//! GEMM with the warpgroup instructions of NVIDIA's Hopper. A team is a warpgroup of 128 threads.

use serde::Serialize;
use strata_core::{DType, Result};

use super::input::{self, PreparedParams};
use super::problem::MatmulProblem;
use super::split;
use super::tiles::OutputTile;
use crate::builder::{DispatchBuilder, PlanBuilder};
use crate::template::Template;

/// The side of the blocks that a team multiplies.
const BLOCK: usize = 64;
/// The number of groups of depth in one step.
const STEP: usize = 4;
/// The fewest groups of depth that are worth a workgroup of their own.
const MIN_SPLIT_GROUPS: usize = 16;

#[derive(Serialize)]
struct GemmHopperParams {
    /// The converted input.
    #[serde(flatten)]
    input: PreparedParams,
    /// The words of workgroup memory for a codebook, or 0 if no format has one.
    codebook_words: usize,
    /// The number of blocks of 64 rows in a tile.
    row_blocks: usize,
    /// The number of teams along the tile's columns.
    teams: usize,
    /// The number of teams along the depth, whose sums are added at the end.
    slices: usize,
    /// The number of steps by which the loads of weights run ahead.
    ahead: usize,
    /// The number of steps that cover a workgroup's part of the depth.
    steps: usize,
    /// The number of workgroups that must fit a multiprocessor's registers at once.
    resident: usize,
}

impl Template for GemmHopperParams {
    const PATH: &'static str = "matmul/gemm_hopper";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &MatmulProblem) -> Result<()> {
    let groups = problem.groups();
    let enough_tiles = builder.target.tuning.gemm_tiles;
    let tile_count = |row_blocks: usize| problem.tile_count([BLOCK * row_blocks, 2 * BLOCK]);
    // A tile need only be half full, because its empty blocks cost nothing.
    let is_filled = |&row_blocks: &usize| {
        BLOCK * row_blocks < 2 * problem.rows_per_matrix() && tile_count(row_blocks) >= enough_tiles
    };
    let row_blocks = [4, 2].into_iter().find(is_filled).unwrap_or(1);
    let has = |dtype| problem.segments.iter().any(|segment| segment.dtype == dtype);
    // These formats and their scales need more registers than four teams would each get.
    let max_teams = if has(DType::IQ4_XS) || has(DType::F8_BLOCK) { 2 } else { 4 };
    let wide = OutputTile::of_gemm(BLOCK * row_blocks, 2 * BLOCK);
    let splits = match row_blocks {
        1 => split::count(problem, wide, builder.target.tuning.split_tiles, MIN_SPLIT_GROUPS),
        _ => 1,
    };
    // Slices need no second launch, so they are used where splits would still leave cores idle.
    let splits = if splits * tile_count(1) >= enough_tiles { splits } else { 1 };
    let (teams, slices) = if row_blocks > 1 || splits > 1 || tile_count(1) >= 2 * enough_tiles {
        (2, 1)
    } else {
        (1, groups.div_ceil(2 * STEP).next_power_of_two().min(max_teams))
    };
    // Few rows make short steps, so weights are loaded further ahead, if registers hold them.
    let is_compact = problem.segments.iter().all(|segment| segment.layout.row_bytes < 48 * groups);
    let ahead = if row_blocks == 1 && is_compact { 2 } else { 1 };
    let steps = groups.div_ceil(STEP * slices * splits).next_multiple_of(ahead);
    // With slices, IQ4_NL's table leaves too few registers for a second workgroup.
    let max_slices = if has(DType::IQ4_NL) { 1 } else { 2 };
    let resident =
        if row_blocks <= 2 && slices <= max_slices && is_compact { max_teams / 2 } else { 1 };

    let mut dispatch = DispatchBuilder::new(128 * teams * slices, problem.rows);
    let input = input::prepare(builder, problem, &mut dispatch, STEP * slices * steps * splits)?;
    let codebook_words = problem.codebook_words();
    let params = GemmHopperParams {
        input,
        codebook_words,
        row_blocks,
        teams,
        slices,
        ahead,
        steps,
        resident,
    };
    let tile = OutputTile { splits, ..OutputTile::of_gemm(BLOCK * row_blocks, BLOCK * teams) };
    split::dispatch(builder, problem, dispatch, tile, &params)
}
