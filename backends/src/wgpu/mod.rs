//! The backend for any GPU that Vulkan, Metal or DirectX 12 reaches.
//!
//! [`WgpuDevice`] runs the shared WGSL kernels as they are. `adapter` finds the GPUs and what they
//! can do, `pipelines` keeps the compiled kernels, `queue` batches the work, and `upload` and `bus`
//! send weights and single experts.
//!
//! An `api` compiles, encodes and submits. `wgpu_api` cannot submit a command buffer twice, so it
//! encodes a recording again at every replay. `vulkan` encodes it once. That also has a copy queue
//! for experts, which `schedule` keeps in order with the kernels.

mod adapter;
mod api;
mod bind_groups;
mod buffer;
// Without Vulkan, its types have no values.
#[cfg_attr(not(any(windows, target_os = "linux")), allow(unreachable_code, unused_variables))]
mod bus;
mod cores;
mod gpu;
mod memory;
mod pipelines;
mod queue;
#[cfg_attr(not(any(windows, target_os = "linux")), allow(unreachable_code, unused_variables))]
mod schedule;
mod upload;
mod vulkan;
mod wgpu_api;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use strata_core::offload::Bus;
use strata_core::task::Task;
use strata_core::{
    Buffer, Cost, DeferredBytes, Device, DeviceInfo, DriverLimits, Error, Handle, Kernel, Kernels,
    Launch, MemoryInfo, Readback, Recording, Result, Spec, Tensor,
};
use strata_shaders::{Dispatch, Shaders, WeightLayout};
pub use strata_shaders::{Target, Tuning};

pub use self::adapter::{UploadPath, WgpuOptions, adapters};
use self::api::{BoundDispatch, Command, Pipeline, Region};
use self::buffer::{WgpuBuffer, check_range, is_in_ram, slabs};
use self::gpu::Gpu;
use self::pipelines::Pipelines;
use self::queue::BatchingQueue;
use self::schedule::UploadSchedule;
use self::upload::Uploader;
use self::vulkan::{Allocator, VulkanApi};
use self::wgpu_api::WgpuApi;
use crate::common::{self, CodebookBuffer, OnceMap, foreign};

/// One GPU, reached through wgpu.
pub struct WgpuDevice {
    info: DeviceInfo,
    adapter: wgpu::Adapter,
    queue: Arc<BatchingQueue>,
    submission_limit: Option<Cost>,
    shaders: Shaders,
    codebooks: CodebookBuffer,
    pipelines: Pipelines,
    uploader: Mutex<Uploader>,
    /// The kernel that copies experts into slots, for each kind of stack.
    slot_copy_kernels: OnceMap<Spec, (WeightLayout, Dispatch, Pipeline)>,
    /// The kernel that scatters rows, for each length of row.
    scatter_kernels: OnceMap<usize, (Dispatch, Pipeline)>,
    /// The source of pinned memory, if experts are to be pinned.
    allocator: Option<Allocator>,
    /// The queue's API, if that is Vulkan's.
    vulkan: Option<Arc<VulkanApi>>,
    /// Whether a buffer has been dropped since the last allocation.
    has_dropped: Arc<AtomicBool>,
}

/// The contents of a [`Recording`]'s handle.
struct Recorded {
    device: wgpu::Device,
    runs: Vec<RecordedRun>,
}

/// A part of a recording, and the share of one submission that it may take.
struct RecordedRun {
    commands: Vec<Command>,
    share: f64,
}

impl WgpuDevice {
    /// Opens the adapter at that index in [`adapters`].
    pub fn open(index: usize) -> Result<Self> {
        Self::open_with(index, &WgpuOptions::default())
    }

    /// Opens the adapter at that index in [`adapters`], with the given options.
    pub fn open_with(index: usize, options: &WgpuOptions) -> Result<Self> {
        let (adapter, device, queue, copy_family) = adapter::open(index, options)?;
        let gpu = Gpu::new(&adapter, device, queue);
        let api = |family| VulkanApi::new(gpu.clone(), family, options.checked).map(Arc::new);
        let vulkan = copy_family.map(api).transpose()?;
        Ok(Self::new(&adapter, gpu, vulkan, options))
    }

    /// Runs on a host program's own device, with whatever features and limits it was given.
    pub fn on_device(
        adapter: &wgpu::Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
        options: &WgpuOptions,
    ) -> Self {
        Self::new(adapter, Gpu::new(adapter, device, queue), None, options)
    }

