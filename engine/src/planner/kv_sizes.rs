//! The sizes through which a KV cache grows, and how the memory is divided at each.

use std::iter::successors;

use super::assignment::Assignment;
use super::candidate::CandidatePlan;
use crate::executor::KvSize;
use crate::kv_cache::{PAGE_SIZE, PagedState};
use crate::{Config, DEFAULT_CONTEXT};

/// Sizes double up to this many pages, and then rise by as many. Each resize pauses a conversation,
/// and each page that is not used yet costs experts.
const LARGEST_STEP: usize = 65_536 / PAGE_SIZE;

/// Returns the sizes from `first` to `last` pages. It leaves out one that is close to the last.
pub(super) fn rising_sizes(first: usize, last: usize) -> Vec<usize> {
    let sizes = successors(Some(first), |&pages| Some(pages + pages.min(LARGEST_STEP)));
    sizes.take_while(|&pages| are_apart(pages, last)).chain([last]).collect()
}

/// Returns whether two sizes differ by enough for a resize between them.
fn are_apart(smaller: usize, larger: usize) -> bool {
    smaller + smaller / 8 < larger
}

impl Assignment {
    fn paged_states(
        &self,
        layers_in_ram: usize,
        in_ram: bool,
    ) -> impl Iterator<Item = &PagedState> {
        self.needs.paged.iter().filter(move |paged| paged.is_in_ram(layers_in_ram) == in_ram)
    }

    /// Returns the device memory of that many pages. That includes two buffers to which prefill
    /// copies a layer from RAM, or else, if the KV cache `grows`, room to resize one buffer.
    pub fn paged_bytes(&self, pages: usize, layers_in_ram: usize, grows: bool) -> u64 {
        let cost = |paged: &PagedState| self.target.memory.cost(paged.page_bytes * pages);
        let has_staging = self.paged_states(layers_in_ram, true).next().is_some();
        let spare = if has_staging { 2 } else { u64::from(grows) };
        let largest = self.needs.paged.iter().map(cost).max().unwrap_or(0);
        self.paged_states(layers_in_ram, false).map(cost).sum::<u64>() + spare * largest
    }

    /// Returns the RAM of that many pages, with room to resize one buffer if the KV cache `grows`.
    fn paged_ram(&self, pages: usize, layers_in_ram: usize, grows: bool) -> u64 {
        let sizes =
            || self.paged_states(layers_in_ram, true).map(|x| (x.page_bytes * pages) as u64);
        sizes().sum::<u64>() + sizes().max().filter(|_| grows).unwrap_or(0)
    }
}

impl CandidatePlan<'_> {
    /// Counts a main pool of `pages`, with its layers in RAM. It grows where a smaller one leaves
    /// more room for experts, or keeps more layers on the devices.
    pub fn count_pages(&mut self, pages: usize) {
        let Self { layers_in_ram, ref config, .. } = *self;
        let can_borrow = self.has_expert_cache() && config.expert_cache.is_none();
        let is_paged = self.assignments.iter().any(|x| !x.needs.paged.is_empty());
        let reserved = config.reserved_tokens.unwrap_or(DEFAULT_CONTEXT).div_ceil(PAGE_SIZE).max(1);
        let may_grow = is_paged && (can_borrow || layers_in_ram > 0);
        self.page_counts = rising_sizes(if may_grow { reserved } else { pages }, pages);
        let grows = self.kv_grows();
        for assignment in &mut self.assignments {
            let others =
                assignment.needs.kv.saturating_sub(assignment.paged_bytes(pages, 0, false));
            assignment.needs.kv = others + assignment.paged_bytes(pages, layers_in_ram, grows);
            assignment.needs.kv_in_ram = assignment.paged_ram(pages, layers_in_ram, grows);
        }
    }

    pub fn kv_grows(&self) -> bool {
        self.page_counts.len() > 1
    }

    /// Returns the pages of the full KV cache.
    pub fn pages(&self) -> usize {
        self.page_counts[self.page_counts.len() - 1]
    }

    /// Returns whether all attention to the main pool is sparse, so that pages cost little in RAM.
    pub fn has_sparse_kv(&self) -> bool {
        let mut states = self.assignments.iter().flat_map(|x| &x.needs.paged).peekable();
        states.peek().is_some() && states.all(|paged| paged.is_sparse)
    }

    /// Returns whether the experts that a long prompt does not borrow could make room for `pages`.
    pub fn could_lend(&self, pages: usize) -> bool {
        self.assignments.iter().all(|x| {
            let present = x.paged_bytes(self.pages(), 0, self.kv_grows());
            x.paged_bytes(pages, 0, true) <= present + x.slot_bytes().saturating_sub(x.loan())
        })
    }

    /// Lists the sizes of the KV cache in the settings. The expert caches must have been filled.
    pub fn plan_kv_sizes(&mut self, requested: &Config) {
        let can_borrow = self.has_expert_cache() && requested.expert_cache.is_none();
        let grows = self.kv_grows();
        if self.layers_in_ram == 0 && !(can_borrow && grows) {
            return;
        }
        let may_choose = requested.kv_in_ram.is_none();
        if grows && may_choose && self.layers_in_ram > 0 && !self.has_sparse_kv() {
            self.page_counts = self.sizes_that_fill_devices();
        }
        let size = |&pages: &usize| {
            let fewest = (0..self.layers_in_ram).find(|&layers| self.fits(pages, layers));
            let layers_in_ram = fewest.filter(|_| may_choose).unwrap_or(self.layers_in_ram);
            let lent = |x: &Assignment| match x.expert_cache.is_some() && can_borrow {
                true => self.unused(x, pages, layers_in_ram).unwrap_or(0),
                false => 0,
            };
            let expert_shares = self.assignments.iter().map(|x| x.share_with(lent(x))).collect();
            let lent = Vec::from_iter(self.assignments.iter().map(lent));
            (KvSize { pages, layers_in_ram, expert_shares }, lent)
        };
        let (sizes, lent): (Vec<_>, Vec<_>) = self.page_counts.iter().map(size).unzip();
        self.assignments.iter_mut().zip(&lent[0]).for_each(|(x, &bytes)| x.unused_kv = bytes);
        self.config.kv_sizes = sizes;
    }

    /// Returns sizes that fill the devices: with no layer in RAM, and then with a few more at each.
    /// Dense attention reads all of such a layer for every token, so none goes there much earlier
    /// than it must.
    fn sizes_that_fill_devices(&self) -> Vec<usize> {
        let first = self.page_counts[0];
        let counts = Vec::from_iter(first..self.pages());
        let largest = |layers| {
            counts[..counts.partition_point(|&pages| self.fits(pages, layers))].last().copied()
        };
        let mut sizes = rising_sizes(first, largest(0).unwrap_or(first));
        for pages in (1..self.layers_in_ram).filter_map(largest) {
            if are_apart(sizes[sizes.len() - 1], pages) && are_apart(pages, self.pages()) {
                sizes.push(pages);
            }
        }
        sizes.push(self.pages());
        sizes
    }

    fn fits(&self, pages: usize, layers_in_ram: usize) -> bool {
        self.assignments.iter().all(|x| self.unused(x, pages, layers_in_ram).is_some())
    }

    /// Returns the bytes by which a size is below the full one, which is what the plan has room for.
    fn unused(&self, device: &Assignment, pages: usize, layers_in_ram: usize) -> Option<u64> {
        let full = device.paged_bytes(self.pages(), self.layers_in_ram, self.kv_grows());
        full.checked_sub(device.paged_bytes(pages, layers_in_ram, self.kv_grows()))
    }
}
