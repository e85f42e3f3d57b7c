//! Attention over a paged KV cache, or over the rows of one step.
//!
//! An [`AttentionProblem`] holds the operands, and the keys that each row sees. Consecutive rows of
//! a sequence go through [`flash`]. A row by itself goes through [`split`], which cuts its keys at
//! fixed positions, so that threads can share them when there are few rows. The query heads that
//! share a KV head always share its loads.
//!
//! [`kv_format`] reads the cache's element types, and [`blocks`] chooses keys for sparse attention.

pub(super) mod blocks;
mod flash;
pub(super) mod kv_format;
mod products;
mod split;

use std::ops::Range;

use strata_core::task::{AttentionWork, OperandId, SelectedBlocks, Task};
use strata_core::{DType, Error, Keys, PADDING, Result, Spec};

use super::FEW_ROWS;
use super::matmul::float::{self, F16, F32};
use super::memory::{Operands, SharedSlice};
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use kv_format::{Int8, KvFormat};
use split::{SPLIT_KEYS, partial_len};

/// Returns the sizes of the scratch, which has room for a partial result of every KV split that a
/// row can have.
pub(super) fn scratch(task: &Task, attend: &AttentionWork) -> Vec<usize> {
    let [rows, heads, value_dim] = task.spec(attend.output).around(1);
    let keys = match (attend.keys, attend.table) {
        (Keys::Paged { page_size }, Some(table)) => task.spec(table.pages).row_len() * page_size,
        _ => rows,
    };
    let chosen = |x: SelectedBlocks| (task.spec(x.ids).row_len() + 1) * x.len;
    let keys = keys.min(attend.selected.map_or(keys, chosen));
    let reach = attend.settings.reach().filter(|_| attend.span_ends.is_none());
    let splits = keys.min(reach.unwrap_or(keys)).div_ceil(SPLIT_KEYS) + 1;
    let bytes = rows * splits * partial_len(heads, value_dim) * size_of::<f32>();
    Vec::from_iter((rows <= FEW_ROWS).then_some(bytes))
}

pub(super) fn attend<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    attend: &AttentionWork,
) -> Result<()> {
    let problem = AttentionProblem::new::<S>(x, attend)?;
    match problem.rows.len() {
        ..=FEW_ROWS => split::few_rows::<S>(&problem, pool, x.scratch(0)),
        _ => many_rows::<S>(&problem, pool),
    }
    Ok(())
}

fn many_rows<S: Simd>(problem: &AttentionProblem, pool: &mut ThreadPool) {
    let runs = problem.runs(flash::QUERIES.div_ceil(problem.group));
    pool.run(runs.len() * problem.kv_heads, &|item, workspace| {
        // Later rows see more keys, so they start first.
        let rows = runs[runs.len() - 1 - item / problem.kv_heads].clone();
        let kv_head = item % problem.kv_heads;
        match rows.len() {
            1 => split::whole_row::<S>(problem, rows.start, kv_head, workspace),
            _ => flash::attend::<S>(problem, rows, kv_head, workspace),
        }
    });
}

/// The keys that one row attends to.
struct RowKeys<'a> {
    keys: Range<usize>,
    /// The pages of its sequence. Without a table, all keys are on page 0.
    pages: &'a [u32],
    /// The blocks that the row chose, if it sees only some. Then `keys` count along those blocks.
    chosen: Option<ChosenBlocks<'a>>,
}

/// The blocks that a row chose, out of `whole` blocks of `len` keys. The last, partial block
/// follows them.
#[derive(Clone, Copy)]
struct ChosenBlocks<'a> {
    ids: &'a [u32],
    whole: usize,
    len: usize,
}

impl<'a> RowKeys<'a> {
    /// Limits the row to the blocks `ids`. A row that chose all of its blocks stays as it is, and
    /// can share its keys with others.
    fn choose(&mut self, ids: &'a [u32], len: usize) {
        let whole = self.keys.end / len;
        let ids = &ids[..ids.len().min(whole)];
        if !ids.iter().copied().eq(0..whole as u32) {
            self.keys.end -= (whole - ids.len()) * len;
            self.chosen = Some(ChosenBlocks { ids, whole, len });
        }
    }
}

impl ChosenBlocks<'_> {
    /// Returns the position in the sequence of a key that is counted along the chosen blocks.
    fn position(self, key: usize) -> usize {
        let id = self.ids.get(key / self.len);
        id.map_or(self.whole, |&id| (id as usize).min(self.whole - 1)) * self.len + key % self.len
    }
}

