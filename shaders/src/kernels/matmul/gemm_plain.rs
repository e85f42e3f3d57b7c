//! GEMM without matrix units.

use serde::Serialize;
use strata_core::Result;

use super::input::{self, PreparedParams};
use super::problem::{MatmulProblem, is_narrow};
use super::tiles::{self, OutputTile};
use crate::builder::{DispatchBuilder, PlanBuilder};
use crate::template::Template;

#[derive(Serialize)]
struct GemmPlainParams {
    /// The converted input.
    #[serde(flatten)]
    input: PreparedParams,
}

impl Template for GemmPlainParams {
    const PATH: &'static str = "matmul/gemm_plain";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &MatmulProblem) -> Result<()> {
    let target = builder.target;
    // A narrow product gets shorter tiles, so that there are more of them.
    let max_thread_rows =
        if is_narrow(target, problem.rows, problem.weight_rows()) { 2 } else { 4 };
    let tile = OutputTile::of_gemm(16 * target.tuning.thread_rows.min(max_thread_rows), 64);
    let mut dispatch = DispatchBuilder::new(256, problem.rows);
    let input = input::prepare(builder, problem, &mut dispatch, problem.groups())?;
    tiles::dispatch(builder, problem, dispatch, tile, &GemmPlainParams { input })
}
