//! Changes how many entries a session's states have, and which memory holds them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::{Buffer, Dim, Error, Graph, Op, Place, Result, Session, Sizes, Value};

/// The length and the home of one state.
#[derive(Clone, Copy, Debug)]
pub struct StateLayout {
    /// The state, in [`Session::placed_graph`].
    pub state: Value,
    /// The length of its first axis.
    pub entries: usize,
    /// Whether it is [in the host's RAM](crate::Device::allocate_in_ram).
    pub is_in_ram: bool,
}

impl Graph {
    /// Returns the states whose length nothing else depends on, because every op reaches their
    /// entries through slots or a page table.
    pub fn resizable_states(&self) -> HashSet<Value> {
        let mut states = HashSet::from_iter(self.values().filter(|&x| self[x].is_state()));
        states.retain(|&state| self.owner(state) == state);
        for node in &self.nodes {
            let by_id = match node.op {
                Op::Scatter | Op::BlockMean { .. } => 0..1,
                Op::TopBlocks { .. } => 1..2,
                Op::Attention { .. } | Op::BlockAttention { .. } => 1..3,
                _ => 0..0,
            };
            for (_, &input) in node.inputs.iter().enumerate().filter(|x| !by_id.contains(&x.0)) {
                states.remove(&self.owner(input));
            }
        }
        self.outputs().for_each(|(_, output)| _ = states.remove(&self.owner(output)));
        states
    }

    /// Returns the graph with these layouts of its states.
    fn with_layouts(&self, layouts: &[StateLayout]) -> Result<Self> {
        let resizable = self.resizable_states();
        if layouts.iter().any(|x| x.entries == 0 || !resizable.contains(&x.state)) {
            return Err(Error::Input("only a paged KV cache can be resized, and not to 0".into()));
        }
        let mut graph = self.clone();
        let entries: HashMap<_, _> = layouts.iter().map(|x| (x.state, x.entries)).collect();
        for (node, owner) in graph.nodes.iter_mut().zip(&self.owners) {
            if let Some(&entries) = entries.get(owner) {
                node.ty.shape[0] = Dim::Fixed(entries);
            }
        }
        graph.states_in_ram.retain(|state| !entries.contains_key(state));
        graph.states_in_ram.extend(layouts.iter().filter(|x| x.is_in_ram).map(|x| x.state));
        Ok(graph)
    }
}

impl Session {
    /// Returns the buffer of a state of [`Self::placed_graph`], once a program has loaded it.
    pub fn state(&self, state: Value) -> Option<&Buffer> {
        self.persistent.get(&Place::State(state))
    }

    /// Gives states new buffers, which keep as many leading entries as fit. Earlier plans can no
    /// longer be loaded. Drop earlier programs first, since they hold on to the old buffers.
    ///
    /// A device needs room for the larger of the two totals, and for one state more. After an
    /// error, call this again before loading a plan.
    pub fn resize_states(&mut self, layouts: &[StateLayout]) -> Result<()> {
        let graph = self.placed.with_layouts(layouts)?;
        self.kv_staging.clear();
        self.device().wait(self.options.deadline)?;
        let mut changes = Vec::new();
        for &StateLayout { state, is_in_ram, .. } in layouts {
            let Some(old) = self.state(state) else { continue };
            let bytes = graph[state].ty.resolve(&Sizes::new())?.bytes().next_multiple_of(4);
            let was_in_ram = self.placed.states_in_ram.contains(&state);
            let takes_more = !is_in_ram && (was_in_ram || bytes > old.bytes);
            changes.push((takes_more, state, bytes, is_in_ram));
        }
        // Those that free memory on their device go first.
        changes.sort_unstable();
        for (_, state, bytes, is_in_ram) in changes {
            let new = self.allocate_state(graph[state].device, bytes, is_in_ram)?;
            if let Some(old) = self.state(state) {
                self.device().copy(old, &new, bytes.min(old.bytes))?;
            }
            self.persistent.insert(Place::State(state), new);
            // Some drivers free a buffer only at a wait.
            self.device().wait(self.options.deadline)?;
        }
        self.placed = Arc::new(graph);
        Ok(())
    }
}
