//! Runs the multi-token-prediction (MTP) head.
//!
//! At each position, the head takes the model's hidden state there and the next token, and drafts
//! the token after that. It has a layer of its own in the KV cache, so it must see every position.
//! A wrong entry in that layer, as where a reused prefix ends, can only lower the acceptance rate.

use strata_core::sampling::NON_FINITE;

use crate::executor::StepInputs;
use crate::executor::head::{DRAFT_HIDDEN, DRAFT_INPUT, DRAFTED};
use crate::{Engine, Result, Sampler};

/// A token that the MTP head has drafted, and the hidden state from which it can draft the next.
#[derive(Clone)]
pub(crate) struct MtpDraft {
    pub token: u32,
    hidden: Vec<f32>,
}

/// The rows of one sequence in a step of the MTP head. Their positions must have their KV pages.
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

impl Engine {
    /// Runs the head, and returns a draft for each part that has a sampler. A draft is `None` if
    /// its logits are not finite.
    pub(crate) fn run_mtp_head(
        &mut self,
        rows: usize,
        parts: &[MtpPart],
    ) -> Result<Vec<Option<MtpDraft>>> {
        let bucket = self.layout().mtp_bucket(rows);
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
