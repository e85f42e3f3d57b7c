//! AMD cards through HIP, and NVIDIA cards through CUDA.
//!
//! The two drivers nearly match, so this is one implementation over a table of functions. Kernels
//! are the shared WGSL, printed as C++ and compiled on the user's machine.

#![allow(unsafe_code)]

mod architecture;
mod compiler;
mod driver;
mod gpu;
mod launch;
mod library;
mod memory;
mod peer;
mod second_queue;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use strata_core::offload::Bus;
use strata_core::task::{Access, Task};
use strata_core::{
    Buffer, Device, DeviceInfo, DeviceKind, Error, Handle, Kernel, Kernels, Launch, MemoryInfo,
    Readback, Recording, Result, Tensor,
};
use strata_shaders::{Binding, Dialect, Dispatch, KernelPlan, Shader, Shaders};
pub use strata_shaders::{Target, Tuning};

pub use self::architecture::Architecture;
pub use self::compiler::Compiler;
use self::driver::{Address, Card, Driver, Object};
use self::gpu::Gpu;
use self::launch::{Graph, Module};
use self::second_queue::{Piece, Tuned};
use crate::Backend;
use crate::common::{self, Codebooks, MadeOnce};
use crate::native::kernel_cache;
use crate::native::{self, Repack, Stages, Weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Amd,
    Nvidia,
}

impl Vendor {
    pub fn dialect(self) -> Dialect {
        if self == Self::Amd { Dialect::Hip } else { Dialect::Cuda }
    }

    fn backend(self) -> Backend {
        if self == Self::Amd { Backend::Hip } else { Backend::Cuda }
    }

    fn absent(self, reason: String) -> Error {
        self.backend().absent(&reason)
    }

