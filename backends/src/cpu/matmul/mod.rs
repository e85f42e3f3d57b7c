//! Matrix products. A few rows take dot products straight from the stored weights. More rows
//! share a panel: some rows of the weights, unpacked once so that each has a lane to itself.

pub(super) mod float;
mod formats;
mod quantized;
mod rounded;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use strata_core::task::{Project, Projection, Task};
use strata_core::{DType, Error, Result, Spec};

use super::expression::{ApplyUnary, RUN, Run};
use super::memory::{CACHE_LINE, Operands, Workspace};
use super::pool::Pool;
use super::simd::{Simd, prefetch};
use super::{FEW_ROWS, math};

use rounded::{GROUP, SPAN, Span, Stack, TILE_ROWS};

/// The most rows that share a panel. Their activations should stay in the second-level cache.
const BLOCK_ROWS: usize = 256;
/// Whole tiles of either kind. Part of the next panel is fetched before each such strip of rows.
const STRIP_ROWS: usize = 24;
/// The floats in a panel, which should stay in the first-level cache.
const PANEL_FLOATS: usize = 6144;
/// How far ahead of a dot product its weights are fetched. Hardware stops at each page's end.
const PREFETCH_BYTES: usize = 3072;

/// How many weight rows a panel holds.
pub(super) const fn panel_width<S: Simd>() -> usize {
    2 * S::LANES
}

/// Whole rows of a matrix.
#[derive(Clone, Copy)]
struct Weights<'a> {
    bytes: &'a [u8],
    row_bytes: usize,
}

impl<'a> Weights<'a> {
    fn narrow(self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.row_bytes..rows.end * self.row_bytes], ..self }
    }

    /// Eight rows, for the lanes of a panel. The last row stands in for any past the end.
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
    /// Spans if the task has few rows, and stacks otherwise.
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

    /// The last row stands in for any past the end, so that tiles need no edge.
    #[inline(always)]
    fn spans(self, row: usize) -> &'a [Span] {
        let len = self.depth.div_ceil(SPAN);
        &cast_slice(self.rounded)[(self.first + row.min(self.rows - 1)) * len..][..len]
    }

    /// Those of the tile that starts at `row`.
    #[inline(always)]
    fn stacks(self, row: usize) -> &'a [Stack] {
        let len = self.depth / GROUP;
        &cast_slice(self.rounded)[(self.first + row) / TILE_ROWS * len..][..len]
    }
}

/// The code for one weight type. Results go to rows that are [`RUN`] floats apart.
#[derive(Clone, Copy)]
pub(super) struct Routines {
    /// Whole blocks as floats.
    pub decode: fn(&[u8], &mut [f32]),
    dots: fn(Weights, Activations, &mut [f32]),
    /// How much of the depth a panel holds.
    panel_depth: usize,
    pack: fn(Weights, Range<usize>, &mut [f32]),
    /// Adds a panel's share to the results.
    multiply: fn(&[f32], Activations, Range<usize>, &mut [f32]),
}

pub(super) fn routines<S: Simd>(dtype: DType) -> Result<Routines> {
    Ok(match dtype {
        DType::F32 => float::routines::<S, float::F32>(),
        DType::F16 => float::routines::<S, float::F16>(),
        DType::BF16 => float::routines::<S, float::BF16>(),
        DType::Q4_0 => quantized::routines::<S, formats::Q4_0>(),
        DType::Q8_0 => quantized::routines::<S, formats::Q8_0>(),
        DType::Q4_K => quantized::routines::<S, formats::Q4K>(),
        DType::Q5_K => quantized::routines::<S, formats::Q5K>(),
        DType::Q6_K => quantized::routines::<S, formats::Q6K>(),
        _ => return Err(Error::Unsupported(format!("the CPU has no kernel for {dtype} weights"))),
    })
}

fn weight_types(task: &Task, project: &Project) -> impl Iterator<Item = DType> {
    project.projections.iter().map(|projection| task.spec(projection.weights[0]).dtype)
}

