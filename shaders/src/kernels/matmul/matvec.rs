//! Matrix products for a few rows, where the time goes to reading the weights.

use serde::Serialize;
use strata_core::{Error, Result};

use super::input::{self, InputParams};
use super::problem::{InputForm, MatmulProblem};
use super::tiles::{self, OutputTile};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder};
use crate::target::Target;
use crate::template::Template;

/// From this many rows in a tile, it is quicker to round the input in a dispatch of its own.
const MIN_PREROUNDED_ROWS: usize = 4;
/// The most threads that a multiprocessor should run. More would leave each too few registers.
const MAX_CORE_THREADS: usize = 768;

#[derive(Serialize)]
struct MatvecParams {
    /// The input, which each workgroup converts for itself unless it comes `rounded`.
    #[serde(flatten)]
    input: InputParams,
    /// The input in 8 bits, if an earlier dispatch has rounded it.
    rounded: Option<BufferName>,
    /// The number of threads that share the depth of one column.
    slices: usize,
    /// The number of groups that a thread loads at once.
    unroll: usize,
    /// The number of groups of each row of the input that workgroup memory holds at once.
    chunk: usize,
    /// The most matrices that a segment has: 2 if any is gated, or else 1.
    products: usize,
    /// The words of workgroup memory for a codebook, or 0 if no format has one.
    codebook_words: usize,
}

impl Template for MatvecParams {
    const PATH: &'static str = "matmul/matvec";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &MatmulProblem) -> Result<()> {
    let target = builder.target;
    let is_integer = problem.form == InputForm::BytesPer16;
    let products = problem.segments.iter().map(|segment| segment.weights.len()).max().unwrap_or(1);
    let unroll = if is_integer { target.tuning.matvec_unroll } else { 1 };
    let (threads, slices) = threads_and_slices(target, problem, unroll);

    let step = slices * unroll;
    let bytes_per_group = if is_integer { 56 } else { 136 };
    let codebook_words = problem.codebook_words();
    let free_bytes = target.workgroup_bytes - 4 * codebook_words;
    let max_staged_steps = |tile_rows: usize| {
        let bytes_per_row = (free_bytes / tile_rows).saturating_sub(4 * threads * products + 64);
        // Staging is unrolled, and more than two groups for each thread would spill registers.
        (bytes_per_row / bytes_per_group).min((2 * threads / tile_rows).max(step)) / step
    };
    // Rows share a tile only if they share their weights.
    let rows = if problem.experts.is_some() { 1 } else { problem.rows / problem.heads };
    let rows = rows.min(target.tuning.thread_rows);
    let Some(max_rows) = (1..=rows).rfind(|&rows| max_staged_steps(rows) > 0) else {
        return Err(Error::Unsupported("matvec does not fit in workgroup memory".into()));
    };
    let tile_rows = even_part(rows, max_rows);
    let chunk = step * even_part(problem.groups().div_ceil(step), max_staged_steps(tile_rows));

    let mut dispatch = DispatchBuilder::new(threads, problem.rows);
    let input = InputParams::bind(&mut dispatch, problem);
    let is_rounded = is_integer && tile_rows >= MIN_PREROUNDED_ROWS;
    let rounded = is_rounded.then(|| input::round(builder, problem, &mut dispatch)).transpose()?;
    let params = MatvecParams { input, rounded, slices, unroll, chunk, products, codebook_words };
    let columns = threads / slices;
    let tile = OutputTile { gated_columns: columns, ..OutputTile::of_gemm(tile_rows, columns) };
    tiles::dispatch(builder, problem, dispatch, tile, &params)
}

/// Returns the number of threads in a workgroup, and how many of them share one column.
///
/// The slices fix the order of the sums, so they must not depend on the number of rows.
fn threads_and_slices(target: &Target, problem: &MatmulProblem, unroll: usize) -> (usize, usize) {
    let tuning = &target.tuning;
    let groups = problem.groups();
    let rows_per_token =
        problem.work.experts.map_or(problem.heads, |ids| problem.task.spec(ids).row_len());
    // Each workgroup rounds the whole input, so a deep one is better shared among more threads.
    let threads = (tuning.matvec_threads << usize::from(groups >= 256)).min(target.max_threads);

    let busy_slices = tuning.busy_threads / (rows_per_token * problem.weight_rows());
    let mut slices: usize = 1 << busy_slices.max(1).ilog2();
    // Workgroups that are small enough to share a core may do so while other cores stand idle.
    let columns: usize = problem.segments_per_row().map(|segment| segment.columns.len()).sum();
    let doubled_threads = 2 * slices * rows_per_token * columns;
    if tuning.cores.is_some_and(|cores| doubled_threads <= cores * MAX_CORE_THREADS) {
        slices *= 2;
    }
    // A deep matrix of few rows would otherwise be left to a handful of workgroups.
    let max_slices = if groups >= 256 && problem.weight_rows() <= 512 { 128 } else { 32 };
    let slices = (slices.min(groups.div_ceil(unroll).next_power_of_two()))
        .min(threads / 8)
        .min(max_slices)
        .max(8_usize.div_ceil(unroll));

    let is_one_token = problem.rows == rows_per_token;
    let Some(cores) = tuning.cores.filter(|_| is_one_token) else { return (threads, slices) };
    let max_threads = threads.max(MAX_CORE_THREADS.min(target.max_threads));
    (slices * balanced_columns(problem, cores, threads / slices, max_threads / slices), slices)
}

/// Returns the number of columns in a workgroup that gives the busiest core the least to do. One
/// token has so few workgroups that the `default` may leave a third of the cores idle.
fn balanced_columns(problem: &MatmulProblem, cores: usize, default: usize, max: usize) -> usize {
    let waves = |columns: usize| {
        let blocks = problem.segments_per_row().map(|x| x.columns.len().div_ceil(columns));
        (problem.rows * blocks.sum::<usize>()).div_ceil(cores)
    };
    // Rounding the input counts as eight columns more.
    let cost = |&columns: &usize| (waves(columns) * (columns + 8), columns.abs_diff(default));
    let sizes = (default.div_ceil(16) * 8..=max).step_by(8).filter(|_| waves(default) <= 2);
    sizes.min_by_key(cost).unwrap_or(default)
}

/// Returns the size of each part when `total` is cut into the fewest equal parts of at most `max`.
fn even_part(total: usize, max: usize) -> usize {
    total.div_ceil(total.div_ceil(max))
}
