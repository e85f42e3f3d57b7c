//! Lowering: describes a group of fused nodes, at given sizes, as a task.

use super::fuse::{FusionGroup, has_epilogue, is_product, literal};
use crate::decoder::WANTED;
use crate::task::{
    Access, AttentionWork, BatchAttentionWork, Convolve, Definition, DeltaRuleWork, Expr,
    FusedRmsNorm, FusedRope, Gemm, HeadTransform, Heads, NodeInput, Operand, OperandId, PageTable,
    Project, Projection, Recurrence, Route, ScanWork, SelectedBlocks, Task, TopBlocksWork, View,
    Weighting, Work,
};
use crate::{
    Attention, Binary, DType, Dim, Error, ExpertGroups, Graph, Keys, Op, Result, Sizes, Spec, Value,
};

/// Returns the task for a group, and the value that each of its operands holds.
pub(crate) fn lower(
    graph: &Graph,
    group: &FusionGroup,
    sizes: &Sizes,
) -> Result<(Task, Vec<Value>)> {
    let mut lowering = Lowering { graph, group, sizes, operands: Vec::new(), values: Vec::new() };
    let definition = group.members.iter().map(|&member| lowering.define(member));
    let definition = definition.collect::<Result<_>>()?;
    let work = lowering.work()?;
    Ok((Task::new(work, lowering.operands, definition), lowering.values))
}

/// A task in the making, which gains an operand whenever a new value is needed.
struct Lowering<'a> {
    graph: &'a Graph,
    group: &'a FusionGroup,
    sizes: &'a Sizes,
    operands: Vec<Operand>,
    values: Vec<Value>,
}

