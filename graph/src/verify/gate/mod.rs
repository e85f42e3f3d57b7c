//! The gate: a check of each kernel and each recording on its own device, before it is used.
//!
//! A kernel is launched on seeded inputs, and sampled rows of its result are compared with the
//! reference. A recording is replayed on inputs that it was not recorded with, and compared with
//! eager mode bit for bit. Both checks use the program's own buffers and restore what they change,
//! so they test the very launches that will run and need no memory of their own.
//!
//! Start with [`checker`], which runs both checks and caches the passes in [`verdicts`]. For a
//! kernel, [`seed`] writes the inputs, [`audit`] launches it and compares, and [`auditor`] computes
//! the sampled rows on the reference. [`replay`] checks a recording.

mod audit;
mod auditor;
mod batched;
mod checker;
mod recurrent;
mod regions;
mod replay;
mod rounding;
mod seed;
mod subset;
mod top_blocks;
mod verdicts;

pub use audit::Audit;
pub use checker::Gate;
pub(crate) use checker::{GateChecker, task_key};
pub(crate) use verdicts::default_cache_dir;
