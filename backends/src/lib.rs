//! The devices that strata-graph runs on, and the choice among them.
//!
//! A [`Backend`] is a way to reach devices, such as CUDA or wgpu. A [`Selection`] names one device
//! of a backend, and [`open`] turns it into a [`Device`], the trait that the rest of the engine
//! sees.
//!
//! Each backend has a folder and a cargo feature. `common` holds what all GPU backends share, and
//! `native` what CUDA, HIP and Level Zero share. Drivers are loaded at run time, so a missing one
//! is an error from [`Backend::devices`] and never a link error.

mod atomic_file;
mod auto;
pub mod benchmark;
#[cfg(feature = "cpu")]
pub use strata_cpu as cpu;
#[cfg(any(feature = "wgpu", feature = "native"))]
mod common;
#[cfg(any(feature = "hip", feature = "cuda"))]
pub mod cuda_hip;
mod deadline;
#[cfg(feature = "level-zero")]
pub mod level_zero;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "native")]
mod native;
pub use strata_system as system;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use strata_core::reference::ReferenceDevice;
use strata_core::{Device, DeviceInfo, DeviceKind, Error, Group, Options, Result};

const MAX_THREADS: usize = 1024;

/// A way to reach devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The faster of a native backend that works and wgpu on a real GPU, or else the CPU.
    #[default]
    Auto,
    Cpu,
    /// Any GPU that wgpu reaches, through Vulkan, Metal or DirectX 12.
    Wgpu,
    /// AMD GPUs, through ROCm.
    Hip,
    /// NVIDIA GPUs.
    Cuda,
    /// Intel GPUs.
    LevelZero,
    /// The scalar interpreter that the others are checked against.
    Reference,
}

impl Backend {
    /// Every backend except [`Self::Auto`].
    pub const ALL: &[Self] =
        &[Self::Wgpu, Self::Hip, Self::Cuda, Self::LevelZero, Self::Cpu, Self::Reference];

    /// Returns the name as `--backend` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Wgpu => "wgpu",
            Self::Hip => "hip",
            Self::Cuda => "cuda",
            Self::LevelZero => "level-zero",
            Self::Reference => "reference",
        }
    }

    /// Returns the backend that `Auto` stands for on this machine. Any other stands for itself.
    pub fn resolve(self) -> Self {
        if self == Self::Auto { auto::backend() } else { self }
    }

    /// Returns the backend's devices, best first, or an error that says why it has none.
    pub fn devices(self) -> Result<Vec<DeviceInfo>> {
        deadline::within(None, self, "listing its devices", move || self.list())
    }

    fn list(self) -> Result<Vec<DeviceInfo>> {
        let devices = match self.resolve() {
            #[cfg(feature = "wgpu")]
            Self::Wgpu => wgpu::adapters(),
            #[cfg(feature = "hip")]
            Self::Hip => cuda_hip::devices(cuda_hip::Vendor::Amd, &Default::default())?,
            #[cfg(feature = "cuda")]
            Self::Cuda => cuda_hip::devices(cuda_hip::Vendor::Nvidia, &Default::default())?,
            #[cfg(feature = "level-zero")]
            Self::LevelZero => level_zero::devices()?,
            single => vec![single.open(0, None)?.info().clone()],
        };
        if devices.is_empty() {
            return Err(self.unavailable("no device with a working driver was found"));
        }
        Ok(devices)
    }

    #[allow(unused_variables, reason = "a build may lack the backends that use them")]
    fn open(self, index: usize, threads: Option<usize>) -> Result<Arc<dyn Device>> {
        match self {
            #[cfg(feature = "cpu")]
            Self::Cpu => Ok(Arc::new(cpu::CpuDevice::new(cpu::CpuOptions {
                threads,
                ..Default::default()
            })?)),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Ok(Arc::new(wgpu::WgpuDevice::open(index)?)),
            #[cfg(feature = "hip")]
            Self::Hip => Ok(Arc::new(cuda_hip::CudaHipDevice::open(
                cuda_hip::Vendor::Amd,
                index,
                &Default::default(),
            )?)),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(Arc::new(cuda_hip::CudaHipDevice::open(
                cuda_hip::Vendor::Nvidia,
                index,
                &Default::default(),
            )?)),
            #[cfg(feature = "level-zero")]
            Self::LevelZero => Ok(Arc::new(level_zero::LevelZeroDevice::open(index)?)),
            Self::Reference => Ok(Arc::new(ReferenceDevice::default())),
            _ => Err(self.unavailable("it is not part of this build")),
        }
    }

    fn unavailable(self, reason: &str) -> Error {
        Error::Unsupported(format!("the {self} backend is not available: {reason}"))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = || [Self::Auto].into_iter().chain(Self::ALL.iter().copied());
        all().find(|backend| backend.name() == name).ok_or_else(|| {
            let names: Vec<_> = all().map(Self::name).collect();
            Error::Input(format!("unknown backend `{name}`; use one of {}", names.join(", ")))
        })
    }
}

