//! Flash attention with the warpgroup instructions of NVIDIA's Hopper.

use serde::Serialize;
use strata_core::Result;

use super::problem::{AttentionProblem, KeysParams};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::template::Template;

/// The number of warpgroups, of 128 threads each, in a workgroup. Each has its own query head.
const TEAMS: usize = 2;
/// The number of rows in a workgroup.
const TILE_ROWS: usize = 64;

#[derive(Serialize)]
struct FlashHopperParams {
    /// The queries, as pairs of elements.
    q: BufferName,
    /// The cached keys, in f16.
    k: BufferName,
    /// The cached values, in f16.
    v: BufferName,
    /// The result, as pairs of elements.
    output: BufferName,
    /// Which keys a row sees.
    #[serde(flatten)]
    keys: KeysParams,
    /// The number of blocks of keys and values in the ring buffer in workgroup memory.
    slots: usize,
    /// The number of workgroups that must fit a multiprocessor's registers at once.
    resident: usize,
}

impl Template for FlashHopperParams {
    const PATH: &'static str = "attention/flash_hopper";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &AttentionProblem) -> Result<()> {
    let &AttentionProblem { work, rows, heads, .. } = problem;
    let mut dispatch = DispatchBuilder::new(128 * TEAMS, rows);
    let params = FlashHopperParams {
        q: dispatch.read("q", work.q, "vec2<f32>"),
        k: dispatch.read("k", work.k, "vec4<u32>"),
        v: dispatch.read("v", work.v, "vec4<u32>"),
        output: dispatch.write("output", work.output, "vec2<f32>"),
        keys: problem.bind_keys(&mut dispatch, true),
        slots: 4,
        resident: 1,
    };
    builder.name("warpgroup flash attention");
    builder.dispatch(dispatch, linear_grid(rows.div_ceil(TILE_ROWS) * heads / TEAMS), &params)
}
