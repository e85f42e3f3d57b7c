//! The submission of work to the device, and the reading of its results.

mod uploads;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strata_core::{DeferredBytes, DeviceInfo, DeviceKind, Error, Readback, Result};
use wgpu::{BufferAsyncError, BufferUsages, ErrorFilter, MapMode, SubmissionIndex};

pub(super) use self::uploads::{INLINE_BYTES, InlineFill};
use super::schedule::UploadSchedule;

/// Eager launches are submitted in batches of at most this many, which is enough to hide a
/// submission's cost.
const BATCH: usize = 48;
/// Reads up to this size reuse their buffers, so that decoding and short prompts allocate nothing.
const SMALL_READ: usize = 8 << 20;
/// The size of the smallest buffer for reads.
const MIN_READ: usize = 128 << 10;
/// How long a wait polls before it blocks. A driver puts a waiting thread to sleep, and waking it
/// takes as long as a layer does.
const SPIN: Duration = Duration::from_micros(400);
/// How long a wait polls on a discrete GPU. That takes nothing from the host's cores, so the thread
/// stays awake through the GPU's share of a token.
const DISCRETE_SPIN: Duration = Duration::from_millis(4);

/// A dispatch with its pipeline and bind group, which only needs encoding. It keeps its buffers
/// alive.
#[derive(Clone)]
pub(super) struct BoundDispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub grid: [u32; 3],
}

/// A wgpu queue that gathers commands until something needs them submitted.
pub(super) struct BatchingQueue {
    device: wgpu::Device,
    queue: wgpu::Queue,
    name: String,
    spin: Duration,
    pending: Mutex<PendingWork>,
    spare_reads: Mutex<Vec<wgpu::Buffer>>,
}

/// The work that has not been submitted yet.
#[derive(Default)]
struct PendingWork {
    /// Writes whose bytes come from another device. They go before all commands.
    arrivals: Vec<(wgpu::Buffer, DeferredBytes)>,
    /// Commands that go before all that is in the encoder.
    finished: Vec<wgpu::CommandBuffer>,
    encoder: Option<wgpu::CommandEncoder>,
    /// Dispatches that go after all that is in the encoder, and will share one pass.
    dispatches: Vec<BoundDispatch>,
    /// The estimated work, as a share of the most that one submission may hold.
    share: f64,
    /// The largest share that any submission has had.
    largest_share: f64,
    /// Bytes that the commands read from `inline_buffer`, where the submission first writes them.
    inline: Vec<u8>,
    inline_buffer: Option<wgpu::Buffer>,
    /// The parts of `inline` whose bytes come from another device, each with its offset.
    inline_arrivals: Vec<(usize, InlineFill)>,
    /// The copy queue's work. It shares this lock, so that the two queues never submit at once.
    uploads: Option<UploadSchedule>,
}

