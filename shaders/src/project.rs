//! Matrix products: matvec for a few rows, and GEMM for many.

use std::ops::Range;

use minijinja::value::Serde;
use minijinja::{Value, context};
use strata_core::task::{Access, Project, Projection};
use strata_core::{Error, Result};

use crate::draft::{Cook, Draft, FEW_ROWS, float, folded};
use crate::{Layout, Target, expression};

/// One projection, or the part of it whose weights are in one slab.
struct Segment<'a> {
    projection: &'a Projection,
    /// The buffers that hold its weights in `layout`.
    weights: Vec<usize>,
    layout: Layout,
    slab: usize,
    columns: Range<usize>,
    form: Form,
}

/// What the input becomes before it meets the weights.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// Rounded to 8 bits, for integer dots with quantized weights.
    Bytes,
    Floats,
    /// f16, for matrix units of that size.
    Halves(usize),
}

/// A kernel with its sizes chosen.
struct Product {
    name: &'static str,
    draft: Draft,
    values: Value,
    tile_rows: usize,
    /// The columns of a workgroup, for a projection with one matrix and with two.
    columns: [usize; 2],
}

pub(crate) fn cook(cook: &mut Cook, work: &Project) -> Result<()> {
    let rows = cook.task.spec(work.input).rows();
    let is_matvec = rows <= cook.target.tuning.matvec_rows.max(FEW_ROWS);
    let mut segments = segments(cook, work, is_matvec)?;
    let mut names = Vec::new();
    while let Some(form) = segments.first().map(|segment| segment.form) {
        let alike: Vec<_> = segments.extract_if(.., |segment| segment.form == form).collect();
        let product = match form {
            _ if is_matvec => matvec(cook, work, &alike)?,
            Form::Halves(size) => gemm(cook, work, &alike, size)?,
            _ => plain_gemm(cook, work, form)?,
        };
        names.push(product.name);
        names.extend(alike.iter().map(|x| cook.task.spec(x.projection.weights[0]).dtype.name()));
        cook.recipe.rounds_to_8_bits |= form == Form::Bytes;
        dispatch(cook, &product, &alike, rows)?;
    }
    names.dedup();
    cook.recipe.name = names.join(" ");
    Ok(())
}

fn segments<'a>(cook: &mut Cook, work: &'a Project, is_matvec: bool) -> Result<Vec<Segment<'a>>> {
    let mut segments = Vec::new();
    for projection in &work.projections {
        let operand = &cook.task.operands[projection.weights[0]];
        let layout = Layout::new(&operand.spec, cook.target)?;
        let mut weights = projection.weights.clone();
        let is_computed = operand.access != Access::Weight;
        if is_computed {
            weights = vec![lay_out(cook, &layout, weights[0])?];
        }
        let form = match cook.target.matrices {
            // A computed matrix may hold values beyond f16.
            Some(size) if !is_matvec && !is_computed => Form::Halves(size),
            _ if operand.spec.dtype.is_quantized() => Form::Bytes,
            _ => Form::Floats,
        };
        segments.extend(layout.slabs().enumerate().map(|(slab, columns)| {
            let (weights, layout) = (weights.clone(), layout.clone());
            Segment { projection, weights, layout, slab, columns, form }
        }));
    }
    Ok(segments)
}

/// Gives a matrix that the graph computes the layout of a weight, in scratch.
fn lay_out(cook: &mut Cook, layout: &Layout, matrix: usize) -> Result<usize> {
    let spec = cook.task.spec(matrix);
    if layout.slabs().count() > 1 {
        return Err(Error::Unsupported(format!(
            "a computed matrix of {spec} is too large to bind"
        )));
    }
    let scratch = cook.scratch(layout.bytes(spec.rows()));
    let repack = cook.shaders.repack_between(layout, spec.rows(), [matrix, scratch])?;
    cook.recipe.dispatches.push(repack);
    Ok(scratch)
}

