//! Intel GPUs through Level Zero, which needs the GPU driver and no oneAPI.
//!
//! Kernels are the shared WGSL, printed as OpenCL C and compiled on the user's machine. Eager mode
//! appends to an immediate in-order list, and a recording is a closed list that joins that one.

#![allow(unsafe_code)]

mod api;
mod compiler;
mod context;
mod discovery;
mod generation;
mod gpu;
mod launch;
mod memory;
mod peer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use strata_core::offload::Bus;
use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, Handle, Kernel, Kernels, Launch, MemoryInfo, Readback, Recording,
    Result, Tensor,
};
use strata_shaders::{Dispatch, Shader, Shaders};

use self::api::{Address, Object};
pub use self::generation::Generation;
use self::gpu::Gpu;
use self::launch::{Module, Replay};
use crate::Backend;
use crate::common::{self, Codebooks, MadeOnce};
use crate::native::kernel_cache;
use crate::native::{self, Queue, Repack, Stages, Weights};

/// Intel's GPUs, the discrete ones first, or why there are none. The last of a device's features
/// says how much memory is free now.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let listed = |mut card: discovery::Card| {
        card.info.features.push(match card.free_memory() {
            Some(bytes) => format!("{} MiB free", bytes >> 20),
            None => "free memory unknown".into(),
        });
        card.info
    };
    Ok(discovery::cards()?.into_iter().map(listed).collect())
}

pub struct LevelZeroDevice {
    gpu: Arc<Gpu>,
    shaders: Shaders,
    codebooks: Codebooks,
    modules: Arc<Modules>,
    stages: Arc<Stages<Gpu>>,
    weights: Weights<Gpu>,
}

/// Builds each kernel once.
struct Modules {
    gpu: Arc<Gpu>,
    cache: Option<PathBuf>,
    built: MadeOnce<Arc<Shader>, Arc<Module>>,
}

impl Modules {
    fn get(&self, dispatch: &Dispatch) -> Result<Arc<Module>> {
        let build = || Module::build(&self.gpu, &dispatch.shader, self.cache.as_deref());
        self.built.get(dispatch.shader.clone(), build)
    }

    fn repack(&self, dispatch: &Dispatch) -> Result<Repack> {
        let (module, gpu) = (self.get(dispatch)?, self.gpu.clone());
        Ok(Arc::new(move |dispatch, buffers| {
            gpu.append(|queue| module.append(queue, dispatch, &buffers))
        }))
    }
}

impl LevelZeroDevice {
    /// The GPU at that place in [`devices`].
    pub fn open(index: usize) -> Result<Self> {
        let missing = || Backend::LevelZero.absent(&format!("it has no device {index}"));
        let gpu = Gpu::open(discovery::cards()?.into_iter().nth(index).ok_or_else(missing)?)?;
        let (cache, target) = (kernel_cache::default_folder(), &gpu.card.target);
        let modules = Arc::new(Modules { gpu: gpu.clone(), cache, built: MadeOnce::new() });
        let (shared, stages) = (modules.clone(), Stages::new(&gpu, gpu.card.info.max_buffer));
        let weights = Weights::new(&gpu, &stages, target, move |x| shared.repack(x));
        Ok(Self {
            shaders: Shaders::new(target.clone()),
            modules,
            stages,
            weights,
            codebooks: Codebooks::default(),
            gpu,
        })
    }

    fn append(&self, list: Object, launch: &Launch) -> Result<()> {
        let dispatches =
            common::checked_dispatches::<Arc<Module>, _>(launch, native::slabs::<Gpu>)?;
        for (dispatch, module) in dispatches {
            module.append(
                list,
                dispatch,
                &native::bound(&self.gpu, &self.codebooks, launch, dispatch)?,
            )?;
        }
        Ok(())
    }

    fn span(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Address> {
        native::span(&self.gpu, buffer, offset, len)
    }
}

impl Device for LevelZeroDevice {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.card.info
    }

    fn memory_info(&self) -> MemoryInfo {
        let working = memory::reserve(self.info().memory);
        MemoryInfo {
            free: self.gpu.card.free_memory(),
            working,
            page: 64 << 10,
            ..MemoryInfo::default()
        }
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(&self.shaders)
    }

    fn bus(&self) -> Option<&dyn Bus> {
        Some(&self.weights)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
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
        // SAFETY: both have that many bytes, and are freed only once the queue is idle.
        unsafe { self.gpu.copy(Queue::Work, self.span(to, 0, len)?, self.span(from, 0, len)?, len) }
    }

    fn reaches(&self, foreign: &Buffer) -> bool {
        native::holder::<Gpu>(foreign).is_some_and(|peer| self.gpu.reaches(peer))
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        self.stages.read(self.span(from, offset, len)?, len)
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let Some(recipe) = self.shaders.recipe(task, choice)? else { return Ok(None) };
        self.codebooks.load_for(self, &recipe)?;
        common::kernel(recipe, "", |dispatch| self.modules.get(dispatch)).map(Some)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.gpu.append(|queue| self.append(queue, launch))
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let append = |list| launches.iter().try_for_each(|launch| self.append(list, launch));
        Ok(Recording(Handle::new(Replay::record(&self.gpu, launches, append)?)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Replay>()?.run()
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.wait(deadline)
    }
}
