//! Runs the multi-token-prediction (MTP) head.
//!
//! At each position, the head takes the model's hidden state there and the next token, and drafts
//! the token after that. It has a layer of its own in the KV cache, so it should see every position.
//! A wrong entry in that layer, as where a reused prefix ends or the head has paused, can only
//! lower the acceptance rate.

use strata_core::sampling::NON_FINITE;

use crate::executor::StepInputs;
use crate::executor::head::{DRAFT_HIDDEN, DRAFT_INPUT, DRAFTED};
use crate::{Bucket, Engine, Output, Result, Sampler};

/// A token that the MTP head has drafted, and the hidden state from which it can draft the next.
#[derive(Clone)]
pub(crate) struct MtpDraft {
    pub token: u32,
    hidden: Vec<f32>,
}

/// The rows of one sequence in a step of the MTP head. Their positions must have their KV pages.
#[derive(Clone, Copy)]
pub(crate) struct MtpPart<'a> {
    pub sequence: usize,
    pub start: usize,
    /// The token that follows each position.
    pub tokens: &'a [u32],
    pub hidden: &'a [f32],
    /// The sampler with which to draft from the last row, if a draft is wanted. With the same noise
    /// as the model's own sample, the draft is right more often than the likeliest token would be.
    pub sampler: Option<Sampler>,
}

impl MtpPart<'_> {
    /// Returns its first `len` rows, which draft nothing, and the others.
    fn split_at(self, len: usize) -> [Self; 2] {
        let hidden_size = self.hidden.len() / self.tokens.len().max(1);
        let (tokens, later_tokens) = self.tokens.split_at(len);
        let (hidden, later_hidden) = self.hidden.split_at(len * hidden_size);
        [
            Self { tokens, hidden, sampler: None, ..self },
            Self { start: self.start + len, tokens: later_tokens, hidden: later_hidden, ..self },
        ]
    }
}

impl Engine {
    /// Runs the head after a step in a bucket of `rows`, and returns a draft for each part that has
    /// a sampler. A draft is `None` if its logits are not finite.
    pub(crate) fn run_mtp_head(
        &mut self,
        rows: usize,
        parts: &[MtpPart],
    ) -> Result<Vec<Option<MtpDraft>>> {
        let bucket = self.layout().mtp_bucket(rows);
        if bucket.output == Output::Draft {
            return self.run_mtp_step(bucket, parts);
        }
        let mut drafting = Vec::new();
        let mut filling = Vec::new();
        let mut room = bucket.rows;
        for part in parts {
            let [mut rest, last] =
                part.split_at(part.tokens.len() - usize::from(part.sampler.is_some()));
            drafting.extend(last.sampler.map(|_| last));
            while !rest.tokens.is_empty() {
                let [first, later] = rest.split_at(rest.tokens.len().min(room));
                rest = later;
                room -= first.tokens.len();
                filling.push(first);
                if room == 0 {
                    self.run_mtp_step(bucket, &std::mem::take(&mut filling))?;
                    room = bucket.rows;
                }
            }
        }
        self.run_mtp_step(bucket, &filling)?;
        self.run_mtp_step(self.layout().mtp_bucket(drafting.len()), &drafting)
    }

    fn run_mtp_step(&mut self, bucket: Bucket, parts: &[MtpPart]) -> Result<Vec<Option<MtpDraft>>> {
        if parts.iter().all(|part| part.tokens.is_empty()) {
            return Ok(Vec::new());
        }
        let mut inputs = StepInputs::default();
        for part in parts {
            let end = part.start + part.tokens.len();
            self.kv_cache.locate(part.sequence, part.start..end, &mut inputs.mapping);
            inputs.tokens.extend(part.tokens);
            inputs.floats.extend(part.hidden);
            if let Some(sampler) = part.sampler {
                inputs.want(inputs.tokens.len() - 1, sampler, end as u32);
            }
        }
        let count = inputs.wanted.len();
        let step = self.load_inputs(bucket, inputs, Some(DRAFT_INPUT), None)?;
        self.launch(&step)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let ids = self.ids_later(&step, DRAFTED)?;
        let hidden = self.rows_later(&step, DRAFT_HIDDEN, 0..count)?;
        let ids = ids.wait()?;
        let hidden = hidden.wait()?;
        let drafts = ids.into_iter().zip(hidden.chunks(hidden.len() / count));
        let mtp_draft = |(token, row): (u32, &[f32])| {
            (token != NON_FINITE).then(|| MtpDraft { token, hidden: row.to_vec() })
        };
        Ok(drafts.map(mtp_draft).collect())
    }

    /// Returns up to `count` drafts that start with `first`, by feeding the head its own output.
    pub(crate) fn extend_mtp_drafts(
        &mut self,
        sequence: usize,
        sampler: Sampler,
        first: MtpDraft,
        count: usize,
    ) -> Result<Vec<u32>> {
        let mut tokens = vec![first.token];
        let mut latest = first;
        for start in (self.kv_cache.len(sequence)..).take(count - 1) {
            let last = &[latest.token][..];
            let hidden = &latest.hidden[..];
            let part = MtpPart { sequence, start, tokens: last, hidden, sampler: Some(sampler) };
            let Some(mtp_draft) = self.run_mtp_head(1, &[part])?.pop().flatten() else { break };
            tokens.push(mtp_draft.token);
            latest = mtp_draft;
        }
        Ok(tokens)
    }
}
