//! One request while it waits or runs: its tokens so far, and how it chooses the next.

use std::collections::HashMap;
use std::time::Instant;

use strata_core::sampling::{Edit, Edits, NON_FINITE};

use super::event::{Finish, RequestId, Sampled, Summary, Timings};
use super::request::{Constraint, Request};
use crate::sampling::{DryState, LoopDetector, PenaltyState, sample};
use crate::speculative::Drafter;
use crate::{Engine, Error, Logprobs, Loop, Result};

/// A request that has been submitted and has not ended, with all that it has generated so far.
pub(crate) struct RequestState {
    pub id: RequestId,
    pub request: Request,
    /// The prompt, and then the output.
    pub tokens: Vec<u32>,
    /// The same as the KV cache knows them, with other ids at the positions of each image.
    pub cache_keys: Vec<u32>,
    /// Its row of the page table, while it runs.
    pub sequence: usize,
    /// What it is waiting for another request to compute, before it starts.
    pub(super) awaited: Option<AwaitedPrefix>,
    /// How often the prompt cache has begun to restore its prefix.
    pub(super) restores: usize,
    /// How many of the steps in flight sample a token for it.
    pub pending: usize,
    /// Its drafter, or `None` if it does not draft, or has stopped because of a loop.
    pub drafter: Option<Drafter>,
    /// The length of `tokens` at which it ends, if nothing stops it earlier.
    end: usize,
    vocabulary: usize,
    logits_len: usize,
    /// The entries for the prompt so far, until the first token takes them along.
    prompt_logprobs: Vec<Logprobs>,
    penalties: Option<PenaltyState>,
    dry: Option<DryState>,
    constraint: Option<Box<dyn Constraint>>,
    /// The edits for the next token, if they were made in advance.
    edits: Option<Result<Edits, String>>,
    detector: LoopDetector,
    pub found_loop: Option<Loop>,
    /// For each verification of drafts: the position of the first, their number, and how many were
    /// accepted.
    verifications: Vec<[usize; 3]>,
    pub started: Option<Instant>,
    pub timings: Timings,
}

/// The start of a waiting request's prompt, which a running request has yet to compute.
#[derive(Clone, Copy)]
pub(super) struct AwaitedPrefix {
    pub source: RequestId,
    pub len: usize,
}

impl RequestState {
    pub fn new(
        id: RequestId,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
        engine: &Engine,
    ) -> Self {
        let prompt = &request.prompt;
        let vocabulary = engine.vocabulary();
        let drafts = request.drafts && engine.layout().drafts.length > 0;
        Self {
            id,
            tokens: prompt.clone(),
            cache_keys: engine.cache_keys(prompt, &request.images),
            sequence: 0,
            awaited: None,
            restores: 0,
            pending: 0,
            drafter: drafts.then(|| Drafter::new(engine, prompt)),
            // The last token is sampled but never run, so it needs no place in the KV cache.
            end: prompt.len().saturating_add(request.max_new).min(engine.context() + 1),
            vocabulary,
            logits_len: engine.logits_len(),
            prompt_logprobs: Vec::new(),
            penalties: request
                .penalties
                .have_effect()
                .then(|| PenaltyState::new(request.penalties, prompt)),
            dry: request.dry.clone().map(|dry| DryState::new(dry, prompt)),
            constraint,
            edits: None,
            detector: LoopDetector::new(prompt.len()),
            found_loop: None,
            verifications: Vec::new(),
            started: None,
            timings: Timings::default(),
            request,
        }
    }

    /// Returns how many more tokens it may generate, beyond those in flight.
    pub fn tokens_left(&self) -> usize {
        self.end - self.tokens.len() - self.pending
    }

    /// Returns how many of its tokens may come from the cache. The last one has to run, and so
    /// do those that have yet to be scored, since the cache holds no logits.
    pub fn reuse_limit(&self) -> usize {
        let all =
            if self.is_scoring() { self.prompt_logprobs.len() } else { self.tokens.len() - 1 };
        if self.started.is_some() { all } else { self.request.reuse.min(all) }
    }

