//! What the engine adds to a model's graph: sampling, with and without penalties.

use strata_core::decoder::WANTED;
use strata_core::sampling::SETTINGS_WORDS;
use strata_core::{Binary, Builder, DType, Result, Unary, Value, dims};

/// Input `[wanted, 8]`: see [`strata_core::sampling`].
pub(crate) const SETTINGS: &str = "sampling";
/// Input: for each logit, the repetition penalty or 1.
pub(crate) const FACTORS: &str = "penalty_factors";
/// Input: what is added to each logit after its factor.
pub(crate) const BIAS: &str = "penalty_bias";
/// Output `[wanted]`.
pub(crate) const SAMPLED: &str = "sampled";
/// Output `[wanted]`.
pub(crate) const PENALIZED: &str = "sampled_with_penalties";
/// Output: an input given back, so that a step with no result can be waited for.
pub(crate) const DONE: &str = "done";

/// Only ids below `vocabulary` are ever sampled.
pub(crate) fn add_sampling(g: &Builder, logits: Value, vocabulary: usize) -> Result<()> {
    let _scope = g.scope("sampling");
    let settings = g.input(SETTINGS, DType::U32, dims![WANTED, SETTINGS_WORDS])?;
    g.output(DONE, settings)?;
    g.output(SAMPLED, g.sample(logits, settings, vocabulary)?)?;
    g.output(PENALIZED, g.sample(penalize(g, logits)?, settings, vocabulary)?)
}

/// A factor multiplies a negative logit and divides a positive one.
fn penalize(g: &Builder, logits: Value) -> Result<Value> {
    let row: Vec<_> = g.type_of(logits)?.shape.into_iter().skip(1).collect();
    let factors = g.input(FACTORS, DType::F32, row.clone())?;
    let bias = g.input(BIAS, DType::F32, row)?;
    let inverse = g.binary(Binary::Div, g.scalar(1.0), factors)?;
    let correction =
        g.mul(g.unary(Unary::Relu, logits)?, g.binary(Binary::Sub, inverse, factors)?)?;
    g.add(g.add(g.mul(logits, factors)?, correction)?, bias)
}
