//! Chooses the next step, and queues it.
//!
//! Prefill steps and decode steps take turns, so a stream waits for at most one chunk, and decoding
//! always runs from a recording. Short prompts take turns with the oldest prompt in the same way.

use strata_core::decoder::LOGITS;

use super::batch::Batch;
use super::in_flight::{ScheduledRequest, StepInFlight};
use super::request_state::{RequestState, backlog};
use crate::executor::draft_settings::MAX_VERIFY_ROWS;
use crate::executor::head::{HIDDEN, SAMPLED};
use crate::speculative::{Drafter, Proposal};
use crate::{Bucket, Engine, Output, Result, StepPart};

/// While any request decodes, a prefill chunk is divided by this, to bound the pause in its stream.
const CHUNK_DIVISOR: usize = 4;
/// The fewest tokens to which that division shortens a chunk.
const SHORT_CHUNK: usize = 128;
/// The most steps for shorter prompts that come between two chunks of the oldest prompt.
const MAX_PASSING_STEPS: usize = 4;

/// The index of a running request, and its [`backlog`].
type PendingPrompt = (usize, usize);

impl Batch {
    /// Admits waiting requests, and queues one step. Returns false if nothing can be queued until a
    /// step has ended.
    pub(super) fn queue_next(&mut self, engine: &mut Engine) -> Result<bool> {
        self.admit_waiting(engine);
        let mut kinds = [Self::queue_prompts, Self::queue_decode];
        kinds.rotate_left(usize::from(self.has_prefilled));
        Ok(kinds[0](self, engine)? || kinds[1](self, engine)?)
    }

    /// Returns the most prompt tokens that the next step may take. Beside a stream that is a short
    /// chunk for each prompt, since a burst of prompts is read sooner in fewer steps.
    pub(super) fn chunk(&self, engine: &Engine) -> usize {
        if self.running.iter().all(|state| state.new_tokens() == 0) {
            return engine.chunk();
        }
        let short = (engine.chunk() / CHUNK_DIVISOR).max(SHORT_CHUNK);
        let prompts = self.running.iter().filter(|state| backlog(engine, state) > 1).count();
        // The buckets for prompts double in size.
        (short << prompts.max(1).ilog2()).min(engine.reserved_chunk())
    }

    /// Queues a step for prompts, if any request has one left. Those that are scored take turns
    /// with the others. Returns whether it did.
    fn queue_prompts(&mut self, engine: &mut Engine) -> Result<bool> {
        let mut kinds = [Self::queue_scoring, Self::queue_prefill];
        kinds.rotate_left(usize::from(self.has_scored));
        Ok(kinds[0](self, engine)? || kinds[1](self, engine)?)
    }

    /// Queues a step for the prompts that are not being scored. Returns whether it did.
    fn queue_prefill(&mut self, engine: &mut Engine) -> Result<bool> {
        let unscored_backlog = |state: &RequestState| {
            let is_scored = state.rows_to_score(engine.kv_cache.len(state.sequence)) > 0;
            if is_scored { 0 } else { backlog(engine, state) }
        };
        let backlogs = self.running.iter().map(unscored_backlog).enumerate();
        let mut prompts = Vec::from_iter(backlogs.filter(|&(_, backlog)| backlog > 1));
        let Some((_, later)) = prompts.split_first_mut() else { return Ok(false) };
        later.sort_by_key(|&(_, backlog)| backlog);

        let chunk = self.chunk(engine);
        let rows = self.queue_chunk(engine, self.passing(&prompts, chunk))?;
        if rows > 0 {
            self.passed += rows.max(chunk.div_ceil(MAX_PASSING_STEPS));
            return Ok(true);
        }
        self.passed = 0;
        Ok(self.queue_chunk(engine, &prompts)? > 0)
    }

