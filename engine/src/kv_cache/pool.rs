//! Reference-counted ids of pages and of state slots.

/// The number of tokens in a page.
pub(crate) const PAGE_SIZE: usize = 64;

/// One of the three pools of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pool {
    Pages,
    Windows,
    States,
}

impl Pool {
    pub const ALL: [Self; 3] = [Self::Pages, Self::Windows, Self::States];

    /// Returns what one of its ids stands for.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pages => "page",
            Self::Windows => "window",
            Self::States => "state",
        }
    }
}

/// A number of page or slot ids, each with a reference count.
pub(super) struct IdPool {
    ref_counts: Vec<u32>,
    free: Vec<u32>,
    /// The most ids that it may grow to.
    most: usize,
}

impl IdPool {
    pub fn new(len: usize) -> Self {
        Self { ref_counts: vec![0; len], free: (0..len as u32).rev().collect(), most: len }
    }

    /// Returns how many ids it has now.
    pub fn len(&self) -> usize {
        self.ref_counts.len()
    }

    /// Returns how many ids have a reference.
    pub fn held(&self) -> usize {
        self.len() - self.free.len()
    }

    /// Keeps the ids below `len`, which must be at least [`Self::held`]. Returns each held id beyond
    /// them, with the free one that takes its references.
    pub fn resize(&mut self, len: usize) -> Vec<[u32; 2]> {
        let counts = &mut self.ref_counts;
        let beyond = (len..counts.len()).filter(|&id| counts[id] > 0);
        let vacant = (0..len).filter(|&id| counts[id] == 0);
        let moves = Vec::from_iter(beyond.zip(vacant).map(|(from, to)| [from as u32, to as u32]));
        moves.iter().for_each(|&[from, to]| counts.swap(from as usize, to as usize));
        counts.resize(len, 0);
        self.free = (0..len as u32).rev().filter(|&id| counts[id as usize] == 0).collect();
        moves
    }

    /// Returns a free id with one reference, if there is any.
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().map(|id| self.share(id))
    }

    /// Adds a reference to `id`, and returns it.
    pub fn share(&mut self, id: u32) -> u32 {
        self.ref_counts[id as usize] += 1;
        id
    }

    /// Drops one reference to each of `ids`, and frees those that have none left.
    pub fn release(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            self.ref_counts[id as usize] -= 1;
            if self.ref_counts[id as usize] == 0 {
                self.free.push(id);
            }
        }
    }

    pub fn is_shared(&self, id: u32) -> bool {
        self.ref_counts[id as usize] > 1
    }

    /// Counts the ids that running and cached sequences hold. It does not use the reference counts,
    /// so a leak shows as a sum that is short of the total.
    pub fn usage(
        &self,
        running: impl Iterator<Item = u32>,
        cached: impl Iterator<Item = u32>,
    ) -> PoolUsage {
        let mut seen = vec![false; self.ref_counts.len()];
        let mut is_new = |id: &u32| !std::mem::replace(&mut seen[*id as usize], true);
        let in_use = running.filter(&mut is_new).count();
        let cached = cached.filter(&mut is_new).count();
        PoolUsage { total: self.most, in_use, cached, free: self.most - self.held() }
    }
}

/// How many ids of a pool are held by running sequences, held only by cached ones, and free.
#[derive(Clone, Copy)]
pub(crate) struct PoolUsage {
    pub total: usize,
    pub in_use: usize,
    pub cached: usize,
    pub free: usize,
}
