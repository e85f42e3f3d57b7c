//! The gathering of commands into submissions, and the waits for them.

mod inline;
mod read;
mod uploads;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strata_core::{DeferredBytes, DeviceKind, Result};
use wgpu::BufferUsages;

use self::inline::InlineData;
pub(super) use self::inline::{INLINE_BYTES, InlineFill};
use super::api::{Api, BoundDispatch, Command, Region, Submission};
use super::gpu::Gpu;
use super::schedule::UploadSchedule;

/// Eager launches are submitted in batches of at most this many, which is enough to hide a
/// submission's cost.
const BATCH: usize = 48;
/// How long a wait polls before it blocks. A driver puts a waiting thread to sleep, and waking it
/// takes as long as a layer does.
const SPIN: Duration = Duration::from_micros(400);
/// How long a wait polls on a discrete GPU. That takes nothing from the host's cores, so the thread
/// stays awake through the GPU's share of a token.
const DISCRETE_SPIN: Duration = Duration::from_millis(4);

/// A queue that gathers commands until something needs them submitted.
pub(super) struct BatchingQueue {
    pub gpu: Arc<Gpu>,
    pub api: Arc<dyn Api>,
    spin: Duration,
    pending: Mutex<PendingWork>,
    spare_reads: Mutex<Vec<wgpu::Buffer>>,
}

/// The work that has not been submitted yet.
#[derive(Default)]
struct PendingWork {
    /// Writes whose bytes come from another device. They go before all commands.
    arrivals: Vec<(wgpu::Buffer, DeferredBytes)>,
    inline: InlineData,
    commands: Vec<Command>,
    /// How many of the commands are eager launches.
    launched: usize,
    /// The estimated work, as a share of the most that one submission may hold.
    share: f64,
    /// The largest share that any submission has had.
    largest_share: f64,
    /// The copy queue's work.
    uploads: Option<UploadSchedule>,
}

impl PendingWork {
    fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty() || self.inline.has_arrivals()
    }
}

impl BatchingQueue {
    pub fn new(
        gpu: Arc<Gpu>,
        api: Arc<dyn Api>,
        uploads: Option<UploadSchedule>,
        kind: DeviceKind,
    ) -> Self {
        let spin = if kind == DeviceKind::Discrete { DISCRETE_SPIN } else { SPIN };
        let pending = Mutex::new(PendingWork { uploads, ..PendingWork::default() });
        Self { gpu, api, spin, pending, spare_reads: Mutex::default() }
    }

    pub fn storage(&self, bytes: usize) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.api.allocate(bytes, usage)
    }

    pub fn write(&self, to: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut pending = self.pending.lock();
        // A write goes ahead of everything in the next submission.
        if !pending.arrivals.is_empty() || !pending.commands.is_empty() {
            self.submit_pending(&mut pending)?;
        }
        self.api.write(to, offset, bytes)
    }

    /// Queues a write of bytes that another device is still computing. The wait for them is left
    /// to the submission.
    pub fn write_on_arrival(&self, to: &wgpu::Buffer, bytes: DeferredBytes) -> Result<()> {
        let mut pending = self.pending.lock();
        if !pending.commands.is_empty() {
            self.submit_pending(&mut pending)?;
        }
        pending.arrivals.push((to.clone(), bytes));
        Ok(())
    }

    pub fn copy(&self, from: &wgpu::Buffer, to: &wgpu::Buffer, mut regions: Vec<Region>) {
        regions.retain(|region| region.len > 0);
        if !regions.is_empty() {
            let copy = Command::Copy { from: from.clone(), to: to.clone(), regions };
            self.pending.lock().commands.push(copy);
        }
    }

    /// Counts work that is about to be queued, as a share of one submission. If it does not fit
    /// beside the pending work, that is submitted first.
    pub fn make_room(&self, share: f64) -> Result<()> {
        let mut pending = self.pending.lock();
        if pending.share > 0.0 && pending.share + share > 1.0 {
            self.submit_pending(&mut pending)?;
        }
        pending.share += share;
        Ok(())
    }

    pub fn largest_share(&self) -> f64 {
        self.pending.lock().largest_share
    }

    /// Queues commands, and does not submit them.
    pub fn push(&self, commands: &[Command]) {
        self.pending.lock().commands.extend_from_slice(commands);
    }

    /// Queues dispatches, and submits them once a batch is full, so that the device stays busy.
    pub fn dispatch_batched(&self, bound: Vec<BoundDispatch>) -> Result<()> {
        let mut pending = self.pending.lock();
        pending.launched += bound.len();
        pending.commands.extend(bound.into_iter().map(Command::Dispatch));
        if pending.launched >= BATCH { self.submit_pending(&mut pending).map(drop) } else { Ok(()) }
    }

    /// Queues the commands of a recording, which are `share` of a submission.
    ///
    /// If they are many, an idle device would wait until all are encoded, so it gets them in parts. A
    /// part takes about twice as long to run as to encode, so each is twice as long as the one before.
    pub fn replay(&self, mut rest: &[Command], share: f64) -> Result<()> {
        self.make_room(share)?;
        let mut len = if rest.len() > 2 * BATCH && self.is_idle()? { BATCH } else { rest.len() };
        while len < rest.len() {
            self.push(&rest[..len]);
            self.submit()?;
            self.make_room(share)?;
            rest = &rest[len..];
            len *= 2;
        }
        self.push(rest);
        Ok(())
    }

    /// Returns whether the device has run all its submissions, and the next need not wait for
    /// another device.
    fn is_idle(&self) -> Result<bool> {
        let has_arrivals = self.pending.lock().has_arrivals();
        Ok(!has_arrivals && self.api.is_idle()?)
    }

    pub fn submit(&self) -> Result<Submission> {
        self.submit_pending(&mut self.pending.lock())
    }

    fn submit_pending(&self, pending: &mut PendingWork) -> Result<Submission> {
        let share = std::mem::take(&mut pending.share);
        pending.largest_share = pending.largest_share.max(share);
        pending.launched = 0;
        let PendingWork { arrivals, inline, commands, uploads, .. } = pending;
        let mut last_writes = || {
            for (to, bytes) in arrivals.drain(..) {
                self.api.write(&to, 0, &bytes()?)?;
            }
            inline.write(&*self.api)
        };
        let submission = self.api.submit(std::mem::take(commands), &mut last_writes)?;
        uploads.as_mut().map(UploadSchedule::submit_uploads).transpose()?;
        Ok(submission)
    }

    /// Submits the pending commands before the host waits, so that the device runs them meanwhile.
    /// A submission can itself wait for a read, so this never waits for the lock or for arrivals.
    fn submit_before_waiting(&self) -> Result<()> {
        match self.pending.try_lock().filter(|x| !x.commands.is_empty() && !x.has_arrivals()) {
            Some(mut pending) => self.submit_pending(&mut pending).map(drop),
            None => Ok(()),
        }
    }

    pub fn wait(&self, submission: &Submission, deadline: Duration) -> Result<()> {
        self.wait_until(deadline, |timeout| self.api.wait(submission, timeout))
    }

    /// Polls for a while, and then blocks. `has_ended` is given the time that it may wait.
    fn wait_until(
        &self,
        deadline: Duration,
        has_ended: impl Fn(Duration) -> Result<bool>,
    ) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < self.spin.min(deadline) {
            if has_ended(Duration::ZERO)? {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        has_ended(deadline)?.then_some(()).ok_or_else(|| self.gpu.timeout(deadline))
    }
}
