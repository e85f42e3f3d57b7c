//! One request, from its prompt to its last token.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use strata_core::Mode;

use crate::loops::LoopDetector;
use crate::penalties::Penalized;
use crate::prefill::{buckets, chunks};
use crate::{Bucket, Engine, Later, Loop, Output, Part, Penalties, Queued, Request, Result};

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model gave a stop token, which is the last token.
    Stop,
    /// It reached `max_new`, or the end of the context.
    Length,
    /// The output began to repeat itself, and the request asked to stop there.
    Loop,
    Cancelled,
    /// The last item was an error.
    Failed,
}

impl Finish {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Loop => "loop",
            Self::Cancelled => "cancelled",
            Self::Failed => "failed",
        }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampled {
    pub id: u32,
    /// Before penalties; empty unless the request asked for them.
    pub logits: Vec<f32>,
}

/// Where the time went. Compiling and loading are not part of it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Timings {
    /// The tokens of the prompt that were not in the cache already.
    pub prefill_tokens: usize,
    /// Until the first token reached the host.
    pub prefill: Duration,
    /// The tokens after the first.
    pub decode_tokens: usize,
    pub decode: Duration,
}

impl Timings {
    /// Tokens per second, or 0 if there were none.
    pub fn prefill_rate(&self) -> f64 {
        self.prefill_tokens as f64 / self.prefill.as_secs_f64().max(1e-9)
    }

    /// Tokens per second, or 0 if there were none.
    pub fn decode_rate(&self) -> f64 {
        self.decode_tokens as f64 / self.decode.as_secs_f64().max(1e-9)
    }
}

/// The tokens of a request, as the device samples them. It ends after an error.
pub struct Generation<'a> {
    engine: &'a mut Engine,
    request: Request,
    /// How many tokens it gives if nothing stops it.
    limit: usize,
    tokens: Vec<u32>,
    /// The steps whose tokens have not been given out, oldest first.
    running: VecDeque<Running>,
    latest: Option<Queued>,
    penalized: Option<Penalized>,
    detector: LoopDetector,
    found_loop: Option<Loop>,
    finish: Option<Finish>,
    /// How many tokens of the prompt were not in the cache.
    fresh: usize,
    started: Instant,
    timings: Timings,
}

struct Running {
    token: Later<Vec<u32>>,
    logits: Option<Later<Vec<f32>>>,
}

impl Engine {
    /// Prepares all that `request` needs, and runs its prompt as sequence 0. `progress` hears how
    /// many tokens of how many are done.
    pub fn generate(
        &mut self,
        request: Request,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Generation<'_>> {
        request.check(self.context())?;
        self.check_tokens(&request.prompt)?;
        let len = request.prompt.len();
        let penalized = (request.penalties != Penalties::NONE)
            .then(|| Penalized::new(request.penalties, self.logits_len(), &request.prompt));
        let mut generation = Generation {
            // The last token is sampled but never run, so it needs no place in the cache.
            limit: request.max_new.min(self.context() - len + 1),
            engine: self,
            request,
            tokens: Vec::new(),
            running: VecDeque::new(),
            latest: None,
            penalized,
            detector: LoopDetector::new(len),
            found_loop: None,
            finish: None,
            fresh: 0,
            started: Instant::now(),
            timings: Timings::default(),
        };
        match generation.limit {
            0 => generation.finish = Some(Finish::Length),
            _ => generation.start(&mut progress)?,
        }
        Ok(generation)
    }
}

