//! The description of a matrix product that every matmul kernel starts from.

use std::ops::Range;

use serde::Serialize;
use strata_core::DType;
use strata_core::task::{Project, Projection, Task};

use crate::target::Target;
use crate::weights::WeightLayout;

/// The projections of a task that one kernel computes from one form of the input.
pub(super) struct MatmulProblem<'a> {
    pub task: &'a Task,
    pub work: &'a Project,
    pub form: InputForm,
    /// The parts of the projections. There is at least one.
    pub segments: Vec<WeightSegment<'a>>,
    /// The number of rows of the output. With experts, each chosen expert of a token is a row.
    pub rows: usize,
    /// The number of heads that have matrices of their own, or else 1. Each head is a row.
    pub heads: usize,
    /// The number of experts to choose from, if the task has experts.
    pub experts: Option<usize>,
}

/// One projection, or the part of it whose weights are in one slab.
pub(super) struct WeightSegment<'a> {
    pub projection: &'a Projection,
    /// The buffers of its matrices. A gated projection has two.
    pub weights: Vec<usize>,
    pub dtype: DType,
    pub layout: WeightLayout,
    pub slab: usize,
    /// The columns of the output that it computes.
    pub columns: Range<usize>,
    /// The experts in the slab, or `0..1` if the task has none.
    pub experts: Range<usize>,
}

/// What the input is converted to before it is multiplied with the weights.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum InputForm {
    /// Rounded to 8 bits, for integer dot products with quantized weights.
    Bytes,
    /// Left as f32.
    Floats,
    /// Rounded to f16, for matrix units.
    Halves,
    /// Rounded to f16, in the order in which `gemm_hopper` decodes its weights.
    Shuffled,
}

impl<'a> MatmulProblem<'a> {
    pub fn new(
        task: &'a Task,
        work: &'a Project,
        form: InputForm,
        segments: Vec<WeightSegment<'a>>,
    ) -> Self {
        let rows = task.spec(work.projections[0].output).rows();
        let heads = work.heads.unwrap_or(1);
        Self { task, work, form, segments, rows, heads, experts: task.expert_count(work) }
    }

    /// Returns the depth of the product, in groups of 32 weights.
    pub fn groups(&self) -> usize {
        self.segments[0].layout.groups
    }

    /// Returns the size of the largest codebook among the weights' formats, or 0 if none has one.
    pub fn codebook_words(&self) -> usize {
        let codebooks = self.segments.iter().filter_map(|segment| segment.layout.format.codebook);
        codebooks.map(|codebook| codebook.words).max().unwrap_or(0)
    }

    /// Returns the segments that one row of the output needs: those of the first expert, or all of
    /// them if there are no experts.
    pub fn segments_per_row(&self) -> impl Iterator<Item = &WeightSegment<'_>> {
        self.segments.iter().filter(|segment| segment.experts.start == 0)
    }

    /// Returns how many rows of weights each row of the input is multiplied with.
    pub fn weight_rows(&self) -> usize {
        self.segments_per_row().map(|segment| segment.columns.len() * segment.weights.len()).sum()
    }

    /// Returns how many rows share their weights, as an estimate to size a tile by. Experts get
    /// uneven shares, and a tile that just fits the mean would often need a second, so it is doubled.
    pub fn rows_per_matrix(&self) -> usize {
        self.experts.map_or(self.rows / self.heads, |experts| 2 * self.rows / experts)
    }

    /// Returns about how many workgroups there are with tiles of that many rows and weight rows.
    pub fn tile_count(&self, [rows, weight_rows]: [usize; 2]) -> usize {
        let along_rows = self.rows.div_ceil(rows).max(self.experts.unwrap_or(self.heads));
        along_rows * self.weight_rows().div_ceil(weight_rows)
    }
}

/// Returns whether a product has many rows, but so few columns that tiles of 64 by 64 would leave
/// most of the device idle.
pub(super) fn is_narrow(target: &Target, rows: usize, weight_rows: usize) -> bool {
    rows > 256 && rows.div_ceil(64) * weight_rows.div_ceil(64) < target.tuning.gemm_tiles
}
