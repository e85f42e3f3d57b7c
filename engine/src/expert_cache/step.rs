//! The host's step at a layer of experts: it reads the router's ids, assigns the missed experts,
//! and keeps the GPU, the bus and the fallback device busy at once.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use strata_core::offload::{Activity, SlotCopy};
use strata_core::task::OperandId;
use strata_core::{Buffer, Error, Launch, PADDING, Result};

use super::fallback::FallbackWork;
use super::kernel::ExpertLaunch;
use super::policy::{ExpertAssignment, MissHandling, Policy};
use super::stack::ExpertStack;
use super::state::{ExpertCache, ExpertCacheState};
use super::upload::Upload;

/// The router's choices and the experts' input, as read back from the GPU.
struct Routing {
    /// The chosen experts. An id is [`PADDING`] if an outer expert cache computes that choice
    /// itself.
    ids: Vec<u32>,
    input: Vec<u8>,
}

impl ExpertCache {
    /// Runs one launch of experts, or two of which the first leads to the second.
    pub(super) fn step(&self, state: &mut ExpertCacheState, launches: &[Launch]) -> Result<()> {
        let calls = Vec::from_iter(launches.iter().filter_map(ExpertLaunch::of));
        let stacks = calls.iter().map(|call| call.stacks()).collect::<Result<Vec<_>>>()?;
        // The stacks of a layer have different policies only if one was launched without the others.
        let shared = stacks[0][0].policy();
        stacks.iter().flatten().try_for_each(|stack| self.sync_slots(state, stack, &shared))?;

        let first = calls[0].kernels;
        let mut done = Activity::default();
        let miss_handling = match first.for_fallback {
            Some(_) => MissHandling::ByCost(self.costs(state)?),
            None => MissHandling::StreamAll,
        };
        let routing = self.read_routing(state, calls[0], &mut done.transfer)?;
        let choices = routing.ids.len();
        let mut policy = Policy::clone(&shared);
        let assignment =
            policy.assign(&routing.ids, first.task.spec(first.ids).row_len(), miss_handling);

        let started = Instant::now();
        let bytes_before = state.upload_queue.bytes;
        let sending_before = state.upload_queue.sending;
        let work = (!assignment.on_fallback.is_empty())
            .then(|| self.fallback_work(state, &calls, routing, &assignment));
        let replies = work.transpose()?.map(|work| self.fallback.start(work));
        let mut uploads = uploads_for(&stacks, &assignment);
        uploads.extend(next_layer_uploads(&state.stacks, &stacks, choices, miss_handling));
        state.upload_queue.order(uploads);
        self.queue_gpu_work(state, &calls, &assignment, &Arc::new(policy))?;
        if replies.is_some() {
            self.gpu_bus()?.flush()?;
        }
        for (call, replies) in calls.iter().filter_map(|call| Some((call, replies.as_ref()?))) {
            let rows = self.fallback.next(replies, self.options.deadline)?;
            let len = 4 * call.kernels.task.spec(call.kernels.output).row_len();
            let each = rows.runs.iter().flat_map(|(at, x)| (*at..).step_by(len).zip(x.chunks(len)));
            self.gpu_bus()?.scatter(&Vec::from_iter(each), &call.buffers[call.kernels.output])?;
            done.cpu = rows.time;
        }

        let unhidden = started.elapsed().saturating_sub(done.cpu);
        done.transfer += unhidden.min(state.upload_queue.sending - sending_before);
        done.bus_bytes = state.upload_queue.bytes - bytes_before;
        // A choice is counted at the first task of its layer.
        if first.task.spec(first.input).shape.len() == 2 {
            [done.hits, done.sent, done.helped] = assignment.choices;
        }
        self.totals.lock().add(done);
        let for_fallback = calls[calls.len() - 1].kernels.for_fallback.as_ref();
        state.on_fallback = (
            assignment.on_fallback,
            for_fallback.map(|kernel| kernel.rounding).unwrap_or_default(),
        );
        Ok(())
    }

    /// Reads the routing back. The cached experts need nothing from the host, so they run
    /// meanwhile. `late` is set to the time spent waiting for earlier uploads.
    fn read_routing(
        &self,
        state: &mut ExpertCacheState,
        call: ExpertLaunch,
        late: &mut Duration,
    ) -> Result<Routing> {
        let kernels = call.kernels;
        let deadline = self.options.deadline;
        let input = kernels.for_fallback.as_ref().map(|_| kernels.input);
        let operands = input.into_iter().chain(kernels.wanted).chain([kernels.ids]);
        let bytes = |id| kernels.task.spec(id).bytes();
        let read = self
            .gpu
            .read_starts(&Vec::from_iter(operands.map(|id| (&call.buffers[id], bytes(id)))))?;
        self.launch_cached(call)?;
        *late = state.upload_queue.catch_up(deadline)?;

        let mut input = read.wait(deadline)?;
        let mut last = |id| -> Vec<u32> {
            bytemuck::pod_collect_to_vec(&input.split_off(input.len() - bytes(id)))
        };
        let mut ids = last(kernels.ids);
        let wanted = kernels.wanted.map(last);
        ids.iter_mut().for_each(|id| *id = (kernels.experts as u32 - 1).min(*id));
        if let Some(wanted) = wanted {
            ids.iter_mut().for_each(|id| *id = wanted[*id as usize]);
        }
        Ok(Routing { ids, input })
    }

