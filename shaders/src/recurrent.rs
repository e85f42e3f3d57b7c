//! The ops that carry state from row to row.

use minijinja::{Value, context};
use strata_core::task::{Convolve, DeltaRuleWork, DeltaShape, Recurrence};
use strata_core::{Error, Pairing, Result};

use crate::draft::{Cook, Draft, FEW_ROWS, float, folded};
use crate::expression;

const THREADS: usize = 128;
/// The rows that one thread convolves.
const CONVOLVED_ROWS: usize = 16;
/// The most rows that the delta rule prepares at once.
const DELTA_ROWS: usize = 32;

pub(crate) fn convolve(cook: &mut Cook, work: &Convolve) -> Result<()> {
    let (state, rows) =
        (cook.task.spec(work.recurrence.state), cook.task.spec(work.input).shape[0]);
    let ([_, history, channels], chunks) = (state.around(1), rows.div_ceil(CONVOLVED_ROWS));
    let mut draft = Draft::new("convolve", THREADS, rows);
    let before = match chunks {
        1 => draft.write("state", work.recurrence.state, "f32"),
        // One chunk may store into the slot that another has yet to start from.
        _ => draft.read("before", copy(cook, work.recurrence.state)?, "f32"),
    };
    let values = context! {
        input => draft.read("input", work.input, "f32"),
        weight => draft.read("weight", work.weight, "f32"),
        output => draft.write("output", work.output, "f32"),
        value => expression::wgsl(&work.value, &mut draft),
        taps => cook.task.spec(work.weight).row_len(),
        dilation => work.dilation,
        chunk => CONVOLVED_ROWS,
        before,
        history,
        channels,
    };
    let recurrence = describe(cook, work.recurrence, &mut draft, "f32");
    cook.recipe.name = "convolve".into();
    cook.dispatch(draft, folded(chunks * channels.div_ceil(THREADS)), [values, recurrence])
}

/// Scratch that holds what an operand does now.
fn copy(cook: &mut Cook, operand: usize) -> Result<usize> {
    let spec = cook.task.spec(operand);
    let (scratch, mut draft) = (cook.scratch(spec.bytes()), Draft::new("map", THREADS, 1));
    let values = context! {
        value => format!("{}[index]", draft.read("state", operand, "f32")),
        output => draft.write("output", scratch, "f32"),
        strides => vec![spec.elements()],
    };
    let grid = draft.grid_for_threads(spec.elements());
    cook.dispatch(draft, grid, [values]).map(|()| scratch)
}

pub(crate) fn delta_rule(cook: &mut Cook, work: &DeltaRuleWork) -> Result<()> {
    let (task, target) = (cook.task, cook.target);
    let DeltaShape { heads, key_heads, key_len, value_len } =
        DeltaShape::new(task.spec(work.recurrence.state), task.spec(work.qkv));
    // Exchanges between threads are what takes time, so each keeps many lines.
    let (rows, team) = (task.spec(work.qkv).shape[0], target.team(key_len.div_ceil(16)).max(4));
    let (threads, own_quads) = ((8 * team).max(64), key_len.div_ceil(4 * team));
    let bytes_per_row = 16 * (2 * own_quads * team + threads / team + 2);
    let room = target.workgroup_bytes.saturating_sub(16 * threads) / bytes_per_row;
    let most = if rows > FEW_ROWS { DELTA_ROWS } else { rows.next_power_of_two() };
    let Some(chunk) = room.min(most).checked_ilog2().map(|bits| 1_usize << bits) else {
        return Err(Error::Unsupported(format!("heads of {key_len} are too long for this device")));
    };

    let mut draft = Draft::new("delta_rule", threads, rows);
    let values = context! {
        qkv => draft.read("qkv", work.qkv, "vec4<f32>"),
        log_decay => draft.read("log_decay", work.log_decay, "f32"),
        beta => draft.read("beta", work.beta, "f32"),
        output => draft.write("output", work.output, "f32"),
        tiled => work.settings.pairing == Pairing::Tiled,
        eps => float(work.settings.eps),
        scale => float((key_len as f32).sqrt().recip()),
    };
    let sizes = context! { heads, key_heads, key_len, value_len, team, own_quads, chunk };
    let recurrence = describe(cook, work.recurrence, &mut draft, "vec4<f32>");
    cook.recipe.name = "delta rule".into();
    let grid = folded(heads * (value_len / 4).div_ceil(threads / team));
    cook.dispatch(draft, grid, [values, sizes, recurrence])
}

fn describe(
    cook: &Cook,
    recurrence: Recurrence,
    draft: &mut Draft,
    element: &'static str,
) -> Value {
    context! {
        state => draft.write("state", recurrence.state, element),
        starts => draft.read("starts", recurrence.from, "u32"),
        ends => draft.read("ends", recurrence.to, "u32"),
        slots => cook.task.spec(recurrence.state).shape[0],
    }
}
