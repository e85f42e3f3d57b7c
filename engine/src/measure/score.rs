//! Computes the logits of tokens that are already known, and their perplexity.

use std::ops::ControlFlow;

use strata_core::compare::log_softmax;

use crate::executor::bucket::most_rows;
use crate::executor::prefill::buckets;
use crate::{Engine, Error, Output, Result, Sampler, StepPart};

/// The most bytes of logits that one step computes. The host then holds them too.
const MAX_LOGITS_BYTES: usize = 64 << 20;

/// The perplexity of a model on the tokens scored so far. Lower is better.
#[derive(Clone, Copy, Debug, Default)]
pub struct Perplexity {
    count: usize,
    sum: f64,
    sum_of_squares: f64,
}

impl Perplexity {
    /// Returns the number of tokens scored.
    pub fn tokens(&self) -> usize {
        self.count
    }

    pub fn value(&self) -> f64 {
        (self.sum / self.count as f64).exp()
    }

    pub fn standard_error(&self) -> f64 {
        let count = self.count as f64;
        let variance = self.sum_of_squares / count - (self.sum / count).powi(2);
        self.value() * (variance.max(0.0) / (count - 1.0).max(1.0)).sqrt()
    }

    fn add(&mut self, logits: &[f32], token: u32) {
        let loss = -log_softmax(logits).nth(token as usize).unwrap_or(f64::NAN);
        self.count += 1;
        self.sum += loss;
        self.sum_of_squares += loss * loss;
    }
}

/// Returns the most rows that one step scores.
pub(crate) fn rows(chunk: usize, logits_len: usize, max_buffer: usize) -> usize {
    most_rows(chunk, |rows| 4 * rows * logits_len <= MAX_LOGITS_BYTES.min(max_buffer))
}

impl Engine {
    /// Runs `tokens` as sequence 0, and gives `each` the position and the logits of every token
    /// from position `first` on. Non-finite logits are an error.
    pub fn score(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut each: impl FnMut(usize, &[f32]),
    ) -> Result<()> {
        self.score_while(tokens, first, |position, logits| {
            each(position, logits);
            true
        })
    }

    /// Scores as [`Self::score`] does, until `each` returns false.
    pub(crate) fn score_while(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut each: impl FnMut(usize, &[f32]) -> bool,
    ) -> Result<()> {
        self.check_tokens(tokens)?;
        self.check_fits(tokens.len())?;
        let rows = rows(self.chunk(), self.logits_len(), self.device().info().max_buffer);
        let (before, scored) = tokens.split_at(first.min(tokens.len()));
        let part =
            |tokens, wanted| [StepPart { sequence: 0, tokens, wanted, sampler: Sampler::GREEDY }];
        let lead_in = self.chunks(&part(before, 0), 0);
        let steps = self.chunks_of(rows, &part(scored, scored.len()), before.len());
        self.prepare(
            [buckets(&lead_in, Output::Nothing), buckets(&steps, Output::Logits)].concat(),
        )?;

        self.truncate(0, 0)?;
        self.prefill(&lead_in, Output::Nothing, &mut |_| ControlFlow::Continue(()))?;
        let mut positions = first..;
        for parts in &steps {
            let step = self.step(parts, Output::Logits)?;
            let logits = self.logits_later(&step)?.wait()?;
            for (row, position) in logits.chunks(self.logits_len()).zip(&mut positions) {
                if !row.iter().all(|logit| logit.is_finite()) {
                    return Err(Error::NonFinite { position });
                }
                if !each(position, row) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Measures perplexity as llama.cpp does: cuts `tokens` into whole windows of the context,
    /// starts each with `bos` in place of its first token, and scores what follows the middle one.
    /// `progress` is given the result so far after each window.
    pub fn perplexity(
        &mut self,
        tokens: &[u32],
        bos: Option<u32>,
        mut progress: impl FnMut(&Perplexity),
    ) -> Result<Perplexity> {
        let len = tokens.len();
        let context = self.context();
        if context < 3 || len < context {
            return Err(Error::Input(format!(
                "the text has {len} tokens and a window has {context}; perplexity needs one whole \
                 window of 3 tokens or more (set its length with --context)"
            )));
        }
        self.check_tokens(tokens)?;
        let mut result = Perplexity::default();
        for window in tokens.chunks_exact(context) {
            let mut input = window[..context - 1].to_vec();
            input[0] = bos.unwrap_or(input[0]);
            self.score(&input, context / 2, |at, logits| result.add(logits, window[at + 1]))?;
            progress(&result);
        }
        Ok(result)
    }
}
