//! Measures an engine's speed and the quality of its results.
//!
//! [`bench`] times prefill and decode, and [`profile`] times each kernel of one step. `score` reads
//! the logits of known tokens, for [`Perplexity`]. [`parity`] checks a device against the reference.
//! All of them run the same steps as a request does.

pub mod bench;
pub mod parity;
pub mod profile;
pub(crate) mod score;

use std::time::Duration;

use strata_core::{Device, DeviceKind};

pub use score::Perplexity;

/// Returns how long a device that has been idle may take to reach its full clocks.
fn clock_ramp(device: &dyn Device) -> Duration {
    match device.info().kind {
        DeviceKind::Discrete => Duration::from_millis(500),
        _ => Duration::ZERO,
    }
}
