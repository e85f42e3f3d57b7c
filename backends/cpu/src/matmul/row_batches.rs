//! Which rows of a product meet the same weights.

use std::ops::Range;

use strata_core::PADDING;
use strata_core::task::{Project, Task};

use super::q8::TILE_ROWS;
use crate::FEW_ROWS;
use crate::memory::Operands;

/// The most rows that share a panel. Their activations should stay in the second-level cache.
const MAX_ROWS: usize = 256;

/// The rows of the output, sorted by expert and cut into bands. Each has a place in the scratch.
#[derive(Default)]
pub(super) struct Bands {
    pub list: Vec<Band>,
    /// For each place. A band's last row repeats to fill up its last tile.
    pub output_rows: Vec<usize>,
}

pub(super) struct Band {
    /// The place of its first row.
    pub first: usize,
    pub rows: usize,
    /// 0 where there are no experts.
    pub expert: usize,
    /// The place of its weights in their stack.
    pub slot: usize,
    /// Whether it takes dot products, and not panels.
    pub is_few: bool,
}

/// Then every band takes dot products, so that a row's bits do not depend on the other rows.
pub(super) fn has_few_tokens(task: &Task, project: &Project) -> bool {
    task.spec(project.experts.unwrap_or(project.input)).rows() <= FEW_ROWS
}

pub(super) fn most_places(task: &Task, project: &Project) -> usize {
    task.spec(project.projections[0].output).rows() + experts(task, project) * (TILE_ROWS - 1)
}

fn experts(task: &Task, project: &Project) -> usize {
    task.expert_count(project).unwrap_or(1)
}

impl Bands {
    pub fn new(x: &Operands, project: &Project) -> Self {
        let (ids, last) = (project.experts.map(|ids| x.ids(ids)), experts(x.task, project) - 1);
        let expert = |row: &usize| ids.map_or(0, |ids| (ids[*row] as usize).min(last));
        let mut rows = Vec::from_iter(0..x.spec(project.projections[0].output).rows());
        let slot =
            |expert: usize| project.slots.map_or(expert as u32, |table| x.ids(table)[expert]);
        rows.retain(|row| slot(expert(row)) != PADDING);
        rows.sort_by_key(expert);
        let (mut bands, few_tokens) = (Self::default(), has_few_tokens(x.task, project));
        for run in rows.chunk_by(|a, b| expert(a) == expert(b)) {
            let expert = expert(&run[0]);
            bands.add(run, [expert, slot(expert) as usize], few_tokens || run.len() <= FEW_ROWS);
        }
        bands
    }

    /// Adds the rows of one expert, in even bands.
    fn add(&mut self, run: &[usize], [expert, slot]: [usize; 2], is_few: bool) {
        let height = run.len().div_ceil(run.len().div_ceil(MAX_ROWS)).next_multiple_of(TILE_ROWS);
        for rows in run.chunks(height) {
            let band =
                Band { first: self.output_rows.len(), rows: rows.len(), expert, slot, is_few };
            let end = band.first + band.rows.next_multiple_of(band.unit());
            self.output_rows.extend(rows);
            self.output_rows.resize(end, rows[band.rows - 1]);
            self.list.push(band);
        }
    }

    /// The places that are rounded together, if they start at `place`. Otherwise none.
    pub fn unit_from(&self, place: usize) -> Range<usize> {
        let band = &self.list[self.list.partition_point(|band| band.first <= place) - 1];
        let is_start = (place - band.first).is_multiple_of(band.unit());
        place..place + if is_start { band.unit() } else { 0 }
    }
}

impl Band {
    fn unit(&self) -> usize {
        if self.is_few { 1 } else { TILE_ROWS }
    }
}