    /// Returns the prompts that get the next step in place of the oldest. `prompts` has the oldest
    /// first, and then the others from short to long.
    fn passing<'a>(&self, prompts: &'a [PendingPrompt], chunk: usize) -> &'a [PendingPrompt] {
        if self.passed >= chunk || prompts.iter().map(|x| x.1).sum::<usize>() <= chunk {
            return &[];
        }
        let oldest = prompts[0].1;
        let later = &prompts[1..];
        let mut rows = 0;
        let passing = later.iter().take_while(|&&(_, backlog)| {
            // A prompt that cannot end in this step would only delay those that can.
            let fits = rows == 0 || rows + backlog <= chunk;
            rows += backlog;
            // Taking turns with a prompt of about the same length would make both end late.
            fits && 2 * backlog <= oldest
        });
        &later[..passing.count()]
    }

    /// Queues one step that takes tokens from `prompts` in order. Returns how many it took.
    fn queue_chunk(&mut self, engine: &mut Engine, prompts: &[PendingPrompt]) -> Result<usize> {
        let prompts = &prompts[..engine.layout().max_wanted(prompts.len())];
        let depths = prompts.iter().map(|x| engine.kv_cache.len(self.running[x.0].sequence));
        let chunk = self.chunk(engine).min(engine.chunk_at(depths.max().unwrap_or(0)));
        let mut room = self.rows_for(prompts.iter().map(|x| x.1).sum::<usize>().min(chunk));
        let mut scheduled = Vec::new();
        for &(index, backlog) in prompts {
            let state = &mut self.running[index];
            let start = engine.kv_cache.len(state.sequence);
            let mut count = backlog.min(room);
            if engine.attends_both_ways() {
                count =
                    state.end_between_images(start, start + count, scheduled.is_empty()) - start;
            }
            if count > 0 && engine.kv_cache.make_room(state.sequence, count) {
                match engine.embed_images(state.sequence, start..start + count) {
                    Ok(tiles) => state.timings.encoded_tiles += tiles,
                    Err(error) if error.is_device_lost() => return Err(error),
                    // The other requests go on, in a step that is chosen afresh.
                    Err(error) => {
                        self.end(engine, index, Err(error.into()));
                        return Ok(count);
                    }
                }
                let tokens = state.cache_keys[start..][..count].to_vec();
                let wanted = usize::from(count == backlog);
                scheduled.push(ScheduledRequest::new(state, start, tokens, wanted));
                room = room.saturating_sub(count);
            }
        }
        let rows = scheduled.iter().map(|entry| entry.tokens.len()).sum();
        if rows == 0 {
            return Ok(0);
        }
        scheduled.sort_by_key(|entry| self.running.iter().position(|state| state.id == entry.id));
        let bucket = self.bucket_for(rows, scheduled.iter().map(|entry| entry.wanted).sum());
        self.has_prefilled = true;
        self.has_scored = false;
        self.totals.prefill_tokens += rows as u64;
        self.launch(engine, bucket, scheduled, None).map(|()| rows)
    }

    /// Returns how many of `rows` to take. Rather than leave much of a large bucket empty, it fills
    /// the bucket below.
    fn rows_for(&self, rows: usize) -> usize {
        let holding = self.bucket_for(rows, 0).rows;
        let below = self.buckets.iter().map(|bucket| bucket.rows).rfind(|&below| below < rows);
        let is_wasteful =
            !self.is_single_request && holding - rows > (holding / 4).max(SHORT_CHUNK);
        below.filter(|_| is_wasteful).unwrap_or(rows)
    }

    /// Returns the smallest prepared bucket that holds such a step.
    fn bucket_for(&self, rows: usize, wanted: usize) -> Bucket {
        let holds = |bucket: &&Bucket| match bucket.output {
            Output::Token => bucket.rows >= rows && bucket.wanted >= wanted,
            Output::Nothing => bucket.rows >= rows && wanted == 0,
            _ => false,
        };
        let exact = Bucket::holding(rows, wanted, Output::Token);
        self.buckets.iter().find(holds).copied().unwrap_or(exact)
    }

    /// Queues a decode step, with drafts where they are likely to pay. Returns whether it did.
    fn queue_decode(&mut self, engine: &mut Engine) -> Result<bool> {
        let is_ready = |index: &usize| {
            let state = &self.running[*index];
            backlog(engine, state) == 1 && state.tokens_left() > 0
        };
        let ready = (0..self.running.len()).filter(is_ready);
        let (mut known, mut unknown): (Vec<_>, Vec<_>) =
            ready.partition(|&index| self.running[index].pending == 0);
        let has_room = |engine: &mut Engine, index: usize| {
            engine.kv_cache.make_room(self.running[index].sequence, 1)
        };
        if known.is_empty() {
            unknown.retain(|&index| has_room(engine, index));
            return self.queue_ahead(engine, &unknown);
        }
        // Those that are ready wait for the others, so that they all go on in one step.
        if self.in_flight.iter().any(|queued| queued.is_decode) {
            return Ok(false);
        }
        known.retain(|&index| has_room(engine, index));
        let mut scheduled = Vec::new();
        for &index in &known {
            let state = &mut self.running[index];
            state.drafter.iter_mut().for_each(|drafter| drafter.count_misses(engine));
            let mut tokens = vec![state.tokens[state.tokens.len() - 1]];
            tokens.extend(draft(engine, state, known.len())?);
            let wanted = tokens.len();
            scheduled.push(ScheduledRequest::new(state, state.tokens.len() - 1, tokens, wanted));
        }
        self.queue_tokens(engine, scheduled, None)
    }

    /// Queues the decode step that follows the latest one, feeding its tokens on the device before
    /// the host has seen them. Returns false if the host has to see them first.
    fn queue_ahead(&mut self, engine: &mut Engine, indices: &[usize]) -> Result<bool> {
        let Some(latest) = self.in_flight.back() else { return Ok(false) };
        let source = latest.step.bucket();
        let count = indices.len();
        let states = || indices.iter().map(|&index| &self.running[index]);
        let sampling =
            latest.scheduled.iter().filter(|entry| entry.wanted > 0).map(|entry| entry.id);
        let must_wait = |state: &RequestState| {
            let most = most_drafts(engine, state, count);
            let drafts = state.drafter.as_ref().is_some_and(|drafter| drafter.is_promising(most));
            state.pending > 1 || drafts
        };
        let fits = Bucket::holding(count, count, Output::Token).rows == source.wanted;
        if engine.host_rows.is_needed()
            || !fits
            || latest.scheduled.iter().any(|entry| entry.is_on_host)
            || engine.program(source).is_err()
            || !sampling.eq(states().map(|state| state.id))
            || states().any(must_wait)
        {
            return Ok(false);
        }
        let scheduled = states()
            .map(|state| ScheduledRequest::new(state, state.tokens.len(), vec![0], 1))
            .collect();
        self.queue_tokens(engine, scheduled, Some(source))
    }

    fn queue_tokens(
        &mut self,
        engine: &mut Engine,
        scheduled: Vec<ScheduledRequest>,
        fed_by: Option<Bucket>,
    ) -> Result<bool> {
        let rows = scheduled.iter().map(|entry| entry.tokens.len()).sum();
        if rows == 0 {
            return Ok(false);
        }
        self.has_prefilled = false;
        self.launch(engine, Bucket::holding(rows, rows, Output::Token), scheduled, fed_by)
            .map(|()| true)
    }

    /// Queues a step and the reads of its outputs. `scheduled` is in the order of the running
    /// requests.
    pub(super) fn launch(
        &mut self,
        engine: &mut Engine,
        bucket: Bucket,
        mut scheduled: Vec<ScheduledRequest>,
        fed_by: Option<Bucket>,
    ) -> Result<()> {
        let is_decode = !self.has_prefilled;
        // Too many requests leave no rows for drafts, so the MTP head would only slow them down.
        let may_draft = !is_decode || most_rows_each(scheduled.len()) > 0;
        let is_scheduled =
            |state: &&mut RequestState| scheduled.iter().any(|entry| entry.id == state.id);
        let states = Vec::from_iter(self.running.iter_mut().filter(is_scheduled));
        let parts = states.iter().zip(&scheduled).map(|(state, entry)| StepPart {
            sequence: state.sequence,
            tokens: &entry.tokens,
            wanted: entry.wanted + entry.scored,
            sampler: state.request.sampler,
        });
        let step = engine.queue(bucket, &Vec::from_iter(parts), fed_by)?;
        let mut awaits_edits = false;
        let mut first = 0;
        let mut feeds_mtp_head = false;
        for (state, entry) in states.into_iter().zip(&mut scheduled) {
            let rows = first..first + entry.wanted + entry.scored;
            first = rows.end;
            state.pending += usize::from(entry.wanted > 0);
            feeds_mtp_head |= may_draft && state.drafter.as_ref().is_some_and(Drafter::uses_head);
            if entry.wanted > 0 {
                // The edits for a row of drafts depend on the token of the row before.
                let can_resample = entry.wanted == 1 && engine.can_resample();
                entry.is_on_host =
                    state.request.chain.is_some() || (state.edits_logits() && !can_resample);
                awaits_edits |= state.edits_logits() && !entry.is_on_host;
            }
            if entry.scored > 0 || entry.is_on_host || (entry.wanted > 0 && state.reports_logits())
            {
                entry.logits = Some(engine.rows_later(&step, LOGITS, rows)?);
            }
        }
        let sampled = (!awaits_edits).then(|| engine.ids_later(&step, SAMPLED)).transpose()?;
        let rows = scheduled.iter().map(|entry| entry.tokens.len()).sum();
        let hidden =
            feeds_mtp_head.then(|| engine.rows_later(&step, HIDDEN, 0..rows)).transpose()?;
        let blocks_look_ahead = feeds_mtp_head || scheduled.iter().any(|entry| entry.wanted > 1);
        self.in_flight.push_back(StepInFlight {
            step,
            scheduled,
            is_decode,
            blocks_look_ahead,
            sampled,
            hidden,
        });
        self.totals.steps += 1;
        self.send_edits(engine)
    }
}

