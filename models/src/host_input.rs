//! An input of a model's graph that the host computes from the tokens.

use std::fmt::Debug;

use crate::error::Result;

/// The name of the graph input that a [`HostInput`] fills: `f32 [tokens, width]`.
pub const HOST_INPUT: &str = "table_rows";

/// Computes a row of floats for each token on the host, from weights that never go to a device.
///
/// A family provides one when it has a lookup table that is too large for a GPU. The engine calls
/// [`Self::rows`] before each step, and writes the result to the input [`HOST_INPUT`].
pub trait HostInput: Debug + Send + Sync {
    /// Returns the length of one token's row.
    fn width(&self) -> usize;

    /// Returns how many tokens a row depends on, its own included.
    fn history(&self) -> usize;

    /// Returns the size of the weights, in their file or in RAM.
    fn bytes(&self) -> usize;

    /// Copies the weights to RAM. Until then they are read from the disk as they are needed.
    fn load(&self) -> Result<()>;

    /// Returns whether [`Self::load`] has copied the weights.
    fn is_loaded(&self) -> bool;

    /// Returns one row for the last token of each of `sequences`, one after another.
    fn rows(&self, sequences: &[&[u32]]) -> Vec<f32>;
}
