//! The decode loop: the requests that share an engine, and the steps in flight for them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::event::{Counters, Event, Finish, RequestId};
use super::in_flight::StepInFlight;
use super::request::{Constraint, Request};
use super::request_state::RequestState;
use crate::{Bucket, Engine, Error, Result};

/// The waiting and running requests of one engine. Both a `Scheduler` and a `Generation` drive one.
#[derive(Default)]
pub(crate) struct Batch {
    /// The buckets that have been prepared for it.
    pub buckets: BTreeSet<Bucket>,
    /// Whether it has only one request, which takes over sequence 0 and leaves its tokens there.
    pub is_single_request: bool,
    pub(super) waiting: VecDeque<RequestState>,
    /// The running requests, oldest first.
    pub running: Vec<RequestState>,
    pub(super) in_flight: VecDeque<StepInFlight>,
    /// The events that its owner has not yet taken.
    pub events: Vec<(RequestId, Event)>,
    pub(super) totals: Counters,
    /// Whether no request can start until one ends.
    pub(super) is_full: bool,
    /// Whether the latest step was for prompts.
    pub(super) has_prefilled: bool,
    /// Whether the latest step for prompts has scored them.
    pub(super) has_scored: bool,
    /// The tokens that shorter prompts have been charged since the oldest prompt last ran.
    pub(super) passed: usize,
    /// The waiting request whose prefix is being restored. A sequence is reserved for it.
    pub(super) restoring: Option<RequestId>,
    next_id: u64,
}

impl Batch {
    /// Checks a request, and adds it to the queue.
    pub fn submit(
        &mut self,
        engine: &Engine,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
    ) -> Result<RequestId> {
        request.check(engine)?;
        self.next_id += 1;
        let state = RequestState::new(RequestId(self.next_id), request, constraint, engine);
        match state.tokens_left() {
            0 => self.report(&state, Ok(Finish::Length)),
            _ => self.waiting.push_back(state),
        }
        Ok(RequestId(self.next_id))
    }

    /// Fills the device's queue, and waits for the oldest step in it. After an error, the
    /// requests that run cannot go on.
    pub fn step(&mut self, engine: &mut Engine) -> Result<()> {
        self.cancel(engine, |state| state.request.cancel.is_cancelled());
        self.advance_prompt_cache(engine)?;
        while self.in_flight.len() <= engine.look_ahead()
            && !self
                .in_flight
                .iter()
                .any(|queued| queued.blocks_look_ahead || queued.sampled.is_none())
            && self.queue_next(engine)?
        {}
        match self.in_flight.pop_front() {
            Some(queued) => {
                self.finish_step(engine, queued)?;
                self.send_edits(engine)?;
                // An idle server has nothing to gain, and its next request may be long.
                let pages = (!self.running.is_empty()).then(|| engine.kv_cache.count_step());
                pages.flatten().map_or(Ok(()), |pages| engine.shrink_kv_cache(pages))
            }
            None if self.running.is_empty() || self.restoring.is_some() => {
                engine.kv_cache.wait_for_disk();
                Ok(())
            }
            None => self.preempt(engine),
        }
    }

    /// Returns whether it is worth trying to admit a request.
    pub(super) fn has_room(&self, engine: &Engine) -> bool {
        let reserved = usize::from(self.restoring.is_some());
        !self.is_full && self.running.len() + reserved < engine.sequences()
    }

