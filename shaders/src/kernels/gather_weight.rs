//! Looking up rows of a weight, such as token embeddings, and decoding them to f32.

use serde::Serialize;
use strata_core::Result;
use strata_core::task::OperandId;

use super::formats::{FormatsParams, WeightParams};
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder};
use crate::template::Template;
use crate::weights::WeightLayout;

const THREADS: usize = 128;

#[derive(Serialize)]
struct GatherWeightParams {
    /// The slab that this dispatch reads.
    weight: WeightParams,
    /// The row of the weight for each row of the output.
    ids: BufferName,
    /// The decoded rows.
    output: BufferName,
    /// The weight's format.
    #[serde(flatten)]
    formats: FormatsParams,
    /// The number of groups in a row. Each has its own thread.
    groups: usize,
    /// The number of elements in a row.
    len: usize,
    /// The first row of the weight that is in the slab.
    first_entry: usize,
    /// The number of rows in the slab.
    entries: usize,
}

impl Template for GatherWeightParams {
    const PATH: &'static str = "weights/gather_weight";
}

/// Adds one dispatch for each slab of `table`.
pub(super) fn build(
    builder: &mut PlanBuilder,
    table: OperandId,
    ids: OperandId,
    output: OperandId,
) -> Result<()> {
    let spec = builder.task.spec(table);
    let rows = builder.task.spec(ids).elements();
    let layout = WeightLayout::new(spec, builder.target)?;
    builder.name(format!("gather {}", spec.dtype));
    for (slab, entries) in layout.slabs().enumerate() {
        let mut dispatch = DispatchBuilder::new(THREADS, rows);
        let params = GatherWeightParams {
            weight: WeightParams::bind(&mut dispatch, &layout, table, slab),
            ids: dispatch.read("ids", ids, "u32"),
            output: dispatch.write("output", output, "f32"),
            formats: FormatsParams::bind(&mut dispatch, [layout.format]),
            groups: layout.groups,
            len: spec.row_len(),
            first_entry: entries.start,
            entries: entries.len(),
        };
        let grid = dispatch.grid_for_threads(rows * layout.groups);
        builder.dispatch(dispatch, grid, &params)?;
    }
    Ok(())
}
