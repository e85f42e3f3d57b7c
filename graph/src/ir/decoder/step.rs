//! The inputs and outputs of one forward pass, and the state that its layers reach through them.

use super::images::ImageRows;
use crate::{Attention, Builder, DType, Dim, Error, Paging, Result, Value, dims};

/// The size for the rows of a step, and the input `[tokens]` with their token ids.
pub const TOKENS: &str = "tokens";
/// The size for the sequences in a step, and the input `[tokens]` with each row's sequence.
pub const SEQUENCES: &str = "sequences";
/// The size for the rows whose logits are wanted, and the input `[wanted]` that lists them.
pub const WANTED: &str = "wanted";
/// Input `[tokens]`: each row's position in its sequence, or [`crate::PADDING`].
pub const POSITIONS: &str = "positions";
/// Input `[tokens]`: where in the KV cache each row's key and value go, or [`crate::PADDING`].
pub const SLOTS: &str = "slots";
/// Input `[sequences, pages_per_sequence]`: the page table.
pub const PAGES: &str = "pages";
/// Input: as [`SLOTS`], for the layers in the [`WindowPool`]. Only graphs with such layers have it.
pub const WINDOW_SLOTS: &str = "window_slots";
/// Input: as [`PAGES`], for those layers. Entries that no row's window reaches mean nothing.
pub const WINDOW_PAGES: &str = "window_pages";
/// Input `[tokens]` of a graph with recurrent state: the slot whose state a row starts from,
/// [`FROM_ZEROS`], or [`crate::PADDING`] to go on from the row before it.
pub const STATE_FROM: &str = "state_from";
/// Input `[tokens]`: the slot that takes the state after a row, or [`crate::PADDING`]. No slot is
/// written by one sequence and read by another in the same step.
pub const STATE_TO: &str = "state_to";
/// The value in [`STATE_FROM`] for a row that starts a sequence.
pub const FROM_ZEROS: u32 = crate::PADDING - 1;
/// Input `[tokens]`, which [`crate::Graph::with_routed_rows`] adds: the row whose experts each row
/// goes through. That is the row itself, unless it is padding.
pub const ROUTED_ROWS: &str = "routed_rows";
/// Output `[wanted, vocabulary]`.
pub const LOGITS: &str = "logits";

/// The element type and the dimensions of each layer's paged KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCacheShape {
    pub dtype: DType,
    pub page_size: usize,
    pub pages: usize,
    pub pages_per_sequence: usize,
}

/// A smaller KV cache, with a page table of its own, for sliding-window layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowPool {
    /// The widest window that it serves.
    pub window: usize,
    pub pages: usize,
}

/// One layer of the KV cache with this step's entries in it, and how rows attend to it.
#[derive(Clone, Copy, Debug)]
pub struct KvLayer {
    keys: Value,
    values: Value,
    paging: Paging,
    span_ends: Option<Value>,
    settings: Attention,
}

impl KvLayer {
    /// Attends to the layer with the queries `q [tokens, heads, head_dim]`.
    pub fn attend(&self, g: &Builder, q: Value, sinks: Option<Value>) -> Result<Value> {
        let qkv = [q, self.keys, self.values];
        match (self.span_ends, sinks) {
            (None, _) => g.paged_attention(qkv, self.paging, sinks, self.settings),
            (Some(ends), None) => g.span_attention(qkv, self.paging, ends, self.settings),
            (Some(_), Some(_)) => Err(Error::Input("two-way attention cannot have sinks".into())),
        }
    }
}

/// The inputs of one forward pass of a language model, and the shape of the state behind them.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub tokens: Value,
    pub slots: Value,
    pub wanted: Value,
    pub paging: Paging,
    pub cache: KvCacheShape,
    /// The pool for sliding-window layers. Without one they keep all their keys, as other layers
    /// do.
    pub window_pool: Option<WindowPool>,
    /// How many versions of each recurrent state there is room for.
    pub state_slots: usize,
    /// How the rows of images are treated. Without it, the graph takes only text.
    pub images: Option<ImageRows>,
}

