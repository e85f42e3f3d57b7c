//! What one sequence holds of the cache, and the lengths to which it can go back.

use std::collections::BTreeMap;
use std::ops::Range;

use super::PAGE_SIZE;
use super::pool::Pool;

pub(super) struct Pools {
    pub pages: Pool,
    pub windows: Pool,
    pub states: Pool,
    /// How many keys the layers in `windows` see.
    pub window: Option<usize>,
    pub is_recurrent: bool,
}

impl Pools {
    /// The pages with the earlier keys that a windowed layer sees from position `len`.
    fn reach(&self, len: usize) -> Range<usize> {
        let first = |window| (len + 1).saturating_sub(window) / PAGE_SIZE;
        self.window.map_or(0..0, |window| first(window)..len.div_ceil(PAGE_SIZE))
    }
}

/// A length at which a sequence keeps its recurrent state and its window.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub len: usize,
    pub state: Option<u32>,
}

#[derive(Default)]
pub(super) struct Sequence {
    pub len: usize,
    /// Fewer than `len` while some have been fed on the device, unseen.
    pub tokens: Vec<u32>,
    /// There may be more than `len` needs. Only pages that are full are shared.
    pub pages: Vec<u32>,
    /// Pages of the window pool, by their place in the page table.
    pub window: BTreeMap<usize, u32>,
    /// The slot with the state after `len` tokens. It is never written while it is shared.
    pub state: Option<u32>,
    /// Where the next step puts the state, if not in the same slot.
    pub next_state: Option<u32>,
    /// In rising order.
    pub marks: Vec<Mark>,
    /// The marks that coming steps are to make.
    pub due: Vec<Mark>,
}

impl Sequence {
    pub fn states(&self) -> impl Iterator<Item = u32> {
        let marked = self.marks.iter().chain(&self.due).filter_map(|mark| mark.state);
        marked.chain(self.state).chain(self.next_state)
    }

    /// How many leading tokens it has in common with `tokens`.
    pub fn shares(&self, tokens: &[u32]) -> usize {
        self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }

    pub fn can_resume(&self, pools: &Pools, len: usize) -> bool {
        let has_state = !pools.is_recurrent || len == 0 || self.state_at(len).is_some();
        has_state && pools.reach(len).all(|page| self.window.contains_key(&page))
    }

    /// The greatest length, up to `most` and a multiple of `unit`, from which it can go on.
    pub fn latest_stop(&self, pools: &Pools, most: usize, unit: usize) -> usize {
        let lens = self.marks.iter().map(|mark| mark.len).chain([most.min(self.len) / unit * unit]);
        let suits = |&len: &usize| len <= most && len % unit == 0 && self.can_resume(pools, len);
        lens.filter(suits).max().unwrap_or(0)
    }

    /// A sequence that shares the first `len` tokens, which are whole pages.
    pub fn fork(&self, pools: &mut Pools, len: usize) -> Self {
        let pages = self.pages[..len / PAGE_SIZE].iter().map(|&id| pools.pages.share(id)).collect();
        let window = self.window.range(pools.reach(len));
        let mut fork = Self {
            len,
            tokens: self.tokens[..len].to_vec(),
            pages,
            window: window.map(|(&page, &id)| (page, pools.windows.share(id))).collect(),
            state: self.state_at(len).map(|id| pools.states.share(id)),
            ..Self::default()
        };
        // What two requests share, a third is likely to share too.
        fork.mark(pools);
        fork
    }

    pub fn mark(&mut self, pools: &mut Pools) {
        let is_needed = pools.is_recurrent || pools.window.is_some();
        if is_needed && self.len > self.marks.last().map_or(0, |mark| mark.len) {
            let state = self.state.map(|id| pools.states.share(id));
            self.marks.push(Mark { len: self.len, state });
        }
    }

    pub fn unmark(&mut self, pools: &mut Pools, is_dropped: impl Fn(usize) -> bool) {
        let dropped = self.marks.extract_if(.., |mark| is_dropped(mark.len));
        pools.states.release(dropped.filter_map(|mark| mark.state));
        self.trim_window(pools);
    }

    /// Keeps the first `len` positions, from which it must be able to resume. What the others
    /// wrote stays in the cache, where no row sees it before writing its own.
    pub fn truncate(&mut self, pools: &mut Pools, len: usize) {
        let state = self.state_at(len).map(|id| pools.states.share(id));
        let unused = self.due.drain(..).filter_map(|mark| mark.state);
        pools.states.release(unused.chain(self.state).chain(self.next_state.take()));
        pools.pages.release(self.pages.drain(len.div_ceil(PAGE_SIZE)..).rev());
        self.tokens.truncate(len);
        (self.len, self.state) = (len, state);
        self.unmark(pools, |marked| marked > len);
    }

    /// Gives back the window's pages that neither a coming row nor a mark can see.
    pub fn trim_window(&mut self, pools: &mut Pools) {
        let coming = pools.reach(self.len).start..self.pages.len();
        self.window.retain(|page, &mut id| {
            let is_marked = || self.marks.iter().any(|mark| pools.reach(mark.len).contains(page));
            let is_seen = coming.contains(page) || is_marked();
            pools.windows.release((!is_seen).then_some(id));
            is_seen
        });
    }

    fn state_at(&self, len: usize) -> Option<u32> {
        let marked = || self.marks.iter().find(|mark| mark.len == len)?.state;
        if len == self.len { self.state } else { marked() }
    }
}
