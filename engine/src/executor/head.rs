//! What the engine adds to a model's graph: the sampler, and the multi-token-prediction (MTP) head.

use strata_core::decoder::{Step, TOKENS, WANTED};
use strata_core::sampling::{Edits, SETTINGS_WORDS};
use strata_core::{Builder, DType, Value, dims};
use strata_models::Checkpoint;

use crate::Result;

/// The input `[wanted, 8]` with each row's settings, as [`strata_core::sampling`] defines them.
pub(crate) const SETTINGS: &str = "sampling";
/// The input with each row's penalties, bias and mask, as [`Edits::words`] encodes them.
pub(crate) const EDITS: &str = "logit_edits";
/// The output `[wanted]` with the sampled tokens.
pub(crate) const SAMPLED: &str = "sampled";
/// An output that only repeats an input, so that a step with no result can be waited for.
pub(crate) const DONE: &str = "done";
/// The output `[tokens, hidden_size]` with the model's hidden states, for the MTP head.
pub(crate) const HIDDEN: &str = "hidden";
/// The input `[draft_rows, hidden_size]` from which the MTP head reads hidden states.
pub(crate) const DRAFT_INPUT: &str = "draft_input";
/// The named size of [`DRAFT_INPUT`]. Every program has every input, so it is 1 in those that do
/// not run the MTP head.
pub(crate) const DRAFT_ROWS: &str = "draft_rows";
/// The output `[wanted]` with the MTP head's draft tokens.
pub(crate) const DRAFTED: &str = "drafted";
/// The output `[wanted, hidden_size]` with the MTP head's own hidden states, from which it drafts
/// one more token.
pub(crate) const DRAFT_HIDDEN: &str = "draft_hidden";
/// An output that only repeats [`DRAFT_INPUT`], for a step of the MTP head that has no result.
pub(crate) const DRAFT_DONE: &str = "draft_done";

/// Returns the most tokens whose logits the device can edit in a row of `logits_len`. Each takes two
/// words, and the edits should be no larger than the logits.
pub(crate) fn max_edits(logits_len: usize) -> usize {
    (logits_len / 2).min(16_384)
}

/// Returns the length of a row of [`EDITS`], for rows of `logits_len` logits.
pub(crate) fn edits_len(logits_len: usize) -> usize {
    Edits::row_len(logits_len, max_edits(logits_len))
}

/// Adds the sampler, and the edits before it. Returns the [`SETTINGS`] input.
pub(crate) fn add_sampling(g: &Builder, model: &Checkpoint, logits: Value) -> Result<Value> {
    let _scope = g.scope("sampling");
    let settings = g.input(SETTINGS, DType::U32, dims![WANTED, SETTINGS_WORDS])?;
    g.output(DONE, settings)?;
    let words = edits_len(model.hyperparameters().vocabulary_rows);
    let edits = g.input(EDITS, DType::U32, dims![WANTED, words])?;
    let edited = g.edit_logits(logits, settings, edits)?;
    g.output(SAMPLED, g.sample(edited, settings, model.vocabulary())?)?;
    Ok(settings)
}

/// Adds the MTP head as a separate part of the graph, with a sampler that shares `settings`.
pub(crate) fn add_drafting(
    g: &Builder,
    model: &Checkpoint,
    step: &Step,
    settings: Value,
    hidden_size: usize,
) -> Result<()> {
    g.new_part();
    let input = g.input(DRAFT_INPUT, DType::F32, dims![DRAFT_ROWS, hidden_size])?;
    g.output(DRAFT_DONE, input)?;
    let draft = model.draft(g, step, g.gather(input, g.iota(TOKENS)?)?)?;
    g.output(DRAFTED, g.sample(draft.logits, settings, model.vocabulary())?)?;
    if let Some(hidden) = draft.hidden {
        g.output(DRAFT_HIDDEN, g.gather(hidden, step.wanted)?)?;
    }
    Ok(())
}
