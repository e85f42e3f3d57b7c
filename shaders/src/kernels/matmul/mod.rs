//! Matrix products with weights: matvec for a few rows, and GEMM for many.
//!
//! A task is one or more projections of the same input, such as Q, K and V. [`select`] lists the
//! candidates, and picks a kernel for each projection. The projections that get the same kernel and
//! the same [`InputForm`] make one [`MatmulProblem`], and share its dispatches. The kernel's module
//! chooses its tile, [`input`] converts the activations for it, and [`tiles`] binds the weights and
//! the outputs, which is the same for every kernel. [`split`] divides the depth of a small GEMM.

mod gemm;
mod gemm_plain;
mod group;
mod hopper;
mod input;
mod matvec;
mod problem;
mod skinny;
mod split;
mod tiles;

use strata_core::task::{Access, Project, Projection};
use strata_core::{DType, Error, Result};

use self::problem::{InputForm, MatmulProblem, WeightSegment};
use super::matrices::MatrixLayout;
use super::upload;
use crate::builder::{FEW_ROWS, PlanBuilder};
use crate::candidate::{Candidate, need};
use crate::weights::WeightLayout;

/// From this many weights, `gemm_hopper` is quicker than `gemm_skinny` with more than 16 rows.
const LARGE_WEIGHTS: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq)]
enum MatmulKernel {
    GemmSkinny,
    Matvec,
    GemmHopper,
    Gemm(MatrixLayout),
    GemmPlain,
}

/// Selects the kernel for one projection of a task.
fn select(builder: &mut PlanBuilder, work: &Project, own: &Projection) -> Result<MatmulKernel> {
    let task = builder.task;
    let target = builder.target;
    let weight = |projection: &Projection| task.spec(projection.weights[0]);
    let is_f32 = |projection: &Projection| weight(projection).dtype == DType::F32;
    let rows = task.spec(work.projections[0].output).rows();
    let tokens = work.experts.map_or(rows / work.heads.unwrap_or(1), |ids| task.spec(ids).rows());

    let matrices = task.expert_count(work).or(work.heads).unwrap_or(1);
    // Its teams each load all the inputs, which a tiled GEMM shares once there is enough to multiply.
    let weights: usize = work.projections.iter().map(|x| weight(x).elements()).sum();
    let is_large = work.experts.is_some() || (target.warpgroups && weights >= LARGE_WEIGHTS);
    let skinny_rows = skinny::MAX_ROWS >> usize::from(is_large);
    let is_skinny = tokens > FEW_ROWS && rows <= skinny_rows * matrices;
    // Tokens seldom share an expert, so there GEMM starts to pay later.
    let matvec_rows = target.tuning.matvec_rows >> usize::from(work.experts.is_none());
    // A router is deep, and has too few columns to fill the device with a GEMM's tiles.
    let f32_columns: usize =
        work.projections.iter().filter(|x| is_f32(x)).map(|x| weight(x).shape[0]).sum();
    let is_small = is_f32(own)
        && matrices == 1
        && weight(own).row_len() >= 1024
        && rows * f32_columns <= target.tuning.busy_threads / 4;
    let matrix_units = need("matrix units", target.matrices.is_some());
    // An f32 matrix may hold values that f16 cannot, and a router needs the precision.
    let fits_f16 = need("weights that are not f32", !is_f32(own));
    builder.select([
        Candidate {
            name: "gemm_skinny",
            reason: "it streams the weights as matvec does, and multiplies on the matrix units",
            needs: &[
                need("CUDA", target.tuning.ptx),
                need("more than 8 tokens, and few rows for each matrix", is_skinny),
                need("a depth of at least 128", weight(own).row_len() >= 128),
                fits_f16,
            ],
            kernel: Some(MatmulKernel::GemmSkinny),
        },
        Candidate {
            name: "matvec",
            reason: "with few rows the time goes to reading the weights, which it does at full speed",
            needs: &[need("few rows, or a router", tokens <= matvec_rows.max(FEW_ROWS) || is_small)],
            kernel: Some(MatmulKernel::Matvec),
        },
        Candidate {
            name: "gemm_hopper",
            reason: "weights are decoded straight into the registers that the matrix units read",
            needs: &[
                need("Hopper's warpgroup instructions", target.warpgroups),
                matrix_units,
                fits_f16,
            ],
            kernel: Some(MatmulKernel::GemmHopper),
        },
        Candidate {
            name: "gemm",
            reason: "with many rows the time goes to arithmetic, which matrix units do fastest",
            needs: &[matrix_units, fits_f16],
            kernel: MatrixLayout::of(target).map(MatmulKernel::Gemm),
        },
        Candidate {
            name: "gemm_plain",
            reason: "it runs on any device, and a tile of rows shares each decoded weight",
            needs: &[],
            kernel: Some(MatmulKernel::GemmPlain),
        },
    ])
}