    /// Returns where a step from `start` ends, if it should end at `end` but must not cut an image.
    /// It ends before that image, or after it if it would otherwise be empty and `may_grow`.
    pub fn end_between_images(&self, start: usize, end: usize, may_grow: bool) -> usize {
        let mut spans = self.request.images.iter().map(|span| span.positions());
        match spans.find(|span| span.start < end && end < span.end) {
            None => end,
            Some(span) if span.start <= start && may_grow => span.end,
            Some(span) => span.start.max(start),
        }
    }

    fn is_scoring(&self) -> bool {
        self.request.prompt_logprobs.is_some() && self.new_tokens() == 0
    }

    /// Returns how many rows from position `start` on have to run in steps that score them.
    pub fn rows_to_score(&self, start: usize) -> usize {
        if self.is_scoring() { (self.tokens.len() - 1).saturating_sub(start) } else { 0 }
    }

    /// Scores the prompt's token after `position`, unless that was done before a preemption.
    pub fn score(&mut self, position: usize, logits: &[f32]) -> Result<()> {
        let logits = &logits[..self.vocabulary];
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::NonFinite { position });
        }
        if position == self.prompt_logprobs.len() {
            let count = self.request.prompt_logprobs.unwrap_or(0);
            self.prompt_logprobs.push(Logprobs::new(logits, self.tokens[position + 1], count));
        }
        Ok(())
    }

    /// Returns how many tokens it has generated.
    pub fn new_tokens(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// Returns whether anything may change the logits before a token is sampled from them.
    pub fn edits_logits(&self) -> bool {
        self.constraint.is_some()
            || self.penalties.is_some()
            || self.dry.is_some()
            || !self.request.logit_bias.is_empty()
    }

    /// Returns whether it reports logits or log-probabilities.
    pub fn reports_logits(&self) -> bool {
        self.request.logits || self.request.logprobs.is_some()
    }

    /// Makes the edits for the next token, and returns them. An error is kept for [`Self::take`].
    pub fn prepare_edits(&mut self) -> Option<&Edits> {
        let edits = self.edits.take().unwrap_or_else(|| self.make_edits());
        self.edits.insert(edits).as_ref().ok()
    }

    /// Appends the next token. It is the one that the device `sampled`, unless the host is to sample
    /// it from the `logits`.
    pub fn take(&mut self, sampled: u32, logits: &[f32], is_on_host: bool) -> Result<Sampled> {
        let position = self.tokens.len() - 1;
        if sampled == NON_FINITE {
            return Err(Error::NonFinite { position });
        }
        let edits = self.edits.take().unwrap_or_else(|| self.make_edits()).map_err(Error::Input)?;
        let id = match is_on_host {
            true => self.sample_on_host(logits, &edits, position as u32),
            false => Some(sampled).filter(|&id| edits.allows(id as usize)),
        };
        // A banned token has the highest logit only if every other is banned or masked.
        let id = id.filter(|&id| !self.request.logit_bias.contains(&(id, Request::BAN)));
        let id = id.ok_or_else(|| {
            Error::Input(format!("no token is allowed at position {}", position + 1))
        })?;
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(id).map_err(Error::Input)?;
        }
        self.push(id);
        let logprobs = self.request.logprobs;
        Ok(Sampled {
            id,
            logits: if self.request.logits { logits.to_vec() } else { Vec::new() },
            logprobs: logprobs.map(|count| Logprobs::new(&logits[..self.vocabulary], id, count)),
            prompt_logprobs: std::mem::take(&mut self.prompt_logprobs),
        })
    }

    /// Returns why its latest token is its last, if it is.
    pub fn finish(&self) -> Option<Finish> {
        if self.tokens.last().is_some_and(|id| self.request.stop_tokens.contains(id)) {
            Some(Finish::Stop)
        } else if self.request.stop_on_loop && self.found_loop.is_some() {
            Some(Finish::Loop)
        } else {
            (self.tokens.len() == self.end).then_some(Finish::Length)
        }
    }

    /// Counts the drafts that a step has verified, the first of which was at `position`.
    pub fn record_verification(&mut self, position: usize, drafted: usize, accepted: usize) {
        self.verifications.push([position, drafted, accepted]);
        self.timings.drafted_tokens += drafted;
        self.timings.accepted_tokens += accepted;
        self.discount_loop();
    }

    pub fn summary(&self, finish: Finish) -> Summary {
        Summary {
            finish,
            prompt_tokens: self.request.prompt.len(),
            new_tokens: self.new_tokens(),
            timings: self.timings,
            found_loop: self.found_loop,
        }
    }

    /// Returns the penalties, the bias and the mask for the next token.
    fn make_edits(&mut self) -> Result<Edits, String> {
        let mut mask = None;
        if let Some(constraint) = &mut self.constraint {
            let mut words = vec![0; self.logits_len.div_ceil(32)];
            mask = constraint.allow(&mut words[..self.vocabulary.div_ceil(32)])?.then_some(words);
        }
        let penalized = self.penalties.iter().flat_map(PenaltyState::edits);
        let mut entries: HashMap<_, _> = penalized.map(|edit| (edit.id, edit)).collect();
        let repeats = self.dry.iter().flat_map(|dry| dry.offsets(&self.tokens));
        for (id, offset) in repeats.chain(self.request.logit_bias.iter().copied()) {
            entries.entry(id).or_insert(Edit { id, is_repeated: false, offset: 0.0 }).offset +=
                offset;
        }
        let repetition = self.request.penalties.repetition;
        Ok(Edits { repetition, entries: entries.into_values().collect(), mask })
    }

    /// Samples a token from the edited logits, or returns `None` if all are banned.
    fn sample_on_host(&self, logits: &[f32], edits: &Edits, position: u32) -> Option<u32> {
        let mut edited = vec![0.0; self.vocabulary];
        edits.apply(&logits[..self.vocabulary], &mut edited, f32::NEG_INFINITY);
        match &self.request.chain {
            Some(chain) => chain.sample(&mut edited, self.request.sampler, position),
            None => sample(&edited, self.request.sampler, position),
        }
    }

    fn push(&mut self, id: u32) {
        let elapsed = self.started.map(|started| started.elapsed()).unwrap_or_default();
        let earlier = self.new_tokens();
        let timings = &mut self.timings;
        if earlier == 0 {
            timings.prefill_tokens = self.tokens.len() - timings.reused_tokens;
            timings.prefill = elapsed;
        } else {
            timings.decode_tokens = earlier;
            timings.decode = elapsed - timings.prefill;
        }
        self.tokens.push(id);
        self.cache_keys.push(id);
        self.penalties.iter_mut().for_each(|penalties| penalties.push(&self.tokens));
        self.dry.iter_mut().for_each(|dry| dry.push(&self.tokens));
        self.drafter.iter_mut().for_each(|drafter| drafter.push(&self.tokens));
        self.found_loop = self.found_loop.or_else(|| self.detector.push(id));
        self.discount_loop();
    }

    /// Stops drafting once a loop is found, and takes the drafts within it out of the counts. Those
    /// are nearly always accepted, which says nothing of their worth.
    fn discount_loop(&mut self) {
        let Some(Loop { position, period }) = self.found_loop else { return };
        self.drafter = None;
        while let Some([_, drafted, accepted]) =
            self.verifications.pop_if(|x| x[0] >= position + period)
        {
            self.timings.drafted_tokens -= drafted;
            self.timings.accepted_tokens -= accepted;
        }
    }
}

/// Returns how many of a request's tokens, known or in flight, no step has taken in yet.
pub(super) fn backlog(engine: &Engine, state: &RequestState) -> usize {
    (state.tokens.len() + state.pending).saturating_sub(engine.kv_cache.len(state.sequence))
}