impl BatchingQueue {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, info: &DeviceInfo) -> Self {
        let name = info.to_string();
        let spin = if info.kind == DeviceKind::Discrete { DISCRETE_SPIN } else { SPIN };
        Self { device, queue, name, spin, pending: Mutex::default(), spare_reads: Mutex::default() }
    }

    /// Runs `work`, and returns what wgpu reports meanwhile as an error. Outside an error scope,
    /// wgpu would panic.
    pub fn capture_errors<T>(
        &self,
        doing: impl FnOnce() -> String,
        work: impl FnOnce(&wgpu::Device) -> T,
    ) -> Result<T> {
        let scopes = [ErrorFilter::Internal, ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let result = work(&self.device);
        let errors = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
        match errors.fold(None, Option::or) {
            None => Ok(result),
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(Error::OutOfMemory { device: self.name.clone(), doing: doing() })
            }
            Some(error) => Err(self.failure(format!("while {}: {error}", doing()))),
        }
    }

    pub fn failure(&self, message: impl ToString) -> Error {
        Error::Device { device: self.name.clone(), message: message.to_string() }
    }

    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = descriptor(bytes, usage);
        self.capture_errors(
            || format!("allocating {bytes} bytes"),
            |gpu| gpu.create_buffer(&descriptor),
        )
    }

    pub fn storage(&self, bytes: usize) -> Result<wgpu::Buffer> {
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    pub fn uniform(&self, value: u32) -> wgpu::Buffer {
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let buffer = self.device.create_buffer(&descriptor(4, usage));
        self.queue.write_buffer(&buffer, 0, &value.to_le_bytes());
        buffer
    }

    pub fn write(&self, to: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        // wgpu puts a write ahead of everything in the next submission.
        let is_idle = {
            let pending = self.pending.lock();
            pending.arrivals.is_empty() && !pending.has_commands()
        };
        if !is_idle {
            self.submit()?;
        }
        self.capture_errors(
            || "writing".into(),
            |_| self.queue.write_buffer(to, offset as u64, bytes),
        )
    }

    /// Queues a write of bytes that another device is still computing. Encoding a step takes half
    /// as long as running it, so the wait for them is left to the submission.
    pub fn write_on_arrival(&self, to: &wgpu::Buffer, bytes: DeferredBytes) -> Result<()> {
        if self.pending.lock().has_commands() {
            self.submit()?;
        }
        self.pending.lock().arrivals.push((to.clone(), bytes));
        Ok(())
    }

    /// Encodes a copy of `len` bytes. Each buffer comes with an offset.
    pub fn copy(
        &self,
        from: (&wgpu::Buffer, usize),
        to: (&wgpu::Buffer, usize),
        len: usize,
    ) -> Result<()> {
        let [source, target, len] = [from.1, to.1, len].map(|bytes| bytes as u64);
        self.encode(|encoder| encoder.copy_buffer_to_buffer(from.0, source, to.0, target, len))
    }

    /// Counts work that is about to be queued, as a share of one submission. If it does not fit
    /// beside the pending work, that is submitted first.
    pub fn make_room(&self, share: f64) -> Result<()> {
        let pending_share = self.pending.lock().share;
        if pending_share > 0.0 && pending_share + share > 1.0 {
            self.submit()?;
        }
        self.pending.lock().share += share;
        Ok(())
    }

    pub fn largest_share(&self) -> f64 {
        self.pending.lock().largest_share
    }

    /// Encodes dispatches in one pass, and does not submit them.
    pub fn dispatch(&self, bound: &[BoundDispatch]) -> Result<()> {
        self.encode(|encoder| pass(encoder, bound))
    }

    /// Queues the dispatches of a recording, which are `share` of a submission.
    ///
    /// An idle device would wait until all are encoded, so it gets them in parts. A part takes about
    /// twice as long to run as to encode, so each is twice as long as the one before.
    pub fn replay(&self, mut bound: &[BoundDispatch], share: f64) -> Result<()> {
        self.make_room(share)?;
        let mut len = if bound.len() > 2 * BATCH && self.is_idle()? { BATCH } else { bound.len() };
        while len < bound.len() {
            let (part, rest) = bound.split_at(len);
            self.dispatch(part)?;
            self.submit()?;
            self.make_room(share)?;
            bound = rest;
            len *= 2;
        }
        self.dispatch(bound)
    }

    /// Returns whether the device has run all its submissions, and the next need not wait for
    /// another device.
    fn is_idle(&self) -> Result<bool> {
        let has_arrivals = self.pending.lock().has_arrivals();
        Ok(!has_arrivals && self.poll(wgpu::PollType::Poll, Duration::ZERO)?.is_queue_empty())
    }

    /// Encodes dispatches in one pass, for a later [`Self::push`].
    pub fn encode_ahead(&self, bound: &[BoundDispatch]) -> Result<wgpu::CommandBuffer> {
        let encode = |device: &wgpu::Device| {
            let mut encoder = device.create_command_encoder(&Default::default());
            pass(&mut encoder, bound);
            encoder.finish()
        };
        self.capture_errors(|| "encoding work".into(), encode)
    }

    /// Queues commands that are already encoded, and does not submit them.
    pub fn push(&self, commands: wgpu::CommandBuffer, share: f64) -> Result<()> {
        self.make_room(share)?;
        let mut pending = self.pending.lock();
        self.capture_errors(|| "encoding work".into(), |device| pending.finish(device))?;
        pending.finished.push(commands);
        Ok(())
    }

    /// Queues dispatches, and submits them once a batch is full, so that the device stays busy.
    pub fn dispatch_batched(&self, bound: Vec<BoundDispatch>) -> Result<()> {
        let is_full = {
            let dispatches = &mut self.pending.lock().dispatches;
            dispatches.extend(bound);
            dispatches.len() >= BATCH
        };
        if is_full { self.submit().map(drop) } else { Ok(()) }
    }

    /// Queues one read that joins `parts`. Each part is a buffer, an offset and a length.
    pub fn read(
        self: &Arc<Self>,
        parts: &[(&wgpu::Buffer, usize, usize)],
    ) -> Result<MappedReadback> {
        let len = parts.iter().map(|(_, _, len)| len).sum::<usize>();
        let size = if len <= SMALL_READ { len.next_power_of_two().max(MIN_READ) } else { len };
        let spare = self.spare_reads.lock().extract_if(.., |x| x.size() == size as u64).next();
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = spare.map_or_else(|| self.buffer(size, usage), Ok)?;
        parts.iter().try_fold(0, |at, &(from, offset, len)| {
            self.copy((from, offset), (&buffer, at), len).map(|()| at + len)
        })?;
        Ok(MappedReadback {
            mapping: self.submit_and_map(buffer, MapMode::Read)?,
            queue: self.clone(),
            len,
        })
    }

    pub fn submit(&self) -> Result<SubmissionIndex> {
        self.submit_pending(&mut self.pending.lock())
    }

    fn submit_pending(&self, pending: &mut PendingWork) -> Result<SubmissionIndex> {
        let share = std::mem::take(&mut pending.share);
        pending.largest_share = pending.largest_share.max(share);
        let submit = |device: &_| {
            pending.finish(device);
            let commands = std::mem::take(&mut pending.finished);
            for (to, bytes) in pending.arrivals.drain(..) {
                self.queue.write_buffer(&to, 0, &bytes()?);
            }
            self.submit_commands(pending, commands)
        };
        self.capture_errors(|| "submitting work".into(), submit)?
    }

    /// Submits all pending work, and asks for `buffer` to be mapped once that has run.
    pub fn submit_and_map(&self, buffer: wgpu::Buffer, mode: MapMode) -> Result<PendingMap> {
        let submission = self.submit()?;
        let (sender, done) = channel();
        let map = |_: &_| buffer.map_async(mode, .., move |result| _ = sender.send(result));
        self.capture_errors(|| "mapping a buffer".into(), map)?;
        Ok(PendingMap { buffer, submission, done })
    }

    pub fn wait(&self, submission: SubmissionIndex, deadline: Duration) -> Result<()> {
        let submission_index = Some(submission);
        let timeout = Some(deadline);
        self.poll(wgpu::PollType::Wait { submission_index, timeout }, deadline).map(drop)
    }

    fn poll(&self, wait: wgpu::PollType, deadline: Duration) -> Result<wgpu::PollStatus> {
        let poll = |device: &wgpu::Device| {
            // wgpu reports a device that is lost during a wait by panicking.
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| device.poll(wait)))
        };
        match self.capture_errors(|| "waiting".into(), poll)? {
            Ok(Ok(status)) => Ok(status),
            Ok(Err(wgpu::PollError::Timeout)) => Err(self.timeout(deadline)),
            Ok(Err(error)) => Err(self.failure(error)),
            Err(_) => Err(self.lost()),
        }
    }

    fn lost(&self) -> Error {
        self.failure("the device was lost")
    }

    fn timeout(&self, waited: Duration) -> Error {
        // Closing a device waits for its work, so one that has hung is never closed.
        std::mem::forget((self.device.clone(), self.queue.clone()));
        Error::Timeout { device: self.name.clone(), waited }
    }

    fn encode(&self, command: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let mut pending = self.pending.lock();
        let encode = |device: &_| {
            pending.close_pass(device);
            command(pending.encoder(device));
        };
        self.capture_errors(|| "encoding work".into(), encode)
    }
}

