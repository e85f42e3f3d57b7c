//! The sizes of an attention task, and the parameters with which a kernel finds each row's keys.

use serde::Serialize;
use strata_core::task::{AttentionWork, Task};
use strata_core::{DType, Keys};

use crate::builder::{BufferName, DispatchBuilder, FEW_ROWS};
use crate::template::Float;

/// An attention task with its sizes.
pub(super) struct AttentionProblem<'a> {
    pub task: &'a Task,
    pub work: &'a AttentionWork,
    pub rows: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The length of a head of queries or keys.
    pub head_dim: usize,
    /// The length of a head of the result. A stored head of values may be longer.
    pub value_dim: usize,
}

/// The parameters of `lib/keys.wgsl`.
#[derive(Serialize)]
pub(super) struct KeysParams {
    /// Present if the keys are in a paged KV cache, rather than one for each row.
    table: Option<PageTableParams>,
    /// Present if each row sees only some blocks of its keys.
    selected: Option<SelectedBlocksParams>,
    /// The last position of each row's two-way span, if there are spans.
    span_ends: Option<BufferName>,
    /// The attention sink of each head, if there are sinks and this dispatch normalizes.
    sinks: Option<BufferName>,
    /// Whether a row sees no key after its own.
    causal: bool,
    /// The length of the sliding window, if there is one.
    window: Option<usize>,
    /// The length of the chunks that a row cannot see out of, if there are chunks.
    chunk: Option<usize>,
    /// The limit of a score, if there is one.
    soft_cap: Option<Float>,
    /// The factor on each dot product of a query and a key.
    scale: Float,
    /// The number of query heads.
    heads: usize,
    /// The number of key and value heads.
    kv_heads: usize,
    /// The length of a head of queries or keys.
    head_dim: usize,
    /// The length of a head of the result.
    value_dim: usize,
}

#[derive(Serialize)]
struct PageTableParams {
    /// The position of each row in its sequence.
    positions: BufferName,
    /// The sequence of each row.
    sequences: BufferName,
    /// The pages of each sequence.
    pages: BufferName,
    /// The length of a row of `pages`.
    pages_per_sequence: usize,
    /// The highest valid sequence, to which larger ones are clamped.
    last_sequence: usize,
    /// The highest valid slot of the KV cache, to which larger ones are clamped.
    last_slot: usize,
    /// The most keys that a sequence can have.
    context: usize,
    /// The number of keys in a page.
    page_size: usize,
}

#[derive(Serialize)]
struct SelectedBlocksParams {
    /// The blocks that each row sees.
    ids: BufferName,
    /// The number of ids for each row.
    count: usize,
    /// The number of keys in a block.
    len: usize,
}

impl<'a> AttentionProblem<'a> {
    pub fn new(task: &'a Task, work: &'a AttentionWork) -> Self {
        let [rows, heads, head_dim] = task.spec(work.q).around(1);
        let kv_heads = task.spec(work.k).shape[1];
        let value_dim = task.spec(work.output).row_len();
        Self { task, work, rows, heads, kv_heads, head_dim, value_dim }
    }

    /// Returns the number of query heads for each KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Returns whether sequences have several rows each, as in a prompt.
    pub fn is_prefill(&self) -> bool {
        let sequences = self.work.table.map_or(1, |table| table.likely_sequences);
        self.rows > FEW_ROWS.max(4 * sequences)
    }

    /// Returns whether neighbouring rows mostly see the same keys, so that a tile may have several.
    pub fn rows_share_keys(&self) -> bool {
        self.is_prefill() && self.work.selected.is_none()
    }

    /// Returns whether the values are the start of the keys, so that one load gives both.
    pub fn is_latent(&self) -> bool {
        self.work.k == self.work.v
    }

    /// Returns whether values, as they are stored and as they are used, are as long as keys.
    pub fn has_equal_heads(&self) -> bool {
        [self.value_dim, self.task.spec(self.work.v).row_len()] == [self.head_dim; 2]
    }

    /// Returns whether both the keys and the values are of that type.
    pub fn has_kv_type(&self, dtype: DType) -> bool {
        [self.work.k, self.work.v].iter().all(|&operand| self.task.spec(operand).dtype == dtype)
    }

    /// Binds the tables that locate the keys. Sinks enter the softmax's denominator, so they are
    /// bound only in the dispatch that `normalizes`.
    pub fn bind_keys(&self, dispatch: &mut DispatchBuilder, normalizes: bool) -> KeysParams {
        let &Self { task, work, heads, kv_heads, head_dim, value_dim, .. } = self;
        let sinks = work.sinks.filter(|_| normalizes);
        KeysParams {
            table: self.bind_page_table(dispatch),
            selected: work.selected.map(|selected| SelectedBlocksParams {
                ids: dispatch.read("selected", selected.ids, "u32"),
                count: task.spec(selected.ids).row_len(),
                len: selected.len,
            }),
            span_ends: work.span_ends.map(|ends| dispatch.read("span_ends", ends, "u32")),
            sinks: sinks.map(|sinks| dispatch.read("sinks", sinks, "f32")),
            causal: work.keys != Keys::Rows { causal: false },
            window: work.settings.window.map(|window| window.min(u32::MAX as usize)),
            chunk: work.settings.chunk.map(|chunk| chunk.min(u32::MAX as usize)),
            soft_cap: work.settings.soft_cap.map(Float),
            scale: Float(work.settings.scale),
            heads,
            kv_heads,
            head_dim,
            value_dim,
        }
    }

    fn bind_page_table(&self, dispatch: &mut DispatchBuilder) -> Option<PageTableParams> {
        let &Self { task, work, .. } = self;
        let Keys::Paged { page_size } = work.keys else { return None };
        let table = work.table?;
        let pages_per_sequence = task.spec(table.pages).row_len();
        Some(PageTableParams {
            positions: dispatch.read("positions", table.positions, "u32"),
            sequences: dispatch.read("sequences", table.sequences, "u32"),
            pages: dispatch.read("pages", table.pages, "u32"),
            pages_per_sequence,
            last_sequence: task.spec(table.pages).shape[0] - 1,
            last_slot: task.spec(work.k).shape[0].min(task.spec(work.v).shape[0]) - 1,
            // The limit leaves room for a loop over the keys to count past the end.
            context: pages_per_sequence.saturating_mul(page_size).min(i32::MAX as usize),
            page_size,
        })
    }
}
