//! Which pages of keys and values, and which slots of recurrent state, belong to which sequence.
//!
//! The device runs steps in order, so what a queued step still reads can be given away at once.

mod pool;
mod reuse;
mod sequence;

use std::collections::VecDeque;

use strata_core::PADDING;
use strata_core::decoder::FROM_ZEROS;

use crate::{Error, Layout, Result};
use pool::Pool;
use sequence::{Mark, Pools, Sequence};

pub(crate) const PAGE_SIZE: usize = 64;

pub(crate) struct Cache {
    pools: Pools,
    per_sequence: usize,
    /// One for each row of the page tables.
    running: Vec<Sequence>,
    /// Those that have ended, until their room is needed. The least recently used is first.
    kept: VecDeque<Sequence>,
    /// `[sequences, per_sequence]`. Entries that a sequence does not hold mean nothing.
    pub table: Vec<u32>,
    pub window_table: Vec<u32>,
}

/// Where the rows of a step read and write. What a model does not have stays empty.
#[derive(Default)]
pub(crate) struct Places {
    pub positions: Vec<u32>,
    pub sequences: Vec<u32>,
    pub slots: Vec<u32>,
    pub window_slots: Vec<u32>,
    pub from: Vec<u32>,
    pub to: Vec<u32>,
}

impl Cache {
    pub fn new(layout: &Layout) -> Self {
        let per_sequence = layout.cache.pages_per_sequence;
        let table = vec![0; layout.sequences * per_sequence];
        Self {
            pools: Pools {
                pages: Pool::new(layout.cache.pages),
                windows: Pool::new(layout.window_pool.map_or(0, |pool| pool.pages)),
                states: Pool::new(layout.state_slots),
                window: layout.window_pool.map(|pool| pool.window),
                is_recurrent: layout.state_slots > 0,
            },
            per_sequence,
            running: (0..layout.sequences).map(|_| Sequence::default()).collect(),
            kept: VecDeque::new(),
            window_table: layout.window_pool.map_or_else(Vec::new, |_| table.clone()),
            table,
        }
    }

    pub fn len(&self, sequence: usize) -> usize {
        self.running[sequence].len
    }

    /// The leading tokens of a sequence that the host has seen.
    pub fn tokens(&self, sequence: usize) -> &[u32] {
        &self.running[sequence].tokens
    }

    /// Tells of the token that a step ahead was fed on the device, if there is such a step.
    pub fn learn(&mut self, sequence: usize, token: u32) {
        let own = &mut self.running[sequence];
        own.tokens.extend((own.tokens.len() < own.len).then_some(token));
    }

    /// Takes all that `count` more positions need, from what is only cached if need be. It gives
    /// false if running sequences hold too much.
    pub fn make_room(&mut self, sequence: usize, count: usize) -> bool {
        let end = self.len(sequence) + count;
        self.take_pages(sequence, end)
            && self.take_window(sequence, end)
            && self.take_states(sequence, end)
    }

    /// As [`Self::make_room`], for one token and `count` drafts that may each be taken back.
    pub fn make_room_for_drafts(&mut self, sequence: usize, count: usize) -> bool {
        let len = self.len(sequence);
        self.mark_later(sequence, len + 1..=len + count);
        let due = self.running[sequence].due.len();
        let has_room = self.make_room(sequence, count + 1);
        let (own, states) = (&mut self.running[sequence], &mut self.pools.states);
        if has_room && own.due.len() == due {
            return true;
        }
        states.release(own.due.drain(..).filter_map(|mark| mark.state));
        false
    }

    /// Adds positions for which there is room. `tokens` is `None` for one fed on the device.
    pub fn extend(&mut self, sequence: usize, tokens: Option<&[u32]>, places: &mut Places) {
        let (start, count) = (self.len(sequence), tokens.map_or(1, <[u32]>::len));
        let end = start + count;
        self.locate(sequence, start..end, places);
        let (own, pools) = (&mut self.running[sequence], &mut self.pools);
        if own.tokens.len() == start {
            own.tokens.extend(tokens.unwrap_or_default());
        }
        own.marks.extend(own.due.extract_if(.., |mark| mark.len < end));
        if pools.is_recurrent {
            let first = places.from.len() - count;
            places.from[first] = own.state.unwrap_or(FROM_ZEROS);
            if let Some(next) = own.next_state.take() {
                pools.states.release(own.state.replace(next));
            }
            let last = Mark { len: end, state: own.state };
            for mark in own.marks.iter().filter(|mark| mark.len > start).chain([&last]) {
                places.to[first + mark.len - start - 1] = mark.state.unwrap_or(PADDING);
            }
        }
        own.len = end;
        if let Some(mark) = own.due.extract_if(.., |mark| mark.len == end).last() {
            pools.states.release(mark.state);
            own.mark(pools);
        }
        own.trim_window(pools);
    }

