//! The kernels that put uploaded data in its place on the device, or gather data for the host. They
//! belong to no task.

use serde::Serialize;
use strata_core::offload::StagingBuffer;
use strata_core::{Result, Spec};

use crate::builder::{BufferName, DispatchBuilder};
use crate::plan::Dispatch;
use crate::target::Target;
use crate::template::{ShaderCache, Template};
use crate::weights::{LayoutParams, WeightLayout};

const THREADS: usize = 256;
/// A row count so large that the shader always declares the uniform, which the caller then sets.
const UNIFORM_ROWS: usize = usize::MAX;

#[derive(Serialize)]
struct RepackParams {
    /// The rows as the file has them.
    source: BufferName,
    /// The rows in the device's layout.
    output: BufferName,
    /// Present if the source is a staging buffer of experts.
    experts: Option<StagedExpertsParams>,
    /// The addresses within the output.
    #[serde(flatten)]
    layout: LayoutParams,
}

#[derive(Serialize)]
struct StagedExpertsParams {
    /// The number of rows of one expert.
    rows: usize,
    /// The bytes from one expert to the next in the staging buffer.
    stride: usize,
    /// For each expert, its index in the staging buffer and its slot.
    copies: BufferName,
}

impl Template for RepackParams {
    const PATH: &'static str = "weights/repack";
}

/// Returns the dispatch of [`crate::Shaders::repack`], between the given buffers.
pub(crate) fn repack(
    shaders: &ShaderCache,
    target: &Target,
    layout: &WeightLayout,
    rows: usize,
    [source, output]: [usize; 2],
) -> Result<Dispatch> {
    let mut dispatch = DispatchBuilder::new(THREADS, rows);
    let params = RepackParams {
        source: dispatch.read("source", source, "u32"),
        output: dispatch.write("output", output, "u32"),
        experts: None,
        layout: layout.params(),
    };
    let grid = dispatch.grid_for_threads(layout.bytes(rows) / 4);
    dispatch.finish(shaders, target, grid, &params)
}

/// Returns the dispatch of [`crate::Shaders::place`].
pub(crate) fn repack_experts(
    shaders: &ShaderCache,
    target: &Target,
    layout: &WeightLayout,
    stack: &Spec,
) -> Result<Dispatch> {
    let rows = stack.shape[1];
    let mut dispatch = DispatchBuilder::new(THREADS, UNIFORM_ROWS);
    let params = RepackParams {
        source: dispatch.read("source", 0, "u32"),
        output: dispatch.write("output", 1, "u32"),
        experts: Some(StagedExpertsParams {
            rows,
            stride: StagingBuffer::stride(stack),
            copies: dispatch.read("copies", 2, "vec2<u32>"),
        }),
        layout: layout.params(),
    };
    // An expert that is not whole tiles of 8 rows may begin in the middle of one.
    let spanned_rows = if rows.is_multiple_of(8) { rows } else { rows + 7 };
    let grid = dispatch.grid_for_threads(layout.bytes(spanned_rows) / 4);
    dispatch.finish(shaders, target, grid, &params)
}

#[derive(Serialize)]
struct ScatterParams {
    /// One record for each row: its offset in the output, then its words.
    source: BufferName,
    /// The buffer that the rows are copied into.
    output: BufferName,
}

impl Template for ScatterParams {
    const PATH: &'static str = "weights/scatter";
}

/// Returns the dispatch of [`crate::Shaders::scatter`].
pub(crate) fn scatter(shaders: &ShaderCache, target: &Target, words: usize) -> Result<Dispatch> {
    let mut dispatch = DispatchBuilder::new(THREADS, UNIFORM_ROWS);
    let params = ScatterParams {
        source: dispatch.read("source", 0, "u32"),
        output: dispatch.write("output", 1, "u32"),
    };
    let dispatch = dispatch.finish(shaders, target, [words.div_ceil(THREADS), 1, 1], &params)?;
    Ok(Dispatch { rows: Some(words as u32), ..dispatch })
}

#[derive(Serialize)]
struct JoinParams {
    /// Each buffer that is copied, and how many of its words.
    sources: Vec<(BufferName, usize)>,
    /// The buffer that gets them.
    output: BufferName,
}

impl Template for JoinParams {
    const PATH: &'static str = "weights/join";
}

/// Returns the dispatch of [`crate::Shaders::join`].
pub(crate) fn join(shaders: &ShaderCache, target: &Target, words: &[usize]) -> Result<Dispatch> {
    let mut dispatch = DispatchBuilder::new(THREADS, 1);
    let sources = words.iter().enumerate();
    let params = JoinParams {
        sources: sources.map(|(i, &words)| (dispatch.read("source", i, "u32"), words)).collect(),
        output: dispatch.write("output", words.len(), "u32"),
    };
    let grid = dispatch.grid_for_threads(words.iter().sum());
    dispatch.finish(shaders, target, grid, &params)
}