    fn launch_cached(&self, call: ExpertLaunch) -> Result<()> {
        let stacks = call.stacks()?;
        let Some(kernel) = &call.kernels.for_cached else {
            return Ok(());
        };
        let slot_buffers =
            stacks.iter().flat_map(|stack| &stack.cached).map(|slot_buffer| &slot_buffer.buffer);
        self.gpu.launch(&call.on_gpu(kernel, slot_buffers, &stacks[0].table))
    }

    /// Queues all that the GPU and the bus have left to do.
    fn queue_gpu_work(
        &self,
        state: &mut ExpertCacheState,
        calls: &[ExpertLaunch],
        assignment: &ExpertAssignment,
        next: &Arc<Policy>,
    ) -> Result<()> {
        state.upload_queue.run(self.gpu_bus()?)?;
        for (index, &call) in calls.iter().enumerate() {
            if index > 0 {
                self.launch_cached(call)?;
            }
            let stacks = call.stacks()?;
            for batch in assignment.batches(stacks[0].batch_len()) {
                self.launch_streamed(state, call, batch, assignment)?;
            }
            stacks.iter().try_for_each(|stack| self.set_policy(stack, next))?;
        }
        Ok(())
    }

    /// Places one batch of streamed experts, caches those that were admitted, and computes the
    /// batch.
    fn launch_streamed(
        &self,
        state: &mut ExpertCacheState,
        call: ExpertLaunch,
        batch: &[usize],
        assignment: &ExpertAssignment,
    ) -> Result<()> {
        let bus = self.gpu_bus()?;
        let stacks = call.stacks()?;
        let table = state.streamed_table.set(bus, call.kernels.experts, batch)?;
        let to_streamed =
            Vec::from_iter((0..batch.len()).map(|index| SlotCopy { index, slot: index }));
        let admit = |&(expert, slot): &_| {
            Some(SlotCopy { index: batch.binary_search(&expert).ok()?, slot })
        };
        let to_cached = Vec::from_iter(assignment.admitted.iter().filter_map(admit));
        for (index, stack) in stacks.iter().enumerate() {
            let mut slot_buffers = vec![(&stack.streamed[index], to_streamed.clone())];
            slot_buffers
                .extend(stack.cached.iter().map(|slot_buffer| (slot_buffer, to_cached.clone())));
            state.upload_queue.place_next(bus, &slot_buffers)?;
        }
        let slot_buffers =
            stacks.iter().enumerate().map(|(index, stack)| &stack.streamed[index].buffer);
        self.gpu.launch(&call.on_gpu(&call.kernels.for_streamed, slot_buffers, &table))?;
        state.upload_queue.run(bus)
    }

    /// Returns the writes and launches with which the fallback device computes its experts.
    fn fallback_work(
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
        let mut work = FallbackWork { writes: Vec::new(), launches: Vec::new() };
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
            let ranges = runs(&rows, 4 * kernels.task.spec(kernels.output).row_len());
            work.launches.push((
                Launch { kernel: kernel.clone(), buffers },
                cpu_scratch.output.clone(),
                ranges,
            ));
        }
        let bytes = |words: &[u32]| bytemuck::cast_slice(words).to_vec();
        if let Some(cpu_scratch) = shared_scratch {
            work.writes.push((cpu_scratch.ids.clone(), bytes(&routing.ids)));
            work.writes.push((cpu_scratch.table.clone(), bytes(&table)));
            work.writes.push((cpu_scratch.input.clone(), routing.input));
        }
        Ok(work)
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

/// Returns a step's uploads, in the order in which its tasks use them.
fn uploads_for(stacks: &[Vec<&Arc<ExpertStack>>], assignment: &ExpertAssignment) -> Vec<Upload> {
    let of_task = |stacks| {
        [&assignment.prefetched, &assignment.streamed].map(|x| Upload::in_batches(stacks, x))
    };
    stacks.iter().flat_map(|stacks| of_task(stacks)).flatten().collect()
}

/// Predicts the first uploads of the next layer, if that is built like this one. A wrong prediction
/// costs only time.
fn next_layer_uploads(
    all: &[Weak<ExpertStack>],
    stacks: &[Vec<&Arc<ExpertStack>>],
    choices: usize,
    miss_handling: MissHandling,
) -> Vec<Upload> {
    let count = stacks.iter().flatten().count();
    let successor = |stack: &&Arc<ExpertStack>| {
        let next = all.get(stack.index + count)?.upgrade();
        next.filter(|next| next.spec().shape[0] == stack.spec().shape[0])
    };
    let of_task = |stacks: &Vec<_>| stacks.iter().map(successor).collect::<Option<Vec<_>>>();
    let Some(next) = stacks.iter().map(of_task).collect::<Option<Vec<_>>>() else {
        return Vec::new();
    };
    let prefetched = next[0][0].policy().prefetched(choices, miss_handling);
    // If the routing can add streamed experts, their uploads come before the second task's.
    let tasks =
        if matches!(miss_handling, MissHandling::StreamAll) { &next[..] } else { &next[..1] };
    tasks.iter().flat_map(|x| Upload::in_batches(&Vec::from_iter(x), &prefetched)).collect()
}

/// Returns the byte ranges of `rows`, which are in rising order. Neighbouring rows share a range.
fn runs(rows: &[usize], row_bytes: usize) -> Vec<Range<usize>> {
    let runs = rows.chunk_by(|a, b| a + 1 == *b);
    runs.map(|run| run[0] * row_bytes..(run[0] + run.len()) * row_bytes).collect()
}
