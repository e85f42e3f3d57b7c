//! Attention for one row at a time, in f32.
//!
//! A few rows would leave most of the device idle, so their keys are split among several
//! workgroups, as in flash decoding. A second dispatch then joins the splits.

use serde::Serialize;
use strata_core::task::OperandId;
use strata_core::{DType, Error, Keys, Result};

use super::join::{FirstBlock, SplitResults};
use super::problem::{AttentionProblem, KeysParams};
use crate::builder::{BufferName, DispatchBuilder, FEW_ROWS, PlanBuilder, linear_grid};
use crate::target::Target;
use crate::template::Template;

/// A KV cache with more slots than this counts as large.
const LARGE_KV_CACHE: usize = 8192;
/// Heads longer than this fill a thread's registers, so few of them can share a team's loads.
const LONG_HEAD: usize = 256;
/// The most octets of a long head with which a thread still has registers for two heads.
const PAIRED_OCTETS: usize = 3;
/// The fewest workgroups for the heads of a row that, with their splits, fill a large GPU.
const MIN_HEAD_GROUPS: usize = 4;

/// How the work is divided among threads and workgroups.
#[derive(Clone, Copy, Serialize)]
struct PerRowTile {
    /// The number of threads that share one key.
    team: usize,
    /// The number of octets, of eight elements each, that a thread has of a head.
    octets: usize,
    /// The number of octets that a thread has of a head of the result.
    value_octets: usize,
    /// The number of query heads in a team, which share its loads of keys and values.
    shared_heads: usize,
    /// The number of teams that take the same keys for different heads. One load from memory then
    /// serves them all, through the first-level cache.
    head_teams: usize,
    /// The number of workgroups that share the keys of a row.
    splits: usize,
    /// The number of threads in a workgroup, which templates get from the dispatch.
    #[serde(skip)]
    threads: usize,
    /// The number of keys that a workgroup takes in one step.
    #[serde(skip)]
    block: usize,
}

impl PerRowTile {
    fn new(target: &Target, problem: &AttentionProblem) -> Result<Self> {
        let &AttentionProblem { task, work, rows, heads, kv_heads, head_dim, value_dim, .. } =
            problem;
        let tuning = &target.tuning;
        let team = target.team_size(head_dim.max(value_dim).div_ceil(8));
        let octets = head_dim.div_ceil(8 * team);
        let value_octets = value_dim.div_ceil(8 * team);
        let heads_that_fit = |threads: usize| {
            target.workgroup_bytes.saturating_sub(16 * threads)
                / (threads * (32 * value_octets + 8))
        };
        let sizes = [1, 2, 4, 8, 16].map(|divisor| (tuning.attention_threads / divisor).max(team));
        let Some(threads) = sizes.into_iter().find(|&threads| heads_that_fit(threads) > 0) else {
            let message = format!("heads of {value_dim} are too long for this device");
            return Err(Error::Unsupported(message));
        };
        // Sharing loads among more heads pays once there are many keys to read.
        let is_large = task.spec(work.k).shape[0] > LARGE_KV_CACHE;
        let is_long = head_dim > LONG_HEAD;
        let max_heads = match octets.max(value_octets) {
            ..=PAIRED_OCTETS if is_long => 2,
            octets => (tuning.attention_heads << usize::from(is_large)) / octets,
        };
        let group = heads / kv_heads;
        let max_heads = max_heads.clamp(1, heads_that_fit(threads));
        let shared_heads = (1..=max_heads).rfind(|&n| group.is_multiple_of(n)).unwrap_or(1);
        let teams = threads / team;
        let suits = |&n: &usize| {
            teams.is_multiple_of(n)
                && group.is_multiple_of(n * shared_heads)
                && (rows > FEW_ROWS || heads / (n * shared_heads) >= MIN_HEAD_GROUPS)
        };
        let head_teams = (1..=teams).rfind(suits).filter(|_| is_long).unwrap_or(1);

        // Any few rows get the same splits, so that a row's bits do not depend on the other rows.
        let mut splits =
            (tuning.attention_splits / rows.div_ceil(FEW_ROWS).next_power_of_two()).max(1);
        // With long heads a multiprocessor holds one workgroup, so any more would wait their turn.
        if let Some(cores) = tuning.cores.filter(|_| is_long) {
            splits = splits.min(cores * shared_heads * head_teams / heads).max(1);
        }
        let block = 4 * teams / head_teams;
        if let Some(keys) = max_visible_keys(problem) {
            splits = splits.min(keys.div_ceil(block) + 1);
        }
        // Selected blocks or spans, and the two results of a split, take a ninth binding.
        if (work.selected.is_some() || work.span_ends.is_some()) && target.max_bindings < 9 {
            splits = 1;
        }
        Ok(Self { team, octets, value_octets, shared_heads, head_teams, splits, threads, block })
    }
}

