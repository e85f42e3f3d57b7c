//! Runs steps launch by launch against the reference, and in eager mode against graph mode.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use strata_core::compare::argmax;
use strata_core::offload::Snapshot;
use strata_core::{Audit, Mode, Plan, Stage, Value};

use super::findings::{Findings, KernelCoverage, Mismatch, Site, StepCoverage};
use crate::{Bucket, Engine, Error, Output, QueuedStep, Result, Sampler, StepPart};

/// A probe of a recording takes about as long as this many decode steps.
const PROBE_STEPS: u32 = 4;

/// Why a check stopped before its end.
pub(super) enum Interruption {
    OutOfTime,
    Mismatch(Box<Mismatch>),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Interruption {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub(super) type CheckResult<T = ()> = std::result::Result<T, Interruption>;

pub(super) fn decode_bucket() -> Bucket {
    Bucket::holding(1, 1, Output::Token)
}

/// Returns the one part of a step of sequence 0.
pub(super) fn part(tokens: &[u32], sampler: Sampler) -> [StepPart<'_>; 1] {
    [StepPart { sequence: 0, tokens, wanted: 1, sampler }]
}

/// Runs checks on an engine until a deadline, and gathers their [`Findings`].
pub(super) struct ParityChecker<'a> {
    pub engine: &'a mut Engine,
    pub findings: Findings,
    /// For each of the findings' kernels, a bucket and a stage that launch it.
    examples: Vec<(Bucket, usize)>,
    pub deadline: Instant,
    /// How long the latest decode step took.
    step_time: Duration,
    /// The tokens that the latest sequence went on with.
    pub decoded: Vec<u32>,
    /// The first node of the sequence that is not finite in the reference too.
    pub first_non_finite: Option<Site>,
}

impl<'a> ParityChecker<'a> {
    /// Prepares `buckets`, and lists their kernels.
    pub fn new(engine: &'a mut Engine, buckets: &[Bucket]) -> Result<Self> {
        engine.prepare(buckets.iter().copied())?;
        let mut findings = Findings::default();
        let mut examples = vec![];
        let mut seen = HashSet::new();
        for &bucket in buckets {
            for (index, stage) in engine.prepared_plan(bucket)?.stages.iter().enumerate() {
                let kernel = stage.kernel.name.clone();
                let operands = operands(stage);
                if seen.insert((kernel.clone(), operands.clone())) {
                    let coverage =
                        KernelCoverage { kernel, operands, checked: 0, share_of_bound: 0.0 };
                    findings.kernels.push(coverage);
                    examples.push((bucket, index));
                }
            }
        }
        let deadline = Instant::now();
        let step_time = Duration::ZERO;
        let decoded = Vec::new();
        Ok(Self {
            engine,
            findings,
            examples,
            deadline,
            step_time,
            decoded,
            first_non_finite: None,
        })
    }

    /// Audits the prefill of all but the last of `tokens`. Then it decodes `steps` tokens in graph
    /// mode, and again in eager mode, and compares the bits of their logits.
    pub fn sequence(&mut self, tokens: &[u32], steps: usize, sampler: Sampler) -> CheckResult {
        let (prefill, last) = tokens.split_at(tokens.len() - 1);
        self.decoded = Vec::new();
        self.first_non_finite = None;
        self.engine.truncate(0, 0)?;
        for parts in self.engine.chunks(&part(prefill, sampler), 0) {
            let step = self.engine.load_step(&parts, Output::Token, None)?;
            self.audit_launches(&step)?;
        }
        self.engine.checkpoint(0)?;
        // Graph mode goes first, or it would find in the KV cache what it may have failed to write.
        let snapshot = Snapshot::of(&**self.engine.device())?;
        let mut token = last[0];
        let mut replayed = Vec::new();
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
            let is_audited = index == 0 || is_suspect && self.findings.non_finite.is_none();
            self.decode_eagerly(&part(&[*token], sampler), is_audited, expected)?;
        }
        if replayed.len() < steps { Err(Interruption::OutOfTime) } else { Ok(()) }
    }

