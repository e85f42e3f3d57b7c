//! Fusion: decides which nodes run as one task. It looks at structure only, never at sizes.

use std::collections::HashMap;

use crate::{Binary, Graph, Node, Norm, Op, Reduce, Unary, Value};

/// An expression reads at most this many buffers, which keeps it within WebGPU's 8 bindings.
const MAX_LOADS: usize = 3;
const MAX_EXPRESSION: usize = 24;
const MAX_PROJECTIONS: usize = 4;

/// The nodes that become one task.
#[derive(Debug)]
pub(crate) struct FusionGroup {
    /// The nodes, in graph order.
    pub members: Vec<Value>,
    /// The members whose results leave the task.
    pub results: Vec<Value>,
}

/// Returns the groups that `outputs` need, in an order in which they can run.
pub(crate) fn fuse(graph: &Graph, outputs: &[Value], enabled: bool) -> Vec<FusionGroup> {
    let needed = graph.needed_for(outputs);
    let computed: Vec<_> =
        graph.values().filter(|x| needed[x.0] && !graph[*x].op.is_leaf()).collect();
    let mut fuser = Fuser::new(graph, &computed, outputs);
    if enabled {
        for rule in [
            Fuser::route,
            Fuser::gathered_scores,
            Fuser::expression,
            Fuser::siblings,
            Fuser::input_norm,
            Fuser::heads,
        ] {
            computed.iter().for_each(|&value| rule(&mut fuser, value));
        }
    }
    fuser.finish()
}

/// The state of fusion. A group is identified by its leader, the member at whose place in the graph
/// it runs.
struct Fuser<'a> {
    graph: &'a Graph,
    /// The readers of each value. `None` stands for the caller, who reads an output.
    readers: Vec<Vec<Option<Value>>>,
    leader: Vec<Value>,
    members: Vec<Vec<Value>>,
    /// For a value, the group that its next matrix product may join.
    open_projection: HashMap<Value, (Value, usize)>,
}

impl<'a> Fuser<'a> {
    fn new(graph: &'a Graph, computed: &[Value], outputs: &[Value]) -> Self {
        let mut readers = vec![Vec::new(); graph.nodes.len()];
        let mut members = vec![Vec::new(); graph.nodes.len()];
        for &value in computed {
            graph[value].inputs.iter().for_each(|input| readers[input.0].push(Some(value)));
            // A reshape is only another name for its input's memory.
            if !matches!(graph[value].op, Op::Reshape(_)) {
                members[value.0].push(value);
            }
        }
        outputs.iter().for_each(|output| readers[output.0].push(None));
        let leader = graph.values().collect();
        Self { graph, readers, leader, members, open_projection: HashMap::new() }
    }

    /// Fuses an elementwise node with the expressions, views and matrix products that only it
    /// reads.
    fn expression(&mut self, value: Value) {
        let node = &self.graph[value];
        if !node.op.is_elementwise() {
            return;
        }
        let is_fusable = |&input: &Value| {
            let Node { op, ty, .. } = &self.graph[input];
            let is_computed = op.is_elementwise() || is_product(op) || has_epilogue(op);
            (is_view(op) || is_computed && !has_steps(&node.op))
                && ty.shape == node.ty.shape
                && self.is_read_once(input)
        };
        let inputs: Vec<_> = node.inputs.iter().copied().filter(is_fusable).collect();
        // Try all inputs at once first: one that stays outside is a load, which may rule out the
        // other.
        for taken in [&inputs[..]].into_iter().chain(inputs.chunks(1)) {
            let groups = taken.iter().chain([&value]);
            let members: Vec<_> = groups.flat_map(|x| &self.members[x.0]).copied().collect();
            if self.is_one_expression(&members, node.ty.shape.len()) {
                return taken.iter().for_each(|&input| self.merge(input, value));
            }
        }
    }

