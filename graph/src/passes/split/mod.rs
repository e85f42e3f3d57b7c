//! Splits a graph among devices, by layers or by tensors.
//!
//! The pass works back from the outputs. It requires a *fragment* of a value (all of it, a range
//! along an axis, or one term of a sum) on a device, and finds the fragments from which that one is
//! made. A fragment that no rule covers is cut from the whole value, and any value can be computed
//! whole on its home device. So a missing rule costs speed, but never gives a wrong result.
//!
//! [`Placement`] gives each node its home. For a tensor split, [`shards`] decides which products to
//! shard, using the per-op rules in [`cuts`]. Then [`fragments`] does the backward walk, and
//! [`emit`] writes the result as a new graph.

mod cuts;
mod emit;
mod fragments;
mod shards;

use std::collections::HashMap;

use crate::{Error, Graph, Op, Result};
pub(crate) use emit::REDUCE;
use fragments::SplitPlan;
use shards::Shards;

/// How a graph is split among the members of a [`crate::Group`]. An empty list of shares stands for
/// equal ones.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Placement {
    /// Runs of layers, whose weights and state are in proportion to the shares.
    Layers { shares: Vec<f64> },
    /// A home for each of [`Graph::layers`].
    Homes(Vec<Home>),
    /// Each device has its share of every layer's heads and columns. The first also has the rest.
    Tensor { shares: Vec<f64> },
}

/// Where a layer runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home {
    pub device: usize,
    /// The device for its state and the nodes that touch that, such as its KV cache and attention.
    pub attention: usize,
}

impl Home {
    pub fn on(device: usize) -> Self {
        Self { device, attention: device }
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self::Layers { shares: Vec::new() }
    }
}

impl Placement {
    /// Returns the graph with its constants folded, each node on a device, and transfers between
    /// them. No weight is read.
    pub fn apply(&self, graph: Graph, devices: usize) -> Result<Graph> {
        let graph = super::fold_constants(graph)?;
        Ok(self.split(&graph, devices)?.unwrap_or(graph))
    }

    /// Returns the split graph, or `None` if there is only one device.
    pub(crate) fn split(&self, graph: &Graph, devices: usize) -> Result<Option<Graph>> {
        if devices <= 1 {
            return Ok(None);
        }
        let (homes, shards) = match self {
            Self::Layers { shares } => {
                (node_homes(graph, &by_size(graph, &fractions(shares, devices)?), devices)?, None)
            }
            Self::Homes(homes) => (node_homes(graph, homes, devices)?, None),
            Self::Tensor { shares } => {
                (vec![0; graph.nodes.len()], Some(Shards::new(graph, fractions(shares, devices)?)))
            }
        };
        emit::emit(&SplitPlan::of(graph, homes, shards)).map(Some)
    }
}

/// Checks the shares, and scales them to add up to 1.
fn fractions(shares: &[f64], devices: usize) -> Result<Vec<f64>> {
    let shares = if shares.is_empty() { &vec![1.0; devices][..] } else { shares };
    let total: f64 = shares.iter().sum();
    if shares.len() != devices || !total.is_normal() || shares.iter().any(|&share| share < 0.0) {
        let needs = format!("{devices} devices need {devices} shares, not all 0 and none below");
        return Err(Error::Input(format!("{needs}; found {shares:?}")));
    }
    Ok(shares.iter().map(|share| share / total).collect())
}

/// Assigns each layer to the device in whose share of the bytes its middle lies.
fn by_size(graph: &Graph, fractions: &[f64]) -> Vec<Home> {
    let sizes = Vec::from_iter(graph.layers().iter().map(|x| (x.weights + x.state).max(1) as f64));
    let total: f64 = sizes.iter().sum();
    let mut before = 0.0;
    let ends = Vec::from_iter((1..fractions.len()).map(|n| fractions[..n].iter().sum::<f64>()));
    let home = |size: &f64| {
        let middle = (before + size / 2.0) / total;
        before += size;
        Home::on(ends.partition_point(|&end| end <= middle))
    };
    sizes.iter().map(home).collect()
}

/// Returns each node's device, given a home for each layer.
fn node_homes(graph: &Graph, homes: &[Home], devices: usize) -> Result<Vec<usize>> {
    let layers = graph.layers().len();
    if homes.len() != layers || homes.iter().any(|x| x.device.max(x.attention) >= devices) {
        let needs = format!("{layers} layers need a home each among {devices} devices");
        return Err(Error::Input(format!("{needs}; found {homes:?}")));
    }
    let nodes = graph.nodes.iter().zip(graph.layer_of());
    let mut found = Vec::from_iter(nodes.map(|(node, layer)| {
        let has_state = node.is_state() || node.inputs.iter().any(|&x| graph[x].is_state());
        if has_state { homes[layer].attention } else { homes[layer].device }
    }));
    // State that a scan carries exists only where the scan runs, so all that reads it goes there.
    let scans = graph.values().filter(|&value| graph[value].op.is_recurrent());
    let scanned: HashMap<_, _> =
        scans.map(|x| (graph.owner(graph[x].inputs[0]), found[x.0])).collect();
    for (home, node) in found.iter_mut().zip(&graph.nodes) {
        *home = *node.inputs.iter().find_map(|&x| scanned.get(&graph.owner(x))).unwrap_or(home);
    }
    // Reading an input back as an output signals that a step has ended, so inputs live on the
    // device that changes state last.
    let last =
        graph.nodes.iter().rposition(|node| node.op.changes_state()).map_or(0, |node| found[node]);
    for (home, _) in found.iter_mut().zip(&graph.nodes).filter(|x| matches!(x.1.op, Op::Input)) {
        *home = last;
    }
    Ok(found)
}
