//! Memory and transfers for the drivers that hand out addresses: HIP, CUDA and Level Zero.

#![allow(unsafe_code)]

pub(crate) mod kernel_cache;
mod staging;
mod weights;

use std::sync::Arc;
use std::time::Duration;

use strata_core::{Buffer, Error, Handle, Launch, Result, Storage};
use strata_shaders::Dispatch;

pub(crate) use self::staging::Stages;
pub(crate) use self::weights::{Repack, Weights};
use crate::common::{Codebooks, Slab};

pub(crate) type Address = usize;

/// For the waits that the caller gives no deadline for.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Each keeps its own order, and only marks order one against the other.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Queue {
    Work,
    Copies,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Device,
    /// Pinned, so that a copy does not hold the host up.
    Host,
}

/// One card, as its driver presents it.
pub(crate) trait Card: Send + Sync + Sized + 'static {
    type Mark: Mark;

    fn reserve(&self, side: Side, bytes: usize) -> Result<Address>;

    /// Frees what [`Self::reserve`] gave, once both queues are idle.
    ///
    /// # Safety
    /// Nothing may use it afterwards.
    unsafe fn free(&self, side: Side, address: Address, bytes: usize);

    /// Pinned memory for a long stay, which `fill` writes.
    fn pin(self: &Arc<Self>, bytes: usize, fill: &dyn Fn(&mut [u8])) -> Result<Arc<dyn Storage>>;

    /// # Safety
    /// Here and below, each place must have `len` bytes, and stay until the work has run.
    unsafe fn clear(&self, address: Address, len: usize) -> Result<()>;

    /// # Safety
    /// As above, and `from` is pinned.
    unsafe fn upload(&self, queue: Queue, to: Address, from: Address, len: usize) -> Result<()>;

    /// # Safety
    /// As above, and `to` is pinned.
    unsafe fn download(&self, to: Address, from: Address, len: usize) -> Result<()>;

    /// The end of what a queue holds now.
    fn mark(self: &Arc<Self>, queue: Queue) -> Result<Self::Mark>;

    /// Has a queue wait for a mark of the other.
    ///
    /// # Safety
    /// The mark must be kept until that queue has passed this point.
    unsafe fn follow(&self, queue: Queue, mark: &Self::Mark) -> Result<()>;

    /// Whether kernels read pinned memory as fast as any.
    fn shares_memory(&self) -> bool;
}

/// A point in a queue.
pub(crate) trait Mark: Send + Sync + 'static {
    fn has_passed(&self) -> bool;

    fn wait(&self, deadline: Duration) -> Result<()>;
}

/// It holds anything at first.
pub(crate) struct Memory<C: Card> {
    card: Arc<C>,
    side: Side,
    pub address: Address,
    pub bytes: usize,
}

impl<C: Card> Memory<C> {
    /// Kernels read whole vectors, so the size is rounded up.
    pub fn new(card: &Arc<C>, side: Side, bytes: usize) -> Result<Self> {
        let bytes = bytes.max(1).next_multiple_of(16);
        Ok(Self { card: card.clone(), side, address: card.reserve(side, bytes)?, bytes })
    }

    fn zeroed(card: &Arc<C>, bytes: usize) -> Result<Self> {
        let memory = Self::new(card, Side::Device, bytes)?;
        // SAFETY: that is the whole of the memory.
        unsafe { card.clear(memory.address, memory.bytes) }.map(|()| memory)
    }

    /// The address of `len` bytes, if they are in this memory and it belongs to `card`.
    fn span(&self, card: &Arc<C>, offset: usize, len: usize) -> Result<Address> {
        if !Arc::ptr_eq(card, &self.card) {
            return Err(Error::Input("a buffer was given to a device that did not make it".into()));
        }
        if offset.saturating_add(len) > self.bytes {
            let bytes = self.bytes;
            return Err(Error::Input(format!("{len} bytes at {offset} leave a buffer of {bytes}")));
        }
        Ok(self.address + offset)
    }

    /// Where the host finds memory of [`Side::Host`].
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

impl<C: Card> Drop for Memory<C> {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        unsafe { self.card.free(self.side, self.address, self.bytes) }
    }
}

impl<C: Card> PartialEq for Memory<C> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl<C: Card> Slab for Memory<C> {
    fn bytes(&self) -> usize {
        self.bytes
    }
}

/// One buffer, or the slabs of a weight.
pub(crate) struct Slabs<C: Card>(pub Vec<Memory<C>>);

pub(crate) fn slabs<C: Card>(buffer: &Buffer) -> Result<&[Memory<C>]> {
    Ok(&buffer.handle.get::<Slabs<C>>()?.0)
}

pub(crate) fn allocate<C: Card>(card: &Arc<C>, bytes: usize) -> Result<Buffer> {
    Ok(Buffer { handle: Handle::new(Slabs(vec![Memory::zeroed(card, bytes)?])), bytes })
}

/// The address of `len` bytes of a buffer.
pub(crate) fn span<C: Card>(
    card: &Arc<C>,
    buffer: &Buffer,
    offset: usize,
    len: usize,
) -> Result<Address> {
    buffer.handle.get::<Slabs<C>>()?.0[0].span(card, offset, len)
}

/// The card that holds a buffer, if it is of this kind.
pub(crate) fn holder<C: Card>(buffer: &Buffer) -> Option<&Arc<C>> {
    Some(&buffer.handle.get::<Slabs<C>>().ok()?.0[0].card)
}

/// The address for each binding of one of [`crate::common::checked_dispatches`].
pub(crate) fn bound<C: Card>(
    card: &Arc<C>,
    codebooks: &Codebooks,
    launch: &Launch,
    dispatch: &Dispatch,
) -> Result<Vec<Address>> {
    let addresses = dispatch.bindings.iter().map(|binding| {
        codebooks.or_of(launch, binding)?.handle.get::<Slabs<C>>()?.0[binding.slab].span(card, 0, 0)
    });
    addresses.collect()
}
