//! Intel GPUs through Level Zero, which needs the GPU driver and no oneAPI.
//!
//! Kernels are the shared WGSL, printed as OpenCL C and compiled on the user's machine. Eager mode
//! appends to an immediate in-order list, and a recording is a closed list that joins that one.

#![allow(unsafe_code)]

mod api;
mod card;
mod compiler;
mod generation;
mod gpu;
mod launch;
mod memory;
mod transfer;

use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, Handle, Kernel, Kernels, Launch, Readback, Recording, Result, Room,
    Tensor,
};
use strata_shaders::{Dispatch, Layout, Shader, Shaders};

use self::api::{Address, Object};
pub use self::generation::Generation;
use self::gpu::Gpu;
use self::launch::{Module, Replay};
use self::memory::Memory;
use self::transfer::Transfers;
use crate::recipes::{self, Codebooks, MadeOnce};
use crate::{Backend, binaries};

/// Intel's GPUs, the discrete ones first, or why there are none. The last of a device's features
/// says how much memory is free now.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let listed = |mut card: card::Card| {
        card.info.features.push(match card.free_memory() {
            Some(bytes) => format!("{} MiB free", bytes >> 20),
            None => "free memory unknown".into(),
        });
        card.info
    };
    Ok(card::cards()?.into_iter().map(listed).collect())
}

pub struct LevelZeroDevice {
    gpu: Arc<Gpu>,
    shaders: Shaders,
    codebooks: Codebooks,
    modules: MadeOnce<Arc<Shader>, Arc<Module>>,
    transfers: Arc<Transfers>,
    cache: Option<PathBuf>,
}

/// One buffer, or the slabs of a weight.
struct Slabs(Vec<Memory>);

impl LevelZeroDevice {
    /// The GPU at that place in [`devices`]. Each has a context of its own.
    pub fn open(index: usize) -> Result<Self> {
        let missing = || Backend::LevelZero.absent(&format!("it has no device {index}"));
        let gpu = Gpu::open(card::cards()?.into_iter().nth(index).ok_or_else(missing)?)?;
        Ok(Self {
            codebooks: Codebooks::default(),
            shaders: Shaders::new(gpu.card.target.clone()),
            modules: MadeOnce::new(),
            transfers: Transfers::new(&gpu),
            cache: binaries::default_folder(),
            gpu,
        })
    }

    fn module(&self, dispatch: &Dispatch) -> Result<Arc<Module>> {
        let build = || Module::build(&self.gpu, &dispatch.shader, self.cache.as_deref());
        self.modules.get(dispatch.shader.clone(), build)
    }

    fn append(&self, list: Object, launch: &Launch) -> Result<()> {
        for (dispatch, module) in recipes::dispatches::<Arc<Module>>(launch)? {
            let buffers = dispatch.bindings.iter().map(|binding| {
                let Slabs(slabs) = self.codebooks.or_of(launch, binding)?.handle.get()?;
                slabs[binding.slab].span(&self.gpu, 0, 0)
            });
            module.append(list, dispatch, &buffers.collect::<Result<Vec<_>>>()?)?;
        }
        Ok(())
    }

    /// The host gives up each piece's pages as it goes, so that even where the GPU shares its
    /// memory there is one copy of the weights.
    fn load_slab(&self, layout: &Layout, slab: &Tensor) -> Result<Memory> {
        let rows = slab.spec().rows();
        let memory = Memory::on_device(&self.gpu, layout.bytes(rows))?;
        for rows in recipes::pieces(layout, rows, self.transfers.piece_bytes()) {
            let (piece, repack) =
                (slab.narrow(rows.clone())?, self.shaders.repack(layout, rows.len())?);
            let (module, to) = (self.module(&repack)?, memory.address + layout.bytes(rows.start));
            let lay_out =
                |from| self.gpu.append(|queue| module.append(queue, &repack, &[from, to]));
            self.transfers.lend(&piece.read(), lay_out)?;
            piece.release();
        }
        Ok(memory)
    }

    fn span(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Address> {
        let Slabs(slabs) = buffer.handle.get()?;
        slabs[0].span(&self.gpu, offset, len)
    }
}

impl Device for LevelZeroDevice {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.card.info
    }

    fn room(&self) -> Room {
        let working = memory::reserve(self.info().memory);
        Room { free: self.gpu.card.free_memory(), working, page: 64 << 10, ..Room::default() }
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(&self.shaders)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        static ZERO: u32 = 0;
        let memory = Memory::on_device(&self.gpu, bytes)?;
        let (Memory { address, bytes: len, .. }, no_event) = (&memory, Object::default());
        // SAFETY: that is the whole of the memory.
        self.gpu.call("clearing", |f| unsafe {
            self.gpu
                .append(|queue| (f.fill)(queue, *address, &ZERO, 4, *len, no_event, 0, ptr::null()))
        })?;
        Ok(Buffer { handle: Handle::new(Slabs(vec![memory])), bytes })
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        let layout = Layout::new(weight.spec(), self.shaders.target())?;
        let slabs = layout.cut(weight)?.into_iter().map(|slab| self.load_slab(&layout, &slab));
        let slabs = Slabs(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(weight.spec().rows()) })
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.transfers.write(self.span(to, offset, bytes.len())?, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        // SAFETY: both have that many bytes, and are freed only once the queue is idle.
        unsafe { self.gpu.copy(self.span(to, 0, len)?, self.span(from, 0, len)?, len) }
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        Ok(Box::new(self.transfers.read(self.span(from, offset, len)?, len)?))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let Some(recipe) = self.shaders.recipe(task, choice)? else { return Ok(None) };
        self.codebooks.load_for(self, &recipe)?;
        recipes::kernel(recipe, |dispatch| self.module(dispatch)).map(Some)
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
