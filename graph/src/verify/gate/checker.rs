//! Decides which kernels and recordings to check, and what to do about a failure.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::verdicts::Verdicts;
use crate::runtime::group::GroupMember;
use crate::runtime::progress::Progress;
use crate::task::Task;
use crate::{DeviceInfo, Error, Kernel, Plan, Program, Recording, Result, Stage, fingerprint};

/// A recording is probed anew in every process, unless that takes longer than this.
const QUICK_PROBE: Duration = Duration::from_millis(60);

/// What a [`crate::Session`] does about a kernel or a recording that gives wrong results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    /// Warn, and use a kernel or a mode that passes. If none does, give [`crate::Error::Wrong`].
    #[default]
    FallBack,
    /// Give [`crate::Error::Wrong`].
    Refuse,
    /// Check nothing. This is for tools that look for the faults themselves.
    Open,
}

/// A [`Gate`] setting, with the verdicts for one device.
#[derive(Clone)]
pub(crate) struct GateChecker {
    pub gate: Gate,
    verdicts: Arc<Verdicts>,
}

impl GateChecker {
    pub fn new(cache: Option<PathBuf>, device: &DeviceInfo) -> Self {
        Self { gate: Gate::default(), verdicts: Arc::new(Verdicts::open(cache, device)) }
    }

    /// Returns one stage for each kernel of `program` that is wrong, with a sentence that says how.
    pub fn wrong_kernels<'a>(&self, program: &'a Program) -> Result<Vec<(&'a Stage, String)>> {
        if self.gate == Gate::Open {
            return Ok(Vec::new());
        }
        let plan = program.plan();
        let started = Instant::now();
        let mut seen = HashSet::new();
        let mut passed = Vec::new();
        let mut wrong = Vec::new();
        let mut unchecked =
            Vec::from_iter(plan.stages.iter().enumerate().map(|x| (x, kernel_key(plan, x.1))));
        unchecked.retain(|&(_, key)| seen.insert(key) && !self.verdicts.has_passed(key));
        let progress = Progress::start("checking kernels", unchecked.len());
        for ((index, stage), key) in unchecked {
            let kernel = &stage.kernel.name;
            let audit = (program.audit_seeded(index))
                .map_err(|error| error.during(format!("checking kernel \"{kernel}\"")))?;
            if !audit.passed() {
                let node = &plan.graph[audit.node].name;
                let device = GroupMember(program.device(), stage.device).name();
                let fault = format!("kernel \"{kernel}\" is wrong on {device}: \"{node}\" {audit}");
                wrong.push((stage, fault));
            } else if audit.is_finite {
                // Damaged weights hide a kernel's faults, so a pass with them is not cached.
                passed.push(key);
            }
            progress.advance();
        }
        self.verdicts.remember(&passed);
        let checked = passed.len() + wrong.len();
        let time = started.elapsed();
        tracing::info!("gate: checked {checked} of {} kernels in {time:.1?}", seen.len());
        Ok(wrong)
    }

    /// Returns a recording that has passed, or `None` if the program has to run eagerly.
    pub fn record(&self, program: &Program) -> Result<Option<Recording>> {
        match self.record_and_probe(program) {
            Err(fault) if self.gate == Gate::FallBack && fault.spares_eager_mode() => {
                tracing::warn!("{fault}; running in eager mode instead");
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn record_and_probe(&self, program: &Program) -> Result<Recording> {
        let plan = program.plan();
        let device = program.device();
        let doing = |what: &str| format!("{what} the step for {}", plan.sizes);
        let recording = device.record(program.launches()).map_err(|error| match error {
            // Nothing has run yet, so a driver that cannot record can still launch.
            error if error.is_refusal() => Error::Unsupported(error.to_string()),
            error => error.during(doing("recording")),
        })?;
        let key = fingerprint(Vec::from_iter(
            plan.stages.iter().map(|x| (kernel_key(plan, x), &x.places)),
        ));
        if self.gate == Gate::Open || self.verdicts.has_passed(key) {
            return Ok(recording);
        }
        // Weights may still be on their way, which is not the probe's time.
        program.wait().map_err(|error| error.during(doing("loading")))?;
        let started = Instant::now();
        program.probe(&recording).map_err(|error| error.during(doing("probing")))?;
        let time = started.elapsed();
        tracing::info!("gate: probed a recording in {time:.1?}");
        if time > QUICK_PROBE {
            self.verdicts.remember(&[key]);
        }
        Ok(recording)
    }
}

/// Returns a hash that is the same for tasks that differ only in their buffers, as the layers of a
/// model do.
pub(crate) fn task_key(task: &Task) -> u64 {
    fingerprint(format!("{task:?}"))
}

/// Returns the key of a kernel's verdict. It includes the devices, so each member of a group is
/// checked, and each pair that a transfer joins. A kernel that binds RAM is checked on that too.
fn kernel_key(plan: &Plan, stage: &Stage) -> u64 {
    let binds_ram = stage.places.iter().any(|&place| plan.is_in_ram(place));
    let devices = (plan.device_of(stage.places[0]), stage.device, binds_ram);
    let Kernel { handle: _, name, scratch, rounding, fingerprint: code } = &stage.kernel;
    fingerprint((devices, task_key(&stage.task), stage.choice, name, scratch, rounding, code))
}
