//! The backends for NVIDIA GPUs through CUDA, and for AMD GPUs through HIP.
//!
//! The two drivers nearly match, so this is one implementation over a table of functions that
//! either fills (`driver`). A [`Vendor`] says which, and [`CudaHipDevice`] is the device.
//!
//! A kernel is the shared WGSL, printed as C++ for a [`GpuArchitecture`]. [`Compiler`] builds it
//! with NVRTC or hiprtc on the user's machine, and `launch` loads and launches it. A recording is a
//! CUDA or HIP graph. `gpu` owns the streams, and `memory` connects them to the shared transfers in
//! `crate::native`.

#![allow(unsafe_code)]

mod architecture;
mod comgr;
mod compiler;
mod driver;
mod gpu;
mod launch;
mod library;
mod memory;
mod options;
mod peer;
mod prefetch;
mod second_queue;
mod vendor;

use std::sync::Arc;
use std::time::Duration;

use strata_core::offload::Bus;
use strata_core::task::{Access, Task};
use strata_core::{
    Buffer, Device, DeviceInfo, DeviceKind, DriverLimits, Error, Handle, Kernel, Kernels, Launch,
    MemoryInfo, Readback, Recording, Result, Tensor,
};
use strata_shaders::{Binding, Dispatch, KernelPlan, Shader, Shaders};
pub use strata_shaders::{Target, Tuning};

pub use self::architecture::GpuArchitecture;
pub use self::compiler::Compiler;
use self::driver::{Address, Driver, DriverHandle, GpuProperties};
use self::gpu::CudaHipGpu;
use self::launch::{CapturedGraph, CudaHipModule};
pub use self::options::CudaHipOptions;
use self::prefetch::Prefetch;
use self::second_queue::{LaunchGroup, TunableKernels};
pub use self::vendor::Vendor;
use crate::common::{self, CodebookBuffer, OnceMap};
use crate::native::{self, RepackFn, StagingPool, WeightUploader};

/// Returns a vendor's GPUs with the discrete ones first, or an error that says why there are none.
/// The list includes those that [`CudaHipDevice::open`] would refuse.
pub fn devices(vendor: Vendor, options: &CudaHipOptions) -> Result<Vec<DeviceInfo>> {
    let driver = Driver::load(vendor, options.root.as_deref())?;
    Ok(driver.gpus()?.iter().map(|properties| describe(&driver, properties)).collect())
}

fn describe(driver: &Driver, properties: &GpuProperties) -> DeviceInfo {
    let target = GpuArchitecture::parse(&properties.architecture).map(|known| known.target());
    let target = target.unwrap_or_default();
    let subgroups =
        (target.subgroup[0] > 1).then(|| format!("subgroups of {}", target.subgroup[0]));
    let matrices = target.matrices.map(|size| format!("{size}x{size} matrices"));
    let runtime = if driver.vendor == Vendor::Amd { "ROCm" } else { "CUDA" };
    DeviceInfo {
        backend: driver.vendor.backend().name(),
        name: properties.name.clone(),
        driver: format!("{runtime} {}.{}", driver.version[0], driver.version[1]),
        kind: if properties.is_integrated { DeviceKind::Integrated } else { DeviceKind::Discrete },
        features: [properties.architecture.clone()]
            .into_iter()
            .chain(subgroups)
            .chain(matrices)
            .collect(),
        // An APU reports its reserved part of the host's memory, or all of it.
        memory: (!properties.is_integrated).then_some(properties.memory),
        max_buffer: target.max_binding_bytes,
    }
}

/// The most that is counted as the driver's context. A context grows with the GPU, and takes a
/// little less than this on an H100.
const MAX_CONTEXT: u64 = 560 << 20;

/// A shader, and those of its bindings that are weights.
type ModuleKey = (Arc<Shader>, Vec<u32>);

/// A dispatch's kernel, and what it may prefetch when it overlaps another.
struct LoadedDispatch {
    module: Arc<CudaHipModule>,
    prefetch: Prefetch,
}

/// Whether a kernel may start before the one ahead of it has ended, and what it does meanwhile.
#[derive(Clone, Copy)]
enum Overlap {
    None,
    Start,
    Prefetch,
}

/// One GPU, reached through CUDA or HIP.
pub struct CudaHipDevice {
    info: DeviceInfo,
    limits: DriverLimits,
    gpu: Arc<CudaHipGpu>,
    kernels: TunableKernels,
    codebooks: CodebookBuffer,
    modules: Arc<CudaHipModules>,
    staging_pool: Arc<StagingPool<CudaHipGpu>>,
    weights: WeightUploader<CudaHipGpu>,
}

/// The kernels of one GPU, each compiled and loaded once.
struct CudaHipModules {
    gpu: Arc<CudaHipGpu>,
    architecture: GpuArchitecture,
    compiler: Compiler,
    loaded: OnceMap<ModuleKey, Arc<CudaHipModule>>,
}

