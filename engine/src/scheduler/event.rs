//! What a request hears from the scheduler.

use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Logprobs, Loop};

/// Later requests have higher ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// Each request ends with one `Finished` or one `Failed`.
#[derive(Debug)]
pub enum Event {
    /// Of the prompt's tokens that were not in the cache. The first token ends the prefill.
    Prefill {
        done: usize,
        total: usize,
    },
    Token(Sampled),
    Finished(Summary),
    Failed(Arc<Error>),
}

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
    pub logprobs: Option<Logprobs>,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Summary {
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub timings: Timings,
    pub found_loop: Option<Loop>,
}

/// Where the time went. Compiling and loading are not part of it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Timings {
    /// The tokens of the prompt that were in the cache already.
    pub reused_tokens: usize,
    /// The others.
    pub prefill_tokens: usize,
    /// Until the first token reached the host.
    pub prefill: Duration,
    /// The tokens after the first.
    pub decode_tokens: usize,
    pub decode: Duration,
    /// The drafts that were checked, but for those within a loop.
    pub drafted_tokens: usize,
    /// Those of them that were right.
    pub accepted_tokens: usize,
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

/// Those in use, those cached and those free add up to all, unless some have leaked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub waiting: usize,
    pub running: usize,
    /// Pages of the KV cache, those for windows included.
    pub pages: usize,
    pub pages_in_use: usize,
    pub pages_cached: usize,
    pub pages_free: usize,
    /// Slots of recurrent state.
    pub states: usize,
    pub states_in_use: usize,
    pub states_cached: usize,
    pub states_free: usize,
    /// This and the rest are totals since the start.
    pub steps: u64,
    /// With those that a preempted request had to run again.
    pub prefill_tokens: u64,
    pub reused_tokens: u64,
    pub generated_tokens: u64,
    /// Drafts are counted when their request ends.
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub finished: u64,
    pub failed: u64,
    pub preemptions: u64,
    pub loops: u64,
}