/// Whether the task needs its input as normalized floats, and whether rounded to 8 bits.
fn forms(task: &Task, project: &Project) -> [bool; 2] {
    let has = |quantized| weight_types(task, project).any(|x| x.is_quantized() == quantized);
    [project.norm.is_some() && has(false), has(true)]
}

/// How many rows are rounded together, and into how many bytes.
fn rounding_unit(input: &Spec) -> (usize, usize) {
    match input.rows() {
        ..=FEW_ROWS => (1, input.row_len().div_ceil(SPAN) * size_of::<Span>()),
        _ => (TILE_ROWS, input.row_len() / GROUP * size_of::<Stack>()),
    }
}

/// The kernel's name, its scratch, and whether it rounds activations.
pub(super) fn describe(task: &Task, project: &Project) -> (String, Vec<usize>, bool) {
    let (input, [normed, rounded]) = (task.spec(project.input), forms(task, project));
    let mut types: Vec<_> = weight_types(task, project).map(DType::name).collect();
    types.dedup();
    let kind = if input.rows() <= FEW_ROWS { "matvec" } else { "gemm" };
    let (together, bytes) = rounding_unit(input);
    let rounded_bytes = input.rows().div_ceil(together) * bytes;
    let scratch = [normed.then(|| input.bytes()), rounded.then_some(rounded_bytes)];
    (format!("{kind} {}", types.join("+")), scratch.into_iter().flatten().collect(), rounded)
}

pub(super) fn project<S: Simd>(x: &Operands, pool: &mut Pool, project: &Project) -> Result<()> {
    let routines = weight_types(x.task, project).map(routines::<S>).collect::<Result<Vec<_>>>()?;
    let input = prepare::<S>(x, pool, project);
    let job = Job { x, input, unary: math::unary::<S>, panel_width: panel_width::<S>() };
    job.run(pool, &project.projections, &routines);
    Ok(())
}

/// Normalizes and rounds the input, once for all projections.
fn prepare<'a, S: Simd>(x: &Operands<'a>, pool: &mut Pool, project: &Project) -> Activations<'a> {
    let (spec, input) = (x.spec(project.input), x.floats(project.input));
    let (rows, depth, [normed, rounded]) = (spec.rows(), spec.row_len(), forms(x.task, project));
    let floats = normed.then(|| x.scratch::<f32>(0));
    let rounded = rounded.then(|| x.scratch::<u8>(usize::from(normed)));
    let (together, bytes) = rounding_unit(spec);
    let units = if normed || rounded.is_some() { rows.div_ceil(together) } else { 0 };
    pool.for_rows(units, together * depth, &|unit, workspace| {
        // SAFETY: here and below, each unit is given out once.
        let mut rounded = rounded.map(|all| unsafe { all.part(unit * bytes..(unit + 1) * bytes) });
        for place in 0..together {
            // The last row fills up the last tile.
            let start = (unit * together + place).min(rows - 1) * depth;
            let mut values = &input[start..start + depth];
            if let Some(norm) = project.norm {
                let [own] = workspace.floats([depth]);
                let copy = floats.map_or(own, |all| unsafe { all.part(start..start + depth) });
                copy.copy_from_slice(values);
                math::rms_norm::<S>(copy, x.floats(norm.weight), norm.eps);
                values = copy;
            }
            match (&mut rounded, together) {
                (None, _) => {}
                (Some(to), 1) => rounded::into_spans::<S::Narrow>(values, cast_slice_mut(to)),
                (Some(to), _) => {
                    rounded::into_stacks::<S::Narrow>(values, cast_slice_mut(to), place)
                }
            }
        }
    });
    // SAFETY: the job above was the only one to write them.
    let floats = floats.map_or(input, |all| unsafe { all.written() });
    let rounded = rounded.map_or(&[][..], |all| unsafe { &all.written()[..units * bytes] });
    Activations { floats, rounded, first: 0, rows, depth }
}