impl CudaHipModules {
    fn get(&self, dispatch: &Dispatch, weights: Vec<u32>) -> Result<Arc<CudaHipModule>> {
        self.loaded.get_or_init((dispatch.shader.clone(), weights.clone()), || {
            let dialect = self.architecture.vendor().dialect();
            let source = strata_shaders::print(&dispatch.shader, &weights, dialect)?;
            CudaHipModule::load(
                &self.gpu,
                &source,
                &self.compiler.compile(&source, &self.architecture)?,
            )
        })
    }

    fn repack(&self, dispatch: &Dispatch) -> Result<RepackFn> {
        let module = self.get(dispatch, Vec::new())?;
        let stream = self.gpu.stream;
        Ok(Arc::new(move |dispatch, buffers| module.launch(dispatch, buffers, stream, None)))
    }
}

impl CudaHipDevice {
    /// Opens the GPU at that index in [`devices`].
    pub fn open(vendor: Vendor, index: usize, options: &CudaHipOptions) -> Result<Self> {
        let driver = Driver::load(vendor, options.root.as_deref())?;
        let gpus = driver.gpus()?;
        let missing =
            || vendor.unavailable(format!("it has no device {index}, only {}", gpus.len()));
        let properties = gpus.get(index).ok_or_else(missing)?;
        let architecture = GpuArchitecture::parse(&properties.architecture)?;
        architecture.check_runtime(driver.version, options.root.as_deref())?;
        let compiler = Compiler::for_runtime(vendor, driver.version, options)?;
        let mut target = architecture.target();
        target.tuning =
            options.tuning.clone().unwrap_or(Tuning { cores: properties.cores, ..target.tuning });
        let info = describe(&driver, properties);
        let limits = DriverLimits {
            submission: common::submission_limit(info.kind, &target)
                .filter(|_| properties.has_timeout),
            // Those of HIP have not run on a GPU.
            has_safe_peer_copies: vendor == Vendor::Nvidia,
        };
        let gpu = CudaHipGpu::open(driver, properties.id, info.to_string())?;
        let modules =
            CudaHipModules { gpu: gpu.clone(), architecture, compiler, loaded: OnceMap::new() };
        let modules = Arc::new(modules);
        let staging_pool = StagingPool::new(&gpu, info.max_buffer);
        let shared = modules.clone();
        let weights = WeightUploader::new(&gpu, &staging_pool, &target, move |x| shared.repack(x));
        Ok(Self {
            info,
            limits,
            gpu,
            kernels: TunableKernels::new(Shaders::new(target)),
            modules,
            staging_pool,
            weights,
            codebooks: CodebookBuffer::default(),
        })
    }

    /// Compiles a kernel from any WGSL that the printer covers. `is_weight` says which of a
    /// launch's buffers no kernel writes.
    ///
    /// # Safety
    /// Only [`KernelPlan::needs`] is checked: each shader must stay within the buffers of its
    /// launch.
    pub unsafe fn compile_plan(
        &self,
        plan: KernelPlan,
        is_weight: impl Fn(usize) -> bool,
    ) -> Result<Kernel> {
        self.build(plan, is_weight, |_| Prefetch::default())
    }

    fn build(
        &self,
        plan: KernelPlan,
        is_weight: impl Fn(usize) -> bool,
        prefetch: impl Fn(&Dispatch) -> Prefetch,
    ) -> Result<Kernel> {
        self.codebooks.load_for(self, &plan)?;
        common::build_kernel(plan, &self.modules.compiler.identity, |dispatch| {
            let bindings = (0..).zip(&dispatch.bindings);
            let weights =
                bindings.filter(|(_, x)| x.buffer == Binding::CODEBOOKS || is_weight(x.buffer));
            let module = self.modules.get(dispatch, weights.map(|(index, _)| index).collect())?;
            Ok(LoadedDispatch { module, prefetch: prefetch(dispatch) })
        })
    }

    /// Checks launches and puts them on a stream. The first has its `overlap` only if it
    /// `follows_kernel`, and so waits for nothing else.
    fn issue(
        &self,
        launches: &[Launch],
        stream: DriverHandle,
        overlap: Overlap,
        follows_kernel: bool,
    ) -> Result<()> {
        let mut next = if follows_kernel { overlap } else { Overlap::None };
        for launch in launches {
            let dispatches = common::checked_dispatches::<LoadedDispatch, _>(
                launch,
                native::slabs::<CudaHipGpu>,
            )?;
            for (dispatch, LoadedDispatch { module, prefetch }) in dispatches {
                let buffers =
                    native::binding_addresses(&self.gpu, &self.codebooks, launch, dispatch)?;
                let prefetched = match std::mem::replace(&mut next, overlap) {
                    Overlap::None => None,
                    Overlap::Start => Some(&[][..]),
                    Overlap::Prefetch => Some(&prefetch.bytes[..]),
                };
                module.launch(dispatch, &buffers, stream, prefetched)?;
            }
        }
        Ok(())
    }

