//! Matrix products: matvec for a few rows, and GEMM for many.

mod gemm;
mod hopper;
mod matvec;

use std::ops::Range;

use minijinja::value::Serde;
use minijinja::{Value, context};
use strata_core::task::{Access, Project, Projection};
use strata_core::{DType, Error, Result, Rounding};

use crate::draft::{Cook, Draft, FEW_ROWS, float, folded};
use crate::{Layout, expression};

/// The part of a task whose weights all want the input in one form.
struct Job<'a> {
    work: &'a Project,
    form: Form,
    segments: Vec<Segment<'a>>,
    /// Of the output. With experts there is one for each id.
    rows: usize,
    /// How many there are to choose from.
    experts: Option<usize>,
}

/// One projection, or the part of it whose weights are in one slab.
struct Segment<'a> {
    projection: &'a Projection,
    /// The buffers that hold its weights in `layout`.
    weights: Vec<usize>,
    layout: Layout,
    slab: usize,
    columns: Range<usize>,
    experts: Range<usize>,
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
    /// f16, in the order in which `gemm_hopper` decodes its weights.
    Shuffled,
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
    let (task, first) = (cook.task, &work.projections[0]);
    let rows = task.spec(first.output).rows();
    let tokens = work.experts.map_or(rows, |ids| task.spec(ids).rows());
    let experts = task.expert_count(work);
    let is_few = tokens <= cook.target.tuning.matvec_rows.max(FEW_ROWS);
    let is_f32 = |x: &Projection| task.spec(x.weights[0]).dtype == DType::F32;
    // Warpgroups decode each weight once for 64 rows, where matvec does so for every 8.
    let has_better = cook.target.warpgroups && experts.is_none() && tokens > FEW_ROWS;
    let is_matvec = is_few && (!has_better || work.projections.iter().any(is_f32));
    let mut segments = segments(cook, work, is_matvec)?;
    let mut names = Vec::from_iter(experts.map(|_| "expert"));
    while let Some(form) = segments.first().map(|segment| segment.form) {
        let segments = segments.extract_if(.., |segment| segment.form == form).collect();
        let job = Job { work, form, segments, rows, experts };
        let product = match form {
            _ if is_matvec => matvec::choose(cook, &job)?,
            Form::Floats if job.is_like_a_router(cook) => matvec::choose(cook, &job)?,
            Form::Halves(size) => gemm::on_matrices(cook, &job, size)?,
            Form::Shuffled => hopper::choose(cook, &job)?,
            _ => gemm::plain(cook, &job)?,
        };
        names.push(product.name);
        names.extend(job.segments.iter().map(|x| task.spec(x.projection.weights[0]).dtype.name()));
        if form == Form::Bytes {
            cook.recipe.rounding = Rounding::Int8Per16;
        }
        job.dispatch(cook, product)?;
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
        if operand.access != Access::Weight {
            weights = vec![lay_out(cook, &layout, weights[0])?];
        }
        let form = match cook.target.matrices {
            // An f32 matrix may hold values that f16 cannot, and a router needs the precision.
            Some(size) if !is_matvec && operand.spec.dtype != DType::F32 => {
                if cook.target.warpgroups { Form::Shuffled } else { Form::Halves(size) }
            }
            _ if operand.spec.dtype.is_quantized() => Form::Bytes,
            _ => Form::Floats,
        };
        let len = cook.task.spec(projection.output).row_len();
        segments.extend(layout.slabs().enumerate().map(|(slab, rows)| {
            let (columns, experts) = match work.experts {
                Some(_) => (0..len, rows.start / len..rows.end / len),
                None => (rows, 0..1),
            };
            let (weights, layout) = (weights.clone(), layout.clone());
            Segment { projection, weights, layout, slab, columns, experts, form }
        }));
    }
    Ok(segments)
}

/// Gives a matrix that the graph computes the layout of a weight, in scratch.
fn lay_out(cook: &mut Cook, layout: &Layout, matrix: usize) -> Result<usize> {
    let spec = cook.task.spec(matrix);
    if layout.slabs().count() > 1 {
        let message = format!("a computed matrix of {spec} is too large to bind");
        return Err(Error::Unsupported(message));
    }
    let scratch = cook.scratch(layout.bytes(spec.rows()));
    let repack = cook.shaders.repack_between(layout, spec.rows(), [matrix, scratch])?;
    cook.recipe.dispatches.push(repack);
    Ok(scratch)
}

