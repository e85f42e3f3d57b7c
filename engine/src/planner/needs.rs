//! Counts what a configuration needs of each device, from the plans that an engine would make.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use strata_core::task::Task;
use strata_core::{Backing, Graph, Op, Place, Plan, Sizes, Spec};

use super::machine::TargetDevice;
use crate::executor::bucket::MAX_KEPT_ROWS;
use crate::kv_cache::{PagedState, paged_states};
use crate::memory::share_slots;
use crate::{Bucket, Config, ModelLayout, Output, Result};

/// The bytes that one device is asked for, with what its driver rounds them up to.
#[derive(Clone, Debug, Default)]
pub(super) struct MemoryNeeds {
    /// All weights but the experts.
    pub weights: u64,
    /// The experts, if they were all on the device.
    pub experts: u64,
    /// The type and shape of each weight that holds experts.
    pub expert_weights: Vec<Spec>,
    /// The part of `weights` that the CPU would hold as copies, which cannot be left in a file.
    pub converted_weights: u64,
    /// The same part of the experts, as the host would hold them.
    pub converted_experts: u64,
    /// The weights that were computed from others, which stay in RAM whatever device has them.
    pub folded: u64,
    /// The KV cache and the recurrent state.
    pub kv: u64,
    /// The part of the KV cache that the device keeps in RAM, and that is not in `kv`.
    pub kv_in_ram: u64,
    /// The buffers of the KV cache's main pool, if they can be resized.
    pub paged: Vec<PagedState>,
    /// The largest single buffer of `kv`.
    pub largest_state: usize,
    pub scratch: u64,
    /// The scratch of the longest step, if it borrows that from an expert cache.
    pub borrowed_scratch: u64,
    pub recordings: u64,
    /// The vision tower, if it stays on the device.
    pub vision: u64,
    /// The inputs and outputs of the programs that prompts of every length would add in time.
    pub growth: u64,
}

/// Returns the needs of each device. It compiles nothing, allocates nothing on a device, and reads
/// no weight.
pub(super) fn count_needs(
    graph: Graph,
    layout: &ModelLayout,
    config: &Config,
    targets: &[TargetDevice],
    has_expert_cache: bool,
) -> Result<Vec<MemoryNeeds>> {
    let graph = config.placement(&graph, targets.len())?.apply(graph, targets.len())?;
    let graph = Arc::new(if has_expert_cache { graph.for_expert_cache() } else { graph });
    let full_chunk = config.prefill_chunk.unwrap_or(1);
    let reserved_rows = config.reserved_rows().unwrap_or(usize::MAX);
    let chunk = full_chunk.min(reserved_rows);
    let mut long = expected_buckets(layout, config, full_chunk, &graph)?;
    long.retain(|bucket| bucket.rows > reserved_rows);
    let buckets = expected_buckets(layout, config, chunk, &graph)?;
    let scratch = |device: usize, task: &Task| {
        targets[device].device.kernels().map_or(Ok(Vec::new()), |kernels| kernels.scratch(task))
    };
    let outline = |bucket: Bucket| {
        let sizes = bucket.sizes(layout.sequences);
        let fuse = config.fuses_on(targets[0].info());
        Plan::outline(&graph, &sizes, &layout.outputs(bucket), fuse, scratch)
    };
    let plans =
        largest_buckets(&buckets).into_iter().rev().map(outline).collect::<Result<Vec<_>, _>>()?;
    let long = largest_buckets(&long).into_iter().map(|bucket| Ok((bucket, outline(bucket)?)));
    let long = long.collect::<Result<Vec<_>>>()?;

    let recorded = buckets.iter().filter(|&&bucket| config.records(bucket)).count() as u64;
    let paged = paged_states(&graph, layout.kv_cache.pages);
    let each = targets.iter().enumerate().map(|(device, target)| {
        let io_bytes = |bucket: Bucket| io_bytes(&graph, layout, bucket, device, target);
        let mut needs = shared_needs(&plans, device, target)?;
        needs.paged = paged.iter().filter(|x| x.device == device).cloned().collect();
        needs.scratch += buckets.iter().map(|&bucket| io_bytes(bucket)).sum::<Result<u64>>()?;
        for (bucket, plan) in &long {
            let slots = plan.slots_on(device).into_iter().map(|bytes| target.memory.cost(bytes));
            let bytes = slots.sum::<u64>() + io_bytes(*bucket)?;
            needs.borrowed_scratch = needs.borrowed_scratch.max(bytes);
        }
        let launches = |plan: &Plan| plan.stages.iter().filter(|x| x.device == device).count();
        let launches = plans.iter().map(launches).max().unwrap_or(0) as u64;
        needs.recordings = recorded * launches * target.memory.per_launch;
        let lengths = (1..=chunk.min(MAX_KEPT_ROWS)).chain([chunk]);
        let mut sizes = BTreeSet::from_iter(lengths.map(Bucket::ending_prompt));
        // An engine with one sequence may become a server too.
        sizes.extend((layout.sequences == 1).then(|| layout.scoring_bucket(chunk)));
        let sizes = layout.with_drafts(sizes, 1);
        needs.growth = sizes.into_iter().map(io_bytes).sum::<Result<u64>>()?;
        Ok(needs)
    });
    each.collect()
}