    /// Adds rows for positions that have their pages, which touch no recurrent state.
    pub fn locate(&self, sequence: usize, positions: std::ops::Range<usize>, places: &mut Places) {
        for position in positions {
            let entry = sequence * self.per_sequence + position / PAGE_SIZE;
            let slot = |page: &u32| page * PAGE_SIZE as u32 + (position % PAGE_SIZE) as u32;
            places.positions.push(position as u32);
            places.sequences.push(sequence as u32);
            places.slots.push(slot(&self.table[entry]));
            places.window_slots.extend(self.window_table.get(entry).map(slot));
        }
        if self.pools.is_recurrent {
            places.from.resize(places.positions.len(), PADDING);
            places.to.resize(places.positions.len(), PADDING);
        }
    }

    /// Lets the sequence come back to its present length.
    pub fn mark(&mut self, sequence: usize) {
        self.running[sequence].mark(&mut self.pools);
    }

    /// Lets it come back to these lengths, in rising order, once it has passed them.
    fn mark_later(&mut self, sequence: usize, lens: impl IntoIterator<Item = usize>) {
        let own = &mut self.running[sequence];
        if self.pools.is_recurrent || self.pools.window.is_some() {
            for len in lens {
                if len > own.due.last().map_or(own.len, |mark| mark.len) {
                    own.due.push(Mark { len, state: None });
                }
            }
        }
    }

    /// Keeps the first `len` positions.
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

    /// Ends a check of drafts that began at `start`, and keeps the first `len` positions.
    pub fn commit(&mut self, sequence: usize, start: usize, len: usize) -> Result<()> {
        self.truncate(sequence, len)?;
        self.running[sequence].unmark(&mut self.pools, |marked| marked > start);
        Ok(())
    }

    pub fn clear(&mut self, sequence: usize) {
        self.running[sequence].truncate(&mut self.pools, 0);
    }

    /// Takes the pages for `len` positions, but not those of the window.
    pub fn take_pages(&mut self, sequence: usize, len: usize) -> bool {
        for page in self.running[sequence].pages.len()..len.div_ceil(PAGE_SIZE) {
            let Some(id) = self.take(|pools| &mut pools.pages, Self::shrink_oldest) else {
                return false;
            };
            self.running[sequence].pages.push(id);
            self.table[sequence * self.per_sequence + page] = id;
        }
        true
    }

    fn take_window(&mut self, sequence: usize, len: usize) -> bool {
        for page in self.len(sequence) / PAGE_SIZE..len.div_ceil(PAGE_SIZE) {
            if self.pools.window.is_some() && !self.running[sequence].window.contains_key(&page) {
                let Some(id) = self.take(|pools| &mut pools.windows, Self::evict) else {
                    return false;
                };
                self.running[sequence].window.insert(page, id);
                self.window_table[sequence * self.per_sequence + page] = id;
            }
        }
        true
    }

    fn take_states(&mut self, sequence: usize, len: usize) -> bool {
        if !self.pools.is_recurrent {
            return true;
        }
        loop {
            let (own, states) = (&mut self.running[sequence], &mut self.pools.states);
            if own.next_state.is_some() || own.state.is_some_and(|id| !states.is_shared(id)) {
                break;
            }
            own.next_state = states.take();
            if own.next_state.is_none() && !self.evict() {
                return false;
            }
        }
        // A mark for which no slot is left is not made.
        let mut due = std::mem::take(&mut self.running[sequence].due);
        due.retain_mut(|mark| {
            if mark.len < len && mark.state.is_none() {
                mark.state = self.take(|pools| &mut pools.states, Self::evict);
            }
            mark.len >= len || mark.state.is_some()
        });
        self.running[sequence].due = due;
        true
    }

    fn take(
        &mut self,
        pool: fn(&mut Pools) -> &mut Pool,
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
