//! Text generation for strata-graph: KV pages, prefill, decode and sampling.
//!
//! An [`Engine`] puts a model on a device, with one program for each [`Bucket`]. Its lowest
//! layer is [`Engine::step`], which runs rows from any number of sequences. On that stand the
//! [`Scheduler`], [`Engine::generate`], [`Engine::score`] and the measurements.

pub mod calibrate;
mod config;
mod error;
mod executor;
pub mod expert_cache;
mod kv_cache;
mod measure;
mod memory;
pub mod planner;
mod sampling;
mod scheduler;
mod speculative;

pub use config::{Config, DEFAULT_CONTEXT};
pub use error::{Error, ErrorKind, Result};
pub use executor::bucket::{Bucket, Output};
pub use executor::engine::{Engine, check_room};
pub use executor::layout::Layout;
pub use executor::step::{Later, Part, Queued, Sampler};
pub use measure::score::Perplexity;
pub use measure::{bench, parity, profile};
pub use memory::{Bytes, Memory};
pub use sampling::loops::Loop;
pub use sampling::penalties::Penalties;
pub use sampling::sampler::Logprobs;
pub use scheduler::generation::Generation;
pub use scheduler::request::{Cancel, Constraint, Request};
pub use scheduler::{Counters, Event, Finish, RequestId, Sampled, Scheduler, Summary, Timings};
