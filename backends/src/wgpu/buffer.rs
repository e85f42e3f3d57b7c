//! The wgpu buffers behind a [`Buffer`], and the checks on their ranges.

use strata_core::{Buffer, Error, Result};

use crate::common::Allocation;

/// The contents of a [`Buffer`]'s handle: one wgpu buffer, or one for each slab of a large weight.
pub(super) struct WgpuBuffer(pub Vec<wgpu::Buffer>);

/// The contents of the handle of a buffer in the host's RAM.
pub(super) struct RamBuffer(pub wgpu::Buffer);

impl Allocation for wgpu::Buffer {
    fn bytes(&self) -> usize {
        self.size() as usize
    }
}

/// Returns the wgpu buffers behind a buffer.
pub(super) fn slabs(buffer: &Buffer) -> Result<&[wgpu::Buffer]> {
    match buffer.handle.get() {
        Ok(WgpuBuffer(slabs)) => Ok(slabs),
        Err(_) => Ok(std::slice::from_ref(&buffer.handle.get::<RamBuffer>()?.0)),
    }
}

pub(super) fn is_in_ram(buffer: &Buffer) -> bool {
    buffer.handle.get::<WgpuBuffer>().is_err() && buffer.handle.get::<RamBuffer>().is_ok()
}

/// Returns the wgpu buffer behind a buffer, if it has `len` bytes at `offset`.
pub(super) fn raw(buffer: &Buffer, offset: usize, len: usize) -> Result<&wgpu::Buffer> {
    let raw = &slabs(buffer)?[0];
    check_range(raw, offset, len).map(|()| raw)
}

/// Checks that a buffer has `len` bytes at `offset`. wgpu would notice a bad copy only at the next
/// submission, and then drop all queued work.
pub(super) fn check_range(buffer: &wgpu::Buffer, offset: usize, len: usize) -> Result<()> {
    let size = buffer.bytes();
    let outside = || Error::Input(format!("{len} bytes at {offset} leave a buffer of {size}"));
    (offset.saturating_add(len) <= size).then_some(()).ok_or_else(outside)
}
