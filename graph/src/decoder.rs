//! What a language model's graph and the engine that drives it agree on.
//!
//! There is one flat token axis. Each row carries its sequence and its position, so prefill,
//! decode and batches are the same graph at different sizes.

use crate::{Attention, Builder, DType, Dim, Error, Paging, Result, Value, dims};

/// The size for the rows of a step, and the input `[tokens]` with their token ids.
pub const TOKENS: &str = "tokens";
/// The size for the sequences in a step, and the input `[tokens]` with each row's sequence.
pub const SEQUENCES: &str = "sequences";
/// The size for the rows whose logits are wanted, and the input `[wanted]` that lists them.
pub const WANTED: &str = "wanted";
/// Input `[tokens]`: each row's position in its sequence, or [`crate::PADDING`].
pub const POSITIONS: &str = "positions";
/// Input `[tokens]`: where in the cache each row's key and value go, or [`crate::PADDING`].
pub const SLOTS: &str = "slots";
/// Input `[sequences, pages_per_sequence]`: the page table.
pub const PAGES: &str = "pages";
/// Output `[wanted, vocabulary]`.
pub const LOGITS: &str = "logits";

/// The paged KV cache of each layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    pub dtype: DType,
    pub page_size: usize,
    pub pages: usize,
    pub pages_per_sequence: usize,
}

/// The inputs of one step of a language model.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub tokens: Value,
    pub slots: Value,
    pub wanted: Value,
    pub paging: Paging,
    pub cache: CacheShape,
}

impl Step {
    pub fn declare(g: &Builder, cache: CacheShape) -> Result<Self> {
        let per_row = |name| g.input(name, DType::U32, dims![TOKENS]);
        let paging = Paging {
            positions: per_row(POSITIONS)?,
            sequences: per_row(SEQUENCES)?,
            pages: g.input(PAGES, DType::U32, dims![SEQUENCES, cache.pages_per_sequence])?,
            page_size: cache.page_size,
        };
        let wanted = g.input(WANTED, DType::U32, dims![WANTED])?;
        Ok(Self { tokens: per_row(TOKENS)?, slots: per_row(SLOTS)?, wanted, paging, cache })
    }

    /// Stores `k` and `v` (`[tokens, kv_heads, head_len]`) in a new layer of the cache, and
    /// attends to all that it holds.
    pub fn attend(
        &self,
        g: &Builder,
        [q, k, v]: [Value; 3],
        sinks: Option<Value>,
        settings: Attention,
    ) -> Result<Value> {
        let cached = [q, self.store(g, "keys", k)?, self.store(g, "values", v)?];
        g.paged_attention(cached, self.paging, sinks, settings)
    }

    /// A new layer of the cache, with `entries` in this step's slots.
    pub fn store(&self, g: &Builder, name: &str, entries: Value) -> Result<Value> {
        let ty = g.type_of(entries)?;
        let [_, Dim::Fixed(heads), Dim::Fixed(head_len)] = ty.shape[..] else {
            return Err(Error::Input(format!("{name} must be [tokens, heads, D], found {ty}")));
        };
        let slots = self.cache.pages.saturating_mul(self.cache.page_size);
        let state = g.state(name, self.cache.dtype, &[slots, heads, head_len])?;
        g.scatter(state, entries, self.slots)
    }
}
