//! A Vulkan queue for copies beside wgpu's own, and the timeline semaphores that order the two.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use ash::ext::external_memory_host;
use ash::prelude::VkResult;
use ash::vk::{self, PipelineStageFlags as Stages, QueueFlags};
use wgpu::Features;
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan::CreateDeviceCallback;

use super::{BufferCopy, CopyBatch, Region};

const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
const MESA: u32 = 0x10005;
const NVIDIA: u32 = 0x10de;
/// The family of wgpu's queue.
const MAIN_FAMILY: u32 = 0;
/// How long a drop waits for queued work, before it leaks what that work uses.
const DROP_DEADLINE: Duration = Duration::from_secs(10);

/// A queue for copies. On a GPU that has only one queue it is wgpu's, so the owner must keep its
/// calls apart from wgpu's submissions.
pub struct CopyQueue {
    raw: Arc<ash::Device>,
    queue: vk::Queue,
    family: u32,
    pool: vk::CommandPool,
    spare_commands: Vec<vk::CommandBuffer>,
    /// The submitted batches, which keep their buffers alive.
    in_flight: VecDeque<(vk::CommandBuffer, CopyBatch)>,
    copied: Arc<Timeline>,
    used: Timeline,
    /// The last value of `used` that wgpu's queue was told to signal.
    last_use: Cell<u64>,
    device: wgpu::Device,
}

/// A timeline semaphore. It is valid for as long as its [`CopyQueue`] lives.
pub struct Timeline {
    device: Arc<ash::Device>,
    semaphore: vk::Semaphore,
}

impl CopyQueue {
    /// Opens a device together with its copy queue. Returns `None` if the driver cannot.
    pub fn open(
        adapter: &wgpu::Adapter,
        descriptor: &wgpu::DeviceDescriptor,
    ) -> Option<(wgpu::Device, wgpu::Queue, Self)> {
        // SAFETY: nothing of wgpu's is destroyed, and the adapter outlives the use of its handles.
        let hal = unsafe { adapter.as_hal::<Vulkan>() }?;
        let instance = hal.shared_instance();
        let capabilities = hal.physical_device_capabilities();
        let vendor = capabilities.properties().vendor_id;
        let version = capabilities.properties().api_version.min(instance.instance_api_version());
        // wgpu turns timeline semaphores off for some other vendors.
        if version < vk::API_VERSION_1_2 || ![AMD, INTEL, MESA, NVIDIA].contains(&vendor) {
            return None;
        }
        // The kernel drivers of AMD and Intel may check imported pages at every submission.
        let imports = [MESA, NVIDIA].contains(&vendor)
            && capabilities.supports_extension(external_memory_host::NAME);
        let gpu = hal.raw_physical_device();
        // SAFETY: the GPU is of this instance.
        let families =
            unsafe { instance.raw_instance().get_physical_device_queue_family_properties(gpu) };
        let family = copy_family(&families);
        let extend: Box<CreateDeviceCallback> = Box::new(move |args| {
            if imports && !args.extensions.contains(&external_memory_host::NAME) {
                args.extensions.push(external_memory_host::NAME);
            }
            if family != MAIN_FAMILY {
                let info = vk::DeviceQueueCreateInfo::default().queue_family_index(family);
                args.queue_create_infos.push(info.queue_priorities(&[1.0]));
            }
        });
        // wgpu adds this feature by itself only to a device that it opens.
        let mut descriptor = descriptor.clone();
        descriptor.required_features |= adapter.features() & Features::CORE_FEATURES_AND_LIMITS;
        // SAFETY: the features and limits are the adapter's own, and it has the extension and the
        // queue that are added.
        let (device, queue) = unsafe {
            let features = descriptor.required_features;
            let limits = &descriptor.required_limits;
            let opened =
                hal.open_with_callback(features, limits, &descriptor.memory_hints, Some(extend));
            adapter.create_device_from_hal::<Vulkan>(opened.ok()?, &descriptor).ok()?
        };
        let copy_queue = Self::new(&device, family)?;
        Some((device, queue, copy_queue))
    }

