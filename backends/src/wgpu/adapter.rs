//! The search for GPUs, and the features and limits of each.

use strata_core::{Cost, DeviceInfo, DeviceKind, Error, Result};
use strata_shaders::{Card, Target, Tuning};
use wgpu::{Adapter, CooperativeScalarType, DeviceType, Features, Limits};

use super::vulkan;

const MATRIX_FEATURES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

/// The options for opening a [`super::WgpuDevice`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WgpuOptions {
    /// Use no optional feature, and only WebGPU's default limits. `STRATA_WGPU_PLAIN=1` sets it.
    pub plain: bool,
    /// Keep naga's bounds checks in the kernels, at a cost in speed.
    pub checked: bool,
    /// A lower limit on the size of a binding.
    pub max_binding_bytes: Option<usize>,
    /// The most estimated work in one submission. By default it follows the kind of device.
    pub submission_limit: Option<Cost>,
    /// The kernels' tile sizes and the like. By default they follow the kind of device.
    pub tuning: Option<Tuning>,
    /// The fastest way that experts may take to the GPU. `STRATA_WGPU_UPLOAD` sets it.
    pub upload: UploadPath,
}

/// A way for experts to reach the GPU. A device that lacks one takes the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UploadPath {
    /// A queue of its own reads them from pinned memory, while kernels run. Only on this path are
    /// all commands sent to Vulkan directly, which takes the host less time.
    CopyQueue,
    /// The queue that runs the kernels reads them from pinned memory.
    MainQueue,
    /// Nothing is pinned, and threads first copy them to a mapped buffer.
    Staged,
}

impl WgpuOptions {
    /// Returns the way that experts take to an adapter. An integrated GPU has no bus to cross, and
    /// pinning would take from the memory that its driver allows it.
    pub(super) fn upload_to(&self, adapter: &Adapter) -> UploadPath {
        let is_integrated = kind(&adapter.get_info()) == DeviceKind::Integrated;
        if self.plain || is_integrated { UploadPath::Staged } else { self.upload }
    }
}

impl Default for WgpuOptions {
    fn default() -> Self {
        let plain = std::env::var_os("STRATA_WGPU_PLAIN").is_some_and(|value| value == "1");
        let upload = match std::env::var("STRATA_WGPU_UPLOAD").as_deref() {
            Ok("staged") => UploadPath::Staged,
            Ok("main-queue") => UploadPath::MainQueue,
            Ok("copy-queue" | "") | Err(_) => UploadPath::CopyQueue,
            Ok(other) => {
                tracing::warn!(
                    "STRATA_WGPU_UPLOAD={other} is not copy-queue, main-queue or staged"
                );
                UploadPath::CopyQueue
            }
        };
        Self {
            plain,
            checked: false,
            max_binding_bytes: None,
            submission_limit: None,
            tuning: None,
            upload,
        }
    }
}

/// Returns a description of every adapter, best first.
pub fn adapters() -> Vec<DeviceInfo> {
    let options = WgpuOptions::default();
    let info = |adapter: &Adapter| {
        let (features, limits) = requested(adapter, &options);
        describe(adapter, &target(adapter, features, &limits, &options))
    };
    ranked().iter().map(info).collect()
}

/// Opens an adapter. If it can be driven through Vulkan directly, this also returns the family of
/// its copy queue.
pub(super) fn open(
    index: usize,
    options: &WgpuOptions,
) -> Result<(Adapter, wgpu::Device, wgpu::Queue, Option<u32>)> {
    let adapters = ranked();
    let Some(adapter) = adapters.get(index).cloned() else {
        return Err(Error::Unsupported(match adapters.len() {
            0 => "wgpu finds no GPU; install the card's Vulkan driver and loader".into(),
            count => format!("wgpu has no device {index}; it has {count}, numbered from 0"),
        }));
    };
    warn_of_old_compiler(&adapter);
    let (required_features, required_limits) = requested(&adapter, options);
    // SAFETY: the one experimental feature is cooperative matrices, which our own kernels use
    // within workgroup memory and at a size that the adapter lists.
    #[allow(unsafe_code)]
    let experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    let descriptor = wgpu::DeviceDescriptor {
        required_features,
        required_limits,
        experimental_features,
        memory_hints: super::memory::HINTS,
        ..Default::default()
    };
    if options.upload_to(&adapter) == UploadPath::CopyQueue
        && let Some((device, queue, family)) = vulkan::open(&adapter, &descriptor)
    {
        return Ok((adapter, device, queue, Some(family)));
    }
    let (device, queue) =
        pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| Error::Device {
            device: adapter.get_info().name,
            message: error.to_string(),
        })?;
    Ok((adapter, device, queue, None))
}

/// Tells the user if DirectX 12 lacks DXC. wgpu then takes FXC, which knows no subgroups.
fn warn_of_old_compiler(adapter: &Adapter) {
    static WARNING: std::sync::Once = std::sync::Once::new();
    let is_directx = adapter.get_info().backend == wgpu::Backend::Dx12;
    if is_directx && !adapter.features().contains(Features::SUBGROUP) {
        WARNING.call_once(|| {
            tracing::warn!(
                "DirectX 12 offers no subgroups, so kernels will be slow; put dxcompiler.dll \
                 (DirectXShaderCompiler 1.8.2502 or later) beside this program or on the PATH"
            );
        });
    }
}