/// Returns the most keys that a row can see, if they are consecutive keys of a paged KV cache.
fn max_visible_keys(&AttentionProblem { task, work, .. }: &AttentionProblem) -> Option<usize> {
    let (Keys::Paged { page_size }, None) = (work.keys, &work.selected) else { return None };
    let context = page_size * task.spec(work.table?.pages).row_len();
    Some(work.settings.reach().map_or(context, |reach| reach.min(context)))
}

#[derive(Serialize)]
struct PerRowParams {
    /// The queries.
    q: HeadBufferParams,
    /// The keys.
    k: HeadBufferParams,
    /// The values, unless they are the start of the keys.
    v: Option<HeadBufferParams>,
    /// Which keys a row sees.
    #[serde(flatten)]
    keys: KeysParams,
    /// The result, or with several splits, each split's sum of values before normalization.
    output: BufferName,
    /// With several splits, each split's highest score and its sum of weights.
    split_weights: Option<BufferName>,
    /// How the work is divided.
    #[serde(flatten)]
    tile: PerRowTile,
}

/// A buffer of queries, keys or values. It is f32 unless a flag says otherwise.
#[derive(Serialize)]
struct HeadBufferParams {
    /// The buffer, as words.
    name: BufferName,
    /// The length of a stored head.
    len: usize,
    /// Whether it is f16.
    half: bool,
    /// Whether it is int8.
    int8: bool,
}

impl Template for PerRowParams {
    const PATH: &'static str = "attention/attention";
}

pub(super) fn build(builder: &mut PlanBuilder, problem: &AttentionProblem) -> Result<()> {
    let &AttentionProblem { task, work, rows, heads, .. } = problem;
    let tile = PerRowTile::new(builder.target, problem)?;
    let PerRowTile { splits, block, .. } = tile;
    let grid = linear_grid(rows * splits * heads / (tile.shared_heads * tile.head_teams));

    let mut dispatch = DispatchBuilder::new(tile.threads, rows);
    let mut bind = |label, operand: OperandId| {
        let half = task.spec(operand).dtype == DType::F16;
        let int8 = task.spec(operand).dtype == DType::Int8;
        let len = task.spec(operand).row_len();
        let element = if len.is_multiple_of(8) && !int8 { "vec4<u32>" } else { "u32" };
        HeadBufferParams { name: dispatch.read(label, operand, element), len, half, int8 }
    };
    let q = bind("q", work.q);
    let k = bind("k", work.k);
    let v = (!problem.is_latent()).then(|| bind("v", work.v));
    let keys = problem.bind_keys(&mut dispatch, splits == 1);
    if splits == 1 {
        builder.name("attention");
        let output = dispatch.write("output", work.output, "f32");
        let params = PerRowParams { q, k, v, keys, output, split_weights: None, tile };
        return builder.dispatch(dispatch, grid, &params);
    }

    builder.name("split attention");
    let results = SplitResults::new(builder, problem, splits);
    let output = dispatch.write("split_values", results.values, "f32");
    let split_weights = Some(dispatch.write("split_weights", results.weights, "vec2<f32>"));
    let params = PerRowParams { q, k, v, keys, output, split_weights, tile };
    builder.dispatch(dispatch, grid, &params)?;
    results.join(builder, problem, block, FirstBlock::OfRow)
}
