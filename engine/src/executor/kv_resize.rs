//! Resizes the KV cache on the devices, with memory that the expert caches give up or get back.
//!
//! Kernels and recordings are made for buffers of one size. So a resize drops every program, and
//! each bucket is planned, checked and recorded again when a step next needs it.

use std::collections::{BTreeMap, BTreeSet};

use strata_core::{StateLayout, members};

use super::head::SAMPLED;
use crate::kv_cache::{KvBuffers, PAGE_SIZE, PagedState, paged_states};
use crate::{Bucket, Engine, Error, Output, Result};

/// One of the sizes that the planner has found room for.
#[derive(Clone, Debug)]
pub(crate) struct KvSize {
    pub pages: usize,
    /// How many layers keep their pages in RAM.
    pub layers_in_ram: usize,
    /// The share of its experts that each device caches beside it.
    pub expert_shares: Vec<f64>,
}

/// The sizes that an engine's KV cache may have, and what the latest resize has left to do.
#[derive(Default)]
pub(super) struct KvResizing {
    /// It is empty if the size is that of the layout, and all pages are on the devices.
    sizes: Vec<KvSize>,
    states: Vec<PagedState>,
    /// The pages that the buffers have. It is `None` after a resize has failed.
    allocated: Option<usize>,
    /// The buckets whose programs were dropped.
    pub stale: BTreeSet<Bucket>,
    /// The tokens that those programs had sampled, which the next step may be fed.
    pub sampled: BTreeMap<Bucket, Vec<u32>>,
}

impl Engine {
    /// Gives a new engine's KV cache the first of `sizes`, if there are any.
    pub(super) fn set_kv_sizes(&mut self, sizes: &[KvSize]) -> Result<()> {
        if sizes.is_empty() {
            return Ok(());
        }
        let states = paged_states(self.session.placed_graph(), self.layout().kv_cache.pages);
        if states.is_empty() {
            return Err(Error::internal("the plan resizes a KV cache that cannot be resized"));
        }
        self.kv_cache.set_sizes(sizes.iter().map(|size| size.pages).collect());
        self.resizing = KvResizing { sizes: sizes.to_vec(), states, ..KvResizing::default() };
        self.resize_buffers()
    }

    /// Returns how many tokens the KV cache has room for at present.
    pub fn allocated_tokens(&self) -> usize {
        self.allocated_pages() * PAGE_SIZE
    }

    pub(crate) fn allocated_pages(&self) -> usize {
        self.resizing.allocated.unwrap_or(self.kv_cache.pages())
    }

    /// Gives the KV cache the smallest size with room for `tokens` in each of `sequences`, and for
    /// all that it holds.
    pub(crate) fn size_kv_cache(&mut self, sequences: usize, tokens: usize) -> Result<()> {
        let pages = sequences * tokens.div_ceil(PAGE_SIZE);
        self.shrink_kv_cache(pages)?;
        self.kv_cache.reserve(pages * PAGE_SIZE);
        self.allocate_pages()
    }

    /// Shrinks the KV cache as far as leaves room for that many pages.
    pub(crate) fn shrink_kv_cache(&mut self, pages: usize) -> Result<()> {
        self.allocate_pages()?;
        let moves = self.kv_cache.shrink(pages);
        if !moves.is_empty() {
            KvBuffers::of(self)?.copy_pages(&moves)?;
        }
        self.allocate_pages()
    }

    /// Makes the buffers as large as the pool of pages, if that has changed.
    pub(crate) fn allocate_pages(&mut self) -> Result<()> {
        if self.resizing.sizes.is_empty() || self.resizing.allocated == Some(self.kv_cache.pages())
        {
            return Ok(());
        }
        let tokens = self.kv_cache.pages() * PAGE_SIZE;
        let step = format!("resizing the KV cache to {tokens} tokens");
        tracing::info!("{step}");
        self.drain(&step)?;
        for (&bucket, loaded) in self.programs.iter().filter(|x| x.0.output == Output::Token) {
            self.resizing.sampled.insert(bucket, loaded.program.read(SAMPLED)?.to_u32()?);
        }
        self.resizing.stale.extend(std::mem::take(&mut self.programs).into_keys());
        self.resizing.stale.extend(std::mem::take(&mut self.loan.plans).into_keys());
        // After a failure there is no prompt cache, since it would copy from no buffers.
        let mut prompt_cache = self.kv_cache.prompt_cache.take();
        prompt_cache.iter_mut().for_each(|cache| cache.buffers.clear());
        self.resize_buffers().map_err(|error| match error {
            Error::Graph(cause) => Error::Step { step, cause },
            error => error,
        })?;
        if let Some(cache) = &mut prompt_cache {
            cache.buffers = KvBuffers::of(self)?;
        }
        self.kv_cache.prompt_cache = prompt_cache;
        Ok(())
    }

    /// Empties the expert caches, resizes the states, and fills the expert caches again.
    fn resize_buffers(&mut self) -> Result<()> {
        let pages = self.kv_cache.pages();
        let KvResizing { sizes, states, allocated, .. } = &mut self.resizing;
        let unplanned = || Error::internal("the KV cache has a size that was not planned");
        let size = sizes.iter().find(|size| size.pages == pages).ok_or_else(unplanned)?;
        *allocated = None;
        self.loan.is_taken = true;
        for (device, &share) in members(self.session.device()).iter().zip(&size.expert_shares) {
            device.expert_cache().map(|cache| cache.resize(share)).transpose()?;
        }
        let layouts = states.iter().map(|paged| StateLayout {
            state: paged.state,
            entries: paged.page_entries * pages,
            is_in_ram: paged.is_in_ram(size.layers_in_ram),
        });
        self.session.resize_states(&Vec::from_iter(layouts))?;
        *allocated = Some(pages);
        self.repay()
    }

    /// Prepares a bucket again, if a resize has dropped its program.
    pub(super) fn reload(&mut self, bucket: Bucket) -> Result<()> {
        self.resizing.sampled.remove(&bucket);
        if self.resizing.stale.contains(&bucket) {
            self.prepare([bucket])?;
            self.resizing.stale.remove(&bucket);
        }
        Ok(())
    }
}
