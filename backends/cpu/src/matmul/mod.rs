//! Matrix products, for dense weights and for experts.
//!
//! [`project`] is the way in. It sorts the rows into batches that use the same weights
//! ([`row_batches`]), rounds the activations if the weights are quantized ([`q8`]), and shares
//! blocks of the output among threads.
//!
//! A batch of a few rows takes dot products straight from the stored weights. A larger one shares a
//! packed panel: some rows of the weights, unpacked once so that each has a lane to itself.
//!
//! [`Routines`] holds both kinds of code for one weight type. It comes from [`float`], from
//! [`quantized`] for the block formats in [`formats`], or from [`transposed`] for those in
//! [`codebooks`]. On x86, a few formats have faster dot products in the module `x86`.

mod codebook_lanes;
mod codebooks;
pub(super) mod float;
mod formats;
mod q8;
mod quantized;
mod row_batches;
mod super_blocks;
mod transposed;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use strata_core::task::{Project, Projection, Task};
use strata_core::{DType, Error, Result};

use super::expression::{ApplyUnary, ElementRun, RUN};
use super::math;
use super::memory::{CACHE_LINE, Operands, Workspace};
use super::simd::{Simd, prefetch};
use super::thread_pool::ThreadPool;

use q8::{GROUP, Q8SuperBlock, Q8Tile, SUPER_BLOCK, TILE_ROWS};
use row_batches::{RowBatch, RowBatches};

/// The rows that are multiplied between two prefetches of part of the next panel. It is a whole
/// number of float tiles and of integer tiles.
const STRIP_ROWS: usize = 24;
/// The floats in a panel, which should stay in the first-level cache.
const PANEL_FLOATS: usize = 6144;
/// How far ahead of a dot product its weights are fetched. Hardware stops at each page's end.
const PREFETCH_BYTES: usize = 3072;

/// Returns how many weight rows a panel holds.
pub(super) const fn panel_width<S: Simd>() -> usize {
    2 * S::LANES
}

/// Some whole rows of a weight matrix, as they are stored.
#[derive(Clone, Copy)]
struct WeightRows<'a> {
    bytes: &'a [u8],
    row_bytes: usize,
}

impl<'a> WeightRows<'a> {
    fn narrow(self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.row_bytes..rows.end * self.row_bytes], ..self }
    }

    /// Returns eight rows, for the lanes of a panel. The last row stands in for any past the end.
    fn eight(self, first: usize) -> [&'a [u8]; 8] {
        let start =
            |i: usize| ((first + i) * self.row_bytes).min(self.bytes.len() - self.row_bytes);
        std::array::from_fn(|i| &self.bytes[start(i)..][..self.row_bytes])
    }
}

/// Rows of activations, in whichever of the two forms the weights need.
#[derive(Clone, Copy)]
struct Activations<'a> {
    floats: &'a [f32],
    /// The rows in 8 bits: [`Q8SuperBlock`]s in a batch of few rows, and [`Q8Tile`]s in any other.
    rounded: &'a [u8],
    first: usize,
    rows: usize,
    depth: usize,
}

impl<'a> Activations<'a> {
    #[inline(always)]
    fn floats(self, row: usize) -> &'a [f32] {
        &self.floats[(self.first + row.min(self.rows - 1)) * self.depth..][..self.depth]
    }

    /// Returns the super-blocks of a row. The last row stands in for any past the end, so that
    /// tiles need no edge case.
    #[inline(always)]
    fn super_blocks(self, row: usize) -> &'a [Q8SuperBlock] {
        let len = self.depth.div_ceil(SUPER_BLOCK);
        &cast_slice(self.rounded)[(self.first + row.min(self.rows - 1)) * len..][..len]
    }

    /// Returns the groups of the tile that starts at `row`.
    #[inline(always)]
    fn q8_tiles(self, row: usize) -> &'a [Q8Tile] {
        let start = (self.first + row) * rounded_bytes(self.depth) / size_of::<Q8Tile>();
        &cast_slice(self.rounded)[start..][..self.depth / GROUP]
    }
}

/// A function that takes dot products for a few rows. It is given a panel as scratch, and then the
/// results.
type Dots = fn(WeightRows, Activations, &mut [f32], &mut [f32]);