/// Returns the adapters with discrete GPUs first, and Vulkan first within each kind.
fn ranked() -> Vec<Adapter> {
    // Making an instance loads every driver, which takes a good part of a second.
    static INSTANCE: std::sync::LazyLock<wgpu::Instance> = std::sync::LazyLock::new(|| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.flags = wgpu::InstanceFlags::empty();
        wgpu::Instance::new(descriptor.with_env())
    });
    let mut adapters = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| {
        let info = adapter.get_info();
        let kinds = [DeviceKind::Discrete, DeviceKind::Integrated, DeviceKind::Software];
        (
            kinds.iter().position(|&other| other == kind(&info)),
            info.backend != wgpu::Backend::Vulkan,
        )
    });
    adapters
}

/// Returns the features and limits to request of an adapter.
fn requested(adapter: &Adapter, options: &WgpuOptions) -> (Features, Limits) {
    match options.plain {
        true => (Features::empty(), Limits::default()),
        false => (adapter.features() & MATRIX_FEATURES, adapter.limits()),
    }
}

/// Returns what kernels may rely on, on a device with these features and limits.
pub(super) fn target(
    adapter: &Adapter,
    features: Features,
    limits: &Limits,
    options: &WgpuOptions,
) -> Target {
    let info = adapter.get_info();
    let matrices = adapter.cooperative_matrix_properties().into_iter().filter(|shape| {
        let types = (shape.ab_type, shape.cr_type);
        features.contains(MATRIX_FEATURES)
            && types == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            && [[8; 3], [16; 3]].contains(&[shape.m_size, shape.n_size, shape.k_size])
    });
    let threads =
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    let binding = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
    let binding = (binding.min(u32::MAX.into()) as usize)
        .min(options.max_binding_bytes.unwrap_or(usize::MAX));
    Target {
        subgroup: match features.contains(Features::SUBGROUP) {
            true => subgroup_range(&info),
            false => [1, 1],
        },
        matrices: matrices.map(|shape| shape.m_size as usize).max(),
        warpgroups: false,
        max_threads: 1 << threads.clamp(256, 1024).ilog2(),
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        max_bindings: limits.max_storage_buffers_per_shader_stage.min(24) as usize,
        max_binding_bytes: binding / 16 * 16,
        tuning: options.tuning.clone().unwrap_or_else(|| match kind(&info) {
            DeviceKind::Software => Tuning::small(),
            _ => Tuning {
                cores: super::cores::count(adapter),
                ..nearest_card(&info, features).tuning()
            },
        }),
    }
}

/// Returns the least and the most threads in a subgroup. On Metal wgpu reports 4 to 64 for every
/// GPU, but Apple's own always have 32.
fn subgroup_range(info: &wgpu::AdapterInfo) -> [usize; 2] {
    match info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple M") {
        true => [32; 2],
        false => [info.subgroup_min_size as usize, info.subgroup_max_size as usize],
    }
}

pub(super) fn describe(adapter: &Adapter, target: &Target) -> DeviceInfo {
    let info = adapter.get_info();
    let subgroups = match target.subgroup {
        [1, 1] => None,
        [least, most] if least == most => Some(format!("subgroups of {least}")),
        [least, most] => Some(format!("subgroups of {least} to {most}")),
    };
    let matrices = target.matrices.map(|size| format!("{size}x{size} matrices"));
    DeviceInfo {
        backend: "wgpu",
        driver: format!("{:?}, {} {}", info.backend, info.driver, info.driver_info),
        kind: kind(&info),
        name: info.name,
        features: subgroups.into_iter().chain(matrices).collect(),
        memory: super::memory::heap(adapter).map(|heap| heap.total),
        max_buffer: target.max_binding_bytes,
    }
}

/// Returns the generation whose tile sizes suit an adapter best.
fn nearest_card(info: &wgpu::AdapterInfo, features: Features) -> Card {
    const AMD: u32 = 0x1002;
    const INTEL: u32 = 0x8086;
    match info.vendor {
        AMD if features.contains(MATRIX_FEATURES) => Card::Gfx1100,
        AMD => Card::Gfx1030,
        INTEL => Card::A770,
        _ if info.backend == wgpu::Backend::Metal => Card::Metal,
        _ => Card::Sm86,
    }
}

fn kind(info: &wgpu::AdapterInfo) -> DeviceKind {
    match info.device_type {
        DeviceType::DiscreteGpu => DeviceKind::Discrete,
        DeviceType::Cpu => DeviceKind::Software,
        _ => DeviceKind::Integrated,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_apples_own_gpus_have_subgroups_of_32_on_metal() {
        let range = |name: &str| {
            subgroup_range(&wgpu::AdapterInfo {
                name: name.into(),
                subgroup_min_size: 4,
                subgroup_max_size: 64,
                ..wgpu::AdapterInfo::new(DeviceType::IntegratedGpu, wgpu::Backend::Metal)
            })
        };
        assert_eq!(["Apple M2 Max", "AMD Radeon Pro 5500M"].map(range), [[32, 32], [4, 64]]);
    }
}
