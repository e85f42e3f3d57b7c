//! The host's step at a layer of experts: it reads the router's ids, assigns the missed experts,
//! and keeps the GPU, the bus and the fallback device busy at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_core::offload::{Activity, NextLayer};
use strata_core::{DeviceKind, Error, Launch, Readback, Result};

use super::fallback::RunningWork;
use super::kernel::ExpertLaunch;
use super::policy::{MissHandling, Policy};
use super::stack::ExpertStack;
use super::state::{ExpertCache, ExpertCacheState};
use super::transfers::Transfers;

/// The router's choices and the experts' input, as read back from the GPU.
pub(super) struct Routing {
    /// The chosen experts. An id is [`strata_core::PADDING`] if an outer expert cache computes that
    /// choice itself.
    pub ids: Vec<u32>,
    /// The ids that are predicted for the next layer, if any are.
    predicted: Vec<u32>,
    pub input: Vec<u8>,
}

impl ExpertCacheState {
    /// Returns the transfers that the kernels of `call` were compiled for.
    pub(super) fn transfers_for(&mut self, call: ExpertLaunch) -> Result<&mut Transfers> {
        let unlent = || Error::Input("a step this long needs a loan from the expert cache".into());
        if call.kernels.borrows {
            self.loan.as_mut().ok_or_else(unlent)
        } else {
            Ok(&mut self.transfers)
        }
    }
}

impl ExpertCache {
    /// Runs the one or two launches of a host step.
    pub(super) fn step(&self, state: &mut ExpertCacheState, launches: &[Launch]) -> Result<()> {
        let bus = self.gpu_bus()?;
        let deadline = self.options.deadline;
        let calls = Vec::from_iter(launches.iter().filter_map(ExpertLaunch::of));
        let (first, last) = (calls[0], calls[calls.len() - 1]);
        let next = launches[0].host_step.as_ref().and_then(|step| step.next.as_ref());
        let stacks = calls.iter().map(|call| call.stacks()).collect::<Result<Vec<_>>>()?.concat();
        // The stacks of a layer have different policies only if one was launched without the others.
        let before = stacks[0].policy();
        stacks.iter().try_for_each(|stack| self.sync_slots(state, stack, &before))?;
        let miss_handling = match first.kernels.for_fallback {
            Some(_) => MissHandling::ByCost(self.costs(state)?),
            None => MissHandling::StreamAll,
        };

        // The cached and the predicted experts do not depend on the routing, so the host queues
        // them while it would otherwise wait for that.
        let read = self.read_routing(first, next)?;
        let transfers = state.transfers_for(first)?;
        let mut done =
            Activity { transfer: transfers.queue.catch_up(deadline)?, ..Activity::default() };
        let bytes_before = transfers.queue.bytes;
        let mut policy = Policy::clone(&before);
        let admitted = policy.admit_predicted();
        if !admitted.is_empty() {
            set_policy(&stacks, policy.clone());
            self.fill_slots(transfers, &stacks, &admitted)?;
        }
        let cached = policy.placements();
        let is_lent = stacks.iter().any(|stack| stack.is_lent());
        if !is_lent {
            calls.iter().try_for_each(|&call| self.launch_cached(transfers, call, &cached))?;
        }
        bus.flush()?;
        let sending_before = transfers.queue.sending;

        let mut routing = Routing::parse(read.wait(deadline)?, first, next);
        let predicted = std::mem::take(&mut routing.predicted);
        let ids = first.kernels.task.spec(first.kernels.ids);
        let mut assignment = policy.assign(&routing.ids, ids.row_len(), miss_handling);
        if is_lent {
            assignment.streamed.extend(cached.iter().map(|&(expert, _)| expert));
            assignment.choices[1] += std::mem::take(&mut assignment.choices[0]);
        }

        let started = Instant::now();
        self.read_ahead(&stacks, assignment.on_fallback.iter().chain(&assignment.streamed))?;
        let work = (!assignment.on_fallback.is_empty())
            .then(|| self.fallback_work(state, &calls, routing, &assignment));
        let running = work.transpose()?.map(|work| self.fallback.start(work));
        let bus_rate = state.bus_rate;
        let transfers = state.transfers_for(first)?;
        self.start_uploads(transfers, &stacks, &assignment)?;
        set_policy(&stacks, policy);
        self.stream(transfers, &calls, &stacks, &assignment)?;
        if let Some(next) = next {
            self.prefetch(transfers, next, &predicted, ids, miss_handling, bus_rate)?;
        }
        bus.flush()?;

        let sending = transfers.queue.sending - sending_before;
        done.bus_bytes = transfers.queue.bytes - bytes_before;
        match running {
            Some(running) => self.join_fallback(running, last, started, sending)?,
            None => done.transfer += sending,
        }
        // A choice is counted at the first task of its layer.
        if first.kernels.task.spec(first.kernels.input).shape.len() == 2 {
            [done.hits, done.sent, done.helped] = assignment.choices;
        }
        self.totals.lock().add(done);
        let rounding = last.kernels.for_fallback.as_ref().map(|kernel| kernel.rounding);
        state.on_fallback = (assignment.on_fallback, rounding.unwrap_or_default());
        Ok(())
    }

