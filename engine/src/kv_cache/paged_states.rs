//! Finds the parts of the KV cache in a graph. It goes by what the graph does with each state, so
//! it needs to know no family, and no split.

use std::collections::{BTreeMap, HashSet};

use strata_core::decoder::WINDOW_SLOTS;
use strata_core::{Graph, Op, Sizes, Value};

use super::pool::Pool;

/// One layer's keys or values in the main pool, or one device's shard of them.
#[derive(Clone, Debug)]
pub(crate) struct PagedState {
    pub state: Value,
    pub device: usize,
    pub page_entries: usize,
    pub page_bytes: usize,
    /// How many layers go to RAM before its own. It is `None` for an indexer's keys of blocks, which
    /// stay on the device, since they are small and every token reads them all.
    pub ram_order: Option<usize>,
    /// Whether attention reads only the blocks of it that an indexer chooses.
    pub is_sparse: bool,
}

impl PagedState {
    /// Returns whether it is in RAM when that many layers are.
    pub fn is_in_ram(&self, layers_in_ram: usize) -> bool {
        self.ram_order.is_some_and(|order| order < layers_in_ram)
    }
}

/// Returns the states of a main pool of `pages`, or none unless all of them can be resized.
pub(crate) fn paged_states(graph: &Graph, pages: usize) -> Vec<PagedState> {
    let keys_of = |is_reader: fn(&Op) -> bool| -> HashSet<_> {
        let readers = graph.nodes().iter().filter(|node| is_reader(&node.op));
        readers.flat_map(|node| &node.inputs).map(|&input| graph.owner(input)).collect()
    };
    let scored = keys_of(|op| matches!(op, Op::TopBlocks { .. }));
    let dense = keys_of(|op| matches!(op, Op::Attention { .. }));
    let resizable = graph.resizable_states();
    let mut layers = Vec::new();
    let states = pools(graph).into_iter().rev().filter(|&(_, pool)| pool == Pool::Pages);
    let states = states.map(|(state, _)| {
        let node = &graph[state];
        let spec = node.ty.resolve(&Sizes::new()).ok().filter(|_| resizable.contains(&state))?;
        let entries = *spec.shape.first().filter(|entries| entries.is_multiple_of(pages))?;
        layers.extend((!layers.contains(&&node.layer)).then_some(&node.layer));
        let order = layers.iter().position(|&layer| *layer == node.layer);
        Some(PagedState {
            state,
            device: node.device,
            page_entries: entries / pages,
            page_bytes: spec.bytes() / pages,
            ram_order: order.filter(|_| !scored.contains(&state)),
            is_sparse: !dense.contains(&state),
        })
    });
    states.collect::<Option<_>>().unwrap_or_default()
}

/// Returns each state of a graph, and the pool whose ids index it.
pub(super) fn pools(graph: &Graph) -> BTreeMap<Value, Pool> {
    let writers = graph.nodes().iter().filter(|node| node.op.changes_state());
    let pools = writers.map(|node| {
        let pool = if node.op.is_recurrent() {
            Pool::States
        } else if is_window_slots(graph, node.inputs[2]) {
            Pool::Windows
        } else {
            Pool::Pages
        };
        (graph.owner(node.inputs[0]), pool)
    });
    pools.collect()
}

/// Returns whether a value is the input [`WINDOW_SLOTS`], or a copy of it on another device.
fn is_window_slots(graph: &Graph, mut slots: Value) -> bool {
    while let Some(&source) = graph[slots].inputs.first() {
        slots = source;
    }
    matches!(graph[slots].op, Op::Input) && graph[slots].name == WINDOW_SLOTS
}