/// The operands and shape of one attention task.
struct AttentionProblem<'a> {
    rows: Vec<RowKeys<'a>>,
    kv_heads: usize,
    /// The number of query heads for each KV head.
    group: usize,
    head_dim: usize,
    value_dim: usize,
    scale: f32,
    soft_cap: Option<f32>,
    page_size: usize,
    queries: &'a [f32],
    keys: KvOperand<'a>,
    values: KvOperand<'a>,
    sinks: Option<&'a [f32]>,
    output: SharedSlice<'a, f32>,
}

type Decode = fn(&[u8], &mut [f32]);

/// The keys or the values, with the functions that read their element type.
#[derive(Clone, Copy)]
struct KvOperand<'a> {
    bytes: &'a [u8],
    head_bytes: usize,
    /// How many elements from the start of each head are used, and their size.
    len: usize,
    used_bytes: usize,
    decode: Decode,
    score: products::KvProduct,
    mix: products::KvProduct,
}

impl<'a> KvOperand<'a> {
    fn new<S: Simd>(x: &Operands<'a>, operand: OperandId, len: usize) -> Result<Self> {
        let spec = x.spec(operand);
        let bytes = x.bytes(operand);
        match spec.dtype {
            DType::F16 => Ok(Self::of::<S, F16>(bytes, spec, len, float::decode::<S, F16>)),
            DType::F32 => Ok(Self::of::<S, F32>(bytes, spec, len, float::decode::<S, F32>)),
            DType::Int8 => Ok(Self::of::<S, Int8>(bytes, spec, len, Int8::decode::<S>)),
            dtype => Err(Error::Unsupported(format!("the CPU has no kernel for a {dtype} cache"))),
        }
    }

    fn of<S: Simd, E: KvFormat>(bytes: &'a [u8], spec: &Spec, len: usize, decode: Decode) -> Self {
        let head_bytes = spec.dtype.bytes(spec.row_len());
        let used_bytes = spec.dtype.bytes(len);
        let score = products::score::<S, E>;
        let mix = products::mix::<S, E>;
        Self { bytes, head_bytes, len, used_bytes, decode, score, mix }
    }
}

impl<'a> AttentionProblem<'a> {
    fn new<S: Simd>(x: &Operands<'a>, attend: &AttentionWork) -> Result<Self> {
        let [_, heads, head_dim] = x.spec(attend.q).around(1);
        let value_dim = x.spec(attend.output).row_len();
        let [slots, kv_heads, _] = x.spec(attend.k).around(1);
        let page_size = if let Keys::Paged { page_size } = attend.keys { page_size } else { slots };
        let outside = || Error::Input("attention reaches outside its page table or cache".into());
        let mut rows = rows(x, attend, page_size, slots / page_size).ok_or_else(outside)?;
        if let Some(SelectedBlocks { ids, len }) = attend.selected {
            let lists = x.ids(ids).chunks(x.spec(ids).row_len());
            rows.iter_mut().zip(lists).for_each(|(row, ids)| row.choose(ids, len));
        }
        Ok(Self {
            rows,
            kv_heads,
            group: heads / kv_heads,
            head_dim,
            value_dim,
            scale: attend.settings.scale,
            soft_cap: attend.settings.soft_cap,
            page_size,
            queries: x.floats(attend.q),
            keys: KvOperand::new::<S>(x, attend.k, head_dim)?,
            values: KvOperand::new::<S>(x, attend.v, value_dim)?,
            sinks: attend.sinks.map(|sinks| x.floats(sinks)),
            output: x.output(attend.output),
        })
    }

