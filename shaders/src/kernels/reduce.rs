//! The ops that combine the elements of a row: reductions, softmax, norms and the router's top-k.

use serde::Serialize;
use strata_core::task::{Expr, OperandId, Route, Weighting};
use strata_core::{ExpertGroups, Norm, Result};

use super::expression;
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::template::{Float, Template};

const THREADS: usize = 128;

#[derive(Serialize)]
struct RowsParams {
    /// The name of the op, such as `sum`, `softmax` or `layer_norm`.
    op: &'static str,
    /// The elements to combine.
    input: BufferName,
    /// One element for each run if the op is a reduction, and otherwise one for each of the input.
    output: BufferName,
    /// Present if the op is a norm.
    norm: Option<NormParams>,
    /// The number of threads that share a run.
    team: usize,
    /// The number of elements in a run, which is the length of the reduced axis.
    len: usize,
    /// The distance between neighbouring elements of a run.
    stride: usize,
    /// The number of loads that a thread has in flight at once.
    batch: usize,
}

#[derive(Serialize)]
struct NormParams {
    /// The factor for each element of a run.
    weight: BufferName,
    /// What is added to the variance.
    eps: Float,
    /// A WGSL expression for one element of the output, in which `product_0` is the norm's result.
    value: String,
    /// The strides of the output, from which `value` gets its indices.
    strides: Vec<usize>,
}

impl Template for RowsParams {
    const PATH: &'static str = "reduce/rows";
}

pub(super) fn along_axis(
    builder: &mut PlanBuilder,
    op: &'static str,
    axis: usize,
    input: OperandId,
    output: OperandId,
) -> Result<()> {
    for_each_run(builder, op, axis, [input, output], |_| None)
}

pub(super) fn softmax(
    builder: &mut PlanBuilder,
    input: OperandId,
    output: OperandId,
) -> Result<()> {
    let last_axis = builder.task.spec(input).shape.len() - 1;
    along_axis(builder, "softmax", last_axis, input, output)
}

pub(super) fn norm(
    builder: &mut PlanBuilder,
    kind: Norm,
    eps: f32,
    input: OperandId,
    weight: OperandId,
    value: &Expr,
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    let last_axis = task.spec(input).shape.len() - 1;
    for_each_run(builder, kind.name(), last_axis, [input, output], |dispatch| {
        Some(NormParams {
            weight: dispatch.read("weight", weight, "f32"),
            eps: Float(eps),
            value: expression::to_wgsl(value, dispatch),
            strides: task.spec(output).strides(),
        })
    })
}

/// Adds a dispatch with one team of threads for each run of elements along `axis`.
fn for_each_run(
    builder: &mut PlanBuilder,
    op: &'static str,
    axis: usize,
    [input, output]: [OperandId; 2],
    bind_norm: impl FnOnce(&mut DispatchBuilder) -> Option<NormParams>,
) -> Result<()> {
    let [outer, len, stride] = builder.task.spec(input).around(axis);
    let team = match stride {
        // Neighbouring runs are neighbours in memory, so loads coalesce with one thread for each.
        2.. => 1,
        _ if len > 8 * THREADS => 2 * THREADS,
        _ => builder.target.team_size(len),
    };
    let per_thread = len.div_ceil(team);
    let threads = match team {
        1 => builder.target.workgroup_size(outer * stride, THREADS),
        _ => THREADS.max(team),
    };
    let mut dispatch = DispatchBuilder::new(threads, outer * stride);
    let params = RowsParams {
        op,
        input: dispatch.read("input", input, "f32"),
        output: dispatch.write("output", output, "f32"),
        norm: bind_norm(&mut dispatch),
        team,
        len,
        stride,
        batch: if team > THREADS || per_thread <= 4 { per_thread.min(10) } else { 1 },
    };
    builder.name(op);
    let grid = dispatch.grid_for_threads(outer * stride * team);
    builder.dispatch(dispatch, grid, &params)
}

#[derive(Serialize)]
struct RouteParams {
    /// The router's score for each row and expert, as bits.
    scores: BufferName,
    /// For each row, the row whose scores it takes, if the task gathers them.
    sources: Option<BufferName>,
    /// The chosen experts, best first.
    ids: BufferName,
    /// What is added to each expert's score for the choice.
    bias: Option<BufferName>,
    /// The groups that the choice is limited to.
    groups: Option<ExpertGroups>,
    /// The weights of the chosen experts, if the task wants them.
    weights: Option<BufferName>,
    /// Whether the weights are the softmax of the chosen scores.
    softmax: bool,
    /// Present if the chosen scores are divided by their sum plus this.
    eps: Option<Float>,
    /// The number of experts to choose.
    k: usize,
    /// The number of experts to choose from.
    experts: usize,
}

impl Template for RouteParams {
    const PATH: &'static str = "reduce/route";
}

/// Adds the top-k of a router, with one workgroup for each row.
pub(super) fn route(builder: &mut PlanBuilder, work: &Route) -> Result<()> {
    let Route { scores, rows: sources, bias, groups, ids, weights } = *work;
    let rows = builder.task.spec(scores).rows();
    let experts = builder.task.spec(scores).row_len();
    let threads = experts.next_power_of_two().clamp(32, builder.target.max_threads);
    let mut dispatch = DispatchBuilder::new(threads, rows);
    let params = RouteParams {
        scores: dispatch.read("scores", scores, "u32"),
        sources: sources.map(|sources| dispatch.read("sources", sources, "u32")),
        ids: dispatch.write("ids", ids, "u32"),
        bias: bias.map(|bias| dispatch.read("bias", bias, "f32")),
        groups,
        weights: weights.map(|(_, weights)| dispatch.write("weights", weights, "f32")),
        softmax: matches!(weights, Some((Weighting::Softmax, _))),
        eps: match weights {
            Some((Weighting::Normalized { eps }, _)) => Some(Float(eps)),
            _ => None,
        },
        k: builder.task.spec(ids).row_len(),
        experts,
    };
    builder.name("route");
    builder.dispatch(dispatch, linear_grid(rows), &params)
}
