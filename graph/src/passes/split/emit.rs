//! Writes the pieces out as a graph, in an order in which the devices work side by side.

use std::collections::HashMap;

use super::pieces::{Demands, Part, Piece, Recipe, Way};
use crate::{Binary, DType, Dim, Error, Graph, Node, Op, Result, Type, Value};

/// The last part of the name of each addition that joins two devices' terms.
pub(crate) const REDUCE: &str = ".reduce";

pub(super) fn emit(demands: &Demands) -> Result<Graph> {
    let mut emitter = Emitter { from: demands.graph, to: Graph::default(), made: HashMap::new() };
    for recipe in in_order(demands) {
        let value = emitter.make(recipe)?;
        emitter.made.insert(&recipe.piece, value);
    }
    for (name, output) in demands.graph.outputs() {
        let value = emitter.made[&demands.at_home(output)];
        emitter.to.output_named.insert(name.into(), value);
        emitter.to.outputs.push((name.into(), value));
    }
    Ok(emitter.to)
}

/// Values keep their order, and so do the changes of state. Shards get what they need as soon as
/// it exists. A later layer gets it only when it is due, or the device that sends it would have
/// to wait for the end of the chunk before.
fn in_order<'a>(demands: &'a Demands) -> Vec<&'a Recipe> {
    let mut due: HashMap<&Piece, Value> = HashMap::new();
    for recipe in demands.recipes.iter().filter(|_| !demands.is_sharded()) {
        for source in &recipe.sources {
            let first = due.entry(source).or_insert(recipe.piece.value);
            *first = recipe.piece.value.min(*first);
        }
    }
    let mut recipes = Vec::from_iter(&demands.recipes);
    recipes.sort_by_key(|Recipe { piece, way, .. }| match due.get(piece) {
        Some(&reader) if *way == Way::Fetch => (reader, None, piece.device),
        _ => (piece.value, Some(*way), piece.device),
    });
    recipes
}

struct Emitter<'a> {
    from: &'a Graph,
    to: Graph,
    made: HashMap<&'a Piece, Value>,
}

impl Emitter<'_> {
    fn make(&mut self, Recipe { piece, way, sources }: &Recipe) -> Result<Value> {
        let mut node = Node { device: piece.device, ..self.from[piece.value].clone() };
        node.inputs = sources.iter().map(|source| self.made[source]).collect();
        if let Part::Cut(axis, range) = &piece.part {
            node.ty.shape[*axis] = range.len().into();
        }
        match (*way, &piece.part) {
            (Way::Compute, part) => self.compute(node, part),
            (Way::Fetch, _) => Ok(self.bring(node.inputs[0], &node)),
            (Way::Slice, Part::Cut(axis, range)) => {
                (node.op, node.ty.dtype) =
                    (Op::Slice { axis: *axis, range: range.clone() }, DType::F32);
                Ok(self.to.push(node))
            }
            (Way::Join(axis), _) => self.combine(&node, Op::Concat { axis }, ".join"),
            _ => self.combine(&node, Op::Binary(Binary::Add), REDUCE),
        }
    }

    fn compute(&mut self, mut node: Node, part: &Part) -> Result<Value> {
        match (&mut node.op, part) {
            (Op::Constant(tensor), Part::Cut(axis, range)) => {
                *tensor = tensor.cut(*axis, range.clone())?;
            }
            (Op::Slice { axis, .. }, Part::Cut(cut, _)) if *axis == *cut => {
                return Ok(node.inputs[0]);
            }
            (Op::Reshape(shape), _) => shape.clone_from(&node.ty.shape),
            (Op::ExpertMatMul { bias }, _) => *bias = node.inputs.len() > 3,
            _ => {}
        }
        Ok(self.to.push(node))
    }

    /// `op` over the inputs of `node`, from left to right, on its device.
    fn combine(&mut self, node: &Node, op: Op, suffix: &str) -> Result<Value> {
        let parts = Vec::from_iter(node.inputs.iter().map(|&part| self.bring(part, node)));
        let result = parts.into_iter().reduce(|a, b| {
            let mut ty = self.to[a].ty.clone();
            if let Op::Concat { axis } = op {
                let lens = [a, b].into_iter().filter_map(|x| self.to[x].ty.shape[axis].fixed());
                ty.shape[axis] = Dim::Fixed(lens.sum());
            }
            self.add(node, suffix, op.clone(), vec![a, b], ty)
        });
        result.ok_or_else(|| Error::Input(format!("\"{}\" has no shards", node.name)))
    }

    /// `value` on the device of `node`. What is there already is reshaped, which costs nothing and
    /// keeps it from fusing with a sum: it would then start only when the other terms had come.
    fn bring(&mut self, value: Value, node: &Node) -> Value {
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
