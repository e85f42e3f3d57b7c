//! One request with the engine to itself: the scheduler's loop, behind an iterator.

use std::collections::VecDeque;
use std::sync::Arc;

use strata_core::Mode;
use strata_core::offload::Activity;

use super::batch::Batch;
use super::event::{Event, Finish, Sampled, Timings};
use super::request::{Cancel, Request};
use crate::executor::prefill::buckets;
use crate::{Bucket, Engine, Error, Loop, Output, Result, StepPart};

/// An iterator over the tokens of one request, as they are sampled. It ends after an error.
pub struct Generation<'a> {
    engine: &'a mut Engine,
    batch: Batch,
    /// The events that the iterator has not yet returned.
    events: VecDeque<Event>,
    cancel: Cancel,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    finish: Option<Finish>,
    found_loop: Option<Loop>,
    timings: Timings,
    /// The totals of the expert cache before the prompt, and after it.
    activity: [Option<Activity>; 2],
}

impl Engine {
    /// Prepares the buckets that `request` needs, and runs its prompt as sequence 0. `progress` is
    /// called with the number of prompt tokens done and their total.
    pub fn generate(
        &mut self,
        request: Request,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Generation<'_>> {
        let prompt = request.prompt.clone();
        let cancel = request.cancel.clone();
        let mut batch = Batch::default();
        batch.is_single_request = true;
        batch.submit(self, request, None)?;
        if batch.admit(self, 0) {
            self.prepare_for(&mut batch)?;
        }
        let mut generation = Generation {
            activity: [self.activity(); 2],
            engine: self,
            batch,
            events: VecDeque::new(),
            cancel,
            prompt,
            tokens: Vec::new(),
            finish: None,
            found_loop: None,
            timings: Timings::default(),
        };
        generation.collect_events(&mut progress);
        generation.advance(&mut progress)?;
        generation.activity[1] = generation.engine.activity();
        Ok(generation)
    }

    /// Prepares only the buckets that the batch's one request needs.
    fn prepare_for(&mut self, batch: &mut Batch) -> Result<()> {
        let state = &mut batch.running[0];
        let tokens = &state.tokens[self.kv_cache.len(0)..];
        let part = StepPart { sequence: 0, tokens, wanted: 1, sampler: state.request.sampler };
        let decode = (state.tokens_left() > 1).then(|| Bucket::holding(1, 1, Output::Token));
        let prefill = match state.request.prompt_logprobs {
            Some(_) => vec![self.layout().scoring_bucket(self.chunk()), Bucket::ending_prompt(1)],
            None => buckets(&self.chunks(&[part], self.kv_cache.len(0)), Output::Token),
        };
        // The steps end between images, so any of them may have up to a whole chunk.
        let has_cuts = self.attends_both_ways() && !state.request.images.is_empty();
        let largest = has_cuts.then(|| Bucket::ending_prompt(tokens.len().min(self.chunk())));
        let needed = prefill.into_iter().chain(decode).chain(largest);
        batch.buckets = match state.drafter {
            Some(_) => self.layout().with_drafts(needed, 1),
            None => needed.collect(),
        };
        self.drop_other_prompts(&batch.buckets)?;
        self.prepare(batch.buckets.iter().copied())?;
        state.started = Some(std::time::Instant::now());
        Ok(())
    }
}

impl Generation<'_> {
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// Returns the tokens that the iterator has returned so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Returns why the generation ended, or `None` while more tokens may come.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// Returns the first loop in the output so far.
    pub fn found_loop(&self) -> Option<Loop> {
        self.found_loop
    }

    pub fn mode(&self) -> Mode {
        self.engine.mode()
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    /// Returns the expert cache's activity during prefill and during decoding, if there is such a
    /// cache.
    pub fn experts(&self) -> Option<[Activity; 2]> {
        let [start, prefilled] = self.activity;
        Some([prefilled? - start?, self.engine.activity()? - prefilled?])
    }

    /// Runs steps until there is an event to return, or the request has ended.
    fn advance(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<()> {
        while self.events.is_empty() && self.finish.is_none() {
            if let Err(error) = self.batch.step(self.engine) {
                self.engine.kv_cache.clear(0);
                self.finish = Some(Finish::Failed);
                return Err(error);
            }
            self.collect_events(progress);
        }
        Ok(())
    }

    fn collect_events(&mut self, progress: &mut dyn FnMut(usize, usize)) {
        if let Some(state) = self.batch.running.first() {
            self.timings = state.timings;
            self.found_loop = state.found_loop;
        }
        for (_, event) in self.batch.events.drain(..) {
            match event {
                Event::Prefill { done, total } => progress(done, total),
                event => self.events.push_back(event),
            }
        }
        self.notice_end();
    }

    /// Takes the summary as soon as no token is left before it.
    fn notice_end(&mut self) {
        if let Some(Event::Finished(summary)) = self.events.front() {
            self.timings = summary.timings;
            self.found_loop = summary.found_loop;
            self.finish = Some(summary.finish);
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Sampled>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.finish.is_none() && self.cancel.is_cancelled() {
            self.finish = Some(Finish::Cancelled);
        }
        if let Err(error) = self.advance(&mut |_, _| {}) {
            return Some(Err(error));
        }
        match self.events.pop_front().filter(|_| self.finish.is_none())? {
            Event::Token(sampled) => {
                self.tokens.push(sampled.id);
                self.notice_end();
                Some(Ok(sampled))
            }
            Event::Failed(error) => {
                self.finish = Some(Finish::Failed);
                Some(Err(Arc::try_unwrap(error).unwrap_or_else(|x| Error::internal(x.to_string()))))
            }
            Event::Prefill { .. } | Event::Finished(_) => None,
        }
    }
}
