//! Times an engine with one value of a knob against another.

use std::time::{Duration, Instant};

use strata_core::Gate;

use super::comparison::Comparison;
use super::cpu_load::is_machine_busy;
use super::knob::TunableKnob;
use super::report::TrialVerdict;
use crate::bench::{self, Workload};
use crate::statistics::median;
use crate::{Engine, Error, ErrorKind, Request, Result};

const REPEATS: usize = 3;
/// The seconds that one timed run of decode should take.
const DECODE_RUN: f64 = 0.2;
/// The seconds that one timed run of prefill should take.
const PREFILL_RUN: f64 = 1.0;
/// Decode is timed with up to this many tokens in the KV cache, so that attention counts.
const DEPTH: usize = 1024;

/// An engine, with workloads that are sized to the machine and a limit on the time for all trials.
pub(super) struct Tuner {
    engine: Engine,
    /// Whether the CPU computes any of the model.
    uses_cpu: bool,
    started: Instant,
    time: Duration,
    decode: Workload,
    prefill: Workload,
    /// Tokens per second, in decode and in prefill, to foresee how long a trial takes.
    rates: [f64; 2],
    /// The most that a measurement has taken beyond its runs, which is mostly compiling.
    setup: f64,
}

impl Tuner {
    /// Sizes the workloads to the machine, with the usual gate and settings.
    pub fn new(engine: Engine, uses_cpu: bool, started: Instant, time: Duration) -> Result<Self> {
        let context = engine.context();
        let chunk = engine.chunk();
        let none = Workload { prompt: 0, new: 0, depth: 0, repeats: 1, generates: false };
        let mut bench = Self {
            engine,
            uses_cpu,
            started,
            time,
            decode: none,
            prefill: none,
            rates: [1.0; 2],
            setup: 0.0,
        };
        let new = context.min(4);
        let decode_rate = median(&bench.run(Workload { new, ..none })?);
        let mut prompt = chunk.min(32);
        let prefill_rate = loop {
            let rate = median(&bench.run(Workload { prompt, ..none })?);
            if prompt == chunk || 2.0 * prompt as f64 > PREFILL_RUN * rate {
                break rate;
            }
            prompt = chunk.min(4 * prompt);
        };
        let new = ((DECODE_RUN * decode_rate) as usize).min(128).min(context / 2).max(new);
        let depth =
            ((DECODE_RUN * prefill_rate) as usize).min(DEPTH).min(context - new) / 128 * 128;
        bench.decode = Workload { new, depth, repeats: REPEATS, ..none };
        bench.prefill = Workload { prompt, repeats: REPEATS, ..none };
        bench.rates = [decode_rate, prefill_rate];
        Ok(bench)
    }

    /// Tries the value `to`, and leaves the knob at the faster value. `baseline` has the rates of
    /// the value in force, and is empty if they are yet to be measured.
    pub fn trial(
        &mut self,
        knob: &TunableKnob,
        to: f64,
        baseline: &mut Vec<f64>,
    ) -> Result<TrialVerdict> {
        let workload = match (knob.is_for_prefill, knob.prompt) {
            (false, _) => self.decode,
            (true, prompt) => {
                Workload { prompt: prompt.unwrap_or(self.prefill.prompt), ..self.prefill }
            }
        };
        // A trial runs each value at most twice, and then the gate. Kernels are compiled only once.
        let longest = 5.0 * self.seconds(workload) + 3.0 * self.setup;
        if self.started.elapsed().as_secs_f64() + longest > self.time.as_secs_f64() {
            return Ok(TrialVerdict::OutOfTime);
        }
        if self.is_disturbed() {
            return Ok(TrialVerdict::Busy);
        }
        if baseline.is_empty() {
            *baseline = self.measure(knob, knob.value, workload, Gate::Open)?;
        }
        let verdict = match self.compare(knob, to, workload, baseline.clone()) {
            Ok(comparison) if comparison.is_faster() && self.is_disturbed() => {
                baseline.clear();
                TrialVerdict::Busy
            }
            Ok(comparison) if comparison.is_faster() => {
                let verdict =
                    TrialVerdict::Kept { gain: comparison.gain(), noise: comparison.noise() };
                *baseline = comparison.candidate;
                return Ok(verdict);
            }
            Ok(comparison) => {
                TrialVerdict::Dropped { gain: comparison.gain(), noise: comparison.noise() }
            }
            Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
            Err(error) => TrialVerdict::Rejected(error.to_string()),
        };
        knob.set(&mut self.engine, knob.value).map(|()| verdict)
    }

    /// Returns whether other programs would falsify the times.
    fn is_disturbed(&self) -> bool {
        // A spike that has passed by the second look disturbs no median.
        self.uses_cpu && is_machine_busy() && is_machine_busy()
    }

    /// Times the value `to` against the baseline. If it is promising, both are timed again, so that
    /// a machine that is warming up or getting busy does not decide. Only a value that is then
    /// still faster is checked by the gate, which is slow.
    fn compare(
        &mut self,
        knob: &TunableKnob,
        to: f64,
        workload: Workload,
        baseline: Vec<f64>,
    ) -> Result<Comparison> {
        let mut comparison =
            Comparison { baseline, candidate: self.measure(knob, to, workload, Gate::Open)? };
        if comparison.is_promising() {
            comparison.baseline.extend(self.measure(knob, knob.value, workload, Gate::Open)?);
            comparison.candidate.extend(self.measure(knob, to, workload, Gate::Open)?);
        }
        if comparison.is_faster() {
            self.measure(knob, to, Workload { repeats: 1, ..workload }, Gate::Refuse)?;
        }
        Ok(comparison)
    }

    /// Sets the knob and the gate, and returns the rates of the workload.
    fn measure(
        &mut self,
        knob: &TunableKnob,
        value: f64,
        workload: Workload,
        gate: Gate,
    ) -> Result<Vec<f64>> {
        let started = Instant::now();
        knob.set(&mut self.engine, value)?;
        self.engine.change_options(|options| options.gate = gate);
        let rates = self.run(workload)?;
        self.setup = self.setup.max(started.elapsed().as_secs_f64() - self.seconds(workload));
        Ok(rates)
    }

    /// Returns the tokens per second of each repeat of a workload.
    fn run(&mut self, workload: Workload) -> Result<Vec<f64>> {
        let mut template = Request::new(Vec::new(), 1);
        // Varied tokens, so that a repeating output does not flatter an expert cache.
        template.sampler.sampling.temperature = 1.0;
        let speeds = bench::measure(&mut self.engine, workload, &template, || {})?;
        let nothing = || Error::Input("the context is too short to calibrate with".into());
        Ok(speeds.prefill.or(speeds.decode).ok_or_else(nothing)?.samples().to_vec())
    }

    /// Returns the seconds that the runs of a workload should take, the warm-up included.
    fn seconds(&self, Workload { prompt, new, depth, repeats, .. }: Workload) -> f64 {
        let [decode, prefill] = self.rates;
        depth as f64 / prefill
            + (repeats + 1) as f64 * (new as f64 / decode + prompt as f64 / prefill)
    }
}
