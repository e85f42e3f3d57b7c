//! What the engine adds to a model's graph: sampling, and the draft head's ports.

use strata_core::decoder::{Step, TOKENS, WANTED};
use strata_core::sampling::SETTINGS_WORDS;
use strata_core::{Builder, DType, Value, dims};
use strata_models::Checkpoint;

use crate::Result;

/// Input `[wanted, 8]`: see [`strata_core::sampling`].
pub(crate) const SETTINGS: &str = "sampling";
/// Output `[wanted]`.
pub(crate) const SAMPLED: &str = "sampled";
/// Output: an input given back, so that a step with no result can be waited for.
pub(crate) const DONE: &str = "done";
/// Output `[tokens, width]`: the model's rows that the draft head goes on from.
pub(crate) const HIDDEN: &str = "hidden";
/// Input `[draft_rows, width]`.
pub(crate) const DRAFT_INPUT: &str = "draft_input";
/// Every program has every input, so this size is 1 in those that do not run the draft head.
pub(crate) const DRAFT_ROWS: &str = "draft_rows";
/// Output `[wanted]`.
pub(crate) const DRAFTED: &str = "drafted";
/// Output `[wanted, width]`: what the draft head goes on from for one more token.
pub(crate) const DRAFT_HIDDEN: &str = "draft_hidden";

/// Only ids below `vocabulary` are ever sampled. It gives the input with the settings.
pub(crate) fn add_sampling(g: &Builder, logits: Value, vocabulary: usize) -> Result<Value> {
    let _scope = g.scope("sampling");
    let settings = g.input(SETTINGS, DType::U32, dims![WANTED, SETTINGS_WORDS])?;
    g.output(DONE, settings)?;
    g.output(SAMPLED, g.sample(logits, settings, vocabulary)?)?;
    Ok(settings)
}

pub(crate) fn add_drafting(
    g: &Builder,
    model: &Checkpoint,
    step: &Step,
    settings: Value,
    width: usize,
) -> Result<()> {
    g.new_part();
    let input = g.input(DRAFT_INPUT, DType::F32, dims![DRAFT_ROWS, width])?;
    let draft = model.draft(g, step, g.gather(input, g.iota(TOKENS)?)?)?;
    g.output(DRAFTED, g.sample(draft.logits, settings, model.vocabulary())?)?;
    if let Some(hidden) = draft.hidden {
        g.output(DRAFT_HIDDEN, g.gather(hidden, step.wanted)?)?;
    }
    Ok(())
}
