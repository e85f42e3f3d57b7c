//! Streams a host step's experts to the GPU in batches, and computes them there.

use std::sync::Arc;

use strata_core::Result;
use strata_core::offload::{SlotCopy, StagingBuffer};

use super::kernel::ExpertLaunch;
use super::policy::{ExpertAssignment, Policy};
use super::stack::ExpertStack;
use super::state::ExpertCache;
use super::transfers::Transfers;

/// One batch of experts that has been computed, and is still in a staging buffer for each stack.
pub(super) type Staged<'a> = Vec<(&'a Arc<ExpertStack>, StagingBuffer)>;

impl ExpertCache {
    /// Queues the GPU's work on the `prefetched` experts, if they are few enough to stay in their
    /// staging buffers until the routing tells which of them to cache.
    pub(super) fn stream_early<'a>(
        &self,
        transfers: &mut Transfers,
        calls: &[ExpertLaunch<'a>],
        stacks: &[&Arc<ExpertStack>],
        prefetched: &[usize],
    ) -> Result<Staged<'a>> {
        let is_one_batch = (1..=transfers.batch_len(stacks)).contains(&prefetched.len());
        if !is_one_batch || transfers.queue.staging_buffers() < stacks.len() {
            return Ok(Vec::new());
        }
        transfers.queue.order(transfers.uploads(stacks, prefetched));
        let staged = calls.iter().map(|&call| self.launch_streamed(transfers, call, prefetched));
        Ok(staged.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Queues the rest of a step's uploads and the GPU's work on them, after which the stacks hold
    /// what `policy` says. `early` is from [`Self::stream_early`].
    pub(super) fn stream(
        &self,
        transfers: &mut Transfers,
        calls: &[ExpertLaunch],
        stacks: &[&Arc<ExpertStack>],
        early: Staged,
        assignment: &ExpertAssignment,
        policy: &Arc<Policy>,
    ) -> Result<()> {
        let lists = [&assignment.prefetched, &assignment.streamed];
        let lists = &lists[usize::from(!early.is_empty())..];
        transfers.queue.order(lists.iter().flat_map(|x| transfers.uploads(stacks, x)).collect());
        transfers.queue.run(self.gpu_bus()?)?;
        // The slots and their tables change while the GPU would wait for the uploads anyway.
        self.admit(transfers, early, &assignment.prefetched, assignment)?;
        stacks.iter().try_for_each(|stack| self.set_policy(stack, policy))?;
        let batch_len = transfers.batch_len(stacks);
        for batch in lists.iter().flat_map(|experts| experts.chunks(batch_len)) {
            for &call in calls {
                let staged = self.launch_streamed(transfers, call, batch)?;
                self.admit(transfers, staged, batch, assignment)?;
            }
        }
        Ok(())
    }

    /// Places the next uploads, which are one batch of experts for `call`, and computes the batch.
    fn launch_streamed<'a>(
        &self,
        transfers: &mut Transfers,
        call: ExpertLaunch<'a>,
        batch: &[usize],
    ) -> Result<Staged<'a>> {
        let bus = self.gpu_bus()?;
        let Transfers { streamed, table, queue } = transfers;
        let table = table.set(bus, call.kernels.experts, batch)?;
        let moves = Vec::from_iter((0..batch.len()).map(|index| SlotCopy { index, slot: index }));
        let mut staged = Vec::new();
        let mut buffers = Vec::new();
        for (index, stack) in call.stacks()?.into_iter().enumerate() {
            let slot_buffer = &streamed[stack.spec()][index];
            let staging = queue.take_next(bus)?;
            bus.place(&staging, &moves, &slot_buffer.buffer, &slot_buffer.spec)?;
            staged.push((stack, staging));
            buffers.push(&slot_buffer.buffer);
        }
        self.gpu.launch(&call.on_gpu(&call.kernels.for_streamed, buffers.into_iter(), &table))?;
        Ok(staged)
    }

    /// Caches those experts of a batch that were admitted, and reuses its staging buffers.
    fn admit(
        &self,
        transfers: &mut Transfers,
        staged: Staged,
        batch: &[usize],
        assignment: &ExpertAssignment,
    ) -> Result<()> {
        let bus = self.gpu_bus()?;
        let copy = |&(expert, slot): &_| {
            Some(SlotCopy { index: batch.iter().position(|&x| x == expert)?, slot })
        };
        let moves = Vec::from_iter(assignment.admitted.iter().filter_map(copy));
        for (stack, staging) in staged {
            if let Some(cached) = stack.cached().filter(|_| !moves.is_empty()) {
                bus.place(&staging, &moves, &cached.buffer, &cached.spec)?;
            }
            transfers.queue.release(staging);
        }
        transfers.queue.run(bus)
    }
}
