//! What one sequence holds of the KV cache, and the lengths to which it can go back.

use std::collections::BTreeMap;
use std::ops::Range;

use super::offload::OffloadProgress;
use super::pool::{IdPool, PAGE_SIZE};

/// The pools from which all sequences take their pages and state slots.
pub(super) struct KvPools {
    pub pages: IdPool,
    pub windows: IdPool,
    pub states: IdPool,
    /// How many keys the layers in `windows` see.
    pub window: Option<usize>,
    pub is_recurrent: bool,
}

impl KvPools {
    /// Returns the pages with the earlier keys that a sliding-window layer sees from position
    /// `len`.
    pub fn window_pages(&self, len: usize) -> Range<usize> {
        let first = |window| (len + 1).saturating_sub(window) / PAGE_SIZE;
        self.window.map_or(0..0, |window| first(window)..len.div_ceil(PAGE_SIZE))
    }
}

/// A length at which a sequence keeps its recurrent state and its window, so that it can go back
/// there.
#[derive(Clone, Copy)]
pub(super) struct StateCheckpoint {
    pub len: usize,
    pub state: Option<u32>,
}

/// The tokens of one sequence, and the pages and slots that hold their keys, values and state.
#[derive(Default)]
pub(super) struct KvSequence {
    pub len: usize,
    /// The tokens that the host has seen. There are fewer than `len` while some have only been fed
    /// on the device.
    pub tokens: Vec<u32>,
    /// Its pages in order, which may be more than `len` needs. Only full pages are shared.
    pub pages: Vec<u32>,
    /// Pages of the window pool, by their place in the page table.
    pub window: BTreeMap<usize, u32>,
    /// The slot with the state after `len` tokens. It is never written while it is shared.
    pub state: Option<u32>,
    /// Where the next step puts the state, if not in the same slot.
    pub next_state: Option<u32>,
    /// The saved checkpoints, by rising length.
    pub checkpoints: Vec<StateCheckpoint>,
    /// The checkpoints that coming steps are to save.
    pub planned: Vec<StateCheckpoint>,
    /// What the prompt cache has of it, while it is cached.
    pub offload: Option<OffloadProgress>,
}

impl KvSequence {
    /// Returns every state slot that it holds.
    pub fn states(&self) -> impl Iterator<Item = u32> {
        let saved =
            self.checkpoints.iter().chain(&self.planned).filter_map(|checkpoint| checkpoint.state);
        saved.chain(self.state).chain(self.next_state)
    }

    /// Returns how many leading tokens it has in common with `tokens`.
    pub fn common_prefix(&self, tokens: &[u32]) -> usize {
        self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }

    /// Returns whether it still has the recurrent state and the window for length `len`.
    pub fn can_resume(&self, pools: &KvPools, len: usize) -> bool {
        let has_state = !pools.is_recurrent || len == 0 || self.state_at(len).is_some();
        has_state && pools.window_pages(len).all(|page| self.window.contains_key(&page))
    }

    /// Returns the greatest length, up to `most` and a multiple of `unit`, from which it can
    /// resume.
    pub fn resume_point(&self, pools: &KvPools, most: usize, unit: usize) -> usize {
        let lens = self
            .checkpoints
            .iter()
            .map(|checkpoint| checkpoint.len)
            .chain([most.min(self.len) / unit * unit]);
        let suits = |&len: &usize| len <= most && len % unit == 0 && self.can_resume(pools, len);
        lens.filter(suits).max().unwrap_or(0)
    }

    /// Returns a sequence that shares the first `len` tokens, which must be whole pages.
    pub fn fork(&self, pools: &mut KvPools, len: usize) -> Self {
        let pages = self.pages[..len / PAGE_SIZE].iter().map(|&id| pools.pages.share(id)).collect();
        let window = self.window.range(pools.window_pages(len));
        let mut fork = Self {
            len,
            tokens: self.tokens[..len].to_vec(),
            pages,
            window: window.map(|(&page, &id)| (page, pools.windows.share(id))).collect(),
            state: self.state_at(len).map(|id| pools.states.share(id)),
            ..Self::default()
        };
        // What two requests share, a third is likely to share too.
        fork.checkpoint(pools);
        fork
    }

    /// Saves a checkpoint at its present length, if the model needs checkpoints.
    pub fn checkpoint(&mut self, pools: &mut KvPools) {
        let is_needed = pools.is_recurrent || pools.window.is_some();
        if is_needed && self.len > self.checkpoints.last().map_or(0, |checkpoint| checkpoint.len) {
            let state = self.state.map(|id| pools.states.share(id));
            self.checkpoints.push(StateCheckpoint { len: self.len, state });
        }
    }

    /// Releases the checkpoints for whose length `is_dropped` is true.
    pub fn drop_checkpoints(&mut self, pools: &mut KvPools, is_dropped: impl Fn(usize) -> bool) {
        let dropped = self.checkpoints.extract_if(.., |checkpoint| is_dropped(checkpoint.len));
        pools.states.release(dropped.filter_map(|checkpoint| checkpoint.state));
        self.trim_window(pools);
    }

    /// Keeps the first `len` positions, from which it must be able to resume. What the others wrote
    /// stays on the device, where no row reads it before writing its own.
    pub fn truncate(&mut self, pools: &mut KvPools, len: usize) {
        let state = self.state_at(len).map(|id| pools.states.share(id));
        let unused = self.planned.drain(..).filter_map(|checkpoint| checkpoint.state);
        pools.states.release(unused.chain(self.state).chain(self.next_state.take()));
        pools.pages.release(self.pages.drain(len.div_ceil(PAGE_SIZE)..).rev());
        self.tokens.truncate(len);
        self.len = len;
        self.state = state;
        self.drop_checkpoints(pools, |saved| saved > len);
    }

    /// Releases the window pages that neither a coming row nor a checkpoint can see.
    pub fn trim_window(&mut self, pools: &mut KvPools) {
        let coming = pools.window_pages(self.len).start..self.pages.len();
        self.window.retain(|page, &mut id| {
            let is_saved = || {
                self.checkpoints
                    .iter()
                    .any(|checkpoint| pools.window_pages(checkpoint.len).contains(page))
            };
            let is_seen = coming.contains(page) || is_saved();
            pools.windows.release((!is_seen).then_some(id));
            is_seen
        });
    }

    fn state_at(&self, len: usize) -> Option<u32> {
        let saved = || self.checkpoints.iter().find(|checkpoint| checkpoint.len == len)?.state;
        if len == self.len { self.state } else { saved() }
    }
}
