//! Loads a stack of experts, and fills its slots on the GPU as a policy asks.

use std::sync::{Arc, Once};

use parking_lot::Mutex;
use strata_core::offload::{Bus, HostStack, SlotCopy};
use strata_core::{Buffer, Error, Handle, Result, Tensor};

use super::policy::{ExpertUsage, Policy};
use super::stack::{ExpertStack, SlotBuffer, resized};
use super::state::{ExpertCache, ExpertCacheState};
use super::transfers::Transfers;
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

        if let Some(watchdog) = &options.watchdog {
            let cached = if watchdog.takes_ram(&*self.gpu) { slots } else { 0 };
            let pinned = if options.pin { experts } else { 0 };
            watchdog.check(resized(spec, cached + pinned).bytes())?;
        }
        let host = if options.pin { pin_if_allowed(bus, weight)? } else { weight.clone().into() };
        let stack = Arc::new(ExpertStack {
            fingerprint,
            on_fallback: self.fallback.device.load_weight(&host.tensor)?,
            host,
            cached: Mutex::new((slots > 0).then(|| SlotBuffer::new(bus, spec, slots)).transpose()?),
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
        if !Arc::ptr_eq(&earlier, policy) {
            let mut lacking = policy.placements();
            lacking.retain(|&(expert, slot)| earlier.slots()[expert] != slot as u32);
            self.fill_slots(&mut state.transfers, &[stack], &lacking)?;
            stack.set_policy(policy);
        }
        Ok(())
    }

    /// Uploads experts, each to its slot, in those of `stacks` that have their slots.
    pub(super) fn fill_slots(
        &self,
        transfers: &mut Transfers,
        stacks: &[&Arc<ExpertStack>],
        placements: &[(usize, usize)],
    ) -> Result<()> {
        let with_slots = stacks.iter().filter_map(|&stack| Some((stack, stack.cached()?)));
        let (stacks, slot_buffers): (Vec<_>, Vec<_>) = with_slots.unzip();
        if placements.is_empty() || stacks.is_empty() {
            return Ok(());
        }
        let experts = Vec::from_iter(placements.iter().map(|&(expert, _)| expert));
        transfers.queue.order(transfers.uploads(&stacks, &experts));
        for batch in placements.chunks(transfers.batch_len(&stacks)) {
            let moves =
                batch.iter().enumerate().map(|(index, &(_, slot))| SlotCopy { index, slot });
            let moves = Vec::from_iter(moves);
            for slot_buffer in &slot_buffers {
                transfers.queue.place_next(self.gpu_bus()?, &[(&moves, slot_buffer)])?;
            }
        }
        Ok(())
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
