//! One step: rows from any number of sequences, run through one bucket's program.

use std::fmt;
use std::ops::Range;

use strata_core::decoder::{
    LOGITS, PAGES, POSITIONS, ROUTED_ROWS, SEQUENCES, SLOTS, STATE_FROM, STATE_TO, TOKENS, WANTED,
    WINDOW_PAGES, WINDOW_SLOTS,
};
use strata_core::sampling::{NON_FINITE, SETTINGS_WORDS};
use strata_core::{Mode, PADDING, Pending, Tensor};
use strata_models::WeightFiles;

use crate::executor::head::{DONE, SAMPLED, SETTINGS};
use crate::images::ImageInputs;
use crate::kv_cache::SlotMapping;
use crate::{Bucket, Engine, Error, Output, Result, Sampler};

/// The tokens that one sequence adds in a step.
#[derive(Clone, Copy, Debug)]
pub struct StepPart<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
    /// How many of the last tokens give an output.
    pub wanted: usize,
    pub sampler: Sampler,
}

/// A step that has been queued on the device. Its outputs last until its bucket runs again, or
/// until a later step resizes the KV cache.
#[derive(Clone, Debug)]
pub struct QueuedStep {
    bucket: Bucket,
    /// The positions of its first and last rows, for messages.
    span: [u32; 2],
    /// The position of each wanted row.
    wanted: Vec<u32>,
}

/// The inputs of a step, before they are padded to its bucket.
#[derive(Default)]
pub(crate) struct StepInputs {
    pub tokens: Vec<u32>,
    pub mapping: SlotMapping,
    /// A row for each token: the model's host input, or hidden states for the MTP head.
    pub floats: Vec<f32>,
    /// The indices of the rows that give an output.
    pub wanted: Vec<u32>,
    /// The sampler's settings for each wanted row.
    settings: Vec<u32>,
}

