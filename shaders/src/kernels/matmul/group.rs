//! The dispatch that sorts the rows of a product of experts into tiles of one expert each.

use serde::Serialize;
use strata_core::Result;

use super::problem::MatmulProblem;
use crate::builder::{BufferName, DispatchBuilder, PlanBuilder};
use crate::template::Template;

#[derive(Serialize)]
struct GroupParams {
    /// The expert of each row.
    ids: BufferName,
    /// The slot of each expert, if the weights hold only some of them.
    slots: Option<BufferName>,
    /// For each tile, its expert and then its rows.
    output: BufferName,
    /// The number of rows in a tile.
    tile_rows: usize,
    /// The number of experts to choose from.
    experts: usize,
    /// The number of experts that the weights hold.
    stack_len: usize,
}

impl Template for GroupParams {
    const PATH: &'static str = "matmul/group";
}

/// Adds the dispatch. Returns the most tiles that there can be, and the buffer that lists them.
pub(super) fn group_by_expert(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    ids: usize,
    tile_rows: usize,
    experts: usize,
) -> Result<(usize, usize)> {
    let &MatmulProblem { task, work, rows, .. } = problem;
    let stack_len = task.spec(work.projections[0].weights[0]).shape[0];
    // Each expert's last tile may be only partly full.
    let tiles = rows / tile_rows + stack_len.min(rows);
    let table = builder.scratch(4 * tiles * (tile_rows + 1));
    let mut dispatch = DispatchBuilder::new(builder.target.max_threads, rows);
    let params = GroupParams {
        ids: dispatch.read("ids", ids, "u32"),
        slots: work.slots.map(|slots| dispatch.read("slots", slots, "u32")),
        output: dispatch.write("tiles", table, "u32"),
        tile_rows,
        experts,
        stack_len,
    };
    builder.dispatch(dispatch, [1; 3], &params).map(|()| (tiles, table))
}