    fn new(device: &wgpu::Device, family: u32) -> Option<Self> {
        // SAFETY: nothing of wgpu's is destroyed, and `self.device` keeps the handle valid.
        let raw = Arc::new(unsafe { device.as_hal::<Vulkan>() }?.raw_device().clone());
        let timeline = || {
            let mut kind =
                vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
            // SAFETY: the device has timeline semaphores.
            let semaphore = unsafe { raw.create_semaphore(&info, None) }.ok()?;
            Some(Timeline { device: raw.clone(), semaphore })
        };
        let pool = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(family);
        // SAFETY: the device was opened with one queue of this family.
        let (queue, pool) = unsafe {
            (raw.get_device_queue(family, 0), raw.create_command_pool(&pool, None).ok()?)
        };
        Some(Self {
            copied: Arc::new(timeline()?),
            used: timeline()?,
            raw,
            queue,
            family,
            pool,
            spare_commands: Vec::new(),
            in_flight: VecDeque::new(),
            last_use: Cell::new(0),
            device: device.clone(),
        })
    }

    pub(super) fn family(&self) -> u32 {
        self.family
    }

    /// Returns the timeline that this queue signals.
    pub fn copied(&self) -> &Arc<Timeline> {
        &self.copied
    }

    /// Returns the timeline that wgpu's queue signals.
    pub fn used(&self) -> &Timeline {
        &self.used
    }

    /// Submits batches in one call. Their signals must rise, and what they wait for must have been
    /// submitted.
    pub fn submit(&mut self, batches: Vec<CopyBatch>) -> Result<(), String> {
        self.retire();
        if !batches.iter().flat_map(|batch| &batch.copies).all(|copy| self.is_valid(copy)) {
            return Err("a copy leaves its buffers".into());
        }
        let commands = batches.iter().map(|batch| self.record(batch));
        let commands = commands.collect::<VkResult<Vec<_>>>().map_err(|error| error.to_string())?;
        let mut values = Vec::from_iter(batches.iter().map(|batch| {
            vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(from_ref(&batch.wait))
                .signal_semaphore_values(from_ref(&batch.signal))
        }));
        let infos = Vec::from_iter(values.iter_mut().zip(&commands).map(|(values, commands)| {
            vk::SubmitInfo::default()
                .wait_semaphores(from_ref(&self.used.semaphore))
                .wait_dst_stage_mask(&[Stages::ALL_COMMANDS])
                .command_buffers(from_ref(commands))
                .signal_semaphores(from_ref(&self.copied.semaphore))
                .push_next(values)
        }));
        // SAFETY: no other thread uses the queue, and `in_flight` keeps the buffers until the
        // copies have ended. Their sources are coherent, so submitting makes them visible.
        unsafe { self.raw.queue_submit(self.queue, &infos, vk::Fence::null()) }
            .map_err(|error| error.to_string())?;
        self.in_flight.extend(commands.into_iter().zip(batches));
        Ok(())
    }

    /// Makes the submission to wgpu's queue in `submit` wait for a value of [`Self::copied`], and
    /// signal one of [`Self::used`]. Also returns whether it reached the driver.
    pub fn around_main<T>(
        &self,
        queue: &wgpu::Queue,
        [wait, signal]: [u64; 2],
        submit: impl FnOnce() -> T,
    ) -> (T, bool) {
        // SAFETY: nothing of wgpu's is destroyed, and our drop waits for the signal.
        let Some(hal) = (unsafe { queue.as_hal::<Vulkan>() }) else { return (submit(), false) };
        hal.add_wait_semaphore(self.copied.semaphore, Some(wait), Stages::ALL_COMMANDS);
        hal.add_signal_semaphore(self.used.semaphore, Some(signal));
        let result = submit();
        hal.remove_wait_semaphore(self.copied.semaphore);
        let is_submitted = !hal.remove_signal_semaphore(self.used.semaphore);
        if is_submitted {
            self.last_use.set(signal);
        }
        (result, is_submitted)
    }

    /// Lets go of the buffers of batches that have ended.
    pub fn retire(&mut self) {
        while let Some((commands, _)) =
            self.in_flight.pop_front_if(|(_, batch)| self.copied.has_reached(batch.signal))
        {
            self.spare_commands.push(commands);
        }
    }

