//! Names each block after the model and all the tokens that it depends on.

use std::fmt;
use std::ops::RangeInclusive;

use sha2::{Digest as _, Sha256};

use crate::kv_cache::pool::{PAGE_SIZE, Pool};

/// The first half of a SHA-256. Clients choose the tokens, so a weaker hash would let one of them
/// plant a block under the name of another's.
pub(crate) type Digest = u128;

/// The name of a block: one page, or one slot of recurrent state, over all layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockKey {
    /// The digest of the model and of the whole pages up to `end`.
    pub pages: Digest,
    /// The length of the sequence at the block's end.
    pub end: usize,
    /// The digest of the tokens after the last whole page, or 0 if there are none.
    pub tail: Digest,
    pub pool: Pool,
}

impl BlockKey {
    /// Returns the range of all keys that end with these whole pages, or within the next page.
    pub fn all_after(pages: Digest) -> RangeInclusive<Self> {
        let first = Self { pages, end: 0, tail: 0, pool: Pool::Pages };
        first..=Self { end: usize::MAX, ..first }
    }

    /// Reads a key as it is displayed.
    pub fn parse(text: &str) -> Option<Self> {
        let [pages, end, tail, pool] = Vec::from_iter(text.split('-'))[..] else { return None };
        let key = Self {
            pages: Digest::from_str_radix(pages, 16).ok()?,
            end: end.parse().ok()?,
            tail: Digest::from_str_radix(tail, 16).ok()?,
            pool: Pool::ALL.into_iter().find(|known| known.name() == pool)?,
        };
        (key.to_string() == text).then_some(key)
    }
}

impl fmt::Display for BlockKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}-{}-{:x}-{}", self.pages, self.end, self.tail, self.pool.name())
    }
}

/// The digests of a sequence's prefixes, from which the keys of its blocks follow.
pub(crate) struct HashChain<'a> {
    tokens: &'a [u32],
    /// The digest after each number of whole pages, from none on.
    pub pages: Vec<Digest>,
}

impl<'a> HashChain<'a> {
    pub fn new(model: Digest, tokens: &'a [u32]) -> Self {
        let mut pages = vec![model];
        for page in tokens.chunks(PAGE_SIZE).take(tokens.len() / PAGE_SIZE) {
            pages.push(link(pages[pages.len() - 1], page));
        }
        Self { tokens, pages }
    }

    /// Returns the key of the block of `pool` that ends after `end` tokens.
    pub fn key(&self, pool: Pool, end: usize) -> BlockKey {
        let pages = self.pages[end / PAGE_SIZE];
        let rest = &self.tokens[end - end % PAGE_SIZE..end];
        BlockKey { pages, end, tail: if rest.is_empty() { 0 } else { link(pages, rest) }, pool }
    }

    /// Returns the key of a page of a sequence of `len` tokens, which may end within that page.
    pub fn page_key(&self, pool: Pool, page: usize, len: usize) -> BlockKey {
        self.key(pool, len.min((page + 1) * PAGE_SIZE))
    }
}

fn link(before: Digest, tokens: &[u32]) -> Digest {
    let mut hasher = Sha256::new();
    hasher.update(before.to_le_bytes());
    hasher.update(bytemuck::cast_slice::<u32, u8>(tokens));
    finish(hasher)
}

pub(super) fn finish(hasher: Sha256) -> Digest {
    bytemuck::pod_read_unaligned(&hasher.finalize()[..size_of::<Digest>()])
}