impl MatmulKernel {
    /// Returns the form in which this kernel wants the input, for weights of that type.
    fn input_form(self, weights: DType) -> InputForm {
        match self {
            Self::GemmSkinny => InputForm::Interleaved,
            Self::GemmHopper => InputForm::Shuffled,
            Self::Gemm(_) => InputForm::Halves,
            Self::Matvec if weights.is_quantized() => InputForm::BytesPer16,
            Self::GemmPlain if weights.is_quantized() => InputForm::BytesPer32,
            Self::Matvec | Self::GemmPlain => InputForm::Floats,
        }
    }

    /// Adds the kernel's dispatches, and returns its part of the plan's name.
    fn build(self, builder: &mut PlanBuilder, problem: &MatmulProblem) -> Result<&'static str> {
        match self {
            Self::Matvec => matvec::build(builder, problem).map(|()| "matvec"),
            Self::GemmSkinny => skinny::build(builder, problem).map(|()| "skinny gemm"),
            Self::GemmHopper => hopper::build(builder, problem).map(|()| "warpgroup gemm"),
            Self::Gemm(layout) => gemm::build(builder, problem, layout).map(|()| "gemm"),
            Self::GemmPlain => gemm_plain::build(builder, problem).map(|()| "tiled"),
        }
    }
}

/// Selects the kernels for a task's projections, and adds their dispatches.
pub(super) fn build(builder: &mut PlanBuilder, work: &Project) -> Result<()> {
    let task = builder.task;
    let mut problems: Vec<(MatmulKernel, MatmulProblem)> = Vec::new();
    for projection in &work.projections {
        let kernel = select(builder, work, projection)?;
        let form = kernel.input_form(task.spec(projection.weights[0]).dtype);
        let segments = segments(builder, work, projection)?;
        match problems.iter_mut().find(|(other, problem)| *other == kernel && problem.form == form)
        {
            Some((_, problem)) => problem.segments.extend(segments),
            None => problems.push((kernel, MatmulProblem::new(task, work, form, segments))),
        }
    }
    let mut name = Vec::from_iter(work.experts.map(|_| "expert"));
    for (kernel, problem) in &problems {
        name.push(kernel.build(builder, problem)?);
        name.extend(problem.segments.iter().map(|segment| segment.dtype.name()));
        if let Some(rounding) = problem.form.rounding() {
            builder.plan.rounding = rounding;
        }
    }
    name.dedup();
    builder.name(name.join(" "));
    Ok(())
}

/// Returns one segment for each slab of a projection's weights.
fn segments<'a>(
    builder: &mut PlanBuilder,
    work: &Project,
    projection: &'a Projection,
) -> Result<Vec<WeightSegment<'a>>> {
    let task = builder.task;
    let operand = &task.operands[projection.weights[0]];
    let layout = WeightLayout::new(&operand.spec, builder.target)?;
    let weights = match operand.access {
        Access::Weight => projection.weights.clone(),
        _ => vec![repack_computed(builder, &layout, projection.weights[0])?],
    };
    let row_len = task.spec(projection.output).row_len();
    if work.heads.is_some() && layout.slabs().count() > 1 {
        let message = format!("the heads' matrices, {}, are too large to bind", operand.spec);
        return Err(Error::Unsupported(message));
    }
    let segments = layout.slabs().enumerate().map(|(slab, rows)| {
        let (columns, experts) = match work.experts {
            Some(_) => (0..row_len, rows.start / row_len..rows.end / row_len),
            None if work.heads.is_some() => (0..row_len, 0..1),
            None => (rows, 0..1),
        };
        WeightSegment {
            projection,
            weights: weights.clone(),
            dtype: operand.spec.dtype,
            layout: layout.clone(),
            slab,
            columns,
            experts,
        }
    });
    Ok(segments.collect())
}

/// Adds a dispatch that copies a matrix that the graph computes into the layout of a weight.
/// Returns the scratch buffer that holds the copy.
fn repack_computed(
    builder: &mut PlanBuilder,
    layout: &WeightLayout,
    matrix: usize,
) -> Result<usize> {
    let spec = builder.task.spec(matrix);
    if layout.slabs().count() > 1 {
        let message = format!("a computed matrix of {spec} is too large to bind");
        return Err(Error::Unsupported(message));
    }
    let scratch = builder.scratch(layout.bytes(spec.rows()));
    let repack =
        upload::repack(builder.shaders, builder.target, layout, spec.rows(), [matrix, scratch])?;
    builder.plan.dispatches.push(repack);
    Ok(scratch)
}
