//! The per-op rules for which part of each input a part of a node's result needs.

use std::ops::Range;

use crate::{Dim, Graph, Op, Value};

/// How a cut of a result maps to a cut of one input. The input's range lies along `axis`, and is
/// the result's range multiplied by `times / over`, plus `offset`.
#[derive(Clone, Copy)]
pub(super) struct InputCut {
    pub axis: usize,
    times: usize,
    over: usize,
    offset: usize,
}

impl InputCut {
    fn along(axis: usize) -> Option<Self> {
        Some(Self { axis, times: 1, over: 1, offset: 0 })
    }

    /// Returns the smallest range of the input that covers a range of the result.
    pub fn range(self, range: &Range<usize>) -> Range<usize> {
        let Self { times, over, offset, .. } = self;
        offset + range.start * times / over..offset + (range.end * times).div_ceil(over)
    }

    /// Returns the step at which cuts of the result fall on multiples of `step` in the input.
    pub fn step_for(self, step: usize) -> Option<usize> {
        let wanted = step * self.over;
        self.offset.is_multiple_of(step).then(|| wanted / gcd(wanted, self.times))
    }

    /// Returns whether a range of the result maps to whole elements of the input.
    pub fn is_exact(self, range: &Range<usize>) -> bool {
        [range.start, range.end].iter().all(|end| (end * self.times).is_multiple_of(self.over))
    }
}

/// Returns how each input is cut when `value` is cut along `axis`, with `None` for one that is
/// needed whole. There is no list if the op mixes the elements along that axis, or has no rule
/// here.
pub(super) fn input_cuts(
    graph: &Graph,
    value: Value,
    axis: usize,
) -> Option<Vec<Option<InputCut>>> {
    let node = &graph[value];
    let shape = &node.ty.shape;
    let same = InputCut::along(axis);
    let len = shape[axis].fixed()?;
    let is_last = axis + 1 == shape.len();
    let input = |place: usize| &graph[node.inputs[place]].ty.shape[..];
    let broadcast = |place: usize| {
        let own = (axis + input(place).len()).checked_sub(shape.len())?;
        InputCut::along(own).filter(|_| input(place)[own] == shape[axis])
    };
    let mut input_cuts = match &node.op {
        Op::Unary(_) | Op::Binary(_) => (0..node.inputs.len()).map(broadcast).collect(),
        Op::Softmax | Op::Norm { .. } if !is_last => {
            (0..node.inputs.len()).map(broadcast).collect()
        }
        Op::Reduce { axis: own, .. } if *own != axis => vec![same],
        Op::Concat { axis: own } if *own != axis => vec![same, same],
        Op::Transpose { axes } => vec![InputCut::along(axes[axis])],
        Op::Slice { axis: own, range } => {
            input(0)[axis].fixed()?;
            let offset = if *own == axis { range.start } else { 0 };
            vec![Some(InputCut { offset, ..same? })]
        }
        Op::Reshape(_) => {
            let starts_there = |&own: &usize| factors(&input(0)[..own]) == factors(&shape[..axis]);
            let own = (0..input(0).len()).rfind(starts_there)?;
            vec![Some(InputCut { axis: own, times: input(0)[own].fixed()?, over: len, offset: 0 })]
        }
        Op::Rope(_) if axis == 1 => vec![same],
        Op::Scatter if axis == 1 && !is_last => vec![same, same],
        op if is_attention(op) && axis == 1 => {
            let shared = Some(InputCut { times: input(1)[1].fixed()?, over: len, ..same? });
            let mut input_cuts = vec![same, shared, shared];
            if matches!(op, Op::Attention { sinks: true, .. }) {
                input_cuts.resize(node.inputs.len() - 1, None);
                input_cuts.push(InputCut::along(0));
            }
            input_cuts
        }
        Op::MatMul if is_last && is_weighted(graph, value) => vec![None, InputCut::along(0)],
        Op::HeadMatMul if axis == 1 => {
            let times = input(1)[0].fixed()?;
            vec![same, Some(InputCut { axis: 0, times, over: len, offset: 0 })]
        }
        Op::ExpertMatMul { .. } if is_last => {
            vec![None, InputCut::along(1), None, InputCut::along(1)]
        }
        _ => return None,
    };
    input_cuts.resize(node.inputs.len(), None);
    Some(input_cuts)
}

/// Returns whether an op's first inputs are queries, keys and values, with heads along axis 1.
pub(super) fn is_attention(op: &Op) -> bool {
    matches!(op, Op::Attention { .. } | Op::BlockAttention { .. })
}

/// Returns whether a value is a product with a stored weight.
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
