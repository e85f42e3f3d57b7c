//! Uploads of single experts from the host to a device.

use std::time::Duration;

use crate::{Buffer, Handle, Readback, Result, Spec, Tensor};

/// Moves single experts from the host into a stack on the device, in two stages. A copy queue
/// uploads them to a staging buffer in the file's layout, in parallel with other work. The device's
/// main queue then lays them out in their slots.
pub trait Bus {
    /// Returns whether the copy queue can read pinned host memory with no help from the CPU.
    fn can_pin(&self) -> bool {
        false
    }

    /// Copies a stack into pinned memory.
    fn pin(&self, stack: &Tensor) -> Result<HostStack> {
        Ok(HostStack::from(stack.clone()))
    }

    /// Allocates a stack `[slots, N, K]` of zeros, in the layout of [`crate::Device::load_weight`].
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer>;

    /// Allocates a staging buffer, which holds one expert in every [`StagingBuffer::stride`] bytes.
    fn allocate_staging_buffer(&self, bytes: usize) -> Result<StagingBuffer>;

    /// Uploads experts to `to`, once all work that was queued for that buffer has finished. The
    /// result holds no bytes, and completes when the experts have arrived.
    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>>;

    /// Queues copies from a staging buffer to a stack of that `spec`. No two may have the same slot.
    fn place(
        &self,
        from: &StagingBuffer,
        moves: &[SlotCopy],
        to: &Buffer,
        spec: &Spec,
    ) -> Result<()>;

    /// Writes rows of one length to a buffer, each at its offset. Unlike [`crate::Device::write`],
    /// this is one operation for all the rows, and it does not wait for uploads of experts.
    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()>;

    /// Scatters rows that another device is still computing. A device may defer the wait for them,
    /// as in [`crate::Device::write_on_arrival`].
    fn scatter_on_arrival(&self, rows: DeferredRows, to: &Buffer) -> Result<()> {
        rows.wait(|rows| self.scatter(rows, to))
    }

    /// Does what [`crate::Device::read_parts`] does, in a way that is quicker for a few small parts.
    /// It may compile a kernel for their lengths. Returns `None` if the device has no such way.
    fn read_quickly(
        &self,
        _parts: &[(&Buffer, usize, usize)],
    ) -> Result<Option<Box<dyn Readback>>> {
        Ok(None)
    }

    /// Returns about how long one small launch takes. More experts are prefetched where that is long.
    fn launch_time(&self) -> Duration {
        Duration::from_micros(3)
    }

    /// Submits the queued work, on a device that would otherwise batch more first.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// Rows that are on their way from another device.
pub struct DeferredRows {
    /// The byte offset at which each row belongs.
    pub offsets: Vec<usize>,
    pub row_bytes: usize,
    /// A function that waits for the rows, and returns them in order. A part may hold several.
    pub parts: Box<dyn FnOnce() -> Result<Vec<Vec<u8>>> + Send>,
}

impl DeferredRows {
    /// Waits for the rows, and hands them to `take`, each with its offset.
    pub fn wait(self, take: impl FnOnce(&[(usize, &[u8])]) -> Result<()>) -> Result<()> {
        let parts = (self.parts)()?;
        let rows = parts.iter().flat_map(|part| part.chunks_exact(self.row_bytes));
        take(&Vec::from_iter(self.offsets.into_iter().zip(rows)))
    }
}

/// A stack of experts `[E, N, K]` in the host's memory.
#[derive(Clone, Debug)]
pub struct HostStack {
    pub tensor: Tensor,
    /// The backend's handle to its pages, if they are pinned.
    pub pin: Option<Handle>,
}

impl From<Tensor> for HostStack {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, pin: None }
    }
}

impl HostStack {
    pub fn expert(&self, expert: usize) -> Result<Tensor> {
        self.tensor.narrow(expert..expert + 1)
    }
}

/// A buffer on the device that receives uploaded experts.
#[derive(Clone, Debug)]
pub struct StagingBuffer(pub Handle);

impl StagingBuffer {
    /// Returns the bytes that one expert of a stack takes. Any device can bind at multiples of
    /// this.
    pub fn stride(stack: &Spec) -> usize {
        (stack.bytes() / stack.shape[0]).next_multiple_of(256)
    }
}

/// A copy of one expert from a staging buffer to a slot of a stack.
#[derive(Clone, Copy, Debug)]
pub struct SlotCopy {
    /// The expert's index among those that were uploaded.
    pub index: usize,
    pub slot: usize,
}