impl Bucket {
    /// Returns the bucket that [`Engine::step`] uses for these parts.
    pub fn of(parts: &[StepPart], output: Output) -> Self {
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
    pub fn step(&mut self, parts: &[StepPart], output: Output) -> Result<QueuedStep> {
        parts.iter().try_for_each(|part| self.check_tokens(part.tokens))?;
        self.queue(Bucket::of(parts, output), parts, None)
    }

    /// Queues a step that feeds each of `sequences` the token that `previous` samples for it. It
    /// does not wait for those tokens, unless the host has to compute an input from them.
    pub fn step_after(
        &mut self,
        previous: &QueuedStep,
        sequences: &[(usize, Sampler)],
    ) -> Result<QueuedStep> {
        if sequences.len() != previous.wanted.len() {
            return Err(Error::Input("each sampled token needs a sequence to go to".into()));
        }
        let (tokens, fed_by) = match self.host_rows.is_needed() {
            true => (self.tokens_later(previous)?.wait()?, None),
            false => (vec![0; sequences.len()], Some(previous.bucket)),
        };
        let parts = sequences.iter().zip(tokens.chunks(1));
        let parts = parts.map(|(&(sequence, sampler), tokens)| StepPart {
            sequence,
            tokens,
            wanted: 1,
            sampler,
        });
        let parts = Vec::from_iter(parts);
        self.queue(Bucket::of(&parts, Output::Token), &parts, fed_by)
    }

    /// Queues the read of a step's tokens.
    pub fn tokens_later(&self, step: &QueuedStep) -> Result<PendingRead<Vec<u32>>> {
        self.read_later(step, SAMPLED, 0..step.wanted.len(), |step, ids| {
            let ids = ids.to_u32()?;
            let checked = step.wanted.iter().zip(ids).map(|(&position, id)| match id {
                NON_FINITE => Err(Error::NonFinite { position: position as usize }),
                id => Ok(id),
            });
            checked.collect()
        })
    }

    /// Queues the read of a step's logits: a row of [`Self::logits_len`] for each wanted row.
    pub fn logits_later(&self, step: &QueuedStep) -> Result<PendingRead<Vec<f32>>> {
        self.rows_later(step, LOGITS, 0..step.wanted.len())
    }

    /// Queues a read with no result, with which to wait for the end of the step.
    pub fn end_later(&self, step: &QueuedStep) -> Result<PendingRead<()>> {
        self.read_later(step, DONE, 0..1, |_, _| Ok(()))
    }

    /// Queues the read of an id for each wanted row, which may be [`NON_FINITE`]. If no row is
    /// sampled, the read is empty and only waits for the step.
    pub(crate) fn ids_later(
        &self,
        step: &QueuedStep,
        output: &str,
    ) -> Result<PendingRead<Vec<u32>>> {
        match if step.bucket.output == Output::Logits { 0 } else { step.wanted.len() } {
            0 => self.read_later(step, DONE, 0..1, |_, _| Ok(Vec::new())),
            count => self.read_later(step, output, 0..count, |_, ids| Ok(ids.to_u32()?)),
        }
    }

    /// Queues the read of some rows of a float output.
    pub(crate) fn rows_later(
        &self,
        step: &QueuedStep,
        output: &str,
        rows: Range<usize>,
    ) -> Result<PendingRead<Vec<f32>>> {
        self.read_later(step, output, rows, |_, values| Ok(values.to_f32()))
    }

    fn read_later<T>(
        &self,
        step: &QueuedStep,
        output: &str,
        rows: Range<usize>,
        convert: Convert<T>,
    ) -> Result<PendingRead<T>> {
        let pending = self.program(step.bucket)?.read_rows_later(output, rows);
        let pending = pending.map_err(step.error_context())?;
        Ok(PendingRead { pending, step: step.clone(), files: self.files_in_use(), convert })
    }

    /// Queues a step in `bucket`, which may be larger than the parts need. With `fed_by`, each part
    /// is the one token that the latest step in that bucket has sampled for it.
    pub(crate) fn queue(
        &mut self,
        bucket: Bucket,
        parts: &[StepPart],
        fed_by: Option<Bucket>,
    ) -> Result<QueuedStep> {
        let step = self.load_parts(bucket, parts, fed_by)?;
        self.launch(&step).map(|()| step)
    }

    /// Launches a step whose inputs have been written.
    pub(crate) fn launch(&mut self, step: &QueuedStep) -> Result<()> {
        self.options()
            .watchdog
            .iter()
            .try_for_each(|x| x.check(0))
            .map_err(step.error_context())?;
        let mode = if self.records(step.bucket) { self.mode() } else { Mode::Eager };
        self.loaded_mut(step.bucket)?.program.run(mode).map_err(step.error_context())
    }

    /// Writes the inputs of a step, and launches nothing.
    pub(crate) fn load_step(
        &mut self,
        parts: &[StepPart],
        output: Output,
        fed_by: Option<Bucket>,
    ) -> Result<QueuedStep> {
        self.load_parts(Bucket::of(parts, output), parts, fed_by)
    }

    fn load_parts(
        &mut self,
        bucket: Bucket,
        parts: &[StepPart],
        fed_by: Option<Bucket>,
    ) -> Result<QueuedStep> {
        if !self.resizing.stale.contains(&bucket) {
            self.prepared_plan(bucket)?;
        }
        let parts = Vec::from_iter(parts.iter().filter(|part| !part.tokens.is_empty()));
        // Every slot is taken before any is released, so that no row overwrites what another reads.
        self.make_room(&parts)?;
        let mut rows = StepInputs::default();
        for part in parts {
            self.kv_cache.extend(
                part.sequence,
                fed_by.is_none().then_some(part.tokens),
                &mut rows.mapping,
            );
            rows.tokens.extend(part.tokens);
            for row in rows.tokens.len() - part.wanted.min(part.tokens.len())..rows.tokens.len() {
                rows.want(row, part.sampler, rows.mapping.positions[row]);
            }
        }
        let images = self.images.as_ref();
        let (floats, values) =
            self.host_rows.compute(&self.kv_cache, &rows.mapping, images).unzip();
        rows.floats = values.unwrap_or_default();
        self.load_inputs(bucket, rows, floats, fed_by)
    }

    /// Takes the KV pages and state slots that the parts need, or says why it cannot.
    fn make_room(&mut self, parts: &[&StepPart]) -> Result<()> {
        for (index, &&StepPart { sequence, tokens, .. }) in parts.iter().enumerate() {
            self.check_sequence(sequence)?;
            let problem = if parts[..index].iter().any(|part| part.sequence == sequence) {
                format!("sequence {sequence} has two parts in one step")
            } else if self.kv_cache.len(sequence) + tokens.len() > self.context() {
                format!("the context of {} tokens is full", self.context())
            } else if !self.kv_cache.make_room(sequence, tokens.len()) {
                format!("the cache has no room for {} more tokens in one step", tokens.len())
            } else {
                continue;
            };
            return Err(Error::Input(problem));
        }
        Ok(())
    }

    /// Writes a step's inputs to its bucket's program. `floats` names the graph input that takes
    /// [`StepInputs::floats`].
    pub(crate) fn load_inputs(
        &mut self,
        bucket: Bucket,
        mut rows: StepInputs,
        floats: Option<&str>,
        mut fed_by: Option<Bucket>,
    ) -> Result<QueuedStep> {
        let positions = &rows.mapping.positions;
        let (Some(&first), Some(&last)) = (positions.first(), positions.last()) else {
            return Err(Error::Input("a step needs at least one token".into()));
        };
        let wanted = rows.wanted.iter().map(|&row| positions[row as usize]).collect();
        let step = QueuedStep { bucket, span: [first, last], wanted };
        self.allocate_pages()?;
        if let Some(tokens) = fed_by.and_then(|source| self.resizing.sampled.get(&source)) {
            rows.tokens = tokens.clone();
            fed_by = None;
        }
        self.reload(bucket)?;
        // The program that feeds this step has to stay, so a loan then lasts one step longer.
        let is_fed_on_loan = fed_by.is_some_and(|source| self.loan.is_needed_by(source));
        // Filling the MTP head's KV cache needs no experts, so a loan lasts until the next chunk.
        let is_between_chunks =
            bucket.output == Output::DraftCache && !self.loan.is_needed_by(bucket);
        if !is_fed_on_loan && !is_between_chunks {
            self.activate(bucket)?;
        }
        self.write_inputs(bucket, rows, floats, fed_by).map_err(|error| match error {
            Error::Graph(cause) => step.error_context()(cause),
            error => error,
        })?;
        Ok(step)
    }

    fn write_inputs(
        &mut self,
        bucket: Bucket,
        mut rows: StepInputs,
        floats: Option<&str>,
        fed_by: Option<Bucket>,
    ) -> Result<()> {
        let mut images = match &self.images {
            Some(images) => images.inputs(&self.kv_cache, &rows.mapping, &mut rows.tokens)?,
            None => ImageInputs::default(),
        };
        let real_rows = rows.mapping.positions.len() as u32;
        let is_routed = self.graph().input(ROUTED_ROWS).is_ok();
        let (loaded, kv_cache) = self.loaded_with_kv_cache(bucket)?;
        images.write_embeddings(&loaded.program)?;
        let SlotMapping { positions, sequences, slots, window_slots, from, to } = rows.mapping;
        let per_row = [
            (TOKENS, if fed_by.is_none() { rows.tokens } else { Vec::new() }, 0),
            (SEQUENCES, sequences, 0),
            (POSITIONS, positions, PADDING),
            (SLOTS, slots, PADDING),
            (WINDOW_SLOTS, window_slots, PADDING),
            (STATE_FROM, from, PADDING),
            (STATE_TO, to, PADDING),
            (ROUTED_ROWS, (0..real_rows).filter(|_| is_routed).collect(), real_rows - 1),
        ];
        let per_row = per_row.into_iter().chain(images.ids.drain(..));
        for (input, mut ids, padding) in per_row.filter(|x| !x.1.is_empty()) {
            ids.resize(bucket.rows, padding);
            loaded.set(input, &ids)?;
        }
        rows.wanted.resize(bucket.wanted, 0);
        rows.settings.resize(bucket.wanted * SETTINGS_WORDS, 0);
        loaded.set(WANTED, &rows.wanted)?;
        loaded.set(SETTINGS, &rows.settings)?;
        loaded.set(PAGES, &kv_cache.page_table)?;
        if !kv_cache.window_page_table.is_empty() {
            loaded.set(WINDOW_PAGES, &kv_cache.window_page_table)?;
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

impl StepInputs {
    /// Asks for a token to be sampled from a row, with the random noise of `position`.
    pub fn want(&mut self, row: usize, sampler: Sampler, position: u32) {
        // Greedy steps use no noise, so one key for all of them saves a write in each.
        let position = if sampler.sampling.temperature > 0.0 { position } else { 0 };
        self.wanted.push(row as u32);
        self.settings.extend(sampler.sampling.words(sampler.seed, position));
    }
}

impl QueuedStep {
    pub fn bucket(&self) -> Bucket {
        self.bucket
    }

    /// Returns a function that adds this step's positions to a device's error.
    pub(crate) fn error_context(&self) -> impl FnOnce(strata_core::Error) -> Error {
        move |cause| Error::Step { step: self.to_string(), cause }
    }
}

impl fmt::Display for QueuedStep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.span {
            [first, last] if first == last => write!(f, "the step at position {first}"),
            [first, last] => write!(f, "the step for positions {first} to {last}"),
        }
    }
}

type Convert<T> = fn(&QueuedStep, Tensor) -> Result<T>;

/// An output on its way from the device. Steps that are queued later do not change it.
pub struct PendingRead<T> {
    pending: Pending,
    step: QueuedStep,
    files: WeightFiles,
    convert: Convert<T>,
}

impl<T> PendingRead<T> {
    /// Waits for the step and the read, and returns the output.
    pub fn wait(self) -> Result<T> {
        let result = self.pending.wait();
        // Only a check after the step shows that it read the right weights throughout.
        self.files.check()?;
        (self.convert)(&self.step, result.map_err(self.step.error_context())?)
    }
}
