//! Starts on the experts of the next layer before its router has run. A wrong guess costs only time.

use std::sync::Arc;

use rayon::prelude::*;
use strata_core::offload::NextLayer;
use strata_core::{Result, Spec, Tensor};

use super::policy::{MissHandling, Policy};
use super::stack::ExpertStack;
use super::state::ExpertCache;
use super::transfers::Transfers;

/// About how many times as fast a GPU reads its own memory as it does the host's.
const BANDWIDTH_RATIO: usize = 20;
/// The bytes that a bus sends in a second, unless that is measured. This is PCIe 4.0 with 16 lanes.
const USUAL_BUS_RATE: f64 = 24e9;
/// The overhead of a host step, counted in launches.
const LAUNCHES_PER_HOST_STEP: usize = 8;

impl ExpertCache {
    /// Starts the uploads that the next layer will order first. `predicted` are its likely ids, if
    /// the plan has any, and `ids` is their shape.
    pub(super) fn prefetch(
        &self,
        transfers: &mut Transfers,
        next: &NextLayer,
        predicted: &[u32],
        ids: &Spec,
        miss_handling: MissHandling,
        bus_rate: Option<f64>,
    ) -> Result<()> {
        let stacks = next.stacks.iter().map(ExpertStack::of).collect::<Result<Vec<_>>>()?;
        let mut policy = stacks[0].policy();
        let likely = policy.absent_among(predicted, ids.row_len());
        self.read_ahead(&stacks, &likely)?;
        // Experts that are not pinned would take this thread as long to copy as the CPU to compute.
        let uses_bus = matches!(miss_handling, MissHandling::ByCost(costs) if costs.cpu > 0.0);
        if self.options.pin && uses_bus && !likely.is_empty() {
            let mut predicting = Policy::clone(&policy);
            let launch_time = self.gpu_bus()?.launch_time().as_secs_f64();
            let launch_bytes = launch_time * bus_rate.unwrap_or(USUAL_BUS_RATE);
            predicting.predict(likely, head_start(next, &stacks, launch_bytes as usize));
            let earlier = std::mem::replace(&mut policy, Arc::new(predicting));
            let alike = stacks.iter().filter(|stack| stack.policy().slots() == earlier.slots());
            alike.for_each(|stack| stack.set_policy(&policy));
        }

        let prefetched = policy.prefetched(ids.elements(), miss_handling);
        self.read_ahead(&stacks, &prefetched)?;
        transfers.queue.predict(transfers.uploads(&stacks, &prefetched));
        if !uses_bus && stacks.iter().any(|stack| stack.is_lent()) {
            transfers.queue.predict(transfers.uploads(&stacks, &policy.cached()));
        }
        transfers.queue.run(self.gpu_bus()?)
    }

    /// Has the system start to read experts from their file, all at once and in large pieces.
    pub(super) fn read_ahead<'a>(
        &self,
        stacks: &[&Arc<ExpertStack>],
        experts: impl IntoIterator<Item = &'a usize>,
    ) -> Result<()> {
        if !self.options.is_on_disk {
            return Ok(());
        }
        let each = experts.into_iter().flat_map(|&x| stacks.iter().map(move |y| y.host.expert(x)));
        // Making room for the pages takes one thread about as long as a fast disk takes to fill them.
        each.collect::<Result<Vec<_>>>()?.par_iter().for_each(Tensor::prefetch);
        Ok(())
    }
}

/// Estimates how many experts the bus can send while the GPU runs all that comes before the next
/// layer's, if it sends `launch_bytes` during each launch. It uses no clock, so that runs agree.
fn head_start(next: &NextLayer, stacks: &[&Arc<ExpertStack>], launch_bytes: usize) -> f64 {
    let launches = next.launches_between + LAUNCHES_PER_HOST_STEP;
    let bytes = next.bytes_between / BANDWIDTH_RATIO + launches * launch_bytes;
    bytes as f64 / stacks.iter().map(|stack| stack.expert_bytes()).sum::<usize>() as f64
}
