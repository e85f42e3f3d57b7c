//! Measures an engine's speed and the quality of its results.
//!
//! [`bench`] times prefill and decode, and [`profile`] times each kernel of one step. `score` reads
//! the logits of known tokens, for [`Perplexity`]. [`parity`] checks a device against the reference.
//! All of them run the same steps as a request does.

pub mod bench;
pub mod parity;
pub mod profile;
pub(crate) mod score;

pub use score::Perplexity;
