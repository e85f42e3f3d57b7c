//! Adds the low-rank updates of LoRA adapters to the results of layers.

use std::ops::Range;

use strata_core::{Builder, Value};

use super::params::Params;
use crate::error::Result;

/// Adds each adapter's term to `y`, which is the product of `x` with some `rows` of the matrix
/// `name`.
pub(super) fn adapt_product(
    g: &Builder,
    w: &Params,
    name: &str,
    [out_features, in_features]: [usize; 2],
    rows: Range<usize>,
    [x, mut y]: [Value; 2],
) -> Result<Value> {
    // A tied output head has the embedding's matrix, but an update of its own.
    let name = if name == "token_embd" { "output" } else { name };
    for Update { a, mut b, scale } in w.updates(name, out_features, |rank| [rank, in_features])? {
        if rows.len() < out_features {
            b = g.slice(b, 0, rows.clone())?;
        }
        y = g.add(y, g.matmul(g.mul(g.matmul(x, a)?, scale)?, b)?)?;
    }
    Ok(y)
}

/// Adds each adapter's term to `y`, which holds the rows `ids` of the table `name`.
pub(super) fn adapt_embedding(
    g: &Builder,
    w: &Params,
    name: &str,
    [vocab_size, hidden_size]: [usize; 2],
    [ids, mut y]: [Value; 2],
) -> Result<Value> {
    for Update { a, b, scale } in w.updates(name, hidden_size, |rank| [vocab_size, rank])? {
        y = g.add(y, g.matmul(g.mul(g.gather(a, ids)?, scale)?, b)?)?;
    }
    Ok(y)
}

/// One adapter's update of one matrix, as constants of a graph.
pub(super) struct Update {
    pub a: Value,
    pub b: Value,
    pub scale: Value,
}
