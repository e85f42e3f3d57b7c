//! The ops that carry state from row to row: a causal convolution, the gated delta rule and the
//! selective scan.
//!
//! State lives in slots of one buffer. Each row may name a slot to load before it and a slot to
//! store after it, which is how sequences begin, end and leave checkpoints. [`state`] binds those
//! tables for each kernel.

pub(super) mod convolve;
mod delta_chunks;
pub(super) mod delta_rule;
pub(super) mod selective_scan;
mod state;
