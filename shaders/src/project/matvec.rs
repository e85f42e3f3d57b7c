use minijinja::context;
use strata_core::{Error, Result};

use super::{Form, Job, Product};
use crate::draft::{Cook, Draft};

/// From this many rows in a tile, a launch that rounds them once is quicker.
const ROUNDED_ROWS: usize = 4;
/// More would leave each too few registers.
const MOST_THREADS: usize = 768;

pub(super) fn choose(cook: &mut Cook, job: &Job) -> Result<Product> {
    let (target, tuning, groups) = (cook.target, &cook.target.tuning, job.groups());
    let is_integer = job.form == Form::Bytes;
    let products = job.segments.iter().map(|segment| segment.weights.len()).max().unwrap_or(1);
    let choices = job.work.experts.map_or(1, |ids| cook.task.spec(ids).row_len());

    // These fix the order of the sums, so they must not depend on the rows. Each workgroup rounds
    // the whole input, so a deep one is better shared among more threads.
    let threads = (tuning.matvec_threads << usize::from(groups >= 256)).min(target.max_threads);
    let unroll = if is_integer { tuning.matvec_unroll } else { 1 };
    let wanted: usize = 1 << (tuning.busy_threads / (choices * job.weight_rows())).max(1).ilog2();
    // Workgroups that are small enough to share a core may do so while others stand idle.
    let columns: usize = job.first_segments().map(|segment| segment.columns.len()).sum();
    let has_room = |cores| 2 * wanted * choices * columns <= cores * MOST_THREADS;
    let wanted = wanted << usize::from(tuning.cores.is_some_and(has_room));
    let slices = wanted.min(groups.div_ceil(unroll).next_power_of_two()).min(threads / 8);
    // A deep matrix of few rows would otherwise be left to a handful of workgroups.
    let slices = slices.min(if groups >= 256 && job.weight_rows() <= 512 { 64 } else { 32 });
    let slices = slices.max(8_usize.div_ceil(unroll));
    let most = threads.max(MOST_THREADS.min(target.max_threads));
    let threads = match tuning.cores.filter(|_| job.rows == choices) {
        Some(cores) => slices * balanced_columns(job, cores, threads / slices, most / slices),
        None => threads,
    };

    let step = slices * unroll;
    let bytes_per_group = if is_integer { 56 } else { 136 };
    let codebook_words = job.codebook_words();
    let free_bytes = target.workgroup_bytes - 4 * codebook_words;
    let most_steps = |tile_rows: usize| {
        let room = (free_bytes / tile_rows).saturating_sub(4 * threads * products + 64);
        // Staging is unrolled, and more than this would spill registers.
        (room / bytes_per_group).min((2 * threads / tile_rows).max(step)) / step
    };
    // Rows share a tile only if they share their weights.
    let rows = if job.experts.is_some() { 1 } else { job.rows.min(tuning.thread_rows) };
    let Some(most_rows) = (1..=rows).rfind(|&n| most_steps(n) > 0) else {
        return Err(Error::Unsupported("matvec does not fit in workgroup memory".into()));
    };
    let tile_rows = evenly(rows, most_rows);
    let chunk = step * evenly(groups.div_ceil(step), most_steps(tile_rows));

    let mut draft = Draft::new("matvec", threads, job.rows);
    let input = job.describe_input(cook, &mut draft);
    let is_rounded = is_integer && tile_rows >= ROUNDED_ROWS;
    let rounded = is_rounded.then(|| round(cook, job)).transpose()?;
    let rounded = rounded.map(|scratch| draft.read("rounded", scratch, "vec4<u32>"));
    let values = context! { rounded, slices, unroll, chunk, products, codebook_words, ..input };
    Ok(Product { name: "matvec", draft, values, tile_rows, columns: [threads / slices; 2] })
}

/// The columns of a workgroup that give the busiest core the least to do. One token has so few
/// workgroups that the `usual` size may leave a third of the cores idle.
fn balanced_columns(job: &Job, cores: usize, usual: usize, most: usize) -> usize {
    let turns = |columns: usize| {
        let blocks = job.first_segments().map(|segment| segment.columns.len().div_ceil(columns));
        (job.rows * blocks.sum::<usize>()).div_ceil(cores)
    };
    // Rounding the input counts as eight columns more.
    let time = |&columns: &usize| (turns(columns) * (columns + 8), columns.abs_diff(usual));
    let sizes = (usual.div_ceil(16) * 8..=most).step_by(8).filter(|_| turns(usual) <= 2);
    sizes.min_by_key(time).unwrap_or(usual)
}

/// Adds the dispatch that rounds the input, and gives the scratch that it fills.
fn round(cook: &mut Cook, job: &Job) -> Result<usize> {
    let (runs, groups) = (2 * job.rows * job.groups(), job.groups());
    let (scratch, mut draft) = (cook.scratch(32 * runs), Draft::new("round", 64, job.rows));
    let output = draft.write("output", scratch, "vec4<u32>");
    let (input, grid) = (job.describe_input(cook, &mut draft), draft.grid_for_threads(runs));
    cook.dispatch(draft, grid, [input, context! { output, groups }])?;
    Ok(scratch)
}

/// The size of the fewest equal parts of at most `most` that cover `total`.
fn evenly(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most))
}