    /// Returns whether one kernel can compute all of `members`.
    fn is_one_expression(&self, members: &[Value], rank: usize) -> bool {
        let graph = self.graph;
        let (parts, products): (Vec<Value>, Vec<Value>) = (members.iter())
            .partition(|&&member| graph[member].op.is_elementwise() || is_view(&graph[member].op));
        let loads = parts.into_iter().flat_map(|part| {
            let is_load = move |input: &&Value| {
                !members.contains(input)
                    && (is_view(&graph[part].op) || literal(graph, **input).is_none())
            };
            graph[part].inputs.iter().filter(is_load)
        });
        let loads = loads.count();
        let products_fit = match products[..] {
            [] => true,
            [one]
                if matches!(graph[one].op, Op::Norm { .. } | Op::BatchMatMul | Op::Conv { .. }) =>
            {
                true
            }
            // A convolution already binds seven buffers.
            [one] if matches!(graph[one].op, Op::Convolve { .. }) => loads <= 1,
            [_] => rank == 2 || loads == 0,
            [a, b] => (rank == 2 || loads == 0) && self.differ_only_in_weights(a, b),
            _ => false,
        };
        products_fit && loads <= MAX_LOADS && members.len() <= MAX_EXPRESSION
    }

    /// Returns whether two products differ only in their weights, which are stored alike.
    fn differ_only_in_weights(&self, a: Value, b: Value) -> bool {
        let (a, b) = (&self.graph[a], &self.graph[b]);
        is_product(&a.op) && is_product(&b.op) && {
            let weights = [&self.graph[a.inputs[1]], &self.graph[b.inputs[1]]];
            (a.inputs[0], a.inputs.get(2)) == (b.inputs[0], b.inputs.get(2))
                && weights[0].ty == weights[1].ty
                && weights.iter().all(|weight| matches!(weight.op, Op::Constant(_)))
        }
    }

    /// Fuses the products of one input that need nothing else but constants, such as Q, K and V.
    fn siblings(&mut self, value: Value) {
        let Some(input) = self.projected_input(value) else { return };
        let members = &self.members[value.0];
        let is_ready = |x: &Value| {
            *x == input || members.contains(x) || matches!(self.graph[*x].op, Op::Constant(_))
        };
        if !members.iter().flat_map(|&member| &self.graph[member].inputs).all(is_ready) {
            return;
        }
        match self.open_projection.get_mut(&input) {
            Some((first, count)) if *count < MAX_PROJECTIONS => {
                *count += 1;
                let first = *first;
                self.merge(value, first);
            }
            _ => _ = self.open_projection.insert(input, (value, 1)),
        }
    }

    /// Fuses an RMS norm that only products read into each of their groups, so it is never stored.
    fn input_norm(&mut self, value: Value) {
        let graph = self.graph;
        let as_input = |reader: &Option<Value>| {
            reader.filter(|&x| is_product(&graph[x].op) && !graph[x].inputs[1..].contains(&value))
        };
        if !is_rms_norm(&graph[value].op) {
            return;
        }
        let Some(readers) = self.readers[value.0].iter().map(as_input).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        for reader in readers {
            let members = &mut self.members[self.leader[reader.0].0];
            if !members.contains(&value) {
                members.push(value);
            }
        }
        self.members[value.0].clear();
        self.readers[value.0].clear();
    }

    /// Fuses a top-k with its selection bias, the pick of the scores that it chose, and their
    /// softmax or normalization.
    fn route(&mut self, picked: Value) {
        let graph = self.graph;
        let (Op::Pick, &[scores, ids]) = (&graph[picked].op, &graph[picked].inputs[..]) else {
            return;
        };
        let (Op::TopK { .. }, &[ranked]) = (&graph[ids].op, &graph[ids].inputs[..]) else { return };
        let is_biased = adds_bias(graph, ranked) && graph[ranked].inputs[0] == scores;
        let is_their_top = ranked == scores || is_biased && self.is_read_once(ranked);
        if is_their_top && self.members[ids.0] == [ids] {
            let bias = (ranked != scores).then_some(ranked);
            let weighting = self.weighting(picked).unwrap_or_default();
            bias.into_iter().chain([picked]).chain(weighting).for_each(|x| self.merge(x, ids));
        }
    }