    fn new(
        adapter: &wgpu::Adapter,
        gpu: Arc<Gpu>,
        vulkan: Option<Arc<VulkanApi>>,
        options: &WgpuOptions,
    ) -> Self {
        let device = &gpu.device;
        let pins = options.upload_to(adapter) != UploadPath::Staged;
        let allocator = pins.then(|| Allocator::new(device, vulkan.as_deref())).flatten();
        let target = adapter::target(adapter, device.features(), &device.limits(), options);
        let info = adapter::describe(adapter, &target);
        let api = match &vulkan {
            Some(vulkan) => vulkan.shared(),
            None => Arc::new(WgpuApi::new(gpu.clone(), options.checked)),
        };
        let uploads = vulkan.clone().map(UploadSchedule::new);
        Self {
            queue: Arc::new(BatchingQueue::new(gpu, api.clone(), uploads, info.kind)),
            adapter: adapter.clone(),
            submission_limit: (options.submission_limit)
                .or_else(|| common::submission_limit(info.kind, &target)),
            codebooks: CodebookBuffer::default(),
            shaders: Shaders::new(target),
            pipelines: Pipelines::new(api),
            uploader: Mutex::default(),
            slot_copy_kernels: OnceMap::new(),
            scatter_kernels: OnceMap::new(),
            allocator,
            vulkan,
            has_dropped: Arc::default(),
            info,
        }
    }

    /// Wraps a host program's buffer, so that [`Device::copy`] can copy to or from it.
    pub fn adopt(&self, buffer: wgpu::Buffer) -> Buffer {
        let bytes = buffer.size() as usize;
        let mut contents = self.contents(vec![buffer], false);
        // A device that we opened is no host program's, and wgpu would not check for us.
        contents.device.take_if(|_| self.vulkan.is_some());
        // The host program keeps the memory, so a drop frees nothing that is worth a wait.
        contents.guard.has_dropped = Arc::default();
        Buffer { handle: Handle::new(contents), bytes }
    }

    fn buffer(&self, bytes: usize, slabs: Vec<wgpu::Buffer>, is_in_ram: bool) -> Buffer {
        Buffer { handle: Handle::new(self.contents(slabs, is_in_ram)), bytes }
    }

    fn contents(&self, slabs: Vec<wgpu::Buffer>, is_in_ram: bool) -> WgpuBuffer {
        let device = Some(self.queue.gpu.device.clone());
        WgpuBuffer { slabs, device, is_in_ram, guard: self.drop_guard() }
    }

    /// Returns the features and limits that this device's kernels are generated for.
    pub fn target(&self) -> &Target {
        self.shaders.target()
    }

    /// Hands all queued work to wgpu, so that what a host program submits next comes after it.
    pub fn submit(&self) -> Result<()> {
        self.queue.submit().map(drop)
    }

    /// Returns the estimated work of the largest submission so far, as a share of the limit in
    /// [`Device::driver_limits`].
    pub fn largest_submission(&self) -> f64 {
        self.queue.largest_share()
    }

    /// Checks a launch's buffers, and binds them to each of its dispatches.
    fn bind(&self, launch: &Launch) -> Result<Vec<BoundDispatch>> {
        let bind = |(dispatch, pipeline): &(Dispatch, Pipeline)| {
            let buffers = dispatch.bindings.iter().map(|binding| {
                Ok(self.slabs(self.codebooks.buffer_for(launch, binding)?)?[binding.slab]
                    .as_entire_buffer_binding())
            });
            self.pipelines.bind(pipeline, dispatch, &buffers.collect::<Result<Vec<_>>>()?)
        };
        common::checked_dispatches(launch, slabs)?.iter().map(bind).collect()
    }
}

