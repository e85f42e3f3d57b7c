//! How kernels lay out the operands of cooperative matrices in workgroup memory.

use serde::Serialize;

use crate::target::Target;

/// The parameters of `lib/matrices.wgsl`.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub(super) struct MatrixLayout {
    /// The side of a cooperative matrix.
    #[serde(rename = "matrix_size")]
    pub size: usize,
    /// Whether arrays hold scalars rather than quads. Metal loads matrices from nothing else.
    scalar_elements: bool,
    /// Whether each f16 matrix is one block of memory.
    fragment_order: bool,
}

impl MatrixLayout {
    /// Returns the layout for a target, or `None` if it has no matrix units.
    pub fn of(target: &Target) -> Option<Self> {
        let size = target.matrices?;
        // Apple's are the only GPUs whose matrices have a side of 8.
        Some(Self {
            size,
            scalar_elements: size == 8,
            fragment_order: target.tuning.fragment_order,
        })
    }

    /// Returns the size of an array of f16 with that many rows and columns.
    pub fn staged_bytes(self, rows: usize, columns: usize) -> usize {
        let padding = if self.fragment_order { 32 * columns / self.size } else { 16 * rows };
        2 * rows * columns + padding
    }
}