    /// Fuses a gather among the rows of a router's scores into the top-k that alone reads it.
    fn gathered_scores(&mut self, value: Value) {
        let graph = self.graph;
        let (Op::Gather, &[table, _]) = (&graph[value].op, &graph[value].inputs[..]) else {
            return;
        };
        let table = &graph[table];
        let is_plain = !matches!(table.op, Op::Constant(_)) && !table.is_state();
        let group = |reader: &Option<Value>| reader.map(|reader| self.leader[reader.0]);
        let readers = &self.readers[value.0];
        if let Some(top_k) = readers.first().and_then(group)
            && matches!(graph[top_k].op, Op::TopK { .. })
            && readers.iter().all(|reader| group(reader) == Some(top_k))
            && is_plain
            && table.ty == graph[value].ty
            && table.ty.shape.len() == 2
        {
            self.merge(value, top_k);
        }
    }

    /// Returns the nodes of `softmax(picked)` or of `picked / (sum(picked) + eps)`, if nothing else
    /// reads `picked`.
    fn weighting(&self, picked: Value) -> Option<Vec<Value>> {
        let graph = self.graph;
        match self.readers[picked.0][..] {
            [Some(softmax)] if matches!(graph[softmax].op, Op::Softmax) => Some(vec![softmax]),
            [Some(sum), Some(quotient)] => {
                let [Some(divisor)] = self.readers[sum.0][..] else { return None };
                let fits = matches!(graph[sum].op, Op::Reduce { kind: Reduce::Sum, axis: 1 })
                    && matches!(graph[divisor].op, Op::Binary(Binary::Add))
                    && literal(graph, graph[divisor].inputs[1]).is_some()
                    && self.is_read_once(divisor)
                    && matches!(graph[quotient].op, Op::Binary(Binary::Div))
                    && graph[quotient].inputs == [picked, divisor];
                fits.then(|| vec![sum, divisor, quotient])
            }
            _ => None,
        }
    }

    /// Fuses a norm, RoPE and a scatter into one transform, and an attention's transforms into one
    /// group.
    fn heads(&mut self, value: Value) {
        let graph = self.graph;
        let node = &graph[value];
        let earlier = match node.op {
            Op::Rope(_) => node.inputs[0],
            Op::Scatter => node.inputs[1],
            Op::Concat { axis: 2 } => return self.rotated_tail(value),
            Op::Attention { .. } | Op::BlockAttention { .. } => {
                return self.head_transforms(&node.inputs[..3]);
            }
            Op::TopBlocks { .. } => return self.head_transforms(&node.inputs[..2]),
            _ => return,
        };
        let is_rope_to_store = node.is_state() && self.applies_rope(earlier);
        if self.is_read_once(earlier) && (is_rms_norm(&graph[earlier].op) || is_rope_to_store) {
            self.merge(earlier, value);
        }
    }

    /// Fuses `concat(norm(x), rope(tail))`, with or without the norm, into one transform. Latent
    /// attention makes its queries and keys so.
    fn rotated_tail(&mut self, joined: Value) {
        let graph = self.graph;
        let [start, tail] = graph[joined].inputs[..] else { return };
        let is_alone = |x: Value| self.is_read_once(x) && self.members[x.0] == [x];
        if matches!(graph[tail].op, Op::Rope(_)) && is_alone(tail) {
            let norm = (is_rms_norm(&graph[start].op) && is_alone(start)).then_some(start);
            norm.into_iter().chain([tail]).for_each(|x| self.merge(x, joined));
        }
    }

    /// Returns whether a value is the result of RoPE, or of a [`Self::rotated_tail`].
    fn applies_rope(&self, value: Value) -> bool {
        match self.graph[value].op {
            Op::Rope(_) => true,
            Op::Concat { .. } => self.members[value.0].len() > 1,
            _ => false,
        }
    }

