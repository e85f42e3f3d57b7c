//! Text generation for strata-graph: KV pages, prefill, decode and sampling.
//!
//! An [`Engine`] puts a model on a device, with one program for each [`Bucket`]. Its lowest
//! layer is [`Engine::step`], which runs rows from any number of sequences. On that stand the
//! [`Scheduler`], [`Engine::generate`], [`Engine::score`] and the measurements.

pub mod bench;
mod bucket;
mod cache;
pub mod calibrate;
mod config;
mod draft;
mod draw;
mod engine;
mod error;
pub mod expert_cache;
mod generation;
mod head;
mod layout;
mod loaded;
mod loops;
mod memory;
pub mod parity;
mod penalties;
mod placement;
pub mod planner;
mod prefill;
pub mod profile;
mod request;
mod scheduler;
mod score;
mod step;

pub use bucket::{Bucket, Output};
pub use config::{Config, DEFAULT_CONTEXT};
pub use draw::Logprobs;
pub use engine::{Engine, check_room};
pub use error::{Error, ErrorKind, Result};
pub use generation::Generation;
pub use layout::Layout;
pub use loops::Loop;
pub use memory::{Bytes, Memory};
pub use penalties::Penalties;
pub use request::{Cancel, Constraint, Request};
pub use scheduler::{Counters, Event, Finish, RequestId, Sampled, Scheduler, Summary, Timings};
pub use score::Perplexity;
pub use step::{Later, Part, Queued, Sampler};
