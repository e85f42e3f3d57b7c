//! Gives pages and state slots to the running sequences, and maps each row of a step to them.

use std::collections::VecDeque;

use strata_core::PADDING;
use strata_core::decoder::{FROM_ZEROS, KvCacheShape, WindowPool};

use super::pool::{IdPool, PAGE_SIZE};
use super::prompt_cache::PromptCache;
use super::restore::Restore;
use super::sequence::{KvPools, KvSequence, StateCheckpoint};
use crate::{Error, Result};

/// The host's record of which KV pages and state slots each sequence holds. The keys, values and
/// states themselves are on the device.
pub(crate) struct KvCache {
    pub(super) pools: KvPools,
    pub(super) pages_per_sequence: usize,
    /// The numbers of pages that the main pool may have, in rising order.
    pub(super) sizes: Vec<usize>,
    /// For how many steps in a row a smaller size would have done.
    pub(super) oversized_steps: usize,
    /// The sequence in each row of the page tables.
    pub(super) running: Vec<KvSequence>,
    /// Sequences that have ended, kept for prefix reuse until their room is needed. The least
    /// recently used is first.
    pub(super) cached: VecDeque<KvSequence>,
    /// The page ids, as `[sequences, pages_per_sequence]`. Entries beyond a sequence's own pages
    /// mean nothing.
    pub page_table: Vec<u32>,
    /// The same for the pool of sliding-window layers. It is empty if there is no such pool.
    pub window_page_table: Vec<u32>,
    /// Where evicted sequences go, if anywhere.
    pub prompt_cache: Option<PromptCache>,
    /// The sequence that is on its way back from the prompt cache.
    pub(super) restore: Option<Restore>,
    /// A failure of the device during an eviction, which has not been reported yet.
    pub(super) offload_failure: Option<Error>,
}

/// Where each row of a step reads and writes. A list stays empty if the model has no use for it.
#[derive(Default)]
pub(crate) struct SlotMapping {
    pub positions: Vec<u32>,
    pub sequences: Vec<u32>,
    /// The KV slot that each row writes.
    pub slots: Vec<u32>,
    pub window_slots: Vec<u32>,
    /// The slot from which a row loads its recurrent state, or padding.
    pub from: Vec<u32>,
    /// The slot in which a row stores its recurrent state, or padding.
    pub to: Vec<u32>,
}

impl KvCache {
    pub fn new(
        shape: KvCacheShape,
        sequences: usize,
        window_pool: Option<WindowPool>,
        state_slots: usize,
    ) -> Self {
        let pages_per_sequence = shape.pages_per_sequence;
        let page_table = vec![0; sequences * pages_per_sequence];
        Self {
            pools: KvPools {
                pages: IdPool::new(shape.pages),
                windows: IdPool::new(window_pool.map_or(0, |pool| pool.pages)),
                states: IdPool::new(state_slots),
                window: window_pool.map(|pool| pool.window),
                is_recurrent: state_slots > 0,
            },
            pages_per_sequence,
            sizes: vec![shape.pages],
            oversized_steps: 0,
            running: (0..sequences).map(|_| KvSequence::default()).collect(),
            cached: VecDeque::new(),
            window_page_table: window_pool.map_or_else(Vec::new, |_| page_table.clone()),
            page_table,
            prompt_cache: None,
            restore: None,
            offload_failure: None,
        }
    }

    /// Returns the number of positions that a sequence holds, those of queued steps included.
    pub fn len(&self, sequence: usize) -> usize {
        self.running[sequence].len
    }

    /// Returns the leading tokens of a sequence that the host has seen.
    pub fn tokens(&self, sequence: usize) -> &[u32] {
        &self.running[sequence].tokens
    }

    /// Records a sampled token, if a step that was queued ahead has taken it in on the device.
    pub fn record_fed_token(&mut self, sequence: usize, token: u32) {
        let own = &mut self.running[sequence];
        own.tokens.extend((own.tokens.len() < own.len).then_some(token));
    }