/// The code for one weight type. Results go to rows that are [`RUN`] floats apart.
#[derive(Clone, Copy)]
pub(super) struct Routines {
    /// Converts whole blocks to floats.
    pub decode: fn(&[u8], &mut [f32]),
    dots: Dots,
    /// How much of the depth a panel holds.
    panel_depth: usize,
    /// Unpacks a range of the depth of some weight rows into a panel.
    pack: fn(WeightRows, Range<usize>, &mut [f32]),
    /// Adds a panel's share to the results.
    multiply: fn(&[f32], Activations, Range<usize>, &mut [f32]),
}

/// Returns the code for a weight type.
pub(super) fn routines<S: Simd>(dtype: DType) -> Result<Routines> {
    let routines = match dtype {
        DType::F32 => float::routines::<S, float::F32>(),
        DType::F16 => float::routines::<S, float::F16>(),
        DType::BF16 => float::routines::<S, float::BF16>(),
        DType::Q4_0 => quantized::routines::<S, formats::Q4_0>(),
        DType::Q4_1 => quantized::routines::<S, formats::Q4_1>(),
        DType::Q5_0 => quantized::routines::<S, formats::Q5_0>(),
        DType::Q5_1 => quantized::routines::<S, formats::Q5_1>(),
        DType::Q8_0 => quantized::routines::<S, formats::Q8_0>(),
        DType::Q2_K => quantized::routines::<S, formats::Q2K>(),
        DType::Q3_K => quantized::routines::<S, formats::Q3K>(),
        DType::Q4_K => quantized::routines::<S, formats::Q4K>(),
        DType::Q5_K => quantized::routines::<S, formats::Q5K>(),
        DType::Q6_K => quantized::routines::<S, formats::Q6K>(),
        DType::IQ4_NL => quantized::routines::<S, formats::Iq4Nl>(),
        DType::IQ4_XS => quantized::routines::<S, formats::Iq4Xs>(),
        DType::MXFP4 => quantized::routines::<S, formats::Mxfp4>(),
        DType::IQ1_S => transposed::routines::<S, codebooks::Iq1S>(),
        DType::IQ1_M => transposed::routines::<S, codebooks::Iq1M>(),
        DType::IQ2_XXS => transposed::routines::<S, codebooks::Iq2Xxs>(),
        DType::IQ2_XS => transposed::routines::<S, codebooks::Iq2Xs>(),
        DType::IQ2_S => transposed::routines::<S, codebooks::Iq2S>(),
        DType::IQ3_XXS => transposed::routines::<S, codebooks::Iq3Xxs>(),
        DType::IQ3_S => transposed::routines::<S, codebooks::Iq3S>(),
        DType::Q2_0 => transposed::routines::<S, formats::Q2_0>(),
        DType::F8_E4M3 => float::routines::<S, float::F8>(),
        DType::NVFP4 => quantized::routines::<S, formats::Nvfp4>(),
        DType::Q4_Z => quantized::routines::<S, formats::Q4Z>(),
        DType::F8_BLOCK => float::f8_block_routines::<S>(),
        _ => return Err(Error::Unsupported(format!("the CPU has no kernel for {dtype} weights"))),
    };
    #[cfg(target_arch = "x86_64")]
    let routines = Routines { dots: x86::dots::<S>(dtype).unwrap_or(routines.dots), ..routines };
    Ok(routines)
}

fn weight_types(task: &Task, project: &Project) -> impl Iterator<Item = DType> {
    project.projections.iter().map(|projection| task.spec(projection.weights[0]).dtype)
}

/// Returns whether the task needs a normalized or reordered copy of its input as floats, and
/// whether it needs one rounded to 8 bits.
fn forms(task: &Task, project: &Project) -> [bool; 2] {
    let has = |quantized| weight_types(task, project).any(|x| x.is_quantized() == quantized);
    let is_reordered = project.experts.is_some() || project.heads.is_some();
    [(project.norm.is_some() || is_reordered) && has(false), has(true)]
}

/// Returns the room for one rounded row. A tile's [`Q8Tile`]s fit in the room of its rows.
#[inline(always)]
fn rounded_bytes(depth: usize) -> usize {
    const { assert!(TILE_ROWS * size_of::<Q8SuperBlock>() == SUPER_BLOCK / GROUP * size_of::<Q8Tile>()) };
    depth.div_ceil(SUPER_BLOCK) * size_of::<Q8SuperBlock>()
}