struct Job<'a> {
    x: &'a Operands<'a>,
    input: Activations<'a>,
    unary: ApplyUnary,
    panel_width: usize,
}

impl Job<'_> {
    fn run(&self, pool: &mut Pool, projections: &[Projection], routines: &[Routines]) {
        let len = |projection: &Projection| self.x.spec(projection.output).row_len();
        let row_blocks = self.input.rows.div_ceil(BLOCK_ROWS);
        let height = self.input.rows.div_ceil(row_blocks).next_multiple_of(TILE_ROWS);
        let width = self.width(projections.iter().map(len).sum::<usize>() * row_blocks, pool);
        let column_blocks = || {
            let blocks = projections.iter().zip(routines);
            blocks.map(|(projection, routines)| {
                (projection, routines, len(projection).div_ceil(width))
            })
        };
        let per_row_block: usize = column_blocks().map(|(_, _, count)| count).sum();
        pool.run(per_row_block * row_blocks, &|item, workspace| {
            let (first, mut block) = (item / per_row_block * height, item % per_row_block);
            let input =
                Activations { first, rows: height.min(self.input.rows - first), ..self.input };
            for (projection, routines, count) in column_blocks() {
                if block < count {
                    let columns = block * width..len(projection).min((block + 1) * width);
                    return self.block(projection, routines, input, columns, workspace);
                }
                block -= count;
            }
        });
    }

    /// The columns in an item: as many as leave each thread enough items to even out the end.
    fn width(&self, columns: usize, pool: &Pool) -> usize {
        let (step, items) =
            if self.input.rows <= FEW_ROWS { (16, 8) } else { (self.panel_width, 4) };
        (columns / (items * pool.threads()) / step * step).clamp(step, RUN)
    }

    fn block(
        &self,
        projection: &Projection,
        routines: &Routines,
        input: Activations,
        columns: Range<usize>,
        workspace: &mut Workspace,
    ) {
        let len = input.rows.next_multiple_of(TILE_ROWS) * RUN;
        let [first, second, panel] = workspace.floats([len, len, PANEL_FLOATS]);
        for (&weight, results) in projection.weights.iter().zip([&mut *first, &mut *second]) {
            let row_bytes = self.x.spec(weight).dtype.bytes(input.depth);
            let weights =
                Weights { bytes: self.x.bytes(weight), row_bytes }.narrow(columns.clone());
            match self.input.rows {
                ..=FEW_ROWS => (routines.dots)(weights, input, results),
                _ => self.by_panels(routines, weights, input, panel, results),
            }
        }

        let (spec, output) = (self.x.spec(projection.output), self.x.output(projection.output));
        for (row, at) in (input.first..).zip((0..input.rows * RUN).step_by(RUN)) {
            let (operands, unary, shape) = (self.x, self.unary, &spec.shape[..]);
            let products = [&first[at..], &second[at..]];
            let start = row * spec.row_len();
            // SAFETY: these columns of these rows belong to this item alone.
            let out = unsafe { output.part(start + columns.start..start + columns.end) };
            let run =
                Run { operands, unary, shape, row, column: columns.start, expert: 0, products };
            run.evaluate(&projection.value, out);
        }
    }

    fn by_panels(
        &self,
        routines: &Routines,
        weights: Weights,
        input: Activations,
        panel: &mut [f32],
        results: &mut [f32],
    ) {
        let columns = weights.bytes.len() / weights.row_bytes;
        let across = columns.div_ceil(self.panel_width);
        let count = across * input.depth.div_ceil(routines.panel_depth);
        let part = |index: usize| {
            let (column, start) =
                (index % across * self.panel_width, index / across * routines.panel_depth);
            let rows = weights.narrow(column..columns.min(column + self.panel_width));
            (column, rows, start..input.depth.min(start + routines.panel_depth))
        };
        results.fill(0.0);
        for index in 0..count {
            let ((column, rows, depth), (_, next, next_depth)) =
                (part(index), part((index + 1) % count));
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