    fn no_card(self) -> Error {
        self.backend().absent(match self {
            Self::Amd => "ROCm finds no device; check that this user may open /dev/kfd",
            Self::Nvidia => "the driver finds no device; check nvidia-smi and CUDA_VISIBLE_DEVICES",
        })
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaHipOptions {
    /// The one installation to take libraries from, in place of the usual search.
    pub root: Option<PathBuf>,
    /// Where compiled kernels are kept. By default, `kernels` in `STRATA_CACHE_DIR`.
    pub cache: Option<PathBuf>,
    /// By default it follows the card's architecture.
    pub tuning: Option<Tuning>,
}

impl Default for CudaHipOptions {
    fn default() -> Self {
        Self { root: None, cache: kernel_cache::default_folder(), tuning: None }
    }
}

/// A vendor's cards in the driver's order, or why it has none. Some may not [`CudaHipDevice::open`].
pub fn devices(vendor: Vendor, options: &CudaHipOptions) -> Result<Vec<DeviceInfo>> {
    let driver = Driver::load(vendor, options.root.as_deref())?;
    Ok(driver.cards()?.iter().map(|card| describe(&driver, card)).collect())
}

fn describe(driver: &Driver, card: &Card) -> DeviceInfo {
    let target = Architecture::parse(&card.architecture).map(|known| known.target());
    let target = target.unwrap_or_default();
    let subgroups =
        (target.subgroup[0] > 1).then(|| format!("subgroups of {}", target.subgroup[0]));
    let matrices = target.matrices.map(|size| format!("{size}x{size} matrices"));
    let runtime = if driver.vendor == Vendor::Amd { "ROCm" } else { "CUDA" };
    DeviceInfo {
        backend: driver.vendor.backend().name(),
        name: card.name.clone(),
        driver: format!("{runtime} {}.{}", driver.version[0], driver.version[1]),
        kind: if card.is_integrated { DeviceKind::Integrated } else { DeviceKind::Discrete },
        features: [card.architecture.clone()]
            .into_iter()
            .chain(subgroups)
            .chain(matrices)
            .collect(),
        // An APU reports its reserved part of the host's memory, or all of it.
        memory: (!card.is_integrated).then_some(card.memory),
        max_buffer: target.max_binding_bytes,
    }
}

/// A context grows with the card, and takes a little less than this on an H100.
const MAX_CONTEXT: u64 = 560 << 20;

/// A shader, and those of its bindings that are weights.
type Variant = (Arc<Shader>, Vec<u32>);

pub struct CudaHipDevice {
    info: DeviceInfo,
    gpu: Arc<Gpu>,
    tuned: Tuned,
    codebooks: Codebooks,
    modules: Arc<Modules>,
    stages: Arc<Stages<Gpu>>,
    weights: Weights<Gpu>,
}

/// Compiles and loads each kernel once.
struct Modules {
    gpu: Arc<Gpu>,
    architecture: Architecture,
    compiler: Compiler,
    loaded: MadeOnce<Variant, Arc<Module>>,
}

impl Modules {
    fn get(&self, dispatch: &Dispatch, weights: Vec<u32>) -> Result<Arc<Module>> {
        self.loaded.get((dispatch.shader.clone(), weights.clone()), || {
            let dialect = self.architecture.vendor().dialect();
            let source = strata_shaders::print(&dispatch.shader, &weights, dialect)?;
            Module::load(&self.gpu, &source, &self.compiler.compile(&source, &self.architecture)?)
        })
    }

    fn repack(&self, dispatch: &Dispatch) -> Result<Repack> {
        let (module, stream) = (self.get(dispatch, Vec::new())?, self.gpu.stream);
        Ok(Arc::new(move |dispatch, buffers| module.launch(dispatch, &buffers, stream, false)))
    }
}

impl CudaHipDevice {
    /// The card at that place in [`devices`].
    pub fn open(vendor: Vendor, index: usize, options: &CudaHipOptions) -> Result<Self> {
        let driver = Driver::load(vendor, options.root.as_deref())?;
        let cards = driver.cards()?;
        let missing = || vendor.absent(format!("it has no device {index}, only {}", cards.len()));
        let card = cards.get(index).ok_or_else(missing)?;
        let architecture = Architecture::parse(&card.architecture)?;
        architecture.check_runtime(driver.version)?;
        let compiler = Compiler::for_runtime(vendor, driver.version, options)?;
        let mut target = architecture.target();
        target.tuning =
            options.tuning.clone().unwrap_or(Tuning { cores: card.cores, ..target.tuning });
        let info = describe(&driver, card);
        let gpu = Gpu::open(driver, card.id, info.to_string())?;
        let modules = Modules { gpu: gpu.clone(), architecture, compiler, loaded: MadeOnce::new() };
        let (modules, stages) = (Arc::new(modules), Stages::new(&gpu, info.max_buffer));
        let shared = modules.clone();
        let weights = Weights::new(&gpu, &stages, &target, move |x| shared.repack(x));
        Ok(Self {
            info,
            gpu,
            tuned: Tuned::new(Shaders::new(target)),
            modules,
            stages,
            weights,
            codebooks: Codebooks::default(),
        })
    }

    /// A kernel from any WGSL that the printer covers. `is_weight` says which of a launch's
    /// buffers no kernel writes.
    ///
    /// # Safety
    /// Only [`KernelPlan::needs`] is checked: each shader must stay within the buffers of its launch.
    pub unsafe fn compile_recipe(
        &self,
        recipe: KernelPlan,
        is_weight: impl Fn(usize) -> bool,
    ) -> Result<Kernel> {
        self.codebooks.load_for(self, &recipe)?;
        common::kernel(recipe, &self.modules.compiler.identity, |dispatch| {
            let bindings = (0..).zip(&dispatch.bindings);
            let weights =
                bindings.filter(|(_, x)| x.buffer == Binding::CODEBOOKS || is_weight(x.buffer));
            self.modules.get(dispatch, weights.map(|(index, _)| index).collect())
        })
    }

    /// With `may_overlap`, a kernel may start before the one ahead has ended. The first does so
    /// only if it `follows_kernel`, and waits for nothing else.
    fn issue(
        &self,
        launches: &[Launch],
        stream: Object,
        may_overlap: bool,
        follows_kernel: bool,
    ) -> Result<()> {
        let mut overlaps = may_overlap && follows_kernel;
        for launch in launches {
            let dispatches =
                common::checked_dispatches::<Arc<Module>, _>(launch, native::slabs::<Gpu>)?;
            for (dispatch, module) in dispatches {
                let buffers = native::bound(&self.gpu, &self.codebooks, launch, dispatch)?;
                module.launch(dispatch, &buffers, stream, overlaps)?;
                overlaps = may_overlap;
            }
        }
        Ok(())
    }

    fn span(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Address> {
        native::span(&self.gpu, buffer, offset, len)
    }
}

impl Device for CudaHipDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        let (mut free, mut total) = (0, 0);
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
        }
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(&self.tuned)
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

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        self.weights.load(weight)
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.stages.write(self.span(to, offset, bytes.len())?, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        let peer = native::holder(from).filter(|peer| !Arc::ptr_eq(peer, &self.gpu));
        if let Some(peer) = peer.filter(|peer| self.gpu.reaches(peer)) {
            return self.gpu.pull(peer, [from, to], len);
        }
        let (from, to) = (self.span(from, 0, len)?, self.span(to, 0, len)?);
        // SAFETY: both have that many bytes.
        self.gpu.call("copying", |f| unsafe { (f.copy)(to, from, len, self.gpu.stream) })
    }

    fn reaches(&self, foreign: &Buffer) -> bool {
        native::holder::<Gpu>(foreign).is_some_and(|peer| self.gpu.reaches(peer))
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        self.stages.read(self.span(from, offset, len)?, len)
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let is_weight =
            |at: usize| task.operands.get(at).is_some_and(|x| x.access == Access::Weight);
        // SAFETY: the kernels are our own, and stay within what their recipes need.
        let compile = |mut recipe: KernelPlan| unsafe {
            recipe.name += &self.tuned.suffix();
            self.compile_recipe(recipe, is_weight)
        };
        self.tuned.shaders.recipe(task, choice)?.map(compile).transpose()
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.issue(std::slice::from_ref(launch), self.gpu.stream, false, false)
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let may_overlap = self.modules.architecture.overlaps_kernels();
        let issue = |[first, second]: [Object; 2]| {
            let mut follows_kernel = false;
            for Piece { aside, main } in self.tuned.pieces(launches)? {
                if !aside.is_empty() {
                    self.gpu.order(first, second)?;
                    self.issue(aside, second, may_overlap, false)?;
                }
                self.issue(main, first, may_overlap, follows_kernel)?;
                if !aside.is_empty() {
                    self.gpu.order(second, first)?;
                }
                follows_kernel = aside.is_empty();
            }
            Ok(())
        };
        Ok(Recording(Handle::new(Graph::capture(&self.gpu, launches, issue)?)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Graph>()?.replay()
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.wait(deadline)
    }
}
