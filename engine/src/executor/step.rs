//! One step: rows from any number of sequences, run through one bucket's program.

use std::fmt;
use std::ops::Range;

use strata_core::decoder::{
    LOGITS, PAGES, POSITIONS, SEQUENCES, SLOTS, STATE_FROM, STATE_TO, TOKENS, WANTED, WINDOW_PAGES,
    WINDOW_SLOTS,
};
use strata_core::sampling::{NON_FINITE, SETTINGS_WORDS, Sampling};
use strata_core::{Mode, PADDING, Pending, Tensor};
use strata_models::WeightFiles;

use crate::executor::head::{DONE, SAMPLED, SETTINGS};
use crate::kv_cache::Places;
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

/// The inputs of a step.
#[derive(Default)]
pub(crate) struct Rows {
    pub tokens: Vec<u32>,
    pub places: Places,
    /// A row for each token, from the host's table or for the draft head.
    pub floats: Vec<f32>,
    pub wanted: Vec<u32>,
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
        self.queue(Bucket::of(parts, output), parts, None)
    }

    /// Queues a step that gives each of `sequences` the token that `previous` samples for it. It
    /// does not wait to learn what they are, unless the host has to look them up in a table.
    pub fn step_after(
        &mut self,
        previous: &Queued,
        sequences: &[(usize, Sampler)],
    ) -> Result<Queued> {
        if sequences.len() != previous.wanted.len() {
            return Err(Error::Input("each sampled token needs a sequence to go to".into()));
        }
        let (tokens, fed_by) = match self.host_rows.is_needed() {
            true => (self.tokens_later(previous)?.wait()?, None),
            false => (vec![0; sequences.len()], Some(previous.bucket)),
        };
        let parts = sequences.iter().zip(tokens.chunks(1));
        let parts = parts.map(|(&(sequence, sampler), tokens)| Part {
            sequence,
            tokens,
            wanted: 1,
            sampler,
        });
        let parts = Vec::from_iter(parts);
        self.queue(Bucket::of(&parts, Output::Token), &parts, fed_by)
    }

    /// Queues the read of a step's tokens.
    pub fn tokens_later(&self, step: &Queued) -> Result<Later<Vec<u32>>> {
        self.later(step, SAMPLED, 0..step.wanted.len(), |step, ids| {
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
        self.rows_later(step, LOGITS, 0..step.wanted.len())
    }

    /// Queues a read that does nothing but end after the step does.
    pub fn end_later(&self, step: &Queued) -> Result<Later<()>> {
        self.later(step, DONE, 0..1, |_, _| Ok(()))
    }

    /// An id for each wanted row, which may be [`NON_FINITE`]. With no such row it only ends.
    pub(crate) fn ids_later(&self, step: &Queued, output: &str) -> Result<Later<Vec<u32>>> {
        match step.wanted.len() {
            0 => self.later(step, DONE, 0..1, |_, _| Ok(Vec::new())),
            count => self.later(step, output, 0..count, |_, ids| Ok(ids.to_u32()?)),
        }
    }

    pub(crate) fn rows_later(
        &self,
        step: &Queued,
        output: &str,
        rows: Range<usize>,
    ) -> Result<Later<Vec<f32>>> {
        self.later(step, output, rows, |_, values| Ok(values.to_f32()))
    }

    fn later<T>(
        &self,
        step: &Queued,
        output: &str,
        rows: Range<usize>,
        convert: Convert<T>,
    ) -> Result<Later<T>> {
        let pending = self.program(step.bucket)?.read_rows_later(output, rows);
        let pending = pending.map_err(step.blame())?;
        Ok(Later { pending, step: step.clone(), files: self.files_in_use(), convert })
    }

    /// `bucket` may be larger than the parts need. With `fed_by`, each part is the one token that
    /// the latest step in that bucket has sampled for it.
    pub(crate) fn queue(
        &mut self,
        bucket: Bucket,
        parts: &[Part],
        fed_by: Option<Bucket>,
    ) -> Result<Queued> {
        let step = self.load_parts(bucket, parts, fed_by)?;
        self.launch(&step).map(|()| step)
    }

    pub(crate) fn launch(&mut self, step: &Queued) -> Result<()> {
        self.options().watchdog.iter().try_for_each(|x| x.check()).map_err(step.blame())?;
        let mode = if self.records(step.bucket) { self.mode() } else { Mode::Eager };
        self.loaded_mut(step.bucket)?.program.run(mode).map_err(step.blame())
    }

    /// Writes the inputs of a step, and launches nothing.
    pub(crate) fn load_step(
        &mut self,
        parts: &[Part],
        output: Output,
        fed_by: Option<Bucket>,
    ) -> Result<Queued> {
        self.load_parts(Bucket::of(parts, output), parts, fed_by)
    }

    fn load_parts(
        &mut self,
        bucket: Bucket,
        parts: &[Part],
        fed_by: Option<Bucket>,
    ) -> Result<Queued> {
        self.program(bucket)?;
        let parts = Vec::from_iter(parts.iter().filter(|part| !part.tokens.is_empty()));
        // All takes come before any release, so that no slot is both read and written anew.
        self.make_room(&parts)?;
        let mut rows = Rows::default();
        for part in parts {
            self.cache.extend(
                part.sequence,
                fed_by.is_none().then_some(part.tokens),
                &mut rows.places,
            );
            rows.tokens.extend(part.tokens);
            for row in rows.tokens.len() - part.wanted.min(part.tokens.len())..rows.tokens.len() {
                rows.want(row, part.sampler, rows.places.positions[row]);
            }
        }
        let (floats, values) = self.host_rows.compute(&self.cache, &rows.places).unzip();
        rows.floats = values.unwrap_or_default();
        self.load_rows(bucket, rows, floats, fed_by)
    }

    fn make_room(&mut self, parts: &[&Part]) -> Result<()> {
        for (index, &&Part { sequence, tokens, .. }) in parts.iter().enumerate() {
            self.check_sequence(sequence)?;
            let problem = if parts[..index].iter().any(|part| part.sequence == sequence) {
                format!("sequence {sequence} has two parts in one step")
            } else if self.cache.len(sequence) + tokens.len() > self.context() {
                format!("the context of {} tokens is full", self.context())
            } else if !self.cache.make_room(sequence, tokens.len()) {
                format!("the cache has no room for {} more tokens in one step", tokens.len())
            } else {
                continue;
            };
            return Err(Error::Input(problem));
        }
        Ok(())
    }

    /// `floats` names the input for the rows' floats.
    pub(crate) fn load_rows(
        &mut self,
        bucket: Bucket,
        rows: Rows,
        floats: Option<&str>,
        fed_by: Option<Bucket>,
    ) -> Result<Queued> {
        let positions = &rows.places.positions;
        let (Some(&first), Some(&last)) = (positions.first(), positions.last()) else {
            return Err(Error::Input("a step needs at least one token".into()));
        };
        let wanted = rows.wanted.iter().map(|&row| positions[row as usize]).collect();
        let step = Queued { bucket, span: [first, last], wanted };
        self.write_inputs(bucket, rows, floats, fed_by).map_err(|error| match error {
            Error::Graph(cause) => step.blame()(cause),
            error => error,
        })?;
        Ok(step)
    }

    fn write_inputs(
        &mut self,
        bucket: Bucket,
        mut rows: Rows,
        floats: Option<&str>,
        fed_by: Option<Bucket>,
    ) -> Result<()> {
        let (loaded, cache) = self.loaded_with_cache(bucket)?;
        let Places { positions, sequences, slots, window_slots, from, to } = rows.places;
        let per_row = [
            (TOKENS, if fed_by.is_none() { rows.tokens } else { Vec::new() }, 0),
            (SEQUENCES, sequences, 0),
            (POSITIONS, positions, PADDING),
            (SLOTS, slots, PADDING),
            (WINDOW_SLOTS, window_slots, PADDING),
            (STATE_FROM, from, PADDING),
            (STATE_TO, to, PADDING),
        ];
        for (input, mut ids, padding) in per_row.into_iter().filter(|x| !x.1.is_empty()) {
            ids.resize(bucket.rows, padding);
            loaded.set(input, &ids)?;
        }
        rows.wanted.resize(bucket.wanted, 0);
        rows.settings.resize(bucket.wanted * SETTINGS_WORDS, 0);
        loaded.set(WANTED, &rows.wanted)?;
        loaded.set(SETTINGS, &rows.settings)?;
        loaded.set(PAGES, &cache.table)?;
        if !cache.window_table.is_empty() {
            loaded.set(WINDOW_PAGES, &cache.window_table)?;
        }
        if let Some(input) = floats {
            loaded.program.write_f32(input, 0, &rows.floats)?;
        }
        if let Some(source) = fed_by {
            loaded.forget(TOKENS);
            self.program(bucket)?.feed(TOKENS, self.program(source)?, SAMPLED)?;
        }
        Ok(())
    }
}

impl Rows {
    /// Asks for a token from a row, with the noise of `position`.
    pub fn want(&mut self, row: usize, sampler: Sampler, position: u32) {
        // Greedy steps draw no noise, so one key for all of them saves a write in each.
        let position = if sampler.sampling.temperature > 0.0 { position } else { 0 };
        self.wanted.push(row as u32);
        self.settings.extend(sampler.sampling.words(sampler.seed, position));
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
    files: WeightFiles,
    convert: Convert<T>,
}

impl<T> Later<T> {
    pub fn wait(self) -> Result<T> {
        let result = self.pending.wait();
        // Only a check after the step shows that it read the right weights throughout.
        self.files.check()?;
        (self.convert)(&self.step, result.map_err(self.step.blame())?)
    }
}
