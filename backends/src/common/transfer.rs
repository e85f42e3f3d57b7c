//! The cutting of uploads into chunks and dispatches, and the checks on their bounds.

use std::ops::Range;

use rayon::prelude::*;
use strata_core::offload::{HostStack, SlotCopy};
use strata_core::{Buffer, Error, Result, Spec, Tensor};
use strata_shaders::{Dispatch, WeightLayout};

use super::kernel::{Allocation, holds};

/// A copy to staging memory is shared among threads in parts of this size.
pub(crate) const BYTES_PER_THREAD: usize = 256 << 10;
/// A copy up to this size stays on the calling thread, because in decode the other cores are busy
/// with experts.
pub(crate) const SERIAL_COPY_BYTES: usize = 5 << 20;

/// Returns the ranges of rows in which a slab is uploaded. Each takes about `bytes` in the file.
pub(crate) fn row_chunks(
    layout: &WeightLayout,
    rows: usize,
    bytes: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let step = (bytes / layout.row_bytes / WeightLayout::ROW_STEP).max(1) * WeightLayout::ROW_STEP;
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// Checks that `slabs` are large enough for a stack of experts with that layout.
pub(crate) fn check_stack(
    slabs: &[impl Allocation],
    layout: &WeightLayout,
    spec: &Spec,
) -> Result<()> {
    let misfit = || Error::Input(format!("the buffer is not a stack of {spec}"));
    holds(slabs, &layout.slab_bytes()).then_some(()).ok_or_else(misfit)
}

/// Returns how many bytes of a staging buffer `copies` read.
pub(crate) fn staged_bytes(copies: &[SlotCopy], stride: usize) -> usize {
    copies.iter().map(|x| x.index.saturating_add(1).saturating_mul(stride)).max().unwrap_or(0)
}

/// The dispatches that copy experts from a staging buffer to their slots, and the list that they read.
pub(crate) struct SlotCopies {
    /// For each expert, its index in the staging buffer and its slot within its slab.
    pub list: Vec<[u32; 2]>,
    /// One dispatch for each slab that gets experts, with the index of that slab.
    pub dispatches: Vec<(Dispatch, usize)>,
}

impl SlotCopies {
    /// `place` is from [`strata_shaders::Shaders::place`].
    pub fn new(
        layout: &WeightLayout,
        place: &Dispatch,
        copies: &[SlotCopy],
        stack: &Spec,
    ) -> Result<Self> {
        if let Some(SlotCopy { slot, .. }) = copies.iter().find(|x| x.slot >= stack.shape[0]) {
            return Err(Error::Input(format!("a stack of {stack} has no slot {slot}")));
        }
        let located = copies.iter().map(|x| (layout.locate(x.slot, stack.shape[1]), x.index));
        let mut located = Vec::from_iter(located);
        located.sort_unstable();
        let mut list = Vec::new();
        let mut dispatches = Vec::new();
        for run in located.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
            let mut dispatch = Dispatch { rows: Some(list.len() as u32), ..place.clone() };
            dispatch.grid[2] = run.len() as u32;
            let ((slab, _), _) = run[0];
            dispatches.push((dispatch, slab));
            list.extend(run.iter().map(|&((_, slot), index)| [index as u32, slot as u32]));
        }
        Ok(Self { list, dispatches })
    }
}

/// Calls `queue` for each dispatch that scatters `rows` to a buffer, with the parts of its source,
/// which come to about `most_bytes`. `scatter` is from [`strata_shaders::Shaders::scatter`].
pub(crate) fn for_each_scatter(
    mut scatter: Dispatch,
    rows: &[(usize, &[u8])],
    to: &Buffer,
    most_bytes: usize,
    mut queue: impl FnMut(&Dispatch, &[&[u8]]) -> Result<()>,
) -> Result<()> {
    let len = 4 * scatter.rows.unwrap_or(0) as usize;
    let word_offset = |&(offset, row): &(usize, &[u8])| {
        let fits = row.len() == len && offset % 4 == 0 && offset.saturating_add(len) <= to.bytes;
        let words = u32::try_from(offset / 4).ok().filter(|_| fits).map(u32::to_le_bytes);
        words.ok_or_else(|| Error::Input(format!("a row at {offset} does not fit its buffer")))
    };
    rows.chunks(rows_in_scatter(len, most_bytes)).try_for_each(|rows| {
        let offsets = rows.iter().map(word_offset).collect::<Result<Vec<_>>>()?;
        let parts = offsets.iter().zip(rows).flat_map(|(offset, &(_, row))| [&offset[..], row]);
        scatter.grid[1] = rows.len() as u32;
        queue(&scatter, &Vec::from_iter(parts))
    })
}

/// Returns how many rows of `len` bytes one dispatch scatters.
pub(crate) fn rows_in_scatter(len: usize, most_bytes: usize) -> usize {
    (most_bytes / (4 + len)).clamp(1, u16::MAX.into())
}

/// Returns each of these experts as a tensor of its own, since a stack may be made of tensors that
/// lie apart in their file.
pub(crate) fn expert_tensors(
    stack: &HostStack,
    experts: impl Iterator<Item = usize>,
) -> Result<Vec<Tensor>> {
    experts.map(|expert| stack.expert(expert)).collect()
}

/// Copies experts to `bytes`, which they fill, on all threads.
pub(crate) fn join_experts(experts: &[Tensor], bytes: &mut [u8]) {
    let parts = bytes.par_chunks_mut(bytes.len() / experts.len()).zip(experts);
    parts.for_each(|(to, expert)| to.copy_from_slice(&expert.read()));
}
