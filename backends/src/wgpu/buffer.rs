//! The wgpu buffers behind a [`Buffer`], their freeing, and the checks on their ranges.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::{Buffer, Device, Error, Result};

use super::WgpuDevice;
use super::bind_groups::Unbinder;
use crate::common::{Allocation, DEFAULT_DEADLINE, foreign};

/// The contents of a [`Buffer`]'s handle.
pub(super) struct WgpuBuffer {
    /// One wgpu buffer, or one for each slab of a large weight.
    pub slabs: Vec<wgpu::Buffer>,
    /// The device that may use them. It is `None` if they are known to be of another.
    pub device: Option<wgpu::Device>,
    pub is_in_ram: bool,
    pub guard: DropGuard,
}

/// A part of each buffer that a caller holds, which tells the device when the buffer is dropped.
pub(super) struct DropGuard {
    pub has_dropped: Arc<AtomicBool>,
    _unbinder: Unbinder,
}

impl Drop for DropGuard {
    fn drop(&mut self) {
        self.has_dropped.store(true, Relaxed);
    }
}

impl Allocation for wgpu::Buffer {
    fn bytes(&self) -> usize {
        self.size() as usize
    }
}

/// Returns the wgpu buffers behind a buffer of any device.
pub(super) fn slabs(buffer: &Buffer) -> Result<&[wgpu::Buffer]> {
    Ok(&buffer.handle.get::<WgpuBuffer>()?.slabs)
}

pub(super) fn is_in_ram(buffer: &Buffer) -> bool {
    buffer.handle.get::<WgpuBuffer>().is_ok_and(|buffer| buffer.is_in_ram)
}

impl WgpuDevice {
    pub(super) fn drop_guard(&self) -> DropGuard {
        DropGuard { has_dropped: self.has_dropped.clone(), _unbinder: self.pipelines.unbinder() }
    }

    /// Frees the buffers that were dropped, so that a new one never needs room beside them. Queued
    /// work keeps them until it has run, even if it only clears them.
    pub(super) fn free_dropped(&self) -> Result<()> {
        if self.has_dropped.swap(false, Relaxed) { self.wait(DEFAULT_DEADLINE) } else { Ok(()) }
    }

    /// Returns the wgpu buffers behind a buffer, if it is this device's.
    pub(super) fn slabs<'a>(&self, buffer: &'a Buffer) -> Result<&'a [wgpu::Buffer]> {
        let WgpuBuffer { slabs, device, .. } = buffer.handle.get()?;
        let is_own = device.as_ref() == Some(&self.queue.gpu.device);
        is_own.then_some(&slabs[..]).ok_or_else(|| foreign("buffer"))
    }

    /// Returns the wgpu buffer behind a buffer, if it has `len` bytes at `offset`.
    pub(super) fn raw<'a>(
        &self,
        buffer: &'a Buffer,
        offset: usize,
        len: usize,
    ) -> Result<&'a wgpu::Buffer> {
        let raw = &self.slabs(buffer)?[0];
        check_range(raw, offset, len).map(|()| raw)
    }
}

/// Checks that a buffer has `len` bytes at `offset`. wgpu would notice a bad copy only at the next
/// submission, and then drop all queued work.
pub(super) fn check_range(buffer: &wgpu::Buffer, offset: usize, len: usize) -> Result<()> {
    let size = buffer.bytes();
    let outside = || Error::Input(format!("{len} bytes at {offset} leave a buffer of {size}"));
    (offset.saturating_add(len) <= size).then_some(()).ok_or_else(outside)
}
