//! One step: rows from any number of sequences, run through one bucket's program.

use std::fmt;

use strata_core::decoder::{LOGITS, PAGES, POSITIONS, SEQUENCES, SLOTS, TOKENS, WANTED};
use strata_core::sampling::{NON_FINITE, SETTINGS_WORDS, Sampling};
use strata_core::{Mode, PADDING, Pending, Tensor};

use crate::head::{BIAS, FACTORS, SETTINGS};
use crate::penalties::Penalized;
use crate::{Bucket, Engine, Error, Output, Result};

/// How a sequence's tokens are drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    pub sampling: Sampling,
    pub seed: u64,
}

impl Sampler {
    pub const GREEDY: Self = Self { sampling: Sampling::GREEDY, seed: 0 };
}

/// The tokens that one sequence adds in a step.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
    /// How many of the last tokens give an output.
    pub wanted: usize,
    pub sampler: Sampler,
}

/// A step that the device has been given. Its outputs last until its bucket runs again.
#[derive(Clone, Debug)]
pub struct Queued {
    bucket: Bucket,
    /// The positions of its first and last rows, for messages.
    span: [u32; 2],
    /// The position of each wanted row.
    wanted: Vec<u32>,
}

/// The inputs of a step, padded to its bucket.
#[derive(Default)]
struct Rows {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    slots: Vec<u32>,
    sequences: Vec<u32>,
    wanted: Vec<u32>,
    settings: Vec<u32>,
}

impl Bucket {
    /// The bucket that [`Engine::step`] uses.
    pub fn of(parts: &[Part], output: Output) -> Self {
        let rows = parts.iter().map(|part| part.tokens.len()).sum();
        Self::holding(
            rows,
            parts.iter().map(|part| part.wanted.min(part.tokens.len())).sum(),
            output,
        )
    }
}

impl Engine {
    /// Queues a step, whose bucket must have been [prepared](Self::prepare).
    pub fn step(&mut self, parts: &[Part], output: Output) -> Result<Queued> {
        parts.iter().try_for_each(|part| self.check_tokens(part.tokens))?;
        self.queue(parts, output, None)
    }

    /// Queues a step that gives each of `sequences` the token that `previous` samples for it,
    /// without waiting to learn what they are.
    pub fn step_after(
        &mut self,
        previous: &Queued,
        sequences: &[(usize, Sampler)],
    ) -> Result<Queued> {
        if sequences.len() != previous.wanted.len() {
            return Err(Error::Input("each sampled token needs a sequence to go to".into()));
        }
        let part = |&(sequence, sampler)| Part { sequence, tokens: &[0], wanted: 1, sampler };
        let parts: Vec<_> = sequences.iter().map(part).collect();
        self.queue(&parts, previous.bucket.output, Some(previous.bucket))
    }

    /// Queues the read of a step's tokens.
    pub fn tokens_later(&self, step: &Queued) -> Result<Later<Vec<u32>>> {
        self.later(step, step.bucket.output.token().unwrap_or_default(), |step, ids| {
            let ids = ids.to_u32()?;
            let checked = step.wanted.iter().zip(ids).map(|(&position, id)| match id {
                NON_FINITE => Err(Error::NonFinite { position: position as usize }),
                id => Ok(id),
            });
            checked.collect()
        })
    }

    /// Queues the read of a step's logits: a row of [`Self::logits_len`] for each wanted row.
    pub fn logits_later(&self, step: &Queued) -> Result<Later<Vec<f32>>> {
        self.later(step, LOGITS, |step, logits| {
            let mut values = logits.to_f32();
            values.truncate(step.wanted.len() * logits.spec().row_len());
            Ok(values)
        })
    }

    /// Queues a read that does nothing but end after the step does.
    pub fn end_later(&self, step: &Queued) -> Result<Later<()>> {
        self.later(step, crate::head::DONE, |_, _| Ok(()))
    }

    /// Sets the penalties for the next step in `bucket`.
    pub(crate) fn penalize(&mut self, bucket: Bucket, penalized: &Penalized) -> Result<()> {
        let loaded = self.loaded_mut(bucket)?;
        loaded.set_f32(FACTORS, &penalized.factors)?;
        Ok(loaded.set_f32(BIAS, &penalized.bias)?)
    }

    fn later<T>(&self, step: &Queued, output: &str, convert: Convert<T>) -> Result<Later<T>> {
        let pending = self.program(step.bucket)?.read_later(output);
        Ok(Later { pending: pending.map_err(step.blame())?, step: step.clone(), convert })
    }