/// Returns the most drafts that a request may have in a step of `batch_size` requests.
fn most_drafts(engine: &Engine, state: &RequestState, batch_size: usize) -> usize {
    let length = engine.layout().drafts.length;
    most_rows_each(batch_size).min(length).min(state.tokens_left().saturating_sub(1))
}

/// Returns the rows that a step of `batch_size` requests has for the drafts of each.
fn most_rows_each(batch_size: usize) -> usize {
    (MAX_VERIFY_ROWS / batch_size).saturating_sub(1)
}

/// Returns a request's drafts for the next step, or none if the KV cache has no room for them.
fn draft(engine: &mut Engine, state: &RequestState, batch_size: usize) -> Result<Vec<u32>> {
    let most = most_drafts(engine, state, batch_size);
    let sequence = state.sequence;
    let proposal = state.drafter.as_ref().map(|drafter| drafter.propose(&state.tokens, most));
    let drafts = match proposal {
        Some(Proposal::Tokens(tokens)) => tokens,
        Some(Proposal::Mtp(first, count))
            if engine.kv_cache.take_pages(sequence, state.tokens.len() + count) =>
        {
            engine.extend_mtp_drafts(sequence, state.request.sampler, first, count)?
        }
        _ => Vec::new(),
    };
    let has_room =
        drafts.is_empty() || engine.kv_cache.make_room_for_drafts(sequence, drafts.len());
    Ok(if has_room { drafts } else { Vec::new() })
}
