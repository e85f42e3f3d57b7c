//! The objects that a device hands out: buffers, kernels, recordings and queued reads.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::offload::HostStep;
use crate::{Error, Result, fingerprint};

/// A reference-counted pointer to a backend's own object, of any type.
#[derive(Clone)]
pub struct Handle(Arc<dyn Any + Send + Sync>);

impl Handle {
    pub fn new(object: impl Any + Send + Sync) -> Self {
        Self(Arc::new(object))
    }

    /// Returns the object, or an error if it is of another type.
    pub fn get<T: Any>(&self) -> Result<&T> {
        let foreign =
            || Error::Input("an object was given to a device that did not make it".into());
        self.0.downcast_ref().ok_or_else(foreign)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns a number that no other object has while this one lives.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:p}", Arc::as_ptr(&self.0))
    }
}

/// An allocation on a device. Clones share it.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub handle: Handle,
    pub bytes: usize,
}

/// The compiled code for a task.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub handle: Handle,
    /// The variant, such as `matvec q4_k`.
    pub name: String,
    /// The sizes of the scratch buffers that it needs. Their contents are undefined at first.
    pub scratch: Vec<usize>,
    pub rounding: Rounding,
    /// A [`fingerprint`] of the code behind it: its source, and that of whatever compiles and
    /// launches it. The gate checks a kernel again when this changes.
    pub fingerprint: u64,
}

impl Kernel {
    /// Returns one of this crate's own kernels, which needs no scratch and rounds nothing.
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
    /// Returns how many neighbouring activations share a scale, if they are rounded.
    pub fn group_len(self) -> Option<usize> {
        match self {
            Self::None => None,
            Self::Int8Per16 => Some(16),
            Self::Int8Per32 => Some(32),
        }
    }
}

/// A kernel with the buffers to run it on.
#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    /// The task's operands, then the kernel's scratch. Each may be larger than it needs to be.
    pub buffers: Vec<Buffer>,
    /// The host's step, where the launch begins a layer of experts on an expert cache.
    pub host_step: Option<HostStep>,
}

impl Launch {
    /// Returns a launch that needs nothing of the host.
    pub fn new(kernel: Kernel, buffers: Vec<Buffer>) -> Self {
        Self { kernel, buffers, host_step: None }
    }
}

/// A captured list of launches, which a device can replay with one call.
#[derive(Clone, Debug)]
pub struct Recording(pub Handle);

/// A read that has been queued.
pub trait Readback: Send {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>>;
}

/// A synchronous device returns the bytes themselves as its read.
impl Readback for Vec<u8> {
    fn wait(self: Box<Self>, _: Duration) -> Result<Vec<u8>> {
        Ok(*self)
    }
}
