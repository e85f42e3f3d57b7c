//! The ops in which one thread computes one element of the output on its own.
//!
//! Their templates extend `elementwise/map.wgsl`, which gives a thread its flat `index` and its
//! indices `i0`, `i1` and so on.

use std::f64::consts::TAU;

use serde::Serialize;
use strata_core::task::{Expr, OperandId};
use strata_core::{DType, Result, ScaleGrowth, Spec};

use super::expression;
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder};
use crate::template::{Float, Template};

const THREADS: usize = 128;

/// The parameters that all of these templates share, beside the op's own.
#[derive(Serialize)]
struct ElementwiseParams<T> {
    /// The buffer to fill.
    output: BufferName,
    /// The strides of the shape whose indices the threads take.
    strides: Vec<usize>,
    /// The op's own parameters.
    #[serde(flatten)]
    op: T,
}

impl<T: Template> Template for ElementwiseParams<T> {
    const PATH: &'static str = T::PATH;
}

/// Adds a dispatch with one thread for each index of `shape`. `bind` binds the op's inputs.
pub(super) fn for_each_index<T: Template>(
    builder: &mut PlanBuilder,
    shape: &[usize],
    output: OperandId,
    bind: impl FnOnce(&mut DispatchBuilder) -> T,
) -> Result<()> {
    let shape = if shape.is_empty() { &[1] } else { shape };
    let indices = Spec { dtype: DType::F32, shape: shape.to_vec() };
    let threads = builder.target.workgroup_size(indices.elements(), THREADS);
    let mut dispatch = DispatchBuilder::new(threads, shape[0]);
    let params = ElementwiseParams {
        output: dispatch.write("output", output, builder.task.spec(output).dtype.name()),
        strides: indices.strides(),
        op: bind(&mut dispatch),
    };
    builder.name(T::name());
    let grid = dispatch.grid_for_threads(indices.elements());
    builder.dispatch(dispatch, grid, &params)
}

#[derive(Serialize)]
struct MapParams {
    /// A WGSL expression for one element of the output.
    value: String,
}

impl Template for MapParams {
    const PATH: &'static str = "elementwise/map";
}

pub(super) fn map(builder: &mut PlanBuilder, value: &Expr, output: OperandId) -> Result<()> {
    let task = builder.task;
    for_each_index(builder, &task.spec(output).shape, output, |dispatch| MapParams {
        value: expression::to_wgsl(value, dispatch),
    })
}

pub(super) fn iota(builder: &mut PlanBuilder, output: OperandId) -> Result<()> {
    let task = builder.task;
    let params = MapParams { value: "index".into() };
    for_each_index(builder, &task.spec(output).shape, output, |_| params)?;
    builder.name("iota");
    Ok(())
}

/// Converts ids to floats, or floats to ids.
pub(super) fn convert(
    builder: &mut PlanBuilder,
    input: OperandId,
    output: OperandId,
) -> Result<()> {
    let spec = builder.task.spec(input);
    for_each_index(builder, &[spec.elements()], output, |dispatch| {
        let function = if spec.dtype == DType::U32 { "f32" } else { "to_id" };
        let input = dispatch.read("input", input, spec.dtype.name());
        MapParams { value: format!("{function}({input}[index])") }
    })?;
    builder.name("convert");
    Ok(())
}

pub(super) fn block_ids(
    builder: &mut PlanBuilder,
    len: usize,
    ids: OperandId,
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    for_each_index(builder, &task.spec(output).shape, output, |dispatch| {
        // The padding id wraps to 0 when 1 is added, and back again when it is subtracted.
        let next = format!("({}[index] + 1u)", dispatch.read("ids", ids, "u32"));
        let block = format!("{next} / {len}u - 1u");
        MapParams { value: format!("select(0xffffffffu, {block}, {next} % {len}u == 0u)") }
    })?;
    builder.name("block ids");
    Ok(())
}

/// Adds a dispatch that copies f32 state to a new scratch buffer, and returns that buffer.
pub(super) fn copy_to_scratch(builder: &mut PlanBuilder, state: OperandId) -> Result<usize> {
    let spec = builder.task.spec(state);
    let scratch = builder.scratch(spec.bytes());
    let mut dispatch = DispatchBuilder::new(THREADS, 1);
    let params = ElementwiseParams {
        op: MapParams { value: format!("{}[index]", dispatch.read("state", state, "f32")) },
        output: dispatch.write("output", scratch, "f32"),
        strides: vec![spec.elements()],
    };
    let grid = dispatch.grid_for_threads(spec.elements());
    builder.dispatch(dispatch, grid, &params)?;
    Ok(scratch)
}

#[derive(Serialize)]
struct ConcatParams {
    /// The input that fills the start of each row.
    first: BufferName,
    /// The input that fills the rest.
    second: BufferName,
    /// The number of elements that `first` gives to each row.
    first_len: usize,
}

impl Template for ConcatParams {
    const PATH: &'static str = "elementwise/concat";
}

