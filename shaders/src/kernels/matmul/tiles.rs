//! What all matmul kernels share: a grid of tiles, each tile's expert, and the bindings of weights
//! and outputs. The WGSL side is `lib/segments.wgsl` and `lib/segments_main.wgsl`.

use serde::Serialize;
use strata_core::Result;

use super::group::group_by_expert;
use super::problem::{MatmulProblem, WeightSegment};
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
    /// The number of workgroups that share its depth.
    pub splits: usize,
    /// Whether it is stored a quad at a time.
    pub in_quads: bool,
}

impl OutputTile {
    /// Returns a GEMM's tile, whose rows of weights a gated projection divides between its matrices.
    pub fn of_gemm(rows: usize, weight_rows: usize) -> Self {
        Self {
            rows,
            columns: weight_rows,
            gated_columns: weight_rows / 2,
            splits: 1,
            in_quads: false,
        }
    }

    /// Returns the WGSL type of the output's elements.
    fn element(self) -> &'static str {
        if self.in_quads { "vec4<f32>" } else { "f32" }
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
    /// The number of workgroups that share the depth of a tile.
    splits: usize,
    /// Whether the outputs are bound as quads.
    in_quads: bool,
}

impl<K: Template> Template for MatmulParams<'_, K> {
    const PATH: &'static str = K::PATH;
}

#[derive(Serialize)]
pub(super) struct SegmentParams {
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
    /// For `gemm_join`, the column of the splits' products at which each matrix starts.
    products: Vec<usize>,
}

impl SegmentParams {
    /// Binds a segment's output, as an array of `element`, and what its expression reads.
    fn bind_output(
        dispatch: &mut DispatchBuilder,
        problem: &MatmulProblem,
        of: &WeightSegment,
        element: &'static str,
    ) -> Self {
        Self {
            weights: Vec::new(),
            value: expression::to_wgsl(&of.projection.value, dispatch),
            output: dispatch.write("output", of.projection.output, element),
            row_len: problem.task.spec(of.projection.output).row_len(),
            first_column: of.columns.start,
            columns: of.columns.len(),
            experts: [of.experts.start, of.experts.end],
            products: Vec::new(),
        }
    }

    /// Binds one matrix of a segment, whose products go to rows of `row_len` in `scratch`.
    pub fn for_split(
        dispatch: &mut DispatchBuilder,
        of: &WeightSegment,
        weight: usize,
        tile: OutputTile,
        [scratch, row_len, first_column]: [usize; 3],
    ) -> Self {
        Self {
            weights: vec![WeightParams::bind(dispatch, &of.layout, weight, of.slab)],
            value: "product_0".into(),
            output: dispatch.write("products", scratch, tile.element()),
            row_len,
            first_column,
            columns: of.columns.len(),
            experts: [0, 1],
            products: Vec::new(),
        }
    }

    /// Binds a segment whose products are already computed, and start at those columns.
    pub fn for_join(
        dispatch: &mut DispatchBuilder,
        problem: &MatmulProblem,
        of: &WeightSegment,
        products: Vec<usize>,
    ) -> Self {
        Self { products, ..Self::bind_output(dispatch, problem, of, "f32") }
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
    dispatch: DispatchBuilder,
    tile: OutputTile,
    kernel: &impl Template,
) -> Result<()> {
    dispatch_each(
        builder,
        problem,
        dispatch,
        tile,
        kernel,
        &problem.segments,
        |dispatch, segment| {
            let weight =
                |&x: &usize| WeightParams::bind(dispatch, &segment.layout, x, segment.slab);
            let weights = segment.weights.iter().map(weight).collect();
            SegmentParams {
                weights,
                ..SegmentParams::bind_output(dispatch, problem, segment, tile.element())
            }
        },
    )
}

/// Does as [`dispatch`] does, for the segments that `bind` makes of `items`.
pub(super) fn dispatch_each<I>(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    mut dispatch: DispatchBuilder,
    tile: OutputTile,
    kernel: &impl Template,
    items: &[I],
    bind: impl Fn(&mut DispatchBuilder, &I) -> SegmentParams,
) -> Result<()> {
    let (tiles, experts) = bind_experts(builder, problem, &mut dispatch, tile.rows)?;
    let formats = problem.segments.iter().map(|segment| segment.layout.format);
    let formats = FormatsParams::bind(&mut dispatch, formats);
    let max_bindings = builder.target.max_bindings;
    let batches = dispatch.batch(items, max_bindings, |dispatch, item| {
        let segment = bind(dispatch, item);
        let columns = if segment.weights.len() == 2 { tile.gated_columns } else { tile.columns };
        (segment.columns.div_ceil(columns), segment)
    });
    for batch in batches {
        let params = MatmulParams {
            kernel,
            formats: &formats,
            segments: batch.items,
            experts: experts.as_ref(),
            heads: problem.work.heads,
            groups: problem.groups(),
            integer: problem.form.rounding().is_some(),
            tile_rows: tile.rows,
            splits: tile.splits,
            in_quads: tile.in_quads,
        };
        let [y, z, _] = linear_grid(batch.blocks);
        builder.dispatch(batch.dispatch, [tiles * tile.splits, y, z], &params)?;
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
    let grouped = (tile_rows > 1).then(|| group_by_expert(builder, problem, ids, tile_rows, count));
    let (tile_count, table) = grouped.transpose()?.unzip();
    let params = ExpertsParams {
        ids: table.is_none().then(|| dispatch.read("ids", ids, "u32")),
        tiles: table.map(|table| dispatch.read("tiles", table, "u32")),
        slots: work.slots.map(|slots| dispatch.read("slots", slots, "u32")),
        count,
        choices_per_input: rows / task.spec(work.input).rows(),
    };
    Ok((tile_count.unwrap_or(rows), Some(params)))
}
