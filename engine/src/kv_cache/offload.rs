//! KV offload: copies cached sequences to the prompt cache.
//!
//! What is about to be evicted is copied at once. With a folder, every sequence that ends is also
//! written through, a batch between two steps, so that it outlasts the process.

use std::time::SystemTime;

use super::buffers::READ_BATCH_BYTES;
use super::manager::KvCache;
use super::pool::{PAGE_SIZE, Pool};
use super::prompt_cache::{DeviceBlock, PromptCache, now};
use super::sequence::KvSequence;
use crate::{Counters, Result};

/// An eviction saves pages back to a multiple of this many tokens, so that they are read in runs.
const SAVE_UNIT: usize = 16 * PAGE_SIZE;

/// How much of a cached sequence the prompt cache has been given.
#[derive(Clone, Copy)]
pub(super) struct OffloadProgress {
    used_at: SystemTime,
    /// The blocks that end after this length have been saved for eviction.
    saved_after: usize,
    /// The blocks that end within this length have been queued for the disk.
    persisted: usize,
}

impl KvSequence {
    /// Marks it as used just now, and not yet offloaded. Less than a page is not worth offloading.
    pub(super) fn reset_offload(&mut self) {
        let progress = OffloadProgress { used_at: now(), saved_after: self.len, persisted: 0 };
        self.offload = (self.len >= PAGE_SIZE).then_some(progress);
    }

    fn is_unpersisted(&self) -> bool {
        self.offload.is_some_and(|progress| progress.persisted < self.len)
    }

    /// Returns all that it takes to resume from its end or from a checkpoint, by rising length.
    fn blocks(&self, cache: &PromptCache) -> Vec<DeviceBlock> {
        let chain = cache.chain(&self.tokens);
        let pages = self.pages.iter().enumerate().map(|(page, &id)| (Pool::Pages, page, id));
        let window = self.window.iter().map(|(&page, &id)| (Pool::Windows, page, id));
        let pages = pages.chain(window).filter(|&(_, page, _)| page * PAGE_SIZE < self.len);
        let pages = pages.map(|(pool, page, id)| (chain.page_key(pool, page, self.len), id));
        let earlier = self.checkpoints.iter().map(|checkpoint| (checkpoint.len, checkpoint.state));
        let earlier = earlier.filter(|&(len, _)| len < self.len && len.is_multiple_of(PAGE_SIZE));
        let states = earlier.chain([(self.len, self.state)]);
        let states = states.filter_map(|(len, id)| Some((chain.key(Pool::States, len), id?)));
        let mut blocks = Vec::from_iter(pages.chain(states).filter(|x| cache.could_hold(&x.0)));
        blocks.sort_by_key(|(key, _)| key.end);
        blocks
    }
}

impl KvCache {
    /// Saves what the oldest cached sequence would lose by being cut to `len`. A failure of the
    /// device is kept for [`Self::advance_offload`] to return.
    pub(super) fn offload_oldest(&mut self, len: usize) {
        let Some(cache) = self.prompt_cache.as_mut() else { return };
        let Some(oldest) = self.cached.front_mut() else { return };
        let Some(progress) = oldest.offload.filter(|x| len < x.saved_after) else { return };
        let saved_after = len - len % SAVE_UNIT;
        let mut blocks = oldest.blocks(cache);
        // A cut also frees window pages that lie before it.
        blocks.retain(|(key, _)| key.end > saved_after || key.pool != Pool::Pages);
        oldest.offload = Some(OffloadProgress { saved_after, ..progress });
        if self.offload_failure.is_none() {
            self.offload_failure = cache.save(&blocks, progress.used_at).err();
        }
    }

    /// Queues one batch of blocks for the disk, unless it is behind. While `is_decoding`, no
    /// eviction waits for the disk.
    pub fn advance_offload(&mut self, is_decoding: bool) -> Result<()> {
        if let Some(failure) = self.offload_failure.take() {
            return Err(failure);
        }
        let Some(cache) = self.prompt_cache.as_mut() else { return Ok(()) };
        cache.may_wait = !is_decoding;
        if !cache.has_disk() || cache.is_disk_behind() {
            return Ok(());
        }
        let Some(own) = self.cached.iter_mut().find(|x| x.is_unpersisted()) else { return Ok(()) };
        let Some(progress) = own.offload else { return Ok(()) };
        let mut blocks = own.blocks(cache);
        blocks.retain(|(key, _)| key.end > progress.persisted);
        let mut bytes = 0;
        let last = blocks.iter().find(|(key, _)| {
            bytes += if cache.is_on_disk(key) { 0 } else { cache.block_bytes(key.pool) };
            bytes >= READ_BATCH_BYTES
        });
        let persisted = last.map_or(own.len, |(key, _)| key.end);
        blocks.retain(|(key, _)| key.end <= persisted);
        own.offload = Some(OffloadProgress { persisted, ..progress });
        cache.persist(&blocks, progress.used_at)
    }

    /// Returns whether the prompt cache has work left that needs no request.
    pub fn is_offloading(&self) -> bool {
        self.unpersisted() > 0 || self.prompt_cache.as_ref().is_some_and(PromptCache::is_disk_busy)
    }

    /// Waits briefly for the disk, when there is nothing else to do.
    pub fn wait_for_disk(&self) {
        self.prompt_cache.iter().for_each(PromptCache::wait_for_disk);
    }

    /// Drops every offloaded block that a sequence of `tokens` may have used, or may have spoiled.
    pub fn forget_offloaded(&mut self, tokens: &[u32]) {
        self.prompt_cache.iter_mut().for_each(|cache| cache.forget(tokens));
    }

    /// Fills in the counters of the prompt cache.
    pub fn report_offload(&self, counters: &mut Counters) {
        counters.cache_pending = self.unpersisted();
        self.prompt_cache.iter().for_each(|cache| cache.report(counters));
    }

    /// Returns how many cached sequences have yet to be queued for the disk.
    fn unpersisted(&self) -> usize {
        let has_disk = self.prompt_cache.as_ref().is_some_and(PromptCache::has_disk);
        self.cached.iter().filter(|sequence| has_disk && sequence.is_unpersisted()).count()
    }
}
