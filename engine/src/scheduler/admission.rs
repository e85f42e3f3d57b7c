//! Decides when a waiting request starts.

use super::batch::Batch;
use super::request_state::{AwaitedPrefix, RequestState, backlog};
use super::restoring::RestoreAttempt;
use crate::Engine;
use crate::kv_cache::PAGE_SIZE;

impl Batch {
    /// Starts waiting requests in order while there is room. One that awaits a prefix, from another
    /// request or from the prompt cache, keeps its place in the queue and lets later ones pass.
    pub(super) fn admit_waiting(&mut self, engine: &mut Engine) {
        let mut index = 0;
        while index < self.waiting.len() && self.has_room(engine) {
            if self.restoring == Some(self.waiting[index].id) || self.awaits_prefix(engine, index) {
                index += 1;
                continue;
            }
            match self.try_restore(engine, index) {
                RestoreAttempt::Begun => index += 1,
                RestoreAttempt::Busy => break,
                RestoreAttempt::Declined => {
                    if !self.admit(engine, index) {
                        break;
                    }
                }
            }
        }
    }

    /// Returns whether the request at `index` should wait for a running one to compute their shared
    /// prefix. A request can reuse only what has been computed when it starts, so an early start
    /// would compute that prefix twice.
    fn awaits_prefix(&mut self, engine: &Engine, index: usize) -> bool {
        let unread = self.running.iter().map(|state| backlog(engine, state).saturating_sub(1));
        if unread.sum::<usize>() < self.chunk(engine) {
            // The next step has rows to spare.
            return false;
        }
        let state = &self.waiting[index];
        // The search compares whole prompts, so its result is kept for as long as it holds.
        let known = state.awaited.filter(|&prefix| self.is_pending(engine, prefix));
        let awaited = known.or_else(|| self.find_prefix(engine, state));
        self.waiting[index].awaited = awaited;
        awaited.is_some()
    }

    /// Returns whether the source of `prefix` is still running and has not yet reached its end.
    fn is_pending(&self, engine: &Engine, prefix: AwaitedPrefix) -> bool {
        let source = self.running.iter().find(|state| state.id == prefix.source);
        source.is_some_and(|source| engine.kv_cache.len(source.sequence) < prefix.len)
    }

    /// Returns the longest prefix that `state` gains by waiting for. A prompt that fits in one chunk
    /// never waits for a longer one.
    fn find_prefix(&self, engine: &Engine, state: &RequestState) -> Option<AwaitedPrefix> {
        let reusable = &state.cache_keys[..state.reuse_limit()];
        let cached = engine.kv_cache.cached_prefix(reusable);
        let tokens_left = state.tokens.len() - cached;
        let is_long = tokens_left > self.chunk(engine);
        let sources =
            self.running.iter().filter(|other| is_long || backlog(engine, other) <= tokens_left);
        let prefixes = sources.map(|other| {
            let shared = other.cache_keys.iter().zip(reusable).take_while(|(a, b)| a == b).count();
            AwaitedPrefix { source: other.id, len: shared / PAGE_SIZE * PAGE_SIZE }
        });
        prefixes
            .filter(|&prefix| prefix.len > cached && self.is_pending(engine, prefix))
            .max_by_key(|prefix| prefix.len)
    }
}
