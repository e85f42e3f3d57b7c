//! The settings that can be changed while a model stays loaded.

use std::sync::Arc;

use strata_core::{Device, DeviceKind, Knob};

use crate::planner::Budget;
use crate::planner::calibration::{Calibration, set_knob};
use crate::{Config, Engine, Result};

const SET_BY_USER: &str = "it is set";
const MIN_CHUNK: usize = 64;

/// A setting that calibration tries other values for.
pub(super) struct TunableKnob {
    pub key: &'static str,
    /// The value in force.
    pub value: f64,
    /// The values to try.
    pub others: Vec<f64>,
    pub is_for_prefill: bool,
    /// The length of prompt to time it with, if a short one would not tell its values apart.
    pub prompt: Option<usize>,
    kind: KnobKind,
}

/// What a knob changes.
enum KnobKind {
    /// A knob of the kernels of these devices.
    Tuning(Vec<Arc<dyn Device>>),
    /// The threads of this CPU.
    Threads(Arc<dyn Device>),
    /// The prefill chunk, which is stored apart for models whose experts are streamed.
    Chunk { is_streamed: bool },
}

/// A key, and why it gets no trial.
type UntriedKnob = (&'static str, &'static str);

impl TunableKnob {
    /// Returns the knobs to try, and those that get no trial. The knobs that tend to matter most
    /// come first, since time may run out. `chunks` are the usual prefill chunk, the one in force,
    /// and the largest that has room.
    pub fn all(
        budget: &Budget,
        config: &Config,
        chunks: [usize; 3],
    ) -> (Vec<Self>, Vec<UntriedKnob>) {
        let mut found = vec![Self::threads(budget, config), Self::chunk(budget, config, chunks)];
        found.extend(Self::tunings(budget, config));
        let untried = found.iter().filter_map(|knob| knob.as_ref().err().copied()).collect();
        (found.into_iter().flatten().collect(), untried)
    }

    fn new(
        key: &'static str,
        kind: KnobKind,
        value: f64,
        values: impl IntoIterator<Item = f64>,
    ) -> Self {
        let others = values.into_iter().filter(|&other| other != value).collect();
        Self { key, value, others, is_for_prefill: false, prompt: None, kind }
    }

    fn from_device_knob(knob: Knob, kind: KnobKind) -> Self {
        let values = knob.choices.iter().map(|&choice| choice as f64);
        let tunable = Self::new(knob.name, kind, knob.value as f64, values);
        Self { is_for_prefill: knob.is_for_prefill, ..tunable }
    }

    fn threads(budget: &Budget, config: &Config) -> Result<Self, UntriedKnob> {
        let cpu = budget.cpu().ok_or(("threads", "the CPU computes nothing of this model here"))?;
        let knob = cpu.kernels().and_then(|kernels| kernels.knobs().pop());
        let knob = knob.ok_or(("threads", "this backend has none"))?;
        let knob = Self::from_device_knob(knob, KnobKind::Threads(cpu.clone()));
        config.threads.map_or(Ok(knob), |_| Err(("threads", SET_BY_USER)))
    }

    fn chunk(
        budget: &Budget,
        config: &Config,
        [usual, now, largest]: [usize; 3],
    ) -> Result<Self, UntriedKnob> {
        let kind = KnobKind::Chunk { is_streamed: budget.first_device().expert_cache.is_some() };
        let values = [2 * now, now / 2].into_iter().filter(|x| (MIN_CHUNK..=largest).contains(x));
        let knob = Self::new("prefill_chunk", kind, now as f64, values.map(|chunk| chunk as f64));
        match config.prefill_chunk {
            Some(_) => Err(("prefill_chunk", SET_BY_USER)),
            // The saved chunk holds for every model, so it must not depend on this one.
            None if now != usual => {
                Err(("prefill_chunk", "this run's context or memory limits it"))
            }
            None => Ok(Self { is_for_prefill: true, prompt: Some(largest), ..knob }),
        }
    }

    /// Returns the knobs of the first device's kernels. Devices of the same name follow it.
    fn tunings(budget: &Budget, config: &Config) -> Vec<Result<Self, UntriedKnob>> {
        let first = &budget.first_device().device;
        let Some(kernels) = first.kernels().filter(|_| first.info().kind != DeviceKind::Cpu) else {
            return vec![Err(("tuning", "this backend has no tile sizes to choose"))];
        };
        let is_like =
            |device: &&Arc<dyn Device>| device.info().to_string() == first.info().to_string();
        let like = Vec::from_iter(budget.all_devices().filter(is_like).cloned());
        let knobs =
            kernels.knobs().into_iter().map(|knob| match config.tuning.contains_key(knob.name) {
                true => Err((knob.name, SET_BY_USER)),
                false => Ok(Self::from_device_knob(knob, KnobKind::Tuning(like.clone()))),
            });
        knobs.collect()
    }

    /// Applies a value to the running engine, without keeping it.
    pub fn set(&self, engine: &mut Engine, value: f64) -> Result<()> {
        engine.drain("calibrating")?;
        match &self.kind {
            KnobKind::Tuning(devices) => {
                devices
                    .iter()
                    .try_for_each(|device| set_knob(&**device, self.key, value as usize))?;
            }
            KnobKind::Threads(cpu) => set_knob(&**cpu, self.key, value as usize)?,
            KnobKind::Chunk { .. } => engine.set_chunk(value as usize),
        }
        Ok(())
    }

    /// Makes `value` the one in force, and records it in `saved`.
    pub fn keep(&mut self, value: f64, saved: &mut Calibration) {
        self.value = value;
        match self.kind {
            KnobKind::Tuning(_) => _ = saved.tuning.insert(self.key.into(), value as usize),
            KnobKind::Threads(_) => saved.set_threads(value as usize),
            KnobKind::Chunk { is_streamed } => saved.set_chunk(is_streamed, value as usize),
        }
    }
}
