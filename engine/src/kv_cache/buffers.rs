//! Copies blocks between the host and the devices' buffers of KV and recurrent state.

use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;
use strata_core::{Buffer, Device, Sizes};
use strata_models::WeightFiles;

use super::paged_states::pools;
use super::pool::Pool;
use crate::{Engine, Error, Result};

/// The most bytes that are read from the device at once, unless one block is larger.
pub(super) const READ_BATCH_BYTES: usize = 16 << 20;
/// The parts of several layers share a read of up to this size, for which devices keep a buffer.
const JOINED_READ_BYTES: usize = 8 << 20;

/// One layer's keys, values or state, or one device's shard of them.
struct StateBuffer {
    buffer: Buffer,
    pool: Pool,
    /// The bytes of one page or slot. The pool's ids lie end to end.
    stride: usize,
}

/// All the state of an engine's graph. A block is one id's part of each buffer of its pool, in the
/// order of the graph.
pub(crate) struct KvBuffers {
    device: Arc<dyn Device>,
    deadline: Duration,
    files: WeightFiles,
    buffers: Vec<StateBuffer>,
}

impl KvBuffers {
    /// Finds the buffers that the engine's programs have loaded.
    pub fn of(engine: &Engine) -> Result<Self> {
        let layout = engine.layout();
        let graph = engine.session().placed_graph();
        let mut buffers = Vec::new();
        for (state, pool) in pools(graph) {
            let Some(buffer) = engine.session().state(state) else { continue };
            let ids = match pool {
                Pool::Pages => engine.allocated_pages(),
                Pool::Windows => layout.window_pool.map_or(1, |pool| pool.pages),
                Pool::States => layout.state_slots,
            };
            let stride = graph[state].ty.resolve(&Sizes::new())?.bytes() / ids;
            buffers.push(StateBuffer { buffer: buffer.clone(), pool, stride });
        }
        Ok(Self {
            device: engine.device().clone(),
            deadline: engine.options().deadline,
            files: engine.files_in_use(),
            buffers,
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
        let mut sorted = ids.to_vec();
        sorted.sort_unstable();
        let states = Vec::from_iter(self.of_pool(pool));
        let largest = states.iter().map(|state| state.stride * ids.len()).fold(1, usize::max);
        // One read at a time, since each holds a staging buffer until it has been waited for.
        for states in states.chunks((JOINED_READ_BYTES / largest).max(1)) {
            let joined = self.read_joined(states, &sorted)?;
            // Touching new pages of RAM takes longer than the read, so threads share it.
            blocks.par_iter_mut().zip(ids).for_each(|(block, id)| {
                let index = sorted.partition_point(|other| other < id);
                let mut rest = &joined[..];
                for &&StateBuffer { stride, .. } in states {
                    block.extend_from_slice(&rest[index * stride..][..stride]);
                    rest = &rest[ids.len() * stride..];
                }
            });
        }
        // The steps may have read weights that were changing.
        self.files.check()?;
        Ok(blocks)
    }

    /// Returns what the first of `states` has for the rising `ids`, then the second, and so on.
    fn read_joined(&self, states: &[&StateBuffer], ids: &[u32]) -> Result<Vec<u8>> {
        let parts = states.iter().flat_map(|StateBuffer { buffer, stride, .. }| {
            let runs = ids.chunk_by(|a, b| a + 1 == *b);
            runs.map(move |run| (buffer, run[0] as usize * stride, run.len() * stride))
        });
        let read = self.device.read_parts(&Vec::from_iter(parts));
        read.and_then(|read| read.wait(self.deadline)).map_err(failed)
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

    /// Copies each first page to the second.
    pub fn copy_pages(&self, moves: &[[u32; 2]]) -> Result<()> {
        for batch in moves.chunks(self.batch_len(Pool::Pages)) {
            let sources = Vec::from_iter(batch.iter().map(|&[from, _]| from));
            for (&[_, to], block) in batch.iter().zip(self.read(Pool::Pages, &sources)?) {
                self.write(Pool::Pages, to, &block)?;
            }
        }
        Ok(())
    }

    /// Returns how many blocks of a pool to read at once.
    pub fn batch_len(&self, pool: Pool) -> usize {
        (READ_BATCH_BYTES / self.block_bytes(pool).max(1)).max(1)
    }

    /// Lets go of the buffers, so that they can be freed.
    pub fn clear(&mut self) {
        self.buffers.clear();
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
    Error::Step { step: "a copy of KV pages".into(), cause }
}
