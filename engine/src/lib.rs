//! Text generation for strata-graph: KV pages, prefill, decode and sampling.
//!
//! An [`Engine`] puts a model on a device, with one program for each [`Bucket`]. Its lowest
//! layer is [`Engine::step`], which runs rows from any number of sequences. On that stand
//! [`Engine::generate`], [`Engine::score`] and the measurements.

pub mod bench;
mod bucket;
mod config;
mod engine;
mod error;
mod generation;
mod head;
mod loaded;
mod loops;
mod memory;
mod pages;
pub mod parity;
mod penalties;
mod placement;
mod prefill;
pub mod profile;
mod request;
mod score;
mod step;

pub use bucket::{Bucket, Output};
pub use config::{Config, DEFAULT_CONTEXT};
pub use engine::{Engine, check_room};
pub use error::{Error, ErrorKind, Result};
pub use generation::{Finish, Generation, Sampled, Timings};
pub use loops::Loop;
pub use memory::{Bytes, Memory};
pub use penalties::Penalties;
pub use request::{Cancel, Request};
pub use score::Perplexity;
pub use step::{Later, Part, Queued, Sampler};
