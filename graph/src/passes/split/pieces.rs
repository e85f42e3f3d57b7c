//! The pieces that the outputs need, and the way to make each.

use std::collections::HashMap;
use std::ops::Range;

use super::cuts::{follows, is_attention};
use super::shards::{Shard, Shards};
use crate::{Graph, Op, Value};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Whole,
    /// A range along an axis.
    Cut(usize, Range<usize>),
    /// What that range of a product's input columns adds to the value.
    Term(Range<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Piece {
    pub value: Value,
    pub part: Part,
    pub device: usize,
}

/// Among the pieces of one value, each way needs only those of the ways before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Way {
    /// By the node's own op.
    Compute,
    /// Along that axis.
    Join(usize),
    /// In the order of the sources.
    Sum,
    /// From the device where the value lives.
    Fetch,
    /// From the whole value on the same device.
    Slice,
}

pub(super) struct Recipe {
    pub piece: Piece,
    pub way: Way,
    pub sources: Vec<Piece>,
}

pub(super) struct Demands<'a> {
    pub graph: &'a Graph,
    pub recipes: Vec<Recipe>,
    homes: Vec<usize>,
    shards: Option<Shards>,
    /// Values that any device makes more cheaply than it could fetch them.
    is_local: Vec<bool>,
    /// For each state, its scatters. Every copy of the state needs all of them.
    scatters: HashMap<Value, Vec<Value>>,
    /// The pieces of each value that have a recipe.
    known: Vec<Vec<Piece>>,
}

impl<'a> Demands<'a> {
    pub fn of(graph: &'a Graph, homes: Vec<usize>, shards: Option<Shards>) -> Self {
        let (mut is_local, mut scatters) = (graph.fixed(), HashMap::<_, Vec<_>>::new());
        for (value, node) in graph.values().zip(&graph.nodes) {
            let derives = matches!(node.op, Op::Rotations { .. } | Op::BlockIds { .. } | Op::Input);
            is_local[value.0] |= derives && node.inputs.iter().all(|input| is_local[input.0]);
            if matches!(node.op, Op::Scatter) {
                scatters.entry(graph.owner(value)).or_default().push(value);
            }
        }
        let known = vec![Vec::new(); graph.nodes.len()];
        let mut demands =
            Self { graph, recipes: Vec::new(), homes, shards, is_local, scatters, known };
        graph.outputs().for_each(|(_, output)| demands.want(demands.at_home(output)));
        // State that nothing reads still changes, and an input that nothing reads is still written.
        for value in graph.values().rev() {
            let is_kept = graph[value].op.changes_state() || matches!(graph[value].op, Op::Input);
            if is_kept && demands.known[value.0].is_empty() {
                demands.want(demands.at_home(value));
            }
        }
        demands
    }

    pub fn at_home(&self, value: Value) -> Piece {
        Piece { value, part: Part::Whole, device: self.homes[value.0] }
    }

    pub fn is_sharded(&self) -> bool {
        self.shards.is_some()
    }

    fn want(&mut self, piece: Piece) {
        let mut wanted = vec![piece];
        while let Some(piece) = wanted.pop() {
            if self.known[piece.value.0].contains(&piece) {
                continue;
            }
            self.known[piece.value.0].push(piece.clone());
            let (way, sources) = match &piece.part {
                Part::Whole => self.whole(piece.value, piece.device),
                Part::Cut(axis, range) => self.cut(&piece, *axis, range),
                Part::Term(range) => (Way::Compute, self.term(&piece, range)),
            };
            let scatters = self.scatters.get(&piece.value).into_iter().flatten();
            wanted.extend(scatters.map(|&value| Piece { value, ..piece.clone() }));
            wanted.extend(sources.iter().cloned());
            self.recipes.push(Recipe { piece, way, sources });
        }
    }

