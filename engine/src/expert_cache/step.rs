//! The host's step at a layer of experts: learn the ids, share the experts out, and keep the GPU,
//! the bus and the helper busy at once.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use strata_core::offload::{Activity, Bus, SlotCopy};
use strata_core::task::OperandId;
use strata_core::{Buffer, Device, Error, Launch, PADDING, Result};

use super::conveyor::Parcel;
use super::helper::Job;
use super::kernel::Call;
use super::stack::Stack;
use super::{Deal, ExpertCache, Policy, Sharing, State, lock};

/// The slots of the guests of one launch.
#[derive(Default)]
pub(super) struct GuestTable {
    buffer: Option<Buffer>,
    holds: Vec<u32>,
}

impl GuestTable {
    pub fn make_room(&mut self, gpu: &dyn Device, experts: usize) -> Result<()> {
        if self.buffer.as_ref().is_none_or(|buffer| buffer.bytes < 4 * experts) {
            *self = Self { buffer: Some(gpu.allocate(4 * experts)?), holds: Vec::new() };
        }
        Ok(())
    }

    fn set(&mut self, bus: &dyn Bus, experts: usize, wave: &[usize]) -> Result<Buffer> {
        let unloaded = || Error::Input("the expert cache has no weights".into());
        let (buffer, mut slots) =
            (self.buffer.clone().ok_or_else(unloaded)?, vec![PADDING; experts]);
        (0..).zip(wave).for_each(|(slot, &expert)| slots[expert] = slot);
        if slots != self.holds {
            bus.scatter(&[(0, bytemuck::cast_slice(&slots))], &buffer)?;
            self.holds = slots;
        }
        Ok(buffer)
    }
}

/// What the GPU had computed when it came to the experts.
struct Routing {
    /// [`PADDING`] for a choice that is not ours to compute.
    ids: Vec<u32>,
    input: Vec<u8>,
}

impl ExpertCache {
    /// `launches` are one task of experts, or two of which the first leads to the second.
    pub(super) fn step(&self, state: &mut State, launches: &[Launch]) -> Result<()> {
        let calls = Vec::from_iter(launches.iter().filter_map(Call::of));
        let stacks = calls.iter().map(|call| call.stacks()).collect::<Result<Vec<_>>>()?;
        // The stacks of a layer part ways only if one was launched without the others.
        let shared = stacks[0][0].policy();
        stacks.iter().flatten().try_for_each(|stack| self.settle(state, stack, &shared))?;

        let (first, mut done) = (calls[0].routed, Activity::default());
        let sharing = match first.for_helper {
            Some(_) => Sharing::ByCost(self.costs(state, &stacks.concat())?),
            None => Sharing::AllCross,
        };
        let routing = self.await_routing(state, calls[0], &mut done.transfer)?;
        let choices = routing.ids.len();
        let mut policy = Policy::clone(&shared);
        let deal = policy.deal(&routing.ids, first.task.spec(first.ids).row_len(), sharing);

        let (started, before) = (Instant::now(), (state.conveyor.bytes, state.conveyor.sending));
        let job = (!deal.helped.is_empty()).then(|| self.job(state, &calls, routing, &deal));
        let replies = job.transpose()?.map(|job| self.helper.start(job));
        let mut parcels = parcels(&stacks, &deal);
        parcels.extend(foreseen(&state.stacks, &stacks, choices, sharing));
        state.conveyor.order(parcels);
        self.feed(state, &calls, &deal, &Arc::new(policy))?;
        if replies.is_some() {
            self.gpu_bus()?.flush()?;
        }
        for (call, replies) in calls.iter().filter_map(|call| Some((call, replies.as_ref()?))) {
            let rows = self.helper.next(replies, self.options.deadline)?;
            let len = 4 * call.routed.task.spec(call.routed.output).row_len();
            let each = rows.runs.iter().flat_map(|(at, x)| (*at..).step_by(len).zip(x.chunks(len)));
            self.gpu_bus()?.scatter(&Vec::from_iter(each), &call.buffers[call.routed.output])?;
            done.cpu = rows.time;
        }

        let unhidden = started.elapsed().saturating_sub(done.cpu);
        done.transfer += unhidden.min(state.conveyor.sending - before.1);
        done.bus_bytes = state.conveyor.bytes - before.0;
        // A choice is counted at the first task of its layer.
        if first.task.spec(first.input).shape.len() == 2 {
            [done.hits, done.sent, done.helped] = deal.choices;
        }
        lock(&self.tally).add(done);
        let for_helper = calls[calls.len() - 1].routed.for_helper.as_ref();
        state.helped = (deal.helped, for_helper.map(|kernel| kernel.rounding).unwrap_or_default());
        Ok(())
    }