    /// Cuts the rows where a row does not carry on from the one before, and after `most` rows.
    /// So every key between a run's first and last is seen by one of its rows, and is not stale.
    fn runs(&self, most: usize) -> Vec<Range<usize>> {
        let carries_on = |a: &RowKeys, b: &RowKeys| {
            let is_next = b.keys.end.checked_sub(a.keys.end).is_some_and(|step| step <= 1);
            let is_next = is_next && (a.keys.start..=a.keys.end).contains(&b.keys.start);
            let see_all = a.chosen.is_none() && b.chosen.is_none();
            !a.keys.is_empty() && is_next && see_all && std::ptr::eq(a.pages, b.pages)
        };
        let lens = self.rows.chunk_by(carries_on).flat_map(|run| run.chunks(most)).map(<[_]>::len);
        lens.scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end)).collect()
    }

    /// Returns the query heads of a KV head.
    fn queries(&self, row: usize, kv_head: usize) -> &[f32] {
        let len = self.group * self.head_dim;
        &self.queries[(row * self.kv_heads + kv_head) * len..][..len]
    }

    /// Returns where the results of those heads are in the output.
    fn place(&self, row: usize, kv_head: usize) -> Range<usize> {
        let start = (row * self.kv_heads + kv_head) * self.group * self.value_dim;
        start..start + self.group * self.value_dim
    }

    /// Applies the soft cap, if there is one.
    fn cap<S: Simd>(&self, scores: &mut [f32]) {
        if let Some(cap) = self.soft_cap {
            super::math::soft_cap::<S>(scores, cap);
        }
    }

    /// Returns the score that a query head's softmax starts from, and its weight at that score.
    fn sink(&self, kv_head: usize, head: usize) -> (f32, f32) {
        self.sinks.map_or((f32::MIN, 0.0), |sinks| (sinks[kv_head * self.group + head], 1.0))
    }

    /// Converts the keys or values at some positions to floats.
    fn decode(&self, kv: KvOperand, at: &Positions, out: &mut [f32]) {
        for (entry, out) in self.entries(kv, at).zip(out.chunks_mut(kv.len)) {
            (kv.decode)(entry, out);
        }
    }

    /// Returns the stored bytes of the key or value at each position.
    fn entries(&self, kv: KvOperand<'a>, at: &Positions) -> impl Iterator<Item = &'a [u8]> {
        let mut page = at.keys.start / self.page_size;
        let mut within = at.keys.start % self.page_size;
        at.keys.clone().map(move |key| {
            if let Some(position) = self.rows[at.row].chosen.map(|chosen| chosen.position(key)) {
                (page, within) = (position / self.page_size, position % self.page_size);
            }
            let slot = self.rows[at.row].pages[page] as usize * self.page_size + within;
            (page, within) =
                if within + 1 < self.page_size { (page, within + 1) } else { (page + 1, 0) };
            &kv.bytes[(slot * self.kv_heads + at.kv_head) * kv.head_bytes..][..kv.used_bytes]
        })
    }
}

/// Some positions of one KV head, in the sequence of a row.
#[derive(Clone)]
struct Positions {
    row: usize,
    kv_head: usize,
    keys: Range<usize>,
}

impl Positions {
    /// Returns the `index`th block of `size` keys, which is empty past the end.
    fn block(&self, index: usize, size: usize) -> Self {
        let start = self.keys.start + index * size;
        Self { keys: start..self.keys.end.min(start + size), ..*self }
    }
}

/// Returns the keys that each row sees, or `None` if a row reaches outside the page table or the KV
/// cache.
fn rows<'a>(
    x: &Operands<'a>,
    attend: &AttentionWork,
    page_size: usize,
    pages: usize,
) -> Option<Vec<RowKeys<'a>>> {
    static ONE_PAGE: [u32; 1] = [0];
    let up_to = |end: usize| {
        let in_window = end.saturating_sub(attend.settings.window.unwrap_or(end));
        let in_chunk = attend.settings.chunk.map_or(0, |chunk| (end - 1) / chunk * chunk);
        in_window.max(in_chunk)..end
    };
    let Some(table) = attend.table else {
        let count = x.spec(attend.q).shape[0];
        let causal = attend.keys == Keys::Rows { causal: true };
        let row = |row| RowKeys {
            keys: up_to(if causal { row + 1 } else { count }),
            pages: &ONE_PAGE,
            chosen: None,
        };
        return Some((0..count).map(row).collect());
    };
    let sequences = x.ids(table.pages).chunks(x.spec(table.pages).row_len());
    let row = |(row, (&position, &sequence)): (usize, (&u32, &u32))| {
        if position == PADDING {
            return Some(RowKeys { keys: 0..0, pages: &[], chosen: None });
        }
        let mut keys = up_to(position as usize + 1);
        if let Some(ends) = attend.span_ends {
            // `PADDING` wraps to 0, which extends nothing.
            keys.end = keys.end.max(x.ids(ends)[row].wrapping_add(1) as usize);
        }
        let own = sequences.clone().nth(sequence as usize)?;
        let used = own.get(keys.start / page_size..keys.end.div_ceil(page_size))?;
        ((*used.iter().max()? as usize) < pages).then_some(RowKeys {
            keys,
            pages: own,
            chosen: None,
        })
    };
    x.ids(table.positions).iter().zip(x.ids(table.sequences)).enumerate().map(row).collect()
}
