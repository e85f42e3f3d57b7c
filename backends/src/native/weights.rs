//! Weights, whole or an expert at a time, from the host's pages to the device's layout.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rayon::prelude::*;
use strata_core::offload::{Bus, HostStack, SlotCopy, StagingBuffer};
use strata_core::{Buffer, Handle, Readback, Result, Spec, Tensor};
use strata_shaders::{Dispatch, Layout, Shaders, Target};

use super::{Address, Card, Mark, Memory, Queue, Side, Slabs, Stages};
use crate::common::{self, MadeOnce, lock};

/// Queues a loaded kernel, from the first address to the second.
pub(crate) type Repack = Arc<dyn Fn(&Dispatch, [Address; 2]) -> Result<()> + Send + Sync>;
type Load = Box<dyn Fn(&Dispatch) -> Result<Repack> + Send + Sync>;

pub(crate) struct Weights<C: Card> {
    card: Arc<C>,
    stages: Arc<Stages<C>>,
    shaders: Shaders,
    load: Load,
    /// For each kind of stack.
    placers: MadeOnce<Spec, (Layout, Dispatch, Repack)>,
    /// For each length of row.
    scatterers: MadeOnce<usize, (Dispatch, Repack)>,
    /// The pieces of whole weights take turns in two of them.
    landings: Mutex<VecDeque<Landing<C>>>,
}

/// Memory that the copy queue fills, and that kernels then read.
struct Landing<C: Card> {
    /// Dropping it waits for both queues, so it comes before the marks.
    memory: Memory<C>,
    /// The ends of its uses. A mark is kept until the use that waits for it has ended.
    uses: Mutex<VecDeque<(Queue, Arc<C::Mark>)>>,
}

/// A stack in memory that is pinned for one card.
struct Pinned<C>(Arc<C>, Tensor);

struct Arrival<M>(Arc<M>);

impl<M: Mark> Readback for Arrival<M> {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        self.0.wait(deadline).map(|()| Vec::new())
    }
}

impl<C: Card> Landing<C> {
    fn new(card: &Arc<C>, bytes: usize) -> Result<Self> {
        Ok(Self { memory: Memory::new(card, Side::Device, bytes)?, uses: Mutex::default() })
    }

    /// Queues `work` on its first `len` bytes after all earlier uses, and gives the end of that.
    fn used(
        &self,
        card: &Arc<C>,
        (queue, len): (Queue, usize),
        work: impl FnOnce(Address) -> Result<()>,
    ) -> Result<Arc<C::Mark>> {
        let (address, mut uses) = (self.memory.span(card, 0, len)?, lock(&self.uses));
        if let Some((_, last)) = uses.back().filter(|(other, _)| *other != queue) {
            // SAFETY: it stays in `uses` until the next mark has passed.
            unsafe { card.follow(queue, last) }?;
        }
        work(address)?;
        let end = Arc::new(card.mark(queue)?);
        while uses.len() > 3 && uses[1].1.has_passed() {
            uses.pop_front();
        }
        uses.push_back((queue, end.clone()));
        Ok(end)
    }
}

impl<C: Card> Weights<C> {
    pub fn new(
        card: &Arc<C>,
        stages: &Arc<Stages<C>>,
        target: &Target,
        load: impl Fn(&Dispatch) -> Result<Repack> + Send + Sync + 'static,
    ) -> Self {
        let (card, stages, load) = (card.clone(), stages.clone(), Box::new(load));
        let shaders = Shaders::new(target.clone());
        Self {
            card,
            stages,
            shaders,
            load,
            placers: MadeOnce::new(),
            scatterers: MadeOnce::new(),
            landings: Mutex::default(),
        }
    }

    pub fn load(&self, weight: &Tensor) -> Result<Buffer> {
        let layout = Layout::new(weight.spec(), self.shaders.target())?;
        let slabs = layout.cut(weight)?.into_iter().map(|slab| self.load_slab(&layout, &slab));
        let slabs = Slabs(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(weight.spec().rows()) })
    }

    /// Threads fill one stage while the card lays out the other. The host gives up each piece's
    /// pages as it goes, so that even where the GPU shares its memory there is one copy.
    fn load_slab(&self, layout: &Layout, slab: &Tensor) -> Result<Memory<C>> {
        let rows = slab.spec().rows();
        let memory = Memory::new(&self.card, Side::Device, layout.bytes(rows))?;
        for rows in common::pieces(layout, rows, self.stages.piece_bytes()) {
            let (piece, dispatch) =
                (slab.narrow(rows.clone())?, self.shaders.repack(layout, rows.len())?);
            let (repack, to) = ((self.load)(&dispatch)?, memory.address + layout.bytes(rows.start));
            self.lend(&piece.read(), |from| repack(&dispatch, [from, to]))?;
            piece.release();
        }
        Ok(memory)
    }

    /// Puts `bytes` where the kernels that `work` queues can read them.
    fn lend(&self, bytes: &[u8], work: impl FnOnce(Address) -> Result<()>) -> Result<()> {
        let (card, len) = (&self.card, bytes.len());
        if card.shares_memory() {
            return self.stages.lend(Queue::Work, &[bytes], |from, _| work(from));
        }
        let oldest = {
            let mut landings = lock(&self.landings);
            let both_exist = landings.len() >= 2;
            landings.pop_front_if(|_| both_exist).filter(|landing| landing.memory.bytes >= len)
        };
        let create = || Landing::new(card, len.max(self.stages.piece_bytes()));
        let landing = oldest.map_or_else(create, Ok)?;
        let upload = |to| self.stages.write_spaced(Queue::Copies, to, &[bytes], 0);
        landing.used(card, (Queue::Copies, len), upload)?;
        landing.used(card, (Queue::Work, len), work)?;
        lock(&self.landings).push_back(landing);
        Ok(())
    }

    /// Straight from pinned memory, in one copy for each run of neighbours.
    fn upload(&self, stack: &Tensor, experts: &[usize], to: Address) -> Result<()> {
        let stride = StagingBuffer::stride(stack.spec());
        let is_dense = stride * stack.shape()[0] == stack.spec().bytes();
        let mut to = to;
        for run in experts.chunk_by(|a, b| is_dense && a + 1 == *b) {
            let part = stack.narrow(run[0]..run[0] + run.len())?;
            let (from, len) = (part.bytes().as_ptr().expose_provenance(), part.bytes().len());
            // SAFETY: the dock is checked, and neither place is freed before the queues are idle.
            unsafe { self.card.upload(Queue::Copies, to, from, len) }?;
            to += run.len() * stride;
        }
        Ok(())
    }
}

