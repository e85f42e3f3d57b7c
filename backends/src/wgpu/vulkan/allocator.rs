//! Buffers that wgpu cannot allocate: pinned ones, and ones that two queues share.

#![allow(unsafe_code)]

use std::sync::Arc;

use ash::ext::external_memory_host;
use ash::vk::{self, MemoryPropertyFlags as Flags};
use memmap2::MmapMut;
use parking_lot::Mutex;
use strata_core::Storage;
use wgpu::BufferUsages;
use wgpu::hal::api::Vulkan;

use super::VulkanApi;

const HUGE_PAGE: usize = 2 << 20;
/// Pinning leaves this much of the driver's heap in RAM for other uses, or an eighth of a small one.
const HEAP_RESERVE: u64 = 2 << 30;
/// The largest buffer that drivers take, some of which allow larger allocations.
const MAX_BUFFER: u64 = (4 << 30) - HUGE_PAGE as u64;
const COHERENT: Flags =
    Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());
const HOST_POINTER: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// The pinned bytes and allocations of all GPUs, since amdgpu has one limit for all of them.
static PINNED: Mutex<(u64, u32)> = Mutex::new((0, 0));

/// The allocator of one device.
pub struct Allocator {
    device: wgpu::Device,
    raw: Arc<ash::Device>,
    /// The queue families that use the buffers.
    families: Vec<u32>,
    memory: vk::PhysicalDeviceMemoryProperties,
    max_bytes: u64,
    max_allocations: u32,
    /// The extension that pins our own pages, and the alignment that it needs.
    import: Option<(external_memory_host::Device, usize)>,
}

/// A buffer with an allocation of its own, which wgpu can use too.
#[derive(Clone)]
pub struct VulkanBuffer {
    allocation: Arc<Allocation>,
    /// This keeps the device open, so it is dropped last.
    buffer: wgpu::Buffer,
}

/// A buffer and its memory. wgpu holds a reference while its own work uses them.
struct Allocation {
    device: Arc<ash::Device>,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    /// The pages that were imported, which are unmapped after the memory is freed.
    pages: Option<MmapMut>,
    /// The bytes that it counts in [`PINNED`].
    pinned: Option<u64>,
}

/// The host's view of a pinned buffer, which nothing writes any more.
struct PinnedBytes {
    address: usize,
    len: usize,
    _buffer: VulkanBuffer,
}

