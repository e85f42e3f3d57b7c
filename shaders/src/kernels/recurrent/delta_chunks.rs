//! The gated delta rule in chunked form, for prefill.

use serde::Serialize;
use strata_core::Result;
use strata_core::task::DeltaRuleWork;

use super::delta_rule::DeltaParams;
use super::state::StateParams;
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::template::Template;

/// The number of rows in a chunk, and of threads in a team.
pub(super) const CHUNK: usize = 8;
/// The number of columns of the state that a workgroup has.
const WORKGROUP_COLUMNS: usize = 32;

#[derive(Serialize)]
struct OverlapsParams {
    /// The inputs and their sizes.
    #[serde(flatten)]
    delta: DeltaParams,
    /// The logarithm of the state's decay, for each row and head.
    log_decay: BufferName,
    /// For each chunk and head, a quad for each two rows.
    table: BufferName,
}

impl Template for OverlapsParams {
    const PATH: &'static str = "recurrent/delta_overlaps";
}

#[derive(Serialize)]
struct ChunksParams {
    /// The inputs and their sizes.
    #[serde(flatten)]
    delta: DeltaParams,
    /// The same buffer as `qkv`, in the units of a team's columns.
    values: BufferName,
    /// What `delta_overlaps` made.
    table: BufferName,
    /// The result for each row and head.
    output: BufferName,
    /// The recurrent state.
    #[serde(flatten)]
    state: StateParams,
    /// The number of columns of the state that a team has: 2 or 4.
    columns: usize,
}

impl Template for ChunksParams {
    const PATH: &'static str = "recurrent/delta_chunks";
}

pub(super) fn build(builder: &mut PlanBuilder, work: &DeltaRuleWork) -> Result<()> {
    let task = builder.task;
    let rows = task.spec(work.qkv).shape[0];
    let chunks = rows.div_ceil(CHUNK);

    let mut dispatch = DispatchBuilder::new(CHUNK * CHUNK, rows);
    let delta = DeltaParams::bind(&mut dispatch, task, work, CHUNK);
    let DeltaParams { heads, key_heads, value_len, .. } = delta;
    let table = builder.scratch(16 * chunks * heads * CHUNK * CHUNK);
    let params = OverlapsParams {
        delta,
        log_decay: dispatch.read("log_decay", work.log_decay, "f32"),
        table: dispatch.write("overlaps", table, "vec4<f32>"),
    };
    builder.dispatch(dispatch, linear_grid(chunks * key_heads), &params)?;

    let columns = builder.target.tuning.delta_columns;
    let element = if columns == 4 { "vec4<f32>" } else { "vec2<f32>" };
    let mut dispatch = DispatchBuilder::new(CHUNK * WORKGROUP_COLUMNS / columns, rows);
    let params = ChunksParams {
        delta: DeltaParams::bind(&mut dispatch, task, work, CHUNK),
        values: dispatch.read("values", work.qkv, element),
        table: dispatch.read("overlaps", table, "vec4<f32>"),
        output: dispatch.write("output", work.output, element),
        state: StateParams::bind(&mut dispatch, task, work.recurrence, element),
        columns,
    };
    builder.name("chunked delta rule");
    builder.dispatch(dispatch, linear_grid(heads * value_len.div_ceil(WORKGROUP_COLUMNS)), &params)
}
