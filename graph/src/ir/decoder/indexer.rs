//! Attention to the blocks of positions that an indexer chooses, in a language model's cache.

use super::step::Step;
use crate::{Builder, DType, Dim, Error, Node, Op, PagedBlocks, Result, Value};

/// What all indexed layers of a step share.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    step: &'a Step,
    blocks: PagedBlocks,
}

impl<'a> Blocks<'a> {
    /// Blocks of `len` positions.
    pub fn new(step: &'a Step, len: usize) -> Result<Self> {
        let page_size = step.paging.page_size;
        if !page_size.is_multiple_of(len) {
            let message = format!("pages of {page_size} tokens do not hold whole blocks of {len}");
            return Err(Error::Input(message));
        }
        Ok(Self { step, blocks: PagedBlocks { len, page_size } })
    }

    /// For a row that completes a block, the rotations of the block's first position.
    pub fn rotations(&self, g: &Builder, frequencies: &[f64], scale: f32) -> Result<Value> {
        let len = self.blocks.len;
        let ids = g.apply(Op::BlockIds { len }, &[self.step.paging.positions])?;
        g.rotations(ids, &Vec::from_iter(frequencies.iter().map(|x| x * len as f64)), scale)
    }

    /// Keeps `keys [tokens, 1, D]` in a new layer of the cache, and gives each row the mean of its
    /// block so far. So a block may be spread over steps, and any position can be gone back to.
    pub fn mean(&self, g: &Builder, keys: Value) -> Result<Value> {
        let kept = Self::new(self.step, 1)?.store(g, "index_keys", keys)?;
        g.apply(Op::BlockMean { len: self.blocks.len }, &[kept, self.step.slots])
    }

    /// Keeps `keys [tokens, 1, D]` of the rows that complete a block in a new layer of the cache,
    /// and gives the `count` blocks that suit each row's `q [tokens, heads, D]` best.
    pub fn choose(&self, g: &Builder, q: Value, keys: Value, count: usize) -> Result<Value> {
        let (blocks, paging) = (self.blocks, self.step.paging);
        let kept = self.store(g, "block_keys", keys)?;
        let inputs = [q, kept, paging.positions, paging.sequences, paging.pages];
        g.apply(Op::TopBlocks { blocks, count }, &inputs)
    }

    /// As [`Step::attend`], to the `chosen` blocks and the one that is not whole yet.
    pub fn attend(
        &self,
        g: &Builder,
        [q, k, v]: [Value; 3],
        chosen: Value,
        scale: f32,
    ) -> Result<Value> {
        let (k, v) = (self.step.store(g, "keys", k)?, self.step.store(g, "values", v)?);
        let paging = self.step.paging;
        let inputs = [q, k, v, paging.positions, paging.sequences, paging.pages, chosen];
        g.apply(Op::BlockAttention { blocks: self.blocks, scale }, &inputs)
    }

    /// A new layer of the cache with an entry for each block: that of the row that completes it.
    pub fn store(&self, g: &Builder, name: &str, entries: Value) -> Result<Value> {
        let (ty, cache) = (g.type_of(entries)?, self.step.cache);
        let [_, Dim::Fixed(1), Dim::Fixed(len)] = ty.shape[..] else {
            return Err(Error::Input(format!("{name} must be [tokens, 1, D], found {ty}")));
        };
        // Coarser keys would choose other blocks, to save a small part of the cache.
        let dtype = if cache.dtype == DType::F32 { DType::F32 } else { DType::F16 };
        let blocks = cache.pages.saturating_mul(cache.page_size / self.blocks.len);
        g.scatter(g.state(name, dtype, &[blocks, 1, len])?, entries, self.places(g)?)
    }

    /// For a row that completes a block, the block's entry in a cache of blocks. The first layer to
    /// need these adds them.
    fn places(&self, g: &Builder) -> Result<Value> {
        let (len, slots) = (self.blocks.len, self.step.slots);
        let are_they = |node: &Node| {
            matches!(node.op, Op::BlockIds { len: x } if x == len) && node.inputs == [slots]
        };
        match len {
            1 => Ok(slots),
            _ => {
                g.find_latest(are_they).map_or_else(|| g.apply(Op::BlockIds { len }, &[slots]), Ok)
            }
        }
    }
}
