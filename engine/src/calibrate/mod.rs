//! Tries the choices that differ between machines, and saves those that are faster on this one.
//!
//! The model is loaded once. Each trial changes one setting, and a winner stays in force for the
//! trials after it.

mod contest;
mod dial;
mod load;
mod saved;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use strata_core::Gate;
use strata_models::Checkpoint;

use contest::Contest;
use dial::Dial;
pub(crate) use saved::Calibration;

use crate::bench::{self, Workload, median};
use crate::planner::{Budget, Machine};
use crate::{Config, Engine, Error, ErrorKind, Request, Result};

const REPEATS: usize = 3;
/// The lengths that one timed run should have, in seconds.
const DECODE_RUN: f64 = 0.2;
const PREFILL_RUN: f64 = 1.0;
/// Decode is timed with up to this many tokens in the cache, so that attention counts.
const DEPTH: usize = 1024;

/// One value that was considered for one setting.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    pub key: &'static str,
    /// The value in force at the time.
    pub from: f64,
    pub to: f64,
    /// Whether prefill was timed, rather than decode.
    pub is_for_prefill: bool,
    pub verdict: Verdict,
}

/// A gain and its noise are shares of the rate in force.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Verdict {
    Kept {
        gain: f64,
        noise: f64,
    },
    Dropped {
        gain: f64,
        noise: f64,
    },
    /// The gate found it wrong, or the device cannot run it.
    Rejected(String),
    OutOfTime,
    /// Other programs were using the CPU, so the times would not have held for later runs.
    Busy,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    pub trials: Vec<Trial>,
    /// The settings that had no trial, and why.
    pub untried: Vec<(&'static str, &'static str)>,
    /// All that now differs from the defaults, if anything does.
    pub saved: Option<String>,
    pub file: PathBuf,
}

/// Starts from what was saved before, and leaves alone what `config` sets. No trial starts that is
/// expected to end past `time`. `progress` hears how many of how many trials are done.
pub fn calibrate(
    model: &Checkpoint,
    machine: &Machine,
    config: &Config,
    time: Duration,
    mut progress: impl FnMut(usize, usize),
) -> Result<Report> {
    let started = Instant::now();
    let chunk = Budget::new(model, machine, config)?.config().prefill_chunk.unwrap_or(1);
    let budget = Budget::new(model, machine, &Config { chunk_doublings: 1, ..config.clone() })?;
    let mut saved = Calibration::load(&*budget.first().0, model, config);
    // Better to learn now that nothing can be saved.
    saved.check_writable()?;

    let mut engine = budget.engine(model)?;
    // Several sequences share a chunk, but a trial has one prompt.
    let largest = engine.chunk().min(engine.context());
    engine.set_chunk(chunk.min(largest));
    let (first, cache) = budget.first();
    let usual = saved.usual_chunk(first.info(), config, cache.is_some())?;
    let (mut dials, untried) = Dial::all(&budget, config, [usual, engine.chunk(), largest]);
    let mut bench = Bench::new(engine, budget.host().is_some(), started, time)?;
    let (mut trials, count) = (Vec::new(), dials.iter().map(|dial| dial.others.len()).sum());
    for dial in &mut dials {
        let mut holder = Vec::new();
        for to in dial.others.clone() {
            progress(trials.len(), count);
            let (from, verdict) = (dial.value, bench.trial(dial, to, &mut holder)?);
            if matches!(verdict, Verdict::Kept { .. }) {
                dial.keep(to, &mut saved);
                // A later trial may lose the device.
                saved.save()?;
            }
            let (key, is_for_prefill) = (dial.key, dial.is_for_prefill);
            trials.push(Trial { key, from, to, is_for_prefill, verdict });
        }
    }
    Ok(Report { trials, untried, saved: saved.summary(), file: saved.save()? })
}