/// Returns the buckets that an engine with these settings prepares at the start.
fn expected_buckets(
    layout: &ModelLayout,
    config: &Config,
    chunk: usize,
    graph: &Graph,
) -> Result<BTreeSet<Bucket>> {
    if config.scores {
        let row = graph[graph.output(strata_core::decoder::LOGITS)?].ty.shape.last().cloned();
        let rows = crate::measure::score::rows(
            chunk,
            row.and_then(|len| len.fixed()).unwrap_or(1),
            usize::MAX,
        );
        let scoring = Bucket::holding(rows, rows, Output::Logits);
        return Ok(layout.with_drafts([scoring, Bucket::ending_prompt(chunk)], 1));
    }
    Ok(match layout.sequences {
        1 => layout.with_drafts([1, chunk].map(Bucket::ending_prompt), 1),
        _ => layout.serving_buckets(chunk),
    })
}

/// Returns the buckets that decide the size of scratch. Planning every one would slow the start.
fn largest_buckets(buckets: &BTreeSet<Bucket>) -> BTreeSet<Bucket> {
    let of_kind = |output| {
        let kind = || buckets.iter().copied().filter(move |bucket| bucket.output == output);
        [kind().max(), kind().max_by_key(|bucket| (bucket.wanted, usize::MAX - bucket.rows))]
    };
    buckets.iter().flat_map(|bucket| of_kind(bucket.output)).flatten().collect()
}

/// Counts the weights, state and scratch that plans share on a device, when they are loaded in
/// this order.
pub(super) fn shared_needs(
    plans: &[Plan],
    device: usize,
    target: &TargetDevice,
) -> Result<MemoryNeeds> {
    let mut needs = MemoryNeeds::default();
    let mut counted = HashSet::new();
    let mut slots = Vec::new();
    for plan in plans {
        let own = plan.places().into_iter().filter(|&place| plan.device_of(place) == device);
        for place in own.filter(|&place| counted.insert(place)) {
            let cost = target.memory.cost(plan.bytes(place)?);
            match place {
                Place::Weight(value) => {
                    let node = &plan.graph[value];
                    let backing = match &node.op {
                        Op::Constant(tensor) => tensor.backing(),
                        _ => Backing::File,
                    };
                    needs.add_weight(node.ty.resolve(&Sizes::new())?, backing, target);
                }
                Place::Constant(_) => {
                    needs.weights += cost;
                    needs.converted_weights += cost;
                }
                Place::State(_) => {
                    needs.kv += cost;
                    needs.largest_state = needs.largest_state.max(plan.bytes(place)?);
                }
                Place::Port(_) | Place::Slot(_) => {}
            }
        }
        share_slots(&mut slots, &plan.slots_on(device));
    }
    needs.scratch = slots.into_iter().map(|bytes| target.memory.cost(bytes)).sum();
    Ok(needs)
}

impl MemoryNeeds {
    fn add_weight(&mut self, spec: Spec, backing: Backing, target: &TargetDevice) {
        let converted = if backing == Backing::File { 0 } else { spec.bytes() as u64 };
        self.folded += if backing == Backing::Ram { converted } else { 0 };
        if spec.shape.len() == 3 {
            self.converted_experts += converted;
            self.experts += target.weight_cost(&spec);
            self.expert_weights.push(spec);
        } else {
            self.converted_weights += converted;
            self.weights += target.weight_cost(&spec);
        }
    }
}

/// Returns the bytes of a bucket's inputs and outputs on a device. No two programs share them.
fn io_bytes(
    graph: &Graph,
    layout: &ModelLayout,
    bucket: Bucket,
    device: usize,
    target: &TargetDevice,
) -> Result<u64> {
    let outputs = layout.outputs(bucket).into_iter().map(|name| graph.output(name));
    let values = graph.inputs().map(|(_, input)| Ok(input)).chain(outputs);
    let owners = values.map(|value| Ok(graph.owner(value?))).collect::<Result<BTreeSet<_>>>()?;
    let sizes = bucket.sizes(layout.sequences);
    let own = owners.into_iter().map(|value| &graph[value]).filter(|node| node.device == device);
    own.map(|node| Ok(target.memory.cost(4 * node.ty.resolve(&sizes)?.elements()))).sum()
}
