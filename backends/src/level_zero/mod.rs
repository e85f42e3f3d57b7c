//! The backend for Intel GPUs through Level Zero, which needs the GPU driver and no oneAPI.
//!
//! [`LevelZeroDevice`] is the device. `api` binds the loader's functions, `discovery` lists the
//! GPUs, and `gpu` owns the command lists and events of an open one. `memory` connects those to the
//! shared transfers in `crate::native`.
//!
//! A kernel is the shared WGSL, printed as OpenCL C for an [`IntelGeneration`], built by `compiler`
//! on the user's machine, and launched by `launch`. Eager mode appends to an immediate in-order
//! command list, and a recording is a closed list that is appended to that one.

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
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use strata_core::offload::Bus;
use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, DriverLimits, Handle, Kernel, Kernels, Launch, MemoryInfo,
    Readback, Recording, Result, Tensor,
};
use strata_shaders::{Dispatch, Shader, Shaders};

use self::api::{Address, ZeHandle};
pub use self::generation::IntelGeneration;
use self::gpu::LevelZeroGpu;
use self::launch::{LevelZeroModule, RecordedLists};
use crate::Backend;
use crate::common::{self, CodebookBuffer, OnceMap};
use crate::native::kernel_cache;
use crate::native::{self, QueueKind, RepackFn, StagingPool, WeightUploader};

/// Returns Intel's GPUs with the discrete ones first, or an error that says why there are none. The
/// last of a device's features says how much memory is free now.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let listed = |mut physical: discovery::PhysicalDevice| {
        physical.info.features.push(match physical.free_memory() {
            Some(bytes) => format!("{} MiB free", bytes >> 20),
            None => "free memory unknown".into(),
        });
        physical.info
    };
    Ok(discovery::physical_devices()?.into_iter().map(listed).collect())
}

/// One Intel GPU, reached through Level Zero.
pub struct LevelZeroDevice {
    gpu: Arc<LevelZeroGpu>,
    shaders: Shaders,
    codebooks: CodebookBuffer,
    modules: Arc<LevelZeroModules>,
    staging_pool: Arc<StagingPool<LevelZeroGpu>>,
    weights: WeightUploader<LevelZeroGpu>,
    /// Set once the driver has shown that it can replay a recording.
    can_replay: OnceLock<()>,
}

/// The kernels of one GPU, each built once.
struct LevelZeroModules {
    gpu: Arc<LevelZeroGpu>,
    cache: Option<PathBuf>,
    built: OnceMap<Arc<Shader>, Arc<LevelZeroModule>>,
}

impl LevelZeroModules {
    fn get(&self, dispatch: &Dispatch) -> Result<Arc<LevelZeroModule>> {
        let build = || LevelZeroModule::build(&self.gpu, &dispatch.shader, self.cache.as_deref());
        self.built.get_or_init(dispatch.shader.clone(), build)
    }

    fn repack(&self, dispatch: &Dispatch) -> Result<RepackFn> {
        let module = self.get(dispatch)?;
        let gpu = self.gpu.clone();
        Ok(Arc::new(move |dispatch, buffers| {
            gpu.append(|queue| module.append(queue, dispatch, buffers))
        }))
    }
}

impl LevelZeroDevice {
    /// Opens the GPU at that index in [`devices`].
    pub fn open(index: usize) -> Result<Self> {
        let missing = || Backend::LevelZero.unavailable(&format!("it has no device {index}"));
        let gpu = LevelZeroGpu::open(
            discovery::physical_devices()?.into_iter().nth(index).ok_or_else(missing)?,
        )?;
        let cache = kernel_cache::default_folder();
        let target = &gpu.physical.target;
        let modules = Arc::new(LevelZeroModules { gpu: gpu.clone(), cache, built: OnceMap::new() });
        let shared = modules.clone();
        let staging_pool = StagingPool::new(&gpu, gpu.physical.info.max_buffer);
        let weights = WeightUploader::new(&gpu, &staging_pool, target, move |x| shared.repack(x));
        Ok(Self {
            shaders: Shaders::new(target.clone()),
            modules,
            staging_pool,
            weights,
            codebooks: CodebookBuffer::default(),
            can_replay: OnceLock::new(),
            gpu,
        })
    }

    /// Checks a launch, and appends its dispatches to a command list.
    fn append(&self, list: ZeHandle, launch: &Launch) -> Result<()> {
        let dispatches = common::checked_dispatches::<Arc<LevelZeroModule>, _>(
            launch,
            native::slabs::<LevelZeroGpu>,
        )?;
        for (dispatch, module) in dispatches {
            module.append(
                list,
                dispatch,
                &native::binding_addresses(&self.gpu, &self.codebooks, launch, dispatch)?,
            )?;
        }
        Ok(())
    }

    fn record_run(&self, launches: &[Launch]) -> Result<RecordedLists> {
        let append = |list| launches.iter().try_for_each(|launch| self.append(list, launch));
        RecordedLists::record(&self.gpu, launches, append)
    }

    fn address_of(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Address> {
        native::address_of(&self.gpu, buffer, offset, len)
    }
}

impl Device for LevelZeroDevice {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.physical.info
    }

    fn memory_info(&self) -> MemoryInfo {
        let working = memory::headroom(self.info().memory);
        MemoryInfo {
            free: self.gpu.physical.free_memory(),
            working,
            page: 64 << 10,
            can_bind_ram: true,
            ..MemoryInfo::default()
        }
    }

    fn driver_limits(&self) -> DriverLimits {
        DriverLimits {
            submission: common::submission_limit(self.info().kind, self.shaders.target()),
            // Between B70s they have corrupted data and lost the device.
            has_safe_peer_copies: false,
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
        // SAFETY: both have that many bytes, and are freed only once the queue is idle.
        unsafe {
            self.gpu.copy(
                QueueKind::Compute,
                self.address_of(to, 0, len)?,
                self.address_of(from, 0, len)?,
                len,
            )
        }
    }

    fn reaches(&self, foreign: &Buffer) -> bool {
        native::owner::<LevelZeroGpu>(foreign).is_some_and(|peer| self.gpu.reaches(peer))
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        self.read_parts(&[(from, offset, len)])
    }

    fn read_parts(&self, parts: &[(&Buffer, usize, usize)]) -> Result<Box<dyn Readback>> {
        self.staging_pool.read(parts)
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let Some(plan) = self.shaders.select(task, choice)? else { return Ok(None) };
        self.codebooks.load_for(self, &plan)?;
        common::build_kernel(plan, "", |dispatch| self.modules.get(dispatch)).map(Some)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.gpu.append(|queue| self.append(queue, launch))
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        // Only a call shows whether the driver has the function, and a failed replay is too late.
        if self.can_replay.get().is_none() {
            self.record_run(&[])?.run()?;
            _ = self.can_replay.set(());
        }
        let limit = self.driver_limits().submission;
        let is_in_ram = native::is_in_ram::<LevelZeroGpu>;
        let runs = common::submissions::<Arc<LevelZeroModule>>(launches, limit, is_in_ram)?;
        let lists = runs.into_iter().map(|(run, _)| self.record_run(run));
        Ok(Recording(Handle::new(lists.collect::<Result<Vec<_>>>()?)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Vec<RecordedLists>>()?.iter().try_for_each(RecordedLists::run)
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.wait(deadline)
    }
}
