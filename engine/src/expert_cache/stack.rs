//! A stack of experts in all the places where the expert cache keeps it.

use std::sync::Arc;

use parking_lot::Mutex;
use strata_core::offload::{Bus, HostStack};
use strata_core::{Buffer, Result, Spec};

use super::policy::Policy;

/// The most stacks that one task reads. It has one, or two of the same kind, such as gate and up.
pub(super) const STACKS_PER_TASK: usize = 2;

/// One weight `[experts, N, K]` of a layer, such as the up projections of all its experts.
pub(super) struct ExpertStack {
    /// Its key in a usage profile.
    pub fingerprint: u64,
    /// All its experts in the host's memory, from where they are uploaded.
    pub host: HostStack,
    /// All its experts, as a weight of the fallback device.
    pub on_fallback: Buffer,
    /// The cached experts on the GPU. It is `None` if there are no slots, or their memory is lent.
    pub cached: Mutex<Option<SlotBuffer>>,
    /// The policy, which always describes `cached` as it will be once the queued work has run.
    pub policy: Mutex<Arc<Policy>>,
}

/// A buffer on the GPU with room for some experts, whose slots are filled one by one.
#[derive(Clone)]
pub(super) struct SlotBuffer {
    pub buffer: Buffer,
    pub spec: Spec,
}

impl SlotBuffer {
    /// Allocates room for `slots` experts of a stack like `stack`.
    pub fn new(bus: &dyn Bus, stack: &Spec, slots: usize) -> Result<Self> {
        let spec = resized(stack, slots);
        bus.allocate_stack(&spec).map(|buffer| Self { buffer, spec })
    }
}

impl ExpertStack {
    /// Returns the stack behind a buffer that the expert cache has loaded.
    pub fn of(buffer: &Buffer) -> Result<&Arc<Self>> {
        buffer.handle.get()
    }

    pub fn spec(&self) -> &Spec {
        self.host.tensor.spec()
    }

    pub fn expert_bytes(&self) -> usize {
        self.spec().bytes() / self.spec().shape[0]
    }

    pub fn cached(&self) -> Option<SlotBuffer> {
        self.cached.lock().clone()
    }

    /// Returns the number of experts that it caches.
    pub fn slots(&self) -> usize {
        self.policy.lock().capacity()
    }

    pub fn is_lent(&self) -> bool {
        self.slots() > 0 && self.cached.lock().is_none()
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.lock().clone()
    }

    /// Sets a policy whose slots have been filled, or will be by work that is queued next.
    pub fn set_policy(&self, policy: &Arc<Policy>) {
        *self.policy.lock() = policy.clone();
    }
}

/// Returns the type of a stack like `stack`, with another number of experts.
pub(super) fn resized(stack: &Spec, experts: usize) -> Spec {
    Spec { dtype: stack.dtype, shape: [&[experts], &stack.shape[1..]].concat() }
}
