//! Brings a sequence back from the prompt cache.
//!
//! Its blocks go to the device a batch at a time, while other requests go on. It then joins the
//! cached sequences, where prefix reuse finds it as it would any other.

use super::manager::KvCache;
use super::pool::{PAGE_SIZE, Pool};
use super::prompt_cache::{BlockKey, HashChain, PromptCache, Upload, UploadStatus};
use super::sequence::{KvPools, KvSequence};
use crate::Result;

/// A sequence that has its pages and its slot, and waits for their contents.
pub(super) struct Restore {
    pub sequence: KvSequence,
    upload: Upload,
    /// How many of its tokens the device could not resume from before.
    gain: usize,
}

/// What the prompt cache can add to a prompt's prefix on the device.
pub(crate) struct RestorePlan {
    len: usize,
    gain: usize,
    /// The leading pages, which the device still has.
    shared: Vec<u32>,
    /// The other blocks, with the pages in order.
    keys: Vec<BlockKey>,
}

impl KvCache {
    /// Returns how to restore the longest prefix of `tokens`, if that saves a page of prefill.
    pub fn plan_restore(&self, tokens: &[u32]) -> Option<RestorePlan> {
        let cache = self.prompt_cache.as_ref()?;
        let on_device = self.cached_prefix(tokens);
        let least = Some(on_device + PAGE_SIZE).filter(|&least| least <= tokens.len())?;
        let sources = self.cached.iter().chain(&self.running);
        let shared = sources.map(|x| &x.pages[..x.common_prefix(tokens) / PAGE_SIZE]);
        let shared = shared.max_by_key(|pages| pages.len())?;

        let chain = cache.chain(tokens);
        let whole_page = |page: usize| chain.key(Pool::Pages, (page + 1) * PAGE_SIZE);
        let stored = shared.len()..tokens.len() / PAGE_SIZE;
        let pages = shared.len() + stored.take_while(|&x| cache.contains(&whole_page(x))).count();
        let ends = (least / PAGE_SIZE..=pages).rev().flat_map(|page| {
            let within_page = page * PAGE_SIZE..(page + 1) * PAGE_SIZE;
            let ends = cache.ends_after(chain.pages[page]).into_iter().rev();
            ends.filter(move |end| within_page.contains(end))
        });
        let mut ends = ends.filter(|end| (least..=tokens.len()).contains(end));
        let len = ends.find(|&end| can_resume(cache, &self.pools, &chain, end))?;

        let shared = shared[..shared.len().min(len / PAGE_SIZE)].to_vec();
        let keys = (shared.len()..len / PAGE_SIZE).map(whole_page);
        let keys = keys.chain(end_keys(&self.pools, &chain, len)).collect();
        Some(RestorePlan { len, gain: len - on_device, shared, keys })
    }

    /// Takes the room for a plan that was just made for `prompt`. Returns false unless the whole
    /// prompt fits, with `spare` pages left for the running sequences.
    pub fn begin_restore(&mut self, plan: RestorePlan, prompt: &[u32], spare: usize) -> bool {
        let RestorePlan { len, gain, shared, keys } = plan;
        let Some(cache) = self.prompt_cache.as_mut() else { return false };
        let upload = cache.begin_upload(&keys);
        let more = prompt.len().div_ceil(PAGE_SIZE) - shared.len();
        let pages = shared.into_iter().map(|id| self.pools.pages.share(id)).collect();
        let tokens = prompt[..len].to_vec();
        let sequence = KvSequence { len, tokens, pages, ..KvSequence::default() };
        self.restore = Some(Restore { sequence, upload, gain });
        let [pages, ..] = self.usage();
        let ids = (pages.in_use + more + spare <= pages.total)
            .then(|| keys.iter().map(|key| self.take_for_restore(key)).collect::<Option<Vec<_>>>());
        match ids.flatten().zip(self.restore.as_mut()) {
            Some((ids, restore)) => restore.upload.assign(ids),
            None => self.cancel_restore(),
        }
        self.is_restoring()
    }

    /// Takes the id for a block, and adds it to the sequence that is being restored.
    fn take_for_restore(&mut self, key: &BlockKey) -> Option<u32> {
        let id = match key.pool {
            Pool::Pages => self.take(|pools| &mut pools.pages, Self::free_a_page),
            Pool::Windows => self.take(|pools| &mut pools.windows, Self::evict),
            Pool::States => self.take(|pools| &mut pools.states, Self::evict),
        }?;
        let sequence = &mut self.restore.as_mut()?.sequence;
        match key.pool {
            Pool::Pages => sequence.pages.push(id),
            Pool::Windows => _ = sequence.window.insert((key.end - 1) / PAGE_SIZE, id),
            Pool::States => sequence.state = Some(id),
        }
        Some(id)
    }

    pub fn is_restoring(&self) -> bool {
        self.restore.is_some()
    }

    /// Uploads the next batch. Returns the tokens gained, which are 0 until the sequence is whole.
    /// A missing or bad block ends the restore, and nothing of it is kept.
    pub fn advance_restore(&mut self) -> Result<usize> {
        let Some(cache) = self.prompt_cache.as_mut() else { return Ok(0) };
        let Some(restore) = self.restore.as_mut() else { return Ok(0) };
        let status = cache.upload(&mut restore.upload)?;
        if status == UploadStatus::Missed {
            self.cancel_restore();
        }
        let done = self.restore.take_if(|_| status == UploadStatus::Done);
        let Some(Restore { mut sequence, gain, .. }) = done else { return Ok(0) };
        if sequence.len.is_multiple_of(PAGE_SIZE) {
            sequence.checkpoint(&mut self.pools);
        }
        sequence.reset_offload();
        self.cached.push_back(sequence);
        Ok(gain)
    }

    pub fn cancel_restore(&mut self) {
        if let Some(mut restore) = self.restore.take() {
            restore.sequence.truncate(&mut self.pools, 0);
        }
    }
}

fn can_resume(cache: &PromptCache, pools: &KvPools, chain: &HashChain, len: usize) -> bool {
    end_keys(pools, chain, len).iter().all(|key| cache.contains(key))
}

/// Returns the blocks that a sequence of `len` tokens needs beyond its whole pages: a partly filled
/// page, its window and its recurrent state.
fn end_keys(pools: &KvPools, chain: &HashChain, len: usize) -> Vec<BlockKey> {
    let partial = (!len.is_multiple_of(PAGE_SIZE)).then(|| chain.key(Pool::Pages, len));
    let window = pools.window_pages(len).map(|page| chain.page_key(Pool::Windows, page, len));
    let state = pools.is_recurrent.then(|| chain.key(Pool::States, len));
    partial.into_iter().chain(window).chain(state).collect()
}
