//! Prefix reuse: starts a sequence from the tokens that it shares with another, and evicts cached
//! sequences when their room is needed.

use super::manager::KvCache;
use super::pool::{PAGE_SIZE, PoolUsage};
use super::sequence::KvSequence;

/// The most ended sequences that stay cached, unless more can run at once. Each new request is
/// compared with all of them.
const MAX_CACHED_SEQUENCES: usize = 256;
/// A chat template may end a prompt with this many tokens that the next turn renders differently.
const TEMPLATE_TAIL: usize = 16;

impl KvCache {
    /// Cuts a sequence back to the longest prefix of `prompt`, of up to `most` tokens, from which
    /// it can resume.
    pub fn rewind(&mut self, sequence: usize, prompt: &[u32], most: usize) {
        let own = &mut self.running[sequence];
        let shared = own.common_prefix(&prompt[..most]);
        let len = own.resume_point(&self.pools, shared, 1);
        own.truncate(&mut self.pools, len);
        self.plan_checkpoints(sequence, shared, prompt.len());
    }

    /// Starts an empty sequence with the longest prefix of `prompt`, of up to `most` tokens, that
    /// any other sequence has.
    pub fn resume(&mut self, sequence: usize, prompt: &[u32], most: usize) {
        let prefixes = self.common_prefixes(&prompt[..most]);
        if let Some((len, is_taken, index)) = self.best_source(&prefixes) {
            self.running[sequence] = match self.cached.remove(index) {
                Some(mut source) if is_taken => {
                    source.truncate(&mut self.pools, len);
                    source
                }
                Some(mut source) => {
                    let fork = source.fork(&mut self.pools, len);
                    source.reset_offload();
                    self.cached.push_back(source);
                    fork
                }
                None => self.running[index - self.cached.len()].fork(&mut self.pools, len),
            };
            self.fill_tables(sequence);
        }
        self.plan_checkpoints(sequence, prefixes.into_iter().max().unwrap_or(0), prompt.len());
    }

    /// Returns how many of `tokens` a sequence that started now would not have to compute.
    pub fn cached_prefix(&self, tokens: &[u32]) -> usize {
        self.best_source(&self.common_prefixes(tokens)).map_or(0, |(len, ..)| len)
    }

    /// Returns how many leading `tokens` each cached sequence has, and then each running one.
    fn common_prefixes(&self, tokens: &[u32]) -> Vec<usize> {
        self.cached.iter().chain(&self.running).map(|source| source.common_prefix(tokens)).collect()
    }

    /// Returns the greatest length to resume from, whether its sequence is taken over rather than
    /// forked, and that sequence's index in `prefixes`.
    fn best_source(&self, prefixes: &[usize]) -> Option<(usize, bool, usize)> {
        let sources = self.cached.iter().chain(&self.running).zip(prefixes).enumerate();
        let candidates = sources.map(|(index, (source, &shared))| {
            match self.takeover(source, shared).filter(|_| index < self.cached.len()) {
                Some(len) => (len, true, index),
                None => (source.resume_point(&self.pools, shared, PAGE_SIZE), false, index),
            }
        });
        candidates.max().filter(|candidate| candidate.0 > 0)
    }

    /// Ends a sequence, and keeps what it holds for a later one to resume from.
    pub fn move_to_cached(&mut self, sequence: usize) {
        let mut own = std::mem::take(&mut self.running[sequence]);
        let len = own.resume_point(&self.pools, own.tokens.len(), 1);
        own.truncate(&mut self.pools, len);
        own.reset_offload();
        self.cached.extend((len > 0).then_some(own));
        while self.cached.len() > MAX_CACHED_SEQUENCES.max(self.running.len()) {
            self.shrink_oldest();
        }
    }

    /// Drops every cached sequence, and offloads none of them.
    pub fn drop_cached(&mut self) {
        self.cancel_restore();
        self.cached.drain(..).for_each(|mut cached| cached.truncate(&mut self.pools, 0));
    }

