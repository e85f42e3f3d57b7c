//! The layers of a graph: the units that a layer split deals out.

use std::collections::HashSet;

use crate::{Graph, Node, Op, Sizes, Value};

/// A run of nodes. Sizes are in bytes, as stored on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// Such as `block.3`. It is empty for what lies around the blocks: an embedding or a head.
    pub name: String,
    /// All the constants that it reads, whether or not another layer reads them too.
    pub weights: usize,
    /// The part of `weights` that is stacks of experts.
    pub experts: usize,
    pub state: usize,
}

impl Layer {
    pub fn is_block(&self) -> bool {
        !self.name.is_empty()
    }
}

impl Graph {
    /// A layer is a run of nodes whose names agree up to their first number. In a graph with no
    /// such names, each matrix product starts one. Folding constants does not change them.
    pub fn layers(&self) -> Vec<Layer> {
        let (fixed, mut counted) = (self.fixed(), HashSet::new());
        let mut layers = Vec::new();
        for (name, nodes) in self.runs(&fixed) {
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

    /// For each node, its place in [`Self::layers`]. What is given goes with its first reader.
    pub fn layer_of(&self) -> Vec<usize> {
        let mut layers = vec![None; self.nodes.len()];
        for (layer, (_, nodes)) in self.runs(&self.fixed()).into_iter().enumerate() {
            for value in nodes {
                self[value].inputs.iter().for_each(|x| _ = layers[x.0].get_or_insert(layer));
                layers[value.0] = Some(layer);
            }
        }
        layers.into_iter().map(Option::unwrap_or_default).collect()
    }

    /// For each node, whether it depends on no input and no state.
    pub(crate) fn fixed(&self) -> Vec<bool> {
        let mut fixed: Vec<bool> = Vec::new();
        for node in &self.nodes {
            let varies = matches!(node.op, Op::Input | Op::State);
            fixed.push(!varies && node.inputs.iter().all(|input| fixed[input.0]));
        }
        fixed
    }

    /// There is at least one.
    fn runs(&self, fixed: &[bool]) -> Vec<(String, Vec<Value>)> {
        let computed = || self.values().filter(|x| !fixed[x.0] && !self[*x].op.is_leaf());
        let has_blocks = computed().any(|value| !block_of(&self[value]).is_empty());
        let mut runs: Vec<(String, Vec<Value>)> = Vec::new();
        for value in computed() {
            let node = &self[value];
            let name = if has_blocks { block_of(node) } else { &node.name };
            let is_product = matches!(node.op, Op::MatMul | Op::ExpertMatMul { .. });
            match runs.last_mut() {
                Some((open, nodes))
                    if (has_blocks && open == name) || !(has_blocks || is_product) =>
                {
                    nodes.push(value);
                }
                _ => runs.push((name.into(), vec![value])),
            }
        }
        if runs.is_empty() { vec![Default::default()] } else { runs }
    }
}

/// The path of a node up to its first number, or nothing.
fn block_of(node: &Node) -> &str {
    let mut end = 0;
    for part in node.name.split('.') {
        end += part.len();
        if part.parse::<usize>().is_ok() {
            return &node.name[..end];
        }
        end += 1;
    }
    ""
}
