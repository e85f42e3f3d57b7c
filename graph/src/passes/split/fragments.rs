//! Finds the fragments that the outputs need, and how to make each.

use std::collections::HashMap;
use std::ops::Range;

use super::cuts::{input_cuts, is_attention};
use super::shards::{Shard, Shards};
use crate::{Graph, Op, Value};

/// How much of a value a fragment holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Extent {
    Whole,
    /// A range along an axis.
    Cut(usize, Range<usize>),
    /// What that range of a product's input columns adds to the value.
    Term(Range<usize>),
}

/// All or part of a value, on one device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fragment {
    pub value: Value,
    pub extent: Extent,
    pub device: usize,
}

/// How a fragment is made. Among the fragments of one value, each method needs only those made by
/// the methods before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Method {
    /// Apply the node's own op.
    Compute,
    /// Concatenate the sources along that axis.
    Join(usize),
    /// Add the sources in order.
    Sum,
    /// Transfer it from the value's home device.
    Fetch,
    /// Cut it from the whole value on the same device.
    Slice,
}

/// A fragment, and how it is made from others.
pub(super) struct Derivation {
    pub fragment: Fragment,
    pub method: Method,
    pub sources: Vec<Fragment>,
}

/// The derivation of every fragment that a split graph computes.
pub(super) struct SplitPlan<'a> {
    pub graph: &'a Graph,
    pub derivations: Vec<Derivation>,
    homes: Vec<usize>,
    shards: Option<Shards>,
    /// For each value, whether any device can compute it more cheaply than fetch it.
    is_local: Vec<bool>,
    /// For each state, its scatters. Every copy of the state needs all of them.
    scatters: HashMap<Value, Vec<Value>>,
    /// The fragments of each value that have a derivation.
    known: Vec<Vec<Fragment>>,
}

impl<'a> SplitPlan<'a> {
    pub fn of(graph: &'a Graph, homes: Vec<usize>, shards: Option<Shards>) -> Self {
        let mut is_local = graph.fixed();
        let mut scatters = HashMap::<_, Vec<_>>::new();
        for (value, node) in graph.values().zip(&graph.nodes) {
            let derives = matches!(node.op, Op::Rotations { .. } | Op::BlockIds { .. } | Op::Input);
            is_local[value.0] |= derives && node.inputs.iter().all(|input| is_local[input.0]);
            if matches!(node.op, Op::Scatter) {
                scatters.entry(graph.owner(value)).or_default().push(value);
            }
        }
        let known = vec![Vec::new(); graph.nodes.len()];
        let mut plan =
            Self { graph, derivations: Vec::new(), homes, shards, is_local, scatters, known };
        graph.outputs().for_each(|(_, output)| plan.require(plan.at_home(output)));
        // State that nothing reads still changes, and an input that nothing reads is still written.
        for value in graph.values().rev() {
            let is_kept = graph[value].op.changes_state() || matches!(graph[value].op, Op::Input);
            if is_kept && plan.known[value.0].is_empty() {
                plan.require(plan.at_home(value));
            }
        }
        plan
    }

    /// Returns the whole of a value on its home device.
    pub fn at_home(&self, value: Value) -> Fragment {
        Fragment { value, extent: Extent::Whole, device: self.homes[value.0] }
    }

    pub fn is_sharded(&self) -> bool {
        self.shards.is_some()
    }

    /// Derives a fragment, and all that it needs in turn.
    fn require(&mut self, fragment: Fragment) {
        let mut wanted = vec![fragment];
        while let Some(fragment) = wanted.pop() {
            if self.known[fragment.value.0].contains(&fragment) {
                continue;
            }
            self.known[fragment.value.0].push(fragment.clone());
            let (method, sources) = match &fragment.extent {
                Extent::Whole => self.whole(fragment.value, fragment.device),
                Extent::Cut(axis, range) => self.cut(&fragment, *axis, range),
                Extent::Term(range) => (Method::Compute, self.term(&fragment, range)),
            };
            let scatters = self.scatters.get(&fragment.value).into_iter().flatten();
            wanted.extend(scatters.map(|&value| Fragment { value, ..fragment.clone() }));
            wanted.extend(sources.iter().cloned());
            self.derivations.push(Derivation { fragment, method, sources });
        }
    }