/// A choice of one device, for [`open`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    pub backend: Backend,
    /// An index into [`Backend::devices`].
    pub device: usize,
    /// The CPU backend's threads; by default one for each core.
    pub threads: Option<usize>,
    /// The longest that opening may take; by default as long as any other wait.
    pub deadline: Option<Duration>,
}

impl Selection {
    /// Reads a selection from the `backend` and `device` values of a model.toml or a command line.
    pub fn parse(
        backend: Option<&str>,
        device: Option<&str>,
        threads: Option<usize>,
    ) -> Result<Self> {
        let usual = backend.map_or(Ok(Backend::Auto), str::parse)?;
        let entry = device.unwrap_or("0").trim();
        if entry.contains(',') {
            return Err(Error::Input(format!("this takes one device, not several ({entry})")));
        }
        let (backend, index) = match (entry.split_once(':'), entry.parse()) {
            (Some((backend, index)), _) => (backend.parse()?, index),
            (None, Ok(backend)) => (backend, "0"),
            (None, Err(_)) => (usual, entry),
        };
        let device = index.parse().map_err(|_| {
            Error::Input(format!("device `{index}` is not a number; `devices` lists them"))
        })?;
        Ok(Self { backend, device, threads, deadline: None })
    }

    /// Reads a list of devices such as `0,1` or `cuda:0,wgpu:1,cpu`, each as [`Self::parse`] does.
    /// A device may be in it more than once.
    pub fn parse_list(
        backend: Option<&str>,
        devices: Option<&str>,
        threads: Option<usize>,
    ) -> Result<Vec<Self>> {
        let entries = devices.unwrap_or("0").split(',');
        if entries.clone().count() > Group::MAX_MEMBERS {
            return Err(Error::Input(format!(
                "a split takes at most {} devices",
                Group::MAX_MEMBERS
            )));
        }
        entries.map(|entry| Self::parse(backend, Some(entry), threads)).collect()
    }
}

impl From<Backend> for Selection {
    fn from(backend: Backend) -> Self {
        Self { backend, ..Self::default() }
    }
}

/// Opens a device. Given a [`Backend`], it opens that backend's best.
pub fn open(selection: impl Into<Selection>) -> Result<Arc<dyn Device>> {
    let selection = selection.into();
    let step = format!("opening device {}", selection.device);
    deadline::within(selection.deadline, selection.backend, &step, move || open_now(selection))
}

/// Opens each device of a list. Entries for the CPU that name no `threads` share the cores.
pub fn open_all(list: &[Selection]) -> Result<Vec<Arc<dyn Device>>> {
    let is_cpu = |selection: &&Selection| selection.backend.resolve() == Backend::Cpu;
    let sharing = if list.len() > 1 { list.iter().filter(is_cpu).count() } else { 0 };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = (sharing > 1).then(|| (cores / sharing).max(1));
    list.iter().map(|&x| open(Selection { threads: x.threads.or(share), ..x })).collect()
}

/// Opens what [`Selection::parse_list`] reads, as one device: a [`Group`], if there are several.
pub fn open_list(
    backend: Option<&str>,
    devices: Option<&str>,
    threads: Option<usize>,
    deadline: Option<Duration>,
) -> Result<Arc<dyn Device>> {
    let mut list = Selection::parse_list(backend, devices, threads)?;
    list.iter_mut().for_each(|selection| selection.deadline = deadline);
    Group::of(open_all(&list)?, deadline.unwrap_or_else(|| Options::default().deadline))
}

/// Makes each GPU among `devices` select the kernels that `card` would get.
pub fn select_kernels_for(devices: &[Arc<dyn Device>], card: &str) -> Result<()> {
    let gpus = Vec::from_iter(devices.iter().filter(|x| x.info().kind != DeviceKind::Cpu));
    if gpus.is_empty() {
        return Err(Error::Input(format!(
            "the kernels for `{card}` need a GPU, but this would run on the CPU; give --backend"
        )));
    }
    gpus.iter().filter_map(|gpu| gpu.kernels()).try_for_each(|kernels| kernels.select_for(card))
}

/// Opens a device on the calling thread, with no deadline.
fn open_now(Selection { backend, device, threads, .. }: Selection) -> Result<Arc<dyn Device>> {
    if let Some(count) = threads.filter(|count| !(1..=MAX_THREADS).contains(count)) {
        return Err(Error::Input(format!("threads must be from 1 to {MAX_THREADS}, not {count}")));
    }
    let backend = backend.resolve();
    // Listing devices starts their drivers once more, which the usual case can do without.
    if device > 0 {
        let count = backend.devices()?.len();
        if device >= count {
            return Err(Error::Unsupported(format!(
                "the {backend} backend has no device {device}: it has {count}, numbered from 0"
            )));
        }
    }
    backend.open(device, threads).map_err(|error| backend.devices().err().unwrap_or(error))
}
