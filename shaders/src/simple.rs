//! The tasks that take one small kernel each.

use std::f64::consts::TAU;

use minijinja::value::Serde;
use minijinja::{Value, context};
use strata_core::task::{Access, OperandId, Work};
use strata_core::{DType, Error, Result, Spec};

use crate::draft::{Cook, Draft, float, folded};
use crate::{Layout, expression};

const THREADS: usize = 128;

pub(crate) fn cook(cook: &mut Cook, work: &Work) -> Result<()> {
    let task = cook.task;
    match *work {
        Work::Map { ref value, output } => {
            let shape = &task.spec(output).shape;
            map(
                cook,
                "map",
                output,
                shape,
                |draft| context! { value => expression::wgsl(value, draft) },
            )
        }
        Work::Iota { output } => {
            map(cook, "map", output, &task.spec(output).shape, |_| context! { value => "index" })?;
            cook.recipe.name = "iota".into();
            Ok(())
        }
        Work::Concat { axis, inputs: [first, second], output } => {
            let [outer, len, inner] = task.spec(output).around(axis);
            map(cook, "concat", output, &[outer, len * inner], |draft| {
                context! {
                    first => draft.read("first", first, "f32"),
                    second => draft.read("second", second, "f32"),
                    first_len => task.spec(first).shape[axis] * inner,
                }
            })
        }
        Work::Gather { table, ids, output } if task.operands[table].access == Access::Weight => {
            gather_weight(cook, table, ids, output)
        }
        Work::Gather { table, ids, output } => {
            let [_, entries, len] = task.spec(table).around(0);
            map(cook, "gather", output, &[task.spec(ids).elements(), len], |draft| {
                context! {
                    table => draft.read("table", table, "u32"),
                    ids => draft.read("ids", ids, "u32"),
                    half => task.spec(table).dtype == DType::F16,
                    entries,
                }
            })
        }
        Work::BlockIds { len, ids, output } => {
            map(cook, "map", output, &task.spec(output).shape, |draft| {
                // Padding wraps to 0, and back again.
                let next = format!("({}[index] + 1u)", draft.read("ids", ids, "u32"));
                let block = format!("{next} / {len}u - 1u");
                context! { value => format!("select(0xffffffffu, {block}, {next} % {len}u == 0u)") }
            })?;
            cook.recipe.name = "block ids".into();
            Ok(())
        }
        Work::BlockMean { len, state, slots, output } => {
            let [_, entries, width] = task.spec(state).around(0);
            map(cook, "block_mean", output, &[task.spec(slots).elements(), width], |draft| {
                context! {
                    state => draft.read("state", state, "u32"),
                    slots => draft.read("slots", slots, "u32"),
                    half => task.spec(state).dtype == DType::F16,
                    entries,
                    len,
                }
            })
        }
        Work::Route { scores, ids, weights } => route(cook, scores, ids, weights),
        Work::Pick { input, ids, output } => {
            map(cook, "pick", output, &task.spec(output).shape, |draft| {
                let (ids, len) = (draft.read("ids", ids, "u32"), task.spec(input).row_len());
                context! { input => draft.read("input", input, "f32"), ids, len }
            })
        }
        Work::Mix { input, weights, ref value, output } => {
            map(cook, "mix", output, &task.spec(output).shape, |draft| {
                context! {
                    input => draft.read("input", input, "f32"),
                    weights => draft.read("weights", weights, "f32"),
                    value => expression::wgsl(value, draft),
                    k => task.spec(weights).row_len(),
                }
            })
        }
        Work::Rotations { ref frequencies, scale, positions, output } => {
            let shape = [task.spec(positions).elements(), frequencies.len()];
            let steps: Vec<_> = frequencies.iter().map(|&radians| fixed_turns(radians)).collect();
            map(cook, "rotations", output, &shape, |draft| {
                let positions = draft.read("positions", positions, "u32");
                context! { positions, steps => Serde(&steps), scale => float(scale) }
            })
        }
        Work::Reduce { kind, axis, input, output } => {
            rows(cook, kind.name(), [input, output], axis, |_| context! {})
        }
        Work::Softmax { input, output } => {
            rows(cook, "softmax", [input, output], last_axis(task.spec(input)), |_| context! {})
        }
        Work::Norm { kind, eps, input, weight, ref value, output } => {
            rows(cook, kind.name(), [input, output], last_axis(task.spec(input)), |draft| {
                context! {
                    weight => draft.read("weight", weight, "f32"),
                    eps => float(eps),
                    value => expression::wgsl(value, draft),
                    strides => task.spec(output).strides(),
                }
            })
        }
        _ => Err(Error::Unsupported(format!("no simple kernel does {work:?}"))),
    }
}

