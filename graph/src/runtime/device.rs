//! The interface that every backend implements.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::offload::{Bus, ExpertCacheControl};
use crate::task::Task;
use crate::{
    Buffer, DriverLimits, Kernel, Kernels, Launch, MemoryInfo, Readback, Recording, Result, Tensor,
};

/// A GPU, the CPU, or anything else that runs tasks. Work is queued, and takes effect in the order
/// of the calls.
///
/// Nothing here takes a value that changes between steps: those live in buffers, so a recording
/// cannot bake one in.
///
/// No call reaches outside a buffer. One whose buffer is too small is an error, and a kernel stays
/// within its operands whatever ids they hold.
pub trait Device: Any + Send + Sync {
    fn info(&self) -> &DeviceInfo;

    fn memory_info(&self) -> MemoryInfo {
        MemoryInfo::default()
    }

    fn driver_limits(&self) -> DriverLimits {
        DriverLimits::default()
    }

    /// Returns what the planner can learn about its kernels. Without that, weights count as they
    /// are stored, and kernels as needing no scratch.
    fn kernels(&self) -> Option<&dyn Kernels> {
        None
    }

    /// Returns the interface for uploading single experts, which an expert cache needs.
    fn bus(&self) -> Option<&dyn Bus> {
        None
    }

    /// Returns its expert cache, if some of its experts run elsewhere.
    fn expert_cache(&self) -> Option<&dyn ExpertCacheControl> {
        None
    }

    /// Allocates a buffer of zeros.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// Allocates a buffer of zeros in the host's RAM. It serves wherever one from
    /// [`Self::allocate`] does, and kernels reach it over the bus.
    fn allocate_in_ram(&self, _bytes: usize) -> Result<Buffer> {
        Err(crate::Error::Unsupported(format!("kernels on {} cannot read RAM", self.info())))
    }

    /// Uploads a matrix, or a stack of them, for [`crate::task::Access::Weight`] operands. The
    /// device may choose any layout.
    fn load_weight(&self, weight: &Tensor) -> Result<Buffer>;

    /// Queues a write. Offsets and lengths, here and below, are multiples of 4.
    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Writes bytes that are not available yet to the start of a buffer. A device may defer the
    /// wait for them and accept later calls meanwhile, one of which then reports any failure.
    fn write_on_arrival(&self, to: &Buffer, bytes: DeferredBytes) -> Result<()> {
        self.write(to, 0, &bytes()?)
    }

    /// Copies the first `len` bytes.
    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()>;

    /// Returns whether [`Self::copy`] can read that buffer of another device. Such a copy is
    /// ordered in the queues of both.
    fn reaches(&self, _foreign: &Buffer) -> bool {
        false
    }

    /// Queues a read. Work that is queued later does not change its result.
    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>>;

    /// Queues one read that joins several parts. Each is a buffer, an offset and a length.
    fn read_parts(&self, parts: &[(&Buffer, usize, usize)]) -> Result<Box<dyn Readback>> {
        let reads = parts.iter().map(|&(buffer, offset, len)| self.read(buffer, offset, len));
        Ok(Box::new(Joined(reads.collect::<Result<_>>()?)))
    }

    /// Returns a kernel for a task. Choice 0 is the fastest, later ones use fewer hardware
    /// features, and there is `None` past the last. This is called from several threads, and
    /// repeatedly for the same task, so it should cache what is slow.
    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>>;

    /// Queues one kernel launch.
    fn launch(&self, launch: &Launch) -> Result<()>;

    /// Queues launches in order. A device that overrides this divides them as it does in a recording.
    fn launch_all(&self, launches: &[Launch]) -> Result<()> {
        launches.iter().try_for_each(|launch| self.launch(launch))
    }

    /// Records launches without running them. The recording keeps their buffers alive.
    fn record(&self, launches: &[Launch]) -> Result<Recording>;

    /// Queues the launches of a recording.
    fn replay(&self, recording: &Recording) -> Result<()>;

    /// Waits for all queued work.
    fn wait(&self, deadline: Duration) -> Result<()>;
}

/// A function that waits for bytes that are on their way from another device.
pub type DeferredBytes = Box<dyn FnOnce() -> Result<Vec<u8>> + Send>;

/// Several reads whose results are concatenated.
struct Joined(Vec<Box<dyn Readback>>);

impl Readback for Joined {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let parts = self.0.into_iter().map(|read| read.wait(deadline));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }
}

/// The identity and the limits of a device.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The backend's name, as `--backend` spells it.
    pub backend: &'static str,
    pub name: String,
    pub driver: String,
    pub kind: DeviceKind,
    /// The optional abilities that its kernels use.
    pub features: Vec<String>,
    /// The total memory in bytes, if the driver reports it.
    pub memory: Option<u64>,
    /// The most bytes that one operand other than a weight may have.
    pub max_buffer: usize,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.backend)
    }
}

/// The kind of hardware behind a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Discrete,
    Integrated,
    /// A GPU interface that the CPU emulates.
    Software,
    Cpu,
}
