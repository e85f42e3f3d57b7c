//! Finds out whether a device computes a model correctly, and if not, where it first goes wrong.
//!
//! [`check_nodes`] checks node by node against the reference, and eager mode against graph mode, in a
//! bounded time whatever the model's size. `checks` lists what it tries, `checker` and `concurrent`
//! run the steps, and the result is [`Findings`]. [`replay`] compares the logits of known tokens
//! with those of another engine.

mod checker;
mod checks;
mod concurrent;
mod findings;
mod replay;

pub use checks::{check_nodes, check_nodes_with, probe_faulty_recording};
pub use findings::{Findings, KernelCoverage, Mismatch, Site, StepCoverage};
pub use replay::{Agreement, replay};
