//! The order of work on the device, and what comes back from it.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use strata_core::{DeferredBytes, DeviceInfo, DeviceKind, Error, Readback, Result};
use wgpu::{BufferAsyncError, BufferUsages, ErrorFilter, MapMode, SubmissionIndex};

use super::pipelines::Ready;
use crate::common::lock;

/// Eager launches are submitted in batches of this many: enough to hide a submission's cost, and
/// few enough that a long prefill does not trip the driver's watchdog.
const BATCH: usize = 48;
/// Reads up to this size reuse their buffers, so that decoding allocates nothing.
const SMALL_READ: usize = 128 << 10;
/// A driver puts a waiting thread to sleep, and waking it takes as long as a layer does.
const SPIN: Duration = Duration::from_micros(400);
/// A card takes nothing from the host's cores, so the wait for its share of a token is spent awake.
const CARD_SPIN: Duration = Duration::from_millis(4);

/// Gathers commands until something needs them submitted.
pub(super) struct Queue {
    device: wgpu::Device,
    queue: wgpu::Queue,
    name: String,
    spin: Duration,
    pending: Mutex<Pending>,
    spare_reads: Mutex<Vec<wgpu::Buffer>>,
}

#[derive(Default)]
struct Pending {
    /// These come before all that is in the encoder.
    arrivals: Vec<(wgpu::Buffer, DeferredBytes)>,
    encoder: Option<wgpu::CommandEncoder>,
    /// These come after all that is in the encoder, and will share one pass.
    dispatches: Vec<Ready>,
}

impl Queue {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, info: &DeviceInfo) -> Self {
        let name = info.to_string();
        let spin = if info.kind == DeviceKind::Discrete { CARD_SPIN } else { SPIN };
        Self { device, queue, name, spin, pending: Mutex::default(), spare_reads: Mutex::default() }
    }

    /// Turns what wgpu reports during `work` into an error. Unguarded, wgpu would panic.
    pub fn guarded<T>(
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
        self.guarded(|| format!("allocating {bytes} bytes"), |gpu| gpu.create_buffer(&descriptor))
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
            let pending = lock(&self.pending);
            pending.arrivals.is_empty() && !pending.has_commands()
        };
        if !is_idle {
            self.submit()?;
        }
        self.guarded(|| "writing".into(), |_| self.queue.write_buffer(to, offset as u64, bytes))
    }

    /// Encoding a step takes half as long as running it, so the wait is left to the submission.
    pub fn write_on_arrival(&self, to: &wgpu::Buffer, bytes: DeferredBytes) -> Result<()> {
        if lock(&self.pending).has_commands() {
            self.submit()?;
        }
        lock(&self.pending).arrivals.push((to.clone(), bytes));
        Ok(())
    }

    /// Each buffer comes with an offset.
    pub fn copy(
        &self,
        from: (&wgpu::Buffer, usize),
        to: (&wgpu::Buffer, usize),
        len: usize,
    ) -> Result<()> {
        let [source, target, len] = [from.1, to.1, len].map(|bytes| bytes as u64);
        self.encode(|encoder| encoder.copy_buffer_to_buffer(from.0, source, to.0, target, len))
    }

    pub fn dispatch(&self, ready: &[Ready]) -> Result<()> {
        self.encode(|encoder| pass(encoder, ready))
    }

    /// Like [`Self::dispatch`], but keeps the device fed without being asked.
    pub fn dispatch_and_flow(&self, ready: Vec<Ready>) -> Result<()> {
        let is_full = {
            let dispatches = &mut lock(&self.pending).dispatches;
            dispatches.extend(ready);
            dispatches.len() >= BATCH
        };
        if is_full { self.submit().map(drop) } else { Ok(()) }
    }

    /// Each part is a buffer, an offset and a length.
    pub fn read(self: &Arc<Self>, parts: &[(&wgpu::Buffer, usize, usize)]) -> Result<Read> {
        let len = parts.iter().map(|(_, _, len)| len).sum::<usize>();
        let spare = if len <= SMALL_READ { lock(&self.spare_reads).pop() } else { None };
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = spare.map_or_else(|| self.buffer(len.max(SMALL_READ), usage), Ok)?;
        parts.iter().try_fold(0, |at, &(from, offset, len)| {
            self.copy((from, offset), (&buffer, at), len).map(|()| at + len)
        })?;
        Ok(Read { mapping: self.submit_and_map(buffer, MapMode::Read)?, queue: self.clone(), len })
    }

    pub fn submit(&self) -> Result<SubmissionIndex> {
        let mut pending = lock(&self.pending);
        let submit = |device: &_| {
            pending.close_pass(device);
            let commands = pending.encoder.take().map(wgpu::CommandEncoder::finish);
            for (to, bytes) in pending.arrivals.drain(..) {
                self.queue.write_buffer(&to, 0, &bytes()?);
            }
            self.queue.submit(commands).ok_or_else(|| self.lost())
        };
        self.guarded(|| "submitting work".into(), submit)?
    }

    pub fn submit_and_map(&self, buffer: wgpu::Buffer, mode: MapMode) -> Result<Mapping> {
        let (submission, (sender, done)) = (self.submit()?, channel());
        let map = |_: &_| buffer.map_async(mode, .., move |result| _ = sender.send(result));
        self.guarded(|| "mapping a buffer".into(), map)?;
        Ok(Mapping { buffer, submission, done })
    }

    pub fn wait(&self, submission: SubmissionIndex, deadline: Duration) -> Result<()> {
        let (submission_index, timeout) = (Some(submission), Some(deadline));
        self.poll(wgpu::PollType::Wait { submission_index, timeout }, deadline)
    }

    fn poll(&self, wait: wgpu::PollType, deadline: Duration) -> Result<()> {
        let poll = |device: &wgpu::Device| {
            // wgpu reports a device that is lost during a wait by panicking.
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| device.poll(wait)))
        };
        match self.guarded(|| "waiting".into(), poll)? {
            Ok(Ok(_)) => Ok(()),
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
        let mut pending = lock(&self.pending);
        let encode = |device: &_| {
            pending.close_pass(device);
            command(pending.encoder(device));
        };
        self.guarded(|| "encoding work".into(), encode)
    }
}

