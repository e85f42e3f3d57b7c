//! Splitting the depth of a GEMM among workgroups, where its tiles are too few to fill the device.
//!
//! Each split stores its products in scratch, as if every matrix were a projection of its own.
//! `gemm_join` then adds them up and applies the fused expression.

use serde::Serialize;
use strata_core::Result;

use super::problem::{MatmulProblem, WeightSegment};
use super::tiles::{self, OutputTile, SegmentParams};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder};
use crate::target::Target;
use crate::template::Template;

/// The fewest groups of depth that are worth a workgroup of their own.
const MIN_GROUPS: usize = 8;
/// The most outputs of a tile that counts as small.
const SMALL_TILE: usize = 64 * 128;
const MAX_SPLITS: usize = 16;
const JOIN_THREADS: usize = 256;

#[derive(Serialize)]
struct JoinParams {
    /// The products of each split, row by row.
    products: BufferName,
    /// The number of products in a row.
    width: usize,
    /// The number of splits.
    count: usize,
}

impl Template for JoinParams {
    const PATH: &'static str = "matmul/gemm_join";
}

/// Returns the number of splits that makes up to `workgroups` of them, each with a depth of at least
/// `min_groups`. None is empty.
pub(super) fn count(
    problem: &MatmulProblem,
    tile: OutputTile,
    workgroups: usize,
    min_groups: usize,
) -> usize {
    // Experts and heads have tiles of their own, and so enough of them.
    if problem.experts.is_some() || problem.work.heads.is_some() {
        return 1;
    }
    let groups = problem.groups();
    let wanted = workgroups / problem.tile_count([tile.rows, tile.columns]);
    groups.div_ceil(groups.div_ceil(wanted.min(groups / min_groups).clamp(1, MAX_SPLITS)))
}

/// Returns the tile with as many splits as fill the device, for a workgroup of about 128 threads.
pub(super) fn fill(target: &Target, problem: &MatmulProblem, tile: OutputTile) -> OutputTile {
    // Small tiles wait for memory most of the time, so more of them share a core.
    let crowding: usize = if tile.rows * tile.columns <= SMALL_TILE { 3 } else { 1 };
    let splits = count(problem, tile, crowding * target.tuning.split_tiles, MIN_GROUPS);
    OutputTile { splits, ..tile }
}

/// Does as [`tiles::dispatch`] does, and joins the tile's splits if it has several.
pub(super) fn dispatch(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    dispatch: DispatchBuilder,
    tile: OutputTile,
    kernel: &impl Template,
) -> Result<()> {
    let count = tile.splits;
    if count == 1 {
        return tiles::dispatch(builder, problem, dispatch, tile, kernel);
    }
    // Each segment, with the column of the scratch at which each of its matrices starts.
    let mut placed: Vec<(&WeightSegment, Vec<usize>)> = Vec::new();
    let mut width = 0;
    for segment in &problem.segments {
        let columns = segment.columns.len();
        placed.push((segment, (0..segment.weights.len()).map(|i| width + i * columns).collect()));
        width += segment.weights.len() * columns;
    }
    let scratch = builder.scratch(4 * count * problem.rows * width);

    let matrices = placed.iter().flat_map(|(segment, starts)| {
        segment.weights.iter().zip(starts).map(move |(&weight, &start)| (*segment, weight, start))
    });
    let matrices = Vec::from_iter(matrices);
    tiles::dispatch_each(
        builder,
        problem,
        dispatch,
        tile,
        kernel,
        &matrices,
        |dispatch, matrix| {
            let &(segment, weight, start) = matrix;
            SegmentParams::for_split(dispatch, segment, weight, tile, [scratch, width, start])
        },
    )?;

    let mut join = DispatchBuilder::new(JOIN_THREADS, problem.rows);
    let params = JoinParams { products: join.read("products", scratch, "f32"), width, count };
    let tile = OutputTile::of_gemm(1, JOIN_THREADS);
    tiles::dispatch_each(
        builder,
        problem,
        join,
        tile,
        &params,
        &placed,
        |join, (segment, starts)| SegmentParams::for_join(join, problem, segment, starts.clone()),
    )
}