    /// The residents need nothing of the host, so they run while it waits.
    fn await_routing(&self, state: &mut State, call: Call, late: &mut Duration) -> Result<Routing> {
        let (routed, deadline) = (call.routed, self.options.deadline);
        let input = routed.for_helper.as_ref().map(|_| routed.input);
        let operands = input.into_iter().chain(routed.wanted).chain([routed.ids]);
        let bytes = |id| routed.task.spec(id).bytes();
        let read = self
            .gpu
            .read_starts(&Vec::from_iter(operands.map(|id| (&call.buffers[id], bytes(id)))))?;
        self.launch_residents(call)?;
        *late = state.conveyor.catch_up(deadline)?;

        let mut input = read.wait(deadline)?;
        let mut last = |id| -> Vec<u32> {
            bytemuck::pod_collect_to_vec(&input.split_off(input.len() - bytes(id)))
        };
        let (mut ids, wanted) = (last(routed.ids), routed.wanted.map(last));
        ids.iter_mut().for_each(|id| *id = (routed.experts as u32 - 1).min(*id));
        if let Some(wanted) = wanted {
            ids.iter_mut().for_each(|id| *id = wanted[*id as usize]);
        }
        Ok(Routing { ids, input })
    }

    fn launch_residents(&self, call: Call) -> Result<()> {
        let (Some(kernel), stacks) = (&call.routed.for_residents, call.stacks()?) else {
            return Ok(());
        };
        let shelves = stacks.iter().flat_map(|stack| &stack.residents).map(|shelf| &shelf.buffer);
        self.gpu.launch(&call.on_gpu(kernel, shelves, &stacks[0].table))
    }

    /// Queues all that the GPU and the bus have left to do.
    fn feed(
        &self,
        state: &mut State,
        calls: &[Call],
        deal: &Deal,
        next: &Arc<Policy>,
    ) -> Result<()> {
        state.conveyor.run(self.gpu_bus()?)?;
        for (index, &call) in calls.iter().enumerate() {
            if index > 0 {
                self.launch_residents(call)?;
            }
            let stacks = call.stacks()?;
            for wave in deal.waves(stacks[0].wave()) {
                self.launch_guests(state, call, wave, deal)?;
            }
            stacks.iter().try_for_each(|stack| self.adopt(stack, next))?;
        }
        Ok(())
    }

    fn launch_guests(
        &self,
        state: &mut State,
        call: Call,
        wave: &[usize],
        deal: &Deal,
    ) -> Result<()> {
        let (bus, stacks) = (self.gpu_bus()?, call.stacks()?);
        let table = state.guest_table.set(bus, call.routed.experts, wave)?;
        let visits = Vec::from_iter((0..wave.len()).map(|index| SlotCopy { index, slot: index }));
        let stay =
            |&(expert, slot): &_| Some(SlotCopy { index: wave.binary_search(&expert).ok()?, slot });
        let stays = Vec::from_iter(deal.admitted.iter().filter_map(stay));
        for (twin, stack) in stacks.iter().enumerate() {
            let mut shelves = vec![(&stack.guests[twin], visits.clone())];
            shelves.extend(stack.residents.iter().map(|shelf| (shelf, stays.clone())));
            state.conveyor.unload(bus, &shelves)?;
        }
        let shelves = stacks.iter().enumerate().map(|(twin, stack)| &stack.guests[twin].buffer);
        self.gpu.launch(&call.on_gpu(&call.routed.for_guests, shelves, &table))?;
        state.conveyor.run(bus)
    }

