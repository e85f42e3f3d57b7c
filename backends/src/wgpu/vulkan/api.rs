//! Commands that we encode and submit to Vulkan ourselves. wgpu only opens the device and allocates
//! the buffers.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ash::vk;
use parking_lot::Mutex;
use strata_core::{Error, Handle, Result};
use strata_shaders::Dispatch;
use wgpu::{BufferBinding, BufferUsages};

use super::CopyBatch;
use super::commands::{CommandPool, Work};
use super::device::{MAIN_FAMILY, RawDevice};
use super::pipeline::{Bound, Compiled};
use super::queue::{Batch, Queue, Timeline};
use crate::wgpu::api::{Api, BoundDispatch, Command, Pipeline, Region, Submission};
use crate::wgpu::gpu::Gpu;

/// Writes up to this size travel in the command buffer. A larger one gets a buffer of its own.
const SMALL_WRITE: usize = 128 << 10;

/// A GPU with a main queue for kernels, and a copy queue for uploads that run beside them.
pub struct VulkanApi {
    device: Arc<RawDevice>,
    /// Whether kernels keep naga's bounds checks.
    checked: bool,
    copy_family: u32,
    recordings: Arc<CommandPool>,
    queues: Mutex<Queues>,
    /// The timelines of the main queue and the copy queue.
    computed: Arc<Timeline>,
    copied: Arc<Timeline>,
    /// The value that the main queue's last submission signals.
    submitted: AtomicU64,
}

struct Queues {
    main: Queue,
    copy: Queue,
    /// The work that goes ahead of the main queue's next submission.
    writes: Vec<Work>,
    /// The upload that the next submission waits for, if it uses a staging buffer.
    awaited: Option<u64>,
}

impl VulkanApi {
    /// Drives a device that [`super::open`] returned with that family.
    pub fn new(gpu: Arc<Gpu>, copy_family: u32, checked: bool) -> Result<Self> {
        let device = Arc::new(RawDevice::new(gpu)?);
        let [computed, copied] = [Timeline::new(&device)?, Timeline::new(&device)?];
        let queues = Queues {
            main: Queue::new(&device, MAIN_FAMILY, [&computed, &copied])?,
            copy: Queue::new(&device, copy_family, [&copied, &computed])?,
            writes: Vec::new(),
            awaited: None,
        };
        Ok(Self {
            recordings: CommandPool::new(device.clone(), MAIN_FAMILY)?,
            queues: Mutex::new(queues),
            submitted: AtomicU64::new(0),
            device,
            checked,
            copy_family,
            computed,
            copied,
        })
    }

    pub fn shared(self: &Arc<Self>) -> Arc<dyn Api> {
        self.clone()
    }

    pub(super) fn copy_family(&self) -> u32 {
        self.copy_family
    }

    /// Clears a buffer ahead of the main queue's next submission.
    pub fn clear(&self, buffer: &wgpu::Buffer) {
        self.queues.lock().writes.push(Work::Clear(buffer.clone()));
    }

    /// Returns the number of submissions to the main queue, which the last of them signals.
    pub fn submitted(&self) -> u64 {
        self.submitted.load(Relaxed)
    }

    /// Returns whether the main queue has run so many submissions.
    pub fn has_computed(&self, submissions: u64) -> Result<bool> {
        self.computed.wait(submissions, Duration::ZERO)
    }

    /// Makes the main queue's next submission wait for a batch of uploads.
    pub fn await_upload(&self, batch: u64) {
        let awaited = &mut self.queues.lock().awaited;
        *awaited = Some(batch).max(*awaited);
    }

    pub fn awaited_upload(&self) -> Option<u64> {
        self.queues.lock().awaited
    }

    /// Submits to the copy queue. The signals must rise, and what they wait for must have been
    /// submitted.
    pub fn submit_uploads(&self, batches: Vec<CopyBatch>) -> Result<()> {
        let batches = batches.into_iter().map(|CopyBatch { wait, signal, copies }| Batch {
            wait,
            signal,
            work: copies.into_iter().map(Work::Command).collect(),
        });
        self.queues.lock().copy.submit(batches.collect())
    }