impl Generation<'_> {
    pub fn prompt(&self) -> &[u32] {
        &self.request.prompt
    }

    /// The tokens given out so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// `None` while more tokens may come.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// The first loop in the output so far.
    pub fn found_loop(&self) -> Option<Loop> {
        self.found_loop
    }

    pub fn mode(&self) -> Mode {
        self.engine.mode()
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    fn start(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<()> {
        let (engine, request) = (&mut *self.engine, &self.request);
        let shared = engine.history.iter().zip(&request.prompt).take_while(|(a, b)| a == b);
        let kept = shared.count().min(request.reuse).min(request.prompt.len() - 1);
        engine.truncate(0, kept)?;

        let tokens = &request.prompt[kept..];
        let part = Part { sequence: 0, tokens, wanted: 1, sampler: request.sampler };
        let output = if self.penalized.is_some() { Output::PenalizedToken } else { Output::Token };
        let steps = chunks(&[part], engine.chunk());
        let buckets = buckets(&steps, output);
        let decode = (self.limit > 1).then(|| Bucket::holding(1, 1, output));
        engine.prepare(buckets.iter().copied().chain(decode))?;

        (self.fresh, self.started) = (tokens.len(), Instant::now());
        if let Some((penalized, &last)) = self.penalized.as_ref().zip(buckets.last()) {
            engine.penalize(last, penalized)?;
        }
        let last = engine.prefill(&steps, output, &mut |done| {
            progress(done, tokens.len());
            if request.cancel.is_cancelled() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        match last {
            Some(step) => self.watch(step)?,
            None => self.finish = Some(Finish::Cancelled),
        }
        Ok(())
    }

    fn watch(&mut self, step: Queued) -> Result<()> {
        let token = self.engine.tokens_later(&step)?;
        let logits = self.request.logits.then(|| self.engine.logits_later(&step)).transpose()?;
        self.running.push_back(Running { token, logits });
        self.latest = Some(step);
        Ok(())
    }

    /// Keeps the device busy while the host waits. A step past a stop token is harmless: what it
    /// writes lies beyond `history`, and the next request cuts it off.
    fn queue_ahead(&mut self) -> Result<()> {
        // Penalties need each token on the host before the next step can start.
        let ahead = if self.penalized.is_some() { 0 } else { self.engine.look_ahead() };
        while self.running.len() <= ahead
            && self.tokens.len() + self.running.len() < self.limit
            && let Some(latest) = self.latest.take()
        {
            if let Some(penalized) = &self.penalized {
                self.engine.penalize(Bucket::holding(1, 1, Output::PenalizedToken), penalized)?;
            }
            let step = self.engine.step_after(&latest, &[(0, self.request.sampler)])?;
            self.watch(step)?;
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Sampled>> {
        self.queue_ahead()?;
        let Some(Running { token, logits }) = self.running.pop_front() else { return Ok(None) };
        let id = token.wait()?[0];
        let logits = logits.map(Later::wait).transpose()?.unwrap_or_default();
        self.note_step();
        self.accept(id);
        Ok(Some(Sampled { id, logits }))
    }

    /// A step has ended well, so the tokens that it took in are in the cache.
    fn note_step(&mut self) {
        let (timings, elapsed) = (&mut self.timings, self.started.elapsed());
        if let Some(&previous) = self.tokens.last() {
            self.engine.history.push(previous);
            (timings.decode_tokens, timings.decode) =
                (self.tokens.len(), elapsed - timings.prefill);
        } else {
            self.engine.history.clone_from(&self.request.prompt);
            (timings.prefill_tokens, timings.prefill) = (self.fresh, elapsed);
        }
    }

    fn accept(&mut self, id: u32) {
        self.tokens.push(id);
        self.penalized.iter_mut().for_each(|penalized| penalized.push(id));
        self.found_loop = self.found_loop.or_else(|| self.detector.push(id));
        self.finish = if self.request.stop_tokens.contains(&id) {
            Some(Finish::Stop)
        } else if self.request.stop_on_loop && self.found_loop.is_some() {
            Some(Finish::Loop)
        } else {
            (self.tokens.len() == self.limit).then_some(Finish::Length)
        };
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Sampled>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.finish.is_none() && self.request.cancel.is_cancelled() {
            self.finish = Some(Finish::Cancelled);
        }
        if self.finish.is_some() {
            return None;
        }
        let sampled = self.advance();
        if sampled.is_err() {
            self.finish = Some(Finish::Failed);
            self.engine.history.clear();
        }
        sampled.transpose()
    }
}
