//! The addresses of a weight on a device.

use std::ops::Range;

use serde::Serialize;
use strata_core::{Error, Result, Spec, Tensor};

use super::format::{DeviceFormat, Plane};
use crate::target::Target;

/// Weights are read in groups of this many.
const GROUP: usize = 32;

/// The layout of a matrix on a device.
///
/// It is stored in tiles of 8 rows. A tile is a few planes, one for each field of the block
/// format, and in a plane the entries of its 8 rows for the same groups lie side by side. So every
/// load is aligned, and both a row of threads and a column of threads read whole cache lines.
///
/// A matrix larger than a binding is cut into slabs of whole rows, and a stack of experts into
/// slabs of whole experts.
#[derive(Clone, Debug)]
pub struct WeightLayout {
    pub(crate) format: DeviceFormat,
    /// The number of groups of 32 weights in a row.
    pub(crate) groups: usize,
    /// The size of a row in the file.
    pub row_bytes: usize,
    rows: usize,
    /// The number of rows in each slab but the last.
    slab_rows: usize,
}

/// What a template needs in order to address a [`WeightLayout`].
#[derive(Serialize)]
pub(crate) struct LayoutParams {
    /// The type of the weight.
    format: DeviceFormat,
    /// The planes of a tile, in order.
    planes: Vec<PlaneParams>,
    /// The size of a tile of 8 rows, in 16-byte units.
    tile_quads: usize,
    /// The size of a row in the file.
    row_bytes: usize,
}

#[derive(Serialize)]
struct PlaneParams {
    /// The size of the plane's entries, and what each serves.
    #[serde(flatten)]
    plane: Plane,
    /// Where it starts in a tile, in 16-byte units.
    offset: usize,
}

impl WeightLayout {
    /// The pieces in which a slab is filled start at multiples of this many rows. That
    /// keeps their offsets aligned for any device.
    pub const ROW_STEP: usize = 64;

    /// Returns the layout of a weight, or an error if the target cannot read or bind it.
    pub fn new(spec: &Spec, target: &Target) -> Result<Self> {
        let mut layout = Self {
            format: DeviceFormat::of(spec.dtype, target)?,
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

    /// Returns the size of that many rows on the device.
    pub fn bytes(&self, rows: usize) -> usize {
        rows.div_ceil(8) * self.quads_before(self.format.planes.len()) * 16
    }

    /// Returns the rows of each slab.
    pub fn slabs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.rows;
        let step = self.slab_rows;
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    /// Returns the size of each slab on the device.
    pub fn slab_bytes(&self) -> Vec<usize> {
        self.slabs().map(|rows| self.bytes(rows.len())).collect()
    }

    /// Returns an expert's slab and its index within that slab, if each expert has `rows` rows.
    pub fn locate(&self, expert: usize, rows: usize) -> (usize, usize) {
        let per_slab = self.slab_rows / rows;
        (expert / per_slab, expert % per_slab)
    }

    /// Returns the part of `weight` for each slab, as a matrix.
    pub fn cut(&self, weight: &Tensor) -> Result<Vec<Tensor>> {
        let matrix = weight.reshape(&[self.rows, weight.spec().row_len()])?;
        self.slabs().map(|rows| matrix.narrow(rows)).collect()
    }

    /// Returns the offset of a plane within a tile, in 16-byte units.
    fn quads_before(&self, plane: usize) -> usize {
        let planes = self.format.planes[..plane].iter();
        planes.map(|plane| 2 * plane.words * self.groups.div_ceil(plane.groups)).sum()
    }

    /// Returns what a template needs in order to address the matrix.
    pub(crate) fn params(&self) -> LayoutParams {
        let planes = self.format.planes.iter().enumerate();
        let planes = planes.map(|(i, &plane)| PlaneParams { plane, offset: self.quads_before(i) });
        LayoutParams {
            format: self.format,
            planes: planes.collect(),
            tile_quads: self.bytes(8) / 16,
            row_bytes: self.row_bytes,
        }
    }
}
