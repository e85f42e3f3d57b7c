use minijinja::{Value, context};
use strata_core::task::{HeadTransform, Heads, Task};
use strata_core::{DType, Result, RopeStyle};

use crate::draft::{Cook, Draft, Pack, float, folded};

const THREADS: usize = 128;
const MANY_ROWS: usize = 32;

pub(crate) fn cook(cook: &mut Cook, work: &Heads) -> Result<()> {
    let task = cook.task;
    let input = task.spec(work.transforms[0].input);
    let (rows, len) = (input.shape[0], input.row_len());
    let has_int8 = work.transforms.iter().any(|lane| task.spec(lane.output).dtype == DType::Int8);
    // With many rows, starting the workgroups takes longer than their work.
    let per_thread = if rows > MANY_ROWS { 8 } else { 2 };
    let team = cook.target.team(len.div_ceil(per_thread)).max(if has_int8 { 8 } else { 1 });
    cook.recipe.name = "heads".into();

    let packs = cook.pack(&Draft::new("heads", THREADS, rows), &work.transforms, |draft, lane| {
        let heads = task.spec(lane.input).rows() / rows;
        (heads.div_ceil(THREADS / team), context! { heads, ..describe(task, lane, draft) })
    });
    for Pack { draft, items: lanes, blocks } in packs {
        cook.dispatch(draft, folded(rows * blocks), [context! { lanes, blocks, team, len }])?;
    }
    Ok(())
}

fn describe(task: &Task, lane: &HeadTransform, draft: &mut Draft) -> Value {
    let output = task.spec(lane.output);
    let [half, int8] = [DType::F16, DType::Int8].map(|dtype| output.dtype == dtype);
    context! {
        input => draft.read("input", lane.input, "f32"),
        norm => lane.norm.map(|norm| context! {
            weight => draft.read("norm", norm.weight, "f32"),
            eps => float(norm.eps),
        }),
        rope => lane.rope.map(|rope| context! {
            rotations => draft.read("rotations", rope.rotations, "f32"),
            pairs => task.spec(rope.rotations).row_len(),
            interleaved => rope.style == RopeStyle::Interleaved,
        }),
        slots => lane.slots.map(|slots| draft.read("slots", slots, "u32")),
        entries => lane.slots.map(|_| output.shape[0]),
        output => draft.write("output", lane.output, if half || int8 { "u32" } else { "f32" }),
        half,
        int8,
    }
}
