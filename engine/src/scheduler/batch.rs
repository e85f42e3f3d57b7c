//! The one decode loop: the requests that share an engine, and the steps in flight for them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::flight::Flight;
use super::job::Job;
use super::{Counters, Event, Finish, RequestId};
use crate::{Bucket, Constraint, Engine, Error, Request, Result};

#[derive(Default)]
pub(crate) struct Batch {
    /// Those that are prepared for it.
    pub buckets: BTreeSet<Bucket>,
    /// Whether it has one request, which takes over sequence 0 and leaves its tokens there.
    pub is_lone: bool,
    pub(super) waiting: VecDeque<Job>,
    /// The oldest first.
    pub running: Vec<Job>,
    pub(super) flights: VecDeque<Flight>,
    pub events: Vec<(RequestId, Event)>,
    pub(super) totals: Counters,
    /// Whether no request can start until one ends.
    pub(super) is_full: bool,
    /// Whether the latest step was for prompts.
    pub(super) has_prefilled: bool,
    /// The tokens that shorter prompts have been charged since the oldest prompt last ran.
    pub(super) passed: usize,
    next_id: u64,
}

impl Batch {
    pub fn submit(
        &mut self,
        engine: &Engine,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
    ) -> Result<RequestId> {
        request.check(engine)?;
        self.next_id += 1;
        let job = Job::new(RequestId(self.next_id), request, constraint, engine);
        match job.left() {
            0 => self.report(&job, Ok(Finish::Length)),
            _ => self.waiting.push_back(job),
        }
        Ok(RequestId(self.next_id))
    }

    /// Fills the device's queue, and waits for the oldest step in it. After an error, the
    /// requests that run cannot go on.
    pub fn step(&mut self, engine: &mut Engine) -> Result<()> {
        self.cancel(engine, |job| job.request.cancel.is_cancelled());
        while self.flights.len() <= engine.look_ahead()
            && !self.flights.iter().any(|flight| flight.is_decisive)
            && self.queue_next(engine)?
        {}
        match self.flights.pop_front() {
            Some(flight) => self.land(engine, flight),
            None => self.preempt(engine),
        }
    }

    pub(super) fn has_room(&self, engine: &Engine) -> bool {
        !self.is_full && self.running.len() < engine.sequences()
    }

    /// Gives a free sequence to the request at `index` of the queue, if its prompt fits the cache.
    pub fn admit(&mut self, engine: &mut Engine, index: usize) -> bool {
        let Some(mut job) = self.waiting.remove(index) else { return false };
        let is_free = |row: &usize| self.running.iter().all(|other| other.sequence != *row);
        job.sequence = (0..).find(is_free).unwrap_or_default();
        let (cache, sequence, len) = (&mut engine.cache, job.sequence, job.tokens.len());
        let most = job.reuse_limit();
        if self.is_lone {
            cache.rewind(sequence, &job.tokens, most);
        } else {
            cache.resume(sequence, &job.tokens, most);
            // A page for each of the others, or the next step might preempt it.
            let fits = cache.has_pages_for(sequence, len, self.running.len());
            if !(fits && cache.take_pages(sequence, len)) {
                cache.keep(sequence);
                self.waiting.insert(index, job);
                // Those before it may still fit.
                self.is_full = index == 0;
                return false;
            }
        }
        if job.started.is_none() {
            let reused = cache.len(sequence);
            (job.started, job.timings.reused_tokens) = (Some(Instant::now()), reused);
            self.totals.reused_tokens += reused as u64;
            self.events.push((job.id, Event::Prefill { done: 0, total: len - reused }));
        }
        self.running.push(job);
        true
    }

    pub fn cancel(&mut self, engine: &mut Engine, is_cancelled: impl Fn(&Job) -> bool) {
        while let Some(index) = self.running.iter().position(&is_cancelled) {
            self.end(engine, index, Ok(Finish::Cancelled));
        }
        while let Some(index) = self.waiting.iter().position(&is_cancelled) {
            self.is_full &= index > 0;
            if let Some(job) = self.waiting.remove(index) {
                self.report(&job, Ok(Finish::Cancelled));
            }
        }
    }

    pub fn fail_all(&mut self, engine: &mut Engine, error: Arc<Error>) {
        self.flights.clear();
        while !self.running.is_empty() {
            self.end(engine, 0, Err(error.clone()));
        }
        while let Some(job) = self.waiting.pop_front() {
            self.report(&job, Err(error.clone()));
        }
    }

    /// A step ahead may still hold its last token. That only makes what is cached one longer.
    pub(super) fn end(
        &mut self,
        engine: &mut Engine,
        index: usize,
        how: Result<Finish, Arc<Error>>,
    ) {
        let job = self.running.remove(index);
        match &how {
            Err(error) if !matches!(**error, Error::Input(_)) => {
                // The fault may lie in a page that it has shared.
                engine.cache.clear(job.sequence);
                engine.cache.forget_kept();
            }
            _ if self.is_lone => {}
            _ => engine.cache.keep(job.sequence),
        }
        self.is_full = false;
        self.report(&job, how);
    }

    fn report(&mut self, job: &Job, how: Result<Finish, Arc<Error>>) {
        let totals = &mut self.totals;
        totals.drafted_tokens += job.timings.drafted_tokens as u64;
        totals.accepted_tokens += job.timings.accepted_tokens as u64;
        totals.loops += u64::from(job.found_loop.is_some());
        *if how.is_ok() { &mut totals.finished } else { &mut totals.failed } += 1;
        let event = how.map_or_else(Event::Failed, |finish| Event::Finished(job.summary(finish)));
        self.events.push((job.id, event));
    }

    /// For when no request has room for a step. The youngest waits again, and what it has
    /// computed stays cached until the others need it.
    fn preempt(&mut self, engine: &mut Engine) -> Result<()> {
        let Some(mut job) = self.running.pop() else { return Ok(()) };
        if self.running.is_empty() {
            self.running.push(job);
            return Err(Error::Input("the cache has no room for one sequence".into()));
        }
        engine.cache.keep(job.sequence);
        job.drafter.iter_mut().for_each(|drafter| drafter.guess = None);
        self.waiting.push_front(job);
        self.totals.preemptions += 1;
        self.is_full = true;
        Ok(())
    }
}
