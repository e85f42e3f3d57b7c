//! The description of a matrix product that every matmul kernel starts from.

use std::ops::Range;

use serde::Serialize;
use strata_core::task::{Project, Projection, Task};
use strata_core::{DType, Rounding};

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
    /// Rounded to 8 bits with a scale for each 16, for integer dot products with quantized weights.
    BytesPer16,
    /// The same with a scale for each 32, which halves the float arithmetic beside those products.
    BytesPer32,
    /// Left as f32.
    Floats,
    /// Rounded to f16, for matrix units.
    Halves,
    /// Rounded to f16, in the order in which `gemm_skinny` decodes its weights.
    Interleaved,
    /// Rounded to f16, in the order in which `gemm_hopper` decodes its weights.
    Shuffled,
}

impl InputForm {
    /// Returns the size of a group that `prepare` has converted, in 16-byte units.
    pub fn group_quads(self) -> usize {
        match self {
            Self::BytesPer16 | Self::BytesPer32 => 3,
            Self::Floats => 8,
            Self::Halves | Self::Interleaved | Self::Shuffled => 4,
        }
    }

    /// Returns the rounding that the reference must apply too, if there is one.
    pub fn rounding(self) -> Option<Rounding> {
        match self {
            Self::BytesPer16 => Some(Rounding::Int8Per16),
            Self::BytesPer32 => Some(Rounding::Int8Per32),
            _ => None,
        }
    }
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

    /// Returns whether every segment's part of a row of the output is whole, aligned quads.
    pub fn has_whole_quads(&self) -> bool {
        self.segments.iter().all(|segment| {
            let row_len = self.task.spec(segment.projection.output).row_len();
            [row_len, segment.columns.start, segment.columns.end].iter().all(|x| x % 4 == 0)
        })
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