/// Returns the kernel's name, its scratch, and whether it rounds activations.
pub(super) fn describe(task: &Task, project: &Project) -> (String, Vec<usize>, bool) {
    let depth = task.spec(project.input).row_len();
    let [copied, rounded] = forms(task, project);
    let mut types: Vec<_> = weight_types(task, project).map(DType::name).collect();
    types.dedup();
    let routed = if project.experts.is_some() { "expert " } else { "" };
    let kind = if row_batches::has_few_tokens(task, project) { "matvec" } else { "gemm" };
    let row_bytes = [copied.then_some(4 * depth), rounded.then(|| rounded_bytes(depth))];
    let places = row_batches::most_places(task, project);
    let scratch = row_bytes.into_iter().flatten().map(|bytes| places * bytes).collect();
    (format!("{routed}{kind} {}", types.join("+")), scratch, rounded)
}

/// Runs all the projections of a task.
pub(super) fn project<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    project: &Project,
) -> Result<()> {
    let routines = weight_types(x.task, project).map(routines::<S>).collect::<Result<Vec<_>>>()?;
    let batches = &RowBatches::new(x, project);
    let input = prepare::<S>(x, pool, project, batches);
    let matmul = PreparedMatmul {
        x,
        input,
        batches,
        unary: math::unary::<S>,
        panel_width: panel_width::<S>(),
    };
    matmul.run(pool, &project.projections, &routines);
    Ok(())
}

/// Puts the input's rows in their places, normalized and rounded, once for all projections.
fn prepare<'a, S: Simd>(
    x: &Operands<'a>,
    pool: &mut ThreadPool,
    project: &Project,
    batches: &RowBatches,
) -> Activations<'a> {
    let spec = x.spec(project.input);
    let input = x.floats(project.input);
    let depth = spec.row_len();
    let [copied, rounded] = forms(x.task, project);
    let places = batches.output_rows.len();
    let bytes = rounded_bytes(depth);
    let outputs_per_input = x.spec(project.projections[0].output).rows() / spec.rows();
    let floats = copied.then(|| x.scratch::<f32>(0));
    let rounded = rounded.then(|| x.scratch::<u8>(usize::from(copied)));
    let count = if copied || rounded.is_some() { places } else { 0 };
    pool.for_rows(count, depth, &|first, workspace| {
        let unit = batches.unit_from(first);
        // SAFETY: here and below, each unit is given out once.
        let mut rounded =
            rounded.map(|all| unsafe { all.part(unit.start * bytes..unit.end * bytes) });
        for place in unit.clone() {
            let mut values =
                &input[batches.output_rows[place] / outputs_per_input * depth..][..depth];
            if copied || project.norm.is_some() {
                let [own] = workspace.floats([depth]);
                let start = place * depth;
                let copy = floats.map_or(own, |all| unsafe { all.part(start..start + depth) });
                copy.copy_from_slice(values);
                if let Some(norm) = project.norm {
                    math::rms_norm::<S>(copy, x.floats(norm.weight), norm.eps);
                }
                values = copy;
            }
            match (&mut rounded, unit.len()) {
                (None, _) => {}
                (Some(to), 1) => q8::into_super_blocks::<S::Simd8>(values, cast_slice_mut(to)),
                (Some(to), _) => {
                    q8::into_tiles::<S::Simd8>(values, cast_slice_mut(to), place - first)
                }
            }
        }
    });
    // SAFETY: the loop above was the only one to write them.
    let floats = floats.map_or(input, |all| unsafe { all.written() });
    let rounded = rounded.map_or(&[][..], |all| unsafe { &all.written()[..places * bytes] });
    Activations { floats, rounded, first: 0, rows: places, depth }
}

/// A task whose input is prepared, and whose output is computed block by block.
struct PreparedMatmul<'a> {
    x: &'a Operands<'a>,
    input: Activations<'a>,
    batches: &'a RowBatches,
    unary: ApplyUnary,
    panel_width: usize,
}

