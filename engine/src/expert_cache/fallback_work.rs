//! Prepares the fallback device's part of a host step.

use strata_core::offload::HostStep;
use strata_core::task::OperandId;
use strata_core::{Buffer, Error, Launch, PADDING, Result};

use super::fallback::FallbackWork;
use super::kernel::ExpertLaunch;
use super::policy::ExpertAssignment;
use super::stack::ExpertStack;
use super::state::{ExpertCache, ExpertCacheState};
use super::step::Routing;

impl ExpertCache {
    /// Returns the writes and launches with which the fallback device computes its experts.
    pub(super) fn fallback_work(
        &self,
        state: &mut ExpertCacheState,
        calls: &[ExpertLaunch],
        routing: Routing,
        assignment: &ExpertAssignment,
    ) -> Result<FallbackWork> {
        let mut table = vec![PADDING; calls[0].kernels.experts];
        assignment.on_fallback.iter().for_each(|&expert| table[expert] = expert as u32);
        let is_on_fallback = |id: u32| table.get(id as usize).is_some_and(|&slot| slot != PADDING);
        let rows =
            Vec::from_iter((0..routing.ids.len()).filter(|&x| is_on_fallback(routing.ids[x])));
        // The fallback device takes a padding id for the last expert, so it may compute rows that
        // nobody reads.
        let mut launches = Vec::new();
        let mut shared_scratch = None;
        let mut input = None;
        for &call in calls {
            let kernels = call.kernels;
            let absent = || Error::Internal("a streamed task was given to the CPU".into());
            let kernel = kernels.for_fallback.as_ref().ok_or_else(absent)?;
            let cpu_scratch = call.cpu_scratch(&*self.fallback.device, kernel)?;
            let shared_scratch = *shared_scratch.get_or_insert(cpu_scratch);
            let source = input.replace(&cpu_scratch.output).unwrap_or(&cpu_scratch.input);
            let operands = (0..kernels.task.operands.len()).map(|id| match id {
                _ if id == kernels.input => Ok(source.clone()),
                _ if id == kernels.ids => Ok(shared_scratch.ids.clone()),
                _ if id == kernels.output => Ok(cpu_scratch.output.clone()),
                _ if Some(id) == kernels.wanted => Ok(shared_scratch.table.clone()),
                _ => self.on_fallback(state, call, id),
            });
            let mut buffers = operands.collect::<Result<Vec<_>>>()?;
            buffers
                .extend([&shared_scratch.table].into_iter().chain(&cpu_scratch.scratch).cloned());
            launches.push(Launch::new(kernel.clone(), buffers));
        }
        let (Some(shared_scratch), Some(output)) = (shared_scratch, input) else {
            return Err(Error::Internal("a host step has no launch".into()));
        };
        launches[0].host_step = Some(HostStep { has_second: calls.len() > 1, next: None });
        let last = calls[calls.len() - 1].kernels;
        let row_bytes = 4 * last.task.spec(last.output).row_len();
        let offsets = rows.iter().map(|row| row * row_bytes).collect();
        let bytes = |words: &[u32]| bytemuck::cast_slice(words).to_vec();
        let writes = vec![
            (shared_scratch.ids.clone(), bytes(&routing.ids)),
            (shared_scratch.table.clone(), bytes(&table)),
            (shared_scratch.input.clone(), routing.input),
        ];
        Ok(FallbackWork { writes, launches, output: output.clone(), offsets, row_bytes })
    }

    /// Returns the fallback device's copy of an operand, which is a stack, a bias or a norm.
    fn on_fallback(
        &self,
        state: &mut ExpertCacheState,
        call: ExpertLaunch,
        operand: OperandId,
    ) -> Result<Buffer> {
        let buffer = &call.buffers[operand];
        let fallback = &self.fallback.device;
        if call.kernels.stacks.contains(&operand) {
            return Ok(ExpertStack::of(buffer)?.on_fallback.clone());
        }
        state.weight_copies.get(buffer, || {
            let len = call.kernels.task.spec(operand).bytes();
            let bytes = self.gpu.read(buffer, 0, len)?.wait(self.options.deadline)?;
            let copy = fallback.allocate(len)?;
            fallback.write(&copy, 0, &bytes).map(|()| copy)
        })
    }
}
