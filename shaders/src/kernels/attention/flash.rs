//! Flash attention on the matrix units: `flash` for dense attention, and `flash_blocks` for
//! attention to selected blocks. They differ in what the rows of a matrix are, and share the rest
//! through `lib/flash.wgsl`.

use serde::Serialize;
use strata_core::{DType, Result};

use super::problem::{AttentionProblem, KeysParams};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::target::Target;
use crate::template::Template;

/// The sizes of one workgroup's work.
#[derive(Clone, Copy, Serialize)]
pub(super) struct FlashTile {
    /// The side of a cooperative matrix.
    matrix_size: usize,
    /// The number of subgroups in the workgroup.
    teams: usize,
    /// The number of keys in one step.
    block: usize,
}

impl FlashTile {
    /// Returns the largest tile of `flash` that fits the device. Each team has its own rows.
    pub fn for_dense(target: &Target, head_dim: usize) -> Option<Self> {
        let size = target.matrices?;
        let subgroup = target.subgroup[1];
        let teams = target.tuning.flash_teams.min(target.max_threads / subgroup);
        let tiles = [(teams, target.tuning.flash_block), (teams, size), (teams.div_ceil(2), size)]
            .map(|(teams, block)| Self { matrix_size: size, teams, block });
        tiles.into_iter().find(|&Self { teams, block, .. }| {
            let rows = teams * size;
            let bytes = rows.max(2 * block) * (2 * head_dim + 16)
                + rows * (2 * head_dim + 6 * block + 40)
                + 64;
            let threads_per_row = subgroup / size;
            // The queries and the sums must stay in registers.
            (head_dim.is_multiple_of(size) && head_dim <= 16 * size)
                && (block == size || head_dim <= 8 * size)
                && (1..=block / 4).contains(&threads_per_row)
                && bytes <= target.workgroup_bytes
        })
    }

    /// Returns the largest tile of `flash_blocks` that fits the device. Each team has its own part
    /// of every head's elements.
    pub fn for_blocks(target: &Target, head_dim: usize) -> Option<Self> {
        let size = target.matrices?;
        let subgroup = target.subgroup[1];
        let tiles = [4, 2, 1].map(|teams| Self {
            matrix_size: size,
            teams,
            block: 4 * teams * subgroup / size,
        });
        tiles.into_iter().find(|&Self { teams, block, .. }| {
            let bytes = block * (4 * head_dim + 32) + size * (teams + 1) * (4 * block + 16) + 2048;
            // The queries and the sums must stay in registers.
            (head_dim.is_multiple_of(teams * size) && head_dim <= 8 * teams * size)
                && (block.is_multiple_of(size) && block <= 4 * size)
                && teams * subgroup <= target.max_threads
                && bytes <= target.workgroup_bytes
        })
    }
}

/// The parameters that both kernels have.
#[derive(Serialize)]
struct FlashParams {
    /// The queries, as quads.
    q: BufferName,
    /// The cached keys.
    k: BufferName,
    /// The cached values.
    v: BufferName,
    /// The result, as quads.
    output: BufferName,
    /// Whether the KV cache is int8 rather than f16.
    int8: bool,
    /// Which keys a row sees.
    #[serde(flatten)]
    keys: KeysParams,
    /// The sizes of a workgroup's work.
    #[serde(flatten)]
    tile: FlashTile,
}

impl FlashParams {
    /// Starts a dispatch of either kernel, and binds all of its buffers.
    fn bind(
        target: &Target,
        problem: &AttentionProblem,
        tile: FlashTile,
    ) -> (DispatchBuilder, Self) {
        let work = problem.work;
        let int8 = problem.has_kv_type(DType::Int8);
        let kv_element = if int8 { "u32" } else { "vec4<u32>" };
        let mut dispatch = DispatchBuilder::new(tile.teams * target.subgroup[1], problem.rows);
        let params = Self {
            q: dispatch.read("q", work.q, "vec4<f32>"),
            k: dispatch.read("k", work.k, kv_element),
            v: dispatch.read("v", work.v, kv_element),
            output: dispatch.write("output", work.output, "vec4<f32>"),
            int8,
            keys: problem.bind_keys(&mut dispatch, true),
            tile,
        };
        (dispatch, params)
    }
}

#[derive(Serialize)]
struct DenseFlashParams {
    /// The operands and the tile.
    #[serde(flatten)]
    flash: FlashParams,
    /// Whether the next keys are loaded into registers during a step.
    prefetch: bool,
}

impl Template for DenseFlashParams {
    const PATH: &'static str = "attention/flash";
}

/// Adds `flash`, with one workgroup for each head and tile of rows.
pub(super) fn build_dense(
    builder: &mut PlanBuilder,
    problem: &AttentionProblem,
    tile: FlashTile,
) -> Result<()> {
    let (dispatch, flash) = FlashParams::bind(builder.target, problem, tile);
    let params = DenseFlashParams { flash, prefetch: builder.target.tuning.flash_prefetch };
    let tiles = problem.rows.div_ceil(tile.teams * tile.matrix_size);
    builder.name("flash attention");
    builder.dispatch(dispatch, linear_grid(tiles * problem.heads), &params)
}

#[derive(Serialize)]
struct BlocksFlashParams(FlashParams);

impl Template for BlocksFlashParams {
    const PATH: &'static str = "attention/flash_blocks";
}

/// Adds `flash_blocks`, with one workgroup for each row and tile of heads that share a KV head.
pub(super) fn build_blocks(
    builder: &mut PlanBuilder,
    problem: &AttentionProblem,
    tile: FlashTile,
) -> Result<()> {
    let &AttentionProblem { rows, heads, kv_heads, .. } = problem;
    let (dispatch, flash) = FlashParams::bind(builder.target, problem, tile);
    let tiles = (heads / kv_heads).div_ceil(tile.matrix_size);
    builder.name("flash attention to blocks");
    builder.dispatch(dispatch, linear_grid(rows * kv_heads * tiles), &BlocksFlashParams(flash))
}
