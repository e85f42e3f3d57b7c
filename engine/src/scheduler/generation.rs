//! One request with the engine to itself: the scheduler's loop, behind an iterator.

use std::collections::VecDeque;
use std::sync::Arc;

use strata_core::Mode;
use strata_core::offload::Activity;

use crate::executor::prefill::{buckets, chunks};
use crate::scheduler::Batch;
use crate::{
    Bucket, Cancel, Engine, Error, Event, Finish, Loop, Output, Part, Request, Result, Sampled,
    Timings,
};

/// The tokens of a request, as the device samples them. It ends after an error.
pub struct Generation<'a> {
    engine: &'a mut Engine,
    batch: Batch,
    /// What has happened and has not been given out.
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
    /// Prepares all that `request` needs, and runs its prompt as sequence 0. `progress` hears how
    /// many tokens of how many are done.
    pub fn generate(
        &mut self,
        request: Request,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Generation<'_>> {
        let (prompt, cancel) = (request.prompt.clone(), request.cancel.clone());
        let mut batch = Batch::default();
        batch.is_lone = true;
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

    /// Only the buckets that the batch's one request needs.
    fn prepare_for(&mut self, batch: &mut Batch) -> Result<()> {
        let job = &mut batch.running[0];
        let tokens = &job.tokens[self.cache.len(0)..];
        let part = Part { sequence: 0, tokens, wanted: 1, sampler: job.request.sampler };
        let decode = (job.left() > 1).then(|| Bucket::holding(1, 1, Output::Token));
        let needed =
            buckets(&chunks(&[part], self.chunk()), Output::Token).into_iter().chain(decode);
        batch.buckets = match job.drafter {
            Some(_) => self.layout().with_drafts(needed, 1),
            None => needed.collect(),
        };
        self.prepare(batch.buckets.iter().copied())?;
        job.started = Some(std::time::Instant::now());
        Ok(())
    }
}

impl Generation<'_> {
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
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

    /// What the expert cache has done for the prompt, and since, if there is one.
    pub fn experts(&self) -> Option<[Activity; 2]> {
        let [start, prefilled] = self.activity;
        Some([prefilled? - start?, self.engine.activity()? - prefilled?])
    }

    /// Steps until there is something to give out, or nothing ever will be.
    fn advance(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<()> {
        while self.events.is_empty() && self.finish.is_none() {
            if let Err(error) = self.batch.step(self.engine) {
                self.engine.cache.clear(0);
                self.finish = Some(Finish::Failed);
                return Err(error);
            }
            self.collect_events(progress);
        }
        Ok(())
    }

    fn collect_events(&mut self, progress: &mut dyn FnMut(usize, usize)) {
        if let Some(job) = self.batch.running.first() {
            (self.timings, self.found_loop) = (job.timings, job.found_loop);
        }
        for (_, event) in self.batch.events.drain(..) {
            match event {
                Event::Prefill { done, total } => progress(done, total),
                event => self.events.push_back(event),
            }
        }
        self.notice_end();
    }

    fn notice_end(&mut self) {
        if let Some(Event::Finished(summary)) = self.events.front() {
            (self.timings, self.found_loop) = (summary.timings, summary.found_loop);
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
                Some(Err(Arc::try_unwrap(error).unwrap_or_else(|x| Error::Input(x.to_string()))))
            }
            Event::Prefill { .. } | Event::Finished(_) => None,
        }
    }
}
