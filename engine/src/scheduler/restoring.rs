//! Restores a waiting request's prefix from the prompt cache, one request at a time.

use super::batch::Batch;
use crate::{Engine, Result};

/// The most restores for one request. A bad block or an eviction can make it need another, and
/// after this many it computes what it lacks.
const MAX_RESTORES: usize = 8;

/// What the prompt cache does for a request that could start.
pub(super) enum RestoreAttempt {
    Begun,
    /// It has the request's prefix, but is restoring another's.
    Busy,
    /// It has nothing to add, or the device has no room.
    Declined,
}

impl Batch {
    /// Begins to restore the prefix of the request at `index` of the queue, if that saves prefill.
    pub(super) fn try_restore(&mut self, engine: &mut Engine, index: usize) -> RestoreAttempt {
        let state = &mut self.waiting[index];
        let plan = engine.kv_cache.plan_restore(&state.cache_keys[..state.reuse_limit()]);
        let Some(plan) = plan.filter(|_| state.restores < MAX_RESTORES) else {
            return RestoreAttempt::Declined;
        };
        if self.restoring.is_some() {
            return RestoreAttempt::Busy;
        }
        if !engine.kv_cache.begin_restore(plan, &state.cache_keys, self.running.len()) {
            return RestoreAttempt::Declined;
        }
        state.restores += 1;
        self.restoring = Some(state.id);
        RestoreAttempt::Begun
    }

    /// Moves a bounded amount to and from the prompt cache, between two steps.
    pub(super) fn advance_prompt_cache(&mut self, engine: &mut Engine) -> Result<()> {
        engine.allocate_pages()?;
        let kv_cache = &mut engine.kv_cache;
        kv_cache.advance_offload(self.running.iter().any(|state| state.new_tokens() > 0))?;
        let Some(id) = self.restoring else { return Ok(()) };
        if self.waiting.iter().all(|state| state.id != id) {
            kv_cache.cancel_restore();
        }
        self.totals.restored_tokens += kv_cache.advance_restore()? as u64;
        if !kv_cache.is_restoring() {
            self.restoring = None;
            self.is_full = false;
        }
        Ok(())
    }
}