impl Pending {
    fn has_commands(&self) -> bool {
        self.encoder.is_some() || !self.dispatches.is_empty()
    }

    fn encoder(&mut self, device: &wgpu::Device) -> &mut wgpu::CommandEncoder {
        self.encoder.get_or_insert_with(|| device.create_command_encoder(&Default::default()))
    }

    fn close_pass(&mut self, device: &wgpu::Device) {
        let dispatches = std::mem::take(&mut self.dispatches);
        if !dispatches.is_empty() {
            pass(self.encoder(device), &dispatches);
        }
    }
}

/// A buffer that the host may touch once a submission has finished.
pub(super) struct Mapping {
    buffer: wgpu::Buffer,
    submission: SubmissionIndex,
    done: Receiver<Result<(), BufferAsyncError>>,
}

impl Mapping {
    pub fn wait(self, queue: &Queue, deadline: Duration) -> Result<wgpu::Buffer> {
        let started = Instant::now();
        while started.elapsed() < queue.spin.min(deadline) {
            queue.poll(wgpu::PollType::Poll, deadline)?;
            if let Ok(mapped) = self.done.try_recv() {
                return mapped.map(|()| self.buffer).map_err(|_| queue.lost());
            }
            std::thread::yield_now();
        }
        queue.wait(self.submission, deadline)?;
        match self.done.recv_timeout(deadline) {
            Ok(Ok(())) => Ok(self.buffer),
            Ok(Err(_)) => Err(queue.lost()),
            Err(_) => Err(queue.timeout(deadline)),
        }
    }
}

pub(super) struct Read {
    queue: Arc<Queue>,
    mapping: Mapping,
    len: usize,
}

impl Readback for Read {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Self { queue, mapping, len } = *self;
        let buffer = mapping.wait(&queue, deadline)?;
        let bytes =
            buffer.get_mapped_range(..).map_err(|error| queue.failure(error))?[..len].to_vec();
        if len <= SMALL_READ {
            queue.guarded(|| "reading".into(), |_| buffer.unmap())?;
            lock(&queue.spare_reads).push(buffer);
        }
        Ok(bytes)
    }
}

fn descriptor(bytes: usize, usage: BufferUsages) -> wgpu::BufferDescriptor<'static> {
    let size = bytes.max(1).next_multiple_of(16) as u64;
    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false }
}

fn pass(encoder: &mut wgpu::CommandEncoder, dispatches: &[Ready]) {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    for Ready { pipeline, bindings, grid: [x, y, z] } in dispatches {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, bindings, &[]);
        pass.dispatch_workgroups(*x, *y, *z);
    }
}