impl Job<'_> {
    fn groups(&self) -> usize {
        self.segments[0].layout.groups
    }

    /// The size of the largest codebook among its formats.
    fn codebook_words(&self) -> usize {
        let places = self.segments.iter().filter_map(|segment| segment.layout.format.codebook);
        places.map(|place| place.words).max().unwrap_or(0)
    }

    /// Those of the first expert, or all if there are no experts.
    fn first_segments(&self) -> impl Iterator<Item = &Segment<'_>> {
        self.segments.iter().filter(|segment| segment.experts.start == 0)
    }

    /// How many rows of weights each row of the output meets.
    fn weight_rows(&self) -> usize {
        self.first_segments().map(|segment| segment.columns.len() * segment.weights.len()).sum()
    }

    /// Matvec reads the weights again for every few rows, which pays only while they stay in cache.
    fn is_like_a_router(&self, cook: &Cook) -> bool {
        self.experts.is_none() && self.weight_rows() <= 512 && self.is_narrow(cook)
    }

    /// Whether it has so few columns that full tiles would leave most of the device idle.
    fn is_narrow(&self, cook: &Cook) -> bool {
        let tiles = self.rows.div_ceil(64) * self.weight_rows().div_ceil(64);
        self.rows > 256 && tiles < cook.target.tuning.gemm_tiles
    }

    /// The values of `lib/inputs.wgsl`.
    fn describe_input(&self, cook: &Cook, draft: &mut Draft) -> Value {
        let len = cook.task.spec(self.work.input).row_len();
        context! {
            input => draft.quads("input", self.work.input, len),
            norm => self.work.norm.map(|norm| context! {
                weight => draft.quads("norm", norm.weight, len),
                eps => float(norm.eps),
            }),
        }
    }

    /// How many tiles there are, and how each finds its expert. Tiles of several rows need the
    /// rows sorted by expert, which takes a dispatch first.
    fn tiles(&self, cook: &mut Cook, product: &mut Product) -> Result<(usize, Option<Value>)> {
        let (rows, tile_rows) = (self.rows, product.tile_rows);
        let (Some(ids), Some(count)) = (self.work.experts, self.experts) else {
            return Ok((rows.div_ceil(tile_rows), None));
        };
        let choices_per_input = rows / cook.task.spec(self.work.input).rows();
        if tile_rows == 1 {
            let ids = product.draft.read("ids", ids, "u32");
            return Ok((rows, Some(context! { ids, tiles => false, count, choices_per_input })));
        }
        let most = rows / tile_rows + count.min(rows);
        let table = cook.scratch(4 * most * (tile_rows + 1));
        let mut draft = Draft::new("group", cook.target.max_threads, rows);
        let (ids, output) = (draft.read("ids", ids, "u32"), draft.write("tiles", table, "u32"));
        cook.dispatch(draft, [1; 3], [context! { ids, output, tile_rows, experts => count }])?;
        let tiles = product.draft.read("tiles", table, "u32");
        Ok((most, Some(context! { tiles, choices_per_input })))
    }

    fn dispatch(&self, cook: &mut Cook, mut product: Product) -> Result<()> {
        let (tiles, experts) = self.tiles(cook, &mut product)?;
        let slot_table = self.work.slots.map(|slots| product.draft.read("slots", slots, "u32"));
        let mut formats = Vec::new();
        for segment in &self.segments {
            if !formats.contains(&segment.layout.format) {
                formats.push(segment.layout.format);
            }
        }
        let common = context! {
            formats => Serde(&formats),
            codebooks => product.draft.codebooks(&formats),
            groups => self.groups(),
            integer => self.form == Form::Bytes,
            tile_rows => product.tile_rows,
            experts,
            slot_table,
            expert_count => self.experts,
            ..product.values
        };
        let task = cook.task;
        let packs = cook.pack(&product.draft, &self.segments, |draft, segment| {
            let weight = |&buffer: &_| segment.layout.describe(&draft.weight(buffer, segment.slab));
            let described = context! {
                weights => segment.weights.iter().map(weight).collect::<Vec<_>>(),
                value => expression::wgsl(&segment.projection.value, draft),
                output => draft.write("output", segment.projection.output, "f32"),
                row_len => task.spec(segment.projection.output).row_len(),
                first_column => segment.columns.start,
                columns => segment.columns.len(),
                experts => vec![segment.experts.start, segment.experts.end],
            };
            (segment.columns.len().div_ceil(product.columns[segment.weights.len() - 1]), described)
        });
        for pack in packs {
            let ([near, far, _], segments) = (folded(pack.blocks), pack.items);
            cook.dispatch(pack.draft, [tiles, near, far], [common.clone(), context! { segments }])?;
        }
        Ok(())
    }
}
