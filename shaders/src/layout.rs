//! How a weight lies on a device.

use std::ops::Range;

use minijinja::value::Serde;
use minijinja::{Value, context};
use serde::Serialize;
use strata_core::{DType, Error, Result, Spec, Tensor};

use crate::Target;
use crate::codebooks::Place;

/// Weights are read in groups of this many.
pub(crate) const GROUP: usize = 32;

/// A matrix in tiles of 8 rows. A tile is a few planes, one for each field of the block format,
/// and in a plane the entries of its 8 rows for the same groups lie side by side. So every load
/// is aligned, and both a row of threads and a column of threads read whole cache lines.
///
/// A matrix larger than a binding is cut into slabs of whole rows, and a stack of experts into
/// slabs of whole experts.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) format: Format,
    pub(crate) groups: usize,
    /// The size of a row in the file.
    pub row_bytes: usize,
    rows: usize,
    slab_rows: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Format {
    name: &'static str,
    /// Its template in `wgsl/formats`.
    file: &'static str,
    planes: &'static [Plane],
    quantized: bool,
    /// Whether its decoded bytes are signed, and so need no shift.
    signed: bool,
    pub codebook: Option<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Plane {
    /// The size of an entry: 1 or 4.
    words: usize,
    /// How many groups one entry serves.
    groups: usize,
}

impl Format {
    fn of(dtype: DType) -> Result<Self> {
        const fn quad(groups: usize) -> Plane {
            Plane { words: 4, groups }
        }
        const fn word(groups: usize) -> Plane {
            Plane { words: 1, groups }
        }
        let (file, planes): (_, &[Plane]) = match dtype {
            DType::F32 => ("float.wgsl", const { &[quad(1); 8] }),
            DType::F16 | DType::BF16 => ("float.wgsl", const { &[quad(1); 4] }),
            DType::Q4_0 => ("q4_q5.wgsl", const { &[quad(1), word(2)] }),
            DType::Q4_1 => ("q4_q5.wgsl", const { &[quad(1), word(1)] }),
            DType::Q5_0 => ("q4_q5.wgsl", const { &[quad(1), word(2), word(1)] }),
            DType::Q5_1 => ("q4_q5.wgsl", const { &[quad(1), word(1), word(1)] }),
            DType::Q8_0 => ("q8_0.wgsl", const { &[quad(1), quad(1), word(2)] }),
            DType::Q2_K => ("q2_k.wgsl", const { &[quad(2), word(2), word(8)] }),
            DType::Q3_K => ("q3_k.wgsl", const { &[quad(2), word(1), word(2), word(16)] }),
            DType::Q4_K => ("q4_k_q5_k.wgsl", const { &[quad(1), quad(8)] }),
            DType::Q5_K => ("q4_k_q5_k.wgsl", const { &[quad(1), quad(8), word(1)] }),
            DType::Q6_K => ("q6_k.wgsl", const { &[quad(1), quad(2), word(2), word(16)] }),
            DType::IQ4_NL => ("iq4.wgsl", const { &[quad(1), word(2)] }),
            DType::IQ4_XS => ("iq4.wgsl", const { &[quad(1), word(8), word(8)] }),
            DType::MXFP4 => ("mxfp4.wgsl", const { &[quad(1), word(4)] }),
            DType::IQ1_S => ("iq1.wgsl", const { &[word(1), word(2), word(16)] }),
            DType::IQ1_M => ("iq1.wgsl", const { &[word(1), word(2), word(8), word(8)] }),
            DType::IQ2_XXS => ("iq2.wgsl", const { &[word(1), word(1), word(16)] }),
            DType::IQ2_XS => ("iq2.wgsl", const { &[word(1), word(1), word(16), word(4)] }),
            DType::IQ2_S => ("iq2.wgsl", const { &[word(1), word(1), word(16), word(2)] }),
            DType::IQ3_XXS => ("iq3.wgsl", const { &[quad(2), word(1), word(16)] }),
            DType::IQ3_S => ("iq3.wgsl", const { &[quad(2), word(1), word(16), word(4), word(8)] }),
            DType::Q2_0 => ("q2_0.wgsl", const { &[quad(2), word(4)] }),
            DType::F8_E4M3 => ("f8.wgsl", const { &[quad(1); 2] }),
            _ => return Err(Error::Unsupported(format!("no kernel reads {dtype} weights"))),
        };
        let signed = matches!(file, "q8_0.wgsl" | "iq2.wgsl" | "iq3.wgsl" | "iq4.wgsl");
        let (quantized, codebook) = (dtype.is_quantized(), Place::of(dtype));
        Ok(Self { name: dtype.name(), file, planes, quantized, signed, codebook })
    }
}

impl Layout {
    /// The pieces in which a slab is filled start at multiples of this many rows. That
    /// keeps their offsets aligned for any device.
    pub const ROW_STEP: usize = 64;

    pub fn new(spec: &Spec, target: &Target) -> Result<Self> {
        let mut layout = Self {
            format: Format::of(spec.dtype)?,
            groups: spec.row_len().div_ceil(GROUP),
            row_bytes: spec.dtype.bytes(spec.row_len()),
            rows: spec.rows(),
            slab_rows: 0,
        };
        let step = if spec.shape.len() == 3 { spec.shape[1] } else { Self::ROW_STEP };
        layout.slab_rows = target.max_binding_bytes / layout.bytes(8) * 8 / step * step;
        if layout.slab_rows == 0 {
            return Err(Error::Unsupported(format!("no part of {spec} is small enough to bind")));
        }
        Ok(layout)
    }

    /// The size of that many rows on the device.
    pub fn bytes(&self, rows: usize) -> usize {
        rows.div_ceil(8) * self.quads_before(self.format.planes.len()) * 16
    }

    /// The rows of each slab.
    pub fn slabs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, step) = (self.rows, self.slab_rows);
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    /// The size of each slab on the device.
    pub fn slab_bytes(&self) -> Vec<usize> {
        self.slabs().map(|rows| self.bytes(rows.len())).collect()
    }

    /// For a stack whose experts have `rows` rows: the slab of one, and its place in that.
    pub fn locate(&self, expert: usize, rows: usize) -> (usize, usize) {
        let per_slab = self.slab_rows / rows;
        (expert / per_slab, expert % per_slab)
    }

    /// The part of `weight` for each slab, as a matrix.
    pub fn cut(&self, weight: &Tensor) -> Result<Vec<Tensor>> {
        let matrix = weight.reshape(&[self.rows, weight.spec().row_len()])?;
        self.slabs().map(|rows| matrix.narrow(rows)).collect()
    }

    /// The offset of a plane within a tile, in 16-byte units.
    fn quads_before(&self, plane: usize) -> usize {
        let planes = self.format.planes[..plane].iter();
        planes.map(|plane| 2 * plane.words * self.groups.div_ceil(plane.groups)).sum()
    }

    /// What the templates need in order to address it.
    pub(crate) fn describe(&self, name: &str) -> Value {
        let planes = self.format.planes.iter().enumerate().map(|(i, plane)| {
            context! { words => plane.words, groups => plane.groups, offset => self.quads_before(i) }
        });
        context! {
            name,
            format => Serde(self.format),
            planes => planes.collect::<Vec<_>>(),
            tile_quads => self.bytes(8) / 16,
            row_bytes => self.row_bytes,
        }
    }
}
