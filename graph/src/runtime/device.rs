use std::any::Any;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::offload::{Bus, ExpertCacheControl};
use crate::task::Task;
use crate::{Error, Group, Kernels, MemoryInfo, Result, Tensor};

/// Something that runs tasks. Work is queued, and takes effect in the order of the calls.
///
/// Nothing here takes a value that changes between steps: those live in buffers, so a recording
/// cannot bake one in.
///
/// No call reaches outside a buffer. One whose buffer is too small is an error, and a kernel stays
/// within its operands whatever ids they hold.
pub trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    fn memory_info(&self) -> MemoryInfo {
        MemoryInfo::default()
    }

    /// Without them, weights count as they are stored, and kernels as needing no scratch.
    fn kernels(&self) -> Option<&dyn Kernels> {
        None
    }

    /// Without one, it cannot be given an expert cache.
    fn bus(&self) -> Option<&dyn Bus> {
        None
    }

    /// Present if some of its experts run elsewhere.
    fn expert_cache(&self) -> Option<&dyn ExpertCacheControl> {
        None
    }

    /// A buffer of zeros.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// A matrix, or a stack of them, for [`crate::task::Access::Weight`] operands, in any
    /// layout the device likes.
    fn load_weight(&self, weight: &Tensor) -> Result<Buffer>;

    /// Offsets and lengths, here and below, are multiples of 4.
    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Writes at the start of a buffer. A device that is slow to accept work may put off the wait
    /// for the bytes, and take later calls meanwhile. One of those then reports a failure.
    fn write_on_arrival(&self, to: &Buffer, bytes: DeferredBytes) -> Result<()> {
        self.write(to, 0, &bytes()?)
    }

    /// Copies the first `len` bytes.
    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()>;

    /// Whether [`Self::copy`] can read that buffer of another device. Such a copy takes its turn
    /// in the queues of both.
    fn reaches(&self, _foreign: &Buffer) -> bool {
        false
    }

    /// Queues a read. Work that is queued later does not change its result.
    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>>;

    /// Queues reads of the first bytes of several buffers, and joins them.
    fn read_starts(&self, starts: &[(&Buffer, usize)]) -> Result<Box<dyn Readback>> {
        let reads = starts.iter().map(|&(buffer, len)| self.read(buffer, 0, len));
        Ok(Box::new(Joined(reads.collect::<Result<_>>()?)))
    }

    /// The kernel for a task. Choice 0 is the fastest; later ones lean on less of the hardware,
    /// and there is `None` past the last. This is called from several threads, and for the same
    /// task again and again, so it should remember what is slow.
    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>>;

    fn launch(&self, launch: &Launch) -> Result<()>;

    /// Records launches without running them. The recording keeps their buffers alive.
    fn record(&self, launches: &[Launch]) -> Result<Recording>;

    fn replay(&self, recording: &Recording) -> Result<()>;

    /// Waits for all queued work.
    fn wait(&self, deadline: Duration) -> Result<()>;

    fn as_group(&self) -> Option<&Group> {
        None
    }
}

/// Waits for bytes that are on their way from another device.
pub type DeferredBytes = Box<dyn FnOnce() -> Result<Vec<u8>> + Send>;

/// A read that has been queued.
pub trait Readback: Send {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>>;
}

struct Joined(Vec<Box<dyn Readback>>);

impl Readback for Joined {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let parts = self.0.into_iter().map(|read| read.wait(deadline));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }
}

/// The read of a device that works at once.
impl Readback for Vec<u8> {
    fn wait(self: Box<Self>, _: Duration) -> Result<Vec<u8>> {
        Ok(*self)
    }
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// As `--backend` spells it.
    pub backend: &'static str,
    pub name: String,
    pub driver: String,
    pub kind: DeviceKind,
    /// The optional abilities that its kernels use.
    pub features: Vec<String>,
    /// Total bytes, if the driver tells.
    pub memory: Option<u64>,
    /// The most bytes that one operand other than a weight may have.
    pub max_buffer: usize,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.backend)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Discrete,
    Integrated,
    /// A GPU interface that the CPU emulates.
    Software,
    Cpu,
}

/// A backend's own object, shared by ownership.
#[derive(Clone)]
pub struct Handle(Arc<dyn Any + Send + Sync>);

impl Handle {
    pub fn new(object: impl Any + Send + Sync) -> Self {
        Self(Arc::new(object))
    }

    pub fn get<T: Any>(&self) -> Result<&T> {
        let foreign =
            || Error::Input("an object was given to a device that did not make it".into());
        self.0.downcast_ref().ok_or_else(foreign)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// No other object has it while this one lives.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:p}", Arc::as_ptr(&self.0))
    }
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub handle: Handle,
    pub bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Kernel {
    pub handle: Handle,
    /// The variant, such as `matvec q4_k`.
    pub name: String,
    /// The sizes of the buffers that it needs for itself. They hold anything at first.
    pub scratch: Vec<usize>,
    pub rounding: Rounding,
    /// A [`fingerprint`] of the code behind it: its source, and that of whatever compiles and
    /// launches it. The gate checks a kernel again when this changes.
    pub fingerprint: u64,
}

impl Kernel {
    /// One of this crate's own, which needs no scratch and rounds nothing.
    pub(crate) fn named(name: &str, handle: Handle) -> Self {
        let fingerprint = fingerprint(env!("SOURCE_DIGEST"));
        Self {
            handle,
            name: name.into(),
            scratch: Vec::new(),
            rounding: Rounding::None,
            fingerprint,
        }
    }
}

/// A hash that is the same in every process of one build.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// How a kernel rounds activations before it multiplies them with quantized weights. Those for
/// float weights are never rounded to 8 bits. The gate holds a kernel to what it declares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Rounding {
    /// They keep at least the precision of f16.
    #[default]
    None,
    /// Each becomes the nearest whole number of 127ths of the largest in its group of 16.
    Int8Per16,
    /// The same in groups of 32.
    Int8Per32,
}

impl Rounding {
    /// How many neighbouring activations share a scale, if they are rounded.
    pub fn group_len(self) -> Option<usize> {
        match self {
            Self::None => None,
            Self::Int8Per16 => Some(16),
            Self::Int8Per32 => Some(32),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    /// The task's operands, then the kernel's scratch. Each may be larger than it needs to be.
    pub buffers: Vec<Buffer>,
}

#[derive(Clone, Debug)]
pub struct Recording(pub Handle);
