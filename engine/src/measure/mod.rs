//! Measures an engine's speed and the quality of its results.

pub mod bench;
pub mod parity;
pub mod profile;
pub(crate) mod score;
