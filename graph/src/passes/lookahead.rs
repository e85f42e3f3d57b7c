//! Router look-ahead: applies each layer's router to the input of the layer before.
//!
//! The residual stream changes little from one layer to the next, so that predicts most of the
//! experts in time to upload them (arXiv:2312.17238). A prediction never changes what is computed.

use std::collections::{HashMap, HashSet};

use crate::{Graph, Node, Op, Value};

/// The most nodes between a layer's input and its ids.
const MAX_ROUTER_NODES: usize = 24;

/// A layer of experts.
#[derive(Clone, Copy)]
struct RoutedLayer {
    /// Its input, before any norm.
    input: Value,
    ids: Value,
}

impl Graph {
    /// Returns the graph as an expert cache runs it. It also predicts each layer's experts, and its
    /// plans have [host steps](crate::offload::HostStep).
    pub fn for_expert_cache(&self) -> Self {
        let mut earlier = HashMap::new();
        let mut routers = HashMap::new();
        for layer in routed_layers(self) {
            let Node { device, part, .. } = self[layer.ids];
            if let Some(before) = earlier.insert((device, part), layer) {
                routers
                    .extend(router(self, before, layer).map(|x| (before.ids, (before, layer, x))));
            }
        }

        let mut copy = GraphCopy { from: self, to: Self::default(), values: HashMap::new() };
        let mut predictions = HashMap::new();
        for value in self.values() {
            let own = copy.value(value);
            if let Some((layer, next, nodes)) = routers.get(&value) {
                predictions.insert(own, copy.prediction(*layer, *next, nodes));
            }
        }
        let GraphCopy { to: mut graph, values, .. } = copy;
        self.outputs().for_each(|(name, x)| graph.push_output(name, values[&x]));
        graph.predictions = Some(predictions);
        graph
    }
}

fn routed_layers(graph: &Graph) -> impl Iterator<Item = RoutedLayer> {
    let mut seen = HashSet::new();
    let products = graph.nodes.iter().filter(|node| matches!(node.op, Op::ExpertMatMul { .. }));
    products.filter(move |node| seen.insert(node.inputs[2])).map(|node| {
        let x = node.inputs[0];
        let input = if matches!(graph[x].op, Op::Norm { .. }) { graph[x].inputs[0] } else { x };
        RoutedLayer { input, ids: node.inputs[2] }
    })
}

/// Returns the nodes that compute the ids of `next` from its input, in order, if they need nothing
/// else but constants and the graph's inputs, and could read the input of `layer` instead.
fn router(graph: &Graph, layer: RoutedLayer, next: RoutedLayer) -> Option<Vec<Value>> {
    let is_alike =
        |a: Value, b: Value| (&graph[a].ty, graph[a].device) == (&graph[b].ty, graph[b].device);
    if !is_alike(layer.input, next.input) || !is_alike(layer.ids, next.ids) {
        return None;
    }
    let mut nodes = Vec::new();
    let mut open = vec![next.ids];
    while let Some(value) = open.pop() {
        let Node { op, inputs, .. } = &graph[value];
        if value == next.input
            || matches!(op, Op::Constant(_) | Op::Input)
            || nodes.contains(&value)
        {
            continue;
        }
        if op.is_leaf() || op.changes_state() || nodes.len() == MAX_ROUTER_NODES {
            return None;
        }
        nodes.push(value);
        open.extend(inputs);
    }
    nodes.sort_unstable();
    // The copy goes right after the ids of `layer`.
    (layer.input < layer.ids && nodes.first().is_some_and(|&x| x > layer.ids)).then_some(nodes)
}

/// A graph that is being copied.
struct GraphCopy<'a> {
    from: &'a Graph,
    to: Graph,
    /// The copy of each value so far.
    values: HashMap<Value, Value>,
}

impl GraphCopy<'_> {
    /// Returns the copy of a value whose inputs have been copied, and makes it at the first use.
    fn value(&mut self, value: Value) -> Value {
        if let Some(&copy) = self.values.get(&value) {
            return copy;
        }
        let mut node = self.from[value].clone();
        node.inputs.iter_mut().for_each(|input| *input = self.values[input]);
        let copy = self.to.push(node);
        self.values.insert(value, copy);
        copy
    }

    /// Adds the `router` of the layer `next`, reading the input of `layer`, and returns its ids.
    fn prediction(&mut self, layer: RoutedLayer, next: RoutedLayer, router: &[Value]) -> Value {
        let mut own = HashMap::from([(next.input, self.values[&layer.input])]);
        for &value in router {
            let mut node = self.from[value].clone();
            for input in &mut node.inputs {
                *input = own.get(input).copied().unwrap_or_else(|| self.value(*input));
            }
            node.name += ".predicted";
            node.layer = self.from[layer.ids].layer.clone();
            own.insert(value, self.to.push(node));
        }
        own[&next.ids]
    }
}
