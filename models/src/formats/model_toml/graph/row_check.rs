//! Refuses the nodes of a language model that would mix the rows of a step.

use strata_core::{Dim, Op, Type};

use super::syntax::LineResult;

/// Refuses a node whose result mixes rows. The rows of a step are any tokens of any sequences, and
/// padding. A node that mixed them would give results that depend on how the engine cut the text
/// into steps.
pub(super) fn check_rows_apart(
    op: &Op,
    inputs: &[Type],
    result: &Type,
    picks_wanted: bool,
) -> LineResult<()> {
    let is_named = |dim: &Dim| dim.fixed().is_none();
    let has_rows = |ty: &Type| ty.shape.iter().any(is_named);
    let mixes = match op {
        Op::Scatter => true,
        Op::Iota(_) => has_rows(result),
        Op::Gather => has_rows(&inputs[0]) && !picks_wanted,
        Op::Softmax | Op::Norm { .. } => result.shape.last().is_some_and(is_named),
        _ => inputs.iter().any(has_rows) && !has_rows(result),
    };
    if mixes || result.shape.iter().skip(1).any(is_named) {
        return Err(format!(
            "{} here works across the rows of a step; in a language model, tokens stay on the \
             first axis, know their place by `positions`, and meet only in attention and recurrent ops",
            op.name()
        ));
    }
    Ok(())
}