struct Bench {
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

impl Bench {
    /// Sizes the workloads to the machine, with the usual gate and settings.
    fn new(engine: Engine, uses_cpu: bool, started: Instant, time: Duration) -> Result<Self> {
        let (context, chunk) = (engine.context(), engine.chunk());
        let none = Workload { prompt: 0, new: 0, depth: 0, repeats: 1 };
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

    /// It leaves the dial at the winner. `holder` has the rates of the value in force, if known.
    fn trial(&mut self, dial: &Dial, to: f64, holder: &mut Vec<f64>) -> Result<Verdict> {
        let workload = match (dial.is_for_prefill, dial.prompt) {
            (false, _) => self.decode,
            (true, prompt) => {
                Workload { prompt: prompt.unwrap_or(self.prefill.prompt), ..self.prefill }
            }
        };
        // At the most: each side twice, and the gate. Kernels are compiled only once.
        let longest = 5.0 * self.seconds(workload) + 3.0 * self.setup;
        if self.started.elapsed().as_secs_f64() + longest > self.time.as_secs_f64() {
            return Ok(Verdict::OutOfTime);
        }
        if self.is_disturbed() {
            return Ok(Verdict::Busy);
        }
        if holder.is_empty() {
            *holder = self.measure(dial, dial.value, workload, Gate::Open)?;
        }
        let verdict = match self.contest(dial, to, workload, holder.clone()) {
            Ok(contest) if contest.is_won() && self.is_disturbed() => {
                holder.clear();
                Verdict::Busy
            }
            Ok(contest) if contest.is_won() => {
                let verdict = Verdict::Kept { gain: contest.gain(), noise: contest.noise() };
                *holder = contest.challenger;
                return Ok(verdict);
            }
            Ok(contest) => Verdict::Dropped { gain: contest.gain(), noise: contest.noise() },
            Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
            Err(error) => Verdict::Rejected(error.to_string()),
        };
        dial.set(&mut self.engine, dial.value).map(|()| verdict)
    }

    fn is_disturbed(&self) -> bool {
        // A spike that has passed by the second look disturbs no median.
        self.uses_cpu && load::is_machine_busy() && load::is_machine_busy()
    }

    /// A promising value meets the holder again, so that a machine that is warming up or getting
    /// busy does not decide. Only then is it worth the gate's time.
    fn contest(
        &mut self,
        dial: &Dial,
        to: f64,
        workload: Workload,
        holder: Vec<f64>,
    ) -> Result<Contest> {
        let mut contest =
            Contest { holder, challenger: self.measure(dial, to, workload, Gate::Open)? };
        if contest.is_promising() {
            contest.holder.extend(self.measure(dial, dial.value, workload, Gate::Open)?);
            contest.challenger.extend(self.measure(dial, to, workload, Gate::Open)?);
        }
        if contest.is_won() {
            self.measure(dial, to, Workload { repeats: 1, ..workload }, Gate::Refuse)?;
        }
        Ok(contest)
    }

    fn measure(
        &mut self,
        dial: &Dial,
        value: f64,
        workload: Workload,
        gate: Gate,
    ) -> Result<Vec<f64>> {
        let started = Instant::now();
        dial.set(&mut self.engine, value)?;
        self.engine.change_options(|options| options.gate = gate);
        let rates = self.run(workload)?;
        self.setup = self.setup.max(started.elapsed().as_secs_f64() - self.seconds(workload));
        Ok(rates)
    }

    fn run(&mut self, workload: Workload) -> Result<Vec<f64>> {
        let mut like = Request::new(Vec::new(), 1);
        // Varied tokens, so that a repeating output does not flatter an expert cache.
        like.sampler.sampling.temperature = 1.0;
        like.drafts = false;
        let speeds = bench::measure(&mut self.engine, workload, &like, || {})?;
        let nothing = || Error::Input("the context is too short to calibrate with".into());
        Ok(speeds.prefill.or(speeds.decode).ok_or_else(nothing)?.samples().to_vec())
    }

    /// What the runs of a workload should take, the one that warms up included.
    fn seconds(&self, Workload { prompt, new, depth, repeats }: Workload) -> f64 {
        let [decode, prefill] = self.rates;
        depth as f64 / prefill
            + (repeats + 1) as f64 * (new as f64 / decode + prompt as f64 / prefill)
    }
}