    fn whole(&mut self, value: Value, device: usize) -> (Method, Vec<Fragment>) {
        let graph = self.graph;
        let node = &self.graph[value];
        if device != self.homes[value.0] {
            // A norm fuses into the products that read it, and a reshape is no work at all.
            let is_free = matches!(node.op, Op::Norm { .. } | Op::Reshape(_));
            if !(is_free || self.is_local[value.0] || node.is_state()) {
                return (Method::Fetch, vec![self.at_home(value)]);
            }
        } else if let Some(shards) = &mut self.shards {
            // Mixing is linear, so each device mixes its own terms and sends one row, not `k`.
            let product = if matches!(node.op, Op::Mix) { node.inputs[0] } else { value };
            if let Some(terms) = shards.terms(graph, product) {
                return (Method::Sum, fragments(value, terms, Extent::Term));
            }
            if let Some(columns) = shards.columns(graph, value) {
                let axis = node.ty.shape.len() - 1;
                return (
                    Method::Join(axis),
                    fragments(value, columns, |range| Extent::Cut(axis, range)),
                );
            }
        }
        let inputs =
            node.inputs.iter().map(|&value| Fragment { value, extent: Extent::Whole, device });
        (Method::Compute, inputs.collect())
    }

    fn cut(
        &self,
        fragment: &Fragment,
        axis: usize,
        range: &Range<usize>,
    ) -> (Method, Vec<Fragment>) {
        let graph = self.graph;
        let value = fragment.value;
        let device = fragment.device;
        let node = &graph[value];
        let sliced = (Method::Slice, vec![Fragment { value, extent: Extent::Whole, device }]);
        if matches!(node.op, Op::State | Op::Constant(_)) {
            let block = if axis + 1 == node.ty.shape.len() { node.ty.dtype.block_len() } else { 1 };
            let is_aligned = range.start.is_multiple_of(block) && range.end.is_multiple_of(block);
            return if is_aligned { (Method::Compute, Vec::new()) } else { sliced };
        }
        let is_worthwhile =
            node.is_state() || self.shards.as_ref().is_some_and(|x| x.is_cuttable(value, axis));
        let Some(input_cuts) = input_cuts(graph, value, axis).filter(|_| is_worthwhile) else {
            return sliced;
        };
        if is_attention(&node.op) {
            let heads = |place: usize| graph[node.inputs[place]].ty.shape[1].fixed().unwrap_or(1);
            let runs = runs_of_heads(range, heads(0) / heads(1)).map(|run| (device, run));
            let runs = fragments(value, runs.collect(), |run| Extent::Cut(axis, run));
            if runs.len() > 1 {
                return (Method::Join(axis), runs);
            }
        } else if !input_cuts.iter().flatten().all(|input_cut| input_cut.is_exact(range)) {
            return sliced;
        }
        let inputs = node.inputs.iter().zip(input_cuts).map(|(&value, input_cut)| {
            let extent = input_cut.map_or(Extent::Whole, |x| Extent::Cut(x.axis, x.range(range)));
            Fragment { value, extent, device }
        });
        (Method::Compute, inputs.collect())
    }

    fn term(&self, fragment: &Fragment, range: &Range<usize>) -> Vec<Fragment> {
        let node = &self.graph[fragment.value];
        let inputs = node.inputs.iter().enumerate().map(|(place, &value)| {
            let extent = match (&node.op, place) {
                (Op::Mix, 0) => fragment.extent.clone(),
                (Op::Mix, _) | (_, 2..) => Extent::Whole,
                _ => Extent::Cut(self.graph[value].ty.shape.len() - 1, range.clone()),
            };
            Fragment { value, extent, device: fragment.device }
        });
        // The experts' bias is part of the first term alone.
        inputs.take(if range.start == 0 { usize::MAX } else { 3 }).collect()
    }
}

fn fragments(
    value: Value,
    shards: Vec<Shard>,
    extent: impl Fn(Range<usize>) -> Extent,
) -> Vec<Fragment> {
    shards
        .into_iter()
        .map(|(device, range)| Fragment { value, extent: extent(range), device })
        .collect()
}

/// Divides a range of query heads so that each attention takes whole groups, or a part of one
/// group.
fn runs_of_heads(heads: &Range<usize>, group: usize) -> impl Iterator<Item = Range<usize>> {
    let first = heads.start.next_multiple_of(group).min(heads.end);
    let last = (heads.end / group * group).max(first);
    [heads.start..first, first..last, last..heads.end].into_iter().filter(|run| !run.is_empty())
}