    /// Runs one decode step eagerly, and compares its logits with the `replayed` bits of graph
    /// mode.
    fn decode_eagerly(
        &mut self,
        parts: &[StepPart],
        is_audited: bool,
        replayed: &[u32],
    ) -> CheckResult {
        let step = self.engine.load_step(parts, Output::Token, None)?;
        let snapshot = Snapshot::of(&**self.engine.device())?;
        match is_audited.then(|| self.audit_launches(&step)) {
            Some(Err(Interruption::OutOfTime)) | None => {
                snapshot.restore(&**self.engine.device())?;
                self.engine
                    .loaded_mut(step.bucket())?
                    .program
                    .run(Mode::Eager)
                    .map_err(step.error_context())?;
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

    /// Compares the decode step's recording with its eager launches, on seeded inputs.
    pub fn probe(&mut self) -> CheckResult {
        if !self.has_time_for(self.step_time * PROBE_STEPS) {
            return Err(Interruption::OutOfTime);
        }
        match self.locate(decode_bucket())? {
            None => Ok(()),
            site => Err(self.modes_differ("a decode step on seeded inputs".into(), site)),
        }
    }

    /// Returns the first node at which a bucket's recording differs from its eager launches, if
    /// any.
    pub fn locate(&self, bucket: Bucket) -> Result<Option<Site>> {
        let program = self.engine.program(bucket)?;
        let stage = (program.first_unfaithful_stage())
            .map_err(|cause| cause.during("probing the decode step"))?;
        let plan = program.plan();
        let stages = &program.plan().stages;
        Ok(stage.and_then(|x| Some(site(plan, &stages[x], *stages[x].nodes.last()?))))
    }

    pub fn modes_differ(&mut self, step: String, site: Option<Site>) -> Interruption {
        self.findings.eager_equals_graph = Some(false);
        let detail = "has other bits in graph mode than in eager mode".into();
        let mismatch =
            Mismatch { is_between_modes: true, step, site, detail, cured_without_fusion: None };
        Interruption::Mismatch(mismatch.into())
    }

    /// Runs a step whose inputs are loaded, and checks each launch against the reference.
    fn audit_launches(&mut self, step: &QueuedStep) -> CheckResult {
        let bucket = step.bucket();
        let place = self.findings.steps.len();
        let launches = self.engine.program(bucket)?.launches().len();
        self.findings.steps.push(StepCoverage { step: step.to_string(), checked: 0, launches });
        for stage in 0..launches {
            if !self.has_time_for(Duration::ZERO) {
                return Err(Interruption::OutOfTime);
            }
            let audit = self.engine.program(bucket)?.audit(stage).map_err(step.error_context())?;
            self.findings.steps[place].checked += 1;
            self.record_audit(bucket, stage, &audit, &step.to_string())?;
        }
        Ok(())
    }

    /// Checks one launch of each kernel on seeded inputs, starting with kernels not yet checked.
    pub fn seeded(&mut self) -> CheckResult {
        let mut order: Vec<_> = self.findings.kernels.iter().zip(self.examples.clone()).collect();
        order.sort_by_key(|(coverage, (bucket, _))| (coverage.checked > 0, *bucket));
        for (bucket, stage) in Vec::from_iter(order.into_iter().map(|(_, example)| example)) {
            if !self.has_time_for(Duration::ZERO) {
                return Err(Interruption::OutOfTime);
            }
            let step = format!("a step of {} on seeded inputs", bucket.rows);
            self.engine.activate(bucket)?;
            let audit = self.engine.program(bucket)?.audit_seeded(stage);
            let audit = audit.map_err(|cause| Error::Step { step: step.clone(), cause })?;
            self.record_audit(bucket, stage, &audit, &step)?;
        }
        Ok(())
    }

    /// Adds the audit of one launch to the findings, and stops the check if it failed.
    pub fn record_audit(
        &mut self,
        bucket: Bucket,
        stage: usize,
        audit: &Audit,
        step: &str,
    ) -> CheckResult {
        let plan = self.engine.program(bucket)?.plan();
        let stage = &plan.stages[stage];
        let kernels = &mut self.findings.kernels;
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
        Err(Interruption::Mismatch(Box::new(Mismatch {
            is_between_modes: false,
            step: step.into(),
            site: Some(site(plan, stage, audit.node)),
            detail: audit.to_string(),
            cured_without_fusion: None,
        })))
    }

    fn has_time_for(&self, work: Duration) -> bool {
        Instant::now() + work < self.deadline
    }
}

fn site(plan: &Plan, stage: &Stage, node: Value) -> Site {
    let name = |node: &Value| plan.graph[*node].name.clone();
    Site {
        node: name(&node),
        layer: plan.graph[node].layer_number(),
        device: stage.device,
        kernel: stage.kernel.name.clone(),
        fused: stage.nodes.iter().map(name).collect(),
    }
}

/// Describes a stage's operands. Each device of a split has its own kernels, so the description
/// names any device but the first.
fn operands(stage: &Stage) -> String {
    let specs = stage.task.operands.iter().map(|operand| operand.spec.to_string());
    let device = (stage.device > 0).then(|| format!("on #{}", stage.device));
    Vec::from_iter(specs.chain(device)).join(", ")
}

pub(super) fn bits(logits: &[f32]) -> Vec<u32> {
    logits.iter().map(|logit| logit.to_bits()).collect()
}
