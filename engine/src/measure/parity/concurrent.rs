//! The parity check of several sequences that share their steps.

use std::time::{Duration, Instant};

use strata_core::Mode;
use strata_core::compare::argmax;
use strata_core::offload::Snapshot;

use super::checker::{CheckResult, ParityChecker, bits};
use super::findings::StepCoverage;
use crate::executor::prefill::buckets;
use crate::{Bucket, Engine, Output, QueuedStep, Sampler, StepPart};

/// The time for checking the launches of the last chunk. Those of a decode step get as long again.
const AUDIT_TIME: Duration = Duration::from_secs(6);

/// Returns the buckets that the check of `prompts` runs.
pub(super) fn buckets_of(prompts: &[Vec<u32>], engine: &Engine) -> Vec<Bucket> {
    let mut all = buckets(&prefill(prompts, engine), Output::Token);
    all.push(Bucket::holding(prompts.len(), prompts.len(), Output::Token));
    all
}

/// Returns the chunks that take in all but the last token of each prompt. The longest prompt goes
/// last, so that the last chunk is the deepest.
fn prefill<'a>(prompts: &'a [Vec<u32>], engine: &Engine) -> Vec<Vec<StepPart<'a>>> {
    let mut parts = parts(prompts.iter().map(|tokens| &tokens[..tokens.len() - 1]), 0);
    parts.sort_by_key(|part| part.tokens.len());
    engine.chunks(&parts, 0)
}

fn parts<'a>(tokens: impl Iterator<Item = &'a [u32]>, wanted: usize) -> Vec<StepPart<'a>> {
    let part = |(sequence, tokens)| StepPart { sequence, tokens, wanted, sampler: Sampler::GREEDY };
    tokens.enumerate().map(part).collect()
}

impl ParityChecker<'_> {
    /// Prefills `prompts`, and decodes `steps` tokens for all of them in both modes. The user has
    /// asked for this check, so it runs to its end however long that takes.
    pub(super) fn concurrent(&mut self, prompts: &[Vec<u32>], steps: usize) -> CheckResult {
        (0..prompts.len()).try_for_each(|sequence| self.engine.truncate(sequence, 0))?;
        let chunks = prefill(prompts, self.engine);
        let count = prompts.len();
        if let Some((last, earlier)) = chunks.split_last() {
            for parts in earlier {
                let step = self.engine.step(parts, Output::Token)?;
                self.engine.end_later(&step)?.wait()?;
            }
            let step = self.engine.load_step(last, Output::Token, None)?;
            self.audit_some_launches(&step, count)?;
        }
        (0..count).try_for_each(|sequence| self.engine.checkpoint(sequence))?;
        let snapshot = Snapshot::of(&**self.engine.device())?;
        let mut tokens = Vec::from_iter(prompts.iter().map(|tokens| tokens[tokens.len() - 1]));
        let mut replayed = Vec::new();
        for _ in 0..steps {
            let logits = self.decode(&tokens, Some(Mode::Graph))?.1;
            let rows = logits.chunks(self.engine.logits_len());
            let next = rows.map(|row| argmax(&row[..self.engine.vocabulary()]) as u32).collect();
            replayed.push((std::mem::replace(&mut tokens, next), bits(&logits)));
        }
        for (sequence, prompt) in prompts.iter().enumerate() {
            self.engine.truncate(sequence, prompt.len() - 1)?;
        }
        snapshot.restore(&**self.engine.device())?;
        for (index, (tokens, expected)) in replayed.iter().enumerate() {
            let (step, logits) = self.decode(tokens, (index > 0).then_some(Mode::Eager))?;
            if !logits.iter().all(|logit| logit.is_finite()) && self.findings.non_finite.is_none() {
                let position = prompts[0].len() + index;
                let site =
                    self.first_non_finite.clone().ok_or(crate::Error::NonFinite { position });
                self.findings.non_finite = Some(site?);
            }
            if bits(&logits) != *expected {
                return Err(self.modes_differ(described(&step, count), self.locate(step.bucket())?));
            }
        }
        self.findings.eager_equals_graph = Some(true);
        let bucket = Bucket::holding(count, count, Output::Token);
        match self.locate(bucket)? {
            None => Ok(()),
            site => Err(self.modes_differ(format!("a step of {count} on seeded inputs"), site)),
        }
    }

    /// Decodes one token for each sequence, and returns the logits. With no mode, it checks
    /// launches on the way.
    fn decode(
        &mut self,
        tokens: &[u32],
        mode: Option<Mode>,
    ) -> CheckResult<(QueuedStep, Vec<f32>)> {
        let step = self.engine.load_step(&parts(tokens.chunks(1), 1), Output::Token, None)?;
        match mode {
            Some(mode) => {
                self.engine
                    .loaded_mut(step.bucket())?
                    .program
                    .run(mode)
                    .map_err(step.error_context())?;
            }
            None => self.audit_some_launches(&step, tokens.len())?,
        }
        let logits = self.engine.logits_later(&step)?.wait()?;
        Ok((step, logits))
    }

    /// Runs a step whose inputs are loaded. The launches that there is time to check are spread
    /// over all of it.
    fn audit_some_launches(&mut self, step: &QueuedStep, sequences: usize) -> CheckResult {
        let bucket = step.bucket();
        let place = self.findings.steps.len();
        let started = Instant::now();
        let launches = self.engine.program(bucket)?.launches().len();
        let name = described(step, sequences);
        self.findings.steps.push(StepCoverage { step: name.clone(), checked: 0, launches });
        for stage in 0..launches {
            let program = self.engine.program(bucket)?;
            if started.elapsed() > AUDIT_TIME.mul_f64((stage + 1) as f64 / launches as f64) {
                self.engine
                    .device()
                    .launch(&program.launches()[stage])
                    .map_err(step.error_context())?;
                continue;
            }
            let audit = program.audit(stage).map_err(step.error_context())?;
            self.findings.steps[place].checked += 1;
            self.record_audit(bucket, stage, &audit, &name)?;
        }
        Ok(())
    }
}

fn described(step: &QueuedStep, sequences: usize) -> String {
    format!("{step}, among {sequences} sequences")
}
