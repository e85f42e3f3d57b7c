//! What happens to queries, keys and values before attention: a norm of each head, RoPE, and the
//! write to the KV cache. Each of the three is one transform of the task, and they share a dispatch.

use serde::Serialize;
use strata_core::task::{HeadTransform, Heads, Task};
use strata_core::{DType, Result, RopeStyle};

use crate::builder::{
    BatchItem, BatchedDispatch, BufferName, DispatchBuilder, PlanBuilder, linear_grid,
};
use crate::template::{Float, Template};

const THREADS: usize = 128;
/// With more rows than this, starting workgroups takes longer than their work, so each does more.
const MANY_ROWS: usize = 32;

#[derive(Serialize)]
struct HeadsParams {
    /// The transforms in this dispatch.
    transforms: Vec<BatchItem<TransformParams>>,
    /// The number of workgroups for each row.
    blocks: usize,
    /// The number of threads that share a head.
    team: usize,
    /// The length of a head.
    head_dim: usize,
}

impl Template for HeadsParams {
    const PATH: &'static str = "attention/heads";
}

#[derive(Serialize)]
struct TransformParams {
    /// The heads as the projection made them.
    input: BufferName,
    /// The length of a head of the input.
    len: usize,
    /// The rest of each head, if the input is only its start. RoPE is then applied to this alone.
    tail: Option<BufferName>,
    /// Present if each head is normalized.
    norm: Option<HeadNormParams>,
    /// Present if RoPE is applied.
    rope: Option<RopeParams>,
    /// The slot of each row, if the output is a KV cache.
    slots: Option<BufferName>,
    /// The number of slots in that KV cache. A row whose slot is past them is not stored.
    entries: Option<usize>,
    /// The result, which is f32 unless a flag says otherwise.
    output: BufferName,
    /// Whether the output is f16.
    half: bool,
    /// Whether the output is int8.
    int8: bool,
    /// The number of heads in a row.
    heads: usize,
}

#[derive(Serialize)]
struct HeadNormParams {
    /// The RMS norm's factor for each element of a head.
    weight: BufferName,
    /// What is added to the mean square.
    eps: Float,
}

#[derive(Serialize)]
struct RopeParams {
    /// Each row's cosines, then its sines.
    rotations: BufferName,
    /// The number of pairs of elements that are rotated.
    pairs: usize,
    /// Whether a pair is two neighbours, rather than two elements that are `pairs` apart.
    interleaved: bool,
}

impl TransformParams {
    fn bind(
        dispatch: &mut DispatchBuilder,
        task: &Task,
        transform: &HeadTransform,
        heads: usize,
    ) -> Self {
        let output = task.spec(transform.output);
        let half = output.dtype == DType::F16;
        let int8 = output.dtype == DType::Int8;
        Self {
            input: dispatch.read("input", transform.input, "f32"),
            len: task.spec(transform.input).row_len(),
            tail: transform.tail.map(|tail| dispatch.read("tail", tail, "f32")),
            norm: transform.norm.map(|norm| HeadNormParams {
                weight: dispatch.read("norm", norm.weight, "f32"),
                eps: Float(norm.eps),
            }),
            rope: transform.rope.map(|rope| RopeParams {
                rotations: dispatch.read("rotations", rope.rotations, "f32"),
                pairs: task.spec(rope.rotations).row_len(),
                interleaved: rope.style == RopeStyle::Interleaved,
            }),
            slots: transform.slots.map(|slots| dispatch.read("slots", slots, "u32")),
            entries: transform.slots.map(|_| output.shape[0]),
            output: dispatch.write(
                "output",
                transform.output,
                if half || int8 { "u32" } else { "f32" },
            ),
            half,
            int8,
            heads,
        }
    }
}

pub(crate) fn build(builder: &mut PlanBuilder, work: &Heads) -> Result<()> {
    let task = builder.task;
    let target = builder.target;
    let rows = task.spec(work.transforms[0].input).shape[0];
    let head_dim = task.spec(work.transforms[0].output).row_len();
    let has_int8 =
        work.transforms.iter().any(|transform| task.spec(transform.output).dtype == DType::Int8);
    let per_thread = if rows > MANY_ROWS { 8 } else { 2 };
    // Eight threads share a block of an int8 KV cache.
    let team = target.team_size(head_dim.div_ceil(per_thread)).max(if has_int8 { 8 } else { 1 });
    builder.name("heads");

    let empty = DispatchBuilder::new(THREADS, rows);
    let batches = empty.batch(&work.transforms, target.max_bindings, |dispatch, transform| {
        let heads = task.spec(transform.input).rows() / rows;
        (heads.div_ceil(THREADS / team), TransformParams::bind(dispatch, task, transform, heads))
    });
    for BatchedDispatch { dispatch, items: transforms, blocks } in batches {
        let params = HeadsParams { transforms, blocks, team, head_dim };
        builder.dispatch(dispatch, linear_grid(rows * blocks), &params)?;
    }
    Ok(())
}
