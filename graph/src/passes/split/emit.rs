//! Writes the fragments out as a graph, in an order in which the devices work in parallel.

use std::collections::HashMap;

use super::fragments::{Derivation, Extent, Fragment, Method, SplitPlan};
use crate::{Binary, DType, Dim, Error, Graph, Node, Op, Result, Type, Value};

/// The suffix of the name of each addition that sums two devices' terms.
pub(crate) const REDUCE: &str = ".reduce";

pub(super) fn emit(plan: &SplitPlan) -> Result<Graph> {
    let mut emitter = Emitter { from: plan.graph, to: Graph::default(), made: HashMap::new() };
    for derivation in in_order(plan) {
        let value = emitter.make(derivation)?;
        emitter.made.insert(&derivation.fragment, value);
    }
    for (name, output) in plan.graph.outputs() {
        let value = emitter.made[&plan.at_home(output)];
        emitter.to.push_output(name, value);
    }
    Ok(emitter.to)
}

/// Sorts the derivations so that values keep their order, and so do the changes of state.
///
/// In a tensor split, a value is transferred as soon as it exists. In a layer split it is
/// transferred just before its first reader, or else the sender would have to wait for the receiver
/// to finish the previous prefill chunk.
fn in_order<'a>(plan: &'a SplitPlan) -> Vec<&'a Derivation> {
    let mut due: HashMap<&Fragment, Value> = HashMap::new();
    for derivation in plan.derivations.iter().filter(|_| !plan.is_sharded()) {
        for source in &derivation.sources {
            let first = due.entry(source).or_insert(derivation.fragment.value);
            *first = derivation.fragment.value.min(*first);
        }
    }
    let mut derivations = Vec::from_iter(&plan.derivations);
    derivations.sort_by_key(|Derivation { fragment, method, .. }| match due.get(fragment) {
        Some(&reader) if *method == Method::Fetch => (reader, None, fragment.device),
        _ => (fragment.value, Some(*method), fragment.device),
    });
    derivations
}

/// The split graph in the making, with the value that each fragment has become.
struct Emitter<'a> {
    from: &'a Graph,
    to: Graph,
    made: HashMap<&'a Fragment, Value>,
}

impl Emitter<'_> {
    fn make(&mut self, Derivation { fragment, method, sources }: &Derivation) -> Result<Value> {
        let mut node = Node { device: fragment.device, ..self.from[fragment.value].clone() };
        node.inputs = sources.iter().map(|source| self.made[source]).collect();
        if let Extent::Cut(axis, range) = &fragment.extent {
            node.ty.shape[*axis] = range.len().into();
        }
        match (*method, &fragment.extent) {
            (Method::Compute, extent) => self.compute(node, extent),
            (Method::Fetch, _) => Ok(self.move_to_device(node.inputs[0], &node)),
            (Method::Slice, Extent::Cut(axis, range)) => {
                node.op = Op::Slice { axis: *axis, range: range.clone() };
                node.ty.dtype = DType::F32;
                Ok(self.to.push(node))
            }
            (Method::Join(axis), _) => self.combine(&node, Op::Concat { axis }, ".join"),
            _ => self.combine(&node, Op::Binary(Binary::Add), REDUCE),
        }
    }

    fn compute(&mut self, mut node: Node, extent: &Extent) -> Result<Value> {
        match (&mut node.op, extent) {
            (Op::Constant(tensor), Extent::Cut(axis, range)) => {
                *tensor = tensor.narrow_axis(*axis, range.clone())?;
            }
            (Op::Slice { axis, .. }, Extent::Cut(cut, _)) if *axis == *cut => {
                return Ok(node.inputs[0]);
            }
            (Op::Reshape(shape), _) => shape.clone_from(&node.ty.shape),
            (Op::ExpertMatMul { bias }, _) => *bias = node.inputs.len() > 3,
            _ => {}
        }
        Ok(self.to.push(node))
    }

    /// Folds the inputs of `node` with `op`, from left to right, on its device.
    fn combine(&mut self, node: &Node, op: Op, suffix: &str) -> Result<Value> {
        let parts =
            Vec::from_iter(node.inputs.iter().map(|&input| self.move_to_device(input, node)));
        let result = parts.into_iter().reduce(|a, b| {
            let mut ty = self.to[a].ty.clone();
            if let Op::Concat { axis } = op {
                let lens = [a, b].into_iter().filter_map(|x| self.to[x].ty.shape[axis].fixed());
                ty.shape[axis] = Dim::Fixed(lens.sum());
            }
            self.add(node, suffix, op.clone(), vec![a, b], ty)
        });
        result.ok_or_else(|| Error::Internal(format!("\"{}\" has no shards", node.name)))
    }

    /// Returns `value` on the device of `node`. A value that is there already is reshaped, which
    /// costs nothing and keeps it from fusing with a sum: it would then start only when the other
    /// terms had arrived.
    fn move_to_device(&mut self, value: Value, node: &Node) -> Value {
        let Node { ty, device, .. } = self.to[value].clone();
        let op = if device == node.device { Op::Reshape(ty.shape.clone()) } else { Op::Transfer };
        self.add(node, &format!(".{}", op.name()), op, vec![value], ty)
    }

    fn add(&mut self, like: &Node, suffix: &str, op: Op, inputs: Vec<Value>, ty: Type) -> Value {
        self.to.push(Node {
            name: format!("{}{suffix}", like.name),
            op,
            inputs,
            ty,
            ..like.clone()
        })
    }
}
