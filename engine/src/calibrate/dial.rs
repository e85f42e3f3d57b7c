//! The settings that can be changed while a model stays loaded.

use std::sync::Arc;

use strata_core::{Device, DeviceKind, Knob};

use super::saved::{Calibration, turn};
use crate::planner::Budget;
use crate::{Config, Engine, Result};

const SET: &str = "it is set";
const LEAST_CHUNK: usize = 64;

pub(super) struct Dial {
    pub key: &'static str,
    pub value: f64,
    /// The values to try.
    pub others: Vec<f64>,
    pub is_for_prefill: bool,
    /// The length of prompt that tells its values apart, where not any does.
    pub prompt: Option<usize>,
    kind: Kind,
}

enum Kind {
    Tuning(Vec<Arc<dyn Device>>),
    Threads(Arc<dyn Device>),
    Chunk { is_streamed: bool },
}

/// A key, and why it gets no trial.
type Untried = (&'static str, &'static str);

impl Dial {
    /// Those that tend to matter most come first, since time may run out. `chunks` are the usual
    /// one, the one in force, and the largest that has room.
    pub fn all(budget: &Budget, config: &Config, chunks: [usize; 3]) -> (Vec<Self>, Vec<Untried>) {
        let mut found = vec![Self::threads(budget, config), Self::chunk(budget, config, chunks)];
        found.extend(Self::tunings(budget, config));
        let untried = found.iter().filter_map(|dial| dial.as_ref().err().copied()).collect();
        (found.into_iter().flatten().collect(), untried)
    }

    fn new(
        key: &'static str,
        kind: Kind,
        value: f64,
        values: impl IntoIterator<Item = f64>,
    ) -> Self {
        let others = values.into_iter().filter(|&other| other != value).collect();
        Self { key, value, others, is_for_prefill: false, prompt: None, kind }
    }

    fn of_knob(knob: Knob, kind: Kind) -> Self {
        let values = knob.choices.iter().map(|&choice| choice as f64);
        let dial = Self::new(knob.name, kind, knob.value as f64, values);
        Self { is_for_prefill: knob.is_for_prefill, ..dial }
    }

    fn threads(budget: &Budget, config: &Config) -> Result<Self, Untried> {
        let cpu =
            budget.host().ok_or(("threads", "the CPU computes nothing of this model here"))?;
        let knob = cpu.kernels().and_then(|kernels| kernels.knobs().pop());
        let knob = knob.ok_or(("threads", "this backend has none"))?;
        let dial = Self::of_knob(knob, Kind::Threads(cpu.clone()));
        config.threads.map_or(Ok(dial), |_| Err(("threads", SET)))
    }

    fn chunk(
        budget: &Budget,
        config: &Config,
        [usual, now, largest]: [usize; 3],
    ) -> Result<Self, Untried> {
        let kind = Kind::Chunk { is_streamed: budget.first().1.is_some() };
        let values = [2 * now, now / 2].into_iter().filter(|x| (LEAST_CHUNK..=largest).contains(x));
        let dial = Self::new("prefill_chunk", kind, now as f64, values.map(|chunk| chunk as f64));
        match config.prefill_chunk {
            Some(_) => Err(("prefill_chunk", SET)),
            // What is saved holds for every model.
            None if now != usual => {
                Err(("prefill_chunk", "this run's context or memory limits it"))
            }
            None => Ok(Self { is_for_prefill: true, prompt: Some(largest), ..dial }),
        }
    }

    /// Those of the first device. Others of its kind follow it.
    fn tunings(budget: &Budget, config: &Config) -> Vec<Result<Self, Untried>> {
        let first = &budget.first().0;
        let Some(kernels) = first.kernels().filter(|_| first.info().kind != DeviceKind::Cpu) else {
            return vec![Err(("tuning", "this backend has no tile sizes to choose"))];
        };
        let is_like =
            |device: &&Arc<dyn Device>| device.info().to_string() == first.info().to_string();
        let like = Vec::from_iter(budget.members().filter(is_like).cloned());
        let dials =
            kernels.knobs().into_iter().map(|knob| match config.tuning.contains_key(knob.name) {
                true => Err((knob.name, SET)),
                false => Ok(Self::of_knob(knob, Kind::Tuning(like.clone()))),
            });
        dials.collect()
    }

    pub fn set(&self, engine: &mut Engine, value: f64) -> Result<()> {
        engine.drain("calibrating")?;
        match &self.kind {
            Kind::Tuning(devices) => {
                devices.iter().try_for_each(|device| turn(&**device, self.key, value as usize))?;
            }
            Kind::Threads(cpu) => turn(&**cpu, self.key, value as usize)?,
            Kind::Chunk { .. } => engine.set_chunk(value as usize),
        }
        Ok(())
    }

    pub fn keep(&mut self, value: f64, saved: &mut Calibration) {
        self.value = value;
        match self.kind {
            Kind::Tuning(_) => _ = saved.tuning.insert(self.key.into(), value as usize),
            Kind::Threads(_) => saved.set_threads(value as usize),
            Kind::Chunk { is_streamed } => saved.set_chunk(is_streamed, value as usize),
        }
    }
}
