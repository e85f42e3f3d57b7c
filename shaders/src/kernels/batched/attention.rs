//! Attention within each sequence of a batch.

use serde::Serialize;
use strata_core::Result;
use strata_core::task::BatchAttentionWork;

use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::template::{Float, Template};

const THREADS: usize = 128;
/// The most elements of a head that one thread keeps.
const THREAD_DEPTH: usize = 16;

#[derive(Serialize)]
struct BatchAttentionParams {
    q: BufferName,
    k: BufferName,
    v: BufferName,
    /// The bias, with its strides along the batch, the heads, the queries and the keys.
    bias: Option<(BufferName, Vec<usize>)>,
    output: BufferName,
    scale: Float,
    queries: usize,
    keys: usize,
    heads: usize,
    /// The quads in a head of queries or keys.
    key_quads: usize,
    /// The quads in a head of values.
    value_quads: usize,
    /// The number of threads that share a query.
    team: usize,
    /// The number of queries that a team has.
    team_queries: usize,
    /// The number of keys that are staged at once.
    block: usize,
}

impl Template for BatchAttentionParams {
    const PATH: &'static str = "batched/batch_attention";
}

pub(crate) fn build(builder: &mut PlanBuilder, work: &BatchAttentionWork) -> Result<()> {
    let (task, target) = (builder.task, builder.target);
    let [batches, queries, heads, len] = [0, 1, 2, 3].map(|axis| task.spec(work.q).shape[axis]);
    let [keys, value_len] = [1, 3].map(|axis| task.spec(work.v).shape[axis]);
    let team = len.max(value_len).div_ceil(THREAD_DEPTH).next_power_of_two();
    let tiles = |each: usize| batches * heads * queries.div_ceil(THREADS / team * each);
    // Two queries share each load of a key, if that leaves enough workgroups.
    let team_queries = if tiles(2) >= target.tuning.split_tiles {
        target.tuning.attention_heads.min(2)
    } else {
        1
    };
    // Without subgroups, a team adds up its scores through a quad for each thread.
    let room = (target.workgroup_bytes - 16 * THREADS) / (4 * (len + value_len));

    let mut dispatch = DispatchBuilder::new(THREADS, batches * heads);
    let params = BatchAttentionParams {
        q: dispatch.read("q", work.q, "vec4<f32>"),
        k: dispatch.read("k", work.k, "vec4<f32>"),
        v: dispatch.read("v", work.v, "vec4<f32>"),
        bias: (work.bias.as_ref())
            .map(|bias| (dispatch.read("bias", bias.operand, "f32"), bias.strides.clone())),
        output: dispatch.write("output", work.output, "vec4<f32>"),
        scale: Float(work.scale),
        queries,
        keys,
        heads,
        key_quads: len / 4,
        value_quads: value_len / 4,
        team,
        team_queries,
        block: room.min(32) / 4 * 4,
    };
    builder.name("batch attention");
    builder.dispatch(dispatch, linear_grid(tiles(team_queries)), &params)
}
