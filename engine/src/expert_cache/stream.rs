//! The GPU's part of a host step: it computes the cached experts, and then the streamed ones in batches.

use std::sync::Arc;

use strata_core::Result;
use strata_core::offload::SlotCopy;

use super::kernel::ExpertLaunch;
use super::policy::ExpertAssignment;
use super::stack::ExpertStack;
use super::state::ExpertCache;
use super::transfers::Transfers;

impl ExpertCache {
    /// Computes the experts of `placements` from their slots in the cache.
    pub(super) fn launch_cached(
        &self,
        transfers: &mut Transfers,
        call: ExpertLaunch,
        placements: &[(usize, usize)],
    ) -> Result<()> {
        let Some(kernel) = &call.kernels.for_cached else { return Ok(()) };
        let placements = placements.iter().copied();
        let table = transfers.table.set(self.gpu_bus()?, call.kernels.experts, placements)?;
        let cached = Vec::from_iter(call.stacks()?.iter().filter_map(|stack| stack.cached()));
        self.gpu.launch(&call.on_gpu(kernel, cached.iter().map(|x| &x.buffer), &table))
    }

    /// Starts the uploads of a step's streamed experts.
    pub(super) fn start_uploads(
        &self,
        transfers: &mut Transfers,
        stacks: &[&Arc<ExpertStack>],
        assignment: &ExpertAssignment,
    ) -> Result<()> {
        let lists = [&assignment.prefetched, &assignment.streamed];
        transfers.queue.order(lists.iter().flat_map(|x| transfers.uploads(stacks, x)).collect());
        transfers.queue.run(self.gpu_bus()?)
    }

    /// Queues the GPU's work on the uploads of [`Self::start_uploads`].
    pub(super) fn stream(
        &self,
        transfers: &mut Transfers,
        calls: &[ExpertLaunch],
        stacks: &[&Arc<ExpertStack>],
        assignment: &ExpertAssignment,
    ) -> Result<()> {
        let batch_len = transfers.batch_len(stacks);
        let lists = [&assignment.prefetched, &assignment.streamed];
        for batch in lists.iter().flat_map(|experts| experts.chunks(batch_len)) {
            let copy = |&(expert, slot): &_| {
                Some(SlotCopy { index: batch.iter().position(|&x| x == expert)?, slot })
            };
            let admitted = Vec::from_iter(assignment.admitted.iter().filter_map(copy));
            for &call in calls {
                self.launch_batch(transfers, call, batch, &admitted)?;
                transfers.queue.run(self.gpu_bus()?)?;
            }
        }
        Ok(())
    }

    /// Places the next uploads, which are one batch of experts for `call`, and computes the batch.
    /// If all of it is `admitted` to the cache, it is computed there and placed nowhere else.
    fn launch_batch(
        &self,
        transfers: &mut Transfers,
        call: ExpertLaunch,
        batch: &[usize],
        admitted: &[SlotCopy],
    ) -> Result<()> {
        let bus = self.gpu_bus()?;
        let stacks = call.stacks()?;
        let Transfers { streamed, table, queue } = transfers;
        let is_cached = admitted.len() == batch.len() && !stacks.iter().any(|x| x.is_lent());
        let in_order =
            Vec::from_iter((0..batch.len()).map(|index| SlotCopy { index, slot: index }));
        let slots = if is_cached { admitted } else { &in_order };
        // The table changes while the GPU would wait for the uploads anyway.
        let placements = slots.iter().map(|copy| (batch[copy.index], copy.slot));
        let table = table.set(bus, call.kernels.experts, placements)?;

        let mut buffers = Vec::new();
        for (index, stack) in stacks.into_iter().enumerate() {
            let cached = stack.cached().filter(|_| !admitted.is_empty());
            let mut targets = Vec::from_iter(cached.as_ref().map(|cached| (admitted, cached)));
            targets.extend((!is_cached).then(|| (slots, &streamed[stack.spec()][index])));
            queue.place_next(bus, &targets)?;
            buffers.extend(targets.last().map(|(_, slot_buffer)| slot_buffer.buffer.clone()));
        }
        let kernel = call.kernels.for_cached.as_ref().filter(|_| is_cached);
        let kernel = kernel.unwrap_or(&call.kernels.for_streamed);
        self.gpu.launch(&call.on_gpu(kernel, buffers.iter(), &table))
    }
}