    /// Takes the pages and slots that `count` more positions need, evicting cached sequences if
    /// necessary. Returns false if running sequences hold too much.
    pub fn make_room(&mut self, sequence: usize, count: usize) -> bool {
        let end = self.len(sequence) + count;
        self.take_pages(sequence, end)
            && self.take_window(sequence, end)
            && self.take_states(sequence, end)
    }

    /// Makes room for one token and `count` drafts, with a checkpoint before each draft so that it
    /// can be rejected. Returns false if there is no room for all of that.
    pub fn make_room_for_drafts(&mut self, sequence: usize, count: usize) -> bool {
        let len = self.len(sequence);
        self.plan_checkpoints_at(sequence, len + 1..=len + count);
        let planned = self.running[sequence].planned.len();
        let has_room = self.make_room(sequence, count + 1);
        let own = &mut self.running[sequence];
        let states = &mut self.pools.states;
        if has_room && own.planned.len() == planned {
            return true;
        }
        states.release(own.planned.drain(..).filter_map(|checkpoint| checkpoint.state));
        false
    }

    /// Appends positions for which room has been made, and adds their rows to `mapping`. `tokens`
    /// is `None` for a single token that is fed on the device.
    pub fn extend(&mut self, sequence: usize, tokens: Option<&[u32]>, mapping: &mut SlotMapping) {
        let start = self.len(sequence);
        let count = tokens.map_or(1, <[u32]>::len);
        let end = start + count;
        self.locate(sequence, start..end, mapping);
        let own = &mut self.running[sequence];
        let pools = &mut self.pools;
        if own.tokens.len() == start {
            own.tokens.extend(tokens.unwrap_or_default());
        }
        own.checkpoints.extend(own.planned.extract_if(.., |checkpoint| checkpoint.len < end));
        if pools.is_recurrent {
            let first = mapping.from.len() - count;
            mapping.from[first] = own.state.unwrap_or(FROM_ZEROS);
            if let Some(next) = own.next_state.take() {
                pools.states.release(own.state.replace(next));
            }
            let last = StateCheckpoint { len: end, state: own.state };
            for checkpoint in
                own.checkpoints.iter().filter(|checkpoint| checkpoint.len > start).chain([&last])
            {
                mapping.to[first + checkpoint.len - start - 1] =
                    checkpoint.state.unwrap_or(PADDING);
            }
        }
        own.len = end;
        if let Some(checkpoint) =
            own.planned.extract_if(.., |checkpoint| checkpoint.len == end).last()
        {
            pools.states.release(checkpoint.state);
            own.checkpoint(pools);
        }
        own.trim_window(pools);
    }

    /// Adds rows to `mapping` for positions that have their pages. They touch no recurrent state.
    pub fn locate(
        &self,
        sequence: usize,
        positions: std::ops::Range<usize>,
        mapping: &mut SlotMapping,
    ) {
        for position in positions {
            let entry = sequence * self.pages_per_sequence + position / PAGE_SIZE;
            let slot = |page: &u32| page * PAGE_SIZE as u32 + (position % PAGE_SIZE) as u32;
            mapping.positions.push(position as u32);
            mapping.sequences.push(sequence as u32);
            mapping.slots.push(slot(&self.page_table[entry]));
            mapping.window_slots.extend(self.window_page_table.get(entry).map(slot));
        }
        if self.pools.is_recurrent {
            mapping.from.resize(mapping.positions.len(), PADDING);
            mapping.to.resize(mapping.positions.len(), PADDING);
        }
    }

    /// Saves a checkpoint at the sequence's present length.
    pub fn checkpoint(&mut self, sequence: usize) {
        self.running[sequence].checkpoint(&mut self.pools);
    }

