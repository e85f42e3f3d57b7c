//! Estimates of the work in a task, from its shapes alone.

use serde::{Deserialize, Serialize};

use crate::Keys;
use crate::task::{Access, AttentionWork, GemmShape, OperandId, Project, Task, Work};

/// An amount of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// The fewest bytes that must move to or from memory.
    pub bytes: f64,
    /// The floating-point operations. Only matrix products, attention and recurrences count.
    pub flops: f64,
}

impl Cost {
    /// Returns this work's share of the time in which a device either moves the bytes of `limit`
    /// or does its arithmetic.
    pub fn share_of(self, limit: Self) -> f64 {
        self.bytes / limit.bytes + self.flops / limit.flops
    }

    /// Returns `factor` times as much work.
    pub fn times(self, factor: f64) -> Self {
        Self { bytes: self.bytes * factor, flops: self.flops * factor }
    }
}

impl Task {
    /// Returns the task's row count if its [`Self::cost`] depends on that, and otherwise 0.
    pub fn rows(&self) -> usize {
        match &self.work {
            Work::Project(project) => self.spec(project.input).rows(),
            Work::Attention(attend) => self.spec(attend.q).shape[0],
            Work::Heads(heads) => self.spec(heads.transforms[0].input).shape[0],
            Work::TopBlocks(work) => self.spec(work.q).shape[0],
            _ => 0,
        }
    }

    /// Returns the cost in a step of `rows` tokens that follow `depth` others of their sequence.
    pub fn cost(&self, rows: usize, depth: usize) -> Cost {
        self.cost_of_sequences(rows, depth, 1)
    }

    /// Returns the cost when every sequence is at the end of its context, which is the most that a
    /// launch can cost.
    pub fn worst_cost(&self) -> Cost {
        let rows = self.rows();
        let (table, page_size) = match self.work {
            Work::Attention(AttentionWork {
                keys: Keys::Paged { page_size },
                table: Some(table),
                ..
            }) => (table, page_size),
            Work::TopBlocks(work) => (work.table, work.blocks.page_size),
            _ => return self.cost(rows, 0),
        };
        let pages = self.spec(table.pages);
        let depth = pages.row_len().saturating_mul(page_size).saturating_sub(rows);
        self.cost_of_sequences(rows, depth, pages.rows().min(rows))
    }

    /// Returns the cost when the rows are those of several sequences, each at that depth.
    pub fn cost_of_sequences(&self, rows: usize, depth: usize, sequences: usize) -> Cost {
        let bytes = self.operand_bytes(rows);
        // What is read of a KV cache, less the whole of it, which `bytes` includes.
        let unread = |cache: OperandId, entries: f64| {
            let len = self.spec(cache).shape[0] as f64;
            self.bytes(cache) / len * (len - entries * sequences as f64).max(0.0)
        };
        let (unread, flops) = match &self.work {
            Work::Project(project) => self.unread_weights_and_flops(project, rows),
            Work::Attention(attend) => {
                let (keys, pairs) = self.keys_and_pairs(attend, rows, depth);
                let [q, output] = [attend.q, attend.output].map(|x| self.spec(x).strides()[0]);
                let values = if attend.v == attend.k { 0.0 } else { unread(attend.v, keys) };
                (unread(attend.k, keys) + values, 2.0 * (q + output) as f64 * pairs)
            }
            Work::DeltaRule(work) => {
                let key_len = self.spec(work.recurrence.state).shape[2] as f64;
                (0.0, 7.0 * self.spec(work.output).elements() as f64 * key_len)
            }
            Work::SelectiveScan(work) => {
                let state_len = self.spec(work.recurrence.state).shape[3] as f64;
                (0.0, 5.0 * self.spec(work.output).elements() as f64 * state_len)
            }
            Work::TopBlocks(work) => {
                let blocks = (depth.saturating_add(rows) / work.blocks.len) as f64;
                let flops = 2.0 * rows as f64 * blocks * self.spec(work.q).strides()[0] as f64;
                (unread(work.keys, blocks), flops)
            }
            Work::Gemm(work) => {
                let depth = GemmShape::new(self, work).depth as f64;
                (0.0, 2.0 * self.spec(work.output).elements() as f64 * depth)
            }
            Work::BatchAttention(work) => {
                let [q, output] = [work.q, work.output].map(|x| self.spec(x).elements());
                (0.0, 2.0 * (q + output) as f64 * self.spec(work.k).shape[1] as f64)
            }
            Work::BlockMean { output, .. } | Work::Gather { output, .. } => {
                return Cost { bytes: 2.0 * self.bytes(*output), flops: 0.0 };
            }
            _ => (0.0, 0.0),
        };
        Cost { bytes: bytes - unread, flops }
    }

    fn bytes(&self, operand: OperandId) -> f64 {
        self.spec(operand).bytes() as f64
    }

    /// Returns the bytes of all operands. Of state, only the entries that change count.
    fn operand_bytes(&self, rows: usize) -> f64 {
        // One slot of recurrent state is read and written.
        let entries = if self.work.recurrence().is_some() { 2.0 } else { rows as f64 };
        let each = self.operands.iter().enumerate().map(|(id, operand)| match operand.access {
            Access::Update => self.bytes(id) / operand.spec.shape[0] as f64 * entries,
            _ => self.bytes(id),
        });
        each.sum()
    }

    /// Returns the bytes of the experts that no row can choose, and the operations of the products.
    fn unread_weights_and_flops(&self, project: &Project, rows: usize) -> (f64, f64) {
        let weights = project.projections.iter().flat_map(|projection| &projection.weights);
        let stored: f64 = weights.clone().map(|&weight| self.bytes(weight)).sum();
        let elements: f64 = weights.map(|&weight| self.spec(weight).elements() as f64).sum();
        let (choices, experts) = match project.experts {
            None => {
                // Each token may have several rows of the input.
                let input = self.spec(project.input);
                let tokens = input.shape[0].min(input.rows());
                ((input.rows() / tokens * tokens.min(rows)) as f64, 1.0)
            }
            Some(ids) => {
                let choices = self.spec(ids).rows().min(rows) * self.spec(ids).row_len();
                (choices as f64, self.spec(project.projections[0].weights[0]).shape[0] as f64)
            }
        };
        (stored / experts * (experts - choices).max(0.0), 2.0 * choices * elements / experts)
    }

    /// Returns how many keys the rows see between them, and how many pairs of a row and a key.
    fn keys_and_pairs(&self, attend: &AttentionWork, rows: usize, depth: usize) -> (f64, f64) {
        let chosen = attend.selected.map(|x| x.len * self.spec(x.ids).row_len());
        let window = attend.settings.reach().or(chosen).unwrap_or(usize::MAX) as f64;
        let [rows, depth] = [rows as f64, depth as f64];
        if attend.keys == (Keys::Rows { causal: false }) {
            return (rows, rows * rows);
        }
        // Each row sees one key more than the row before, until the window is full.
        let growing = (window - depth).clamp(0.0, rows);
        let pairs = growing * (depth + (growing + 1.0) / 2.0) + (rows - growing) * window;
        ((depth + 1.0).min(window) + rows - 1.0, pairs)
    }
}
