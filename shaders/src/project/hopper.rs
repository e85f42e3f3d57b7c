use minijinja::context;
use strata_core::{DType, Result};

use super::{Job, Product, Segment, gemm};
use crate::draft::{Cook, Draft};

/// The side of the blocks that a team multiplies.
const BLOCK: usize = 64;
/// Groups of depth in one step.
const STEP: usize = 4;

pub(super) fn choose(cook: &mut Cook, job: &Job) -> Result<Product> {
    let enough = cook.target.tuning.gemm_tiles;
    // Experts get uneven shares, and the empty pieces of a tile cost nothing.
    let rows = job.experts.map_or(job.rows, |experts| 2 * job.rows / experts);
    let tiles = |pieces: usize, teams: usize| {
        let along_rows = job.rows.div_ceil(BLOCK * pieces).max(job.experts.unwrap_or(1));
        along_rows * job.weight_rows().div_ceil(BLOCK * teams)
    };
    let fills = |&pieces: &usize| BLOCK * pieces < 2 * rows && tiles(pieces, 2) >= enough;
    let pieces = [4, 2].into_iter().find(fills).unwrap_or(1);
    // Its table and its scales together need more registers than four teams would each get.
    let is_iq4_xs = |x: &Segment| cook.task.spec(x.projection.weights[0]).dtype == DType::IQ4_XS;
    let most_teams = if job.segments.iter().any(is_iq4_xs) { 2 } else { 4 };
    let (teams, slices) = if pieces > 1 || tiles(1, 2) >= 2 * enough {
        (2, 1)
    } else {
        (1, job.groups().div_ceil(2 * STEP).next_power_of_two().min(most_teams))
    };
    // Few rows make short steps, so weights are loaded further ahead, if registers hold them.
    let is_compact =
        job.segments.iter().all(|segment| segment.layout.row_bytes < 48 * job.groups());
    let ahead = if pieces == 1 && is_compact { 2 } else { 1 };
    let steps = job.groups().div_ceil(STEP * slices).next_multiple_of(ahead);
    let resident = if pieces <= 2 && slices <= 2 && is_compact { most_teams / 2 } else { 1 };

    let mut draft = Draft::new("gemm_hopper", 128 * teams * slices, job.rows);
    let prepared = gemm::prepare(cook, job, &mut draft, STEP * slices * steps)?;
    let values = context! { pieces, teams, slices, ahead, steps, resident, ..prepared };
    let columns = [BLOCK * teams, BLOCK * teams / 2];
    Ok(Product { name: "warpgroup gemm", draft, values, tile_rows: BLOCK * pieces, columns })
}