impl Lowering<'_> {
    fn define(&mut self, member: Value) -> Result<Definition> {
        let node = &self.graph[member];
        let inputs = (0..node.inputs.len()).map(|place| self.source(member, place));
        let inputs = inputs.collect::<Result<_>>()?;
        let stored = self.group.results.contains(&member).then(|| self.output(member));
        let spec = node.ty.resolve(self.sizes)?;
        let op = self.graph.op_at(node, self.sizes)?;
        Ok(Definition { op, inputs, spec, stored: stored.transpose()? })
    }

    fn source(&mut self, member: Value, place: usize) -> Result<NodeInput> {
        let node = &self.graph[member];
        let input = node.inputs[place];
        if let Ok(index) = self.group.members.binary_search(&input) {
            return Ok(NodeInput::Result(index));
        }
        match literal(self.graph, input) {
            Some(value) if node.op.is_elementwise() => Ok(NodeInput::Literal(value)),
            _ => self.input(member, place).map(NodeInput::Operand),
        }
    }

    /// Returns the operand for input number `place` of a node.
    fn input(&mut self, member: Value, place: usize) -> Result<OperandId> {
        let node = &self.graph[member];
        let input = &self.graph[node.inputs[place]];
        let is_matrix = matches!(input.op, Op::Constant(_)) && input.ty.shape.len() == 2;
        let access = match (&node.op, place) {
            (Op::MatMul | Op::HeadMatMul, 1) | (Op::Gather, 0) if is_matrix => Access::Weight,
            (Op::ExpertMatMul { .. }, 1) => Access::Weight,
            (op, 0) if op.changes_state() => Access::Update,
            _ => Access::Read,
        };
        self.operand(node.inputs[place], access)
    }

    fn output(&mut self, member: Value) -> Result<OperandId> {
        match self.graph[member].op {
            Op::Scatter => self.input(member, 0),
            _ => self.operand(member, Access::Write),
        }
    }

    /// Returns the operand that holds a value, adding it at the first use.
    fn operand(&mut self, value: Value, access: Access) -> Result<OperandId> {
        let node = &self.graph[value];
        let mut spec = node.ty.resolve(self.sizes)?;
        if access == Access::Read && !node.is_state() && spec.dtype != DType::U32 {
            spec.dtype = DType::F32;
        }
        let mut known = self.values.iter().zip(&self.operands);
        let known = known.position(|(&other, operand)| other == value && operand.access == access);
        Ok(known.unwrap_or_else(|| {
            self.values.push(value);
            self.operands.push(Operand { spec, access });
            self.operands.len() - 1
        }))
    }

    fn work(&mut self) -> Result<Work> {
        let graph = self.graph;
        let group = self.group;
        let find =
            |wanted: fn(&Op) -> bool| group.members.iter().copied().find(|&x| wanted(&graph[x].op));
        if let Some(product) = find(is_product) {
            return self.project(product).map(Work::Project);
        }
        let x = group.results[0];
        let output = self.output(x)?;
        if find(|op| matches!(op, Op::Rope(_) | Op::Scatter)).is_some() {
            let transforms = group.results.iter().map(|&result| self.head_transform(result));
            return Ok(Work::Heads(Heads { transforms: transforms.collect::<Result<_>>()? }));
        }
        if let Some(head) = find(has_epilogue) {
            return self.with_epilogue(head, x);
        }
        Ok(match graph[x].op.clone() {
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Where
            | Op::Narrow { .. }
            | Op::Expand(_)
            | Op::Slice { .. }
            | Op::Transpose { .. }
            | Op::Transfer => Work::Map { value: self.expression(x, &mut Vec::new())?, output },
            Op::Attention { settings, keys, spans, sinks } => {
                let [q, k, v] = self.inputs(x, 0)?;
                let table = matches!(keys, Keys::Paged { .. }).then(|| self.table(x, 3));
                let table = table.transpose()?;
                let selected = None;
                let span_ends = spans.then(|| self.input(x, 6)).transpose()?;
                let sinks = sinks.then(|| self.input(x, graph[x].inputs.len() - 1)).transpose()?;
                Work::Attention(AttentionWork {
                    settings,
                    keys,
                    q,
                    k,
                    v,
                    table,
                    span_ends,
                    sinks,
                    selected,
                    output,
                })
            }
            Op::BlockAttention { blocks, scale } => {
                let [q, k, v] = self.inputs(x, 0)?;
                let table = Some(self.table(x, 3)?);
                let selected = Some(SelectedBlocks { ids: self.input(x, 6)?, len: blocks.len });
                let settings = Attention::new(scale);
                let keys = Keys::Paged { page_size: blocks.page_size };
                let span_ends = None;
                let sinks = None;
                Work::Attention(AttentionWork {
                    settings,
                    keys,
                    q,
                    k,
                    v,
                    table,
                    span_ends,
                    sinks,
                    selected,
                    output,
                })
            }
            Op::TopBlocks { blocks, .. } => {
                let [q, keys] = self.inputs(x, 0)?;
                Work::TopBlocks(TopBlocksWork { blocks, q, keys, table: self.table(x, 2)?, output })
            }
            Op::BlockIds { len } => Work::BlockIds { len, ids: self.input(x, 0)?, output },
            Op::BlockMean { len } => {
                let [state, slots] = self.inputs(x, 0)?;
                Work::BlockMean { len, state, slots, output }
            }
            Op::DeltaRule(settings) => {
                let [state, qkv, log_decay, beta, from, to] = self.inputs(x, 0)?;
                let recurrence = Recurrence { state, from, to };
                Work::DeltaRule(DeltaRuleWork {
                    settings,
                    recurrence,
                    qkv,
                    log_decay,
                    beta,
                    output,
                })
            }
            Op::SelectiveScan => {
                let [state, xbc, dt, gate, ad, from, to] = self.inputs(x, 0)?;
                let recurrence = Recurrence { state, from, to };
                Work::SelectiveScan(ScanWork { recurrence, xbc, dt, gate, ad, output })
            }
            Op::TopK { groups, .. } => Work::Route(self.route(x, groups)?),
            Op::Pick => Work::Pick { input: self.input(x, 0)?, ids: self.input(x, 1)?, output },
            Op::Iota(_) => Work::Iota { output },
            Op::Reduce { kind, axis } => {
                Work::Reduce { kind, axis, input: self.input(x, 0)?, output }
            }
            Op::Softmax => Work::Softmax { input: self.input(x, 0)?, output },
            Op::Concat { axis } => Work::Concat { axis, inputs: self.inputs(x, 0)?, output },
            Op::Gather => Work::Gather { table: self.input(x, 0)?, ids: self.input(x, 1)?, output },
            Op::Rotations { frequencies, scale, growth } => {
                let positions = self.input(x, 0)?;
                Work::Rotations { frequencies, scale, growth, positions, output }
            }
            Op::EditLogits => {
                let [logits, settings, edits] = self.inputs(x, 0)?;
                Work::EditLogits { logits, settings, edits, output }
            }
            Op::Sample { vocabulary } => {
                let [logits, settings] = self.inputs(x, 0)?;
                Work::Sample { vocabulary, logits, settings, output }
            }
            Op::ToFloat | Op::ToIds => Work::Convert { input: self.input(x, 0)?, output },
            Op::Pool { kind, window } => {
                Work::Pool { kind, window, input: self.input(x, 0)?, output }
            }
            Op::BatchAttention { scale, bias } => {
                let [q, k, v] = self.inputs(x, 0)?;
                let bias = bias.then(|| self.input(x, 3)).transpose()?;
                let bias = bias.map(|bias| broadcast(bias, &self.operands[bias].spec, 4));
                Work::BatchAttention(BatchAttentionWork { scale, q, k, v, bias, output })
            }
            op @ (Op::Input
            | Op::State
            | Op::Constant(_)
            | Op::Reshape(_)
            | Op::Rope(_)
            | Op::Scatter
            | Op::MatMul
            | Op::HeadMatMul
            | Op::ExpertMatMul { .. }
            | Op::Norm { .. }
            | Op::Convolve { .. }
            | Op::BatchMatMul
            | Op::Conv { .. }
            | Op::Mix) => {
                return Err(Error::Internal(format!("{} is not a task of its own", op.name())));
            }
        })
    }

    /// Lowers `head`, with the epilogue that ends in `result`.
    fn with_epilogue(&mut self, head: Value, result: Value) -> Result<Work> {
        let value = self.expression(result, &mut Vec::new())?;
        let output = self.output(result)?;
        Ok(match self.graph[head].op {
            Op::Norm { kind, eps } => {
                let [input, weight] = self.inputs(head, 0)?;
                Work::Norm { kind, eps, input, weight, value, output }
            }
            Op::Convolve { dilation } => {
                let [state, input, weight, from, to] = self.inputs(head, 0)?;
                let recurrence = Recurrence { state, from, to };
                Work::Convolve(Convolve { dilation, recurrence, input, weight, value, output })
            }
            Op::BatchMatMul => {
                let [a, b] = self.inputs(head, 0)?;
                Work::Gemm(Gemm { a, b, window: None, groups: 1, value, output })
            }
            Op::Conv { window, groups } => {
                let [a, b] = self.inputs(head, 0)?;
                Work::Gemm(Gemm { a, b, window: Some(window), groups, value, output })
            }
            _ => {
                let [input, weights] = self.inputs(head, 0)?;
                Work::Mix { input, weights, value, output }
            }
        })
    }

    fn route(&mut self, top_k: Value, groups: Option<ExpertGroups>) -> Result<Route> {
        let graph = self.graph;
        // The members before the top-k are a gather, the addition of a bias, or both in that order.
        let earlier = self.group.members.iter().copied().take_while(|&member| member != top_k);
        let (gathers, sums): (Vec<_>, Vec<_>) =
            earlier.partition(|&x| matches!(graph[x].op, Op::Gather));
        let mut route = Route {
            scores: self.input(self.group.members[0], 0)?,
            rows: gathers.first().map(|&gather| self.input(gather, 1)).transpose()?,
            bias: sums.first().map(|&sum| self.input(sum, 1)).transpose()?,
            groups,
            ids: self.output(top_k)?,
            weights: None,
        };
        if let Some(&weights) = self.group.results.get(1) {
            let weighting = match graph[weights].op {
                Op::Pick => Weighting::Unchanged,
                Op::Softmax => Weighting::Softmax,
                _ => {
                    let divisor = &graph[graph[weights].inputs[1]];
                    Weighting::Normalized { eps: literal(graph, divisor.inputs[1]).unwrap_or(0.0) }
                }
            };
            route.weights = Some((weighting, self.output(weights)?));
        }
        Ok(route)
    }

    fn table(&mut self, member: Value, first: usize) -> Result<PageTable> {
        let [positions, sequences, pages] = self.inputs(member, first)?;
        // The table has a row for every sequence that may run, but a step seldom has more than it
        // has outputs.
        let wanted = self.sizes.get(WANTED).unwrap_or(usize::MAX);
        let likely_sequences = self.operands[pages].spec.shape[0].min(wanted);
        Ok(PageTable { positions, sequences, pages, likely_sequences })
    }

    fn inputs<const N: usize>(&mut self, member: Value, first: usize) -> Result<[OperandId; N]> {
        let mut operands = [0; N];
        for (place, operand) in (first..).zip(&mut operands) {
            *operand = self.input(member, place)?;
        }
        Ok(operands)
    }

    fn project(&mut self, product: Value) -> Result<Project> {
        let (norm, input) = self.normed_input(product, 0)?;
        let mut projections = Vec::new();
        for &result in &self.group.results {
            let mut weights = Vec::new();
            let value = self.expression(result, &mut weights)?;
            projections.push(Projection { weights, value, output: self.output(result)? });
        }
        let is_routed = matches!(self.graph[product].op, Op::ExpertMatMul { .. });
        let experts = is_routed.then(|| self.input(product, 2)).transpose()?;
        let node = &self.graph[product];
        let heads = matches!(node.op, Op::HeadMatMul).then(|| node.ty.shape[1].fixed()).flatten();
        Ok(Project { input, norm, experts, heads, slots: None, projections })
    }

    fn head_transform(&mut self, result: Value) -> Result<HeadTransform> {
        let node = &self.graph[result];
        let slots = node.is_state().then(|| self.input(result, 2)).transpose()?;
        let rotated = if node.is_state() { node.inputs[1] } else { result };
        let is_member = self.group.members.contains(&rotated);
        let (rope, tail, (norm, input)) = match self.graph[rotated].op {
            Op::Rope(_) if is_member => (self.rope(rotated)?, None, self.normed_input(rotated, 0)?),
            Op::Concat { .. } if is_member => {
                let tail = self.graph[rotated].inputs[1];
                (self.rope(tail)?, Some(self.input(tail, 0)?), self.normed_input(rotated, 0)?)
            }
            _ => (None, None, self.normed_input(result, 1)?),
        };
        Ok(HeadTransform { input, norm, rope, tail, slots, output: self.output(result)? })
    }

    fn rope(&mut self, member: Value) -> Result<Option<FusedRope>> {
        let Op::Rope(style) = self.graph[member].op else { return Ok(None) };
        Ok(Some(FusedRope { rotations: self.input(member, 1)?, style }))
    }

    /// Returns an input of `member`, looking through a norm that is part of the group.
    fn normed_input(
        &mut self,
        member: Value,
        place: usize,
    ) -> Result<(Option<FusedRmsNorm>, OperandId)> {
        let x = self.graph[member].inputs[place];
        match self.graph[x].op {
            Op::Norm { eps, .. } if self.group.members.contains(&x) => {
                Ok((Some(FusedRmsNorm { weight: self.input(x, 1)?, eps }), self.input(x, 0)?))
            }
            _ => Ok((None, self.input(member, place)?)),
        }
    }

    /// Lowers a member to an expression, and adds the matrices of its products to `weights`. Every
    /// member of an expression has the output's shape.
    fn expression(&mut self, member: Value, weights: &mut Vec<OperandId>) -> Result<Expr> {
        let op = &self.graph[member].op;
        let mut argument = |this: &mut Self, place| this.argument(member, place, weights);
        match op {
            Op::Unary(op) => Ok(Expr::Unary(*op, argument(self, 0)?)),
            Op::Binary(op) => Ok(Expr::Binary(*op, argument(self, 0)?, argument(self, 1)?)),
            Op::Where => {
                Ok(Expr::Where(argument(self, 0)?, argument(self, 1)?, argument(self, 2)?))
            }
            op if has_epilogue(op) => Ok(Expr::Product(0)),
            op if is_product(op) => {
                weights.push(self.input(member, 1)?);
                let product = Expr::Product(weights.len() - 1);
                if !matches!(op, Op::ExpertMatMul { bias: true }) {
                    return Ok(product);
                }
                let bias = Expr::ExpertBias(self.input(member, 3)?);
                Ok(Expr::Binary(Binary::Add, product.into(), bias.into()))
            }
            _ => {
                let operand = self.input(member, 0)?;
                let op = self.graph.op_at(&self.graph[member], self.sizes)?;
                Ok(Expr::Load(view(&op, operand, &self.operands[operand].spec)))
            }
        }
    }

    fn argument(
        &mut self,
        member: Value,
        place: usize,
        weights: &mut Vec<OperandId>,
    ) -> Result<Box<Expr>> {
        Ok(Box::new(match self.source(member, place)? {
            NodeInput::Result(index) => self.expression(self.group.members[index], weights)?,
            NodeInput::Literal(value) => Expr::Literal(value),
            NodeInput::Operand(operand) => {
                let rank = self.graph[member].ty.shape.len();
                Expr::Load(broadcast(operand, &self.operands[operand].spec, rank))
            }
        }))
    }
}

/// Returns the view that broadcasts an operand to a result with `rank` axes.
fn broadcast(operand: OperandId, spec: &Spec, rank: usize) -> View {
    let mut strides = vec![0; rank - spec.shape.len()];
    let axes = spec.shape.iter().zip(spec.strides());
    strides.extend(axes.map(|(&len, stride)| if len == 1 { 0 } else { stride }));
    View { operand, offset: 0, strides }
}

/// Returns the view of an operand that a layout op reads.
fn view(op: &Op, operand: OperandId, spec: &Spec) -> View {
    let mut strides = spec.strides();
    let (offset, strides) = match op {
        Op::Transpose { axes } => (0, axes.iter().map(|&axis| strides[axis]).collect()),
        Op::Slice { axis, range } => (range.start * strides[*axis], strides),
        &Op::Narrow { axis, start: Dim::Fixed(start), step, .. } => {
            let offset = start * strides[axis];
            // A longer step is never taken.
            strides[axis] *= step.min(spec.shape[axis]);
            (offset, strides)
        }
        Op::Expand(shape) => return broadcast(operand, spec, shape.len()),
        _ => (0, strides),
    };
    View { operand, offset, strides }
}
