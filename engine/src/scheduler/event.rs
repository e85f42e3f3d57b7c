//! What the scheduler reports: the events of each request, and its own counters.

use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Logprobs, Loop};

/// Identifies a submitted request. Later requests have higher ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// Something that has happened to a request. Each request ends with one `Finished` or one `Failed`.
#[derive(Debug)]
pub enum Event {
    /// The progress through the prompt's tokens that were not in the KV cache. The first `Token`
    /// ends the prefill.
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
    /// Returns the name that JSON output uses.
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

/// A generated token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampled {
    pub id: u32,
    /// The logits before penalties. They are empty unless the request asked for them.
    pub logits: Vec<f32>,
    pub logprobs: Option<Logprobs>,
    /// An entry for each token of the prompt but the first. Only a request's first token has them,
    /// and only if the request asked for them.
    pub prompt_logprobs: Vec<Logprobs>,
}

/// The totals of a request that has finished.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Summary {
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub timings: Timings,
    pub found_loop: Option<Loop>,
}

/// The token counts and times of one request. Compiling and loading are not included.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Timings {
    /// The tokens of the prompt that were in the KV cache already.
    pub reused_tokens: usize,
    /// The tokens of the prompt that had to be computed.
    pub prefill_tokens: usize,
    /// The tiles of images that went through the vision tower. Most images are one tile.
    pub encoded_tiles: usize,
    /// The time until the first token reached the host.
    pub prefill: Duration,
    /// The generated tokens after the first.
    pub decode_tokens: usize,
    /// The time from the first generated token to the last.
    pub decode: Duration,
    /// The drafts that were verified, apart from those within a loop.
    pub drafted_tokens: usize,
    /// How many of those drafts were accepted.
    pub accepted_tokens: usize,
}

impl Timings {
    /// Returns the prompt tokens computed per second, or 0 if there were none.
    pub fn prefill_rate(&self) -> f64 {
        self.prefill_tokens as f64 / self.prefill.as_secs_f64().max(1e-9)
    }

    /// Returns the tokens decoded per second, or 0 if there were none.
    pub fn decode_rate(&self) -> f64 {
        self.decode_tokens as f64 / self.decode.as_secs_f64().max(1e-9)
    }
}

/// A scheduler's present load, and its totals. The pages or states in use, cached and free add up
/// to their total, unless some have leaked.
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
    /// The bytes that the prompt cache holds in RAM.
    pub cache_ram_bytes: u64,
    pub cache_ram_limit: u64,
    /// The bytes in the prompt cache's folder, those of other models included.
    pub cache_disk_bytes: u64,
    pub cache_disk_limit: u64,
    /// The sequences and the jobs that wait for the disk. At 0, all that has ended is on it.
    pub cache_pending: usize,
    /// The steps queued. This field and those below are totals since the start.
    pub steps: u64,
    /// The prompt tokens computed, including those that a preempted request had to run again.
    pub prefill_tokens: u64,
    pub reused_tokens: u64,
    /// The tokens that the prompt cache has added to prefixes on the device.
    pub restored_tokens: u64,
    /// The files of the prompt cache that were bad or could not be read.
    pub cache_read_errors: u64,
    pub cache_write_errors: u64,
    pub generated_tokens: u64,
    /// The drafts verified. They are counted when their request ends.
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub finished: u64,
    pub failed: u64,
    pub preemptions: u64,
    pub loops: u64,
}
