//! The sorting of a product's rows into batches that use the same weights.

use std::ops::Range;

use strata_core::PADDING;
use strata_core::task::{Project, Task};

use super::q8::TILE_ROWS;
use crate::FEW_ROWS;
use crate::memory::Operands;

/// The most rows that share a panel. Their activations should stay in the second-level cache.
const MAX_ROWS: usize = 256;

/// The rows of the output, sorted by expert and cut into batches. Each row has a place in the
/// scratch.
#[derive(Default)]
pub(super) struct RowBatches {
    pub list: Vec<RowBatch>,
    /// The output row for each place. A batch's last row repeats to fill up its last tile.
    pub output_rows: Vec<usize>,
}

/// Rows that are multiplied together, by the weights of one expert.
pub(super) struct RowBatch {
    /// The place of its first row.
    pub first: usize,
    pub rows: usize,
    /// The expert, or 0 where there are none.
    pub expert: usize,
    /// The place of its weights in their stack.
    pub slot: usize,
    /// Whether it takes dot products, and not panels.
    pub is_few: bool,
}

/// Returns whether the step has so few tokens that every batch takes dot products. A row's bits
/// then do not depend on the other rows.
pub(super) fn has_few_tokens(task: &Task, project: &Project) -> bool {
    task.spec(project.experts.unwrap_or(project.input)).rows() / project.heads.unwrap_or(1)
        <= FEW_ROWS
}

/// Returns the most places that a task's batches can take, with their padding.
pub(super) fn most_places(task: &Task, project: &Project) -> usize {
    task.spec(project.projections[0].output).rows() + experts(task, project) * (TILE_ROWS - 1)
}

/// Returns the number of matrices. Heads are treated as experts that the rows take in turn.
fn experts(task: &Task, project: &Project) -> usize {
    task.expert_count(project).or(project.heads).unwrap_or(1)
}

impl RowBatches {
    pub fn new(x: &Operands, project: &Project) -> Self {
        let ids = project.experts.map(|ids| x.ids(ids));
        let last = experts(x.task, project) - 1;
        let expert =
            |row: &usize| ids.map_or(row % (last + 1), |ids| (ids[*row] as usize).min(last));
        let mut rows = Vec::from_iter(0..x.spec(project.projections[0].output).rows());
        let slot =
            |expert: usize| project.slots.map_or(expert as u32, |table| x.ids(table)[expert]);
        rows.retain(|row| slot(expert(row)) != PADDING);
        rows.sort_by_key(expert);
        let mut batches = Self::default();
        let few_tokens = has_few_tokens(x.task, project);
        for run in rows.chunk_by(|a, b| expert(a) == expert(b)) {
            let expert = expert(&run[0]);
            batches.add(run, [expert, slot(expert) as usize], few_tokens || run.len() <= FEW_ROWS);
        }
        batches
    }

    /// Adds the rows of one expert, in even batches.
    fn add(&mut self, run: &[usize], [expert, slot]: [usize; 2], is_few: bool) {
        let height = run.len().div_ceil(run.len().div_ceil(MAX_ROWS)).next_multiple_of(TILE_ROWS);
        for rows in run.chunks(height) {
            let batch =
                RowBatch { first: self.output_rows.len(), rows: rows.len(), expert, slot, is_few };
            let end = batch.first + batch.rows.next_multiple_of(batch.unit());
            self.output_rows.extend(rows);
            self.output_rows.resize(end, rows[batch.rows - 1]);
            self.list.push(batch);
        }
    }

    /// Returns the places that are rounded together, if they start at `place`, and otherwise none.
    pub fn unit_from(&self, place: usize) -> Range<usize> {
        let batch = &self.list[self.list.partition_point(|batch| batch.first <= place) - 1];
        let is_start = (place - batch.first).is_multiple_of(batch.unit());
        place..place + if is_start { batch.unit() } else { 0 }
    }
}

impl RowBatch {
    /// Returns how many rows are rounded together.
    fn unit(&self) -> usize {
        if self.is_few { 1 } else { TILE_ROWS }
    }
}
