//! What devices offer for experts that are not all in their memory.

use std::collections::HashMap;
use std::ops::{Add, Sub};
use std::path::Path;
use std::time::Duration;

use crate::{Buffer, Device, Handle, Readback, Result, Rounding, Spec, Tensor};

/// Moves single experts from the host into a stack on the device, in two stages. A copy queue
/// brings them to a dock as the file has them, beside other work. The device's own queue then lays
/// them out in their slots.
pub trait Bus {
    /// Whether the copy queue can read the host's memory with no help from the CPU.
    fn can_pin(&self) -> bool {
        false
    }

    /// A copy of a stack in such memory.
    fn pin(&self, stack: &Tensor) -> Result<HostStack> {
        Ok(HostStack::from(stack.clone()))
    }

    /// As [`crate::Device::load_weight`], for a stack `[slots, N, K]` of zeros.
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer>;

    /// It holds one expert in every [`StagingBuffer::stride`] bytes.
    fn allocate_staging_buffer(&self, bytes: usize) -> Result<StagingBuffer>;

    /// Replaces what `to` holds, once all that was queued for it has happened. The result is empty,
    /// and ends when the experts have arrived.
    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>>;

    /// Queues moves from a dock to a stack of that `spec`.
    fn place(
        &self,
        from: &StagingBuffer,
        moves: &[SlotCopy],
        to: &Buffer,
        spec: &Spec,
    ) -> Result<()>;

    /// Writes rows of one length to a buffer, each at its offset. Unlike [`Device::write`], this is
    /// one operation for all the rows, and it does not wait for experts that are crossing the bus.
    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()>;

    /// Starts the work that is queued, on a device that would otherwise gather more first.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// A stack of experts `[E, N, K]` in the host's memory.
#[derive(Clone, Debug)]
pub struct HostStack {
    pub tensor: Tensor,
    /// The backend's hold on its pages, if they are pinned.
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

/// Where experts arrive on a device.
#[derive(Clone, Debug)]
pub struct StagingBuffer(pub Handle);

impl StagingBuffer {
    /// The room for one expert of a stack. Any device can bind at its multiples.
    pub fn stride(stack: &Spec) -> usize {
        (stack.bytes() / stack.shape[0]).next_multiple_of(256)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SlotCopy {
    /// A place among the experts that were sent.
    pub index: usize,
    pub slot: usize,
}

/// A device that runs some experts elsewhere. The last bits of a result depend on where, and that
/// depends on the steps so far.
pub trait ExpertCacheControl {
    /// Its state, after all that is queued.
    fn snapshot(&self) -> Result<Handle>;

    /// Steps from here on give the bits that they gave, or would have, after the snapshot.
    fn restore(&self, snapshot: &Handle) -> Result<()>;

    /// Queues any launch that it holds back, before a peer's copy enters its device's queue.
    fn flush_deferred(&self) -> Result<()> {
        Ok(())
    }

    /// The experts that another device computed in the latest launch of experts, each with the
    /// rounding of that device's kernel. For a [`crate::Group`], ask its members.
    fn offloaded_experts(&self) -> HashMap<usize, Rounding> {
        HashMap::new()
    }

    /// The totals so far.
    fn activity(&self) -> Activity;

    /// Writes how much each expert is in use, for a later cache to start from.
    fn save_profile(&self, path: &Path) -> Result<()>;
}

/// The state of a device's [`ExpertCacheControl`], if it has one.
pub struct Snapshot(Option<Handle>);

impl Snapshot {
    pub fn of(device: &dyn Device) -> Result<Self> {
        device.expert_cache().map(ExpertCacheControl::snapshot).transpose().map(Self)
    }

    pub fn restore(&self, device: &dyn Device) -> Result<()> {
        device
            .expert_cache()
            .zip(self.0.as_ref())
            .map_or(Ok(()), |(cache, state)| cache.restore(state))
    }
}

/// What a [`ExpertCacheControl`] has done. Each count is of one token's choice of one expert, and each time is
/// what the host spent on that part, or waiting for it after the others had ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// The expert was on the device.
    pub hits: u64,
    /// It crossed the bus.
    pub sent: u64,
    /// The CPU computed it.
    pub helped: u64,
    pub bus_bytes: u64,
    pub gpu: Duration,
    pub cpu: Duration,
    pub transfer: Duration,
}

impl Activity {
    pub fn choices(&self) -> u64 {
        self.hits + self.sent + self.helped
    }

    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / self.choices().max(1) as f64
    }

    /// The rest of `elapsed`: the host's own work, during which nothing had to be waited for.
    pub fn idle(&self, elapsed: Duration) -> Duration {
        elapsed.saturating_sub(self.gpu + self.cpu + self.transfer)
    }

    fn join(
        self,
        other: Self,
        count: fn(u64, u64) -> u64,
        time: fn(Duration, Duration) -> Duration,
    ) -> Self {
        Self {
            hits: count(self.hits, other.hits),
            sent: count(self.sent, other.sent),
            helped: count(self.helped, other.helped),
            bus_bytes: count(self.bus_bytes, other.bus_bytes),
            gpu: time(self.gpu, other.gpu),
            cpu: time(self.cpu, other.cpu),
            transfer: time(self.transfer, other.transfer),
        }
    }
}

impl Add for Activity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.join(other, u64::saturating_add, Duration::saturating_add)
    }
}

impl Sub for Activity {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.join(earlier, u64::saturating_sub, Duration::saturating_sub)
    }
}
