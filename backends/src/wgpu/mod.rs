//! Any GPU that Vulkan, Metal or DirectX 12 reaches.
//!
//! wgpu cannot submit a command buffer twice. So a recording here is every pipeline and bind
//! group made ready, and a replay only encodes them, while the device is still on the step before.

mod adapter;
mod bus;
mod cores;
mod memory;
mod pipelines;
mod queue;
mod upload;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_core::offload::Bus;
use strata_core::task::Task;
use strata_core::{
    Buffer, DeferredBytes, Device, DeviceInfo, Error, Handle, Kernel, Kernels, Launch, MemoryInfo,
    Readback, Recording, Result, Spec, Tensor,
};
use strata_shaders::{Dispatch, Layout, Shaders};
pub use strata_shaders::{Target, Tuning};

pub use self::adapter::{WgpuOptions, adapters};
use self::pipelines::{Pipeline, Pipelines, Ready};
use self::queue::Queue;
use self::upload::Uploader;
use crate::common::{self, Codebooks, MadeOnce, Slab, lock};

pub struct WgpuDevice {
    info: DeviceInfo,
    adapter: wgpu::Adapter,
    queue: Arc<Queue>,
    shaders: Shaders,
    codebooks: Codebooks,
    pipelines: Pipelines,
    uploader: Mutex<Uploader>,
    /// The kernel that fills a slot, for each kind of stack.
    placers: MadeOnce<Spec, (Layout, Dispatch, Pipeline)>,
}

/// One buffer, or the slabs of a weight.
struct Slabs(Vec<wgpu::Buffer>);

impl WgpuDevice {
    /// The adapter at that place in [`adapters`].
    pub fn open(index: usize) -> Result<Self> {
        Self::open_with(index, &WgpuOptions::default())
    }

    pub fn open_with(index: usize, options: &WgpuOptions) -> Result<Self> {
        let (adapter, device, queue) = adapter::open(index, options)?;
        Ok(Self::on_device(&adapter, device, queue, options))
    }

    /// Runs on a host program's own device, with whatever features and limits it was given.
    pub fn on_device(
        adapter: &wgpu::Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
        options: &WgpuOptions,
    ) -> Self {
        let target = adapter::target(adapter, device.features(), &device.limits(), options);
        let info = adapter::describe(adapter, &target);
        Self {
            queue: Arc::new(Queue::new(device, queue, &info)),
            adapter: adapter.clone(),
            codebooks: Codebooks::default(),
            shaders: Shaders::new(target),
            pipelines: Pipelines::new(options.checked),
            uploader: Mutex::default(),
            placers: MadeOnce::new(),
            info,
        }
    }

    /// A host program's buffer, to copy to or from with [`Device::copy`].
    pub fn adopt(&self, buffer: wgpu::Buffer) -> Buffer {
        Buffer { bytes: buffer.size() as usize, handle: Handle::new(Slabs(vec![buffer])) }
    }

    /// What its kernels are written for.
    pub fn target(&self) -> &Target {
        self.shaders.target()
    }

    /// Hands all queued work to wgpu, so that what a host program submits next comes after it.
    pub fn submit(&self) -> Result<()> {
        self.queue.submit().map(drop)
    }

    fn ready(&self, launch: &Launch) -> Result<Vec<Ready>> {
        let ready = |(dispatch, pipeline): &(Dispatch, Pipeline)| {
            let buffers = dispatch.bindings.iter().map(|binding| {
                Ok(slabs(self.codebooks.or_of(launch, binding)?)?[binding.slab].as_entire_binding())
            });
            self.pipelines.bind(&self.queue, pipeline, dispatch, buffers.collect::<Result<_>>()?)
        };
        common::checked_dispatches(launch, slabs)?.iter().map(ready).collect()
    }
}

impl Device for WgpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        memory::room(&self.adapter)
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
        Ok(Buffer { handle: Handle::new(Slabs(vec![self.queue.storage(bytes)?])), bytes })
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        let layout = Layout::new(weight.spec(), self.shaders.target())?;
        let mut uploader = lock(&self.uploader);
        let slabs = layout.cut(weight)?.into_iter().map(|slab| uploader.load(self, &layout, &slab));
        let slabs = Slabs(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(weight.spec().rows()) })
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.queue.write(raw(to, offset, bytes.len())?, offset, bytes)
    }

    fn write_on_arrival(&self, to: &Buffer, bytes: DeferredBytes) -> Result<()> {
        let to = raw(to, 0, 0)?;
        let target = to.clone();
        let checked = move || bytes().and_then(|x| check_span(&target, 0, x.len()).map(|()| x));
        self.queue.write_on_arrival(to, Box::new(checked))
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        let (from, to) = (raw(from, 0, len)?, raw(to, 0, len)?);
        // Only a host program's buffer can lack these, and wgpu would drop all queued work for it.
        if !from.usage().contains(wgpu::BufferUsages::COPY_SRC)
            || !to.usage().contains(wgpu::BufferUsages::COPY_DST)
        {
            return Err(Error::Input(
                "a copy goes from a COPY_SRC buffer to a COPY_DST one".into(),
            ));
        }
        self.queue.copy((from, 0), (to, 0), len)
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        Ok(Box::new(self.queue.read(&[(raw(from, offset, len)?, offset, len)])?))
    }

    /// Each read would be a submission of its own.
    fn read_starts(&self, starts: &[(&Buffer, usize)]) -> Result<Box<dyn Readback>> {
        let parts = starts.iter().map(|&(buffer, len)| Ok((raw(buffer, 0, len)?, 0, len)));
        Ok(Box::new(self.queue.read(&parts.collect::<Result<Vec<_>>>()?)?))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let pipeline = |dispatch: &Dispatch| self.pipelines.get(&self.queue, dispatch);
        let Some(recipe) = self.shaders.recipe(task, choice)? else { return Ok(None) };
        self.codebooks.load_for(self, &recipe)?;
        common::kernel(recipe, "", pipeline).map(Some)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.queue.dispatch_and_flow(self.ready(launch)?)
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let ready: Vec<_> = launches.iter().map(|x| self.ready(x)).collect::<Result<_>>()?;
        Ok(Recording(Handle::new(ready.concat())))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.queue.dispatch(recording.0.get::<Vec<Ready>>()?)
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.queue.wait(self.queue.submit()?, deadline)
    }
}

impl Slab for wgpu::Buffer {
    fn bytes(&self) -> usize {
        self.size() as usize
    }
}

fn slabs(buffer: &Buffer) -> Result<&[wgpu::Buffer]> {
    Ok(&buffer.handle.get::<Slabs>()?.0)
}

/// wgpu's own buffer, if it has `len` bytes at `offset`.
fn raw(buffer: &Buffer, offset: usize, len: usize) -> Result<&wgpu::Buffer> {
    let raw = &slabs(buffer)?[0];
    check_span(raw, offset, len).map(|()| raw)
}

/// wgpu would notice a bad copy only at the next submission, and then drop all queued work.
fn check_span(buffer: &wgpu::Buffer, offset: usize, len: usize) -> Result<()> {
    let size = buffer.bytes();
    let outside = || Error::Input(format!("{len} bytes at {offset} leave a buffer of {size}"));
    (offset.saturating_add(len) <= size).then_some(()).ok_or_else(outside)
}
