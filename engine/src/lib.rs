//! Text generation for strata-graph: scheduling, the KV cache, sampling and memory planning.
//!
//! An [`Engine`] puts a model on a device, with one program for each [`Bucket`] of step sizes. Its
//! lowest layer is [`Engine::step`], which runs tokens from any number of sequences. The
//! [`Scheduler`], [`Engine::generate`], [`Engine::score`] and the measurements are built on that.
//!
//! `docs/engine.md` is a tour of the parts, and each module opens with an overview of its own.

pub mod calibrate;
mod config;
mod error;
mod executor;
pub mod expert_cache;
mod images;
mod kv_cache;
mod measure;
mod memory;
pub mod planner;
mod sampling;
mod scheduler;
mod speculative;
mod statistics;

pub use config::{Config, DEFAULT_CONTEXT};
pub use error::{Error, ErrorKind, Result};
pub use executor::{
    Bucket, Engine, ModelLayout, Output, PendingRead, QueuedStep, StepPart, check_room,
};
pub use images::ImageEncoding;
pub use measure::{Perplexity, bench, parity, profile};
pub use memory::{Bytes, Memory};
pub use sampling::{Dry, Logprobs, Loop, Penalties, Sampler, SamplerChain, SamplerStage};
pub use scheduler::{
    Cancel, Constraint, Counters, Event, Finish, Generation, Request, RequestId, Sampled,
    Scheduler, Summary, Timings,
};
