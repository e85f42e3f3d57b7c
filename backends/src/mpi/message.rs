//! The calls of a [`strata_core::Device`], as messages. Raw bytes may follow each message.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use strata_core::task::Task;
use strata_core::{DeviceKind, DriverLimits, Error, MemoryInfo, Result, Rounding, Spec};

/// The number that rank 0 has given to a buffer, a kernel or a recording on another rank.
pub type ObjectId = u64;

/// A message from rank 0: a call, with a number if it expects a response.
pub type RpcRequest = (Option<u64>, DeviceCall);

/// A message to rank 0: the number of a call, and its result. A value follows as the raw bytes.
pub type RpcResponse = (u64, Result<(), RemoteError>);

/// An error of another rank, reduced to the kinds that callers tell apart.
#[derive(Clone, Serialize, Deserialize)]
pub enum RemoteError {
    Refused(String),
    OutOfMemory(String),
    Timeout(Duration),
    Failed(String),
}

impl From<Error> for RemoteError {
    fn from(error: Error) -> Self {
        match error {
            Error::Input(message) | Error::Unsupported(message) => Self::Refused(message),
            Error::OutOfMemory { doing, .. } => Self::OutOfMemory(doing),
            Error::Timeout { waited, .. } => Self::Timeout(waited),
            Error::Device { message, .. } => Self::Failed(message),
            error => Self::Failed(error.to_string()),
        }
    }
}

impl RemoteError {
    /// Converts it into an error of the named device.
    pub fn into_error(self, device: String) -> Error {
        match self {
            Self::Refused(message) => Error::Unsupported(format!("{device}: {message}")),
            Self::OutOfMemory(doing) => Error::OutOfMemory { device, doing },
            Self::Timeout(waited) => Error::Timeout { device, waited },
            Self::Failed(message) => Error::Device { device, message },
        }
    }
}

/// One thing that rank 0 has another rank do. Most are methods of [`strata_core::Device`].
#[derive(Serialize, Deserialize)]
pub enum DeviceCall {
    /// Opens the device, and returns its [`RemoteInfo`].
    Open(OpenRequest),
    Allocate(ObjectId, usize),
    /// Appends the raw bytes to those of the next weight.
    WeightChunk,
    /// Loads the chunks so far as one weight, and returns the size of its buffer.
    LoadWeight(ObjectId, Spec),
    Write {
        to: ObjectId,
        offset: usize,
    },
    Copy {
        from: ObjectId,
        to: ObjectId,
        len: usize,
    },
    Read {
        from: ObjectId,
        offset: usize,
        len: usize,
    },
    /// Compiles the kernel of that index for a task, and returns an optional [`RemoteKernel`].
    Compile(ObjectId, Box<Task>, usize),
    Launch(RemoteLaunch),
    Record(ObjectId, Vec<RemoteLaunch>),
    Replay(ObjectId),
    Wait(Duration),
    Free(ObjectId),
    /// Ends the loop of the worker.
    Stop,
}

/// The device that a rank should open, in the words of the command line.
#[derive(Serialize, Deserialize)]
pub struct OpenRequest {
    pub backend: Option<String>,
    pub device: String,
    pub threads: Option<usize>,
    pub deadline: Duration,
}

/// The [`strata_core::DeviceInfo`] and the memory of the device that a rank has opened.
#[derive(Serialize, Deserialize)]
pub struct RemoteInfo {
    pub backend: String,
    pub name: String,
    pub driver: String,
    pub kind: DeviceKind,
    pub features: Vec<String>,
    pub memory: Option<u64>,
    pub max_buffer: usize,
    pub memory_info: MemoryInfo,
    pub driver_limits: DriverLimits,
}

/// The name, scratch sizes, rounding and fingerprint of a kernel on another rank.
pub type RemoteKernel = (String, Vec<usize>, Rounding, u64);

/// The kernel and the buffers of one launch on another rank.
pub type RemoteLaunch = (ObjectId, Vec<ObjectId>);

/// Encodes `value`, and appends the raw `bytes`.
pub fn encode(value: &impl Serialize, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut message = postcard::to_stdvec(value).map_err(garbled)?;
    message.extend_from_slice(bytes);
    Ok(message)
}

/// Decodes a value, and returns it with the raw bytes that follow it.
pub fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<(T, &[u8])> {
    postcard::take_from_bytes(message).map_err(garbled)
}

fn garbled(error: postcard::Error) -> Error {
    let message = format!("a message is garbled ({error}); all ranks must run the same build");
    Error::Device { device: "MPI".into(), message }
}
