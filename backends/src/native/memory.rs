//! Allocations and buffers, and the checks on their addresses.

use std::sync::Arc;

use strata_core::{Buffer, Error, Handle, Launch, Result};
use strata_shaders::Dispatch;

use super::driver::{Address, MemoryKind, NativeGpu};
use crate::common::{Allocation, CodebookBuffer, foreign};

/// An allocation that is freed when it is dropped. Its contents are undefined at first.
pub(crate) struct NativeAllocation<G: NativeGpu> {
    gpu: Arc<G>,
    kind: MemoryKind,
    pub address: Address,
    pub bytes: usize,
}

impl<G: NativeGpu> NativeAllocation<G> {
    /// Allocates at least `bytes`. Kernels read whole 16-byte vectors, so the size is rounded up.
    pub fn new(gpu: &Arc<G>, kind: MemoryKind, bytes: usize) -> Result<Self> {
        let bytes = bytes.max(1).next_multiple_of(16);
        Ok(Self { gpu: gpu.clone(), kind, address: gpu.allocate(kind, bytes)?, bytes })
    }

    pub(super) fn zeroed(gpu: &Arc<G>, bytes: usize) -> Result<Self> {
        let memory = Self::new(gpu, MemoryKind::Device, bytes)?;
        // SAFETY: that is the whole of the memory.
        unsafe { gpu.clear(memory.address, memory.bytes) }.map(|()| memory)
    }

    /// Returns the address of `len` bytes at `offset`, or an error unless they are within this
    /// allocation and it belongs to `gpu`.
    pub(super) fn address_of(&self, gpu: &Arc<G>, offset: usize, len: usize) -> Result<Address> {
        if !Arc::ptr_eq(gpu, &self.gpu) {
            return Err(foreign("buffer"));
        }
        if offset.saturating_add(len) > self.bytes {
            let bytes = self.bytes;
            return Err(Error::Input(format!("{len} bytes at {offset} leave a buffer of {bytes}")));
        }
        Ok(self.address + offset)
    }

    /// Returns the host's pointer to memory of [`MemoryKind::Pinned`].
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

impl<G: NativeGpu> Drop for NativeAllocation<G> {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        unsafe { self.gpu.free(self.kind, self.address, self.bytes) }
    }
}

impl<G: NativeGpu> PartialEq for NativeAllocation<G> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl<G: NativeGpu> Allocation for NativeAllocation<G> {
    fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The contents of a [`Buffer`]'s handle: one allocation, or one for each slab of a large weight.
pub(crate) struct NativeBuffer<G: NativeGpu>(pub Vec<NativeAllocation<G>>);

/// Returns the allocations behind a buffer.
pub(crate) fn slabs<G: NativeGpu>(buffer: &Buffer) -> Result<&[NativeAllocation<G>]> {
    Ok(&buffer.handle.get::<NativeBuffer<G>>()?.0)
}

/// Allocates a buffer of zeros.
pub(crate) fn allocate<G: NativeGpu>(gpu: &Arc<G>, bytes: usize) -> Result<Buffer> {
    Ok(Buffer {
        handle: Handle::new(NativeBuffer(vec![NativeAllocation::zeroed(gpu, bytes)?])),
        bytes,
    })
}

/// Allocates a buffer of zeros in pinned memory, which has the same address for the GPU as for the
/// host.
pub(crate) fn allocate_in_ram<G: NativeGpu>(gpu: &Arc<G>, bytes: usize) -> Result<Buffer> {
    let memory = NativeAllocation::new(gpu, MemoryKind::Pinned, bytes)?;
    // SAFETY: that is the whole of the memory, which nothing else uses yet.
    unsafe { memory.start().write_bytes(0, memory.bytes) };
    Ok(Buffer { handle: Handle::new(NativeBuffer(vec![memory])), bytes })
}

/// Returns whether a buffer is from [`allocate_in_ram`].
pub(crate) fn is_in_ram<G: NativeGpu>(buffer: &Buffer) -> bool {
    slabs::<G>(buffer).is_ok_and(|slabs| slabs.iter().any(|x| x.kind == MemoryKind::Pinned))
}

/// Returns the address of `len` bytes at `offset` in a buffer of `gpu`.
pub(crate) fn address_of<G: NativeGpu>(
    gpu: &Arc<G>,
    buffer: &Buffer,
    offset: usize,
    len: usize,
) -> Result<Address> {
    buffer.handle.get::<NativeBuffer<G>>()?.0[0].address_of(gpu, offset, len)
}

/// Returns the GPU that a buffer is on, if that is of type `G`.
pub(crate) fn owner<G: NativeGpu>(buffer: &Buffer) -> Option<&Arc<G>> {
    Some(&buffer.handle.get::<NativeBuffer<G>>().ok()?.0[0].gpu)
}

/// Returns the address for each binding of a dispatch, which must be one from
/// [`crate::common::checked_dispatches`].
pub(crate) fn binding_addresses<G: NativeGpu>(
    gpu: &Arc<G>,
    codebooks: &CodebookBuffer,
    launch: &Launch,
    dispatch: &Dispatch,
) -> Result<Vec<Address>> {
    let addresses = dispatch.bindings.iter().map(|binding| {
        codebooks.buffer_for(launch, binding)?.handle.get::<NativeBuffer<G>>()?.0[binding.slab]
            .address_of(gpu, 0, 0)
    });
    addresses.collect()
}