    /// Gives a free sequence to the request at `index` of the queue. Returns false if its prompt
    /// does not fit in the KV cache.
    pub fn admit(&mut self, engine: &mut Engine, index: usize) -> bool {
        let Some(mut state) = self.waiting.remove(index) else { return false };
        let is_free = |row: &usize| self.running.iter().all(|other| other.sequence != *row);
        state.sequence = (0..).find(is_free).unwrap_or_default();
        let kv_cache = &mut engine.kv_cache;
        let sequence = state.sequence;
        let len = state.tokens.len();
        let most = state.reuse_limit();
        if self.is_single_request {
            kv_cache.rewind(sequence, &state.cache_keys, most);
            // A KV cache that grows then does so once, before the buckets are prepared.
            kv_cache.take_pages(sequence, len);
        } else {
            kv_cache.resume(sequence, &state.cache_keys, most);
            // Leave a page for each running request, or the next step might preempt this one.
            let fits = kv_cache.has_pages_for(sequence, len, self.running.len());
            if !(fits && kv_cache.take_pages(sequence, len)) {
                kv_cache.move_to_cached(sequence);
                self.waiting.insert(index, state);
                // Those before it may still fit.
                self.is_full = index == 0;
                return false;
            }
        }
        if state.started.is_none() {
            let reused = kv_cache.len(sequence);
            state.started = Some(Instant::now());
            state.timings.reused_tokens = reused;
            self.totals.reused_tokens += reused as u64;
            self.events.push((state.id, Event::Prefill { done: 0, total: len - reused }));
        }
        engine.attach_images(sequence, &state.request.images, &state.cache_keys);
        self.running.push(state);
        true
    }

    /// Ends every waiting or running request for which `is_cancelled` is true.
    pub fn cancel(&mut self, engine: &mut Engine, is_cancelled: impl Fn(&RequestState) -> bool) {
        while let Some(index) = self.running.iter().position(&is_cancelled) {
            self.end(engine, index, Ok(Finish::Cancelled));
        }
        while let Some(index) = self.waiting.iter().position(&is_cancelled) {
            self.is_full &= index > 0;
            if let Some(state) = self.waiting.remove(index) {
                self.report(&state, Ok(Finish::Cancelled));
            }
        }
    }

    /// Ends every request with `error`, and drops the steps in flight.
    pub fn fail_all(&mut self, engine: &mut Engine, error: Arc<Error>) {
        self.in_flight.clear();
        engine.kv_cache.cancel_restore();
        while !self.running.is_empty() {
            self.end(engine, 0, Err(error.clone()));
        }
        while let Some(state) = self.waiting.pop_front() {
            self.report(&state, Err(error.clone()));
        }
    }

    /// Ends the running request at `index`, and caches its sequence for reuse. A step in flight may
    /// still hold its last token, which only makes the cached sequence one token longer.
    pub(super) fn end(
        &mut self,
        engine: &mut Engine,
        index: usize,
        outcome: Result<Finish, Arc<Error>>,
    ) {
        let state = self.running.remove(index);
        engine.attach_images(state.sequence, &[], &[]);
        match &outcome {
            Err(error) if !matches!(**error, Error::Input(_) | Error::NoRoom(_)) => {
                // The fault may lie in a page that it has shared.
                engine.kv_cache.clear(state.sequence);
                engine.kv_cache.drop_cached();
                if matches!(**error, Error::NonFinite { .. }) {
                    engine.kv_cache.forget_offloaded(&state.cache_keys);
                }
            }
            _ if self.is_single_request => {}
            _ => engine.kv_cache.move_to_cached(state.sequence),
        }
        self.is_full = false;
        self.report(&state, outcome);
    }

    /// Counts a request that has ended, and emits its last event.
    fn report(&mut self, state: &RequestState, outcome: Result<Finish, Arc<Error>>) {
        let totals = &mut self.totals;
        totals.drafted_tokens += state.timings.drafted_tokens as u64;
        totals.accepted_tokens += state.timings.accepted_tokens as u64;
        totals.loops += u64::from(state.found_loop.is_some());
        *if outcome.is_ok() { &mut totals.finished } else { &mut totals.failed } += 1;
        let event =
            outcome.map_or_else(Event::Failed, |finish| Event::Finished(state.summary(finish)));
        self.events.push((state.id, event));
    }

    /// Sends the youngest request back to the queue, when no request has room for a step. What it
    /// has computed stays cached until the others need the room.
    fn preempt(&mut self, engine: &mut Engine) -> Result<()> {
        let Some(mut state) = self.running.pop() else { return Ok(()) };
        if self.running.is_empty() {
            self.running.push(state);
            return Err(Error::internal("the cache has no room for one sequence"));
        }
        engine.kv_cache.move_to_cached(state.sequence);
        state.drafter.iter_mut().for_each(|drafter| drafter.mtp_draft = None);
        self.waiting.push_front(state);
        self.totals.preemptions += 1;
        self.is_full = true;
        Ok(())
    }
}