impl PendingWork {
    fn has_commands(&self) -> bool {
        !self.finished.is_empty() || self.encoder.is_some() || !self.dispatches.is_empty()
    }

    fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty() || !self.inline_arrivals.is_empty()
    }

    fn encoder(&mut self, device: &wgpu::Device) -> &mut wgpu::CommandEncoder {
        self.encoder.get_or_insert_with(|| device.create_command_encoder(&Default::default()))
    }

    /// Moves all commands to `finished`.
    fn finish(&mut self, device: &wgpu::Device) {
        self.close_pass(device);
        self.finished.extend(self.encoder.take().map(wgpu::CommandEncoder::finish));
    }

    fn close_pass(&mut self, device: &wgpu::Device) {
        let dispatches = std::mem::take(&mut self.dispatches);
        if !dispatches.is_empty() {
            pass(self.encoder(device), &dispatches);
        }
    }
}

/// A buffer that the host may touch once a submission has finished.
pub(super) struct PendingMap {
    buffer: wgpu::Buffer,
    submission: SubmissionIndex,
    done: Receiver<Result<(), BufferAsyncError>>,
}

impl PendingMap {
    /// Waits until the buffer is mapped, and returns it.
    pub fn wait(self, queue: &BatchingQueue, deadline: Duration) -> Result<wgpu::Buffer> {
        let started = Instant::now();
        while started.elapsed() < queue.spin.min(deadline) {
            queue.poll(wgpu::PollType::Poll, deadline)?;
            if let Ok(mapped) = self.done.try_recv() {
                return mapped.map(|()| self.buffer).map_err(|_| queue.lost());
            }
            std::hint::spin_loop();
        }
        queue.wait(self.submission, deadline)?;
        match self.done.recv_timeout(deadline) {
            Ok(Ok(())) => Ok(self.buffer),
            Ok(Err(_)) => Err(queue.lost()),
            Err(_) => Err(queue.timeout(deadline)),
        }
    }
}

/// A queued read, whose bytes arrive in a mapped buffer.
pub(super) struct MappedReadback {
    queue: Arc<BatchingQueue>,
    mapping: PendingMap,
    len: usize,
}

impl Readback for MappedReadback {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Self { queue, mapping, len } = *self;
        queue.submit_before_waiting()?;
        let buffer = mapping.wait(&queue, deadline)?;
        let bytes =
            buffer.get_mapped_range(..).map_err(|error| queue.failure(error))?[..len].to_vec();
        if len <= SMALL_READ {
            queue.capture_errors(|| "reading".into(), |_| buffer.unmap())?;
            queue.spare_reads.lock().push(buffer);
        }
        Ok(bytes)
    }
}

fn descriptor(bytes: usize, usage: BufferUsages) -> wgpu::BufferDescriptor<'static> {
    let size = bytes.max(1).next_multiple_of(16) as u64;
    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false }
}

fn pass(encoder: &mut wgpu::CommandEncoder, dispatches: &[BoundDispatch]) {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    for BoundDispatch { pipeline, bindings, grid: [x, y, z] } in dispatches {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, bindings, &[]);
        pass.dispatch_workgroups(*x, *y, *z);
    }
}
