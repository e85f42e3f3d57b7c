//! The window that a convolution or a pooling slides over an image.

use serde::{Deserialize, Serialize};

use crate::{Dim, Error, Result, SizeExpr};

/// The limit on each of a window's numbers, which keeps a kernel's positions within 32 bits.
const MAX_EXTENT: usize = 1 << 14;

/// The geometry of an [`crate::Op::Conv`] or an [`crate::Op::Pool`]. Each pair has the height
/// first, then the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// The number of taps.
    pub size: [usize; 2],
    pub stride: [usize; 2],
    /// The distance between neighbouring taps.
    pub dilation: [usize; 2],
    /// The padding above and to the left.
    pub before: [usize; 2],
    /// The padding below and to the right.
    pub after: [usize; 2],
}

impl Window {
    /// Returns a window that moves one pixel at a time, with no padding.
    pub const fn new(size: [usize; 2]) -> Self {
        Self { size, stride: [1; 2], dilation: [1; 2], before: [0; 2], after: [0; 2] }
    }

    pub const fn with_stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// Returns a copy with the same padding at both ends of each axis.
    pub const fn with_padding(self, padding: [usize; 2]) -> Self {
        Self { before: padding, after: padding, ..self }
    }

    pub fn taps(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// Returns how many places the window takes along `axis`, which has `len` pixels.
    pub fn places(&self, axis: usize, len: &Dim) -> Result<Dim> {
        let counts = [self.size[axis], self.stride[axis], self.dilation[axis]];
        let padding = [self.before[axis], self.after[axis]];
        if counts.contains(&0) || counts.iter().chain(&padding).any(|&x| x > MAX_EXTENT) {
            return Err(Error::Input(format!(
                "a size, stride and dilation from 1 to {MAX_EXTENT}, and no more padding than that"
            )));
        }
        let [size, stride, dilation] = counts.map(|x| x as i64);
        let spare = (padding[0] + padding[1]) as i64 - (size - 1) * dilation - 1 + stride;
        let places = SizeExpr::from(len).plus(&spare.into())?.over(&stride.into())?;
        match places.constant() {
            Some(..=0) => Err(Error::Input("an image as large as the window".into())),
            _ => places.try_into(),
        }
    }
}
