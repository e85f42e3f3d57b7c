//! The trial of several sequences that share their steps.

use std::time::{Duration, Instant};

use strata_core::Mode;
use strata_core::compare::argmax;
use strata_core::offload::Snapshot;

use super::{Exam, Outcome, bits};
use crate::executor::prefill::{buckets, chunks};
use crate::parity::StepCoverage;
use crate::{Bucket, Output, Part, Queued, Sampler};

/// For checking the launches of the last chunk, and as long again for those of a decode step.
const WALK: Duration = Duration::from_secs(6);

pub(super) fn buckets_of(prompts: &[Vec<u32>], chunk: usize) -> Vec<Bucket> {
    let mut all = buckets(&prefill(prompts, chunk), Output::Token);
    all.push(Bucket::holding(prompts.len(), prompts.len(), Output::Token));
    all
}

/// All but the last token of each. The longest goes last, so that the last chunk is the deepest.
fn prefill(prompts: &[Vec<u32>], chunk: usize) -> Vec<Vec<Part<'_>>> {
    let mut parts = parts(prompts.iter().map(|tokens| &tokens[..tokens.len() - 1]), 0);
    parts.sort_by_key(|part| part.tokens.len());
    chunks(&parts, chunk)
}

fn parts<'a>(tokens: impl Iterator<Item = &'a [u32]>, wanted: usize) -> Vec<Part<'a>> {
    let part = |(sequence, tokens)| Part { sequence, tokens, wanted, sampler: Sampler::GREEDY };
    tokens.enumerate().map(part).collect()
}

impl Exam<'_> {
    /// It was asked for, so it runs to its end however long that takes.
    pub(super) fn together(&mut self, prompts: &[Vec<u32>], steps: usize) -> Outcome {
        (0..prompts.len()).try_for_each(|sequence| self.engine.truncate(sequence, 0))?;
        let (chunks, count) = (prefill(prompts, self.engine.chunk()), prompts.len());
        if let Some((last, earlier)) = chunks.split_last() {
            for parts in earlier {
                let step = self.engine.step(parts, Output::Token)?;
                self.engine.end_later(&step)?.wait()?;
            }
            let step = self.engine.load_step(last, Output::Token, None)?;
            self.sample_launches(&step, count)?;
        }
        (0..count).try_for_each(|sequence| self.engine.mark(sequence))?;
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

    /// A token for each sequence. With no mode, launches are checked on the way.
    fn decode(&mut self, tokens: &[u32], mode: Option<Mode>) -> Outcome<(Queued, Vec<f32>)> {
        let step = self.engine.load_step(&parts(tokens.chunks(1), 1), Output::Token, None)?;
        match mode {
            Some(mode) => {
                self.engine.loaded_mut(step.bucket())?.program.run(mode).map_err(step.blame())?;
            }
            None => self.sample_launches(&step, tokens.len())?,
        }
        let logits = self.engine.logits_later(&step)?.wait()?;
        Ok((step, logits))
    }

    /// Runs a step whose inputs are loaded. The launches that there is time to check are spread
    /// over all of it.
    fn sample_launches(&mut self, step: &Queued, sequences: usize) -> Outcome {
        let (bucket, place, started) = (step.bucket(), self.findings.steps.len(), Instant::now());
        let (launches, name) =
            (self.engine.program(bucket)?.launches().len(), described(step, sequences));
        self.findings.steps.push(StepCoverage { step: name.clone(), checked: 0, launches });
        for stage in 0..launches {
            let program = self.engine.program(bucket)?;
            if started.elapsed() > WALK.mul_f64((stage + 1) as f64 / launches as f64) {
                self.engine.device().launch(&program.launches()[stage]).map_err(step.blame())?;
                continue;
            }
            let audit = program.audit(stage).map_err(step.blame())?;
            self.findings.steps[place].checked += 1;
            self.note(bucket, stage, &audit, &name)?;
        }
        Ok(())
    }
}

fn described(step: &Queued, sequences: usize) -> String {
    format!("{step}, among {sequences} sequences")
}
