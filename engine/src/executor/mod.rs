//! Runs steps of a model on a device.
//!
//! A *step* is one forward pass over tokens from any number of sequences. Shapes are static, so a
//! step is padded to the size of a [`Bucket`], and each bucket has a program of its own.
//!
//! A [`ModelLayout`] turns the settings into the sizes of the KV cache, and builds the graph: the model,
//! plus the sampler and the MTP head from `head`. An [`Engine`] owns the session, the programs and
//! the KV cache. [`Engine::prepare`] compiles and records buckets. [`Engine::step`] takes one
//! [`StepPart`] for each sequence, writes the inputs, launches the program, and returns a
//! [`QueuedStep`] without waiting. Its outputs arrive through a [`PendingRead`].

pub(crate) mod bucket;
pub(crate) mod draft_settings;
mod engine;
pub(crate) mod head;
mod host_input;
mod kv_resize;
mod layout;
mod loan;
pub(crate) mod prefill;
mod program;
mod resample;
mod session;
mod step;
mod timeout;

pub use bucket::{Bucket, Output};
pub use engine::{Engine, check_room};
pub(crate) use engine::{fitting_chunk, usual_chunk};
pub(crate) use kv_resize::KvSize;
pub(crate) use layout::MAX_CACHED_TOKENS;
pub use layout::ModelLayout;
pub(crate) use step::StepInputs;
pub use step::{PendingRead, QueuedStep, StepPart};
pub(crate) use timeout::limit_of;
