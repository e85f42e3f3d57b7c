//! Lends the memory of cached experts to a long step or to the KV cache, and takes it back.
//!
//! For a step, whole stacks give up their slots, the last loaded first. Their policies go on as before, so a
//! loan changes no result: the experts that they count as cached are streamed instead.
//! The KV cache keeps its memory for long, so for that every stack gives up its weakest experts.

use std::cmp::Reverse;
use std::sync::Arc;

use strata_core::Result;

use super::sizes::Stacks;
use super::stack::SlotBuffer;
use super::state::{ExpertCache, ExpertCacheState, check_share};

impl ExpertCache {
    /// Frees at least `bytes`, and room for the larger transfers, which it then allocates.
    pub(super) fn lend_slots(&self, state: &mut ExpertCacheState, bytes: usize) -> Result<()> {
        let mut stacks = state.live_stacks();
        let specs = Stacks::from_iter(stacks.iter().map(|stack| stack.spec().clone()));
        let page = self.gpu.memory_info().page as usize;
        let buffers = specs.buffers(&self.loan_options).into_iter();
        let sizes = buffers.filter(|(spec, _)| spec.bytes() >= page);
        let mut lacking = bytes + sizes.map(|(x, count)| (x.bytes() + page) * count).sum::<usize>();
        for stack in stacks.iter().rev() {
            if lacking > 0 {
                *stack.cached.lock() = None;
                lacking = lacking.saturating_sub(stack.slots() * stack.expert_bytes());
            }
        }
        // Some drivers free a buffer only at a wait.
        self.gpu.wait(self.options.deadline)?;
        let mut transfers = state.loan.take().unwrap_or_default();
        // The largest batch goes first, so that the staging buffers are allocated only once.
        stacks.sort_by_key(|stack| Reverse(self.loan_options.batch_bytes(stack.spec())));
        for stack in &stacks {
            transfers.make_room(&*self.gpu, self.gpu_bus()?, stack.spec(), &self.loan_options)?;
        }
        state.loan = Some(transfers);
        Ok(())
    }

    /// Frees all slots, and cuts or extends each policy to `share`.
    pub(super) fn resize_slots(&self, state: &mut ExpertCacheState, share: f64) -> Result<()> {
        check_share(share)?;
        *self.share.lock() = share;
        state.loan = None;
        for stack in state.live_stacks() {
            *stack.cached.lock() = None;
            stack.set_policy(&Arc::new(stack.policy().resized(self.slots(stack.spec()))));
        }
        self.gpu.wait(self.options.deadline)
    }

    /// Gives every stack its slots again, and fills them.
    pub(super) fn reclaim_slots(&self, state: &mut ExpertCacheState) -> Result<()> {
        state.loan = None;
        self.gpu.wait(self.options.deadline)?;
        for stack in state.live_stacks().iter().filter(|stack| stack.is_lent()) {
            let slot_buffer = SlotBuffer::new(self.gpu_bus()?, stack.spec(), stack.slots())?;
            *stack.cached.lock() = Some(slot_buffer);
            let filled =
                self.fill_slots(&mut state.transfers, &[stack], &stack.policy().placements());
            // Slots that lack their experts must not be used.
            filled.inspect_err(|_| *stack.cached.lock() = None)?;
        }
        Ok(())
    }
}