    fn whole(&mut self, value: Value, device: usize) -> (Way, Vec<Piece>) {
        let (graph, node) = (self.graph, &self.graph[value]);
        if device != self.homes[value.0] {
            // A norm fuses into the products that read it, and a reshape is no work at all.
            let is_free = matches!(node.op, Op::Norm { .. } | Op::Reshape(_));
            if !(is_free || self.is_local[value.0] || node.is_state()) {
                return (Way::Fetch, vec![self.at_home(value)]);
            }
        } else if let Some(shards) = &mut self.shards {
            // Mixing is linear, so each device mixes its own terms and sends one row, not `k`.
            let product = if matches!(node.op, Op::Mix) { node.inputs[0] } else { value };
            if let Some(terms) = shards.terms(graph, product) {
                return (Way::Sum, pieces(value, terms, Part::Term));
            }
            if let Some(columns) = shards.columns(graph, value) {
                let axis = node.ty.shape.len() - 1;
                return (Way::Join(axis), pieces(value, columns, |range| Part::Cut(axis, range)));
            }
        }
        let inputs = node.inputs.iter().map(|&value| Piece { value, part: Part::Whole, device });
        (Way::Compute, inputs.collect())
    }

    fn cut(&self, piece: &Piece, axis: usize, range: &Range<usize>) -> (Way, Vec<Piece>) {
        let (graph, value, device) = (self.graph, piece.value, piece.device);
        let node = &graph[value];
        let sliced = (Way::Slice, vec![Piece { value, part: Part::Whole, device }]);
        if matches!(node.op, Op::State | Op::Constant(_)) {
            let block = if axis + 1 == node.ty.shape.len() { node.ty.dtype.block_len() } else { 1 };
            let is_aligned = range.start.is_multiple_of(block) && range.end.is_multiple_of(block);
            return if is_aligned { (Way::Compute, Vec::new()) } else { sliced };
        }
        let pays =
            node.is_state() || self.shards.as_ref().is_some_and(|x| x.is_cuttable(value, axis));
        let Some(follows) = follows(graph, value, axis).filter(|_| pays) else { return sliced };
        if is_attention(&node.op) {
            let heads = |place: usize| graph[node.inputs[place]].ty.shape[1].fixed().unwrap_or(1);
            let runs = runs_of_heads(range, heads(0) / heads(1)).map(|run| (device, run));
            let runs = pieces(value, runs.collect(), |run| Part::Cut(axis, run));
            if runs.len() > 1 {
                return (Way::Join(axis), runs);
            }
        } else if !follows.iter().flatten().all(|follow| follow.is_exact(range)) {
            return sliced;
        }
        let inputs = node.inputs.iter().zip(follows).map(|(&value, follow)| {
            let part = follow.map_or(Part::Whole, |x| Part::Cut(x.axis, x.range(range)));
            Piece { value, part, device }
        });
        (Way::Compute, inputs.collect())
    }

    fn term(&self, piece: &Piece, range: &Range<usize>) -> Vec<Piece> {
        let node = &self.graph[piece.value];
        let inputs = node.inputs.iter().enumerate().map(|(place, &value)| {
            let part = match (&node.op, place) {
                (Op::Mix, 0) => piece.part.clone(),
                (Op::Mix, _) | (_, 2..) => Part::Whole,
                _ => Part::Cut(self.graph[value].ty.shape.len() - 1, range.clone()),
            };
            Piece { value, part, device: piece.device }
        });
        // The experts' bias is part of the first term alone.
        inputs.take(if range.start == 0 { usize::MAX } else { 3 }).collect()
    }
}

fn pieces(value: Value, shards: Vec<Shard>, part: impl Fn(Range<usize>) -> Part) -> Vec<Piece> {
    shards.into_iter().map(|(device, range)| Piece { value, part: part(range), device }).collect()
}

/// One attention takes whole groups of query heads, or a part of one group.
fn runs_of_heads(heads: &Range<usize>, group: usize) -> impl Iterator<Item = Range<usize>> {
    let first = heads.start.next_multiple_of(group).min(heads.end);
    let last = (heads.end / group * group).max(first);
    [heads.start..first, first..last, last..heads.end].into_iter().filter(|run| !run.is_empty())
}
