//! The size and use of an adapter's memory. wgpu does not report them, so this asks Vulkan,
//! Metal or DirectX 12 itself.

use strata_core::MemoryInfo;
use wgpu::{Adapter, MemoryHints};

/// Small buffers share blocks of this size. It is the least that wgpu allows: with larger blocks,
/// the gaps between weights cannot be foreseen.
const BLOCK: u64 = 4 << 20;
/// The most that is counted as the driver's context. Usage past this is taken for the buffers of a
/// host program or of another model.
const MAX_CONTEXT: u64 = 256 << 20;
/// The memory that pipelines, uploads and the driver's own pools take, as measured on an H100.
const WORKING: u64 = 232 << 20;

pub(super) const HINTS: MemoryHints =
    MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK..BLOCK };

/// The largest heap of the device's own memory.
pub(super) struct Heap {
    pub total: u64,
    /// What this process may use in all, and what it does use.
    budget: Option<(u64, u64)>,
}

/// Returns the adapter's free memory and overheads, for the planner.
pub(super) fn memory_info(adapter: &Adapter) -> MemoryInfo {
    let budget = heap(adapter).and_then(|heap| heap.budget);
    let free = budget.map(|(budget, used)| budget.saturating_sub(used));
    if adapter.get_info().device_type == wgpu::DeviceType::Cpu {
        return MemoryInfo { free, ..MemoryInfo::default() };
    }
    let context = budget.map_or(0, |(_, used)| used.min(MAX_CONTEXT));
    MemoryInfo { free, context, working: WORKING, page: 64 << 10, ..MemoryInfo::default() }
}

/// Returns the adapter's memory, if its interface tells.
pub(super) fn heap(adapter: &Adapter) -> Option<Heap> {
    match adapter.get_info().backend {
        #[cfg(any(windows, target_os = "linux"))]
        wgpu::Backend::Vulkan => vulkan_heap(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => directx_heap(adapter),
        #[cfg(target_os = "macos")]
        wgpu::Backend::Metal => metal_heap(adapter),
        _ => None,
    }
}

#[cfg(any(windows, target_os = "linux"))]
#[allow(unsafe_code)]
fn vulkan_heap(adapter: &Adapter) -> Option<Heap> {
    use ash::vk;

    // SAFETY: the handles are only asked about, and the adapter outlives their use.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = adapter.shared_instance();
    let device = adapter.raw_physical_device();
    let has_budget = instance.instance_api_version() >= vk::API_VERSION_1_1
        && adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    // SAFETY: the device is of this instance, which has the version and the extension asked for.
    let memory = unsafe {
        if has_budget {
            let mut both = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            instance.raw_instance().get_physical_device_memory_properties2(device, &mut both);
        }
        instance.raw_instance().get_physical_device_memory_properties(device)
    };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let own = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, largest) = own.max_by_key(|(_, heap)| heap.size)?;
    let budget = (budget.heap_budget[index], budget.heap_usage[index]);
    // Some drivers have the extension and fill in nothing.
    Some(Heap { total: largest.size, budget: Some(budget).filter(|&(budget, _)| budget > 0) })
}

#[cfg(windows)]
#[allow(unsafe_code)]
fn directx_heap(adapter: &Adapter) -> Option<Heap> {
    // SAFETY: the handle is only asked about, and the adapter outlives its use.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    let raw = adapter.raw_adapter();
    // The default segment group is the local one, which on an integrated GPU is its share of RAM.
    let local = raw.query_video_memory_info(Default::default()).ok()?;
    // SAFETY: it only returns a description.
    let dedicated = unsafe { raw.GetDesc1() }.ok()?.DedicatedVideoMemory as u64;
    let heap = Heap {
        total: dedicated.max(local.Budget),
        budget: Some((local.Budget, local.CurrentUsage)),
    };
    (local.Budget > 0).then_some(heap)
}

/// Metal has no hard limit, but pages buffers out beyond its recommended working set.
#[cfg(target_os = "macos")]
fn metal_heap(adapter: &Adapter) -> Option<Heap> {
    use objc2_metal::{MTLCopyAllDevices, MTLDevice};

    // wgpu does not hand out an adapter's Metal device, but a process has only one for each GPU.
    let name = adapter.get_info().name;
    let devices = MTLCopyAllDevices();
    let mut each = (0..devices.count()).map(|index| devices.objectAtIndex(index));
    let device = each.find(|device| device.name().to_string() == name)?;
    let total = device.recommendedMaxWorkingSetSize();
    (total > 0).then(|| Heap { total, budget: Some((total, device.currentAllocatedSize() as u64)) })
}
