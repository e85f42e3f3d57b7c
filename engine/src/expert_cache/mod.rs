//! The expert cache: a device that wraps a GPU, and keeps only the most used experts in its memory.
//!
//! A *stack* is one weight of all the experts of a layer. Each expert that a step chooses runs in
//! one of three places:
//!
//! - a *cached* expert already has a slot on the GPU;
//! - a *streamed* expert is uploaded over the bus, and takes the slot of a cached one if it has the
//!   higher score;
//! - the *fallback* device, usually the CPU, computes the others meanwhile.
//!
//! [`ExpertCache`] passes all other work through to the GPU (`device`). At each layer of experts it
//! runs a `step` on the host, in which the layer's [`Policy`] divides the misses by their [`Costs`],
//! and `stream` and `fallback` carry that out. `prefetch` then starts on the next layer. Both modes
//! run the host steps that the plan names: a recording is the GPU's own recordings between them.
//!
//! [`Stacks`] tells the planner how much memory this takes, and `loan` lends some to long steps.

mod compile;
mod control;
mod costs;
mod device;
mod fallback;
mod fallback_work;
mod kernel;
mod load;
mod loan;
mod measure;
mod options;
mod policy;
mod prefetch;
mod profile;
mod sizes;
mod stack;
mod state;
mod step;
mod stream;
mod transfers;
mod upload;
mod weight_copies;

pub use costs::Costs;
pub(crate) use measure::is_measurable;
pub use options::ExpertCacheOptions;
pub use policy::{ExpertAssignment, ExpertUsage, MissHandling, Policy};
pub use sizes::Stacks;
pub use state::ExpertCache;
