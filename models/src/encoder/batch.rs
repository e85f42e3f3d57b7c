//! Packs several inputs into the rows of one step, and takes their results apart again.

use strata_core::decoder::TOKENS;
use strata_core::{PADDING, Sizes, Tensor};

use super::head::Head;
use super::pipeline::{EncoderInput, EncoderPipeline};
use crate::error::Result;
use crate::nn::{BatchShape, EncoderBatch};

/// A batch holds this many tokens, or one input if that is longer.
const BATCH_TOKENS: usize = 1024;
const BATCH_INPUTS: usize = 64;
const PAGE_SIZE: usize = 16;
const MIN_ROWS: usize = 16;

/// Returns the limits of a batch whose inputs have up to `input_tokens` tokens each.
pub(super) fn shape(input_tokens: usize) -> BatchShape {
    let tokens = padded(input_tokens.max(BATCH_TOKENS));
    BatchShape { input_tokens, tokens, inputs: BATCH_INPUTS, page_size: PAGE_SIZE }
}

/// Returns the rows of a step for `tokens`: 16, 24, 32, 48 and so on. Each size is compiled once.
fn padded(tokens: usize) -> usize {
    let power = tokens.next_power_of_two();
    let between = power / 4 * 3;
    (if tokens <= between { between } else { power }).max(MIN_ROWS)
}

impl EncoderPipeline {
    /// Returns the sizes of the largest step.
    pub fn largest_step(&self) -> Sizes {
        Sizes::new().with(TOKENS, self.shape.tokens)
    }

    /// Cuts `inputs` into batches, in order.
    pub fn batches<'a>(&self, mut inputs: &'a [EncoderInput]) -> Vec<&'a [EncoderInput]> {
        let mut batches = Vec::new();
        while !inputs.is_empty() {
            let mut tokens = 0;
            let fits = |input: &&EncoderInput| {
                tokens += input.ids.len();
                tokens <= self.shape.tokens
            };
            let count = inputs.iter().take(self.shape.inputs).take_while(fits).count();
            let (batch, rest) = inputs.split_at(count.max(1));
            batches.push(batch);
            inputs = rest;
        }
        batches
    }

    /// Returns the graph's inputs for one of [`Self::batches`].
    pub fn pack(&self, batch: &[EncoderInput]) -> Result<Vec<(&'static str, Tensor)>> {
        let table_shape = [self.shape.inputs, self.shape.pages_per_input()];
        let mut pages = vec![0; table_shape.iter().product()];
        let mut first_rows = Vec::new();
        let [mut ids, mut types, mut positions, mut slots, mut last_positions, mut sequences] =
            [const { Vec::<u32>::new() }; 6];
        let mut first_page = 0;
        for ((input, table), sequence) in
            batch.iter().zip(pages.chunks_mut(table_shape[1])).zip(0..)
        {
            let len = input.ids.len();
            let end_page = first_page + len.div_ceil(PAGE_SIZE);
            table.iter_mut().zip(first_page..end_page).for_each(|(to, page)| *to = page as u32);
            first_rows.push(ids.len() as u32);
            ids.extend(&input.ids);
            types.extend(&input.types);
            positions.extend(self.positions(&input.ids));
            slots.extend((0..len).map(|index| (first_page * PAGE_SIZE + index) as u32));
            last_positions.resize(ids.len(), len as u32 - 1);
            sequences.resize(ids.len(), sequence);
            first_page = end_page;
        }
        let rows = padded(ids.len());
        let filled = |mut values: Vec<u32>, len: usize, filler: u32| {
            values.resize(len, filler);
            Tensor::from_u32(&[len], values)
        };
        Ok(vec![
            (EncoderBatch::IDS, filled(ids, rows, 0)?),
            (EncoderBatch::TYPES, filled(types, rows, 0)?),
            (EncoderBatch::POSITIONS, filled(positions, rows, 0)?),
            (EncoderBatch::SLOTS, filled(slots, rows, PADDING)?),
            (EncoderBatch::LAST_POSITIONS, filled(last_positions, rows, PADDING)?),
            (EncoderBatch::SEQUENCES, filled(sequences, rows, 0)?),
            (EncoderBatch::FIRST_ROWS, filled(first_rows, self.shape.inputs, 0)?),
            (EncoderBatch::PAGES, Tensor::from_u32(&table_shape, pages)?),
        ])
    }

    fn positions(&self, ids: &[u32]) -> Vec<u32> {
        let mut next = self.bert.first_position() as u32;
        let position = |&id: &u32| {
            if Some(id) == self.bert.padding_id {
                return id;
            }
            next += 1;
            next - 1
        };
        ids.iter().map(position).collect()
    }

    /// Returns the result of each input, given the graph's output for `batch`. A score is a list of
    /// one number.
    pub fn unpack(&self, batch: &[EncoderInput], output: &[f32]) -> Vec<Vec<f32>> {
        let hidden_size = self.bert.layer.hidden_size;
        let mut start = 0;
        let result = |(index, input): (usize, &EncoderInput)| match self.head {
            Head::Score(activation) => vec![activation.apply(output[index])],
            Head::Embedding { pooling, normalizes } => {
                let rows = &output[start..][..input.ids.len() * hidden_size];
                start += rows.len();
                pooling.apply(rows, hidden_size, normalizes)
            }
        };
        batch.iter().enumerate().map(result).collect()
    }
}
