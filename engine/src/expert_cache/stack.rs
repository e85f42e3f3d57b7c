//! A stack of experts in all the places where the expert cache keeps it.

use std::sync::Arc;

use parking_lot::Mutex;
use strata_core::offload::{Bus, HostStack};
use strata_core::{Buffer, Device, Error, PADDING, Result, Spec};

use super::policy::Policy;

/// The most stacks that one task reads. It has one, or two of the same kind, such as gate and up.
pub(super) const STACKS_PER_TASK: usize = 2;

/// One weight `[experts, N, K]` of a layer, such as the up projections of all its experts.
pub(super) struct ExpertStack {
    /// Its place in the order of loading, which is also the order of use.
    pub index: usize,
    /// Its key in a usage profile.
    pub fingerprint: u64,
    /// All its experts in the host's memory, from where they are uploaded.
    pub host: HostStack,
    /// All its experts, as a weight of the fallback device.
    pub on_fallback: Buffer,
    /// The cached experts on the GPU, or `None` if it has no slots for them.
    pub cached: Option<SlotBuffer>,
    /// A copy of [`Policy::slots`] on the GPU.
    pub table: Buffer,
    /// The buffers that hold streamed experts for one launch. All the stacks of a kind share them.
    pub streamed: [SlotBuffer; STACKS_PER_TASK],
    /// The policy, which always describes `cached` as it will be once the queued work has run.
    pub policy: Mutex<Arc<Policy>>,
}

/// A buffer on the GPU with room for some experts, whose slots are filled one by one.
#[derive(Clone)]
pub(super) struct SlotBuffer {
    pub buffer: Buffer,
    pub spec: Spec,
}

impl ExpertStack {
    /// Returns the stack behind a buffer that the expert cache has loaded.
    pub fn of(buffer: &Buffer) -> Result<&Arc<Self>> {
        buffer.handle.get()
    }

    pub fn spec(&self) -> &Spec {
        self.host.tensor.spec()
    }

    /// Returns the most experts in one upload.
    pub fn batch_len(&self) -> usize {
        self.streamed[0].spec.shape[0]
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.lock().clone()
    }
}

/// The table on the GPU that gives each streamed expert of one launch its slot.
#[derive(Default)]
pub(super) struct StreamedTable {
    buffer: Option<Buffer>,
    holds: Vec<u32>,
}

impl StreamedTable {
    pub fn make_room(&mut self, gpu: &dyn Device, experts: usize) -> Result<()> {
        if self.buffer.as_ref().is_none_or(|buffer| buffer.bytes < 4 * experts) {
            *self = Self { buffer: Some(gpu.allocate(4 * experts)?), holds: Vec::new() };
        }
        Ok(())
    }

    /// Gives the experts of `batch` the first slots, and returns the table's buffer.
    pub fn set(&mut self, bus: &dyn Bus, experts: usize, batch: &[usize]) -> Result<Buffer> {
        let unloaded = || Error::Internal("the expert cache has no weights".into());
        let buffer = self.buffer.clone().ok_or_else(unloaded)?;
        let mut slots = vec![PADDING; experts];
        (0..).zip(batch).for_each(|(slot, &expert)| slots[expert] = slot);
        if slots != self.holds {
            bus.scatter(&[(0, bytemuck::cast_slice(&slots))], &buffer)?;
            self.holds = slots;
        }
        Ok(buffer)
    }
}

/// Returns the type of a stack like `stack`, with another number of experts.
pub(super) fn resized(stack: &Spec, experts: usize) -> Spec {
    Spec { dtype: stack.dtype, shape: [&[experts], &stack.shape[1..]].concat() }
}
