//! The number of multiprocessors in an adapter. Only NVIDIA's Vulkan driver is asked.

#[cfg(any(windows, target_os = "linux"))]
#[allow(unsafe_code)]
pub(super) fn count(adapter: &wgpu::Adapter) -> Option<usize> {
    use ash::vk;

    // SAFETY: the handles are only asked about, and the adapter outlives their use.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = adapter.shared_instance();
    let device = adapter.raw_physical_device();
    let tells = instance.instance_api_version() >= vk::API_VERSION_1_1
        && adapter
            .physical_device_capabilities()
            .supports_extension(ash::nv::shader_sm_builtins::NAME);
    let mut found = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    if tells {
        let mut both = vk::PhysicalDeviceProperties2::default().push_next(&mut found);
        // SAFETY: the device is of this instance, which has the version and the extension asked for.
        unsafe { instance.raw_instance().get_physical_device_properties2(device, &mut both) };
    }
    Some(found.shader_sm_count as usize).filter(|&count| count > 0)
}

#[cfg(not(any(windows, target_os = "linux")))]
pub(super) fn count(_: &wgpu::Adapter) -> Option<usize> {
    None
}
