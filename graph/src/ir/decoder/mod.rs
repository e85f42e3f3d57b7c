//! The contract between a language model's graph and the engine that drives it.
//!
//! There is one flat token axis. Each row carries its sequence and its position, so prefill,
//! decode and batches are the same graph at different sizes.
//!
//! The constants here name the graph's inputs and outputs. [`Step::declare`] adds the inputs, and
//! a model's layers then reach the paged KV cache and their recurrent state through that [`Step`].
//! [`Blocks`] does the same for layers with indexed (block-sparse) attention, and
//! [`ImageRows`] describes the inputs of a model that also sees.

mod images;
mod indexer;
mod step;

pub use images::*;
pub use indexer::Blocks;
pub use step::*;