impl<C: Card> Bus for Weights<C> {
    fn can_pin(&self) -> bool {
        true
    }

    fn pin(&self, stack: &Tensor) -> Result<HostStack> {
        let spec = stack.spec();
        let experts = common::experts(&stack.clone().into(), 0..spec.shape[0])?;
        let storage = self.card.pin(spec.bytes(), &|bytes| {
            let parts = bytes.par_chunks_mut(spec.bytes() / experts.len()).zip(&experts);
            parts.for_each(|(to, expert)| to.copy_from_slice(&expert.read()));
        })?;
        experts.iter().for_each(Tensor::release);
        let tensor = Tensor::view(spec.clone(), storage, 0)?;
        Ok(HostStack { pin: Some(Handle::new(Pinned(self.card.clone(), tensor.clone()))), tensor })
    }

    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        let layout = Layout::new(spec, self.shaders.target())?;
        let slabs = layout.slabs().map(|rows| Memory::zeroed(&self.card, layout.bytes(rows.len())));
        let slabs = Slabs(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(spec.rows()) })
    }

    fn allocate_staging_buffer(&self, bytes: usize) -> Result<StagingBuffer> {
        Ok(StagingBuffer(Handle::new(Landing::new(&self.card, bytes)?)))
    }

    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>> {
        let (landing, stride) =
            (to.0.get::<Landing<C>>()?, StagingBuffer::stride(from.tensor.spec()));
        let pinned = from.pin.as_ref().and_then(|pin| pin.get::<Pinned<C>>().ok());
        let upload = |to| match pinned {
            Some(Pinned(card, stack))
                if Arc::ptr_eq(card, &self.card) && stack.spec() == from.tensor.spec() =>
            {
                self.upload(stack, experts, to)
            }
            _ => {
                let experts = common::experts(from, experts.iter().copied())?;
                let sources = Vec::from_iter(experts.iter().map(Tensor::bytes));
                self.stages.write_spaced(Queue::Copies, to, &sources, stride)
            }
        };
        let end = landing.used(&self.card, (Queue::Copies, experts.len() * stride), upload)?;
        Ok(Box::new(Arrival(end)))
    }

    /// A kernel reads the rows from pinned memory, since a card has one engine for all uploads.
    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        let Some(words) = rows.first().map(|(_, row)| row.len() / 4) else { return Ok(()) };
        let (dispatch, launch) = self.scatterers.get(words, || {
            let dispatch = self.shaders.scatter(words)?;
            (self.load)(&dispatch).map(|launch| (dispatch, launch))
        })?;
        let output = super::span(&self.card, to, 0, to.bytes)?;
        common::each_scatter(dispatch, rows, to, self.stages.piece_bytes(), |dispatch, parts| {
            self.stages.lend(Queue::Work, parts, |source, _| launch(dispatch, [source, output]))
        })
    }

    fn place(
        &self,
        from: &StagingBuffer,
        moves: &[SlotCopy],
        to: &Buffer,
        spec: &Spec,
    ) -> Result<()> {
        let (layout, dispatch, repack) = self.placers.get(spec.clone(), || {
            let layout = Layout::new(spec, self.shaders.target())?;
            let dispatch = self.shaders.place(&layout, spec)?;
            (self.load)(&dispatch).map(|repack| (layout, dispatch, repack))
        })?;
        let (Slabs::<C>(slabs), stride) = (to.handle.get()?, StagingBuffer::stride(spec));
        let len = common::dock_bytes(moves, stride);
        common::check_stack(slabs, &layout, spec)?;
        let queue_moves = |start: Address| {
            common::each_placement((&layout, dispatch), moves, spec, |dispatch, offset, slab| {
                repack(dispatch, [start + offset, slabs[slab].span(&self.card, 0, 0)?])
            })
        };
        from.0.get::<Landing<C>>()?.used(&self.card, (Queue::Work, len), queue_moves).map(drop)
    }
}
