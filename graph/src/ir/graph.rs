//! The graph and its nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::infer::is_within;
use crate::{Error, Op, Result, Sizes, Type};

/// Floats count exactly up to this number.
pub(crate) const MAX_EXACT: usize = 1 << 24;

/// The result of a node, and so the node's identity within its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub(crate) usize);

impl Value {
    /// Returns the node's index in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// One op applied to earlier values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// A path such as `block.3.matmul`. Only the names of inputs have to be unique.
    pub name: String,
    pub op: Op,
    pub inputs: Vec<Value>,
    pub ty: Type,
    /// The index of its device in a [`crate::Group`], once a [`crate::Placement`] has been applied.
    pub device: usize,
    /// The part of the graph that it belongs to. See [`crate::Builder::new_part`].
    pub part: usize,
    /// The name of the layer that it was added in, if any. See [`crate::Builder::layer`].
    pub layer: Option<Arc<str>>,
}

impl Node {
    /// Returns whether the value is a version of some state.
    pub fn is_state(&self) -> bool {
        matches!(self.op, Op::State | Op::Scatter)
    }

    /// Returns the number of the layer that it was added in, such as 3 for the layer `block.3`.
    /// There is none outside a layer, or in one whose name does not end with a number.
    pub fn layer_number(&self) -> Option<usize> {
        self.layer.as_deref()?.rsplit('.').next()?.parse().ok()
    }
}

/// A list of checked nodes, each after its inputs. A [`crate::Builder`] makes one.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<(String, Value)>,
    /// This and the two maps below are indexes. Searching instead would take quadratic time.
    pub(crate) owners: Vec<Value>,
    pub(crate) input_named: HashMap<String, Value>,
    pub(crate) output_named: HashMap<String, Value>,
    /// For a router's ids, the prediction of the next router's. It is `None` unless the graph is
    /// [for an expert cache](Self::for_expert_cache).
    pub(crate) predictions: Option<HashMap<Value, Value>>,
    /// The states that a session keeps in the host's RAM. See [`crate::StateLayout`].
    pub(crate) states_in_ram: HashSet<Value>,
}

impl Graph {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.nodes.len()).map(Value)
    }

    pub fn inputs(&self) -> impl Iterator<Item = (&str, Value)> {
        let inputs = self.values().filter(|&value| matches!(self[value].op, Op::Input));
        inputs.map(|value| (self[value].name.as_str(), value))
    }

    pub fn outputs(&self) -> impl Iterator<Item = (&str, Value)> {
        self.outputs.iter().map(|(name, value)| (name.as_str(), *value))
    }

    pub fn input(&self, name: &str) -> Result<Value> {
        self.input_named.get(name).copied().ok_or_else(|| missing("input", name, self.inputs()))
    }

    pub fn output(&self, name: &str) -> Result<Value> {
        self.output_named.get(name).copied().ok_or_else(|| missing("output", name, self.outputs()))
    }

    /// Returns the value whose memory `value` shares, since a reshape and a scatter make no copy.
    pub fn owner(&self, value: Value) -> Value {
        self.owners[value.0]
    }

    /// Returns the graph without the nodes that nothing depends on. Inputs stay, and values get new
    /// indices.
    pub fn without_unused(self) -> Self {
        let needed = self.needed_for(&Vec::from_iter(self.outputs.iter().map(|(_, x)| *x)));
        let mut graph = Self::default();
        let mut moved = Vec::new();
        for (mut node, is_needed) in self.nodes.into_iter().zip(needed) {
            moved.push(Value(graph.nodes.len()));
            if is_needed || matches!(node.op, Op::Input) {
                node.inputs.iter_mut().for_each(|input| *input = moved[input.0]);
                graph.push(node);
            }
        }
        self.outputs.iter().for_each(|(name, x)| graph.push_output(name, moved[x.0]));
        graph
    }

    /// Returns a node's op at these sizes, after the checks that had to wait for their numbers.
    pub(crate) fn op_at(&self, node: &Node, sizes: &Sizes) -> Result<Op> {
        let input = || self[node.inputs[0]].ty.resolve(sizes);
        let refuse = |message| Err(Error::Node { node: node.name.clone(), message });
        match &node.op {
            &Op::Narrow { axis, ref start, ref len, step } => {
                let [start, len] = [sizes.of(start)?, sizes.of(len)?];
                let whole = input()?.shape[axis];
                if !is_within(start, len, step, whole) {
                    return refuse(format!(
                        "at {sizes} it takes {len} entries from {start} on, but there are {whole}"
                    ));
                }
                return Ok(Op::Narrow { axis, start: start.into(), len: len.into(), step });
            }
            Op::Expand(_) => {
                let [from, to] = [input()?, node.ty.resolve(sizes)?];
                let mut axes = from.shape.iter().rev().zip(to.shape.iter().rev());
                if !axes.all(|(from, to)| *from == 1 || from == to) {
                    return refuse(format!("at {sizes}, {from} does not broadcast to {to}"));
                }
            }
            Op::Gather | Op::Pick if matches!(self[self.owner(node.inputs[1])].op, Op::ToIds) => {
                let len = input()?.shape[usize::from(matches!(node.op, Op::Pick))];
                if len > MAX_EXACT {
                    return refuse(format!("ids that were floats cannot tell {len} entries apart"));
                }
            }
            _ => {}
        }
        Ok(node.op.clone())
    }

    pub(crate) fn push(&mut self, node: Node) -> Value {
        let value = Value(self.nodes.len());
        let shares = matches!(node.op, Op::Reshape(_) | Op::Scatter);
        self.owners.push(if shares { self.owner(node.inputs[0]) } else { value });
        if matches!(node.op, Op::Input) {
            self.input_named.insert(node.name.clone(), value);
        }
        self.nodes.push(node);
        value
    }

    pub(crate) fn push_output(&mut self, name: &str, value: Value) {
        self.output_named.insert(name.into(), value);
        self.outputs.push((name.into(), value));
    }

    /// Returns for each node whether `outputs`, or a change of state in their parts, depends on it.
    pub(crate) fn needed_for(&self, outputs: &[Value]) -> Vec<bool> {
        let is_run = |part| outputs.is_empty() || outputs.iter().any(|&x| self[x].part == part);
        let is_effect = |node: &Node| node.op.changes_state() && is_run(node.part);
        let mut needed: Vec<_> = self.nodes.iter().map(is_effect).collect();
        outputs.iter().for_each(|output| needed[output.0] = true);
        for value in self.values().rev() {
            if needed[value.0] {
                self[value].inputs.iter().for_each(|input| needed[input.0] = true);
            }
        }
        needed
    }
}

impl std::ops::Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

fn missing<'a>(kind: &str, name: &str, named: impl Iterator<Item = (&'a str, Value)>) -> Error {
    let names: Vec<_> = named.map(|(name, _)| name).collect();
    Error::Input(format!("the graph has no {kind} \"{name}\"; it has: {}", names.join(", ")))
}
