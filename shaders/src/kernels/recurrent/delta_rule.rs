//! The gated delta rule of DeltaNet, whose state is one matrix for each head.

use serde::Serialize;
use strata_core::task::{DeltaRuleWork, DeltaShape, Task};
use strata_core::{Error, Pairing, Result};

use super::delta_chunks;
use super::state::StateParams;
use crate::builder::{BufferName, DispatchBuilder, FEW_ROWS, PlanBuilder, linear_grid};
use crate::candidate::{Candidate, need};
use crate::template::{Float, Template};

enum DeltaKernel {
    Chunks,
    RowByRow,
}

/// Selects the kernel for a delta rule, and adds its dispatches.
pub(crate) fn build(builder: &mut PlanBuilder, work: &DeltaRuleWork) -> Result<()> {
    let task = builder.task;
    let kernel = builder.select([
        Candidate {
            name: "delta_chunks",
            reason: "a chunk's rows meet the state together, so threads seldom wait for each other",
            needs: &[
                need("more than 8 rows", task.spec(work.qkv).shape[0] > FEW_ROWS),
                need("subgroups of 8 or more", builder.target.subgroup[0] >= delta_chunks::CHUNK),
                // The state of longer ones would not fit the registers.
                need("keys of up to 128", shape_of(task, work).key_len <= 128),
            ],
            kernel: Some(DeltaKernel::Chunks),
        },
        Candidate {
            name: "delta_rule",
            reason: "it runs on any device, and a row has the same bits whatever the other rows",
            needs: &[],
            kernel: Some(DeltaKernel::RowByRow),
        },
    ])?;
    match kernel {
        DeltaKernel::Chunks => delta_chunks::build(builder, work),
        DeltaKernel::RowByRow => build_row_by_row(builder, work),
    }
}

fn shape_of(task: &Task, work: &DeltaRuleWork) -> DeltaShape {
    DeltaShape::new(task.spec(work.recurrence.state), task.spec(work.qkv))
}

/// The parameters that all kernels of the delta rule have, most of them for `lib/delta.wgsl`.
#[derive(Serialize)]
pub(super) struct DeltaParams {
    /// Each row's queries, then its keys, then its values.
    qkv: BufferName,
    /// The strength of the update, for each row and head.
    beta: BufferName,
    /// Whether head `h` uses key head `h % key_heads`. Otherwise neighbouring heads share one.
    tiled: bool,
    /// What is added to the squared norm of a query or a key.
    eps: Float,
    /// The factor on a normalized query.
    scale: Float,
    /// The number of value heads.
    pub heads: usize,
    /// The number of query and key heads.
    pub key_heads: usize,
    /// The length of a query or a key.
    key_len: usize,
    /// The length of a value.
    pub value_len: usize,
    /// The number of rows that a workgroup stages at once.
    chunk: usize,
}

impl DeltaParams {
    pub fn bind(
        dispatch: &mut DispatchBuilder,
        task: &Task,
        work: &DeltaRuleWork,
        chunk: usize,
    ) -> Self {
        let DeltaShape { heads, key_heads, key_len, value_len } = shape_of(task, work);
        Self {
            qkv: dispatch.read("qkv", work.qkv, "vec4<f32>"),
            beta: dispatch.read("beta", work.beta, "f32"),
            tiled: work.settings.pairing == Pairing::Tiled,
            eps: Float(work.settings.eps),
            scale: Float((key_len as f32).sqrt().recip()),
            heads,
            key_heads,
            key_len,
            value_len,
            chunk,
        }
    }
}

#[derive(Serialize)]
struct DeltaRuleParams {
    /// The inputs and their sizes.
    #[serde(flatten)]
    delta: DeltaParams,
    /// The logarithm of the state's decay, for each row and head.
    log_decay: BufferName,
    /// The result for each row and head.
    output: BufferName,
    /// The recurrent state.
    #[serde(flatten)]
    state: StateParams,
    /// The number of threads that share four columns of the state.
    team: usize,
    /// The number of quads of a key that each of those threads has.
    own_quads: usize,
}

impl Template for DeltaRuleParams {
    const PATH: &'static str = "recurrent/delta_rule";
}

fn build_row_by_row(builder: &mut PlanBuilder, work: &DeltaRuleWork) -> Result<()> {
    let task = builder.task;
    let target = builder.target;
    let DeltaShape { heads, key_len, value_len, .. } = shape_of(task, work);
    let rows = task.spec(work.qkv).shape[0];
    // Exchanges between threads take most of the time, so each thread keeps many rows of the state.
    let team = target.team_size(key_len.div_ceil(target.tuning.delta_lines)).max(4);
    let threads = (8 * team).max(64);
    let own_quads = key_len.div_ceil(4 * team);
    let bytes_per_row = 16 * (2 * own_quads * team + threads / team + 2);
    let rows_that_fit = target.workgroup_bytes.saturating_sub(16 * threads) / bytes_per_row;
    let rows_wanted = rows.next_power_of_two().min(FEW_ROWS);
    let Some(chunk_log2) = rows_that_fit.min(rows_wanted).checked_ilog2() else {
        return Err(Error::Unsupported(format!("heads of {key_len} are too long for this device")));
    };

    let mut dispatch = DispatchBuilder::new(threads, rows);
    let params = DeltaRuleParams {
        delta: DeltaParams::bind(&mut dispatch, task, work, 1 << chunk_log2),
        log_decay: dispatch.read("log_decay", work.log_decay, "f32"),
        output: dispatch.write("output", work.output, "f32"),
        state: StateParams::bind(&mut dispatch, task, work.recurrence, "vec4<f32>"),
        team,
        own_quads,
    };
    builder.name("delta rule");
    let grid = linear_grid(heads * (value_len / 4).div_ceil(threads / team));
    builder.dispatch(dispatch, grid, &params)
}
