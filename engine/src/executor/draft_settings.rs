//! The settings of speculative decoding, on which the buckets and the state slots depend.

use strata_models::{Checkpoint, Draft};

use crate::{Config, Error, Result};

/// The most rows in a step that verifies drafts. Up to this many, a kernel gives each row the bits
/// that it would have alone.
pub(crate) const MAX_VERIFY_ROWS: usize = 8;
/// The default draft length with recurrent state, where each drafted token takes a state slot.
const USUAL_RECURRENT_LENGTH: usize = 3;

/// Where an engine's drafts come from, and how many it may make.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DraftSettings {
    /// Whether drafts are looked up in the earlier tokens.
    pub by_suffix: bool,
    /// The length of the hidden states that the MTP head takes, if the head is used.
    pub mtp_hidden_size: Option<usize>,
    /// The most drafts for one sequence in one step. It is 0 if nothing is drafted.
    pub length: usize,
    /// What one more row adds to the time of a step, if the user has set it.
    pub row_cost: Option<f32>,
}

impl DraftSettings {
    pub fn new(model: &Checkpoint, config: &Config, is_recurrent: bool) -> Result<Self> {
        let source = config.draft.unwrap_or(Draft::None);
        let mtp_hidden_size =
            model.draft_hidden_size().filter(|_| matches!(source, Draft::Mtp | Draft::Auto));
        let usual = if is_recurrent { USUAL_RECURRENT_LENGTH } else { MAX_VERIFY_ROWS - 1 };
        let length = config.draft_length.unwrap_or(usual);
        let problem = if source == Draft::Mtp && mtp_hidden_size.is_none() {
            "the model has no multi-token-prediction head; give one with --draft-weights, or use \
             --draft suffix"
                .into()
        } else if !(1..MAX_VERIFY_ROWS).contains(&length) {
            format!("draft_length must be from 1 to {}, not {length}", MAX_VERIFY_ROWS - 1)
        } else {
            let by_suffix = matches!(source, Draft::Suffix | Draft::Auto);
            return Ok(Self {
                by_suffix,
                row_cost: config.draft_cost,
                mtp_hidden_size,
                length: if source == Draft::None { 0 } else { length },
            });
        };
        Err(Error::Input(problem))
    }
}
