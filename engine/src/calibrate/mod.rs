//! Tries the settings that differ between machines, and saves those that are faster on this one.
//!
//! [`calibrate`] plans and loads the model once. `knob` lists the settings that can change while it
//! stays loaded, and `tuner` runs one trial for each other value of each. A `comparison` of the
//! rates decides, and a faster value stays in force for the trials after it. The result is a
//! [`CalibrationReport`], and a file that [the planner](crate::planner) reads in later runs.

mod comparison;
mod cpu_load;
mod knob;
mod report;
mod tuner;

use std::time::{Duration, Instant};

use strata_models::Checkpoint;

use knob::TunableKnob;
pub use report::{CalibrationReport, CalibrationTrial, TrialVerdict};
use tuner::Tuner;

use crate::planner::calibration::Calibration;
use crate::planner::{Budget, Machine};
use crate::{Config, Result};

/// Calibrates `model` on `machine`, and stores the result. It starts from what was stored before,
/// and leaves alone what `config` sets. No trial starts that is expected to end past `time`.
/// `progress` is called with the number of trials done and their total.
pub fn calibrate(
    model: &Checkpoint,
    machine: &Machine,
    config: &Config,
    time: Duration,
    mut progress: impl FnMut(usize, usize),
) -> Result<CalibrationReport> {
    let started = Instant::now();
    let chunk = Budget::new(model, machine, config)?.config().prefill_chunk.unwrap_or(1);
    let budget = Budget::new(model, machine, &Config { chunk_doublings: 1, ..config.clone() })?;
    let mut saved = Calibration::load(&*budget.first_device().device, model, config);
    // Fail before the trials if their result could not be saved.
    saved.check_writable()?;

    let mut engine = budget.engine(model)?;
    // Several sequences share a chunk, but a trial has one prompt.
    let largest = engine.chunk().min(engine.context());
    engine.set_chunk(chunk.min(largest));
    let first = budget.first_device();
    let usual = saved.usual_chunk(first.device.info(), config, first.expert_cache.is_some())?;
    let (mut knobs, untried) = TunableKnob::all(&budget, config, [usual, engine.chunk(), largest]);
    let mut tuner = Tuner::new(engine, budget.cpu().is_some(), started, time)?;
    let mut trials = Vec::new();
    let count = knobs.iter().map(|knob| knob.others.len()).sum();
    for knob in &mut knobs {
        let mut baseline = Vec::new();
        for to in knob.others.clone() {
            progress(trials.len(), count);
            let from = knob.value;
            let verdict = tuner.trial(knob, to, &mut baseline)?;
            if matches!(verdict, TrialVerdict::Kept { .. }) {
                knob.keep(to, &mut saved);
                // Save at once, since a later trial may lose the device.
                saved.save()?;
            }
            let TunableKnob { key, is_for_prefill, .. } = *knob;
            trials.push(CalibrationTrial { key, from, to, is_for_prefill, verdict });
        }
    }
    Ok(CalibrationReport { trials, untried, saved: saved.summary(), file: saved.save()? })
}
