//! The gated delta rule of DeltaNet, whose state is one matrix for each head.

use serde::Serialize;
use strata_core::task::{DeltaRuleWork, DeltaShape};
use strata_core::{Error, Pairing, Result};

use super::state::StateParams;
use crate::builder::{BufferName, DispatchBuilder, FEW_ROWS, PlanBuilder, linear_grid};
use crate::template::{Float, Template};

/// The most rows that a workgroup stages at once.
const MAX_CHUNK: usize = 32;

#[derive(Serialize)]
struct DeltaRuleParams {
    /// Each row's queries, then its keys, then its values.
    qkv: BufferName,
    /// The logarithm of the state's decay, for each row and head.
    log_decay: BufferName,
    /// The strength of the update, for each row and head.
    beta: BufferName,
    /// The result for each row and head.
    output: BufferName,
    /// The recurrent state.
    #[serde(flatten)]
    state: StateParams,
    /// Whether head `h` uses key head `h % key_heads`. Otherwise neighbouring heads share one.
    tiled: bool,
    /// What is added to the squared norm of a query or a key.
    eps: Float,
    /// The factor on a normalized query.
    scale: Float,
    /// The number of value heads.
    heads: usize,
    /// The number of query and key heads.
    key_heads: usize,
    /// The length of a query or a key.
    key_len: usize,
    /// The length of a value.
    value_len: usize,
    /// The number of threads that share four columns of the state.
    team: usize,
    /// The number of quads of a key that each of those threads has.
    own_quads: usize,
    /// The number of rows that a workgroup stages at once.
    chunk: usize,
}

impl Template for DeltaRuleParams {
    const PATH: &'static str = "recurrent/delta_rule";
}

pub(crate) fn build(builder: &mut PlanBuilder, work: &DeltaRuleWork) -> Result<()> {
    let task = builder.task;
    let target = builder.target;
    let DeltaShape { heads, key_heads, key_len, value_len } =
        DeltaShape::new(task.spec(work.recurrence.state), task.spec(work.qkv));
    let rows = task.spec(work.qkv).shape[0];
    // Exchanges between threads take most of the time, so each thread keeps many rows of the state.
    let team = target.team_size(key_len.div_ceil(16)).max(4);
    let threads = (8 * team).max(64);
    let own_quads = key_len.div_ceil(4 * team);
    let bytes_per_row = 16 * (2 * own_quads * team + threads / team + 2);
    let rows_that_fit = target.workgroup_bytes.saturating_sub(16 * threads) / bytes_per_row;
    let rows_wanted = if rows > FEW_ROWS { MAX_CHUNK } else { rows.next_power_of_two() };
    let Some(chunk_log2) = rows_that_fit.min(rows_wanted).checked_ilog2() else {
        return Err(Error::Unsupported(format!("heads of {key_len} are too long for this device")));
    };

    let mut dispatch = DispatchBuilder::new(threads, rows);
    let params = DeltaRuleParams {
        qkv: dispatch.read("qkv", work.qkv, "vec4<f32>"),
        log_decay: dispatch.read("log_decay", work.log_decay, "f32"),
        beta: dispatch.read("beta", work.beta, "f32"),
        output: dispatch.write("output", work.output, "f32"),
        state: StateParams::bind(&mut dispatch, task, work.recurrence, "vec4<f32>"),
        tiled: work.settings.pairing == Pairing::Tiled,
        eps: Float(work.settings.eps),
        scale: Float((key_len as f32).sqrt().recip()),
        heads,
        key_heads,
        key_len,
        value_len,
        team,
        own_quads,
        chunk: 1 << chunk_log2,
    };
    builder.name("delta rule");
    let grid = linear_grid(heads * (value_len / 4).div_ceil(threads / team));
    builder.dispatch(dispatch, grid, &params)
}
