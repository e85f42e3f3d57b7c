//! Continuous batching: runs many requests at once on one engine.
//!
//! A [`Request`] is submitted to a `Batch`, where it waits as a `RequestState` until `admission`
//! gives it a sequence of the KV cache. `next_step` chooses what runs next, a chunk of prompts or a
//! decode step, and queues it as a `StepInFlight`. `results` waits for the oldest such step, and
//! turns its tokens into [`Event`]s. `scoring` runs the prompts whose log-probabilities are wanted.
//! If the prompt cache has a waiting request's prefix, `restoring` brings that to the device first.
//!
//! The batch has two front ends. A [`Scheduler`] serves many requests, and a [`Generation`] is an
//! iterator over the tokens of one.

mod admission;
mod batch;
mod edits;
mod event;
mod generation;
mod in_flight;
mod next_step;
mod request;
mod request_state;
mod restoring;
mod results;
mod scoring;

use std::sync::Arc;

use crate::kv_cache::PromptCache;
use crate::{Engine, Error, Result};
use batch::Batch;
pub use event::{Counters, Event, Finish, RequestId, Sampled, Summary, Timings};
pub use generation::Generation;
pub use request::{Cancel, Constraint, Request};

/// Serves many requests on one engine, by continuous batching.
///
/// It has no thread of its own: its owner calls [`Self::step`] until it is idle. Requests start in
/// the order in which they came, and a short prompt passes a long one.
pub struct Scheduler {
    engine: Engine,
    batch: Batch,
    /// The failure that ended all work, and its message.
    broken: Option<(Arc<Error>, String)>,
}

impl Scheduler {
    /// Compiles, allocates, checks and records all that any request will need.
    pub fn new(mut engine: Engine) -> Result<Self> {
        let mut batch = Batch::default();
        batch.buckets = engine.layout().serving_buckets(engine.chunk());
        engine.prepare(batch.buckets.iter().copied())?;
        (0..engine.sequences()).for_each(|sequence| engine.kv_cache.clear(sequence));
        engine.kv_cache.prompt_cache = PromptCache::open(&engine)?;
        Ok(Self { engine, batch, broken: None })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Queues a request, or refuses one that could never run.
    pub fn submit(
        &mut self,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
    ) -> Result<RequestId> {
        self.batch.submit(&self.engine, request, constraint)
    }

    /// Frees at once what a request holds. The next step reports its end, unless it had ended.
    pub fn cancel(&mut self, id: RequestId) {
        self.batch.cancel(&mut self.engine, |state| state.id == id);
    }

    /// Advances by about one step of the model, and returns the events since the last call.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        if self.broken.is_none()
            && let Err(error) = self.batch.step(&mut self.engine)
        {
            let message = error.to_string();
            self.broken = Some((Arc::new(error), message));
        }
        if let Some((error, _)) = &self.broken {
            self.batch.fail_all(&mut self.engine, error.clone());
        }
        std::mem::take(&mut self.batch.events)
    }

    /// Returns whether no request is left, every event has been returned, and the prompt cache has
    /// written all that it means to.
    pub fn is_idle(&self) -> bool {
        let Batch { waiting, running, in_flight, events, .. } = &self.batch;
        let is_offloading = self.broken.is_none() && self.engine.kv_cache.is_offloading();
        waiting.is_empty()
            && running.is_empty()
            && in_flight.is_empty()
            && events.is_empty()
            && !is_offloading
    }

    /// Returns the error's message if the device has failed or a weights file has changed. No result
    /// can be trusted after that, so every request fails.
    pub fn broken(&self) -> Option<&str> {
        self.broken.as_ref().map(|(_, message)| message.as_str())
    }

    /// Returns the present counts and the totals so far. It walks every page that is held.
    pub fn counters(&self) -> Counters {
        let [pages, windows, states] = self.engine.kv_cache.usage();
        let mut counters = Counters {
            waiting: self.batch.waiting.len(),
            running: self.batch.running.len(),
            pages: pages.total + windows.total,
            pages_in_use: pages.in_use + windows.in_use,
            pages_cached: pages.cached + windows.cached,
            pages_free: pages.free + windows.free,
            states: states.total,
            states_in_use: states.in_use,
            states_cached: states.cached,
            states_free: states.free,
            ..self.batch.totals
        };
        self.engine.kv_cache.report_offload(&mut counters);
        counters
    }
}