fn dispatch(cook: &mut Cook, product: &Product, segments: &[Segment], rows: usize) -> Result<()> {
    let task = cook.task;
    let add = |draft: &mut Draft, segment: &Segment, earlier: &[(usize, Value)]| {
        let first_block = earlier.last().map_or(0, |(end, _)| *end);
        let blocks = segment.columns.len().div_ceil(product.columns[segment.weights.len() - 1]);
        let weight = |&buffer: &usize| segment.layout.describe(&draft.weight(buffer, segment.slab));
        let described = context! {
            weights => segment.weights.iter().map(weight).collect::<Vec<_>>(),
            value => expression::wgsl(&segment.projection.value, draft),
            output => draft.write("output", segment.projection.output, "f32"),
            row_len => task.spec(segment.projection.output).row_len(),
            first_column => segment.columns.start,
            columns => segment.columns.len(),
            first_block,
            blocks,
        };
        (first_block + blocks, described)
    };
    let mut formats = Vec::new();
    for segment in segments {
        if !formats.contains(&segment.layout.format) {
            formats.push(segment.layout.format);
        }
    }
    let common = context! {
        formats => Serde(&formats),
        groups => segments[0].layout.groups,
        integer => segments[0].form == Form::Bytes,
    };
    for (draft, described) in cook.pack(&product.draft, segments, add) {
        let (ends, segments): (Vec<_>, Vec<_>) = described.into_iter().unzip();
        let [near, far, _] = folded(ends[ends.len() - 1]);
        let values = [product.values.clone(), common.clone(), context! { segments }];
        cook.dispatch(draft, [rows.div_ceil(product.tile_rows), near, far], values)?;
    }
    Ok(())
}

fn weight_rows(segments: &[Segment]) -> usize {
    segments.iter().map(|segment| segment.columns.len() * segment.weights.len()).sum()
}

/// The values of `lib/inputs.wgsl`.
fn describe_input(cook: &Cook, work: &Project, draft: &mut Draft) -> Value {
    let len = cook.task.spec(work.input).row_len();
    context! {
        input => draft.quads("input", work.input, len),
        norm => work.norm.map(|norm| context! {
            weight => draft.quads("norm", norm.weight, len),
            eps => float(norm.eps),
        }),
    }
}

fn matvec(cook: &Cook, work: &Project, segments: &[Segment]) -> Result<Product> {
    let (target, tuning) = (cook.target, &cook.target.tuning);
    let rows = cook.task.spec(work.input).rows();
    let groups = segments[0].layout.groups;
    let is_integer = segments[0].form == Form::Bytes;
    // Each workgroup rounds the whole input, so a deep one is better shared among more threads.
    let threads = (tuning.matvec_threads << usize::from(groups >= 256)).min(target.max_threads);
    let products = segments.iter().map(|segment| segment.weights.len()).max().unwrap_or(1);

    // These two fix the order of the sums, so they must not depend on the rows.
    let unroll = if is_integer { tuning.matvec_unroll } else { 1 };
    let wanted: usize = 1 << (tuning.busy_threads / weight_rows(segments)).max(1).ilog2();
    let slices = wanted.min(groups.div_ceil(unroll).next_power_of_two()).min(threads / 8);
    let slices = slices.max(8_usize.div_ceil(unroll));

    let step = slices * unroll;
    let bytes_per_group = if is_integer { 56 } else { 136 };
    let most_steps = |tile_rows: usize| {
        let room = (target.workgroup_bytes / tile_rows).saturating_sub(4 * threads * products + 64);
        // Staging is unrolled, and more than this would spill registers.
        (room / bytes_per_group).min((2 * threads / tile_rows).max(step)) / step
    };
    let Some(tile_rows) = (1..=rows.min(FEW_ROWS)).rfind(|&n| most_steps(n) > 0) else {
        return Err(Error::Unsupported("matvec does not fit in workgroup memory".into()));
    };
    let tile_rows = rows.min(FEW_ROWS).div_ceil(rows.min(FEW_ROWS).div_ceil(tile_rows));
    let steps = groups.div_ceil(step);
    let chunk = step * steps.div_ceil(steps.div_ceil(most_steps(tile_rows)));

    let mut draft = Draft::new("matvec", threads, rows);
    let input = describe_input(cook, work, &mut draft);
    let values = context! { tile_rows, slices, unroll, chunk, products, ..input };
    Ok(Product { name: "matvec", draft, values, tile_rows, columns: [threads / slices; 2] })
}

