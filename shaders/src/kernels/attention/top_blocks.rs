//! Selecting the blocks of a paged KV cache that each row of sparse attention sees.
//!
//! The template has two phases, scoring every block and selecting the best. With few rows they are
//! two dispatches, so that many workgroups can share the scoring. With many rows, one dispatch does
//! both for a few rows at a time, which bounds the scratch for the scores.

use serde::Serialize;
use strata_core::task::TopBlocksWork;
use strata_core::{DType, Result};

use crate::builder::{BufferName, DispatchBuilder, PlanBuilder};
use crate::template::Template;

/// Up to this many rows, scoring is a dispatch of its own.
const MAX_TWO_PASS_ROWS: usize = 64;
const SCORING_THREADS: usize = 128;
/// The most query heads, over all of its rows, that a thread scores at once.
const MAX_THREAD_HEADS: usize = 16;
/// Rows share a workgroup only in a step that has this many for each, since they multiply the scratch.
const MIN_WORKGROUP_ROUNDS: usize = 4;

#[derive(Serialize)]
struct TopBlocksParams {
    /// The position of each row in its sequence.
    positions: BufferName,
    /// Scratch for the scores, as integers that order as the scores do.
    ranks: BufferName,
    /// Present if this dispatch scores the blocks.
    scoring: Option<ScoringParams>,
    /// The selected blocks of each row. Present if this dispatch selects them.
    output: Option<BufferName>,
    /// The number of blocks to select.
    count: usize,
    /// The number of keys in a block.
    block: usize,
    /// The length of a row of the page table.
    pages_per_sequence: usize,
    /// The number of blocks in a page.
    per_page: usize,
    /// The number of threads that select for one row.
    lanes: usize,
    /// The number of rows that a workgroup scores at once.
    together: usize,
}

impl Template for TopBlocksParams {
    const PATH: &'static str = "attention/top_blocks";
}

#[derive(Serialize)]
struct ScoringParams {
    /// The queries, as quads.
    q: BufferName,
    /// One key for each block.
    keys: BufferName,
    /// The sequence of each row.
    sequences: BufferName,
    /// The pages of each sequence.
    pages: BufferName,
    /// The highest valid sequence, to which larger ones are clamped.
    last_sequence: usize,
    /// The highest valid index into `keys`, to which larger ones are clamped.
    last_entry: usize,
    /// Whether the keys are f16 rather than f32.
    half: bool,
    /// The number of octets of a key, of eight elements each, that a thread loads at once.
    batch: usize,
    /// The number of workgroups that share a row's blocks, or in a single dispatch, the rows.
    workgroups: usize,
    /// The number of query heads.
    heads: usize,
    /// The length of a query or a key.
    head_dim: usize,
}

pub(crate) fn build(builder: &mut PlanBuilder, work: &TopBlocksWork) -> Result<()> {
    let task = builder.task;
    let target = builder.target;
    let [rows, heads, head_dim] = task.spec(work.q).around(1);
    let pages_per_sequence = task.spec(work.table.pages).row_len();
    let per_page = work.blocks.page_size / work.blocks.len;
    let max_blocks = pages_per_sequence * per_page;
    let is_two_pass = rows <= MAX_TWO_PASS_ROWS;
    let max_lanes = if is_two_pass { target.max_threads.min(1024) } else { 256 };
    let lanes = max_blocks.div_ceil(4).next_power_of_two().clamp(64, max_lanes);
    let busy_workgroups = (target.tuning.busy_threads / 512).max(2);
    let concurrent_rows = if is_two_pass { rows } else { rows.min(busy_workgroups) };
    let together = (rows / (MIN_WORKGROUP_ROUNDS * concurrent_rows))
        .min(MAX_THREAD_HEADS / heads)
        .min(target.workgroup_bytes / 2 / (4 * heads * head_dim))
        .max(1);
    let ranks =
        builder.scratch(4 * concurrent_rows * together * max_blocks.next_multiple_of(lanes));

    let bind_scoring = |dispatch: &mut DispatchBuilder, workgroups| ScoringParams {
        q: dispatch.read("q", work.q, "vec4<f32>"),
        keys: dispatch.read("keys", work.keys, "vec4<u32>"),
        sequences: dispatch.read("sequences", work.table.sequences, "u32"),
        pages: dispatch.read("pages", work.table.pages, "u32"),
        last_sequence: task.spec(work.table.pages).shape[0] - 1,
        last_entry: task.spec(work.keys).shape[0] - 1,
        half: task.spec(work.keys).dtype == DType::F16,
        batch: 1 << (head_dim / 8).trailing_zeros().min(if together > 1 { 1 } else { 3 }),
        workgroups,
        heads,
        head_dim,
    };
    builder.name("top blocks");
    let mut add = |threads, grid, scoring_workgroups: Option<usize>, selects: bool| {
        let mut dispatch = DispatchBuilder::new(threads, rows);
        let params = TopBlocksParams {
            positions: dispatch.read("positions", work.table.positions, "u32"),
            ranks: dispatch.write("ranks", ranks, "u32"),
            scoring: scoring_workgroups.map(|workgroups| bind_scoring(&mut dispatch, workgroups)),
            output: selects.then(|| dispatch.write("output", work.output, "u32")),
            count: task.spec(work.output).row_len(),
            block: work.blocks.len,
            pages_per_sequence,
            per_page,
            lanes,
            together,
        };
        builder.dispatch(dispatch, grid, &params)
    };
    if !is_two_pass {
        return add(lanes, [concurrent_rows, 1, 1], Some(busy_workgroups), true);
    }
    let workgroups = max_blocks.div_ceil(SCORING_THREADS).min(2 * busy_workgroups);
    add(SCORING_THREADS, [workgroups, rows, 1], Some(workgroups), false)?;
    add(lanes, [rows, 1, 1], None, true)
}
