//! Runs the multi-token-prediction head.
//!
//! Its row at a position takes the model's hidden row there and the token after it, and guesses
//! the token after that. It has a layer of the cache, so it must see every position. A fault in
//! that layer, as where a reused prefix ends, can only cost accepted drafts.

use strata_core::sampling::NON_FINITE;

use crate::executor::head::{DRAFT_HIDDEN, DRAFT_INPUT, DRAFTED};
use crate::executor::step::Rows;
use crate::{Engine, Result, Sampler};

#[derive(Clone)]
pub(crate) struct Guess {
    pub token: u32,
    hidden: Vec<f32>,
}

/// Rows of one sequence, at positions that have their pages.
pub(crate) struct HeadPart<'a> {
    pub sequence: usize,
    pub start: usize,
    /// The token that follows each position.
    pub tokens: &'a [u32],
    pub hidden: &'a [f32],
    /// For a guess from the last row. With the noise that the model's own draw will have, it is
    /// right more often than the likeliest token would be.
    pub sampler: Option<Sampler>,
}

impl Engine {
    /// Gives a guess for each part that has a sampler, unless its logits are not finite.
    pub(crate) fn run_head(
        &mut self,
        rows: usize,
        parts: &[HeadPart],
    ) -> Result<Vec<Option<Guess>>> {
        let (bucket, mut inputs) = (self.layout().head_bucket(rows), Rows::default());
        for part in parts {
            let end = part.start + part.tokens.len();
            self.cache.locate(part.sequence, part.start..end, &mut inputs.places);
            inputs.tokens.extend(part.tokens);
            inputs.floats.extend(part.hidden);
            if let Some(sampler) = part.sampler {
                inputs.want(inputs.tokens.len() - 1, sampler, end as u32);
            }
        }
        let count = inputs.wanted.len();
        let step = self.load_rows(bucket, inputs, Some(DRAFT_INPUT), None)?;
        self.launch(&step)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let (ids, hidden) =
            (self.ids_later(&step, DRAFTED)?, self.rows_later(&step, DRAFT_HIDDEN, 0..count)?);
        let (ids, hidden) = (ids.wait()?, hidden.wait()?);
        let guesses = ids.into_iter().zip(hidden.chunks(hidden.len() / count));
        let guess = |(token, row): (u32, &[f32])| {
            (token != NON_FINITE).then(|| Guess { token, hidden: row.to_vec() })
        };
        Ok(guesses.map(guess).collect())
    }

    /// `first`, and what the head makes of its own guesses, up to `count` tokens.
    pub(crate) fn chain_guesses(
        &mut self,
        sequence: usize,
        sampler: Sampler,
        first: Guess,
        count: usize,
    ) -> Result<Vec<u32>> {
        let (mut tokens, mut latest) = (vec![first.token], first);
        for start in (self.cache.len(sequence)..).take(count - 1) {
            let (last, hidden) = (&[latest.token][..], &latest.hidden[..]);
            let part = HeadPart { sequence, start, tokens: last, hidden, sampler: Some(sampler) };
            let Some(guess) = self.run_head(1, &[part])?.pop().flatten() else { break };
            tokens.push(guess.token);
            latest = guess;
        }
        Ok(tokens)
    }
}
