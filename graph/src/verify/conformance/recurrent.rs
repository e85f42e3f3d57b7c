//! Cases for the ops that carry state. Slots that no run starts from hold NaN, and the state is
//! compared whole, so those that no row stores into must come back as they were.

use super::case::Case;
use super::op_case::{CaseBuilder, case, gated_case};
use crate::verify::random::floats;
use crate::{DType, DeltaRule, PADDING, Pairing, Result, Runs, Tensor, Unary, Value};

const SLOTS: usize = 12;
const STARTS: [usize; 3] = [2, 4, 11];
const ZEROS: u32 = PADDING - 1;

/// Each row that starts a run or stores, with its `from` and its `to`. The first run is shorter
/// than a convolution, and stores over its own start. The third is long, keeps a checkpoint, and
/// does the same. Padding follows the last.
const EVENTS: [(usize, u32, u32); 10] = [
    (0, 2, 2),
    (1, PADDING, 3),
    (2, ZEROS, PADDING),
    (4, PADDING, 0),
    (5, 11, PADDING),
    (6, PADDING, 5),
    (17, PADDING, 6),
    (35, PADDING, 11),
    (36, 4, PADDING),
    (38, PADDING, 7),
];

pub(super) fn cases() -> Vec<Case> {
    vec![
        gated_case("recurrent/convolution", &[8, 41], |t| {
            let state = state(t, &[9, 150])?;
            let weight = t.weight(DType::F32, &[150, 4], 0.5)?;
            let y = t.convolve(state, t.floats(&[150], 1.0)?, weight, runs(t)?, 3)?;
            Ok(vec![t.add(t.unary(Unary::Silu, y)?, t.floats(&[150], 1.0)?)?])
        }),
        case("recurrent/delta rule", &[1, 8], |t| delta_rule(t, Pairing::Grouped, [24, 20])),
        gated_case("recurrent/delta rule in chunks", &[41], |t| {
            delta_rule(t, Pairing::Tiled, [72, 36])
        }),
        gated_case("recurrent/delta rule with long keys", &[19], |t| {
            delta_rule(t, Pairing::Grouped, [128, 8])
        }),
        case("recurrent/selective scan", &[1, 8], |t| selective_scan(t, [20, 24])),
        gated_case("recurrent/selective scan in chunks", &[41], |t| selective_scan(t, [36, 136])),
        case("norm/grouped and gated", &[9], |t| {
            let weight = t.weight(DType::F32, &[3, 150], 1.0)?;
            let normed = t.grouped_rms_norm(t.extremes(&[3, 150])?, weight, 1e-6)?;
            Ok(vec![t.mul(normed, t.unary(Unary::Sigmoid, t.floats(&[3, 150], 1.0)?)?)?])
        }),
    ]
}

/// Builds a delta rule with four value heads on two key heads.
fn delta_rule(t: &CaseBuilder, pairing: Pairing, [key_len, len]: [usize; 2]) -> Result<Vec<Value>> {
    let inputs =
        [t.extremes(&[4 * (key_len + len)])?, between(t, -0.5, 0.0)?, between(t, 0.0, 1.0)?];
    let settings = DeltaRule { pairing, eps: 1e-6 };
    Ok(vec![t.delta_rule(state(t, &[4, key_len, len])?, inputs, runs(t)?, settings)?])
}

/// Builds a selective scan with four heads in two groups.
fn selective_scan(t: &CaseBuilder, [head_dim, state_size]: [usize; 2]) -> Result<Vec<Value>> {
    let ad = Tensor::from_f32(&[2, 4], vec![-0.05, -0.4, -1.0, -200.0, 3.0, -2.0, 0.0, 0.5])?;
    let inputs = [
        t.floats(&[4 * (head_dim + state_size)], 1.0)?,
        between(t, 0.0, 1.0)?,
        t.extremes(&[4, head_dim])?,
        t.constant("ad", ad),
    ];
    Ok(vec![t.selective_scan(state(t, &[4, head_dim, state_size])?, inputs, runs(t)?)?])
}

/// Adds an input with a value for each of four heads.
fn between(t: &CaseBuilder, low: f32, high: f32) -> Result<Value> {
    let values = (0..4 * t.rows).map(|_| low + (high - low) * t.rng().f32()).collect();
    t.per_row(Tensor::from_f32(&[t.rows, 4], values)?)
}

fn state(t: &CaseBuilder, shape: &[usize]) -> Result<Value> {
    let len = shape.iter().product();
    let slot = |slot| match STARTS.contains(&slot) {
        true => floats(&mut t.rng(), len, 1.0),
        false => vec![f32::NAN; len],
    };
    t.initial_state(Tensor::from_f32(
        &[&[SLOTS], shape].concat(),
        (0..SLOTS).flat_map(slot).collect(),
    )?)
}

fn runs(t: &CaseBuilder) -> Result<Runs> {
    let mut from = vec![PADDING; t.rows];
    let mut to = vec![PADDING; t.rows];
    for (row, start, end) in EVENTS.into_iter().filter(|event| event.0 < t.rows) {
        (from[row], to[row]) = (start, end);
    }
    Ok(Runs { from: t.ids(&from)?, to: t.ids(&to)? })
}
