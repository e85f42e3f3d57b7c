//! Uploads experts to the GPU. An upload starts as soon as a staging buffer is free, so the copy
//! queue runs ahead of the kernels that need it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_core::offload::{Bus, SlotCopy, StagingBuffer};
use strata_core::{Error, Readback, Result, Spec};

use super::options::ExpertCacheOptions;
use super::stack::{ExpertStack, SlotBuffer};

/// Some experts of one stack, which together fit in a staging buffer.
pub(super) struct Upload {
    stack: Arc<ExpertStack>,
    experts: Vec<usize>,
}

impl Upload {
    pub fn new(stack: &Arc<ExpertStack>, experts: &[usize]) -> Self {
        Self { stack: stack.clone(), experts: experts.to_vec() }
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.stack, &other.stack) && self.experts == other.experts
    }
}

/// The uploads that are due, and the staging buffers through which they pass.
#[derive(Default)]
pub(super) struct UploadQueue {
    /// The bytes in each staging buffer.
    staging_len: usize,
    /// The free staging buffers. The one that has been free the longest is first.
    free: VecDeque<StagingBuffer>,
    /// The uploads that have not been placed, in the order of their use.
    uploads: VecDeque<Upload>,
    /// The staging buffer and the arrival of each of the first `uploads`, which have been started.
    sent: VecDeque<(StagingBuffer, Box<dyn Readback>)>,
    /// The arrival of the latest upload that has been placed.
    awaited: Option<Box<dyn Readback>>,
    /// The bytes sent so far.
    pub bytes: u64,
    /// The host's own time in sending.
    pub sending: Duration,
}

impl UploadQueue {
    /// Allocates larger staging buffers, if a batch of `stack` does not fit the present ones.
    pub fn make_room(
        &mut self,
        bus: &dyn Bus,
        stack: &Spec,
        options: &ExpertCacheOptions,
    ) -> Result<()> {
        let bytes = options.batch_bytes(stack);
        if bytes > self.staging_len {
            *self = Self { bytes: self.bytes, sending: self.sending, ..Self::default() };
            let staging_buffers =
                (0..options.staging_buffers(bytes)).map(|_| bus.allocate_staging_buffer(bytes));
            self.free = staging_buffers.collect::<Result<_>>()?;
            self.staging_len = bytes;
        }
        Ok(())
    }

    /// Makes these the next uploads. Any that were predicted keep their place, and may have arrived
    /// already.
    pub fn order(&mut self, uploads: Vec<Upload>) {
        let kept = self.uploads.iter().zip(&uploads).take_while(|(a, b)| a.is(b)).count();
        self.free.extend(self.sent.drain(kept.min(self.sent.len())..).map(|(staging, _)| staging));
        self.uploads = uploads.into();
    }

    /// Adds uploads that are likely to be ordered next.
    pub fn predict(&mut self, uploads: Vec<Upload>) {
        self.uploads.extend(uploads);
    }

    /// Starts an upload in every free staging buffer.
    pub fn run(&mut self, bus: &dyn Bus) -> Result<()> {
        let started = Instant::now();
        while let Some((Upload { stack, experts }, staging)) =
            self.uploads.get(self.sent.len()).zip(self.free.front())
        {
            let arrival = bus.send(&stack.host, experts, staging)?;
            self.bytes += (experts.len() * stack.expert_bytes()) as u64;
            self.sent.extend(self.free.pop_front().map(|staging| (staging, arrival)));
        }
        self.sending += started.elapsed();
        Ok(())
    }

    /// Queues the copies that take the next upload's experts to their slots in each of `targets`.
    pub fn place_next(
        &mut self,
        bus: &dyn Bus,
        targets: &[(&[SlotCopy], &SlotBuffer)],
    ) -> Result<()> {
        if self.sent.is_empty() {
            self.run(bus)?;
        }
        let empty = || Error::Internal("the expert cache has no upload to place".into());
        let (staging, arrival) = self.sent.pop_front().ok_or_else(empty)?;
        self.uploads.pop_front();
        self.awaited = Some(arrival);
        self.free.push_back(staging.clone());
        targets.iter().try_for_each(|(moves, to)| bus.place(&staging, moves, &to.buffer, &to.spec))
    }

    /// Waits until every upload that was placed has arrived, and returns how long that took.
    pub fn catch_up(&mut self, deadline: Duration) -> Result<Duration> {
        let started = Instant::now();
        self.awaited.take().map(|arrival| arrival.wait(deadline)).transpose()?;
        Ok(started.elapsed())
    }
}