impl PreparedMatmul<'_> {
    fn run(&self, pool: &mut ThreadPool, projections: &[Projection], routines: &[Routines]) {
        let len = |projection: &Projection| self.x.spec(projection.output).row_len();
        let batches = &self.batches.list;
        let width = self.width(projections.iter().map(len).sum::<usize>() * batches.len(), pool);
        let column_blocks = || {
            let blocks = projections.iter().zip(routines);
            blocks.map(|(projection, routines)| {
                (projection, routines, len(projection).div_ceil(width))
            })
        };
        let per_batch: usize = column_blocks().map(|(_, _, count)| count).sum();
        pool.run(per_batch * batches.len(), &|item, workspace| {
            let batch = &batches[item / per_batch];
            let mut block = item % per_batch;
            for (projection, routines, count) in column_blocks() {
                if block < count {
                    let columns = block * width..len(projection).min((block + 1) * width);
                    return self.block(projection, routines, batch, columns, workspace);
                }
                block -= count;
            }
        });
    }

    /// Returns the columns in one item of work: as many as leave each thread enough items to even
    /// out the end.
    fn width(&self, columns: usize, pool: &ThreadPool) -> usize {
        let (step, items) = if self.batches.list.iter().all(|batch| batch.is_few) {
            (16, 8)
        } else {
            (self.panel_width, 4)
        };
        (columns / (items * pool.threads()) / step * step).clamp(step, RUN)
    }

    /// Computes some columns of the output for one batch of rows.
    fn block(
        &self,
        projection: &Projection,
        routines: &Routines,
        &RowBatch { first, rows, expert, slot, is_few }: &RowBatch,
        columns: Range<usize>,
        workspace: &mut Workspace,
    ) {
        let input = Activations { first, rows, ..self.input };
        let output_rows = &self.batches.output_rows[first..][..rows];
        let spec = self.x.spec(projection.output);
        let output = self.x.output(projection.output);
        let skipped = slot * spec.row_len();
        let len = input.rows.next_multiple_of(TILE_ROWS) * RUN;
        let [first, second, panel] = workspace.floats([len, len, PANEL_FLOATS]);
        for (&weight, results) in projection.weights.iter().zip([&mut *first, &mut *second]) {
            let row_bytes = self.x.spec(weight).dtype.bytes(input.depth);
            let [from, to] = [columns.start, columns.end].map(|row| (skipped + row) * row_bytes);
            let weights = WeightRows { bytes: self.x.part(weight, from..to), row_bytes };
            match is_few {
                true => (routines.dots)(weights, input, panel, results),
                false => self.by_panels(routines, weights, input, panel, results),
            }
        }

        for (&row, at) in output_rows.iter().zip((0..).step_by(RUN)) {
            let operands = self.x;
            let unary = self.unary;
            let shape = &spec.shape[..];
            let products = [&first[at..], &second[at..]];
            let start = row * spec.row_len();
            // SAFETY: these columns of these rows belong to this item alone.
            let out = unsafe { output.part(start + columns.start..start + columns.end) };
            let run =
                ElementRun { operands, unary, shape, row, column: columns.start, expert, products };
            run.evaluate(&projection.value, out);
        }
    }

    /// Multiplies panel by panel, and prefetches the weights of the next panel meanwhile.
    fn by_panels(
        &self,
        routines: &Routines,
        weights: WeightRows,
        input: Activations,
        panel: &mut [f32],
        results: &mut [f32],
    ) {
        let columns = weights.bytes.len() / weights.row_bytes;
        let across = columns.div_ceil(self.panel_width);
        let count = across * input.depth.div_ceil(routines.panel_depth);
        let part = |index: usize| {
            let column = index % across * self.panel_width;
            let start = index / across * routines.panel_depth;
            let rows = weights.narrow(column..columns.min(column + self.panel_width));
            (column, rows, start..input.depth.min(start + routines.panel_depth))
        };
        results.fill(0.0);
        for index in 0..count {
            let (column, rows, depth) = part(index);
            let (_, next, next_depth) = part((index + 1) % count);
            (routines.pack)(rows, depth.clone(), panel);
            let [from, to] =
                [next_depth.start, next_depth.end].map(|k| k * next.row_bytes / input.depth);
            let mut upcoming = next.bytes.chunks(next.row_bytes).map(|row| &row[from..to]);
            let share = self.panel_width.div_ceil(input.rows.div_ceil(STRIP_ROWS));
            for row in (0..input.rows).step_by(STRIP_ROWS) {
                let lines =
                    upcoming.by_ref().take(share).flat_map(|bytes| bytes.chunks(CACHE_LINE));
                lines.for_each(|line| prefetch(line.as_ptr()));
                let rows = STRIP_ROWS.min(input.rows - row);
                let strip = Activations { first: input.first + row, rows, ..input };
                (routines.multiply)(
                    panel,
                    strip,
                    depth.clone(),
                    &mut results[row * RUN + column..],
                );
            }
        }
    }
}