    /// Plans checkpoints at these rising lengths. The steps that pass them save the state.
    pub(super) fn plan_checkpoints_at(
        &mut self,
        sequence: usize,
        lens: impl IntoIterator<Item = usize>,
    ) {
        let own = &mut self.running[sequence];
        if self.pools.is_recurrent || self.pools.window.is_some() {
            for len in lens {
                if len > own.planned.last().map_or(own.len, |checkpoint| checkpoint.len) {
                    own.planned.push(StateCheckpoint { len, state: None });
                }
            }
        }
    }

    /// Keeps the first `len` positions, or refuses if the sequence cannot resume from there.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        let own = &mut self.running[sequence];
        let len = len.min(own.len);
        if !own.can_resume(&self.pools, len) {
            return Err(Error::Input(format!(
                "sequence {sequence} cannot go back to {len} tokens: its recurrent state or its \
                 window was not marked there"
            )));
        }
        own.truncate(&mut self.pools, len);
        Ok(())
    }

    /// Ends the verification of drafts that began at `start`, and keeps the first `len` positions.
    pub fn commit(&mut self, sequence: usize, start: usize, len: usize) -> Result<()> {
        self.truncate(sequence, len)?;
        self.running[sequence].drop_checkpoints(&mut self.pools, |saved| saved > start);
        Ok(())
    }

    /// Empties a sequence, and keeps nothing of it for reuse.
    pub fn clear(&mut self, sequence: usize) {
        self.running[sequence].truncate(&mut self.pools, 0);
    }

    /// Takes the main pool's pages for `len` positions. Returns false if there are too few.
    pub fn take_pages(&mut self, sequence: usize, len: usize) -> bool {
        for page in self.running[sequence].pages.len()..len.div_ceil(PAGE_SIZE) {
            let Some(id) = self.take(|pools| &mut pools.pages, Self::free_a_page) else {
                return false;
            };
            self.running[sequence].pages.push(id);
            self.page_table[sequence * self.pages_per_sequence + page] = id;
        }
        true
    }

    /// Takes the window pool's pages for the positions up to `len`.
    fn take_window(&mut self, sequence: usize, len: usize) -> bool {
        for page in self.len(sequence) / PAGE_SIZE..len.div_ceil(PAGE_SIZE) {
            if self.pools.window.is_some() && !self.running[sequence].window.contains_key(&page) {
                let Some(id) = self.take(|pools| &mut pools.windows, Self::evict) else {
                    return false;
                };
                self.running[sequence].window.insert(page, id);
                self.window_page_table[sequence * self.pages_per_sequence + page] = id;
            }
        }
        true
    }

    /// Takes a state slot that the sequence may write, and one for each checkpoint planned before
    /// `len`.
    fn take_states(&mut self, sequence: usize, len: usize) -> bool {
        if !self.pools.is_recurrent {
            return true;
        }
        loop {
            let own = &mut self.running[sequence];
            let states = &mut self.pools.states;
            if own.next_state.is_some() || own.state.is_some_and(|id| !states.is_shared(id)) {
                break;
            }
            own.next_state = states.take();
            if own.next_state.is_none() && !self.evict() {
                return false;
            }
        }
        // A planned checkpoint for which no slot is left is dropped.
        let mut planned = std::mem::take(&mut self.running[sequence].planned);
        planned.retain_mut(|checkpoint| {
            if checkpoint.len < len && checkpoint.state.is_none() {
                checkpoint.state = self.take(|pools| &mut pools.states, Self::evict);
            }
            checkpoint.len >= len || checkpoint.state.is_some()
        });
        self.running[sequence].planned = planned;
        true
    }

    /// Takes an id from `pool`, and calls `evict` until one is free or nothing is left to evict.
    pub(super) fn take(
        &mut self,
        pool: fn(&mut KvPools) -> &mut IdPool,
        evict: fn(&mut Self) -> bool,
    ) -> Option<u32> {
        loop {
            let id = pool(&mut self.pools).take();
            if id.is_some() || !evict(self) {
                return id;
            }
        }
    }
}
