//! Which part of each input a part of a node's result needs.

use std::ops::Range;

use crate::{Dim, Graph, Op, Value};

/// A range of the result along one axis needs the range of an input along `axis` that is
/// `times / over` as far along, plus `offset`.
#[derive(Clone, Copy)]
pub(super) struct Follow {
    pub axis: usize,
    times: usize,
    over: usize,
    offset: usize,
}

impl Follow {
    fn along(axis: usize) -> Option<Self> {
        Some(Self { axis, times: 1, over: 1, offset: 0 })
    }

    /// The least range that covers it.
    pub fn range(self, range: &Range<usize>) -> Range<usize> {
        let Self { times, over, offset, .. } = self;
        offset + range.start * times / over..offset + (range.end * times).div_ceil(over)
    }

    /// The step at which cuts of the result fall on multiples of `step` in the input.
    pub fn step_for(self, step: usize) -> Option<usize> {
        let wanted = step * self.over;
        self.offset.is_multiple_of(step).then(|| wanted / gcd(wanted, self.times))
    }

    pub fn is_exact(self, range: &Range<usize>) -> bool {
        [range.start, range.end].iter().all(|end| (end * self.times).is_multiple_of(self.over))
    }
}

/// For each input, how it follows a cut of `value` along `axis`, or `None` if it is needed whole.
/// There is no list where the op mixes the elements along that axis, or has no rule here.
pub(super) fn follows(graph: &Graph, value: Value, axis: usize) -> Option<Vec<Option<Follow>>> {
    let node = &graph[value];
    let (shape, same) = (&node.ty.shape, Follow::along(axis));
    let (len, is_last) = (shape[axis].fixed()?, axis + 1 == shape.len());
    let input = |place: usize| &graph[node.inputs[place]].ty.shape[..];
    let broadcast = |place: usize| {
        let own = (axis + input(place).len()).checked_sub(shape.len())?;
        Follow::along(own).filter(|_| input(place)[own] == shape[axis])
    };
    let mut follows = match &node.op {
        Op::Unary(_) | Op::Binary(_) => (0..node.inputs.len()).map(broadcast).collect(),
        Op::Softmax | Op::Norm { .. } if !is_last => {
            (0..node.inputs.len()).map(broadcast).collect()
        }
        Op::Reduce { axis: own, .. } if *own != axis => vec![same],
        Op::Concat { axis: own } if *own != axis => vec![same, same],
        Op::Transpose { axes } => vec![Follow::along(axes[axis])],
        Op::Slice { axis: own, range } => {
            input(0)[axis].fixed()?;
            let offset = if *own == axis { range.start } else { 0 };
            vec![Some(Follow { offset, ..same? })]
        }
        Op::Reshape(_) => {
            let starts_there = |&own: &usize| factors(&input(0)[..own]) == factors(&shape[..axis]);
            let own = (0..input(0).len()).rfind(starts_there)?;
            vec![Some(Follow { axis: own, times: input(0)[own].fixed()?, over: len, offset: 0 })]
        }
        Op::Rope(_) if axis == 1 => vec![same],
        Op::Scatter if axis == 1 && !is_last => vec![same, same],
        op if is_attention(op) && axis == 1 => {
            let shared = Some(Follow { times: input(1)[1].fixed()?, over: len, ..same? });
            let mut follows = vec![same, shared, shared];
            if matches!(op, Op::Attention { sinks: true, .. }) {
                follows.resize(node.inputs.len() - 1, None);
                follows.push(Follow::along(0));
            }
            follows
        }
        Op::MatMul if is_last && is_weighted(graph, value) => vec![None, Follow::along(0)],
        Op::ExpertMatMul { .. } if is_last => vec![None, Follow::along(1), None, Follow::along(1)],
        _ => return None,
    };
    follows.resize(node.inputs.len(), None);
    Some(follows)
}

/// Its first inputs are queries, keys and values, with heads along axis 1.
pub(super) fn is_attention(op: &Op) -> bool {
    matches!(op, Op::Attention { .. } | Op::BlockAttention { .. })
}

/// Whether it is a product with a stored weight.
pub(super) fn is_weighted(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    matches!(node.op, Op::MatMul | Op::ExpertMatMul { .. })
        && matches!(graph[node.inputs[1]].op, Op::Constant(_))
}

fn factors(shape: &[Dim]) -> (usize, Vec<&Dim>) {
    let names = shape.iter().filter(|dim| dim.fixed().is_none());
    (shape.iter().filter_map(Dim::fixed).product(), names.collect())
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

pub(super) fn lcm(a: usize, b: usize) -> usize {
    a / gcd(a, b) * b
}