    /// Returns whether a batch of uploads ended before the timeout.
    pub fn wait_for_upload(&self, batch: u64, timeout: Duration) -> Result<bool> {
        let has_ended = self.copied.wait(batch, timeout)?;
        Ok(has_ended.then(|| self.queues.lock().copy.retire()).is_some())
    }
}

impl Api for VulkanApi {
    fn name(&self) -> &'static str {
        "vulkan"
    }

    fn launch_time(&self) -> Duration {
        Duration::from_micros(4)
    }

    /// wgpu would clear a buffer at its first use, which it never sees here.
    fn allocate(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let buffer = self.device.gpu.create_buffer(bytes, usage)?;
        if usage.intersects(BufferUsages::MAP_READ | BufferUsages::MAP_WRITE) {
            self.device.gpu.map(&buffer)?;
        } else {
            self.clear(&buffer);
        }
        Ok(buffer)
    }

    /// A buffer stays mapped from its allocation on, and its memory is coherent.
    fn map(&self, _: &wgpu::Buffer) -> Result<()> {
        Ok(())
    }

    fn unmap(&self, _: &wgpu::Buffer) -> Result<()> {
        Ok(())
    }

    fn compile(&self, dispatch: &Dispatch) -> Result<Pipeline> {
        Ok(Pipeline(Handle::new(Compiled::new(&self.device, dispatch, self.checked)?)))
    }

    fn bind(
        &self,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        buffers: &[BufferBinding],
    ) -> Result<BoundDispatch> {
        Ok(BoundDispatch(Handle::new(Bound::new(&self.device, pipeline, dispatch, buffers)?)))
    }

    fn record(&self, commands: Vec<Command>) -> Result<Vec<Command>> {
        let work = commands.into_iter().map(Work::Command).collect();
        // A step is queued while the one before it still runs.
        let encoded =
            self.recordings.encode(work, vk::CommandBufferUsageFlags::SIMULTANEOUS_USE)?;
        Ok(vec![Command::Replay(Handle::new(encoded))])
    }

    fn write(&self, to: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let len = bytes.len();
        if !(offset | len).is_multiple_of(4) {
            return Err(Error::Input(format!("{len} bytes at {offset} are not whole words")));
        }
        let work = match len {
            0 => return Ok(()),
            1..=SMALL_WRITE => Work::Write(to.clone(), offset, bytes.into()),
            _ => {
                let from = self.allocate(len, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
                let view = from.get_mapped_range_mut(..len as u64);
                view.map_err(|error| self.device.gpu.failure(error))?.copy_from_slice(bytes);
                let regions = vec![Region { from: 0, to: offset, len }];
                Work::Command(Command::Copy { from, to: to.clone(), regions })
            }
        };
        self.queues.lock().writes.push(work);
        Ok(())
    }

    fn submit(
        &self,
        commands: Vec<Command>,
        last_writes: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Submission> {
        last_writes()?;
        let Queues { main, writes, awaited, .. } = &mut *self.queues.lock();
        let work = writes.iter().cloned().chain(commands.into_iter().map(Work::Command)).collect();
        let signal = self.submitted() + 1;
        main.submit(vec![Batch { wait: awaited.unwrap_or(0), signal, work }])?;
        self.submitted.store(signal, Relaxed);
        // These outlast a submission that fails, since later work relies on them.
        writes.clear();
        *awaited = None;
        Ok(Submission(Handle::new(signal)))
    }

    fn wait(&self, submission: &Submission, timeout: Duration) -> Result<bool> {
        let has_ended = self.computed.wait(*submission.0.get()?, timeout)?;
        Ok(has_ended.then(|| self.queues.lock().main.retire()).is_some())
    }

    fn is_idle(&self) -> Result<bool> {
        self.has_computed(self.submitted())
    }
}
