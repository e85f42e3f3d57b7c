//! Finds out whether a device computes a model rightly, and if not, where it first goes wrong.
//!
//! [`examine`] checks node by node, in a bounded time whatever the model's size. [`replay`]
//! compares the logits of known tokens with those of another engine.

mod exam;
mod replay;

pub use exam::{examine, examine_with};
pub use replay::{Agreement, replay};

use crate::{Bucket, Engine, Output, Result};

/// Shows the gate's probe a decode step of a tensor split whose recording lacks a reduction. It
/// gives the words of the refusal, or `None` if the probe has passed it.
pub fn drill(engine: &mut Engine) -> Result<Option<String>> {
    let bucket = Bucket::holding(engine.sequences(), engine.sequences(), Output::Token);
    engine.prepare([bucket])?;
    match engine.program(bucket)?.probe_without_a_reduction() {
        Err(strata_core::Error::Wrong(refusal)) => Ok(Some(refusal)),
        other => Ok(other.map(|()| None)?),
    }
}

/// What [`examine`] has seen.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    pub mismatch: Option<Mismatch>,
    /// Where logits that are not finite have their origin, when the reference agrees with them.
    pub non_finite: Option<Site>,
    /// `None` if a mismatch with the reference came first.
    pub eager_equals_graph: Option<bool>,
    /// The steps that were compared node by node, on the device's own inputs.
    pub steps: Vec<StepCoverage>,
    /// Each kernel of those steps, at each of its shapes.
    pub kernels: Vec<KernelCoverage>,
    /// The prompt, and the likeliest tokens after it.
    pub tokens: Vec<u32>,
}

/// The first disagreement.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mismatch {
    /// Whether it is graph mode against eager mode, rather than a kernel against the reference.
    pub is_between_modes: bool,
    pub step: String,
    /// `None` if the modes differ in a step, but not on a probe.
    pub site: Option<Site>,
    pub detail: String,
    /// `None` if there was no time left to try.
    pub cured_without_fusion: Option<bool>,
}

/// A node, and what computes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Site {
    pub node: String,
    pub layer: Option<usize>,
    /// Its place among the devices of a split.
    pub device: usize,
    pub kernel: String,
    /// All the nodes that the same launch computes.
    pub fused: Vec<String>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepCoverage {
    pub step: String,
    /// Fewer than `launches` if time ran out.
    pub checked: usize,
    pub launches: usize,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCoverage {
    pub kernel: String,
    pub operands: String,
    /// How many of its launches were compared, on real inputs or seeded ones.
    pub checked: usize,
    /// The worst error, as a share of its bound.
    pub share_of_bound: f64,
}
