//! The layers of a graph: the units that a layer split assigns to devices.

use std::collections::HashSet;

use crate::{Graph, Op, Sizes, Value};

/// A run of consecutive nodes, and the memory that they use in bytes as stored on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// A name such as `block.3`. It is empty for the nodes around the declared layers, such as the
    /// embedding and the output head.
    pub name: String,
    /// The size of all constants that it reads, whether or not another layer reads them too.
    pub weights: usize,
    /// The part of `weights` that is stacks of experts.
    pub experts: usize,
    /// The size of its state, such as its KV cache.
    pub state: usize,
}

impl Layer {
    /// Returns whether this is one of the model's blocks, and not the nodes around them.
    pub fn is_block(&self) -> bool {
        !self.name.is_empty()
    }
}

impl Graph {
    /// Returns the graph's layers in order. The list is never empty.
    ///
    /// A layer is a run of nodes with the same [`crate::Node::layer`], which
    /// [`crate::Builder::layer`] or a numbered [`crate::Builder::scope`] sets. In a graph that
    /// declares no layers, each matrix product starts one. Folding constants does not change them.
    pub fn layers(&self) -> Vec<Layer> {
        let fixed = self.fixed();
        let mut counted = HashSet::new();
        let mut layers = Vec::new();
        for (name, nodes) in self.layer_nodes(&fixed) {
            let mut layer = Layer { name, ..Layer::default() };
            for node in nodes.into_iter().map(|value| &self[value]) {
                for (place, &input) in node.inputs.iter().enumerate() {
                    let bytes = self[input].ty.resolve(&Sizes::new()).map_or(0, |x| x.bytes());
                    let is_state = matches!(self[input].op, Op::State);
                    if !(is_state || fixed[input.0]) || !counted.insert((layers.len(), input)) {
                        continue;
                    }
                    *if is_state { &mut layer.state } else { &mut layer.weights } += bytes;
                    if matches!((&node.op, place), (Op::ExpertMatMul { .. }, 1)) {
                        layer.experts += bytes;
                    }
                }
            }
            layers.push(layer);
        }
        layers
    }

    /// Returns each node's index in [`Self::layers`]. An input, a constant or state belongs to the
    /// layer that reads it first.
    pub fn layer_of(&self) -> Vec<usize> {
        let mut layers = vec![None; self.nodes.len()];
        for (layer, (_, nodes)) in self.layer_nodes(&self.fixed()).into_iter().enumerate() {
            for value in nodes {
                self[value].inputs.iter().for_each(|x| _ = layers[x.0].get_or_insert(layer));
                layers[value.0] = Some(layer);
            }
        }
        layers.into_iter().map(Option::unwrap_or_default).collect()
    }

    /// Returns for each node whether it depends on no input and no state.
    pub(crate) fn fixed(&self) -> Vec<bool> {
        let mut fixed: Vec<bool> = Vec::new();
        for node in &self.nodes {
            let varies = matches!(node.op, Op::Input | Op::State);
            fixed.push(!varies && node.inputs.iter().all(|input| fixed[input.0]));
        }
        fixed
    }

    /// Returns the name and the computed nodes of each layer. The list is never empty.
    fn layer_nodes(&self, fixed: &[bool]) -> Vec<(String, Vec<Value>)> {
        let computed = || self.values().filter(|x| !fixed[x.0] && !self[*x].op.is_leaf());
        let has_layers = computed().any(|value| self[value].layer.is_some());
        let mut layer_nodes: Vec<(String, Vec<Value>)> = Vec::new();
        for value in computed() {
            let node = &self[value];
            let name = if has_layers { node.layer.as_deref().unwrap_or("") } else { &node.name };
            let is_product = matches!(node.op, Op::MatMul | Op::ExpertMatMul { .. });
            let continues = |open: &str| if has_layers { open == name } else { !is_product };
            match layer_nodes.last_mut() {
                Some((open, nodes)) if continues(open) => nodes.push(value),
                _ => layer_nodes.push((name.into(), vec![value])),
            }
        }
        if layer_nodes.is_empty() { vec![Default::default()] } else { layer_nodes }
    }
}