    /// Copies the fallback device's rows into the output of `last`. Since that device `started`,
    /// the host has spent `sending` on uploads, which counts only as far as it took longer.
    fn join_fallback(
        &self,
        running: RunningWork,
        last: ExpertLaunch,
        started: Instant,
        sending: Duration,
    ) -> Result<()> {
        let bus = self.gpu_bus()?;
        let totals = self.totals.clone();
        let rows = running.rows(move |cpu| {
            let transfer = sending.min(started.elapsed().saturating_sub(cpu));
            totals.lock().add(Activity { cpu, transfer, ..Activity::default() });
        });
        let output = &last.buffers[last.kernels.output];
        // A GPU as the fallback may share the queue that would wait for it.
        match self.fallback.device.info().kind {
            DeviceKind::Cpu => bus.scatter_on_arrival(rows, output),
            _ => rows.wait(|rows| bus.scatter(rows, output)),
        }
    }

    /// Queues the read of all that [`Routing::parse`] takes.
    fn read_routing(
        &self,
        call: ExpertLaunch,
        next: Option<&NextLayer>,
    ) -> Result<Box<dyn Readback>> {
        let kernels = call.kernels;
        let bytes = |id| kernels.task.spec(id).bytes();
        let input = kernels.for_fallback.as_ref().map(|_| kernels.input);
        let operands = input.into_iter().chain(kernels.wanted).chain([kernels.ids]);
        let predicted = next.and_then(|next| next.predicted_ids.as_ref());
        let mut parts = Vec::from_iter(operands.map(|id| (&call.buffers[id], 0, bytes(id))));
        parts.extend(predicted.map(|ids| (ids, 0, bytes(kernels.ids))));
        self.gpu_bus()?.read_quickly(&parts)?.map_or_else(|| self.gpu.read_parts(&parts), Ok)
    }
}

fn set_policy(stacks: &[&Arc<ExpertStack>], policy: Policy) {
    let policy = Arc::new(policy);
    stacks.iter().for_each(|stack| stack.set_policy(&policy));
}

impl Routing {
    fn parse(mut bytes: Vec<u8>, call: ExpertLaunch, next: Option<&NextLayer>) -> Self {
        let kernels = call.kernels;
        let mut last = |id| -> Vec<u32> {
            let start = bytes.len() - kernels.task.spec(id).bytes();
            bytemuck::pod_collect_to_vec(&bytes.split_off(start))
        };
        let has_prediction = next.is_some_and(|next| next.predicted_ids.is_some());
        let predicted = if has_prediction { last(kernels.ids) } else { Vec::new() };
        let mut ids = last(kernels.ids);
        let wanted = kernels.wanted.map(last);
        ids.iter_mut().for_each(|id| *id = (kernels.experts as u32 - 1).min(*id));
        if let Some(wanted) = wanted {
            ids.iter_mut().for_each(|id| *id = wanted[*id as usize]);
        }
        Self { ids, predicted, input: bytes }
    }
}
