//! Takes the results of a step that has run: emits its tokens, accepts or rejects its drafts, and
//! ends the requests that are done.

use std::sync::Arc;

use super::batch::Batch;
use super::event::{Event, Finish};
use super::in_flight::{ScheduledRequest, StepInFlight};
use super::request_state::RequestState;
use crate::speculative::MtpPart;
use crate::{Bucket, Engine, Error, PendingRead, Result};

/// The result of one step for one request.
struct StepResult {
    /// The request's index among those that run.
    index: usize,
    /// The position of its first row.
    start: usize,
    /// Its first row in the step.
    row: usize,
    /// How many of its rows stay in the KV cache.
    kept: usize,
    /// How the request has ended, if it has.
    end: Option<Result<Finish>>,
}

impl Batch {
    /// Waits for a step, and hands each request its results.
    pub(super) fn finish_step(&mut self, engine: &mut Engine, queued: StepInFlight) -> Result<()> {
        let StepInFlight { step, scheduled, sampled, hidden, .. } = queued;
        // The host makes the edits that it needs itself while the device is still busy.
        for entry in scheduled.iter().filter(|entry| entry.is_on_host) {
            self.running.iter_mut().find(|x| x.id == entry.id).map(RequestState::prepare_edits);
        }
        let sampled = sampled.ok_or_else(|| Error::internal("a step got no edits"))?.wait()?;
        let mut results = Vec::new();
        let mut row = 0;
        let mut first = 0;
        for entry in scheduled {
            let start = entry.start;
            let rows = entry.tokens.len();
            let own = &sampled[first..][..entry.wanted];
            // A request that has ended since is no longer running.
            if let Some(index) = self.running.iter().position(|state| state.id == entry.id) {
                let (kept, end) = self.emit_tokens(engine, index, entry, own)?;
                results.push(StepResult { index, start, row, kept, end });
            }
            row += rows;
            first += own.len();
        }
        if let Some(hidden) = hidden {
            self.run_mtp_head(engine, step.bucket(), &results, &hidden.wait()?)?;
        }
        for StepResult { index, end, .. } in results.into_iter().rev() {
            if let Some(outcome) = end {
                self.end(engine, index, outcome.map_err(Arc::new));
            }
        }
        Ok(())
    }

    /// Emits a request's sampled tokens, up to and including the first that differs from its draft.
    /// Returns how many of its rows stay in the KV cache, and how the request has ended, if it has.
    fn emit_tokens(
        &mut self,
        engine: &mut Engine,
        index: usize,
        entry: ScheduledRequest,
        sampled: &[u32],
    ) -> Result<(usize, Option<Result<Finish>>)> {
        let state = &mut self.running[index];
        let rows = entry.tokens.len();
        let logits = entry.logits.map(PendingRead::wait).transpose()?.unwrap_or_default();
        let mut logits = logits.chunks(engine.logits_len());
        if sampled.is_empty() {
            if let Err(error) =
                (entry.start..).zip(logits).try_for_each(|(at, row)| state.score(at, row))
            {
                return Ok((rows, Some(Err(error))));
            }
            // A preempted request recomputes tokens whose progress it has already reported.
            let reused = state.timings.reused_tokens;
            if state.new_tokens() == 0 && entry.start >= reused {
                let done = entry.start + rows - reused;
                let total = state.tokens.len() - reused;
                self.events.push((state.id, Event::Prefill { done, total }));
            }
            return Ok((rows, None));
        }
        state.pending -= 1;
        let drafts = &entry.tokens[rows + 1 - sampled.len()..];
        let mut accepted = 0;
        let end = loop {
            let own = logits.next().unwrap_or_default();
            let token = match state.take(sampled[accepted], own, entry.is_on_host) {
                Ok(token) => token,
                Err(error) => break Some(Err(error)),
            };
            let is_accepted = drafts.get(accepted) == Some(&token.id);
            let finish = state.finish();
            engine.kv_cache.record_fed_token(state.sequence, token.id);
            self.events.push((state.id, Event::Token(token)));
            self.totals.generated_tokens += 1;
            accepted += usize::from(is_accepted);
            if finish.is_some() || !is_accepted {
                break finish.map(Ok);
            }
        };
        let kept = rows - drafts.len() + accepted;
        if !drafts.is_empty() {
            state.record_verification(entry.start + 1, drafts.len(), accepted);
            engine.kv_cache.commit(state.sequence, entry.start, entry.start + kept)?;
        }
        Ok((kept, end))
    }

    /// Runs the MTP head over the positions that a step has added, and gives each drafter its
    /// draft.
    fn run_mtp_head(
        &mut self,
        engine: &mut Engine,
        bucket: Bucket,
        results: &[StepResult],
        hidden: &[f32],
    ) -> Result<()> {
        let hidden_size = engine.layout().drafts.mtp_hidden_size.unwrap_or_default();
        let mut parts = Vec::new();
        let mut drafting = Vec::new();
        for &StepResult { index, start, row, kept, ref end } in results {
            let state = &self.running[index];
            let tokens = &state.tokens[start + 1..state.tokens.len().min(start + 1 + kept)];
            let wants_draft = end.is_none()
                && start + 1 + kept == state.tokens.len()
                && self.running.len() <= engine.layout().max_wanted(usize::MAX);
            drafting.extend(wants_draft.then_some(index));
            parts.push(MtpPart {
                sequence: state.sequence,
                start,
                tokens,
                hidden: &hidden[row * hidden_size..][..tokens.len() * hidden_size],
                sampler: wants_draft.then_some(state.request.sampler),
            });
        }
        for (index, mtp_draft) in
            drafting.into_iter().zip(engine.run_mtp_head(bucket.rows, &parts)?)
        {
            if let Some(drafter) = &mut self.running[index].drafter {
                drafter.mtp_draft = mtp_draft;
            }
        }
        Ok(())
    }
}