impl Allocator {
    /// Returns `None` unless the device is of Vulkan 1.1 or later.
    pub fn new(device: &wgpu::Device, api: Option<&VulkanApi>) -> Option<Self> {
        // SAFETY: nothing of wgpu's is destroyed, and `self.device` keeps the handles valid.
        let hal = unsafe { device.as_hal::<Vulkan>() }?;
        let instance = hal.shared_instance().raw_instance();
        let gpu = hal.raw_physical_device();
        // SAFETY: the GPU is of this instance.
        let properties = unsafe { instance.get_physical_device_properties(gpu) };
        let version = properties.api_version.min(hal.shared_instance().instance_api_version());
        if version < vk::API_VERSION_1_1 {
            return None;
        }
        let can_import = hal.enabled_device_extensions().contains(&external_memory_host::NAME);
        let mut sizes = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut sizes);
        if can_import {
            all = all.push_next(&mut host);
        }
        // SAFETY: the GPU has the version and the extension asked about.
        let memory = unsafe {
            instance.get_physical_device_properties2(gpu, &mut all);
            instance.get_physical_device_memory_properties(gpu)
        };
        let mut families = vec![hal.queue_family_index()];
        families.extend(api.map(VulkanApi::copy_family));
        families.dedup();
        let alignment = (host.min_imported_host_pointer_alignment as usize).max(4096);
        let functions = || external_memory_host::Device::new(instance, hal.raw_device());
        Some(Self {
            device: device.clone(),
            raw: Arc::new(hal.raw_device().clone()),
            families,
            memory,
            max_bytes: sizes.max_memory_allocation_size.min(MAX_BUFFER),
            max_allocations: properties.limits.max_memory_allocation_count,
            import: can_import.then(|| (functions(), alignment)),
        })
    }

    pub fn owns(&self, buffer: &VulkanBuffer) -> bool {
        buffer.allocation.device.handle() == self.raw.handle()
    }

    /// Allocates a storage buffer in the device's memory, which the caller must clear.
    pub fn on_device(&self, bytes: usize) -> Option<VulkanBuffer> {
        let len = bytes.max(1).checked_next_multiple_of(16)?;
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::TRANSFER_DST;
        let (mut allocation, needs) = self.create(len, usage, false)?;
        let kind = self.memory_type(needs.memory_type_bits, Flags::DEVICE_LOCAL)?;
        allocation.bind(vk::MemoryAllocateInfo::default().allocation_size(needs.size), kind)?;
        Some(self.share(allocation, len, BufferUsages::STORAGE | BufferUsages::COPY_DST))
    }

    /// Allocates a storage buffer of zeros in pinned memory. Returns `None` if the driver has no
    /// room.
    pub fn in_ram(&self, bytes: usize) -> Option<VulkanBuffer> {
        let len = bytes.max(1).checked_next_multiple_of(16)?;
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        let (allocation, _) = self.map(len, usage, &|bytes| bytes.fill(0))?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        Some(self.share(allocation, len, usage))
    }

    /// Allocates pinned memory that the CPU caches, and has `fill` write its bytes. Returns `None`
    /// if the driver has no room.
    pub fn pin(
        &self,
        bytes: usize,
        fill: &dyn Fn(&mut [u8]),
    ) -> Option<(VulkanBuffer, Arc<dyn Storage>)> {
        let map = || self.map(bytes, vk::BufferUsageFlags::TRANSFER_SRC, fill);
        let (allocation, address) = self.import(bytes, fill).or_else(map)?;
        let buffer = self.share(allocation, bytes, BufferUsages::COPY_SRC);
        let storage = PinnedBytes { address, len: bytes, _buffer: buffer.clone() };
        Some((buffer, Arc::new(storage) as _))
    }

    /// Pins pages of our own, and returns their address too. They can be huge pages, which the CPU
    /// reads faster.
    fn import(&self, bytes: usize, fill: &dyn Fn(&mut [u8])) -> Option<(Allocation, usize)> {
        let (functions, least) = self.import.as_ref()?;
        let alignment = if bytes > HUGE_PAGE { HUGE_PAGE.max(*least) } else { *least };
        let len = bytes.next_multiple_of(alignment);
        let (mut allocation, needs) = self.create(len, vk::BufferUsageFlags::TRANSFER_SRC, true)?;
        let pages = allocation.pages.insert(MmapMut::map_anon(len + alignment).ok()?);
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        let start = pages.as_ptr().addr().next_multiple_of(alignment) - pages.as_ptr().addr();
        fill(&mut pages[start..start + bytes]);
        let pointer = pages[start..].as_mut_ptr();

        let mut host = vk::MemoryHostPointerPropertiesEXT::default();
        let ask = functions.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the extension is enabled, and the pointer is to mapped pages and aligned for it.
        unsafe { ask(self.raw.handle(), HOST_POINTER, pointer.cast(), &mut host) }.result().ok()?;
        let kinds = needs.memory_type_bits & host.memory_type_bits;
        let cached = self.memory_type(kinds, COHERENT | Flags::HOST_CACHED);
        let kind = cached.or_else(|| self.memory_type(kinds, COHERENT))?;
        (needs.size <= len as u64).then_some(())?;
        self.reserve(&mut allocation, len as u64, kind)?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(HOST_POINTER)
            .host_pointer(pointer.cast());
        let info = vk::MemoryAllocateInfo::default().allocation_size(len as u64);
        allocation.bind(info.push_next(&mut import), kind)?;
        Some((allocation, pointer.expose_provenance()))
    }

    /// Allocates the driver's own pinned memory, and returns its address too.
    fn map(
        &self,
        bytes: usize,
        usage: vk::BufferUsageFlags,
        fill: &dyn Fn(&mut [u8]),
    ) -> Option<(Allocation, usize)> {
        let (mut allocation, needs) = self.create(bytes, usage, false)?;
        let kind = self.memory_type(needs.memory_type_bits, COHERENT | Flags::HOST_CACHED)?;
        self.reserve(&mut allocation, needs.size, kind)?;
        allocation.bind(vk::MemoryAllocateInfo::default().allocation_size(needs.size), kind)?;
        // SAFETY: the memory is visible to the host, has at least `bytes`, and has no other user.
        // It stays mapped until it is freed.
        let mapped = unsafe {
            let flags = vk::MemoryMapFlags::empty();
            let pointer = self.raw.map_memory(allocation.memory, 0, vk::WHOLE_SIZE, flags).ok()?;
            std::slice::from_raw_parts_mut(pointer.cast::<u8>(), bytes)
        };
        fill(mapped);
        Some((allocation, mapped.as_ptr().expose_provenance()))
    }

    /// Creates a buffer with no memory yet, which every queue may use with no change of owner.
    fn create(
        &self,
        len: usize,
        usage: vk::BufferUsageFlags,
        is_imported: bool,
    ) -> Option<(Allocation, vk::MemoryRequirements)> {
        (1..=self.max_bytes).contains(&(len as u64)).then_some(())?;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_POINTER);
        let mut info = vk::BufferCreateInfo::default().size(len as u64).usage(usage);
        if self.families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT);
            info = info.queue_family_indices(&self.families);
        }
        if is_imported {
            info = info.push_next(&mut external);
        }
        // SAFETY: the size is within the device's limit, and the families are distinct.
        let buffer = unsafe { self.raw.create_buffer(&info, None) }.ok()?;
        // SAFETY: the buffer is of this device.
        let needs = unsafe { self.raw.get_buffer_memory_requirements(buffer) };
        let device = self.raw.clone();
        let memory = vk::DeviceMemory::null();
        Some((Allocation { device, buffer, memory, pages: None, pinned: None }, needs))
    }

    /// Returns the first of `kinds` that has `flags`. Vulkan lists the plainest types first.
    fn memory_type(&self, kinds: u32, flags: Flags) -> Option<u32> {
        let mut all = (0_u32..).zip(self.memory.memory_types_as_slice());
        let found = all.find(|(i, x)| (kinds >> *i) & 1 == 1 && x.property_flags.contains(flags));
        found.map(|(index, _)| index)
    }

    /// Counts pinned bytes, if their heap has room. A driver may grant more than the heap holds,
    /// and then fail a submission.
    fn reserve(&self, allocation: &mut Allocation, bytes: u64, kind: u32) -> Option<()> {
        let heap = self.memory.memory_types[kind as usize].heap_index;
        let heap = self.memory.memory_heaps[heap as usize].size;
        let (total, count) = &mut *PINNED.lock();
        let fits = *total + bytes <= heap - HEAP_RESERVE.min(heap / 8);
        (fits && *count < self.max_allocations / 4).then(|| {
            *total += bytes;
            *count += 1;
            allocation.pinned = Some(bytes);
        })
    }

    /// Hands a buffer to wgpu, which takes it as initialized and so never clears it.
    fn share(&self, allocation: Allocation, len: usize, usage: BufferUsages) -> VulkanBuffer {
        let allocation = Arc::new(allocation);
        let held = allocation.clone();
        let size = len as u64;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        // SAFETY: the buffer is of this device, with that usage and at least that size, which is
        // not 0. `held` keeps it until wgpu is done. It is filled or cleared before any read.
        let buffer = unsafe {
            let release = Box::new(move || drop(held));
            let hal =
                wgpu::hal::vulkan::Buffer::from_raw_externally_owned(allocation.buffer, release);
            self.device.create_buffer_from_hal::<Vulkan>(hal, &descriptor)
        };
        VulkanBuffer { allocation, buffer }
    }
}

impl VulkanBuffer {
    pub fn wgpu(&self) -> &wgpu::Buffer {
        &self.buffer
    }
}

impl Allocation {
    /// Allocates the buffer's memory, of the type at index `kind`.
    fn bind(&mut self, info: vk::MemoryAllocateInfo, kind: u32) -> Option<()> {
        // SAFETY: the size and the type meet the buffer's requirements, and imported pages are in
        // `self.pages`.
        unsafe {
            self.memory = self.device.allocate_memory(&info.memory_type_index(kind), None).ok()?;
            self.device.bind_buffer_memory(self.buffer, self.memory, 0).ok()
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: both queues hold a reference until their work has ended, and every holder keeps
        // the device open. Freeing null memory does nothing.
        unsafe {
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
        }
        if let Some(bytes) = self.pinned {
            let (total, count) = &mut *PINNED.lock();
            *total -= bytes;
            *count -= 1;
        }
    }
}

impl Storage for PinnedBytes {
    fn bytes(&self) -> &[u8] {
        let pointer = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the buffer keeps these bytes mapped, and the device only reads them.
        unsafe { std::slice::from_raw_parts(pointer, self.len) }
    }
}
