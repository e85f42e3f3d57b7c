//! The digest of all that a block depends on apart from its tokens: weights and settings.

use std::fmt::Debug;

use sha2::{Digest as _, Sha256};
use strata_core::{Backing, Graph, Node, Op, Tensor};

use super::key::{Digest, finish};
use crate::Engine;

/// How many leading bytes tell one tensor of a file from another.
const TENSOR_SAMPLE_BYTES: usize = 64;

/// Returns the digest of an engine whose buckets have been prepared. It leaves out the sizes of the
/// pools and the device of each layer, which the planner may choose anew at each start.
pub(super) fn model_digest(engine: &Engine) -> Digest {
    let mut hasher = Sha256::new();
    add(&mut hasher, (env!("CARGO_PKG_VERSION"), engine.device().info().backend));
    hasher.update(engine.files().identity());
    add(&mut hasher, engine.host_rows.settings());
    for node in engine.graph().nodes() {
        add_node(&mut hasher, node);
        if let Op::Constant(tensor) = &node.op {
            add_contents(&mut hasher, tensor);
        }
    }
    // A tensor split cuts the state into shards, whose order and heads follow from the whole split.
    let placed = engine.programs().next().map(|program| &program.plan().graph);
    if let Some(placed) = placed.filter(|placed| states(placed) != states(engine.graph())) {
        for node in placed.nodes() {
            add_node(&mut hasher, node);
            add(&mut hasher, node.device);
        }
    }
    finish(hasher)
}

fn states(graph: &Graph) -> usize {
    graph.nodes().iter().filter(|node| matches!(node.op, Op::State)).count()
}

fn add(hasher: &mut Sha256, value: impl Debug) {
    hasher.update(format!("{value:?}\n"));
}

fn add_node(hasher: &mut Sha256, node: &Node) {
    add(hasher, (&node.name, &node.op, &node.inputs, node.ty.dtype));
    if matches!(node.op, Op::State) {
        add(hasher, &node.ty.shape[1..]);
    }
}

/// Adds what the files' identity does not already say of a constant.
fn add_contents(hasher: &mut Sha256, tensor: &Tensor) {
    match tensor.backing() {
        Backing::Ram => hasher.update(tensor.read()),
        Backing::File => {
            let mut sample = vec![0; tensor.spec().bytes().min(TENSOR_SAMPLE_BYTES)];
            tensor.copy_to(0, &mut sample);
            hasher.update(sample);
        }
        Backing::Converted => {}
    }
}
