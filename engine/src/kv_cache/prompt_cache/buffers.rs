//! Copies blocks between the host and the devices' buffers of KV and recurrent state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use strata_core::decoder::WINDOW_SLOTS;
use strata_core::{Buffer, Device, Graph, Op, Place, Value};
use strata_models::WeightFiles;

use crate::kv_cache::pool::Pool;
use crate::{Engine, Error, Result};

/// One layer's keys, values or state, or one device's shard of them.
struct StateBuffer {
    buffer: Buffer,
    pool: Pool,
    /// The bytes of one page or slot. The pool's ids lie end to end.
    stride: usize,
}

/// All the state of an engine's graph. A block is one id's part of each buffer of its pool, in the
/// order of the graph.
pub(super) struct KvBuffers {
    device: Arc<dyn Device>,
    deadline: Duration,
    files: WeightFiles,
    buffers: Vec<StateBuffer>,
}

impl KvBuffers {
    /// Finds the buffers in the engine's prepared programs. It goes by what the graph does with
    /// them, so it needs to know no family, and no split.
    pub fn of(engine: &Engine) -> Result<Self> {
        let layout = engine.layout();
        let mut buffers = BTreeMap::new();
        for program in engine.programs() {
            let plan = program.plan();
            for (state, pool) in pools(&plan.graph) {
                let Some(buffer) = program.buffer(Place::State(state)) else { continue };
                let ids = match pool {
                    Pool::Pages => layout.kv_cache.pages,
                    Pool::Windows => layout.window_pool.map_or(1, |pool| pool.pages),
                    Pool::States => layout.state_slots,
                };
                let stride = plan.bytes(Place::State(state))? / ids;
                buffers.insert(state, StateBuffer { buffer: buffer.clone(), pool, stride });
            }
        }
        Ok(Self {
            device: engine.device().clone(),
            deadline: engine.options().deadline,
            files: engine.files_in_use(),
            buffers: buffers.into_values().collect(),
        })
    }

    /// Returns the size of each block of a pool.
    pub fn block_bytes(&self, pool: Pool) -> usize {
        self.of_pool(pool).map(|state| state.stride).sum()
    }

    /// Returns the blocks with these ids, as the steps queued so far leave them.
    pub fn read(&self, pool: Pool, ids: &[u32]) -> Result<Vec<Vec<u8>>> {
        let bytes = self.block_bytes(pool);
        let mut blocks = Vec::from_iter(ids.iter().map(|_| Vec::with_capacity(bytes)));
        let mut sorted = Vec::from_iter(ids.iter().copied().zip(0_usize..));
        sorted.sort_unstable();
        for StateBuffer { buffer, stride, .. } in self.of_pool(pool) {
            // One read at a time, since each holds a staging buffer until it has been waited for.
            for run in sorted.chunk_by(|a, b| a.0 + 1 == b.0) {
                let read = self.device.read(buffer, run[0].0 as usize * stride, run.len() * stride);
                let bytes = read.and_then(|read| read.wait(self.deadline)).map_err(failed)?;
                for (&(_, index), part) in run.iter().zip(bytes.chunks(*stride)) {
                    blocks[index].extend_from_slice(part);
                }
            }
        }
        // The steps may have read weights that were changing.
        self.files.check()?;
        Ok(blocks)
    }

    /// Queues the write of a block, which must have the size of its pool's blocks.
    pub fn write(&self, pool: Pool, id: u32, mut block: &[u8]) -> Result<()> {
        for StateBuffer { buffer, stride, .. } in self.of_pool(pool) {
            let part;
            (part, block) = block.split_at(*stride);
            self.device.write(buffer, id as usize * stride, part).map_err(failed)?;
        }
        Ok(())
    }

    /// Waits for the queued writes, so that their staging buffers do not pile up.
    pub fn flush(&self) -> Result<()> {
        self.device.wait(self.deadline).map_err(failed)
    }

    fn of_pool(&self, pool: Pool) -> impl Iterator<Item = &StateBuffer> {
        self.buffers.iter().filter(move |state| state.pool == pool)
    }
}

fn failed(cause: strata_core::Error) -> Error {
    Error::Step { step: "a copy for the prompt cache".into(), cause }
}

/// Returns each state of a graph, and the pool whose ids index it.
fn pools(graph: &Graph) -> impl Iterator<Item = (Value, Pool)> {
    graph.nodes().iter().filter(|node| node.op.changes_state()).map(|node| {
        let pool = if node.op.is_recurrent() {
            Pool::States
        } else if is_window_slots(graph, node.inputs[2]) {
            Pool::Windows
        } else {
            Pool::Pages
        };
        (graph.owner(node.inputs[0]), pool)
    })
}

/// Returns whether a value is the input [`WINDOW_SLOTS`], or a copy of it on another device.
fn is_window_slots(graph: &Graph, mut slots: Value) -> bool {
    while let Some(&source) = graph[slots].inputs.first() {
        slots = source;
    }
    matches!(graph[slots].op, Op::Input) && graph[slots].name == WINDOW_SLOTS
}
