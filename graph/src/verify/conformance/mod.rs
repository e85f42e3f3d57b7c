//! The checks that every [`Device`] must pass, with no model and no download.
//!
//! [`ops`] runs each op and each fused form against the reference, and [`capture`] runs a tiny
//! decoder in both modes. All cases are seeded, and report a failure instead of panicking.
//!
//! ```
//! # use std::sync::Arc;
//! # use strata_core::{Device, conformance, reference::ReferenceDevice};
//! let device: Arc<dyn Device> = Arc::new(ReferenceDevice::default());
//! let report = conformance::run(&device, "softmax", 0);
//! assert!(report.passed(), "{report}");
//! ```

mod attention;
mod blocks;
mod capture;
mod experts;
mod graphs;
mod guarded;
mod plain;
mod project;
mod recurrent;
mod tiny;
mod trial;

use std::fmt;
use std::sync::Arc;

pub use super::random;
use crate::{Device, Result};
use guarded::Guarded;
pub use tiny::TinyDecoder;

type Check = dyn Fn(&Arc<dyn Device>) -> Result<CaseResult> + Send + Sync;

/// One named check.
pub struct Case {
    /// A path such as `project/q4_k/gated`.
    pub name: String,
    check: Box<Check>,
}

/// What a case that passed has shown.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CaseResult {
    /// The worst distance from the reference, as a share of its bound.
    pub share_of_bound: f64,
    /// The names of the kernels that ran, once each.
    pub kernels: Vec<String>,
}

impl Case {
    fn new(
        name: impl Into<String>,
        check: impl Fn(&Arc<dyn Device>) -> Result<CaseResult> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), check: Box::new(check) }
    }

    /// Runs with that choice of [`Device::compile`], or the last one where a task has fewer.
    /// Wrong results give [`crate::Error::Wrong`].
    pub fn run(&self, device: &Arc<dyn Device>, choice: usize) -> Result<CaseResult> {
        let guarded = Arc::new(Guarded::new(device.clone(), choice));
        let evidence = (self.check)(&(guarded.clone() as Arc<dyn Device>))?;
        guarded.check_guards()?;
        Ok(evidence)
    }
}

/// Every op and fused form against the reference.
pub fn ops() -> Vec<Case> {
    [plain::cases(), project::cases(), experts::cases(), attention::cases()]
        .into_iter()
        .flatten()
        .chain(recurrent::cases())
        .chain(blocks::cases())
        .collect()
}

/// Graph mode against eager mode. Their names start with `capture/`.
pub fn capture() -> Vec<Case> {
    capture::cases()
}

/// A random graph against the reference: fused and unfused, eager and captured. It has dozens of
/// distinct kernels, so it is in neither suite.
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

/// It displays as a line for each case, and a count.
#[derive(Clone, Debug)]
pub struct SuiteReport {
    pub results: Vec<(String, Result<CaseResult>)>,
}

impl SuiteReport {
    /// False too if no case ran.
    pub fn passed(&self) -> bool {
        !self.results.is_empty() && self.failures().count() == 0
    }

    /// The names of the cases that failed.
    pub fn failures(&self) -> impl Iterator<Item = &str> {
        self.results.iter().filter(|(_, result)| result.is_err()).map(|(name, _)| name.as_str())
    }
}

impl fmt::Display for SuiteReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (name, result) in &self.results {
            match result {
                Ok(evidence) => {
                    let percent = 100.0 * evidence.share_of_bound;
                    writeln!(f, "ok      {name} ({percent:.0}% of the bound)")?;
                }
                Err(error) => writeln!(f, "FAILED  {name}: {error}")?,
            }
        }
        write!(f, "{} of {} cases failed", self.failures().count(), self.results.len())
    }
}

impl CaseResult {
    fn note_kernels(&mut self, plan: &crate::Plan) {
        self.kernels.extend(plan.stages.iter().map(|stage| stage.kernel.name.clone()));
        self.kernels.sort();
        self.kernels.dedup();
    }
}