impl Device for WgpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        MemoryInfo { can_bind_ram: self.allocator.is_some(), ..memory::memory_info(&self.adapter) }
    }

    fn driver_limits(&self) -> DriverLimits {
        DriverLimits { submission: self.submission_limit, has_safe_peer_copies: false }
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(&self.shaders)
    }

    fn bus(&self) -> Option<&dyn Bus> {
        Some(self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        if bytes > self.info.max_buffer {
            let most = self.info.max_buffer;
            let message = format!("{} binds at most {most} bytes, not {bytes}", self.info);
            return Err(Error::Unsupported(message));
        }
        self.free_dropped()?;
        Ok(self.buffer(bytes, vec![self.queue.storage(bytes)?], false))
    }

    fn allocate_in_ram(&self, bytes: usize) -> Result<Buffer> {
        self.free_dropped()?;
        let unable = || Error::Unsupported(format!("kernels on {} cannot read RAM", self.info));
        let buffer = self.allocator.as_ref().ok_or_else(unable)?.in_ram(bytes);
        let buffer = buffer.ok_or_else(|| Error::OutOfMemory {
            device: self.info.to_string(),
            doing: format!("pinning {bytes} bytes of the host's memory"),
        })?;
        Ok(self.buffer(bytes, vec![buffer.wgpu().clone()], true))
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        let layout = WeightLayout::new(weight.spec(), self.shaders.target())?;
        self.free_dropped()?;
        let mut uploader = self.uploader.lock();
        let slabs = layout
            .cut(weight)?
            .into_iter()
            .map(|slab| uploader.load(&self.queue, &self.shaders, &self.pipelines, &layout, &slab));
        Ok(self.buffer(layout.bytes(weight.spec().rows()), slabs.collect::<Result<_>>()?, false))
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.queue.write(self.raw(to, offset, bytes.len())?, offset, bytes)
    }

    fn write_on_arrival(&self, to: &Buffer, bytes: DeferredBytes) -> Result<()> {
        let to = self.raw(to, 0, 0)?;
        let target = to.clone();
        let checked = move || bytes().and_then(|x| check_range(&target, 0, x.len()).map(|()| x));
        self.queue.write_on_arrival(to, Box::new(checked))
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        let from = self.raw(from, 0, len)?;
        let to = self.raw(to, 0, len)?;
        // Only a host program's buffer can lack these, and wgpu would drop all queued work for it.
        if !from.usage().contains(wgpu::BufferUsages::COPY_SRC)
            || !to.usage().contains(wgpu::BufferUsages::COPY_DST)
        {
            return Err(Error::Input(
                "a copy goes from a COPY_SRC buffer to a COPY_DST one".into(),
            ));
        }
        if from == to {
            return Err(Error::Input("a copy needs two buffers".into()));
        }
        self.queue.copy(from, to, vec![Region { from: 0, to: 0, len }]);
        Ok(())
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        self.read_parts(&[(from, offset, len)])
    }

    /// Reads all the parts in one submission, where separate reads would take one each.
    fn read_parts(&self, parts: &[(&Buffer, usize, usize)]) -> Result<Box<dyn Readback>> {
        let parts = parts.iter().map(|&(from, at, len)| Ok((self.raw(from, at, len)?, at, len)));
        self.queue.read(&parts.collect::<Result<Vec<_>>>()?)
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let pipeline = |dispatch: &Dispatch| self.pipelines.get(dispatch);
        let Some(plan) = self.shaders.select(task, choice)? else { return Ok(None) };
        self.codebooks.load_for(self, &plan)?;
        common::build_kernel(plan, self.queue.api.name(), pipeline).map(Some)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let bound = self.bind(launch)?;
        let share =
            common::share_of_submission::<Pipeline>(launch, self.submission_limit, is_in_ram)?;
        self.queue.make_room(share)?;
        self.queue.dispatch_batched(bound)
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let record = |(run, share): (&[Launch], f64)| {
            let bound: Vec<_> = run.iter().map(|x| self.bind(x)).collect::<Result<_>>()?;
            let commands = bound.into_iter().flatten().map(Command::Dispatch).collect();
            Ok(RecordedRun { commands: self.queue.api.record(commands)?, share })
        };
        let runs = common::submissions::<Pipeline>(launches, self.submission_limit, is_in_ram)?;
        let runs = runs.into_iter().map(record).collect::<Result<_>>()?;
        Ok(Recording(Handle::new(Recorded { device: self.queue.gpu.device.clone(), runs })))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        let Recorded { device, runs } = recording.0.get()?;
        if *device != self.queue.gpu.device {
            return Err(foreign("recording"));
        }
        runs.iter().try_for_each(|run| self.queue.replay(&run.commands, run.share))
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.queue.wait(&self.queue.submit()?, deadline)?;
        self.queue.wait_for_uploads(None, deadline)
    }
}
