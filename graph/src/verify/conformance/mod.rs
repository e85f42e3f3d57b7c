//! The checks that every [`Device`] must pass, with no model and no download.
//!
//! [`ops`] runs each op and each fused form against the reference, and [`capture`] runs a tiny
//! decoder in both modes. All cases are seeded, and report a failure instead of panicking. To add
//! one, see `op_case.rs` for the builder and `basic.rs` for examples.
//!
//! ```
//! # use std::sync::Arc;
//! # use strata_core::{Device, conformance, reference::ReferenceDevice};
//! let device: Arc<dyn Device> = Arc::new(ReferenceDevice::default());
//! let report = conformance::run(&device, "softmax", 0);
//! assert!(report.passed(), "{report}");
//! ```

mod attention;
mod basic;
mod batched;
mod blocks;
mod capture;
mod case;
mod experts;
mod graphs;
mod guarded;
mod matmul;
mod op_case;
mod recurrent;
mod tiny;

use std::fmt;
use std::sync::Arc;

pub use super::random;
use crate::{Device, Result};
pub use case::{Case, CaseResult};
pub use tiny::TinyDecoder;

/// Returns the cases that run every op and fused form against the reference.
pub fn ops() -> Vec<Case> {
    [basic::cases(), matmul::cases(), experts::cases(), attention::cases()]
        .into_iter()
        .flatten()
        .chain(recurrent::cases())
        .chain(blocks::cases())
        .chain(batched::cases())
        .collect()
}

/// Returns the cases that run graph mode against eager mode. Their names start with `capture/`.
pub fn capture() -> Vec<Case> {
    capture::cases()
}

/// Returns a case that runs a random graph against the reference: fused and unfused, eager and
/// captured. It has dozens of distinct kernels, so it is in neither suite.
pub fn random_graph(seed: u64) -> Case {
    graphs::case(seed)
}

/// Runs the cases of both suites whose names contain `filter`. See [`Case::run`] for `choice`.
pub fn run(device: &Arc<dyn Device>, filter: &str, choice: usize) -> SuiteReport {
    let cases = ops().into_iter().chain(capture()).filter(|case| case.name.contains(filter));
    SuiteReport {
        results: cases.map(|case| (case.name.clone(), case.run(device, choice))).collect(),
    }
}

/// The result of each case that ran. It displays as a line for each, and a count.
#[derive(Clone, Debug)]
pub struct SuiteReport {
    pub results: Vec<(String, Result<CaseResult>)>,
}

impl SuiteReport {
    /// Returns whether at least one case ran, and none failed.
    pub fn passed(&self) -> bool {
        !self.results.is_empty() && self.failures().count() == 0
    }

    /// Returns the names of the cases that failed.
    pub fn failures(&self) -> impl Iterator<Item = &str> {
        self.results.iter().filter(|(_, result)| result.is_err()).map(|(name, _)| name.as_str())
    }
}

impl fmt::Display for SuiteReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (name, result) in &self.results {
            match result {
                Ok(outcome) => {
                    let percent = 100.0 * outcome.share_of_bound;
                    writeln!(f, "ok      {name} ({percent:.0}% of the bound)")?;
                }
                Err(error) => writeln!(f, "FAILED  {name}: {error}")?,
            }
        }
        write!(f, "{} of {} cases failed", self.failures().count(), self.results.len())
    }
}
