//! One request while it waits or runs: its tokens so far, and how it chooses the next.

use std::time::Instant;

use strata_core::sampling::NON_FINITE;

use super::admission::AwaitedPrefix;
use super::{Finish, RequestId, Sampled, Summary, Timings};
use crate::sampling::loops::LoopDetector;
use crate::sampling::penalties::Penalized;
use crate::sampling::sampler::draw;
use crate::speculative::Drafter;
use crate::{Constraint, Engine, Error, Logprobs, Loop, Penalties, Request, Result};

pub(crate) struct Job {
    pub id: RequestId,
    pub request: Request,
    /// The prompt, and then the output.
    pub tokens: Vec<u32>,
    /// Its row of the page table, while it runs.
    pub sequence: usize,
    /// What it is waiting for another request to compute, before it starts.
    pub(super) awaited: Option<AwaitedPrefix>,
    /// How many of the steps in flight give it a token.
    pub pending: usize,
    /// `None` if it makes no drafts, or no more.
    pub drafter: Option<Drafter>,
    /// How many tokens it has in the end, if nothing stops it.
    end: usize,
    vocabulary: usize,
    penalized: Option<Penalized>,
    masked: Option<Masked>,
    detector: LoopDetector,
    pub found_loop: Option<Loop>,
    /// For each check of drafts: the position of the first, their number, and how many were right.
    checks: Vec<[usize; 3]>,
    pub started: Option<Instant>,
    pub timings: Timings,
}

struct Masked {
    constraint: Box<dyn Constraint>,
    mask: Vec<u32>,
    /// What the constraint has said of the next token, once it has been asked.
    answer: Option<Result<bool, String>>,
}

impl Masked {
    fn ask(&mut self) -> Result<bool, String> {
        self.answer.take().unwrap_or_else(|| {
            self.mask.fill(0);
            self.constraint.allow(&mut self.mask)
        })
    }
}

impl Job {
    pub fn new(
        id: RequestId,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
        engine: &Engine,
    ) -> Self {
        let (prompt, vocabulary) = (&request.prompt, engine.vocabulary());
        let mask = || vec![0; vocabulary.div_ceil(32)];
        let drafts = request.drafts && engine.layout().drafts.length > 0;
        Self {
            id,
            tokens: prompt.clone(),
            sequence: 0,
            awaited: None,
            pending: 0,
            drafter: drafts.then(|| Drafter::new(engine, prompt)),
            // The last token is sampled but never run, so it needs no place in the cache.
            end: prompt.len().saturating_add(request.max_new).min(engine.context() + 1),
            vocabulary,
            penalized: (request.penalties != Penalties::NONE)
                .then(|| Penalized::new(request.penalties, prompt)),
            masked: constraint.map(|constraint| Masked { constraint, mask: mask(), answer: None }),
            detector: LoopDetector::new(prompt.len()),
            found_loop: None,
            checks: Vec::new(),
            started: None,
            timings: Timings::default(),
            request,
        }
    }

    /// How many more tokens it may give, beyond those on their way.
    pub fn left(&self) -> usize {
        self.end - self.tokens.len() - self.pending
    }

    /// Returns how many of its tokens may come from the cache. The last one has to run.
    pub fn reuse_limit(&self) -> usize {
        let all = self.tokens.len() - 1;
        if self.started.is_some() { all } else { self.request.reuse.min(all) }
    }

    pub fn new_tokens(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// Whether the device's own draw may not be the token.
    pub fn draws_on_host(&self) -> bool {
        self.penalized.is_some() || self.masked.is_some() || !self.request.logit_bias.is_empty()
    }

    pub fn needs_logits(&self) -> bool {
        self.draws_on_host() || self.request.logits || self.request.logprobs.is_some()
    }

    /// Has the next mask made now, while the device is busy.
    pub fn prepare_mask(&mut self) {
        self.masked.iter_mut().for_each(|masked| masked.answer = Some(masked.ask()));
    }

    /// Takes the next token, from what the device drew and, if it needs them, from the logits.
    pub fn take(&mut self, drawn: u32, logits: &[f32]) -> Result<Sampled> {
        let position = self.tokens.len() - 1;
        if drawn == NON_FINITE {
            return Err(Error::NonFinite { position });
        }
        let id = match self.adjusted(logits).map_err(Error::Input)? {
            None => drawn,
            Some(logits) => {
                draw(&logits, self.request.sampler, position as u32).ok_or_else(|| {
                    Error::Input(format!("no token is allowed at position {}", position + 1))
                })?
            }
        };
        if let Some(masked) = &mut self.masked {
            masked.constraint.accept(id).map_err(Error::Input)?;
        }
        self.push(id);
        let logprobs = self.request.logprobs;
        Ok(Sampled {
            id,
            logits: if self.request.logits { logits.to_vec() } else { Vec::new() },
            logprobs: logprobs.map(|count| Logprobs::new(&logits[..self.vocabulary], id, count)),
        })
    }

    /// Why its latest token is its last, if it is.
    pub fn finish(&self) -> Option<Finish> {
        if self.tokens.last().is_some_and(|id| self.request.stop_tokens.contains(id)) {
            Some(Finish::Stop)
        } else if self.request.stop_on_loop && self.found_loop.is_some() {
            Some(Finish::Loop)
        } else {
            (self.tokens.len() == self.end).then_some(Finish::Length)
        }
    }

    /// Drafts are nearly always right within a loop, which says nothing of their worth.
    pub fn note_check(&mut self, position: usize, drafted: usize, accepted: usize) {
        self.checks.push([position, drafted, accepted]);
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

    /// The logits to draw from, where they are not the device's.
    fn adjusted(&mut self, logits: &[f32]) -> Result<Option<Vec<f32>>, String> {
        let is_masked = self.masked.as_mut().map_or(Ok(false), Masked::ask)?;
        if !is_masked && self.penalized.is_none() && self.request.logit_bias.is_empty() {
            return Ok(None);
        }
        let mut logits = logits.to_vec();
        self.penalized.iter().for_each(|penalized| penalized.apply(&mut logits));
        self.request.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
        logits.truncate(self.vocabulary);
        if let Some(masked) = self.masked.as_ref().filter(|_| is_masked) {
            for (logits, word) in logits.chunks_mut(32).zip(&masked.mask) {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                }
            }
        }
        Ok(Some(logits))
    }

    fn push(&mut self, id: u32) {
        let elapsed = self.started.map(|started| started.elapsed()).unwrap_or_default();
        let (earlier, timings) = (self.new_tokens(), &mut self.timings);
        if earlier == 0 {
            timings.prefill_tokens = self.tokens.len() - timings.reused_tokens;
            timings.prefill = elapsed;
        } else {
            (timings.decode_tokens, timings.decode) = (earlier, elapsed - timings.prefill);
        }
        self.tokens.push(id);
        self.penalized.iter_mut().for_each(|penalized| penalized.push(id));
        self.drafter.iter_mut().for_each(|drafter| drafter.push(&self.tokens));
        self.found_loop = self.found_loop.or_else(|| self.detector.push(id));
        self.discount_loop();
    }

    fn discount_loop(&mut self) {
        let Some(Loop { position, period }) = self.found_loop else { return };
        self.drafter = None;
        while let Some([_, drafted, accepted]) = self.checks.pop_if(|x| x[0] >= position + period) {
            self.timings.drafted_tokens -= drafted;
            self.timings.accepted_tokens -= accepted;
        }
    }
}