    fn queue(&mut self, parts: &[Part], output: Output, fed_by: Option<Bucket>) -> Result<Queued> {
        let step = self.load_step(parts, output, fed_by)?;
        let mode = if step.bucket.is_worth_recording() { self.mode() } else { Mode::Eager };
        self.loaded_mut(step.bucket)?.program.run(mode).map_err(step.blame())?;
        Ok(step)
    }

    /// Writes the inputs of a step, and launches nothing.
    pub(crate) fn load_step(
        &mut self,
        parts: &[Part],
        output: Output,
        fed_by: Option<Bucket>,
    ) -> Result<Queued> {
        let bucket = Bucket::of(parts, output);
        self.program(bucket)?;
        let mut rows = self.claim_rows(parts)?;
        let (Some(&first), Some(&last)) = (rows.positions.first(), rows.positions.last()) else {
            return Err(Error::Input("a step needs at least one token".into()));
        };
        let wanted = rows.wanted.iter().map(|&row| rows.positions[row as usize]).collect();
        let step = Queued { bucket, span: [first, last], wanted };
        rows.pad(bucket);
        self.write_inputs(bucket, &rows, fed_by).map_err(|error| match error {
            Error::Graph(cause) => step.blame()(cause),
            error => error,
        })?;
        Ok(step)
    }

    fn claim_rows(&mut self, parts: &[Part]) -> Result<Rows> {
        let mut rows = Rows::default();
        for part in parts {
            for (index, &token) in part.tokens.iter().enumerate() {
                let (position, slot) = self.pages.push(part.sequence)?;
                if part.tokens.len() - index <= part.wanted {
                    rows.wanted.push(rows.tokens.len() as u32);
                    rows.settings.extend(part.sampler.words(position));
                }
                rows.tokens.push(token);
                rows.positions.push(position);
                rows.slots.push(slot);
                rows.sequences.push(part.sequence as u32);
            }
        }
        Ok(rows)
    }

    fn write_inputs(&mut self, bucket: Bucket, rows: &Rows, fed_by: Option<Bucket>) -> Result<()> {
        let table = self.pages.table().to_vec();
        let loaded = self.loaded_mut(bucket)?;
        loaded.set_u32(POSITIONS, &rows.positions)?;
        loaded.set_u32(SLOTS, &rows.slots)?;
        loaded.set_u32(SEQUENCES, &rows.sequences)?;
        loaded.set_u32(PAGES, &table)?;
        loaded.set_u32(WANTED, &rows.wanted)?;
        loaded.set_u32(SETTINGS, &rows.settings)?;
        match fed_by {
            None => loaded.set_u32(TOKENS, &rows.tokens)?,
            Some(source) => {
                loaded.forget(TOKENS);
                let sampled = source.output.token().unwrap_or_default();
                self.program(bucket)?.feed(TOKENS, self.program(source)?, sampled)?;
            }
        }
        Ok(())
    }
}

impl Sampler {
    fn words(&self, position: u32) -> [u32; SETTINGS_WORDS] {
        // Greedy steps draw no noise, so one key for all of them saves a write in each.
        let position = if self.sampling.temperature > 0.0 { position } else { 0 };
        self.sampling.words(self.seed, position)
    }
}

impl Rows {
    fn pad(&mut self, bucket: Bucket) {
        self.tokens.resize(bucket.rows, 0);
        self.positions.resize(bucket.rows, PADDING);
        self.slots.resize(bucket.rows, PADDING);
        self.sequences.resize(bucket.rows, 0);
        self.wanted.resize(bucket.wanted, 0);
        self.settings.resize(bucket.wanted * SETTINGS_WORDS, 0);
    }
}

impl Queued {
    pub fn bucket(&self) -> Bucket {
        self.bucket
    }

    pub(crate) fn blame(&self) -> impl FnOnce(strata_core::Error) -> Error {
        move |cause| Error::Step { step: self.to_string(), cause }
    }
}

impl fmt::Display for Queued {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.span {
            [first, last] if first == last => write!(f, "the step at position {first}"),
            [first, last] => write!(f, "the step for positions {first} to {last}"),
        }
    }
}

type Convert<T> = fn(&Queued, Tensor) -> Result<T>;

/// Something on its way from the device. Steps that are queued later do not change it.
pub struct Later<T> {
    pending: Pending,
    step: Queued,
    convert: Convert<T>,
}

impl<T> Later<T> {
    pub fn wait(self) -> Result<T> {
        let tensor = self.pending.wait().map_err(self.step.blame())?;
        (self.convert)(&self.step, tensor)
    }
}
