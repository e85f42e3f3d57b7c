//! A set of blocks within a size limit, from which the least recently used leave first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use super::key::{BlockKey, Digest};

/// Returns the time of day, by a clock that never goes back while the process runs.
pub(crate) fn now() -> SystemTime {
    static START: LazyLock<(SystemTime, Instant)> =
        LazyLock::new(|| (SystemTime::now(), Instant::now()));
    START.0 + START.1.elapsed()
}

/// A block's place in the order of eviction. A sequence loses its end first, because a block is of
/// no use without those before it.
type Rank = (SystemTime, Reverse<usize>, BlockKey);

fn rank(key: BlockKey, used_at: SystemTime) -> Rank {
    (used_at, Reverse(key.end), key)
}

struct Entry<T> {
    value: T,
    bytes: u64,
    used_at: SystemTime,
}

/// The blocks of one tier, each with a value, a size and the time of its last use.
pub(super) struct Lru<T> {
    entries: BTreeMap<BlockKey, Entry<T>>,
    order: BTreeSet<Rank>,
    pub bytes: u64,
    pub limit: u64,
}

impl<T> Lru<T> {
    pub fn new(limit: u64) -> Self {
        Self { entries: BTreeMap::new(), order: BTreeSet::new(), bytes: 0, limit }
    }

    pub fn get(&self, key: &BlockKey) -> Option<&T> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    /// Returns the keys in [`BlockKey::all_after`].
    pub fn keys_after(&self, pages: Digest) -> impl Iterator<Item = BlockKey> {
        self.entries.range(BlockKey::all_after(pages)).map(|(&key, _)| key)
    }

    /// Adds a block, whether or not there is room for it.
    pub fn insert(&mut self, key: BlockKey, value: T, bytes: u64, used_at: SystemTime) {
        self.remove(&key);
        self.entries.insert(key, Entry { value, bytes, used_at });
        self.order.insert(rank(key, used_at));
        self.bytes += bytes;
    }

    pub fn remove(&mut self, key: &BlockKey) {
        if let Some(entry) = self.entries.remove(key) {
            self.order.remove(&rank(*key, entry.used_at));
            self.bytes -= entry.bytes;
        }
    }

    /// Records a use of a block. Returns false if it is absent, or has been used since.
    pub fn touch(&mut self, key: BlockKey, used_at: SystemTime) -> bool {
        let entry = self.entries.get_mut(&key).filter(|entry| entry.used_at < used_at);
        let Some(entry) = entry else { return false };
        self.order.remove(&rank(key, entry.used_at));
        self.order.insert(rank(key, used_at));
        entry.used_at = used_at;
        true
    }

    /// Returns the blocks that have to go for a new one to fit, or `None` if that would take one
    /// that ranks above it. Only blocks for which `may_evict` is true are chosen.
    pub fn victims(
        &self,
        key: BlockKey,
        bytes: u64,
        used_at: SystemTime,
        may_evict: impl Fn(&T) -> bool,
    ) -> Option<Vec<BlockKey>> {
        let older = self.order.range(..rank(key, used_at)).map(|rank| rank.2);
        self.choose(older.filter(|key| may_evict(&self.entries[key].value)), bytes)
    }

    /// Returns the blocks that have to go for the rest to be within the limit.
    pub fn excess(&self) -> Vec<BlockKey> {
        self.choose(self.order.iter().map(|rank| rank.2), 0).unwrap_or_default()
    }

    /// Takes from `candidates` until `room` bytes would be free.
    fn choose(
        &self,
        mut candidates: impl Iterator<Item = BlockKey>,
        room: u64,
    ) -> Option<Vec<BlockKey>> {
        let mut total = self.bytes + room;
        let mut chosen = Vec::new();
        while total > self.limit {
            let key = candidates.next()?;
            total -= self.entries[&key].bytes;
            chosen.push(key);
        }
        Some(chosen)
    }
}
