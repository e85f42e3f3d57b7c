//! Loads a stack of experts, and fills its slots on the GPU as a policy asks.

use std::sync::{Arc, Once};

use parking_lot::Mutex;
use strata_core::offload::{Bus, HostStack, SlotCopy};
use strata_core::{Buffer, Error, Handle, PADDING, Result, Tensor};

use super::policy::{ExpertUsage, Policy};
use super::stack::{ExpertStack, SlotBuffer};
use super::state::{ExpertCache, ExpertCacheState};
use super::{options, profile};

impl ExpertCache {
    /// Allocates a stack's buffers, and uploads the experts that are cached at the start.
    pub(super) fn load_stack(
        &self,
        state: &mut ExpertCacheState,
        weight: &Tensor,
    ) -> Result<Buffer> {
        let bus = self.gpu_bus()?;
        let options = &self.options;
        let spec = weight.spec();
        let experts = spec.shape[0];
        let slots = self.slots(spec);
        let fingerprint = profile::fingerprint(weight)?;
        let usage = self.usage(fingerprint, experts, state.stacks.is_empty())?;
        state.transfers.make_room(&*self.gpu, bus, spec, options)?;
        if let Some(transfers) = &mut state.loan {
            transfers.make_room(&*self.gpu, bus, spec, &self.loan_options)?;
        }

        let host = if options.pin { pin_if_allowed(bus, weight)? } else { weight.clone().into() };
        let stack = Arc::new(ExpertStack {
            fingerprint,
            on_fallback: self.fallback.device.load_weight(&host.tensor)?,
            host,
            cached: Mutex::new((slots > 0).then(|| SlotBuffer::new(bus, spec, slots)).transpose()?),
            table: self.gpu.allocate(4 * experts)?,
            policy: Mutex::new(Arc::new(Policy::new(ExpertUsage::none(experts), 0, 0))),
        });
        let policy = Policy::new(usage, slots, options::part(spec, options.held_elsewhere));
        self.sync_slots(state, &stack, &Arc::new(policy))?;
        state.stacks.push(Arc::downgrade(&stack));
        Ok(Buffer { handle: Handle::new(stack), bytes: spec.bytes() })
    }

    /// Returns a stack's usage from the profile, if there is one. A stack that no run has needed,
    /// such as an MTP head's, may be missing from it.
    fn usage(&self, fingerprint: u64, experts: usize, is_first: bool) -> Result<ExpertUsage> {
        let Some((path, profile)) = self.options.profile.as_ref().zip(self.profile.as_ref()) else {
            return Ok(ExpertUsage::none(experts));
        };
        match profile.0.get(&fingerprint) {
            Some(usage) if usage.counts.len() == experts => Ok(usage.clone()),
            Some(_) => Err(profile::refusal(path, format!("a line lacks its {experts} counts"))),
            None if is_first => Err(profile::refusal(path, "is for other weights")),
            None => Ok(ExpertUsage::none(experts)),
        }
    }

    /// Gives a stack another policy, and uploads the experts that its slots then lack.
    pub(super) fn sync_slots(
        &self,
        state: &mut ExpertCacheState,
        stack: &Arc<ExpertStack>,
        policy: &Arc<Policy>,
    ) -> Result<()> {
        let earlier = stack.policy();
        let slots = policy.slots();
        if earlier.slots() != slots {
            self.fill_slots(state, stack, slots, |expert| {
                slots[expert] != earlier.slots()[expert]
            })?;
        }
        self.set_policy(stack, policy)
    }

    /// Uploads each expert that has one of `slots` and `is_lacking` there.
    pub(super) fn fill_slots(
        &self,
        state: &mut ExpertCacheState,
        stack: &Arc<ExpertStack>,
        slots: &[u32],
        is_lacking: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let Some(slot_buffer) = stack.cached() else { return Ok(()) };
        let transfers = &mut state.transfers;
        let new =
            Vec::from_iter((0..slots.len()).filter(|&x| slots[x] != PADDING && is_lacking(x)));
        transfers.queue.order(transfers.uploads(&[stack], &new));
        for batch in new.chunks(transfers.batch_len(&[stack])) {
            let moves = batch.iter().enumerate();
            let moves = moves.map(|(index, &id)| SlotCopy { index, slot: slots[id] as usize });
            transfers.queue.place_next(self.gpu_bus()?, &Vec::from_iter(moves), &slot_buffer)?;
        }
        Ok(())
    }

    /// Gives a stack a policy whose slots have already been filled, and updates its table on the
    /// GPU.
    pub(super) fn set_policy(&self, stack: &ExpertStack, policy: &Arc<Policy>) -> Result<()> {
        let earlier = std::mem::replace(&mut *stack.policy.lock(), policy.clone());
        if earlier.slots() == policy.slots() {
            return Ok(());
        }
        self.gpu_bus()?.scatter(&[(0, bytemuck::cast_slice(policy.slots()))], &stack.table)
    }
}

/// Pins a stack, unless the system will lock no more RAM. Windows locks at most half of it.
fn pin_if_allowed(bus: &dyn Bus, weight: &Tensor) -> Result<HostStack> {
    static WARNING: Once = Once::new();
    match bus.pin(weight) {
        Err(error @ Error::OutOfMemory { .. }) => {
            WARNING.call_once(|| tracing::warn!("{error}; some experts stay unpinned, and slower"));
            Ok(weight.clone().into())
        }
        result => result,
    }
}
