//! The traits that a native driver implements, so that it can share the transfers.

use std::sync::Arc;
use std::time::Duration;

use strata_core::{Result, Storage};

/// The address of device memory or of pinned host memory.
pub(crate) type Address = usize;

/// One of a GPU's two queues (streams, in CUDA and HIP). Each runs its work in order, and only
/// events order one against the other.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QueueKind {
    /// The queue for kernels, and for copies that are ordered with them.
    Compute,
    /// The queue for uploads that run beside the kernels.
    Copy,
}

/// Where an allocation is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MemoryKind {
    Device,
    /// Page-locked host memory, which a GPU can copy while the host goes on.
    Pinned,
}

/// The memory, copies and events of one GPU, as its driver provides them.
pub(crate) trait NativeGpu: Send + Sync + Sized + 'static {
    type Event: GpuEvent;

    /// Allocates memory, whose contents are undefined.
    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Address>;

    /// Frees what [`Self::allocate`] returned, once both queues are idle.
    ///
    /// # Safety
    /// Nothing may use the memory afterwards.
    unsafe fn free(&self, kind: MemoryKind, address: Address, bytes: usize);

    /// Returns long-lived pinned memory, whose contents `fill` writes.
    fn pin(self: &Arc<Self>, bytes: usize, fill: &dyn Fn(&mut [u8])) -> Result<Arc<dyn Storage>>;

    /// Queues the zeroing of device memory.
    ///
    /// # Safety
    /// The memory must have `len` bytes, and stay allocated until the work has run.
    unsafe fn clear(&self, address: Address, len: usize) -> Result<()>;

    /// Queues a copy from the host to the device.
    ///
    /// # Safety
    /// Both places must have `len` bytes and stay allocated until the copy has run, and `from` must
    /// be pinned.
    unsafe fn upload(&self, queue: QueueKind, to: Address, from: Address, len: usize)
    -> Result<()>;

    /// Queues several uploads on the copy queue in one call, and returns whether the driver could.
    /// Each is its target, source and length. They may run in any order.
    ///
    /// # Safety
    /// As for [`Self::upload`].
    unsafe fn upload_batch(&self, _copies: &[[usize; 3]]) -> bool {
        false
    }

    /// Queues a copy from the device to the host, on the compute queue.
    ///
    /// # Safety
    /// Both places must have `len` bytes and stay allocated until the copy has run, and `to` must
    /// be pinned.
    unsafe fn download(&self, to: Address, from: Address, len: usize) -> Result<()>;

    /// Returns an event that completes once all the work that is now in `queue` has run.
    fn record_event(self: &Arc<Self>, queue: QueueKind) -> Result<Self::Event>;

    /// Has a queue wait for an event of the other queue.
    ///
    /// # Safety
    /// The event must be kept until `queue` has passed this wait.
    unsafe fn wait_for_event(&self, queue: QueueKind, event: &Self::Event) -> Result<()>;

    /// Returns whether kernels read pinned host memory as fast as device memory.
    fn shares_memory(&self) -> bool;
}

/// A point in a queue, which completes when all the work before it has run.
pub(crate) trait GpuEvent: Send + Sync + 'static {
    fn is_complete(&self) -> bool;

    fn wait(&self, deadline: Duration) -> Result<()>;
}
