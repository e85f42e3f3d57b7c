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
        Op::Narrow { axis, start, len, .. } => {
            [&inputs[0].shape[*axis], start, len].into_iter().any(is_named)
        }
        Op::Concat { axis } => is_named(&result.shape[*axis]),
        Op::Expand(_) => has_rows(&inputs[0]) && inputs[0].shape[0] != result.shape[0],
        Op::Softmax | Op::Norm { .. } => result.shape.last().is_some_and(is_named),
        _ => inputs.iter().any(has_rows) && !has_rows(result),
    };
    let is_merged = matches!(result.shape.first(), Some(Dim::Derived(_)));
    if mixes || is_merged || result.shape.iter().skip(1).any(is_named) {
        return Err(refusal(op.name()));
    }
    Ok(())
}

pub(super) fn refusal(op: &str) -> String {
    format!(
        "{op} here works across the rows of a step; in a language model, tokens stay on the \
         first axis, know their place by `positions`, and meet only in attention and recurrent ops"
    )
}
