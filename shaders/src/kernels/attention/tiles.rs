//! What `flash` and `flash_plain` share: tiles of queries, splits of the keys, and the bindings. The
//! WGSL side is `lib/flash.wgsl`.

use serde::Serialize;
use strata_core::{DType, Result};

use super::join::{FirstBlock, SplitResults};
use super::problem::{AttentionProblem, KeysParams};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder, linear_grid};
use crate::template::Template;

/// The fewest keys that are worth a workgroup of their own.
const MIN_SPLIT_KEYS: usize = 256;
const MAX_SPLITS: usize = 32;

/// The sizes of one workgroup's work.
#[derive(Clone, Copy, Serialize)]
pub(super) struct QueryTile {
    /// The number of queries, all of one KV head.
    pub queries: usize,
    /// The number of keys that they meet at once.
    pub block: usize,
    /// The number of threads, which templates get from the dispatch.
    #[serde(skip)]
    pub threads: usize,
}

impl QueryTile {
    /// Returns the most workgroup memory that `lib/flash.wgsl` takes.
    pub fn bytes(self, problem: &AttentionProblem) -> usize {
        16 * (self.queries.div_ceil(problem.group()) + 1)
    }
}

/// The parameters that both templates have, beside the kernel's own.
#[derive(Serialize)]
struct FlashParams<'a, K> {
    /// The kernel's own parameters, its [`QueryTile`] among them.
    #[serde(flatten)]
    kernel: &'a K,
    /// The queries, as quads.
    q: BufferName,
    /// The keys.
    k: BufferName,
    /// The values.
    v: BufferName,
    /// The type of both.
    kv_type: &'static str,
    /// The length of a head of `v`, which may be more than is used.
    stored_value_dim: usize,
    /// Which keys a row sees.
    #[serde(flatten)]
    keys: KeysParams,
    /// The result as quads, or with several splits, each split's sum of values.
    output: BufferName,
    /// With several splits, each split's reference score and its sum of weights.
    split_weights: Option<BufferName>,
    /// The number of workgroups that share the keys of a tile.
    splits: usize,
    /// The number of queries that a row has for each KV head, with padding.
    row_queries: usize,
}

impl<K: Template> Template for FlashParams<'_, K> {
    const PATH: &'static str = K::PATH;
}

/// Adds the dispatch of a flash kernel. If its tiles are too few to fill the device, it splits the
/// keys, and adds the dispatch that joins the splits.
pub(super) fn dispatch(
    builder: &mut PlanBuilder,
    problem: &AttentionProblem,
    tile: QueryTile,
    kernel: &impl Template,
) -> Result<()> {
    let &AttentionProblem { task, work, rows, kv_heads, .. } = problem;
    let target = builder.target;
    let padding = if problem.rows_share_keys() { 1 } else { tile.queries };
    let row_queries = problem.group().next_multiple_of(padding);
    let tiles = kv_heads * (rows * row_queries).div_ceil(tile.queries);
    let keys = task.spec(work.k).shape[0].min(work.settings.reach().unwrap_or(usize::MAX));
    // The two results of a split may take a ninth binding.
    let max_splits = if target.max_bindings < 9 { 1 } else { MAX_SPLITS };
    let wanted = target.tuning.split_tiles * 128 / (tiles * tile.threads);
    let splits = wanted.min(keys.div_ceil(MIN_SPLIT_KEYS)).clamp(1, max_splits);
    // Each count is another shader to compile, so there are few.
    let splits = 1 << splits.ilog2();
    let results = (splits > 1).then(|| SplitResults::new(builder, problem, splits));

    let kv_type = task.spec(work.k).dtype;
    let kv_element = if kv_type == DType::Int8 { "u32" } else { "vec4<u32>" };
    let mut dispatch = DispatchBuilder::new(tile.threads, rows);
    let params = FlashParams {
        kernel,
        q: dispatch.read("q", work.q, "vec4<f32>"),
        k: dispatch.read("k", work.k, kv_element),
        v: dispatch.read("v", work.v, kv_element),
        kv_type: kv_type.name(),
        stored_value_dim: task.spec(work.v).row_len(),
        keys: problem.bind_keys(&mut dispatch, splits == 1),
        output: dispatch.write("output", results.map_or(work.output, |x| x.values), "vec4<f32>"),
        split_weights: results.map(|x| dispatch.write("split_weights", x.weights, "vec2<f32>")),
        splits,
        row_queries,
    };
    builder.dispatch(dispatch, linear_grid(tiles * splits), &params)?;
    results.map_or(Ok(()), |results| {
        results.join(builder, problem, tile.block, FirstBlock::OfSequence)
    })
}
