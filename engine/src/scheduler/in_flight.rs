//! The record of a step from when it is queued until its tokens are emitted.

use super::event::RequestId;
use super::request_state::RequestState;
use crate::{PendingRead, QueuedStep};

/// A queued step, with the requests in it and the pending reads of its outputs.
pub(super) struct StepInFlight {
    pub step: QueuedStep,
    pub scheduled: Vec<ScheduledRequest>,
    pub is_decode: bool,
    /// Whether the host must see its results before another step is queued.
    pub blocks_look_ahead: bool,
    /// Its tokens. It is `None` while the step waits for the edits to its logits.
    pub sampled: Option<PendingRead<Vec<u32>>>,
    /// The model's hidden states, if the MTP head needs them.
    pub hidden: Option<PendingRead<Vec<f32>>>,
}

/// One request's rows in a step.
pub(super) struct ScheduledRequest {
    pub id: RequestId,
    /// The position of the first row.
    pub start: usize,
    pub tokens: Vec<u32>,
    /// How many rows sample a token. If more than one does, all do, and every token but the first
    /// is a draft.
    pub wanted: usize,
    /// How many rows score the prompt's next token. Either all do, or none.
    pub scored: usize,
    /// Whether the host samples its tokens, from the `logits`.
    pub is_on_host: bool,
    pub logits: Option<PendingRead<Vec<f32>>>,
}

impl ScheduledRequest {
    pub fn new(state: &RequestState, start: usize, tokens: Vec<u32>, wanted: usize) -> Self {
        Self { id: state.id, start, tokens, wanted, scored: 0, is_on_host: false, logits: None }
    }
}
