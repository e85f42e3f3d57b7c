//! Chooses the size of the main pool of pages. It counts steps and pages, and uses no clock, so
//! runs repeat exactly.

use std::collections::HashMap;

use super::manager::KvCache;
use super::pool::PAGE_SIZE;

/// The pool shrinks after this many steps that did not need its size. A resize takes about as long
/// as the lost experts cost over so many steps.
const STEPS_BEFORE_SHRINKING: usize = 512;

impl KvCache {
    /// Lets the main pool have these rising numbers of pages, and starts it at the first.
    pub fn set_sizes(&mut self, sizes: Vec<usize>) {
        self.pools.pages.resize(sizes[0]);
        self.sizes = sizes;
    }

    /// Returns how many pages the main pool has now.
    pub fn pages(&self) -> usize {
        self.pools.pages.len()
    }

    /// Returns the smallest size that holds that many pages, or else the largest.
    fn size_for(&self, pages: usize) -> usize {
        self.sizes[self.sizes.partition_point(|&size| size < pages).min(self.sizes.len() - 1)]
    }

    /// Grows the pool at once to hold that many tokens, and not size by size.
    pub fn reserve(&mut self, tokens: usize) {
        let size = self.size_for(tokens.div_ceil(PAGE_SIZE));
        if size > self.pages() {
            self.pools.pages.resize(size);
        }
    }

    /// Grows the pool or evicts from a cached sequence. Returns false if it can do neither. Eviction
    /// comes first where the prompt cache can take the pages, so that old conversations wait in RAM
    /// and not in the place of experts.
    pub(super) fn free_a_page(&mut self) -> bool {
        if self.can_offload_all() && self.shrink_oldest() {
            return true;
        }
        let pages = self.pages();
        self.reserve((pages + 1) * PAGE_SIZE);
        self.pages() > pages || self.shrink_oldest()
    }

    fn can_offload_all(&self) -> bool {
        self.prompt_cache.as_ref().is_some_and(|cache| cache.could_hold_pages(self.pages()))
    }

    /// Returns the most pages that have to stay on the device.
    fn needed_pages(&self) -> usize {
        let held = self.pools.pages.held();
        let running = || self.running.iter().map(|sequence| sequence.pages.len()).sum();
        if self.can_offload_all() { held.min(running()) } else { held }
    }

    /// Counts a step, and returns the pages to shrink for if the pool has long been too large.
    pub fn count_step(&mut self) -> Option<usize> {
        // The margin keeps a pool that has shrunk from growing again at once.
        let pages = self.needed_pages() * 5 / 4;
        let is_oversized = self.size_for(pages) < self.pages() && !self.is_restoring();
        self.oversized_steps = if is_oversized { self.oversized_steps + 1 } else { 0 };
        (self.oversized_steps >= STEPS_BEFORE_SHRINKING).then_some(pages)
    }

    /// Shrinks the pool as far as leaves room for `pages`, and for those that have to stay. Returns
    /// each page that lay beyond its new end, with the page to which it has to be copied.
    pub fn shrink(&mut self, pages: usize) -> Vec<[u32; 2]> {
        let size = self.size_for(pages.max(self.needed_pages()));
        if size >= self.pages() {
            return Vec::new();
        }
        self.oversized_steps = 0;
        self.cancel_restore();
        while self.pools.pages.held() > size && self.shrink_oldest() {}
        let moves = self.pools.pages.resize(size);
        let moved: HashMap<_, _> = moves.iter().map(|&[from, to]| (from, to)).collect();
        for sequence in self.running.iter_mut().chain(&mut self.cached) {
            sequence.pages.iter_mut().for_each(|id| *id = moved.get(id).copied().unwrap_or(*id));
        }
        self.page_table.fill(0);
        (0..self.running.len()).for_each(|sequence| self.fill_tables(sequence));
        moves
    }
}
