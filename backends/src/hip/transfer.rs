//! Copies between the host and the card, through pinned memory so that the host need not wait.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rayon::prelude::*;
use strata_core::{Readback, Result};

use super::driver::{Address, Object};
use super::gpu::{Gpu, NO_TIMING, PATIENCE};
use crate::recipes::lock;

pub(super) const PIECE_BYTES: usize = 16 << 20;
const BYTES_PER_THREAD: usize = 1 << 20;
/// The sizes of the stages that are kept, and how many of each may be in flight.
const POOLS: [(usize, usize); 2] = [(64 << 10, 64), (PIECE_BYTES, 2)];

/// Pinned memory, and the event that ends its last use.
struct Stage {
    gpu: Arc<Gpu>,
    address: usize,
    bytes: usize,
    used: Object,
}

impl Stage {
    fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let doing = format!("pinning {bytes} bytes of the host's memory");
        // SAFETY: each writes one handle.
        let used = gpu.make(&doing, |f, to| unsafe { (f.create_event)(to, NO_TIMING) })?;
        let mut stage = Self { gpu: gpu.clone(), address: 0, bytes, used };
        stage.address = gpu.make(&doing, |f, to| unsafe { (f.allocate_pinned)(to, bytes, 0) })?;
        Ok(stage)
    }

    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    fn mark(&self) -> Result<()> {
        // SAFETY: both handles are alive.
        self.gpu.call("copying", |f| unsafe { (f.record_event)(self.used, self.gpu.stream) })
    }

    fn is_idle(&self) -> bool {
        // SAFETY: the event is alive.
        matches!(self.gpu.is_done(|f| unsafe { (f.query_event)(self.used) }), Ok(true))
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        // SAFETY: the event is alive.
        self.gpu.poll(deadline, |f| unsafe { (f.query_event)(self.used) })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // SAFETY: both are ours, and idle.
        self.gpu
            .release(|f| unsafe { (f.destroy_event)(self.used) | (f.free_pinned)(self.start()) });
    }
}

pub(super) struct Transfers {
    gpu: Arc<Gpu>,
    /// For each of [`POOLS`], the oldest first.
    pools: [Mutex<VecDeque<Stage>>; 2],
}

impl Transfers {
    pub fn new(gpu: &Arc<Gpu>) -> Arc<Self> {
        Arc::new(Self { gpu: gpu.clone(), pools: Default::default() })
    }

    /// `to` must have room for `bytes`.
    pub fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        for (to, piece) in (to..).step_by(PIECE_BYTES).zip(bytes.chunks(PIECE_BYTES)) {
            let (stage, len) = (self.take(piece.len())?, piece.len());
            // SAFETY: the stage is ours alone, idle, and at least that long.
            let staged = unsafe { std::slice::from_raw_parts_mut(stage.start(), len) };
            if len <= BYTES_PER_THREAD {
                staged.copy_from_slice(piece);
            } else {
                let parts = staged.par_chunks_mut(BYTES_PER_THREAD);
                parts
                    .zip(piece.par_chunks(BYTES_PER_THREAD))
                    .for_each(|(a, b)| a.copy_from_slice(b));
            }
            // SAFETY: the stage is not touched again before its event.
            self.gpu.call("writing", |f| unsafe {
                (f.upload)(to, stage.start(), len, self.gpu.stream)
            })?;
            stage.mark()?;
            self.keep(stage);
        }
        Ok(())
    }

    /// `from` must have `len` bytes.
    pub fn read(self: &Arc<Self>, from: Address, len: usize) -> Result<Read> {
        let (stage, stream) = (self.take(len)?, self.gpu.stream);
        // SAFETY: the stage is long enough, and is not touched before its event.
        self.gpu.call("reading", |f| unsafe { (f.download)(stage.start(), from, len, stream) })?;
        stage.mark()?;
        Ok(Read { transfers: self.clone(), stage: Some(stage), len })
    }

    /// An idle stage of at least `len` bytes.
    fn take(&self, len: usize) -> Result<Stage> {
        let fitting = POOLS.into_iter().zip(&self.pools).find(|((bytes, _), _)| len <= *bytes);
        let Some(((bytes, most), pool)) = fitting else { return Stage::new(&self.gpu, len) };
        let oldest = {
            let mut pool = lock(pool);
            let is_full = pool.len() >= most;
            pool.pop_front_if(|oldest| is_full || oldest.is_idle())
        };
        match oldest {
            Some(stage) => stage.wait(PATIENCE).map(|()| stage),
            None => Stage::new(&self.gpu, bytes),
        }
    }

    fn keep(&self, stage: Stage) {
        if let Some(pool) = POOLS.iter().position(|(bytes, _)| *bytes == stage.bytes) {
            lock(&self.pools[pool]).push_back(stage);
        }
    }
}

pub(super) struct Read {
    transfers: Arc<Transfers>,
    stage: Option<Stage>,
    len: usize,
}

impl Readback for Read {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Some(stage) = &self.stage else { return Ok(Vec::new()) };
        stage.wait(deadline)?;
        // SAFETY: the copy of that many bytes has ended.
        Ok(unsafe { std::slice::from_raw_parts(stage.start(), self.len) }.to_vec())
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        self.stage.take().into_iter().for_each(|stage| self.transfers.keep(stage));
    }
}
