//! The trials of [`examine`], each with its share of the time.

mod together;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use strata_core::compare::argmax;
use strata_core::offload::Snapshot;
use strata_core::sampling::Sampling;
use strata_core::{Audit, Gate, Mode, Plan, Stage, Value};

use super::{Findings, KernelCoverage, Mismatch, Site, StepCoverage};
use crate::executor::prefill::{buckets, chunks};
use crate::{Bucket, Engine, Error, Output, Part, Queued, Result, Sampler};

/// The second after loading at which a second try without fusion gives up.
const LAST_SECOND: u64 = 27;
/// How many steps' time a probe of a recording takes.
const PROBE_STEPS: u32 = 4;
const DRAWN: Sampler =
    Sampler { sampling: Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, min_p: 0.0 }, seed: 0 };

#[derive(Clone, Copy)]
enum Trial<'a> {
    /// Prefill all but the last token, and decode from there in both modes.
    Sequence { tokens: &'a [u32], steps: usize, sampler: Sampler },
    /// The gate's probe of the decode step's recording.
    Probe,
    /// The gate's check of each kernel, which reaches those that the steps had no time for.
    Seeded,
    /// Prefill several prompts, and decode them in shared steps in both modes.
    Together { prompts: &'a [Vec<u32>], steps: usize },
}

enum Halt {
    OutOfTime,
    Mismatch(Box<Mismatch>),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

type Outcome<T = ()> = std::result::Result<T, Halt>;

/// Compares eager mode with graph mode in full, and sampled rows of each launch with the
/// reference, on the device's fastest kernels whatever the gate thinks of them.
///
/// It decodes `steps` tokens after `prompt`, and two after `long`, which by default fills two
/// whole chunks. Where time runs out it checks fewer launches, and the [`Findings`] say so.
pub fn examine(
    engine: &mut Engine,
    prompt: &[u32],
    steps: usize,
    long: Option<&[u32]>,
) -> Result<Findings> {
    examine_with(engine, prompt, steps, long, &[])
}

/// As [`examine`], and then decodes `steps` tokens after random prompts of those `lengths`, as
/// concurrent sequences.
pub fn examine_with(
    engine: &mut Engine,
    prompt: &[u32],
    steps: usize,
    long: Option<&[u32]>,
    lengths: &[usize],
) -> Result<Findings> {
    let (mut random, context) = (fastrand::Rng::with_seed(0), engine.context());
    let filler = (0..(2 * engine.chunk() + 1).min(context - 1).max(1))
        .map(|_| random.u32(..engine.vocabulary() as u32));
    let filler = Vec::from_iter(filler);
    let long = long.unwrap_or(&filler);
    lengths.iter().try_for_each(|len| engine.check_fits(len.saturating_add(steps)))?;
    let mut draw =
        |&len: &usize| (0..len).map(|_| random.u32(..engine.vocabulary() as u32)).collect();
    let prompts: Vec<Vec<u32>> = lengths.iter().map(&mut draw).collect();
    for tokens in [prompt, long].into_iter().chain(prompts.iter().map(Vec::as_slice)) {
        engine.check_tokens(tokens)?;
        engine.check_fits(tokens.len())?;
        if tokens.is_empty() {
            return Err(Error::Input("parity needs at least one token".into()));
        }
    }
    let sequence = |tokens, steps: usize, sampler| {
        let room = context + 1 - <[u32]>::len(tokens);
        Trial::Sequence { tokens, steps: steps.min(room), sampler }
    };
    // The cheapest come first, so that the largest model still gets each kind of check.
    let mut trials = vec![
        (sequence(&prompt[..1], 1, Sampler::GREEDY), 6),
        (Trial::Probe, 9),
        (sequence(prompt, steps, Sampler::GREEDY), 11),
        (sequence(long, 2, DRAWN), 15),
        (Trial::Seeded, 21),
    ];
    trials
        .extend((!prompts.is_empty()).then_some((Trial::Together { prompts: &prompts, steps }, 0)));
    let (options, mode) = (engine.options().clone(), engine.mode());
    engine.change_options(|options| options.gate = Gate::Open);
    engine.set_mode(Mode::Graph);
    let findings = run_trials(engine, &trials, prompt);
    engine.change_options(|changed| *changed = options);
    engine.set_mode(mode);
    (0..lengths.len().max(1)).try_for_each(|sequence| engine.truncate(sequence, 0))?;
    findings
}

fn run_trials(engine: &mut Engine, trials: &[(Trial, u64)], prompt: &[u32]) -> Result<Findings> {
    let all = trials.iter().flat_map(|(trial, _)| trial.buckets(engine.chunk()));
    let buckets = Vec::from_iter(all);
    let mut exam = Exam::new(engine, &buckets)?;
    let (started, mut tokens) = (Instant::now(), prompt.to_vec());
    for &(trial, second) in trials {
        exam.until = started + Duration::from_secs(second);
        let outcome = exam.run(trial);
        if matches!(trial, Trial::Sequence { tokens, .. } if tokens == prompt) {
            tokens = [prompt, &exam.decoded].concat();
        }
        match outcome {
            Ok(()) | Err(Halt::OutOfTime) => {}
            Err(Halt::Failed(error)) => return Err(error),
            Err(Halt::Mismatch(mut mismatch)) => {
                let (findings, until) = (exam.findings, started + Duration::from_secs(LAST_SECOND));
                mismatch.cured_without_fusion = passes_unfused(engine, trial, &buckets, until)?;
                return Ok(Findings { mismatch: Some(*mismatch), tokens, ..findings });
            }
        }
    }
    Ok(Findings { tokens, ..exam.findings })
}

fn passes_unfused(
    engine: &mut Engine,
    trial: Trial,
    buckets: &[Bucket],
    until: Instant,
) -> Result<Option<bool>> {
    engine.change_options(|options| options.fuse = false);
    let own = trial.buckets(engine.chunk());
    let buckets = if matches!(trial, Trial::Seeded) { buckets } else { &own };
    let outcome = Exam::new(engine, buckets).map_err(Halt::Failed);
    match outcome.and_then(|exam| Exam { until, ..exam }.run(trial)) {
        Ok(()) => Ok(Some(true)),
        Err(Halt::Mismatch(_)) => Ok(Some(false)),
        Err(Halt::OutOfTime) => Ok(None),
        Err(Halt::Failed(error)) => {
            tracing::warn!("cannot try without fusion: {error}");
            Ok(None)
        }
    }
}

impl Trial<'_> {
    fn buckets(&self, chunk: usize) -> Vec<Bucket> {
        let mut all = vec![decode_bucket()];
        if let Self::Sequence { tokens, sampler, .. } = *self {
            let prefill = part(&tokens[..tokens.len() - 1], sampler);
            all.extend(buckets(&chunks(&prefill, chunk), Output::Token));
        }
        if let Self::Together { prompts, .. } = *self {
            all.extend(together::buckets_of(prompts, chunk));
        }
        all
    }
}

fn decode_bucket() -> Bucket {
    Bucket::holding(1, 1, Output::Token)
}

fn part(tokens: &[u32], sampler: Sampler) -> [Part<'_>; 1] {
    [Part { sequence: 0, tokens, wanted: 1, sampler }]
}

struct Exam<'a> {
    engine: &'a mut Engine,
    findings: Findings,
    /// For each of the findings' kernels, a bucket and a stage that launch it.
    examples: Vec<(Bucket, usize)>,
    until: Instant,
    /// How long the latest decode step took.
    step_time: Duration,
    /// The tokens that the latest sequence went on with.
    decoded: Vec<u32>,
    /// The first node of the sequence that is not finite in the reference too.
    first_non_finite: Option<Site>,
}

