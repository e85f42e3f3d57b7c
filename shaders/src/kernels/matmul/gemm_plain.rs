//! GEMM without matrix units.

use serde::Serialize;
use strata_core::Result;

use super::input::{self, PreparedParams};
use super::problem::{InputForm, MatmulProblem};
use super::split;
use super::tiles::OutputTile;
use crate::builder::{DispatchBuilder, PlanBuilder};
use crate::template::Template;

#[derive(Serialize)]
struct GemmPlainParams {
    /// The converted input.
    #[serde(flatten)]
    input: PreparedParams,
    /// The words of workgroup memory for a codebook, or 0 to read it from the device's buffer.
    codebook_words: usize,
    /// The number of rows of weights that a thread has.
    thread_columns: usize,
    /// The number of groups of each row of the input that are staged at once.
    depth: usize,
}

impl Template for GemmPlainParams {
    const PATH: &'static str = "matmul/gemm_plain";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &MatmulProblem) -> Result<()> {
    let target = builder.target;
    let is_integer = problem.form == InputForm::BytesPer32;
    let [max_rows, columns] = target.tuning.gemm_thread_tile;
    // Float weights take four times the registers.
    let (max_rows, thread_columns) =
        if is_integer { (max_rows, columns) } else { (max_rows.min(32) / 2, 2) };
    let rows = problem.rows_per_matrix().next_power_of_two().min(max_rows).max(4);
    let threads: usize = if problem.weight_rows() > 64 * thread_columns { 128 } else { 64 };
    // Each thread stages three quads of bytes, or two of floats.
    let depth = if is_integer { threads / rows } else { (threads / rows).div_ceil(4) };
    let staged_bytes = 2 * rows * depth * problem.form.group_quads() * 16;
    let codebook_fits = staged_bytes + 4 * problem.codebook_words() <= target.workgroup_bytes;

    let mut dispatch = DispatchBuilder::new(threads, problem.rows);
    let params = GemmPlainParams {
        input: input::prepare(builder, problem, &mut dispatch, problem.groups())?,
        codebook_words: if codebook_fits { problem.codebook_words() } else { 0 },
        thread_columns,
        depth,
    };
    let tile = OutputTile::of_gemm(rows, threads * thread_columns);
    split::dispatch(builder, problem, dispatch, split::fill(target, problem, tile), &params)
}
