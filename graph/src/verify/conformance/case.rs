//! A conformance case, and its result.

use std::sync::Arc;

use super::guarded::GuardedDevice;
use crate::{Device, Plan, Result};

type Check = dyn Fn(&Arc<dyn Device>) -> Result<CaseResult> + Send + Sync;

/// One named check.
pub struct Case {
    /// A path such as `project/q4_k/gated`.
    pub name: String,
    check: Box<Check>,
}

/// The measurements of a case that passed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CaseResult {
    /// The worst distance from the reference, as a share of its bound.
    pub share_of_bound: f64,
    /// The names of the kernels that ran, once each.
    pub kernels: Vec<String>,
}

impl Case {
    pub(super) fn new(
        name: impl Into<String>,
        check: impl Fn(&Arc<dyn Device>) -> Result<CaseResult> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), check: Box::new(check) }
    }

    /// Runs with that choice of [`Device::compile`], or the last one where a task has fewer.
    /// Wrong results give [`crate::Error::Wrong`].
    pub fn run(&self, device: &Arc<dyn Device>, choice: usize) -> Result<CaseResult> {
        let guarded = Arc::new(GuardedDevice::new(device.clone(), choice));
        let outcome = (self.check)(&(guarded.clone() as Arc<dyn Device>))?;
        guarded.check_guards()?;
        Ok(outcome)
    }
}

impl CaseResult {
    pub(super) fn note_kernels(&mut self, plan: &Plan) {
        self.kernels.extend(plan.stages.iter().map(|stage| stage.kernel.name.clone()));
        self.kernels.sort();
        self.kernels.dedup();
    }
}
