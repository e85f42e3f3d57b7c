use minijinja::context;
use strata_core::Result;
use strata_core::task::OperandId;

use crate::draft::{Cook, Draft, folded};

const SEGMENT: usize = 16;

pub(crate) fn cook(
    cook: &mut Cook,
    vocabulary: usize,
    [logits, settings, output]: [OperandId; 3],
) -> Result<()> {
    let (rows, row_len) = (cook.task.spec(logits).rows(), cook.task.spec(logits).row_len());
    let segments = vocabulary.div_ceil(SEGMENT);
    let bests = cook.scratch(8 * rows * segments);
    let shape = context! { vocabulary, segments, row_len };
    cook.recipe.name = "sample".into();

    let mut scan = Draft::new("sample_scan", 128, rows);
    let names = context! {
        logits => scan.read("logits", logits, "u32"),
        bests => scan.write("bests", bests, "vec2<u32>"),
    };
    let grid = scan.grid_for_threads(rows * segments);
    cook.dispatch(scan, grid, [names, shape.clone()])?;

    let threads = segments.next_power_of_two().clamp(256, cook.target.max_threads);
    let mut pick = Draft::new("sample", threads, rows);
    let names = context! {
        logits => pick.read("logits", logits, "u32"),
        settings => pick.read("settings", settings, "vec4<u32>"),
        bests => pick.read("bests", bests, "vec2<u32>"),
        output => pick.write("output", output, "u32"),
    };
    cook.dispatch(pick, folded(rows), [names, shape])
}
