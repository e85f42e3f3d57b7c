//! The list of parity checks, each with its share of the time.

use std::time::{Duration, Instant};

use strata_core::sampling::Sampling;
use strata_core::{Gate, Mode};

use super::checker::{CheckResult, Interruption, ParityChecker, decode_bucket, part};
use super::concurrent;
use super::findings::Findings;
use crate::executor::prefill::buckets;
use crate::kv_cache::PAGE_SIZE;
use crate::{Bucket, Engine, Error, Output, Result, Sampler};

/// The second after loading at which a retry without fusion gives up.
const LAST_SECOND: u64 = 27;
const RANDOM_SAMPLER: Sampler =
    Sampler { sampling: Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, min_p: 0.0 }, seed: 0 };

/// One check of an engine.
#[derive(Clone, Copy)]
enum ParityCheck<'a> {
    /// Prefills all but the last token, and decodes from there in both modes.
    Sequence { tokens: &'a [u32], steps: usize, sampler: Sampler },
    /// Runs the gate's probe of the decode step's recording.
    Probe,
    /// Runs the gate's check of each kernel, which reaches those that the steps had no time for.
    Seeded,
    /// Prefills several prompts, and decodes them in shared steps in both modes.
    Concurrent { prompts: &'a [Vec<u32>], steps: usize },
}

/// Compares eager mode with graph mode in full, and sampled rows of each launch with the
/// reference, on the device's fastest kernels whatever the gate thinks of them.
///
/// It decodes `steps` tokens after `prompt`, and two after `long`, which by default fills two
/// whole chunks. Where time runs out it checks fewer launches, and the [`Findings`] say so.
pub fn check_nodes(
    engine: &mut Engine,
    prompt: &[u32],
    steps: usize,
    long: Option<&[u32]>,
) -> Result<Findings> {
    check_nodes_with(engine, prompt, steps, long, &[])
}

/// Checks as [`check_nodes`] does, and then decodes `steps` tokens after random prompts of those
/// `lengths`, as concurrent sequences.
pub fn check_nodes_with(
    engine: &mut Engine,
    prompt: &[u32],
    steps: usize,
    long: Option<&[u32]>,
    lengths: &[usize],
) -> Result<Findings> {
    let mut random = fastrand::Rng::with_seed(0);
    let context = engine.context();
    let filler = (0..(2 * engine.chunk() + 1).min(context - 1).max(1))
        .map(|_| random.u32(..engine.vocabulary() as u32));
    let filler = Vec::from_iter(filler);
    let long = long.unwrap_or(&filler);
    lengths.iter().try_for_each(|len| engine.check_fits(len.saturating_add(steps)))?;
    let mut random_prompt =
        |&len: &usize| (0..len).map(|_| random.u32(..engine.vocabulary() as u32)).collect();
    let prompts: Vec<Vec<u32>> = lengths.iter().map(&mut random_prompt).collect();
    for tokens in [prompt, long].into_iter().chain(prompts.iter().map(Vec::as_slice)) {
        engine.check_tokens(tokens)?;
        engine.check_fits(tokens.len())?;
        if tokens.is_empty() {
            return Err(Error::Input("parity needs at least one token".into()));
        }
    }
    let sequence = |tokens, steps: usize, sampler| {
        let room = context + 1 - <[u32]>::len(tokens);
        ParityCheck::Sequence { tokens, steps: steps.min(room), sampler }
    };
    // The cheapest come first, so that the largest model still gets each kind of check.
    let mut checks = vec![
        (sequence(&prompt[..1], 1, Sampler::GREEDY), 6),
        (ParityCheck::Probe, 9),
        (sequence(prompt, steps, Sampler::GREEDY), 11),
        (sequence(long, 2, RANDOM_SAMPLER), 15),
        (ParityCheck::Seeded, 21),
    ];
    checks.extend(
        (!prompts.is_empty()).then_some((ParityCheck::Concurrent { prompts: &prompts, steps }, 0)),
    );
    // A resize between the two modes would leave them with different expert caches.
    engine.truncate(0, 0)?;
    let concurrent = lengths.iter().map(|len| (len + steps).next_multiple_of(PAGE_SIZE)).sum();
    let longest = prompt.len().saturating_add(steps).max(long.len() + 2).min(context);
    engine.size_kv_cache(1, longest.max(concurrent))?;
    let options = engine.options().clone();
    let mode = engine.mode();
    engine.change_options(|options| options.gate = Gate::Open);
    engine.set_mode(Mode::Graph);
    let findings = run_checks(engine, &checks, prompt);
    engine.change_options(|changed| *changed = options);
    engine.set_mode(mode);
    (0..lengths.len().max(1)).try_for_each(|sequence| engine.truncate(sequence, 0))?;
    findings
}

/// Runs `checks` in order until one finds a mismatch. Each comes with the second at which it stops.
fn run_checks(
    engine: &mut Engine,
    checks: &[(ParityCheck, u64)],
    prompt: &[u32],
) -> Result<Findings> {
    let all = checks.iter().flat_map(|(check, _)| check.buckets(engine));
    let buckets = Vec::from_iter(all);
    let mut checker = ParityChecker::new(engine, &buckets)?;
    let started = Instant::now();
    let mut tokens = prompt.to_vec();
    for &(check, second) in checks {
        checker.deadline = started + Duration::from_secs(second);
        let outcome = checker.run(check);
        if matches!(check, ParityCheck::Sequence { tokens, .. } if tokens == prompt) {
            tokens = [prompt, &checker.decoded].concat();
        }
        match outcome {
            Ok(()) | Err(Interruption::OutOfTime) => {}
            Err(Interruption::Failed(error)) => return Err(error),
            Err(Interruption::Mismatch(mut mismatch)) => {
                let findings = checker.findings;
                let deadline = started + Duration::from_secs(LAST_SECOND);
                mismatch.cured_without_fusion = passes_unfused(engine, check, &buckets, deadline)?;
                return Ok(Findings { mismatch: Some(*mismatch), tokens, ..findings });
            }
        }
    }
    Ok(Findings { tokens, ..checker.findings })
}

/// Returns whether a failed check passes without fusion, or `None` if that could not be tried.
fn passes_unfused(
    engine: &mut Engine,
    check: ParityCheck,
    buckets: &[Bucket],
    deadline: Instant,
) -> Result<Option<bool>> {
    engine.change_options(|options| options.fuse = false);
    let own = check.buckets(engine);
    let buckets = if matches!(check, ParityCheck::Seeded) { buckets } else { &own };
    let outcome = ParityChecker::new(engine, buckets).map_err(Interruption::Failed);
    match outcome.and_then(|mut checker| {
        checker.deadline = deadline;
        checker.run(check)
    }) {
        Ok(()) => Ok(Some(true)),
        Err(Interruption::Mismatch(_)) => Ok(Some(false)),
        Err(Interruption::OutOfTime) => Ok(None),
        Err(Interruption::Failed(error)) => {
            tracing::warn!("cannot try without fusion: {error}");
            Ok(None)
        }
    }
}

impl ParityCheck<'_> {
    /// Returns the buckets that the check runs.
    fn buckets(&self, engine: &Engine) -> Vec<Bucket> {
        let mut all = vec![decode_bucket()];
        if let Self::Sequence { tokens, sampler, .. } = *self {
            let prefill = part(&tokens[..tokens.len() - 1], sampler);
            all.extend(buckets(&engine.chunks(&prefill, 0), Output::Token));
        }
        if let Self::Concurrent { prompts, .. } = *self {
            all.extend(concurrent::buckets_of(prompts, engine));
        }
        all
    }
}

impl ParityChecker<'_> {
    fn run(&mut self, check: ParityCheck) -> CheckResult {
        match check {
            ParityCheck::Sequence { tokens, steps, sampler } => {
                self.sequence(tokens, steps, sampler)
            }
            ParityCheck::Probe => self.probe(),
            ParityCheck::Seeded => self.seeded(),
            ParityCheck::Concurrent { prompts, steps } => self.concurrent(prompts, steps),
        }
    }
}

/// Tests the gate itself, on a tensor split: shows its probe a decode step whose recording lacks a
/// reduction. Returns the gate's refusal, or `None` if the probe has missed the fault.
pub fn probe_faulty_recording(engine: &mut Engine) -> Result<Option<String>> {
    let bucket = Bucket::holding(engine.sequences(), engine.sequences(), Output::Token);
    engine.prepare([bucket])?;
    match engine.program(bucket)?.probe_without_a_reduction() {
        Err(strata_core::Error::Wrong(refusal)) => Ok(Some(refusal)),
        other => Ok(other.map(|()| None)?),
    }
}
