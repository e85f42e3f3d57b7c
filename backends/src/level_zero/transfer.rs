//! Copies between the host and the card, through pinned memory so that the host need not wait.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_core::{DeviceKind, Readback, Result};

use super::api::Address;
use super::gpu::{Gpu, Mark, PATIENCE};
use super::memory::Memory;
use crate::recipes::lock;

const PIECE_BYTES: usize = 16 << 20;
const SMALL_BYTES: usize = 64 << 10;

/// Pinned memory, and what ends its last use.
struct Stage {
    pinned: Memory,
    /// Where an upload arrives on a card that has memory of its own.
    landing: Option<Memory>,
    upload: Option<Mark>,
    used: Option<Mark>,
}

impl Stage {
    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.pinned.address)
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.used.as_ref().map_or(Ok(()), |mark| mark.wait(deadline))
    }
}

/// Stages of one size, the oldest first.
struct Pool {
    bytes: usize,
    most_in_flight: usize,
    stages: Mutex<VecDeque<Stage>>,
}

pub(super) struct Transfers {
    gpu: Arc<Gpu>,
    pools: [Pool; 2],
}

impl Transfers {
    pub fn new(gpu: &Arc<Gpu>) -> Arc<Self> {
        let sizes = [(SMALL_BYTES, 64), (PIECE_BYTES.min(gpu.card.info.max_buffer), 2)];
        let pool =
            |(bytes, most_in_flight)| Pool { bytes, most_in_flight, stages: Mutex::default() };
        Arc::new(Self { gpu: gpu.clone(), pools: sizes.map(pool) })
    }

    pub fn piece_bytes(&self) -> usize {
        self.pools[1].bytes
    }

    /// `to` must have room for `bytes`.
    pub fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        for (to, piece) in (to..).step_by(self.piece_bytes()).zip(bytes.chunks(self.piece_bytes()))
        {
            let stage = self.filled(piece)?;
            // SAFETY: the stage is not touched again before its mark.
            unsafe { self.gpu.copy(to, stage.pinned.address, piece.len()) }?;
            self.keep(self.marked(stage)?);
        }
        Ok(())
    }

    /// Puts `bytes` where the kernels that `queue_work` queues can read them. The copy engine does
    /// that while earlier kernels run, and an integrated GPU reads the host's memory itself.
    pub fn lend(&self, bytes: &[u8], queue_work: impl FnOnce(Address) -> Result<()>) -> Result<()> {
        let mut stage = self.filled(bytes)?;
        let mut place = stage.pinned.address;
        if self.gpu.card.info.kind != DeviceKind::Integrated {
            let create = || Memory::on_device(&self.gpu, stage.pinned.bytes);
            let landing = stage.landing.take().map_or_else(create, Ok)?;
            // SAFETY: the stage is idle, and keeps all three until its mark has passed.
            stage.upload = Some(unsafe { self.gpu.upload(landing.address, place, bytes.len()) }?);
            place = stage.landing.insert(landing).address;
        }
        queue_work(place)?;
        self.keep(self.marked(stage)?);
        Ok(())
    }

    /// `from` must have `len` bytes.
    pub fn read(self: &Arc<Self>, from: Address, len: usize) -> Result<Read> {
        let stage = self.take(len)?;
        // SAFETY: the stage is long enough, and is not touched before its mark.
        unsafe { self.gpu.copy(stage.pinned.address, from, len) }?;
        Ok(Read { transfers: self.clone(), stage: Some(self.marked(stage)?), len })
    }

    fn filled(&self, bytes: &[u8]) -> Result<Stage> {
        let stage = self.take(bytes.len())?;
        // SAFETY: the stage is ours alone, idle, and at least that long.
        unsafe { stage.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(stage)
    }

    fn marked(&self, mut stage: Stage) -> Result<Stage> {
        stage.used = Some(self.gpu.mark()?);
        Ok(stage)
    }

    /// An idle stage of at least `len` bytes.
    fn take(&self, len: usize) -> Result<Stage> {
        let pool = self.pools.iter().find(|pool| len <= pool.bytes);
        let oldest = pool.and_then(|pool| {
            let mut stages = lock(&pool.stages);
            let is_full = stages.len() >= pool.most_in_flight;
            stages.pop_front_if(|oldest| is_full || oldest.used.iter().all(Mark::has_passed))
        });
        if let Some(stage) = oldest {
            return stage.wait(PATIENCE).map(|()| stage);
        }
        let bytes = pool.map_or(len.next_multiple_of(16), |pool| pool.bytes);
        let pinned = Memory::on_host(&self.gpu, bytes)?;
        Ok(Stage { pinned, landing: None, upload: None, used: None })
    }

    fn keep(&self, stage: Stage) {
        if let Some(pool) = self.pools.iter().find(|pool| pool.bytes == stage.pinned.bytes) {
            lock(&pool.stages).push_back(stage);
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