    fn job(&self, state: &mut State, calls: &[Call], routing: Routing, deal: &Deal) -> Result<Job> {
        let mut table = vec![PADDING; calls[0].routed.experts];
        deal.helped.iter().for_each(|&expert| table[expert] = expert as u32);
        let is_helped = |id: u32| table.get(id as usize).is_some_and(|&slot| slot != PADDING);
        let rows = Vec::from_iter((0..routing.ids.len()).filter(|&x| is_helped(routing.ids[x])));
        // The helper would take a choice that is not ours for the last expert, so it may compute
        // rows that nobody reads.
        let mut job = Job { writes: Vec::new(), launches: Vec::new() };
        let (mut given, mut input) = (None, None);
        for &call in calls {
            let routed = call.routed;
            let absent = || Error::Input("a streamed task was given to the CPU".into());
            let kernel = routed.for_helper.as_ref().ok_or_else(absent)?;
            let desk = call.desk(&*self.helper.device, kernel)?;
            let given = *given.get_or_insert(desk);
            let source = input.replace(&desk.output).unwrap_or(&desk.input);
            let operands = (0..routed.task.operands.len()).map(|id| match id {
                _ if id == routed.input => Ok(source.clone()),
                _ if id == routed.ids => Ok(given.ids.clone()),
                _ if id == routed.output => Ok(desk.output.clone()),
                _ if Some(id) == routed.wanted => Ok(given.table.clone()),
                _ => self.on_helper(state, call, id),
            });
            let mut buffers = operands.collect::<Result<Vec<_>>>()?;
            buffers.extend([&given.table].into_iter().chain(&desk.scratch).cloned());
            let ranges = runs(&rows, 4 * routed.task.spec(routed.output).row_len());
            job.launches.push((
                Launch { kernel: kernel.clone(), buffers },
                desk.output.clone(),
                ranges,
            ));
        }
        let bytes = |words: &[u32]| bytemuck::cast_slice(words).to_vec();
        if let Some(desk) = given {
            job.writes.push((desk.ids.clone(), bytes(&routing.ids)));
            job.writes.push((desk.table.clone(), bytes(&table)));
            job.writes.push((desk.input.clone(), routing.input));
        }
        Ok(job)
    }

    /// A stack, a bias or a norm.
    fn on_helper(&self, state: &mut State, call: Call, operand: OperandId) -> Result<Buffer> {
        let (buffer, helper) = (&call.buffers[operand], &self.helper.device);
        if call.routed.stacks.contains(&operand) {
            return Ok(Stack::of(buffer)?.on_helper.clone());
        }
        state.mirrors.get(buffer, || {
            let len = call.routed.task.spec(operand).bytes();
            let bytes = self.gpu.read(buffer, 0, len)?.wait(self.options.deadline)?;
            let copy = helper.allocate(len)?;
            helper.write(&copy, 0, &bytes).map(|()| copy)
        })
    }
}

fn parcels(stacks: &[Vec<&Arc<Stack>>], deal: &Deal) -> Vec<Parcel> {
    let of_task = |stacks| [&deal.prefetched, &deal.guests].map(|x| Parcel::in_waves(stacks, x));
    stacks.iter().flat_map(|stacks| of_task(stacks)).flatten().collect()
}

/// What the next layer will order first, if it is built like this one. A wrong guess costs only time.
fn foreseen(
    all: &[Weak<Stack>],
    stacks: &[Vec<&Arc<Stack>>],
    choices: usize,
    sharing: Sharing,
) -> Vec<Parcel> {
    let count = stacks.iter().flatten().count();
    let successor = |stack: &&Arc<Stack>| {
        let next = all.get(stack.index + count)?.upgrade();
        next.filter(|next| next.spec().shape[0] == stack.spec().shape[0])
    };
    let of_task = |stacks: &Vec<_>| stacks.iter().map(successor).collect::<Option<Vec<_>>>();
    let Some(next) = stacks.iter().map(of_task).collect::<Option<Vec<_>>>() else {
        return Vec::new();
    };
    let prefetched = next[0][0].policy().prefetched(choices, sharing);
    // Where the routing decides on more guests, they come before the second task's.
    let tasks = if matches!(sharing, Sharing::AllCross) { &next[..] } else { &next[..1] };
    tasks.iter().flat_map(|x| Parcel::in_waves(&Vec::from_iter(x), &prefetched)).collect()
}

/// The bytes of some rising rows. Neighbours share a range.
fn runs(rows: &[usize], row_bytes: usize) -> Vec<Range<usize>> {
    let runs = rows.chunk_by(|a, b| a + 1 == *b);
    runs.map(|run| run[0] * row_bytes..(run[0] + run.len()) * row_bytes).collect()
}
