//! The Vulkan device behind wgpu's, opened with the queue and the extensions that we add.

#![allow(unsafe_code)]

use std::sync::Arc;

use ash::ext::external_memory_host;
use ash::khr::push_descriptor;
use ash::vk::{self, QueueFlags};
use strata_core::{Error, Result};
use wgpu::Features;
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan::CreateDeviceCallback;

use crate::wgpu::gpu::Gpu;

const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
const MESA: u32 = 0x10005;
const NVIDIA: u32 = 0x10de;
/// The family of wgpu's queue.
pub const MAIN_FAMILY: u32 = 0;

/// The functions of a device that [`open`] returned.
pub struct RawDevice {
    pub raw: ash::Device,
    pub push: push_descriptor::Device,
    pub limits: wgpu::Limits,
    pub gpu: Arc<Gpu>,
}

impl RawDevice {
    pub fn new(gpu: Arc<Gpu>) -> Result<Self> {
        // SAFETY: nothing of wgpu's is destroyed, and `gpu` keeps the handles valid.
        let hal = unsafe { gpu.device.as_hal::<Vulkan>() }.ok_or_else(|| gpu.lost())?;
        let raw = hal.raw_device().clone();
        let push = push_descriptor::Device::new(hal.shared_instance().raw_instance(), &raw);
        drop(hal);
        Ok(Self { raw, push, limits: gpu.device.limits(), gpu })
    }

    pub fn error(&self, error: vk::Result, doing: &str) -> Error {
        match error {
            vk::Result::ERROR_DEVICE_LOST => self.gpu.lost(),
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
                Error::OutOfMemory { device: self.gpu.name.clone(), doing: doing.into() }
            }
            _ => self.gpu.failure(format!("while {doing}: {error}")),
        }
    }
}

/// Returns the handle of a buffer, which is valid for as long as that lives.
pub fn raw_buffer(buffer: &wgpu::Buffer) -> Result<vk::Buffer> {
    // SAFETY: the handle is never destroyed through us.
    let raw = unsafe { buffer.as_hal::<Vulkan>().map(|hal| hal.raw_handle()) };
    raw.ok_or_else(|| Error::Input("the buffer is not one of Vulkan".into()))
}

/// Opens a device for [`super::VulkanApi`], and returns the family of its copy queue too. Returns
/// `None` if the GPU cannot be driven in that way.
pub fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Option<(wgpu::Device, wgpu::Queue, u32)> {
    // SAFETY: nothing of wgpu's is destroyed, and the adapter outlives the use of its handles.
    let hal = unsafe { adapter.as_hal::<Vulkan>() }?;
    let instance = hal.shared_instance();
    let capabilities = hal.physical_device_capabilities();
    let vendor = capabilities.properties().vendor_id;
    let version = capabilities.properties().api_version.min(instance.instance_api_version());
    // wgpu turns timeline semaphores off for some other vendors.
    if version < vk::API_VERSION_1_3
        || ![AMD, INTEL, MESA, NVIDIA].contains(&vendor)
        || !capabilities.supports_extension(push_descriptor::NAME)
    {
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
        for name in
            imports.then_some(external_memory_host::NAME).into_iter().chain([push_descriptor::NAME])
        {
            if !args.extensions.contains(&name) {
                args.extensions.push(name);
            }
        }
        if family != MAIN_FAMILY {
            let info = vk::DeviceQueueCreateInfo::default().queue_family_index(family);
            args.queue_create_infos.push(info.queue_priorities(&[1.0]));
        }
    });
    // wgpu adds this feature by itself only to a device that it opens.
    let mut descriptor = descriptor.clone();
    descriptor.required_features |= adapter.features() & Features::CORE_FEATURES_AND_LIMITS;
    // SAFETY: the features and limits are the adapter's own, and it has the extensions and the
    // queue that are added.
    let (device, queue) = unsafe {
        let features = descriptor.required_features;
        let limits = &descriptor.required_limits;
        let opened =
            hal.open_with_callback(features, limits, &descriptor.memory_hints, Some(extend));
        adapter.create_device_from_hal::<Vulkan>(opened.ok()?, &descriptor).ok()?
    };
    Some((device, queue, family))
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