#[derive(Clone, Copy)]
struct Tile {
    teams: [usize; 2],
    fragments: [usize; 2],
    stages: usize,
}

impl Tile {
    /// The largest tile that fits the device and still gives it enough workgroups.
    fn choose(target: &Target, size: usize, rows: usize, weight_rows: usize) -> Self {
        let tuning = &target.tuning;
        let stages = 1 + usize::from(tuning.gemm_double_buffer);
        let mut tile = Self { teams: tuning.gemm_teams, fragments: tuning.gemm_fragments, stages };
        for axis in [0, 0, 1] {
            let [m, n] = tile.extent(size);
            let tiles = rows.div_ceil(m) * weight_rows.div_ceil(n);
            let is_half_empty = axis == 0 && 2 * rows <= m;
            if is_half_empty || tiles < tuning.gemm_tiles {
                tile.halve(axis);
            }
        }
        if tile.bytes(size) > target.workgroup_bytes {
            tile.stages = 1;
        }
        if tile.bytes(size) > target.workgroup_bytes {
            tile = Self { teams: [2, 2], fragments: [2, 2], stages: 1 };
        }
        tile
    }

    fn halve(&mut self, axis: usize) {
        if self.teams[axis] > 2 {
            self.teams[axis] /= 2;
        } else if self.fragments[axis] > 2 {
            self.fragments[axis] /= 2;
        }
    }

    fn extent(&self, size: usize) -> [usize; 2] {
        [0, 1].map(|axis| self.teams[axis] * self.fragments[axis] * size)
    }

    fn threads(&self, target: &Target) -> usize {
        self.teams[0] * self.teams[1] * target.subgroup[1]
    }

    fn bytes(&self, size: usize) -> usize {
        let [m, n] = self.extent(size);
        self.stages * (m + n) * 80 + self.teams[0] * self.teams[1] * 8 * size * size
    }
}

fn gemm(cook: &mut Cook, work: &Project, segments: &[Segment], size: usize) -> Result<Product> {
    let rows = cook.task.spec(work.input).rows();
    let tile = Tile::choose(cook.target, size, rows, weight_rows(segments));
    let [tile_rows, columns] = tile.extent(size);
    let mut draft = Draft::new("gemm", tile.threads(cook.target), rows);
    let values = context! {
        matrices => size,
        teams_m => tile.teams[0],
        teams_n => tile.teams[1],
        fragments_m => tile.fragments[0],
        fragments_n => tile.fragments[1] / 2,
        stages => tile.stages,
        ..prepare(cook, work, Form::Halves(size), &mut draft)?
    };
    Ok(Product { name: "gemm", draft, values, tile_rows, columns: [columns, columns / 2] })
}

fn plain_gemm(cook: &mut Cook, work: &Project, form: Form) -> Result<Product> {
    let mut draft = Draft::new("gemm_plain", 256, cook.task.spec(work.input).rows());
    let values = prepare(cook, work, form, &mut draft)?;
    Ok(Product { name: "tiled", draft, values, tile_rows: 64, columns: [64, 32] })
}

/// Adds the dispatch that converts the input, and binds its results in `reader`.
fn prepare(cook: &mut Cook, work: &Project, form: Form, reader: &mut Draft) -> Result<Value> {
    let input = cook.task.spec(work.input);
    let (rows, groups) = (input.rows(), input.row_len().div_ceil(crate::layout::GROUP));
    let (form, parts) = match form {
        Form::Halves(_) => ("halves", 4),
        Form::Bytes => ("bytes", 4),
        Form::Floats => ("floats", 8),
    };
    let prepared = cook.scratch(rows.next_multiple_of(8) * groups * parts * 16);
    let factors = cook.scratch(4 * rows);
    let mut draft = Draft::new("prepare", (2 * groups).next_power_of_two().clamp(32, 256), rows);
    let names = context! {
        output => draft.write("output", prepared, "vec4<u32>"),
        factors => draft.write("factors", factors, "f32"),
    };
    let input = describe_input(cook, work, &mut draft);
    cook.dispatch(draft, folded(rows), [names, input, context! { form, parts, groups }])?;
    Ok(context! {
        prepared => reader.read("prepared", prepared, "vec4<u32>"),
        factors => reader.read("factors", factors, "f32"),
        parts,
    })
}
