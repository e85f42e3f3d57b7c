//! What a configuration needs of each device, from the plans that an engine would make for it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use strata_core::task::Task;
use strata_core::{Backing, Graph, Op, Place, Plan, Sizes, Spec};

use super::machine::Card;
use crate::memory::share_slots;
use crate::{Bucket, Config, Layout, Output, Result};

/// The bytes that one device is asked for, with what its driver rounds them up to.
#[derive(Clone, Debug, Default)]
pub(super) struct Need {
    /// All but experts.
    pub weights: u64,
    /// If they were all on the device.
    pub experts: u64,
    pub stacks: Vec<Spec>,
    /// The part of `weights` that the CPU would hold as copies, which cannot be left in a file.
    pub converted_weights: u64,
    /// The same part of the experts, as the host would hold them.
    pub converted_experts: u64,
    /// The weights that were computed from others, which stay in RAM whatever device has them.
    pub folded: u64,
    /// With recurrent state.
    pub kv: u64,
    pub largest_state: usize,
    pub scratch: u64,
    pub recordings: u64,
    /// The inputs and outputs of the programs that prompts of every length would add in time.
    pub growth: u64,
}

/// It compiles nothing, allocates nothing on a device, and reads no weight.
pub(super) fn count(
    graph: Graph,
    layout: &Layout,
    config: &Config,
    cards: &[Card],
) -> Result<Vec<Need>> {
    let graph = Arc::new(config.placement(&graph, cards.len())?.apply(graph, cards.len())?);
    let chunk = config.prefill_chunk.unwrap_or(1);
    let buckets = expected_buckets(layout, config, chunk, &graph)?;
    let scratch = |device: usize, task: &Task| {
        cards[device].device.kernels().map_or(Ok(Vec::new()), |kernels| kernels.scratch(task))
    };
    let outline = |bucket: Bucket| {
        let (sizes, fuse) = (bucket.sizes(layout.sequences), config.fuses_on(cards[0].info()));
        Plan::outline(&graph, &sizes, &layout.outputs(bucket), fuse, scratch)
    };
    let plans = extremes(&buckets).into_iter().rev().map(outline).collect::<Result<Vec<_>, _>>()?;

    let recorded = buckets.iter().filter(|&&bucket| config.records(bucket)).count() as u64;
    let each = cards.iter().enumerate().map(|(device, card)| {
        let ports = |bucket: Bucket| ports(&graph, layout, bucket, device, card);
        let mut need = shared(&plans, device, card)?;
        need.scratch += buckets.iter().map(|&bucket| ports(bucket)).sum::<Result<u64>>()?;
        let launches = |plan: &Plan| plan.stages.iter().filter(|x| x.device == device).count();
        let launches = plans.iter().map(launches).max().unwrap_or(0) as u64;
        need.recordings = recorded * launches * card.room.per_launch;
        let sizes = BTreeSet::from_iter((1..=chunk.min(1 << 16)).map(Bucket::ending_prompt));
        need.growth = sizes.into_iter().map(ports).sum::<Result<u64>>()?;
        Ok(need)
    });
    each.collect()
}

fn expected_buckets(
    layout: &Layout,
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

/// Those that decide the size of scratch. Planning every one would slow the start.
fn extremes(buckets: &BTreeSet<Bucket>) -> BTreeSet<Bucket> {
    let of_kind = |output| {
        let kind = || buckets.iter().copied().filter(move |bucket| bucket.output == output);
        [kind().max(), kind().max_by_key(|bucket| (bucket.wanted, usize::MAX - bucket.rows))]
    };
    buckets.iter().flat_map(|bucket| of_kind(bucket.output)).flatten().collect()
}

/// What plans share on a device, when they are loaded in this order.
fn shared(plans: &[Plan], device: usize, card: &Card) -> Result<Need> {
    let (mut need, mut counted, mut slots) = (Need::default(), HashSet::new(), Vec::new());
    for plan in plans {
        let own = plan.places().into_iter().filter(|&place| plan.device_of(place) == device);
        for place in own.filter(|&place| counted.insert(place)) {
            let cost = card.room.cost(plan.bytes(place)?);
            match place {
                Place::Weight(value) => {
                    let node = &plan.graph[value];
                    let backing = match &node.op {
                        Op::Constant(tensor) => tensor.backing(),
                        _ => Backing::File,
                    };
                    need.add_weight(node.ty.resolve(&Sizes::new())?, backing, card);
                }
                Place::Constant(_) => {
                    need.weights += cost;
                    need.converted_weights += cost;
                }
                Place::State(_) => {
                    need.kv += cost;
                    need.largest_state = need.largest_state.max(plan.bytes(place)?);
                }
                Place::Port(_) | Place::Slot(_) => {}
            }
        }
        share_slots(&mut slots, &plan.slots_on(device));
    }
    need.scratch = slots.into_iter().map(|bytes| card.room.cost(bytes)).sum();
    Ok(need)
}

impl Need {
    fn add_weight(&mut self, spec: Spec, backing: Backing, card: &Card) {
        let converted = if backing == Backing::File { 0 } else { spec.bytes() as u64 };
        self.folded += if backing == Backing::Ram { converted } else { 0 };
        if spec.shape.len() == 3 {
            self.converted_experts += converted;
            self.experts += card.weight_cost(&spec);
            self.stacks.push(spec);
        } else {
            self.converted_weights += converted;
            self.weights += card.weight_cost(&spec);
        }
    }
}

/// Each program has its own inputs and outputs.
fn ports(
    graph: &Graph,
    layout: &Layout,
    bucket: Bucket,
    device: usize,
    card: &Card,
) -> Result<u64> {
    let outputs = layout.outputs(bucket).into_iter().map(|name| graph.output(name));
    let values = graph.inputs().map(|(_, input)| Ok(input)).chain(outputs);
    let owners = values.map(|value| Ok(graph.owner(value?))).collect::<Result<BTreeSet<_>>>()?;
    let sizes = bucket.sizes(layout.sequences);
    let own = owners.into_iter().map(|value| &graph[value]).filter(|node| node.device == device);
    own.map(|node| Ok(card.room.cost(4 * node.ty.resolve(&sizes)?.elements()))).sum()
}