pub(super) fn concat(
    builder: &mut PlanBuilder,
    axis: usize,
    [first, second]: [OperandId; 2],
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    let [outer, len, inner] = task.spec(output).around(axis);
    for_each_index(builder, &[outer, len * inner], output, |dispatch| ConcatParams {
        first: dispatch.read("first", first, "f32"),
        second: dispatch.read("second", second, "f32"),
        first_len: task.spec(first).shape[axis] * inner,
    })
}

#[derive(Serialize)]
struct GatherParams {
    /// The rows to choose from, as words.
    table: BufferName,
    /// The row of the table for each row of the output.
    ids: BufferName,
    /// Whether the table is f16 rather than f32.
    half: bool,
    /// The number of rows in the table. An id past them gives zeros.
    entries: usize,
}

impl Template for GatherParams {
    const PATH: &'static str = "elementwise/gather";
}

pub(super) fn gather(
    builder: &mut PlanBuilder,
    table: OperandId,
    ids: OperandId,
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    let [_, entries, len] = task.spec(table).around(0);
    for_each_index(builder, &[task.spec(ids).elements(), len], output, |dispatch| GatherParams {
        table: dispatch.read("table", table, "u32"),
        ids: dispatch.read("ids", ids, "u32"),
        half: task.spec(table).dtype == DType::F16,
        entries,
    })
}

#[derive(Serialize)]
struct BlockMeanParams {
    /// The cached entries to average, as words.
    state: BufferName,
    /// For each row, the last slot to include. The mean starts at the start of that slot's block.
    slots: BufferName,
    /// Whether the state is f16 rather than f32.
    half: bool,
    /// The number of slots in the state.
    entries: usize,
    /// The number of slots in a block.
    len: usize,
}

impl Template for BlockMeanParams {
    const PATH: &'static str = "elementwise/block_mean";
}

pub(super) fn block_mean(
    builder: &mut PlanBuilder,
    len: usize,
    state: OperandId,
    slots: OperandId,
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    let [_, entries, entry_len] = task.spec(state).around(0);
    let shape = [task.spec(slots).elements(), entry_len];
    for_each_index(builder, &shape, output, |dispatch| BlockMeanParams {
        state: dispatch.read("state", state, "u32"),
        slots: dispatch.read("slots", slots, "u32"),
        half: task.spec(state).dtype == DType::F16,
        entries,
        len,
    })
}

#[derive(Serialize)]
struct PickParams {
    /// The column of the input for each element of the output.
    ids: BufferName,
    /// The rows to pick from.
    input: BufferName,
    /// The length of a row of the input. An id past it gives 0.
    len: usize,
}

impl Template for PickParams {
    const PATH: &'static str = "elementwise/pick";
}

pub(super) fn pick(
    builder: &mut PlanBuilder,
    input: OperandId,
    ids: OperandId,
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    for_each_index(builder, &task.spec(output).shape, output, |dispatch| PickParams {
        ids: dispatch.read("ids", ids, "u32"),
        input: dispatch.read("input", input, "f32"),
        len: task.spec(input).row_len(),
    })
}

#[derive(Serialize)]
struct MixParams {
    /// The outputs of each row's `k` experts.
    input: BufferName,
    /// The router's weight for each of them.
    weights: BufferName,
    /// A WGSL expression for one element of the output, in which `product_0` is the weighted sum.
    value: String,
    /// The number of experts that each row uses.
    k: usize,
}

impl Template for MixParams {
    const PATH: &'static str = "elementwise/mix";
}

pub(super) fn mix(
    builder: &mut PlanBuilder,
    input: OperandId,
    weights: OperandId,
    value: &Expr,
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    for_each_index(builder, &task.spec(output).shape, output, |dispatch| MixParams {
        input: dispatch.read("input", input, "f32"),
        weights: dispatch.read("weights", weights, "f32"),
        value: expression::to_wgsl(value, dispatch),
        k: task.spec(weights).row_len(),
    })
}

#[derive(Serialize)]
struct RotationsParams {
    /// The position of each row.
    positions: BufferName,
    /// The angle of each RoPE frequency for one position, from [`fixed_point_angle`].
    steps: Vec<[u32; 2]>,
    /// The factor on each cosine and sine.
    scale: Float,
    /// The rate and the period at which that factor grows with the position.
    growth: Option<(Float, u32)>,
}

impl Template for RotationsParams {
    const PATH: &'static str = "elementwise/rotations";
}

pub(super) fn rotations(
    builder: &mut PlanBuilder,
    frequencies: &[f64],
    scale: f32,
    growth: Option<ScaleGrowth>,
    positions: OperandId,
    output: OperandId,
) -> Result<()> {
    let shape = [builder.task.spec(positions).elements(), frequencies.len()];
    for_each_index(builder, &shape, output, |dispatch| RotationsParams {
        positions: dispatch.read("positions", positions, "u32"),
        steps: frequencies.iter().copied().map(fixed_point_angle).collect(),
        scale: Float(scale),
        growth: growth.map(|growth| (Float(growth.rate), growth.period)),
    })
}

/// Returns an angle as a 64-bit fraction of a full circle, high word first.
fn fixed_point_angle(radians: f64) -> [u32; 2] {
    let fraction = ((radians / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64;
    [(fraction >> 32) as u32, fraction as u32]
}
