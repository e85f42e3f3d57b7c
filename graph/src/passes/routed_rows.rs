//! Sends a step's padding rows to the experts of a real row.
//!
//! They would otherwise choose experts of their own, which would be read, uploaded and cached in
//! vain.

use std::collections::{HashMap, HashSet};

use super::fuse::adds_bias;
use crate::decoder::{ROUTED_ROWS, TOKENS};
use crate::{DType, Dim, Graph, Node, Op, Type, Value, dims};

impl Graph {
    /// Returns a language model's graph in which each router gathers its scores by a new input,
    /// [`ROUTED_ROWS`]. Values get new indices. A graph with no router stays as it is.
    pub fn with_routed_rows(self) -> Self {
        let readers = score_readers(&self);
        if readers.is_empty() {
            return self;
        }
        let mut graph = Self::default();
        let rows = graph.push(Node {
            name: ROUTED_ROWS.into(),
            op: Op::Input,
            inputs: Vec::new(),
            ty: Type { dtype: DType::U32, shape: dims![TOKENS] },
            device: 0,
            part: 0,
            layer: None,
        });
        let mut moved = Vec::new();
        let mut gathers = HashMap::new();
        for (value, mut node) in self.values().zip(self.nodes) {
            node.inputs.iter_mut().for_each(|input| *input = moved[input.0]);
            if readers.contains(&value) {
                let scores = node.inputs[0];
                node.inputs[0] = *gathers.entry(scores).or_insert_with(|| {
                    graph.push(Node {
                        name: format!("{}.routed", graph[scores].name),
                        op: Op::Gather,
                        inputs: vec![scores, rows],
                        ty: graph[scores].ty.clone(),
                        ..node.clone()
                    })
                });
            }
            moved.push(graph.push(node));
        }
        self.outputs.iter().for_each(|(name, x)| graph.push_output(name, moved[x.0]));
        graph
    }
}

/// Returns the nodes whose first input is a router's scores for every token: its top-k or the
/// addition of its selection bias, and the pick of its weights.
fn score_readers(graph: &Graph) -> HashSet<Value> {
    let picks = graph.values().filter(|&value| matches!(graph[value].op, Op::Pick));
    let picks: HashMap<_, _> = picks.map(|pick| (&graph[pick].inputs[..], pick)).collect();
    let mut readers = HashSet::new();
    for product in graph.nodes.iter().filter(|node| matches!(node.op, Op::ExpertMatMul { .. })) {
        let ids = product.inputs[2];
        let has_all_tokens = graph[ids].ty.shape.first() == Some(&Dim::from(TOKENS));
        if !has_all_tokens || !matches!(graph[ids].op, Op::TopK { .. }) {
            continue;
        }
        let pick_of = |scores: Value| picks.get(&[scores, ids][..]).copied();
        let ranked = graph[ids].inputs[0];
        // A bias that the weights include belongs to the router's product, and stays fused there.
        match adds_bias(graph, ranked).then(|| pick_of(graph[ranked].inputs[0])).flatten() {
            Some(pick) => readers.extend([ranked, pick]),
            None => readers.extend([ids].into_iter().chain(pick_of(ranked))),
        }
    }
    readers
}
