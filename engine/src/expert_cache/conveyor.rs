//! Experts on their way over the bus. They set out as soon as a dock is free, so the copy queue
//! runs ahead of the kernels that need them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_core::offload::{Bus, SlotCopy, StagingBuffer};
use strata_core::{Error, Readback, Result, Spec};

use super::ExpertCacheOptions;
use super::stack::{Shelf, Stack};

/// Experts of one stack that fit a dock.
pub(super) struct Parcel {
    stack: Arc<Stack>,
    experts: Vec<usize>,
}

impl Parcel {
    /// For one task: a wave of `experts` from each of its stacks, then the next wave.
    pub fn in_waves(stacks: &[&Arc<Stack>], experts: &[usize]) -> Vec<Self> {
        let wave = stacks.iter().map(|stack| stack.wave()).min().unwrap_or(1);
        let parcels = experts.chunks(wave).flat_map(|experts| {
            stacks.iter().map(|&stack| Self { stack: stack.clone(), experts: experts.to_vec() })
        });
        parcels.collect()
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.stack, &other.stack) && self.experts == other.experts
    }
}

#[derive(Default)]
pub(super) struct Conveyor {
    dock_bytes: usize,
    /// The one that has been free the longest is first.
    free: VecDeque<StagingBuffer>,
    /// In the order of their use.
    parcels: VecDeque<Parcel>,
    /// For the first of `parcels`.
    sent: VecDeque<(StagingBuffer, Box<dyn Readback>)>,
    /// The arrival of the latest parcel that kernels were queued for.
    awaited: Option<Box<dyn Readback>>,
    pub bytes: u64,
    /// The host's own time in sending.
    pub sending: Duration,
}

impl Conveyor {
    pub fn make_room(
        &mut self,
        bus: &dyn Bus,
        stack: &Spec,
        options: &ExpertCacheOptions,
    ) -> Result<()> {
        let bytes = options.wave(stack) * StagingBuffer::stride(stack);
        if bytes > self.dock_bytes {
            *self = Self { bytes: self.bytes, sending: self.sending, ..Self::default() };
            let docks = (0..options.docks(bytes)).map(|_| bus.allocate_staging_buffer(bytes));
            (self.free, self.dock_bytes) = (docks.collect::<Result<_>>()?, bytes);
        }
        Ok(())
    }

    /// Makes these the next parcels. If they were foreseen, they may have arrived already.
    pub fn order(&mut self, parcels: Vec<Parcel>) {
        let kept = self.parcels.iter().zip(&parcels).take_while(|(a, b)| a.is(b)).count();
        self.free.extend(self.sent.drain(kept.min(self.sent.len())..).map(|(dock, _)| dock));
        self.parcels = parcels.into();
    }

    /// Fills every free dock.
    pub fn run(&mut self, bus: &dyn Bus) -> Result<()> {
        let started = Instant::now();
        while let Some((Parcel { stack, experts }, dock)) =
            self.parcels.get(self.sent.len()).zip(self.free.front())
        {
            let arrival = bus.send(&stack.host, experts, dock)?;
            self.bytes += (experts.len() * stack.spec().bytes() / stack.spec().shape[0]) as u64;
            self.sent.extend(self.free.pop_front().map(|dock| (dock, arrival)));
        }
        self.sending += started.elapsed();
        Ok(())
    }

    /// Queues the moves that take experts from the next parcel.
    pub fn unload(&mut self, bus: &dyn Bus, shelves: &[(&Shelf, Vec<SlotCopy>)]) -> Result<()> {
        if self.sent.is_empty() {
            self.run(bus)?;
        }
        let unordered = || Error::Input("the expert cache has no parcel to unload".into());
        let (dock, arrival) = self.sent.pop_front().ok_or_else(unordered)?;
        self.parcels.pop_front();
        self.awaited = Some(arrival);
        self.free.push_back(dock.clone());
        let mut filled = shelves.iter().filter(|(_, moves)| !moves.is_empty());
        filled.try_for_each(|(shelf, moves)| bus.place(&dock, moves, &shelf.buffer, &shelf.spec))
    }

    /// Waits until all that was unloaded has crossed, and gives how long that took.
    pub fn catch_up(&mut self, deadline: Duration) -> Result<Duration> {
        let started = Instant::now();
        self.awaited.take().map(|arrival| arrival.wait(deadline)).transpose()?;
        Ok(started.elapsed())
    }
}