    fn capture(&self, launches: &[Launch]) -> Result<CapturedGraph> {
        let dispatches = launches.iter().map(common::dispatches::<LoadedDispatch>);
        let dispatches = dispatches.collect::<Result<Vec<_>>>()?.into_iter().flatten();
        let overlap = match self.modules.architecture.overlaps_kernels() {
            false => Overlap::None,
            true if prefetch::pays(&Vec::from_iter(dispatches.map(|(_, x)| &x.prefetch))) => {
                Overlap::Prefetch
            }
            true => Overlap::Start,
        };
        let issue = |[first, second]: [DriverHandle; 2]| {
            let mut follows_kernel = false;
            for LaunchGroup { side, main } in self.kernels.groups(launches)? {
                if !side.is_empty() {
                    self.gpu.stream_wait(first, second)?;
                    self.issue(side, second, overlap, false)?;
                }
                self.issue(main, first, overlap, follows_kernel)?;
                if !side.is_empty() {
                    self.gpu.stream_wait(second, first)?;
                }
                follows_kernel = side.is_empty();
            }
            Ok(())
        };
        CapturedGraph::capture(&self.gpu, launches, issue)
    }

    fn address_of(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Address> {
        native::address_of(&self.gpu, buffer, offset, len)
    }
}

impl Device for CudaHipDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: it writes two sizes.
        let asked = self.gpu.call("asking", |f| unsafe { (f.free_memory)(&mut free, &mut total) });
        let is_true = asked.is_ok() && self.info.memory.is_some();
        // No call tells our context from the memory of other programs, so this may count too much.
        let context = if is_true { total.saturating_sub(free) as u64 } else { 0 }.min(MAX_CONTEXT);
        let free = is_true.then_some(free as u64);
        MemoryInfo {
            free,
            context,
            working: 32 << 20,
            page: 2 << 20,
            per_launch: 4 << 10,
            is_remote: false,
            can_bind_ram: true,
        }
    }

    fn driver_limits(&self) -> DriverLimits {
        self.limits
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(&self.kernels)
    }

    fn bus(&self) -> Option<&dyn Bus> {
        Some(&self.weights)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        if bytes > self.info.max_buffer {
            let most = self.info.max_buffer;
            let message = format!("{} binds at most {most} bytes, not {bytes}", self.info);
            return Err(Error::Unsupported(message));
        }
        native::allocate(&self.gpu, bytes)
    }

    fn allocate_in_ram(&self, bytes: usize) -> Result<Buffer> {
        native::allocate_in_ram(&self.gpu, bytes)
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        self.weights.load(weight)
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.staging_pool.write(self.address_of(to, offset, bytes.len())?, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        let peer = native::owner(from).filter(|peer| !Arc::ptr_eq(peer, &self.gpu));
        if let Some(peer) = peer.filter(|peer| self.gpu.reaches(peer)) {
            return self.gpu.copy_from_peer(peer, [from, to], len);
        }
        let from = self.address_of(from, 0, len)?;
        let to = self.address_of(to, 0, len)?;
        // SAFETY: both have that many bytes.
        self.gpu.call("copying", |f| unsafe { (f.copy)(to, from, len, self.gpu.stream) })
    }

    fn reaches(&self, foreign: &Buffer) -> bool {
        native::owner::<CudaHipGpu>(foreign).is_some_and(|peer| self.gpu.reaches(peer))
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        self.read_parts(&[(from, offset, len)])
    }

    fn read_parts(&self, parts: &[(&Buffer, usize, usize)]) -> Result<Box<dyn Readback>> {
        self.staging_pool.read(parts)
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let is_weight =
            |at: usize| task.operands.get(at).is_some_and(|x| x.access == Access::Weight);
        let compile = |mut plan: KernelPlan| {
            plan.name += &self.kernels.suffix();
            let needs = plan.needs.clone();
            self.build(plan, is_weight, |dispatch| Prefetch::new(task, &needs, dispatch))
        };
        self.kernels.shaders.select(task, choice)?.map(compile).transpose()
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.issue(std::slice::from_ref(launch), self.gpu.stream, Overlap::None, false)
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let limit = self.limits.submission;
        let is_in_ram = native::is_in_ram::<CudaHipGpu>;
        let runs = common::submissions::<LoadedDispatch>(launches, limit, is_in_ram)?;
        let graphs = runs.into_iter().map(|(run, _)| self.capture(run));
        Ok(Recording(Handle::new(graphs.collect::<Result<Vec<_>>>()?)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Vec<CapturedGraph>>()?.iter().try_for_each(CapturedGraph::replay)
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.wait(deadline)
    }
}
