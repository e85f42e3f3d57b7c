//! The GPUs that the drivers list, and their properties.

use std::ptr;

use strata_core::{DeviceInfo, DeviceKind, Result};
use strata_shaders::{Target, Tuning};

use super::api::{
    Api, ComputeProperties, DeviceProperties, DriverProperties, IpVersion, MemoryProperties,
    QueueGroupProperties, UsableMemory, ZeFields, ZeHandle, ZeResult, text,
};
use super::generation::IntelGeneration;
use crate::Backend;

const GPU_DRIVERS_ONLY: u32 = 1;
const INTEL: u32 = 0x8086;
const GPU: u32 = 1;
const CPU: u32 = 2;
const INTEGRATED: u32 = 1;
const COMPUTES: u32 = 1;
const COPIES: u32 = 2;

/// A GPU that a driver lists, with its handles and properties. It need not be open.
pub(super) struct PhysicalDevice {
    pub api: &'static Api,
    pub driver: ZeHandle,
    pub device: ZeHandle,
    pub info: DeviceInfo,
    /// The architecture, release and revision, as ocloc takes them.
    pub version: [u32; 3],
    pub generation: IntelGeneration,
    pub target: Target,
    /// The queue group of the compute engines.
    pub compute_group: u32,
    /// The queue group of the copy engines, if the GPU has any.
    pub copy_group: Option<u32>,
}

/// Returns Intel's GPUs with the discrete ones first. It is an error if there are none.
pub(super) fn physical_devices() -> Result<Vec<PhysicalDevice>> {
    let api = Api::get()?;
    // SAFETY: it takes only flags.
    let started = ask(unsafe { (api.init)(GPU_DRIVERS_ONLY) });
    // SAFETY, of both: `listed` gives room for `count` handles.
    let drivers = started
        .and_then(|()| listed(ZeHandle::default, |count, to| unsafe { (api.drivers)(count, to) }));
    let mut physical_devices = Vec::new();
    for driver in drivers.unwrap_or_default() {
        let all =
            listed(ZeHandle::default, |count, to| unsafe { (api.devices)(driver, count, to) });
        physical_devices.extend(
            all.into_iter().flatten().filter_map(|x| PhysicalDevice::describe(api, driver, x)),
        );
    }
    physical_devices.sort_by_key(|physical| physical.info.kind as u8);
    if physical_devices.is_empty() {
        return Err(Backend::LevelZero.unavailable(
            "the loader finds no Intel GPU; install the GPU driver (libze-intel-gpu1, or \
             intel-compute-runtime), and check that this user may open /dev/dri/renderD*",
        ));
    }
    Ok(physical_devices)
}

impl PhysicalDevice {
    /// Reads a device's properties. Returns `None` if it is not Intel's, or does not answer.
    fn describe(api: &'static Api, driver: ZeHandle, device: ZeHandle) -> Option<Self> {
        let mut own = DeviceProperties::blank().tagged();
        let mut ip = IpVersion::blank().tagged();
        own.next = ptr::from_mut(&mut ip).cast();
        let mut compute = ComputeProperties::blank().tagged();
        let mut software = DriverProperties::blank().tagged();
        // SAFETY: each call fills structures of the type and number that it is given.
        let (memories, groups) = unsafe {
            ask((api.driver_properties)(driver, &mut software))?;
            ask((api.device_properties)(device, &mut own))?;
            ask((api.compute_properties)(device, &mut compute))?;
            let memory = || MemoryProperties::blank().tagged();
            let group = || QueueGroupProperties::blank().tagged();
            (
                listed(memory, |count, to| (api.memories)(device, count, to))?,
                listed(group, |count, to| (api.queue_groups)(device, count, to))?,
            )
        };
        let own = own.fields;
        let compute = compute.fields;
        let ip = ip.fields.version;
        let kind = match (own.vendor, own.kind) {
            (INTEL, GPU) if own.flags & INTEGRATED != 0 => DeviceKind::Integrated,
            (INTEL, GPU) => DeviceKind::Discrete,
            (INTEL, CPU) => DeviceKind::Software,
            _ => return None,
        };
        let version = [ip >> 22, ip >> 14 & 0xff, ip & 0x3f];
        let subgroups = compute.subgroups.get(..compute.subgroup_count as usize)?;
        let generation = IntelGeneration::of([version[0], version[1]], subgroups)?;
        let target = limited(generation.target(), kind, &own, &compute);
        let group = |mask, flags| groups.iter().position(|x| x.fields.flags & mask == flags);
        let total = memories.iter().map(|memory| memory.fields.bytes).max();
        let release = software.fields.version;
        let mut features = vec![format!("subgroups of {}", target.subgroup[0])];
        features.extend(target.matrices.map(|size| format!("{size}x{size} matrices")));
        let info = DeviceInfo {
            backend: Backend::LevelZero.name(),
            name: text(&own.name),
            driver: format!("{}.{}.{}", release >> 24, release >> 16 & 0xff, release & 0xffff),
            kind,
            features,
            memory: total.filter(|&bytes| bytes > 0),
            max_buffer: target.max_binding_bytes,
        };
        let compute_group = group(COMPUTES, COMPUTES)? as u32;
        let copy_group = group(COMPUTES | COPIES, COPIES).map(|group| group as u32);
        Some(Self {
            api,
            driver,
            device,
            info,
            version,
            generation,
            target,
            compute_group,
            copy_group,
        })
    }

    /// Returns the free bytes, or `None` on a driver before 26.18, which ignores the query.
    pub fn free_memory(&self) -> Option<u64> {
        let mut usable = UsableMemory { bytes: u64::MAX }.tagged();
        let mut properties = DeviceProperties::blank().tagged();
        properties.next = ptr::from_mut(&mut usable).cast();
        // SAFETY: both structures are of the type that their tags name.
        ask(unsafe { (self.api.device_properties)(self.device, &mut properties) })?;
        Some(usable.fields.bytes).filter(|&bytes| bytes != u64::MAX)
    }
}

/// Returns `target` with its limits lowered to those of one device.
fn limited(
    mut target: Target,
    kind: DeviceKind,
    own: &DeviceProperties,
    compute: &ComputeProperties,
) -> Target {
    target.max_threads = target.max_threads.min(compute.max_threads as usize);
    target.workgroup_bytes = target.workgroup_bytes.min(compute.local_bytes as usize);
    target.max_binding_bytes = target.max_binding_bytes.min(own.max_allocation as usize / 16 * 16);
    if kind == DeviceKind::Software {
        target.tuning = Tuning::small();
    }
    target
}

fn ask(status: ZeResult) -> Option<()> {
    (status == 0).then_some(())
}

/// Returns a list from a function that is called once for the count, and again for the items.
fn listed<T>(blank: impl Fn() -> T, call: impl Fn(*mut u32, *mut T) -> ZeResult) -> Option<Vec<T>> {
    let mut count = 0;
    ask(call(&mut count, ptr::null_mut()))?;
    let mut items = Vec::from_iter((0..count).map(|_| blank()));
    ask(call(&mut count, items.as_mut_ptr()))?;
    items.truncate(count as usize);
    Some(items)
}
