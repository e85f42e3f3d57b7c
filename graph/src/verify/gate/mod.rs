//! Nothing is used before it has been checked on the device that it runs on.
//!
//! A kernel is launched on seeded inputs, and sampled rows of its result are compared with the
//! reference. A recording is replayed on inputs that it was not recorded with, and compared with
//! eager mode bit for bit. Both checks use the program's own buffers and put back what they
//! change, so they test the very launches that will run and need no memory of their own.

mod audit;
mod blocks;
mod excerpt;
mod recurrent;
mod replay;
mod rounding;
mod seed;
mod transfer;
mod verdicts;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use audit::Audit;
use verdicts::Verdicts;

use crate::passes::REDUCE;
use crate::runtime::group::Member;
use crate::task::Task;
use crate::{DeviceInfo, Error, Kernel, Plan, Program, Recording, Result, Stage, fingerprint};

/// A recording is probed anew in every process, unless that takes longer than this.
const QUICK_PROBE: Duration = Duration::from_millis(60);

/// What a [`crate::Session`] does about a kernel or a recording that gives wrong results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    /// Warn, and use a kernel or a mode that passes. If none does, give [`Error::Wrong`].
    #[default]
    FallBack,
    /// Give [`Error::Wrong`].
    Refuse,
    /// Check nothing. This is for tools that look for the faults themselves.
    Open,
}

/// `STRATA_CACHE_DIR`, or else a folder in the user's cache.
pub(crate) fn usual_cache() -> Option<PathBuf> {
    let chosen = std::env::var_os("STRATA_CACHE_DIR").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("strata-graph")))
}

/// A [`Gate`] with what it has seen.
#[derive(Clone)]
pub(crate) struct Keeper {
    pub gate: Gate,
    verdicts: Arc<Verdicts>,
}

impl Keeper {
    pub fn new(cache: Option<PathBuf>, device: &DeviceInfo) -> Self {
        Self { gate: Gate::default(), verdicts: Arc::new(Verdicts::open(cache, device)) }
    }

    /// One stage for each kernel of `program` that is wrong, with a sentence that says how.
    pub fn wrong_kernels<'a>(&self, program: &'a Program) -> Result<Vec<(&'a Stage, String)>> {
        if self.gate == Gate::Open {
            return Ok(Vec::new());
        }
        let (plan, started) = (program.plan(), Instant::now());
        let (mut seen, mut passed, mut wrong) = (HashSet::new(), Vec::new(), Vec::new());
        for (index, stage) in plan.stages.iter().enumerate() {
            let key = kernel_key(plan, stage);
            if !seen.insert(key) || self.verdicts.has_passed(key) {
                continue;
            }
            let kernel = &stage.kernel.name;
            let audit = (program.audit_seeded(index))
                .map_err(|error| error.during(format!("checking kernel \"{kernel}\"")))?;
            if !audit.passed() {
                let node = &plan.graph[audit.node].name;
                let device = Member(program.device(), stage.device).name();
                let fault = format!("kernel \"{kernel}\" is wrong on {device}: \"{node}\" {audit}");
                wrong.push((stage, fault));
            } else if audit.is_finite {
                // Damaged weights hide a kernel's faults, so they earn it no lasting verdict.
                passed.push(key);
            }
        }
        self.verdicts.remember(&passed);
        let (checked, time) = (passed.len() + wrong.len(), started.elapsed());
        tracing::info!("gate: checked {checked} of {} kernels in {time:.1?}", seen.len());
        Ok(wrong)
    }

    /// A recording that has passed, or `None` if the program has to run eagerly.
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
        let (plan, device) = (program.plan(), program.device());
        let doing = |what: &str| format!("{what} the step for {}", plan.sizes);
        let recording =
            device.record(program.launches()).map_err(|error| error.during(doing("recording")))?;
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

impl Program {
    /// A drill for the gate's probe, which has to give [`Error::Wrong`]: it is shown a recording that
    /// lacks one reduction of a tensor split. It overwrites the outputs.
    pub fn probe_without_a_reduction(&self) -> Result<()> {
        let (plan, mut launches) = (self.plan(), self.launches().to_vec());
        let reduces = |&stage: &usize| {
            plan.stages[stage].nodes.iter().any(|&node| plan.graph[node].name.ends_with(REDUCE))
        };
        let reductions = Vec::from_iter((0..launches.len()).filter(reduces));
        let Some(&middle) = reductions.get(reductions.len() / 2) else {
            return Err(Error::Input("the plan has no reduction: it needs a tensor split".into()));
        };
        launches.remove(middle);
        self.probe(&self.device().record(&launches)?)
    }

    fn probe(&self, recording: &Recording) -> Result<()> {
        let (plan, device) = (self.plan(), self.device().info());
        let fault = || format!("graph mode differs from eager mode on {device} at {}", plan.sizes);
        self.replays_faithfully(recording, plan.stages.len())?
            .then_some(())
            .ok_or_else(|| Error::Wrong(fault()))
    }
}

/// The same for tasks that differ only in their buffers, as the layers of a model do.
pub(crate) fn task_key(task: &Task) -> u64 {
    fingerprint(format!("{task:?}"))
}

/// Each member of a group is checked, and each pair that a transfer joins.
fn kernel_key(plan: &Plan, stage: &Stage) -> u64 {
    let devices = (plan.device_of(stage.places[0]), stage.device);
    let Kernel { handle: _, name, scratch, rounding, fingerprint: code } = &stage.kernel;
    fingerprint((devices, task_key(&stage.task), stage.choice, name, scratch, rounding, code))
}