impl<'a> Exam<'a> {
    fn new(engine: &'a mut Engine, buckets: &[Bucket]) -> Result<Self> {
        engine.prepare(buckets.iter().copied())?;
        let (mut findings, mut examples, mut seen) = (Findings::default(), vec![], HashSet::new());
        for &bucket in buckets {
            for (index, stage) in engine.program(bucket)?.plan().stages.iter().enumerate() {
                let (kernel, operands) = (stage.kernel.name.clone(), operands(stage));
                if seen.insert((kernel.clone(), operands.clone())) {
                    let coverage =
                        KernelCoverage { kernel, operands, checked: 0, share_of_bound: 0.0 };
                    findings.kernels.push(coverage);
                    examples.push((bucket, index));
                }
            }
        }
        let (until, step_time, decoded) = (Instant::now(), Duration::ZERO, Vec::new());
        Ok(Self { engine, findings, examples, until, step_time, decoded, first_non_finite: None })
    }

    fn run(&mut self, trial: Trial) -> Outcome {
        match trial {
            Trial::Sequence { tokens, steps, sampler } => self.sequence(tokens, steps, sampler),
            Trial::Probe => self.probe(),
            Trial::Seeded => self.seeded(),
            Trial::Together { prompts, steps } => self.together(prompts, steps),
        }
    }