/// A thread for each index of `shape`.
fn map(
    cook: &mut Cook,
    template: &'static str,
    output: OperandId,
    shape: &[usize],
    describe: impl FnOnce(&mut Draft) -> Value,
) -> Result<()> {
    let shape = if shape.is_empty() { &[1] } else { shape };
    let indices = Spec { dtype: DType::F32, shape: shape.to_vec() };
    // A device starts only so many workgroups a second.
    let is_large = indices.elements() > 1 << 17;
    let threads = if is_large { cook.target.max_threads.min(512) } else { THREADS };
    let mut draft = Draft::new(template, threads, shape[0]);
    let output = draft.write("output", output, cook.task.spec(output).dtype.name());
    let values = [describe(&mut draft), context! { output, strides => indices.strides() }];
    cook.recipe.name = template.into();
    let grid = draft.grid_for_threads(indices.elements());
    cook.dispatch(draft, grid, values)
}

/// A team for each run along `axis`.
fn rows(
    cook: &mut Cook,
    op: &str,
    [input, output]: [OperandId; 2],
    axis: usize,
    describe: impl FnOnce(&mut Draft) -> Value,
) -> Result<()> {
    let [outer, len, stride] = cook.task.spec(input).around(axis);
    let team = match stride {
        // Neighbouring runs are neighbours in memory, so threads are better off alone.
        2.. => 1,
        _ if len > 8 * THREADS => 2 * THREADS,
        _ => cook.target.team(len),
    };
    let turns = len.div_ceil(team);
    let batch = if team > THREADS || turns <= 4 { turns.min(10) } else { 1 };
    let mut draft = Draft::new("rows", THREADS.max(team), outer * stride);
    let (input, output) = (draft.read("input", input, "f32"), draft.write("output", output, "f32"));
    let values = [describe(&mut draft), context! { op, input, output, team, len, stride, batch }];
    cook.recipe.name = op.into();
    let grid = draft.grid_for_threads(outer * stride * team);
    cook.dispatch(draft, grid, values)
}

fn gather_weight(
    cook: &mut Cook,
    table: OperandId,
    ids: OperandId,
    output: OperandId,
) -> Result<()> {
    let (spec, rows) = (cook.task.spec(table), cook.task.spec(ids).elements());
    let layout = Layout::new(spec, cook.target)?;
    cook.recipe.name = format!("gather {}", spec.dtype);
    for (slab, entries) in layout.slabs().enumerate() {
        let mut draft = Draft::new("gather_weight", THREADS, rows);
        let values = context! {
            weight => layout.describe(&draft.weight(table, slab)),
            ids => draft.read("ids", ids, "u32"),
            output => draft.write("output", output, "f32"),
            formats => Serde([layout.format]),
            codebooks => draft.codebooks(&[layout.format]),
            groups => layout.groups,
            len => spec.row_len(),
            first_entry => entries.start,
            entries => entries.len(),
        };
        let grid = draft.grid_for_threads(rows * layout.groups);
        cook.dispatch(draft, grid, [values])?;
    }
    Ok(())
}

fn route(
    cook: &mut Cook,
    scores: OperandId,
    ids: OperandId,
    weights: Option<OperandId>,
) -> Result<()> {
    let (rows, experts) = (cook.task.spec(scores).rows(), cook.task.spec(scores).row_len());
    let threads = experts.next_power_of_two().clamp(32, cook.target.max_threads);
    let mut draft = Draft::new("route", threads, rows);
    let values = context! {
        scores => draft.read("scores", scores, "u32"),
        ids => draft.write("ids", ids, "u32"),
        weights => weights.map(|weights| draft.write("weights", weights, "f32")),
        k => cook.task.spec(ids).row_len(),
        experts,
    };
    cook.recipe.name = "route".into();
    cook.dispatch(draft, folded(rows), [values])
}

fn last_axis(spec: &Spec) -> usize {
    spec.shape.len() - 1
}

/// An angle as a 64-bit fraction of a turn, high word first.
fn fixed_turns(radians: f64) -> [u32; 2] {
    let fraction = ((radians / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64;
    [(fraction >> 32) as u32, fraction as u32]
}
