//! What all matmul kernels share: a grid of tiles, each tile's expert, and the bindings of weights
//! and outputs. The WGSL side is `lib/segments.wgsl` and `lib/segments_main.wgsl`.

use serde::Serialize;
use strata_core::Result;

use super::problem::{InputForm, MatmulProblem, WeightSegment};
use crate::builder::{BatchItem, BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::kernels::expression;
use crate::kernels::formats::{FormatsParams, WeightParams};
use crate::template::Template;

/// The part of the output that one workgroup computes.
#[derive(Clone, Copy)]
pub(super) struct OutputTile {
    pub rows: usize,
    /// The number of columns, for a projection with one matrix.
    pub columns: usize,
    /// The number of columns, for a gated projection, which has two matrices.
    pub gated_columns: usize,
}

impl OutputTile {
    /// Returns a GEMM's tile, whose rows of weights a gated projection divides between its matrices.
    pub fn of_gemm(rows: usize, weight_rows: usize) -> Self {
        Self { rows, columns: weight_rows, gated_columns: weight_rows / 2 }
    }
}

/// The parameters that every matmul template has, beside the kernel's own.
#[derive(Serialize)]
struct MatmulParams<'a, K> {
    /// The kernel's own parameters.
    #[serde(flatten)]
    kernel: &'a K,
    /// The formats of the weights.
    #[serde(flatten)]
    formats: &'a FormatsParams,
    /// The segments in this dispatch.
    segments: Vec<BatchItem<SegmentParams>>,
    /// Present if the task has experts.
    experts: Option<&'a ExpertsParams>,
    /// The number of heads, if each has a matrix of its own.
    heads: Option<usize>,
    /// The depth of the product, in groups of 32 weights.
    groups: usize,
    /// Whether the dot products are of 8-bit integers.
    integer: bool,
    /// The number of rows in a tile.
    tile_rows: usize,
}

impl<K: Template> Template for MatmulParams<'_, K> {
    const PATH: &'static str = K::PATH;
}

#[derive(Serialize)]
struct SegmentParams {
    /// Its one or two matrices.
    weights: Vec<WeightParams>,
    /// A WGSL expression for one element of the output, from `product_0` and `product_1`.
    value: String,
    /// The output of the whole projection.
    output: BufferName,
    /// The length of a row of that output.
    row_len: usize,
    /// The first column that this segment computes.
    first_column: usize,
    /// The number of columns that it computes.
    columns: usize,
    /// The first expert in its slab, and one past the last.
    experts: [usize; 2],
}

impl SegmentParams {
    fn bind(dispatch: &mut DispatchBuilder, problem: &MatmulProblem, of: &WeightSegment) -> Self {
        let weight = |&buffer: &usize| WeightParams::bind(dispatch, &of.layout, buffer, of.slab);
        Self {
            weights: of.weights.iter().map(weight).collect(),
            value: expression::to_wgsl(&of.projection.value, dispatch),
            output: dispatch.write("output", of.projection.output, "f32"),
            row_len: problem.task.spec(of.projection.output).row_len(),
            first_column: of.columns.start,
            columns: of.columns.len(),
            experts: [of.experts.start, of.experts.end],
        }
    }
}

/// How a tile finds its expert. Exactly one of `ids` and `tiles` is present.
#[derive(Serialize)]
struct ExpertsParams {
    /// The expert of each row, if a tile is a single row.
    ids: Option<BufferName>,
    /// The table that [`group_by_expert`] makes, if a tile has several rows.
    tiles: Option<BufferName>,
    /// The slot of each expert, if the weights are an expert cache and hold only some of them.
    slots: Option<BufferName>,
    /// The number of experts to choose from.
    count: usize,
    /// The number of rows of the output that come from one row of the input.
    choices_per_input: usize,
}

/// Adds the dispatches of a matmul kernel whose input is already bound in `dispatch`. There is one,
/// unless the segments need more bindings than the device has.
pub(super) fn dispatch(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    mut dispatch: DispatchBuilder,
    tile: OutputTile,
    kernel: &impl Template,
) -> Result<()> {
    let (tiles, experts) = bind_experts(builder, problem, &mut dispatch, tile.rows)?;
    let formats = problem.segments.iter().map(|segment| segment.layout.format);
    let formats = FormatsParams::bind(&mut dispatch, formats);
    let max_bindings = builder.target.max_bindings;
    let batches = dispatch.batch(&problem.segments, max_bindings, |dispatch, segment| {
        let columns = if segment.weights.len() == 1 { tile.columns } else { tile.gated_columns };
        (segment.columns.len().div_ceil(columns), SegmentParams::bind(dispatch, problem, segment))
    });
    for batch in batches {
        let params = MatmulParams {
            kernel,
            formats: &formats,
            segments: batch.items,
            experts: experts.as_ref(),
            heads: problem.work.heads,
            groups: problem.groups(),
            integer: problem.form == InputForm::Bytes,
            tile_rows: tile.rows,
        };
        let [y, z, _] = linear_grid(batch.blocks);
        builder.dispatch(batch.dispatch, [tiles, y, z], &params)?;
    }
    Ok(())
}

/// Returns the number of tiles along the rows, and binds what tells each tile its expert.
fn bind_experts(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    dispatch: &mut DispatchBuilder,
    tile_rows: usize,
) -> Result<(usize, Option<ExpertsParams>)> {
    let &MatmulProblem { task, work, rows, heads, .. } = problem;
    let (Some(ids), Some(count)) = (work.experts, problem.experts) else {
        return Ok(((rows / heads).div_ceil(tile_rows) * heads, None));
    };
    let (tile_count, table) = match tile_rows {
        1 => (rows, None),
        _ => {
            // Each expert's last tile may be only partly full.
            let tiles = rows / tile_rows + count.min(rows);
            let table = builder.scratch(4 * tiles * (tile_rows + 1));
            group_by_expert(builder, [ids, table], rows, tile_rows, count)?;
            (tiles, Some(table))
        }
    };
    let params = ExpertsParams {
        ids: table.is_none().then(|| dispatch.read("ids", ids, "u32")),
        tiles: table.map(|table| dispatch.read("tiles", table, "u32")),
        slots: work.slots.map(|slots| dispatch.read("slots", slots, "u32")),
        count,
        choices_per_input: rows / task.spec(work.input).rows(),
    };
    Ok((tile_count, Some(params)))
}

#[derive(Serialize)]
struct GroupParams {
    /// The expert of each row.
    ids: BufferName,
    /// For each tile, its expert and then its rows.
    output: BufferName,
    /// The number of rows in a tile.
    tile_rows: usize,
    /// The number of experts to choose from.
    experts: usize,
}

impl Template for GroupParams {
    const PATH: &'static str = "matmul/group";
}

/// Adds the dispatch that sorts rows into tiles of one expert each, and lists them in `table`.
fn group_by_expert(
    builder: &mut PlanBuilder,
    [ids, table]: [usize; 2],
    rows: usize,
    tile_rows: usize,
    experts: usize,
) -> Result<()> {
    let mut dispatch = DispatchBuilder::new(builder.target.max_threads, rows);
    let params = GroupParams {
        ids: dispatch.read("ids", ids, "u32"),
        output: dispatch.write("tiles", table, "u32"),
        tile_rows,
        experts,
    };
    builder.dispatch(dispatch, [1; 3], &params)
}
