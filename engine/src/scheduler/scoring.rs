//! Runs the prompts of requests that ask for their log-probabilities.
//!
//! Such a prompt needs the logits of every row, so it runs in a small bucket of its own, and the
//! host keeps a few numbers of each row. Its last token then runs as any decode step does.

use super::batch::Batch;
use super::in_flight::ScheduledRequest;
use crate::{Engine, Result};

impl Batch {
    /// Queues a step that scores prompts, oldest first. Returns whether it did.
    pub(super) fn queue_scoring(&mut self, engine: &mut Engine) -> Result<bool> {
        let bucket = engine.layout().scoring_bucket(engine.chunk());
        let depths = self.running.iter().map(|state| engine.kv_cache.len(state.sequence));
        let rows = bucket.rows.min(engine.chunk_at(depths.max().unwrap_or(0)));
        let mut room = rows;
        let mut scheduled = Vec::new();
        for state in &self.running {
            let start = engine.kv_cache.len(state.sequence);
            let count = state.rows_to_score(start).min(room);
            if count > 0 && engine.kv_cache.make_room(state.sequence, count) {
                let tokens = state.tokens[start..][..count].to_vec();
                let entry = ScheduledRequest::new(state, start, tokens, 0);
                scheduled.push(ScheduledRequest { scored: count, ..entry });
                room -= count;
            }
        }
        if scheduled.is_empty() {
            return Ok(false);
        }
        self.has_prefilled = true;
        self.has_scored = true;
        self.totals.prefill_tokens += (rows - room) as u64;
        self.launch(engine, bucket, scheduled, None).map(|()| true)
    }
}
