//! Batched products and convolutions, as a tiled GEMM in f32.

use serde::Serialize;
use strata_core::Result;
use strata_core::task::{Gemm, GemmShape};

use super::{WindowParams, direct};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::kernels::elementwise::for_each_index;
use crate::kernels::expression;
use crate::target::Target;
use crate::template::Template;

const THREADS: usize = 128;
/// The least depth that is worth a workgroup of its own.
const SPLIT_DEPTH: usize = 128;

#[derive(Serialize)]
struct SgemmParams {
    /// The left matrices, or the images of a convolution.
    a: BufferName,
    /// The right matrices.
    b: BufferName,
    /// The result, or each split's sums.
    output: BufferName,
    /// Whether `a` is bound as quads.
    a_in_quads: bool,
    /// Whether `b` and `output` are bound as quads.
    b_in_quads: bool,
    window: Option<WindowParams>,
    batches: usize,
    depth: usize,
    columns: usize,
    #[serde(flatten)]
    tile: Tile,
    /// The number of workgroups that share the depth of a tile.
    splits: usize,
    /// A WGSL expression for one element of the output, in which `product_0` is the sum.
    value: String,
    /// The lengths of the output's axes between the first and the last, for `value`'s indices.
    inner_axes: Vec<usize>,
}

impl Template for SgemmParams {
    const PATH: &'static str = "batched/sgemm";
}

#[derive(Serialize)]
struct JoinParams {
    /// Each split's sums.
    sums: BufferName,
    splits: usize,
    /// A WGSL expression for one element of the output, in which `product_0` is the total.
    value: String,
}

impl Template for JoinParams {
    const PATH: &'static str = "batched/sgemm_join";
}

/// The sizes of one workgroup's work.
#[derive(Clone, Copy, Serialize)]
struct Tile {
    /// The number of threads along the columns.
    threads_across: usize,
    /// The rows that a thread sums.
    thread_rows: usize,
    /// The quads of columns that a thread sums.
    thread_quads: usize,
    /// The depth that is staged at once.
    step: usize,
}

impl Tile {
    /// Returns the largest tile that gives the device enough workgroups, with the splits of the
    /// depth that it needs for that.
    fn choose(target: &Target, shape: GemmShape) -> (Self, usize) {
        let large_tiles = shape.batches * shape.rows.div_ceil(64) * shape.columns.div_ceil(128);
        // A small product waits for memory most of the time, so more workgroups share a core.
        let crowding = if 2 * large_tiles < target.tuning.split_tiles { 4 } else { 1 };
        let wanted = crowding * target.tuning.split_tiles;
        let tile = |threads_across, thread_rows, thread_quads| {
            // The smallest tile has so little to do in a step that it takes a deeper one.
            let is_deep = thread_rows * thread_quads == 4 && target.workgroup_bytes >= 48 << 10;
            let step = if is_deep { 32 } else { 16 };
            let tile = Self { threads_across, thread_rows, thread_quads, step };
            let [rows, columns] = tile.extent();
            let fits = 2 * 4 * tile.step * (rows + columns) <= target.workgroup_bytes;
            let most_splits = (shape.depth / SPLIT_DEPTH).max(1);
            let splits = wanted.div_ceil(tile.count(shape)).min(most_splits);
            (if fits { tile } else { Self { step: 8, ..tile } }, splits)
        };
        // A tile of 128 columns would be a quarter empty or more.
        let is_narrow = 4 * shape.columns <= 3 * shape.columns.next_multiple_of(128);
        let large = match target.tuning.sgemm_rows {
            8 if is_narrow => [tile(8, 8, 2), tile(16, 8, 1)],
            8 => [tile(16, 8, 2), tile(16, 8, 1)],
            _ => [tile(8, 4, 2); 2],
        };
        let is_enough = |(tile, splits): &(Self, usize)| {
            tile.count(shape) * splits.min(&4) >= wanted && 2 * shape.rows > tile.extent()[0]
        };
        large.into_iter().find(is_enough).unwrap_or(tile(16, 4, 1))
    }

    fn extent(self) -> [usize; 2] {
        let rows = THREADS / self.threads_across * self.thread_rows;
        [rows, 4 * self.threads_across * self.thread_quads]
    }

    fn count(self, shape: GemmShape) -> usize {
        let [rows, columns] = self.extent();
        shape.batches * shape.rows.div_ceil(rows) * shape.columns.div_ceil(columns)
    }
}

pub(crate) fn build(builder: &mut PlanBuilder, work: &Gemm) -> Result<()> {
    if let Some(window) = work.window.filter(|_| work.groups > 1) {
        return direct::conv(builder, work, window);
    }
    let task = builder.task;
    let shape = GemmShape::new(task, work);
    let spec = task.spec(work.output);
    let (tile, splits) = Tile::choose(builder.target, shape);
    let sums = (splits > 1).then(|| builder.scratch(splits * spec.bytes()));
    let [a_in_quads, b_in_quads] =
        [work.a, work.b].map(|x| task.spec(x).row_len().is_multiple_of(4));
    let element = |in_quads| if in_quads { "vec4<f32>" } else { "f32" };

    let mut dispatch = DispatchBuilder::new(THREADS, shape.rows);
    let params = SgemmParams {
        a: dispatch.read("a", work.a, element(a_in_quads)),
        b: dispatch.read("b", work.b, element(b_in_quads)),
        output: dispatch.write("output", sums.unwrap_or(work.output), element(b_in_quads)),
        a_in_quads,
        b_in_quads,
        window: work.window.map(|window| WindowParams::new(task, window, work.a, work.output)),
        batches: shape.batches,
        depth: shape.depth,
        columns: shape.columns,
        tile,
        splits,
        value: match sums {
            Some(_) => "product_0".into(),
            None => expression::to_wgsl(&work.value, &mut dispatch),
        },
        inner_axes: spec.shape[1..spec.shape.len() - 1].to_vec(),
    };
    builder.dispatch(dispatch, linear_grid(tile.count(shape) * splits), &params)?;
    if let Some(sums) = sums {
        for_each_index(builder, &spec.shape, work.output, |dispatch| JoinParams {
            sums: dispatch.read("sums", sums, "f32"),
            splits,
            value: expression::to_wgsl(&work.value, dispatch),
        })?;
    }
    builder.name(if work.window.is_some() { "sgemm conv" } else { "sgemm" });
    Ok(())
}
