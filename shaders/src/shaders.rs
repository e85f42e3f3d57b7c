//! The entry point for a backend: the kernels of one device.

use parking_lot::Mutex;
use strata_core::task::Task;
use strata_core::{Kernels, Knob, Result, Spec};

use crate::builder::PlanBuilder;
use crate::candidate::Verdict;
use crate::cards::Card;
use crate::kernels::{self, upload};
use crate::knobs;
use crate::plan::{Dispatch, KernelPlan};
use crate::target::{Target, Tuning};
use crate::template::ShaderCache;
use crate::weights::WeightLayout;

/// The kernels for one device. A shader is rendered once, however many tasks use it.
pub struct Shaders {
    target: Target,
    chosen: Mutex<Chosen>,
    rendered: ShaderCache,
}

/// What kernels are selected for at present.
#[derive(Clone)]
struct Chosen {
    /// The device's own target, or that of the card given to [`Kernels::select_for`].
    target: Target,
    /// That target's tuning, with the changes made by [`Kernels::set_knob`].
    tuning: Tuning,
}

impl Chosen {
    fn new(target: Target) -> Self {
        Self { tuning: target.tuning.clone(), target }
    }
}

impl Shaders {
    pub fn new(target: Target) -> Self {
        Self {
            chosen: Chosen::new(target.clone()).into(),
            target,
            rendered: ShaderCache::default(),
        }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Selects the kernel for a task.
    ///
    /// Choice 0 uses every feature of the target. Choice 1 uses no optional feature, and is the
    /// fallback when the gate rejects choice 0. Returns `None` if there is no such choice.
    pub fn select(&self, task: &Task, choice: usize) -> Result<Option<KernelPlan>> {
        match choice {
            0 => Ok(Some(self.explain(task)?.0)),
            1 if self.target.plain() != self.target => {
                let (mut plan, _) = self.plan(task, &self.target.plain())?;
                plan.name += " (plain)";
                Ok(Some(plan))
            }
            _ => task.check_unchanged().map(|()| None),
        }
    }

    /// Returns choice 0 for a task, with the verdict on each candidate that was considered. There
    /// are no verdicts for a task that only one kernel can compute.
    pub fn explain(&self, task: &Task) -> Result<(KernelPlan, Vec<Verdict>)> {
        let Chosen { target, tuning } = self.chosen.lock().clone();
        let suffix = knobs::name_suffix(&tuning, &target.tuning);
        let (mut plan, verdicts) = self.plan(task, &Target { tuning, ..target })?;
        plan.name += &suffix;
        Ok((plan, verdicts))
    }

    fn plan(&self, task: &Task, target: &Target) -> Result<(KernelPlan, Vec<Verdict>)> {
        task.check_unchanged()?;
        let mut builder = PlanBuilder::new(&self.rendered, target, task);
        kernels::build(&mut builder)?;
        builder.finish()
    }

    /// Returns a dispatch that converts `rows` rows of a weight to the device's layout. Buffer 0
    /// has them as the file does, and buffer 1 gets the result.
    pub fn repack(&self, layout: &WeightLayout, rows: usize) -> Result<Dispatch> {
        upload::repack(&self.rendered, &self.target, layout, rows, [0, 1])
    }

    /// Returns a dispatch that repacks experts from a staging buffer into one slab of a stack. Buffer
    /// 2 lists each expert's index and slot. Set [`Dispatch::rows`] to the first entry to use, and
    /// the grid's last axis to the number of entries.
    pub fn place(&self, layout: &WeightLayout, stack: &Spec) -> Result<Dispatch> {
        upload::repack_experts(&self.rendered, &self.target, layout, stack)
    }

    /// Returns a dispatch that copies rows of `words` words to buffer 1. In buffer 0, each row
    /// follows its destination offset. Set the grid's second axis to the number of rows.
    pub fn scatter(&self, words: usize) -> Result<Dispatch> {
        upload::scatter(&self.rendered, &self.target, words)
    }

    /// Returns a dispatch that copies so many `words` of each of its first buffers to the last one.
    pub fn join(&self, words: &[usize]) -> Result<Dispatch> {
        upload::join(&self.rendered, &self.target, words)
    }
}

impl Kernels for Shaders {
    fn weight_bytes(&self, weight: &Spec) -> Result<usize> {
        Ok(WeightLayout::new(weight, &self.target)?.bytes(weight.rows()))
    }

    fn scratch(&self, task: &Task) -> Result<Vec<usize>> {
        Ok(self.explain(task)?.0.scratch)
    }

    fn knobs(&self) -> Vec<Knob> {
        let chosen = self.chosen.lock();
        knobs::list(&chosen.target, &chosen.tuning)
    }

    fn set_knob(&self, knob: &str, value: usize) -> Result<()> {
        Knob::check(&self.knobs(), knob, value)?;
        knobs::set(&mut self.chosen.lock().tuning, knob, value);
        Ok(())
    }

    fn select_for(&self, card: &str) -> Result<()> {
        let target = card.parse::<Card>()?.target_on(&self.target);
        let mut chosen = self.chosen.lock();
        if chosen.target != target {
            *chosen = Chosen::new(target);
        }
        Ok(())
    }
}
