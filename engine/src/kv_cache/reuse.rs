//! Starts a sequence from the tokens that it shares with another, and gives up what is cached.

use super::pool::Usage;
use super::sequence::Sequence;
use super::{Cache, PAGE_SIZE};

/// Each new request is compared with all of them.
const MAX_KEPT: usize = 256;
/// A chat template may end a prompt with this many tokens that the next turn writes otherwise.
const UNSETTLED: usize = 16;

impl Cache {
    /// Cuts a sequence back to as much of `prompt`, up to `most` tokens, as it can go on from.
    pub fn rewind(&mut self, sequence: usize, prompt: &[u32], most: usize) {
        let own = &mut self.running[sequence];
        let shared = own.shares(&prompt[..most]);
        let len = own.latest_stop(&self.pools, shared, 1);
        own.truncate(&mut self.pools, len);
        self.plan_marks(sequence, shared, prompt.len());
    }

    /// Starts an empty sequence with as much of `prompt`, up to `most` tokens, as any other has.
    pub fn resume(&mut self, sequence: usize, prompt: &[u32], most: usize) {
        let shares = self.shares(&prompt[..most]);
        if let Some((len, is_taken, index)) = self.best_source(&shares) {
            self.running[sequence] = match self.kept.remove(index) {
                Some(mut source) if is_taken => {
                    source.truncate(&mut self.pools, len);
                    source
                }
                Some(source) => {
                    let fork = source.fork(&mut self.pools, len);
                    self.kept.push_back(source);
                    fork
                }
                None => self.running[index - self.kept.len()].fork(&mut self.pools, len),
            };
            self.fill_tables(sequence);
        }
        self.plan_marks(sequence, shares.into_iter().max().unwrap_or(0), prompt.len());
    }

    /// Returns how many of `tokens` a sequence that started now would not have to compute.
    pub fn cached_prefix(&self, tokens: &[u32]) -> usize {
        self.best_source(&self.shares(tokens)).map_or(0, |(len, ..)| len)
    }

    /// Returns how many of `tokens` each kept sequence has, and then each running one.
    fn shares(&self, tokens: &[u32]) -> Vec<usize> {
        self.kept.iter().chain(&self.running).map(|source| source.shares(tokens)).collect()
    }

    /// Returns the greatest length to resume from, whether its sequence is taken over rather than
    /// forked, and that sequence's index in `shares`.
    fn best_source(&self, shares: &[usize]) -> Option<(usize, bool, usize)> {
        let sources = self.kept.iter().chain(&self.running).zip(shares).enumerate();
        let offers = sources.map(|(index, (source, &shared))| {
            match self.takeover(source, shared).filter(|_| index < self.kept.len()) {
                Some(len) => (len, true, index),
                None => (source.latest_stop(&self.pools, shared, PAGE_SIZE), false, index),
            }
        });
        offers.max().filter(|offer| offer.0 > 0)
    }

    /// Ends a sequence, and keeps what it holds for a later one to resume from.
    pub fn keep(&mut self, sequence: usize) {
        let mut own = std::mem::take(&mut self.running[sequence]);
        let len = own.latest_stop(&self.pools, own.tokens.len(), 1);
        own.truncate(&mut self.pools, len);
        self.kept.extend((len > 0).then_some(own));
        while self.kept.len() > MAX_KEPT {
            self.shrink_oldest();
        }
    }

    pub fn forget_kept(&mut self) {
        self.kept.drain(..).for_each(|mut kept| kept.truncate(&mut self.pools, 0));
    }

    /// Whether a sequence can grow to `len` positions, and leave `spare` pages to the others.
    pub fn has_pages_for(&self, sequence: usize, len: usize, spare: usize) -> bool {
        let more = len.div_ceil(PAGE_SIZE).saturating_sub(self.running[sequence].pages.len());
        let [pages, ..] = self.usage();
        pages.in_use + more + spare <= pages.total
    }

    /// That of pages, of the window's pages, and of slots of state.
    pub fn usage(&self) -> [Usage; 3] {
        let (running, kept, pools) = (self.running.iter(), self.kept.iter(), &self.pools);
        [
            pools.pages.usage(running.clone().flat_map(pages), kept.clone().flat_map(pages)),
            pools.windows.usage(running.clone().flat_map(window), kept.clone().flat_map(window)),
            pools.states.usage(running.flat_map(Sequence::states), kept.flat_map(Sequence::states)),
        ]
    }

    /// Gives up the end of the sequence that has been kept longest. False if none is kept.
    pub(super) fn shrink_oldest(&mut self) -> bool {
        let Some(oldest) = self.kept.front_mut() else { return false };
        let len = oldest.latest_stop(&self.pools, oldest.len - 1, PAGE_SIZE);
        oldest.truncate(&mut self.pools, len);
        if len == 0 {
            self.kept.pop_front();
        }
        true
    }

    /// As [`Self::shrink_oldest`], and then the earliest mark of the sequence that has most.
    pub(super) fn evict(&mut self) -> bool {
        if self.shrink_oldest() {
            return true;
        }
        let richest = self.running.iter_mut().max_by_key(|own| own.marks.len());
        let Some((first, own)) = richest.and_then(|own| Some((own.marks.first()?.len, own))) else {
            return false;
        };
        own.unmark(&mut self.pools, |len| len == first);
        true
    }

    /// A page that is not full has one writer, so it can only change hands with its whole sequence.
    /// This gives the length at which that is possible, if less than a page is lost by it.
    fn takeover(&self, source: &Sequence, shared: usize) -> Option<usize> {
        let len = source.latest_stop(&self.pools, shared, 1);
        let is_writable = len.is_multiple_of(PAGE_SIZE)
            || !self.pools.pages.is_shared(source.pages[len / PAGE_SIZE]);
        (is_writable && source.len - len < PAGE_SIZE).then_some(len)
    }

    /// Later requests are likely to part from this one where it has parted from an earlier one,
    /// as after a system message, or near the end of its prompt, as in the next turn of a chat.
    fn plan_marks(&mut self, sequence: usize, shared: usize, prompt: usize) {
        let own = &mut self.running[sequence];
        if let [first, .., last] = own.marks[..] {
            own.unmark(&mut self.pools, |len| first.len < len && len < last.len);
        }
        let mut lens = [shared, prompt.saturating_sub(UNSETTLED)];
        lens.sort_unstable();
        self.mark_later(sequence, lens.map(|len| len / PAGE_SIZE * PAGE_SIZE));
    }

    fn fill_tables(&mut self, sequence: usize) {
        let (own, start) = (&self.running[sequence], sequence * self.per_sequence);
        self.table[start..][..own.pages.len()].copy_from_slice(&own.pages);
        own.window.iter().for_each(|(page, &id)| self.window_table[start + page] = id);
    }
}

fn pages(sequence: &Sequence) -> impl Iterator<Item = u32> {
    sequence.pages.iter().copied()
}

fn window(sequence: &Sequence) -> impl Iterator<Item = u32> {
    sequence.window.values().copied()
}
