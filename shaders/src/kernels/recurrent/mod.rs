//! The ops that carry state from row to row: a causal convolution and the gated delta rule.
//!
//! State lives in slots of one buffer. Each row may name a slot to load before it and a slot to
//! store after it, which is how sequences begin, end and leave checkpoints. [`state`] binds those
//! tables for both kernels.

pub(super) mod convolve;
pub(super) mod delta_rule;
mod state;