    /// Returns whether a sequence can grow to `len` positions, and leave `spare` pages to the
    /// others.
    pub fn has_pages_for(&self, sequence: usize, len: usize, spare: usize) -> bool {
        let more = len.div_ceil(PAGE_SIZE).saturating_sub(self.running[sequence].pages.len());
        let [pages, ..] = self.usage();
        pages.in_use + more + spare <= pages.total
    }

    /// Returns the usage of the main pages, of the window pages and of the state slots.
    pub fn usage(&self) -> [PoolUsage; 3] {
        let running = self.running.iter().chain(self.restore.as_ref().map(|x| &x.sequence));
        let cached = self.cached.iter();
        let pools = &self.pools;
        [
            pools.pages.usage(running.clone().flat_map(pages), cached.clone().flat_map(pages)),
            pools.windows.usage(running.clone().flat_map(window), cached.clone().flat_map(window)),
            pools
                .states
                .usage(running.flat_map(KvSequence::states), cached.flat_map(KvSequence::states)),
        ]
    }

    /// Evicts the end of the least recently used cached sequence. Returns false if none is cached.
    pub(super) fn shrink_oldest(&mut self) -> bool {
        let Some(oldest) = self.cached.front() else { return false };
        let len = oldest.resume_point(&self.pools, oldest.len - 1, PAGE_SIZE);
        self.offload_oldest(len);
        self.cached[0].truncate(&mut self.pools, len);
        if len == 0 {
            self.cached.pop_front();
        }
        true
    }

    /// Evicts from a cached sequence, or else drops the earliest checkpoint of the running sequence
    /// that has the most. Returns false if there is nothing to evict.
    pub(super) fn evict(&mut self) -> bool {
        if self.shrink_oldest() {
            return true;
        }
        let fullest = self.running.iter_mut().max_by_key(|own| own.checkpoints.len());
        let Some((first, own)) = fullest.and_then(|own| Some((own.checkpoints.first()?.len, own)))
        else {
            return false;
        };
        own.drop_checkpoints(&mut self.pools, |len| len == first);
        true
    }

    /// Returns the length at which a new sequence could take `source` over, if that loses less than
    /// a page. A partly filled page has one writer, so it can only be reused with its whole
    /// sequence.
    fn takeover(&self, source: &KvSequence, shared: usize) -> Option<usize> {
        let len = source.resume_point(&self.pools, shared, 1);
        let is_writable = len.is_multiple_of(PAGE_SIZE)
            || !self.pools.pages.is_shared(source.pages[len / PAGE_SIZE]);
        (is_writable && source.len - len < PAGE_SIZE).then_some(len)
    }

    /// Plans checkpoints where later requests are likely to diverge from this one: where it has
    /// diverged from an earlier one, as after a system message, and near the end of its prompt, as
    /// in the next turn of a chat.
    fn plan_checkpoints(&mut self, sequence: usize, shared: usize, prompt: usize) {
        let own = &mut self.running[sequence];
        if let [first, .., last] = own.checkpoints[..] {
            own.drop_checkpoints(&mut self.pools, |len| first.len < len && len < last.len);
        }
        let mut lens = [shared, prompt.saturating_sub(TEMPLATE_TAIL)];
        lens.sort_unstable();
        self.plan_checkpoints_at(sequence, lens.map(|len| len / PAGE_SIZE * PAGE_SIZE));
    }

    /// Writes a sequence's pages into its row of the page tables.
    pub(super) fn fill_tables(&mut self, sequence: usize) {
        let own = &self.running[sequence];
        let start = sequence * self.pages_per_sequence;
        self.page_table[start..][..own.pages.len()].copy_from_slice(&own.pages);
        own.window.iter().for_each(|(page, &id)| self.window_page_table[start + page] = id);
    }
}

fn pages(sequence: &KvSequence) -> impl Iterator<Item = u32> {
    sequence.pages.iter().copied()
}

fn window(sequence: &KvSequence) -> impl Iterator<Item = u32> {
    sequence.window.values().copied()
}
