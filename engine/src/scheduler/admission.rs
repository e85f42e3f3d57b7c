//! Decides when a waiting request starts.

use super::RequestId;
use super::batch::Batch;
use super::job::Job;
use super::plan::backlog;
use crate::Engine;
use crate::kv_cache::PAGE_SIZE;

/// The start of a waiting request's prompt, which a running request has yet to compute.
#[derive(Clone, Copy)]
pub(super) struct AwaitedPrefix {
    source: RequestId,
    len: usize,
}

impl Batch {
    /// Starts waiting requests in order while there is room. One that awaits a prefix keeps its
    /// place in the queue, and lets later ones pass.
    pub(super) fn admit_waiting(&mut self, engine: &mut Engine) {
        let mut index = 0;
        while index < self.waiting.len() && self.has_room(engine) {
            if self.awaits_prefix(engine, index) {
                index += 1;
            } else if !self.admit(engine, index) {
                break;
            }
        }
    }

    /// A request can reuse only what has been computed when it starts, so an early start would
    /// compute a shared prefix twice.
    fn awaits_prefix(&mut self, engine: &Engine, index: usize) -> bool {
        let unread = self.running.iter().map(|job| backlog(engine, job).saturating_sub(1));
        if unread.sum::<usize>() < self.chunk(engine) {
            // The next step has rows to spare.
            return false;
        }
        let job = &self.waiting[index];
        // The search compares whole prompts, so its result is kept for as long as it holds.
        let known = job.awaited.filter(|&prefix| self.is_pending(engine, prefix));
        let awaited = known.or_else(|| self.find_prefix(engine, job));
        self.waiting[index].awaited = awaited;
        awaited.is_some()
    }

    fn is_pending(&self, engine: &Engine, prefix: AwaitedPrefix) -> bool {
        let source = self.running.iter().find(|job| job.id == prefix.source);
        source.is_some_and(|source| engine.cache.len(source.sequence) < prefix.len)
    }

    /// Returns the longest prefix that `job` gains by waiting for. A prompt that fits in one chunk
    /// never waits for a longer one.
    fn find_prefix(&self, engine: &Engine, job: &Job) -> Option<AwaitedPrefix> {
        let reusable = &job.tokens[..job.reuse_limit()];
        let cached = engine.cache.cached_prefix(reusable);
        let left = job.tokens.len() - cached;
        let is_long = left > self.chunk(engine);
        let sources = self.running.iter().filter(|other| is_long || backlog(engine, other) <= left);
        let prefixes = sources.map(|other| {
            let shared = other.tokens.iter().zip(reusable).take_while(|(a, b)| a == b).count();
            AwaitedPrefix { source: other.id, len: shared / PAGE_SIZE * PAGE_SIZE }
        });
        prefixes
            .filter(|&prefix| prefix.len > cached && self.is_pending(engine, prefix))
            .max_by_key(|prefix| prefix.len)
    }
}
