//! Subsets of a tensor's rows and columns, which keep the reference's work small.

use fastrand::Rng;

use crate::{PADDING, Result, Spec, Tensor};

/// Ascending indices along a tensor's first axis and along its last. `None` stands for all.
#[derive(Clone, Copy)]
pub(super) struct Subset<'a> {
    pub rows: Option<&'a [usize]>,
    pub columns: Option<&'a [usize]>,
}

impl<'a> Subset<'a> {
    pub const ALL: Self = Self::rows(None);

    pub const fn rows(rows: Option<&'a [usize]>) -> Self {
        Self { rows, columns: None }
    }

    /// Copies the subset out of a tensor.
    pub fn take(self, tensor: Tensor) -> Result<Tensor> {
        let Spec { dtype, shape } = self.spec(tensor.spec());
        let rows = match self.rows {
            None => tensor,
            Some(rows) => {
                let len = tensor.spec().bytes() / tensor.shape()[0];
                let mut bytes = vec![0_u8; rows.len() * len];
                bytes.chunks_mut(len).zip(rows).for_each(|(out, i)| tensor.copy_to(i * len, out));
                Tensor::new(dtype, &Self::rows(self.rows).spec(tensor.spec()).shape, bytes)?
            }
        };
        let Some(columns) = self.columns else { return Ok(rows) };
        let values = rows.to_f32();
        let rows = values.chunks(rows.spec().row_len());
        Tensor::from_f32(&shape, rows.flat_map(|row| columns.iter().map(|&i| row[i])).collect())
    }

    /// Returns the type of the subset of a tensor of the type `whole`.
    pub fn spec(self, whole: &Spec) -> Spec {
        let mut spec = whole.clone();
        for (indices, axis) in [(self.rows, 0), (self.columns, whole.shape.len().max(1) - 1)] {
            indices.inspect(|indices| spec.shape[axis] = indices.len());
        }
        spec
    }

    /// Returns the subset that this one needs of an input that is broadcast to `result`.
    pub fn of_broadcast(self, input: &[usize], result: &[usize]) -> Self {
        let has_rows = input.len() == result.len() && input.first() == result.first();
        let columns = self.columns.filter(|_| input.last() == result.last());
        Self { rows: self.rows.filter(|_| has_rows), columns }
    }
}

pub(super) fn sorted_unique(indices: impl IntoIterator<Item = usize>) -> Vec<usize> {
    std::collections::BTreeSet::from_iter(indices).into_iter().collect()
}

/// Replaces each id with its index in `kept`, or with [`PADDING`] if it is not there.
pub(super) fn renumber(ids: &Tensor, kept: &[usize]) -> Result<Tensor> {
    let place = |id| kept.binary_search(&(id as usize)).map_or(PADDING, |place| place as u32);
    Tensor::from_u32(ids.shape(), ids.to_u32()?.into_iter().map(place).collect())
}

/// Returns about `count` ascending indices below `len`: both ends, where tiles are cut short, and a
/// random one from each of equal intervals in between.
pub(super) fn sample_indices(rng: &mut Rng, len: usize, count: usize) -> Vec<usize> {
    if len <= count {
        return (0..len).collect();
    }
    let stretches = count - 1;
    let between = (0..stretches).map(|i| rng.usize(i * len / stretches..(i + 1) * len / stretches));
    sorted_unique(between.chain([0, len - 1]))
}
