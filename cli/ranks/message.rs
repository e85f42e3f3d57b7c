//! The calls of a [`strata_core::Device`], as messages. Each may be followed by raw bytes.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use strata_core::task::Task;
use strata_core::{DeviceKind, Error, MemoryInfo, Result, Rounding, Spec};

/// A buffer, kernel or recording, by the number that rank 0 gave it.
pub type Id = u64;

/// A request, and if it wants an answer, the number that that will carry.
pub type Call = (Option<u64>, Request);

/// The number of a call and its result. A value follows as the raw bytes.
pub type Answer = (u64, Result<(), Fault>);

/// An error, in the kinds that callers tell apart.
#[derive(Clone, Serialize, Deserialize)]
pub enum Fault {
    Refused(String),
    OutOfMemory(String),
    Timeout(Duration),
    Failed(String),
}

impl From<Error> for Fault {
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

impl Fault {
    pub fn of(self, device: String) -> Error {
        match self {
            Self::Refused(message) => Error::Unsupported(format!("{device}: {message}")),
            Self::OutOfMemory(doing) => Error::OutOfMemory { device, doing },
            Self::Timeout(waited) => Error::Timeout { device, waited },
            Self::Failed(message) => Error::Device { device, message },
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Gives a [`Description`].
    Open(Choice),
    Allocate(Id, usize),
    /// Adds its bytes to those of the next weight.
    Piece,
    /// Gives the buffer's size.
    LoadWeight(Id, Spec),
    Write {
        to: Id,
        offset: usize,
    },
    Copy {
        from: Id,
        to: Id,
        len: usize,
    },
    Read {
        from: Id,
        offset: usize,
        len: usize,
    },
    /// Gives an `Option` of [`Compiled`].
    Compile(Id, Box<Task>, usize),
    Launch(Launched),
    Record(Id, Vec<Launched>),
    Replay(Id),
    Wait(Duration),
    Free(Id),
    Leave,
}

#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub backend: Option<String>,
    pub device: String,
    pub threads: Option<usize>,
    pub deadline: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub backend: String,
    pub name: String,
    pub driver: String,
    pub kind: DeviceKind,
    pub features: Vec<String>,
    pub memory: Option<u64>,
    pub max_buffer: usize,
    pub room: MemoryInfo,
}

/// A kernel's name, scratch, rounding and fingerprint.
pub type Compiled = (String, Vec<usize>, Rounding, u64);

/// A kernel and its buffers.
pub type Launched = (Id, Vec<Id>);

pub fn encode(value: &impl Serialize, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut message = postcard::to_stdvec(value).map_err(garbled)?;
    message.extend_from_slice(bytes);
    Ok(message)
}

pub fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<(T, &[u8])> {
    postcard::take_from_bytes(message).map_err(garbled)
}

fn garbled(error: postcard::Error) -> Error {
    let message = format!("a message is garbled ({error}); all ranks must run the same build");
    Error::Device { device: "MPI".into(), message }
}
