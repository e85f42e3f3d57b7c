/// Pages or slots, each with a count of those who hold it.
pub(super) struct Pool {
    holders: Vec<u32>,
    free: Vec<u32>,
}

impl Pool {
    pub fn new(len: usize) -> Self {
        Self { holders: vec![0; len], free: (0..len as u32).rev().collect() }
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().map(|id| self.share(id))
    }

    pub fn share(&mut self, id: u32) -> u32 {
        self.holders[id as usize] += 1;
        id
    }

    pub fn release(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            self.holders[id as usize] -= 1;
            if self.holders[id as usize] == 0 {
                self.free.push(id);
            }
        }
    }

    pub fn is_shared(&self, id: u32) -> bool {
        self.holders[id as usize] > 1
    }

    /// Counts what sequences say that they hold, apart from the pool's own books, so that a leak
    /// shows as a sum that is short.
    pub fn usage(
        &self,
        running: impl Iterator<Item = u32>,
        kept: impl Iterator<Item = u32>,
    ) -> Usage {
        let mut seen = vec![false; self.holders.len()];
        let mut is_new = |id: &u32| !std::mem::replace(&mut seen[*id as usize], true);
        let in_use = running.filter(&mut is_new).count();
        let cached = kept.filter(&mut is_new).count();
        Usage { total: self.holders.len(), in_use, cached, free: self.free.len() }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub total: usize,
    pub in_use: usize,
    pub cached: usize,
    pub free: usize,
}
