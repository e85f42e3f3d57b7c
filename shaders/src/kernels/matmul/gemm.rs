//! GEMM on the matrix units, through WGSL's cooperative matrices.

use serde::Serialize;
use strata_core::Result;

use super::input::{self, PreparedParams};
use super::problem::MatmulProblem;
use super::split;
use super::tiles::OutputTile;
use crate::builder::{DispatchBuilder, PlanBuilder};
use crate::kernels::matrices::MatrixLayout;
use crate::target::Target;
use crate::template::Template;

#[derive(Serialize)]
struct GemmParams {
    /// The converted input.
    #[serde(flatten)]
    input: PreparedParams,
    /// The words of workgroup memory for a codebook, or 0 to read it from the device's buffer.
    codebook_words: usize,
    /// The size of the matrices, and how they are staged.
    #[serde(flatten)]
    layout: MatrixLayout,
    /// The number of subgroups along the tile's rows.
    teams_m: usize,
    /// The number of subgroups along its columns.
    teams_n: usize,
    /// The number of matrices that a subgroup has along the rows.
    fragments_m: usize,
    /// The number of matrices that it has along the columns, in each half of the tile.
    fragments_n: usize,
    /// The number of steps that workgroup memory holds: 2 with double buffering, or else 1.
    stages: usize,
}

impl Template for GemmParams {
    const PATH: &'static str = "matmul/gemm";
}

pub(super) fn build(
    builder: &mut PlanBuilder,
    problem: &MatmulProblem,
    layout: MatrixLayout,
) -> Result<()> {
    let target = builder.target;
    let tile = GemmTile::new(target, problem, layout);
    let [teams_m, teams_n] = tile.teams;
    let codebook_fits = tile.bytes() + 4 * problem.codebook_words() <= target.workgroup_bytes;
    let mut dispatch = DispatchBuilder::new(teams_m * teams_n * target.subgroup[1], problem.rows);
    let params = GemmParams {
        input: input::prepare(builder, problem, &mut dispatch, problem.groups())?,
        codebook_words: if codebook_fits { problem.codebook_words() } else { 0 },
        layout,
        teams_m,
        teams_n,
        fragments_m: tile.fragments[0],
        fragments_n: tile.fragments[1] / 2,
        stages: tile.stages,
    };
    let [rows, weight_rows] = tile.extent();
    let tile = OutputTile {
        in_quads: problem.has_whole_quads(),
        ..OutputTile::of_gemm(rows, weight_rows)
    };
    split::dispatch(builder, problem, dispatch, split::fill(target, problem, tile), &params)
}

/// The sizes of one workgroup's work. Each array has the rows first, then the columns.
struct GemmTile {
    layout: MatrixLayout,
    /// The number of subgroups.
    teams: [usize; 2],
    /// The number of matrices of each subgroup.
    fragments: [usize; 2],
    stages: usize,
}

impl GemmTile {
    /// Returns the largest tile that fits the device, and that the rows fill more than half.
    fn new(target: &Target, problem: &MatmulProblem, layout: MatrixLayout) -> Self {
        let tuning = &target.tuning;
        let mut tile = Self {
            layout,
            teams: tuning.gemm_teams,
            fragments: tuning.gemm_fragments,
            stages: 1 + usize::from(tuning.gemm_double_buffer),
        };
        while 2 * problem.rows_per_matrix() <= tile.extent()[0] && tile.halve_rows() {}
        // Lookups in a codebook wait less among the many workgroups of a smaller tile.
        if problem.experts.is_some() && problem.codebook_words() > 0 && tile.extent()[0] > 64 {
            tile.halve_rows();
        }
        // A second workgroup on the same core hides more waiting than a second stage does.
        if 2 * tile.bytes() > target.workgroup_bytes {
            tile.stages = 1;
        }
        if tile.bytes() > target.workgroup_bytes {
            tile.teams = [2, 2];
            tile.fragments = [2, 2];
        }
        tile
    }

    /// Halves the tile's rows, and returns whether it was not already at its smallest.
    fn halve_rows(&mut self) -> bool {
        if self.teams[0] > 2 {
            self.teams[0] /= 2;
        } else if self.fragments[0] > 1 {
            self.fragments[0] /= 2;
        } else {
            return false;
        }
        true
    }

    /// Returns the number of rows of the input and of the weights in the tile.
    fn extent(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.teams[axis] * self.fragments[axis] * self.layout.size)
    }

    /// Returns the workgroup memory that the tile needs, for staged operands and for results.
    fn bytes(&self) -> usize {
        let [m, n] = self.extent();
        let results = self.teams[0] * self.teams[1] * 4 * self.layout.size.pow(2);
        self.layout.staged_bytes(self.stages * (m + n), 32) + results
    }
}