    fn sequence(&mut self, tokens: &[u32], steps: usize, sampler: Sampler) -> Outcome {
        let (prefill, last) = tokens.split_at(tokens.len() - 1);
        (self.decoded, self.first_non_finite) = (Vec::new(), None);
        self.engine.truncate(0, 0)?;
        for parts in chunks(&part(prefill, sampler), self.engine.chunk()) {
            let step = self.engine.load_step(&parts, Output::Token, None)?;
            self.walk(&step)?;
        }
        self.engine.mark(0)?;
        // Graph mode goes first, or it would find in the cache what it may have failed to write.
        let snapshot = Snapshot::of(&**self.engine.device())?;
        let (mut token, mut replayed) = (last[0], Vec::new());
        while replayed.len() < steps {
            let started = Instant::now();
            let step = self.engine.step(&part(&[token], sampler), Output::Token)?;
            let logits = self.engine.logits_later(&step)?.wait()?;
            let next = argmax(&logits[..self.engine.vocabulary()]) as u32;
            replayed.push((std::mem::replace(&mut token, next), bits(&logits)));
            self.decoded.push(next);
            self.step_time = started.elapsed();
            if !self.has_time_for(self.step_time * (replayed.len() as u32 + 2)) {
                break;
            }
        }
        self.engine.truncate(0, prefill.len())?;
        snapshot.restore(&**self.engine.device())?;
        for (index, (token, expected)) in replayed.iter().enumerate() {
            let is_suspect = expected.iter().any(|&x| !f32::from_bits(x).is_finite());
            let is_walked = index == 0 || is_suspect && self.findings.non_finite.is_none();
            self.decode_eagerly(&part(&[*token], sampler), is_walked, expected)?;
        }
        if replayed.len() < steps { Err(Halt::OutOfTime) } else { Ok(()) }
    }

    fn decode_eagerly(&mut self, parts: &[Part], is_walked: bool, replayed: &[u32]) -> Outcome {
        let step = self.engine.load_step(parts, Output::Token, None)?;
        let snapshot = Snapshot::of(&**self.engine.device())?;
        match is_walked.then(|| self.walk(&step)) {
            Some(Err(Halt::OutOfTime)) | None => {
                snapshot.restore(&**self.engine.device())?;
                self.engine
                    .loaded_mut(step.bucket())?
                    .program
                    .run(Mode::Eager)
                    .map_err(step.blame())?;
            }
            Some(outcome) => outcome?,
        }
        let logits = self.engine.logits_later(&step)?.wait()?;
        if !logits.iter().all(|logit| logit.is_finite()) && self.findings.non_finite.is_none() {
            self.findings.non_finite = self.first_non_finite.clone();
        }
        if bits(&logits) != replayed {
            return Err(self.modes_differ(step.to_string(), self.locate(decode_bucket())?));
        }
        self.findings.eager_equals_graph = Some(true);
        Ok(())
    }

    fn probe(&mut self) -> Outcome {
        if !self.has_time_for(self.step_time * PROBE_STEPS) {
            return Err(Halt::OutOfTime);
        }
        match self.locate(decode_bucket())? {
            None => Ok(()),
            site => Err(self.modes_differ("a decode step on seeded inputs".into(), site)),
        }
    }