    /// Merges the transforms that produce `qkv` into the last of them.
    fn head_transforms(&mut self, qkv: &[Value]) {
        let graph = self.graph;
        let is_head_transform =
            |x: &&Value| self.applies_rope(**x) || matches!(graph[**x].op, Op::Scatter);
        let rows = |x: Value| &graph[graph[x].inputs[usize::from(graph[x].is_state())]].ty.shape[0];
        let transforms: Vec<_> = (qkv.iter().filter(is_head_transform).copied())
            .filter(|&transform| {
                let queries = &graph[qkv[0]].ty.shape;
                // Latent attention reads its cache twice, as keys and as values.
                let readers = &self.readers[transform.0];
                readers.iter().all(|reader| *reader == readers[0])
                    && *rows(transform) == queries[0]
                    && graph[transform].ty.shape.last() == queries.last()
            })
            .collect();
        let Some(&last) = transforms.iter().max() else { return };
        transforms
            .into_iter()
            .filter(|&transform| transform != last)
            .for_each(|transform| self.merge(transform, last));
    }

    /// Returns the input of a group's matrix product, if it has one.
    fn projected_input(&self, leader: Value) -> Option<Value> {
        let mut nodes = self.members[leader.0].iter().map(|&member| &self.graph[member]);
        nodes.find(|node| matches!(node.op, Op::MatMul)).map(|product| product.inputs[0])
    }

    fn is_read_once(&self, value: Value) -> bool {
        self.readers[value.0].len() == 1
    }

    fn merge(&mut self, from: Value, into: Value) {
        let moved = std::mem::take(&mut self.members[from.0]);
        moved.iter().for_each(|member| self.leader[member.0] = into);
        self.members[into.0].extend(moved);
    }

    fn finish(self) -> Vec<FusionGroup> {
        let group = |mut members: Vec<Value>| {
            members.sort();
            let is_outside = |reader: &Option<Value>| reader.is_none_or(|x| !members.contains(&x));
            let leaves = |member: &Value| {
                let readers = &self.readers[member.0];
                matches!(self.graph[*member].op, Op::Scatter | Op::TopK { .. })
                    || self.graph[*member].op.is_recurrent() && readers.is_empty()
                    || readers.iter().any(is_outside)
            };
            FusionGroup { results: members.iter().copied().filter(leaves).collect(), members }
        };
        self.members.into_iter().filter(|members| !members.is_empty()).map(group).collect()
    }
}

/// Returns the value of a constant that a kernel can hold in its code.
pub(super) fn literal(graph: &Graph, value: Value) -> Option<f32> {
    match &graph[value].op {
        Op::Constant(tensor) if tensor.spec().elements() == 1 => {
            Some(tensor.to_f32()[0]).filter(|value| value.is_finite())
        }
        _ => None,
    }
}

/// Returns whether an op's result jumps. The last bit of a fused input could then decide it, and no
/// check against the reference would be reliable.
fn has_steps(op: &Op) -> bool {
    matches!(op, Op::Unary(Unary::Floor | Unary::Round) | Op::Binary(Binary::Less | Binary::Equal))
}

pub(super) fn is_product(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::HeadMatMul | Op::ExpertMatMul { .. })
}

/// Returns whether an op's kernel can end in an elementwise expression, as that of a matrix product
/// can. It is false for the products themselves.
pub(super) fn has_epilogue(op: &Op) -> bool {
    matches!(
        op,
        Op::Mix | Op::Norm { .. } | Op::Convolve { .. } | Op::BatchMatMul | Op::Conv { .. }
    )
}

fn is_view(op: &Op) -> bool {
    matches!(op, Op::Slice { .. } | Op::Transpose { .. } | Op::Narrow { .. } | Op::Expand(_))
}

/// Returns whether a value is the sum of its first input and a term that is the same for each row.
pub(super) fn adds_bias(graph: &Graph, value: Value) -> bool {
    matches!((&graph[value].op, &graph[value].inputs[..]),
        (Op::Binary(Binary::Add), &[x, bias])
        if graph[x].ty.shape.get(1..) == Some(&graph[bias].ty.shape))
}

fn is_rms_norm(op: &Op) -> bool {
    matches!(op, Op::Norm { kind: Norm::Rms, .. })
}
