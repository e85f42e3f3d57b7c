//! A causal convolution along the rows, separately for each channel.

use serde::Serialize;
use strata_core::Result;
use strata_core::task::Convolve;

use super::state::StateParams;
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::kernels::{elementwise, expression};
use crate::template::Template;

const THREADS: usize = 128;
/// The number of rows that one thread convolves.
const CHUNK: usize = 16;

#[derive(Serialize)]
struct ConvolveParams {
    /// The state as it was before the launch: the state itself, or a copy of it.
    before: BufferName,
    /// The rows to convolve.
    input: BufferName,
    /// The `taps` weights of each channel.
    weight: BufferName,
    /// The convolved rows.
    output: BufferName,
    /// A WGSL expression for one element of the output, in which `product_0` is the weighted sum.
    value: String,
    /// The recurrent state.
    #[serde(flatten)]
    state: StateParams,
    /// The number of rows that enter one output.
    taps: usize,
    /// The distance between those rows.
    dilation: usize,
    /// The number of rows that one thread convolves.
    chunk: usize,
    /// The number of earlier rows that a slot of the state holds.
    history: usize,
    /// The length of a row.
    channels: usize,
}

impl Template for ConvolveParams {
    const PATH: &'static str = "recurrent/convolve";
}

pub(crate) fn build(builder: &mut PlanBuilder, work: &Convolve) -> Result<()> {
    let task = builder.task;
    let state = work.recurrence.state;
    let [_, history, channels] = task.spec(state).around(1);
    let rows = task.spec(work.input).shape[0];
    let chunks = rows.div_ceil(CHUNK);
    let mut dispatch = DispatchBuilder::new(THREADS, rows);
    let params = ConvolveParams {
        before: match chunks {
            1 => dispatch.write("state", state, "f32"),
            // One chunk may store into the slot that another has yet to start from.
            _ => dispatch.read("before", elementwise::copy_to_scratch(builder, state)?, "f32"),
        },
        input: dispatch.read("input", work.input, "f32"),
        weight: dispatch.read("weight", work.weight, "f32"),
        output: dispatch.write("output", work.output, "f32"),
        value: expression::to_wgsl(&work.value, &mut dispatch),
        state: StateParams::bind(&mut dispatch, task, work.recurrence, "f32"),
        taps: task.spec(work.weight).row_len(),
        dilation: work.dilation,
        chunk: CHUNK,
        history,
        channels,
    };
    builder.name("convolve");
    builder.dispatch(dispatch, linear_grid(chunks * channels.div_ceil(THREADS)), &params)
}