    fn locate(&self, bucket: Bucket) -> Result<Option<Site>> {
        let program = self.engine.program(bucket)?;
        let stage = (program.first_unfaithful_stage())
            .map_err(|cause| cause.during("probing the decode step"))?;
        let (plan, stages) = (program.plan(), &program.plan().stages);
        Ok(stage.and_then(|x| Some(site(plan, &stages[x], *stages[x].nodes.last()?))))
    }

    fn modes_differ(&mut self, step: String, site: Option<Site>) -> Halt {
        self.findings.eager_equals_graph = Some(false);
        let detail = "has other bits in graph mode than in eager mode".into();
        let mismatch =
            Mismatch { is_between_modes: true, step, site, detail, cured_without_fusion: None };
        Halt::Mismatch(mismatch.into())
    }

    /// Runs a step whose inputs are loaded, and checks each launch.
    fn walk(&mut self, step: &Queued) -> Outcome {
        let (bucket, place) = (step.bucket(), self.findings.steps.len());
        let launches = self.engine.program(bucket)?.launches().len();
        self.findings.steps.push(StepCoverage { step: step.to_string(), checked: 0, launches });
        for stage in 0..launches {
            if !self.has_time_for(Duration::ZERO) {
                return Err(Halt::OutOfTime);
            }
            let audit = self.engine.program(bucket)?.audit(stage).map_err(step.blame())?;
            self.findings.steps[place].checked += 1;
            self.note(bucket, stage, &audit, &step.to_string())?;
        }
        Ok(())
    }

    fn seeded(&mut self) -> Outcome {
        let mut order: Vec<_> = self.findings.kernels.iter().zip(self.examples.clone()).collect();
        order.sort_by_key(|(coverage, (bucket, _))| (coverage.checked > 0, *bucket));
        for (bucket, stage) in Vec::from_iter(order.into_iter().map(|(_, example)| example)) {
            if !self.has_time_for(Duration::ZERO) {
                return Err(Halt::OutOfTime);
            }
            let step = format!("a step of {} on seeded inputs", bucket.rows);
            let audit = self.engine.program(bucket)?.audit_seeded(stage);
            let audit = audit.map_err(|cause| Error::Step { step: step.clone(), cause })?;
            self.note(bucket, stage, &audit, &step)?;
        }
        Ok(())
    }

    fn note(&mut self, bucket: Bucket, stage: usize, audit: &Audit, step: &str) -> Outcome {
        let plan = self.engine.program(bucket)?.plan();
        let (stage, kernels) = (&plan.stages[stage], &mut self.findings.kernels);
        let operands = operands(stage);
        let is_ours =
            |x: &&mut KernelCoverage| x.kernel == stage.kernel.name && x.operands == operands;
        if let Some(coverage) = kernels.iter_mut().find(is_ours) {
            coverage.checked += 1;
            coverage.share_of_bound = coverage.share_of_bound.max(audit.error / audit.bound);
        }
        if !audit.is_finite {
            self.first_non_finite.get_or_insert_with(|| site(plan, stage, audit.node));
        }
        if audit.passed() {
            return Ok(());
        }
        Err(Halt::Mismatch(Box::new(Mismatch {
            is_between_modes: false,
            step: step.into(),
            site: Some(site(plan, stage, audit.node)),
            detail: audit.to_string(),
            cured_without_fusion: None,
        })))
    }

    fn has_time_for(&self, work: Duration) -> bool {
        Instant::now() + work < self.until
    }
}

fn site(plan: &Plan, stage: &Stage, node: Value) -> Site {
    let name = |node: &Value| plan.graph[*node].name.clone();
    let node = name(&node);
    Site {
        layer: node.split('.').find_map(|part| part.parse().ok()),
        node,
        device: stage.device,
        kernel: stage.kernel.name.clone(),
        fused: stage.nodes.iter().map(name).collect(),
    }
}

/// Each device of a split has its own kernels, so all but the first are named.
fn operands(stage: &Stage) -> String {
    let specs = stage.task.operands.iter().map(|operand| operand.spec.to_string());
    let device = (stage.device > 0).then(|| format!("on #{}", stage.device));
    Vec::from_iter(specs.chain(device)).join(", ")
}

fn bits(logits: &[f32]) -> Vec<u32> {
    logits.iter().map(|logit| logit.to_bits()).collect()
}
