//! Reading the input of a matrix product, and the dispatches that convert it ahead of one.

use serde::Serialize;
use strata_core::Result;

use super::problem::{InputForm, MatmulProblem};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::template::{Float, Template};

/// The parameters of `lib/inputs.wgsl`, which also needs `groups`.
#[derive(Serialize)]
pub(super) struct InputParams {
    /// The activations.
    input: QuadReaderParams,
    /// Present if an RMS norm of the input is fused into the product.
    norm: Option<InputNormParams>,
}

#[derive(Serialize)]
struct InputNormParams {
    /// The factor for each element of a row.
    weight: QuadReaderParams,
    /// What is added to the mean square.
    eps: Float,
}

/// An f32 matrix, as the `quad_reader` macro takes it.
#[derive(Serialize)]
struct QuadReaderParams {
    /// The buffer. Its elements are quads if `len` is a multiple of 4, and otherwise floats.
    name: BufferName,
    /// The length of a row.
    len: usize,
}

impl InputParams {
    pub fn bind(dispatch: &mut DispatchBuilder, problem: &MatmulProblem) -> Self {
        let work = problem.work;
        let len = problem.task.spec(work.input).row_len();
        let element = if len.is_multiple_of(4) { "vec4<f32>" } else { "f32" };
        let mut bind =
            |label, buffer| QuadReaderParams { name: dispatch.read(label, buffer, element), len };
        Self {
            input: bind("input", work.input),
            norm: work.norm.map(|norm| InputNormParams {
                weight: bind("norm", norm.weight),
                eps: Float(norm.eps),
            }),
        }
    }
}

#[derive(Serialize)]
struct PrepareParams {
    /// The converted input.
    output: BufferName,
    /// The factor by which each row's products must be multiplied.
    factors: BufferName,
    /// The input to convert.
    #[serde(flatten)]
    input: InputParams,
    /// What to convert it to.
    form: InputForm,
    /// The number of groups in a row of the input.
    groups: usize,
    /// The number of groups in a converted row, of which the extra ones are zeros.
    padded: usize,
    /// Present if each row goes to one expert, which the weights may lack.
    experts: Option<RowExpertsParams>,
}

#[derive(Serialize)]
struct RowExpertsParams {
    /// The expert of each row.
    ids: BufferName,
    /// The slot of each expert.
    slots: BufferName,
    /// The number of experts to choose from.
    count: usize,
}

impl Template for PrepareParams {
    const PATH: &'static str = "matmul/prepare";
}

/// The results of [`prepare`], as a GEMM kernel reads them.
#[derive(Serialize)]
pub(super) struct PreparedParams {
    /// The converted input.
    prepared: BufferName,
    /// The factor by which each row's products must be multiplied.
    factors: BufferName,
    /// The size of a converted group, in 16-byte units.
    parts: usize,
}

/// Adds the dispatch that converts the input to the problem's form, and binds its results in
/// `gemm`. Rows are padded with zeros to `padded` groups.
pub(super) fn prepare(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    gemm: &mut DispatchBuilder,
    padded: usize,
) -> Result<PreparedParams> {
    let rows = problem.task.spec(problem.work.input).rows();
    let groups = problem.groups();
    let parts = problem.form.group_quads();
    let prepared = builder.scratch(rows.next_multiple_of(8) * padded * parts * 16);
    let factors = builder.scratch(4 * rows);
    // A row is one workgroup, so a few long rows need large ones.
    let max_threads = if rows <= 256 { builder.target.max_threads } else { 256 };
    let threads = (2 * groups).next_power_of_two().clamp(32, max_threads);
    let mut dispatch = DispatchBuilder::new(threads, rows);
    let experts = problem.work.experts.zip(problem.work.slots).filter(|_| rows == problem.rows);
    let params = PrepareParams {
        output: dispatch.write("output", prepared, "vec4<u32>"),
        factors: dispatch.write("factors", factors, "f32"),
        input: InputParams::bind(&mut dispatch, problem),
        form: problem.form,
        groups,
        padded,
        experts: experts.map(|(ids, slots)| RowExpertsParams {
            ids: dispatch.read("ids", ids, "u32"),
            slots: dispatch.read("slots", slots, "u32"),
            count: problem.task.spec(slots).elements(),
        }),
    };
    builder.dispatch(dispatch, linear_grid(rows), &params)?;
    Ok(PreparedParams {
        prepared: gemm.read("prepared", prepared, "vec4<u32>"),
        factors: gemm.read("factors", factors, "f32"),
        parts,
    })
}

#[derive(Serialize)]
struct RoundParams {
    /// The rounded input: 32 bytes for each run of 16 elements.
    output: BufferName,
    /// The input to round.
    #[serde(flatten)]
    input: InputParams,
    /// The number of groups in a row.
    groups: usize,
}

impl Template for RoundParams {
    const PATH: &'static str = "matmul/round";
}

/// Adds the dispatch that rounds the input to 8 bits, and binds its result in `matvec`.
pub(super) fn round(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    matvec: &mut DispatchBuilder,
) -> Result<BufferName> {
    let groups = problem.groups();
    let runs = 2 * problem.rows * groups;
    let rounded = builder.scratch(32 * runs);
    let mut dispatch = DispatchBuilder::new(64, problem.rows);
    let params = RoundParams {
        output: dispatch.write("output", rounded, "vec4<u32>"),
        input: InputParams::bind(&mut dispatch, problem),
        groups,
    };
    let grid = dispatch.grid_for_threads(runs);
    builder.dispatch(dispatch, grid, &params)?;
    Ok(matvec.read("rounded", rounded, "vec4<u32>"))
}