impl Step {
    /// Adds the inputs that every language model has.
    pub fn declare(g: &Builder, cache: KvCacheShape) -> Result<Self> {
        let per_row = |name| g.input(name, DType::U32, dims![TOKENS]);
        let paging = Paging {
            positions: per_row(POSITIONS)?,
            sequences: per_row(SEQUENCES)?,
            pages: g.input(PAGES, DType::U32, dims![SEQUENCES, cache.pages_per_sequence])?,
            page_size: cache.page_size,
        };
        let wanted = g.input(WANTED, DType::U32, dims![WANTED])?;
        let tokens = per_row(TOKENS)?;
        let slots = per_row(SLOTS)?;
        Ok(Self {
            tokens,
            slots,
            wanted,
            paging,
            cache,
            window_pool: None,
            state_slots: 1,
            images: None,
        })
    }

    /// Stores `k` and `v` (`[tokens, kv_heads, head_dim]`) in a new layer of the KV cache, and
    /// attends to all that it holds.
    pub fn attend(
        &self,
        g: &Builder,
        [q, k, v]: [Value; 3],
        sinks: Option<Value>,
        settings: Attention,
    ) -> Result<Value> {
        self.store_kv(g, [k, v], settings)?.attend(g, q, sinks)
    }

    /// Stores `k` and `v` in a new layer of the KV cache, which several layers may then attend to.
    /// If they are the same value, as in latent attention, it is stored once.
    pub fn store_kv(
        &self,
        g: &Builder,
        [k, v]: [Value; 2],
        settings: Attention,
    ) -> Result<KvLayer> {
        let step = self.for_window(g, settings.reach())?;
        let keys = step.store(g, "keys", k)?;
        let values = if v == k { keys } else { step.store(g, "values", v)? };
        let span_ends = self.span_ends(g, &settings)?;
        Ok(KvLayer { keys, values, paging: step.paging, span_ends, settings })
    }

    /// Adds a layer to the KV cache, and writes `entries` to this step's slots in it.
    pub fn store(&self, g: &Builder, name: &str, entries: Value) -> Result<Value> {
        let ty = g.type_of(entries)?;
        let [_, Dim::Fixed(heads), Dim::Fixed(head_dim)] = ty.shape[..] else {
            return Err(Error::Input(format!("{name} must be [tokens, heads, D], found {ty}")));
        };
        let dtype = self.cache.dtype;
        let block = self.cache.dtype.block_len();
        if !head_dim.is_multiple_of(block) {
            return Err(Error::Input(format!(
                "kv {dtype} needs heads whose length divides by {block}, and this model's is \
                 {head_dim}; use f16"
            )));
        }
        let slots = self.cache.pages.saturating_mul(self.cache.page_size);
        let state = g.state(name, dtype, &[slots, heads, head_dim])?;
        g.scatter(state, entries, self.slots)
    }

    /// Returns the inputs [`STATE_FROM`] and [`STATE_TO`], declaring them at the first call.
    pub fn recurrence(&self, g: &Builder) -> Result<[Value; 2]> {
        Ok([shared_ids(g, STATE_FROM, dims![TOKENS])?, shared_ids(g, STATE_TO, dims![TOKENS])?])
    }

    /// Declares a recurrent state, each of whose slots has this shape.
    pub fn recurrent_state(&self, g: &Builder, name: &str, shape: &[usize]) -> Result<Value> {
        g.state(name, DType::F32, &[&[self.state_slots], shape].concat())
    }

    /// Returns the step as a layer with this window sees it: in the window pool, if that serves it.
    fn for_window(&self, g: &Builder, window: Option<usize>) -> Result<Self> {
        let serves = |pool: &WindowPool| window.is_some_and(|window| window <= pool.window);
        let Some(pool) = self.window_pool.filter(serves) else { return Ok(*self) };
        let pages = shared_ids(g, WINDOW_PAGES, dims![SEQUENCES, self.cache.pages_per_sequence])?;
        Ok(Self {
            slots: shared_ids(g, WINDOW_SLOTS, dims![TOKENS])?,
            paging: Paging { pages, ..self.paging },
            cache: KvCacheShape { pages: pool.pages, ..self.cache },
            ..*self
        })
    }
}

/// Returns an input that the first layer to need it declares, so that other models do not have it.
pub(super) fn shared_ids(g: &Builder, name: &str, shape: Vec<Dim>) -> Result<Value> {
    g.find_input(name).map_or_else(|| g.input(name, DType::U32, shape), Ok)
}
