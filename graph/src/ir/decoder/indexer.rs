//! Attention to the blocks of positions that an indexer selects from a language model's KV cache.

use super::step::Step;
use crate::{Builder, DType, Dim, Error, Node, Op, PagedBlocks, Result, Value};

/// A step's KV cache seen as blocks of consecutive positions, for layers with indexed attention.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    step: &'a Step,
    blocks: PagedBlocks,
}

impl<'a> Blocks<'a> {
    /// Divides the KV cache into blocks of `len` positions.
    pub fn new(step: &'a Step, len: usize) -> Result<Self> {
        let page_size = step.paging.page_size;
        if !page_size.is_multiple_of(len) {
            let message = format!("pages of {page_size} tokens do not hold whole blocks of {len}");
            return Err(Error::Input(message));
        }
        Ok(Self { step, blocks: PagedBlocks { len, page_size } })
    }

    /// Returns, for each row that completes a block, the RoPE rotations of the block's first
    /// position.
    pub fn rotations(&self, g: &Builder, frequencies: &[f64], scale: f32) -> Result<Value> {
        let len = self.blocks.len;
        let ids = g.apply(Op::BlockIds { len }, &[self.step.paging.positions])?;
        g.rotations(ids, &Vec::from_iter(frequencies.iter().map(|x| x * len as f64)), scale)
    }

    /// Stores `keys [tokens, 1, D]` in a new layer of the KV cache, and returns for each row the
    /// mean of its block so far. Keeping every key lets a block span steps, and a sequence be
    /// rewound to any position.
    pub fn mean(&self, g: &Builder, keys: Value) -> Result<Value> {
        let stored = Self::new(self.step, 1)?.store(g, "index_keys", keys)?;
        g.apply(Op::BlockMean { len: self.blocks.len }, &[stored, self.step.slots])
    }

    /// Stores `keys [tokens, 1, D]` of the rows that complete a block in a new layer of the KV
    /// cache, and returns the `count` blocks that score highest for each row's
    /// `q [tokens, heads, D]`.
    pub fn choose(&self, g: &Builder, q: Value, keys: Value, count: usize) -> Result<Value> {
        let blocks = self.blocks;
        let paging = self.step.paging;
        let stored = self.store(g, "block_keys", keys)?;
        let inputs = [q, stored, paging.positions, paging.sequences, paging.pages];
        g.apply(Op::TopBlocks { blocks, count }, &inputs)
    }

    /// Attends as [`Step::attend`] does, but only to the `chosen` blocks and the incomplete last
    /// one.
    pub fn attend(
        &self,
        g: &Builder,
        [q, k, v]: [Value; 3],
        chosen: Value,
        scale: f32,
    ) -> Result<Value> {
        let k = self.step.store(g, "keys", k)?;
        let v = self.step.store(g, "values", v)?;
        let paging = self.step.paging;
        let inputs = [q, k, v, paging.positions, paging.sequences, paging.pages, chosen];
        g.apply(Op::BlockAttention { blocks: self.blocks, scale }, &inputs)
    }

    /// Adds a layer to the KV cache with one entry for each block: that of the row that completes
    /// it.
    pub fn store(&self, g: &Builder, name: &str, entries: Value) -> Result<Value> {
        let ty = g.type_of(entries)?;
        let cache = self.step.cache;
        let [_, Dim::Fixed(1), Dim::Fixed(len)] = ty.shape[..] else {
            return Err(Error::Input(format!("{name} must be [tokens, 1, D], found {ty}")));
        };
        // Coarser keys would choose other blocks, to save a small part of the cache.
        let dtype = if cache.dtype == DType::F32 { DType::F32 } else { DType::F16 };
        let blocks = cache.pages.saturating_mul(cache.page_size / self.blocks.len);
        g.scatter(g.state(name, dtype, &[blocks, 1, len])?, entries, self.block_slots(g)?)
    }

    /// Returns, for each row that completes a block, the block's slot in such a layer. All layers
    /// share one node for this.
    fn block_slots(&self, g: &Builder) -> Result<Value> {
        let len = self.blocks.len;
        let slots = self.step.slots;
        let is_block_slots = |node: &Node| {
            matches!(node.op, Op::BlockIds { len: x } if x == len) && node.inputs == [slots]
        };
        match len {
            1 => Ok(slots),
            _ => g
                .find_latest(is_block_slots)
                .map_or_else(|| g.apply(Op::BlockIds { len }, &[slots]), Ok),
        }
    }
}
