//! Sampling a token on the device, and the edits to its logits before that.
//!
//! A first dispatch finds the best logit of each segment of the vocabulary. The second, with one
//! workgroup for each row, can then skip every segment that holds no likely token.

use serde::Serialize;
use strata_core::Result;
use strata_core::sampling::{BANNED, Edits};
use strata_core::task::OperandId;

use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::template::Template;

/// The number of logits in a segment.
const SEGMENT: usize = 16;
/// The number of logits that a workgroup edits.
const SPAN: usize = 1024;

/// The sizes that both dispatches share, for `lib/logits.wgsl`.
#[derive(Clone, Copy, Serialize)]
struct LogitsParams {
    /// The number of tokens that may be sampled.
    vocabulary: usize,
    /// The number of segments in a row.
    segments: usize,
    /// The length of a row of logits, which may be padded beyond the vocabulary.
    row_len: usize,
}

#[derive(Serialize)]
struct ScanParams {
    /// The logits, as bits.
    logits: BufferName,
    /// Gets the rank and the id of each segment's best token.
    bests: BufferName,
    /// The sizes of the logits.
    #[serde(flatten)]
    sizes: LogitsParams,
}

impl Template for ScanParams {
    const PATH: &'static str = "sample/sample_scan";
}

#[derive(Serialize)]
struct SampleParams {
    /// The logits, as bits.
    logits: BufferName,
    /// Each row's temperature, top-k, top-p, min-p and seed.
    settings: BufferName,
    /// The result of the scan.
    bests: BufferName,
    /// The token of each row.
    output: BufferName,
    /// The sizes of the logits.
    #[serde(flatten)]
    sizes: LogitsParams,
}

impl Template for SampleParams {
    const PATH: &'static str = "sample/sample";
}

pub(super) fn build(
    builder: &mut PlanBuilder,
    vocabulary: usize,
    logits: OperandId,
    settings: OperandId,
    output: OperandId,
) -> Result<()> {
    let rows = builder.task.spec(logits).rows();
    let segments = vocabulary.div_ceil(SEGMENT);
    let sizes = LogitsParams { vocabulary, segments, row_len: builder.task.spec(logits).row_len() };
    let bests = builder.scratch(8 * rows * segments);
    builder.name("sample");

    let mut scan = DispatchBuilder::new(128, rows);
    let params = ScanParams {
        logits: scan.read("logits", logits, "u32"),
        bests: scan.write("bests", bests, "vec2<u32>"),
        sizes,
    };
    let grid = scan.grid_for_threads(rows * segments);
    builder.dispatch(scan, grid, &params)?;

    let threads = segments.next_power_of_two().clamp(256, builder.target.max_threads);
    let mut sample = DispatchBuilder::new(threads, rows);
    let params = SampleParams {
        logits: sample.read("logits", logits, "u32"),
        settings: sample.read("settings", settings, "vec4<u32>"),
        bests: sample.read("bests", bests, "vec2<u32>"),
        output: sample.write("output", output, "u32"),
        sizes,
    };
    builder.dispatch(sample, linear_grid(rows), &params)
}

#[derive(Serialize)]
struct EditParams {
    /// The logits, as bits.
    logits: BufferName,
    /// Each row's settings, which end with the header of its edits.
    settings: BufferName,
    /// Each row's entries and mask.
    edits: BufferName,
    /// The edited logits, as bits.
    output: BufferName,
    /// The length of a row of logits.
    len: usize,
    /// The length of a row of edits.
    words: usize,
    /// The most entries in such a row.
    capacity: usize,
    /// The number of logits that a workgroup edits.
    span: usize,
    /// The bits of a banned token's logit.
    banned: u32,
}

impl Template for EditParams {
    const PATH: &'static str = "sample/edit_logits";
}

pub(super) fn edit(
    builder: &mut PlanBuilder,
    [logits, settings, edits, output]: [OperandId; 4],
) -> Result<()> {
    let rows = builder.task.spec(logits).rows();
    let [len, words] = [logits, edits].map(|operand| builder.task.spec(operand).row_len());
    builder.name("edit logits");
    let mut dispatch = DispatchBuilder::new(256, rows);
    let params = EditParams {
        logits: dispatch.read("logits", logits, "u32"),
        settings: dispatch.read("settings", settings, "vec4<u32>"),
        edits: dispatch.read("edits", edits, "u32"),
        output: dispatch.write("output", output, "u32"),
        len,
        words,
        capacity: Edits::capacity(len, words),
        span: SPAN,
        banned: BANNED.to_bits(),
    };
    builder.dispatch(dispatch, linear_grid(rows * len.div_ceil(SPAN)), &params)
}