    fn is_valid(&self, BufferCopy { from, to, regions }: &BufferCopy) -> bool {
        let fits = |x: &Region| {
            x.len > 0
                && x.from.saturating_add(x.len) as u64 <= from.wgpu().size()
                && x.to.saturating_add(x.len) as u64 <= to.wgpu().size()
        };
        from.is_on(&self.raw)
            && to.is_on(&self.raw)
            && !regions.is_empty()
            && regions.iter().all(fits)
    }

    fn record(&mut self, batch: &CopyBatch) -> VkResult<vk::CommandBuffer> {
        let one = vk::CommandBufferAllocateInfo::default()
            .command_pool(self.pool)
            .level(vk::CommandBufferLevel::PRIMARY)
            .command_buffer_count(1);
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // An earlier batch may have written the same buffer, with no use in between.
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::TRANSFER_WRITE)
            .dst_access_mask(vk::AccessFlags::TRANSFER_WRITE);
        let region = |x: &Region| vk::BufferCopy {
            src_offset: x.from as u64,
            dst_offset: x.to as u64,
            size: x.len as u64,
        };
        // SAFETY: the pool is ours alone, a spare command buffer has ended and is reset by
        // beginning it, and the copies have been checked.
        unsafe {
            let commands = match self.spare_commands.pop() {
                Some(commands) => commands,
                None => self.raw.allocate_command_buffers(&one)?[0],
            };
            self.raw.begin_command_buffer(commands, &once)?;
            let stage = Stages::TRANSFER;
            let flags = vk::DependencyFlags::empty();
            self.raw.cmd_pipeline_barrier(commands, stage, stage, flags, &[barrier], &[], &[]);
            for BufferCopy { from, to, regions } in &batch.copies {
                let regions = Vec::from_iter(regions.iter().map(region));
                self.raw.cmd_copy_buffer(commands, from.raw(), to.raw(), &regions);
            }
            self.raw.end_command_buffer(commands).map(|()| commands)
        }
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        let last_batch = self.in_flight.back().map_or(0, |(_, batch)| batch.signal);
        let ends = [(&*self.copied, last_batch), (&self.used, self.last_use.get())];
        if ends.iter().any(|(timeline, end)| timeline.wait(*end, DROP_DEADLINE) == Ok(false)) {
            std::mem::forget((std::mem::take(&mut self.in_flight), self.device.clone()));
            return;
        }
        // SAFETY: all work that uses these has ended, or the device is lost.
        unsafe {
            self.raw.destroy_command_pool(self.pool, None);
            self.raw.destroy_semaphore(self.copied.semaphore, None);
            self.raw.destroy_semaphore(self.used.semaphore, None);
        }
    }
}

impl Timeline {
    pub fn has_reached(&self, value: u64) -> bool {
        // SAFETY: the semaphore is a live timeline of this device.
        unsafe { self.device.get_semaphore_counter_value(self.semaphore) }.is_ok_and(|x| x >= value)
    }

    /// Returns whether the timeline reached `value` before the deadline.
    pub fn wait(&self, value: u64, deadline: Duration) -> Result<bool, String> {
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(from_ref(&self.semaphore))
            .values(from_ref(&value));
        let nanoseconds = deadline.as_nanos().try_into().unwrap_or(u64::MAX);
        // SAFETY: the semaphore is a live timeline of this device.
        match unsafe { self.device.wait_semaphores(&info, nanoseconds) } {
            Ok(()) => Ok(true),
            Err(vk::Result::TIMEOUT) => Ok(false),
            Err(error) => Err(error.to_string()),
        }
    }
}

/// Returns the best queue family for copies: a copy engine, or else a second one for compute.
fn copy_family(families: &[vk::QueueFamilyProperties]) -> u32 {
    let ignored = QueueFlags::TRANSFER | QueueFlags::SPARSE_BINDING | QueueFlags::PROTECTED;
    let only_for = |job: QueueFlags| {
        let is_for_job = |flags: QueueFlags| flags.contains(job) && (ignored | job).contains(flags);
        let mut all = (0_u32..).zip(families);
        all.find(|(_, x)| x.queue_count > 0 && is_for_job(x.queue_flags)).map(|(index, _)| index)
    };
    only_for(QueueFlags::TRANSFER).or_else(|| only_for(QueueFlags::COMPUTE)).unwrap_or(MAIN_FAMILY)
}
