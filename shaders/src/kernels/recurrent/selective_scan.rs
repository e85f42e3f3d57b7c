//! The selective scan of Mamba-2, whose state is one matrix for each head.

use serde::Serialize;
use strata_core::task::{ScanShape, ScanWork};
use strata_core::{Error, Result};

use super::state::StateParams;
use crate::builder::{BufferName, DispatchBuilder, FEW_ROWS, PlanBuilder, linear_grid};
use crate::template::Template;

/// The most rows that a workgroup stages at once.
const MAX_CHUNK: usize = 32;

#[derive(Serialize)]
struct ScanParams {
    /// Each row's inputs, then what it writes to the state with, then what it reads it with.
    xbc: BufferName,
    /// The step size for each row and head.
    dt: BufferName,
    /// The factor on each element of the result.
    gate: BufferName,
    /// Each head's rate of decay, then each head's factor on the input that skips the state.
    ad: BufferName,
    /// The result for each row and head.
    output: BufferName,
    /// The recurrent state.
    #[serde(flatten)]
    state: StateParams,
    /// The sizes of the heads and of their groups.
    #[serde(flatten)]
    shape: ScanShape,
    /// The number of threads that share four lines of the state.
    team: usize,
    /// The number of quads of a line that each of those threads has.
    own_quads: usize,
    /// The number of rows that a workgroup stages at once.
    chunk: usize,
}

impl Template for ScanParams {
    const PATH: &'static str = "recurrent/selective_scan";
}

pub(crate) fn build(builder: &mut PlanBuilder, work: &ScanWork) -> Result<()> {
    let task = builder.task;
    let target = builder.target;
    let shape = ScanShape::new(task.spec(work.recurrence.state), task.spec(work.xbc));
    let rows = task.spec(work.xbc).shape[0];
    let team = target.team_size(shape.state_size.div_ceil(8));
    let threads = (8 * team).max(32);
    let teams = threads / team;
    let own_quads = shape.state_size.div_ceil(4 * team);
    let bytes_per_row = 16 * (2 * own_quads * team + 2 * teams + 1);
    let rows_that_fit = target.workgroup_bytes.saturating_sub(16 * threads) / bytes_per_row;
    let rows_wanted = if rows > FEW_ROWS { MAX_CHUNK } else { rows.next_power_of_two() };
    let Some(chunk_log2) = rows_that_fit.min(rows_wanted).checked_ilog2() else {
        let size = shape.state_size;
        return Err(Error::Unsupported(format!("a state of {size} is too long for this device")));
    };

    let mut dispatch = DispatchBuilder::new(threads, rows);
    let params = ScanParams {
        xbc: dispatch.read("xbc", work.xbc, "vec4<f32>"),
        dt: dispatch.read("dt", work.dt, "f32"),
        gate: dispatch.read("gate", work.gate, "vec4<f32>"),
        ad: dispatch.read("ad", work.ad, "f32"),
        output: dispatch.write("output", work.output, "vec4<f32>"),
        state: StateParams::bind(&mut dispatch, task, work.recurrence, "vec4<f32>"),
        shape,
        team,
        own_quads,
        chunk: 1 << chunk_log2,
    };
    builder.name("selective scan");
    let grid = linear_grid(shape.heads * (shape.head_dim / 4).div_ceil(teams));
    builder.dispatch(dispatch, grid, &params)
}
