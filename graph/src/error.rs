//! The errors of building, planning and running a graph.

use std::time::Duration;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to build, plan or run a graph.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A node's inputs do not suit its op.
    #[error("node \"{node}\": {message}")]
    Node { node: String, message: String },
    /// The caller gave a wrong name, size or tensor.
    #[error("{0}")]
    Input(String),
    /// The device is absent, or the work is beyond one of its limits.
    #[error("{0}")]
    Unsupported(String),
    #[error("{device} ran out of memory while {doing}")]
    OutOfMemory { device: String, doing: String },
    /// The [`crate::Watchdog`] stopped the work.
    #[error(
        "stopped before {whose} runs out of RAM: {} MiB are left{}, and ram_floor is {} MiB",
        available >> 20,
        if wanted >> 20 > 0 { format!(", the next buffer takes {} MiB", wanted >> 20) } else { String::new() },
        floor >> 20
    )]
    ShortOfRam { whose: &'static str, available: u64, wanted: u64, floor: u64 },
    /// The driver reported a failure, or the device was lost.
    #[error("{device} failed: {message}")]
    Device { device: String, message: String },
    #[error("{device} gave no answer within {} s", waited.as_secs_f32())]
    Timeout { device: String, waited: Duration },
    /// The device was lost or hung in that step.
    #[error("{cause}, while {step}")]
    During { step: String, cause: Box<Error> },
    /// The engine itself or the operating system failed. No input of the caller's is at fault.
    #[error("internal error: {0}")]
    Internal(String),
    /// The device computed something other than what the graph means.
    #[error("{0}")]
    Wrong(String),
}

impl Error {
    /// Names the step in which the device failed. Other errors stay as they are.
    pub fn during(self, step: impl Into<String>) -> Self {
        match self {
            Self::OutOfMemory { device, .. } => Self::OutOfMemory { device, doing: step.into() },
            Self::Device { .. } | Self::Timeout { .. } => {
                Self::During { step: step.into(), cause: Box::new(self) }
            }
            other => other,
        }
    }

    /// Returns what usually makes a device hang, get lost or run short of RAM, and what to try.
    /// The advice holds for every vendor. Other errors have none.
    pub fn likely_cause(&self) -> Option<String> {
        let cause = match self {
            Self::During { cause, .. } => return cause.likely_cause(),
            Self::ShortOfRam { .. } => {
                "another program, or the GPU's driver, has taken RAM since the plan was made \
                 (close it, or give a smaller --ram)"
            }
            Self::Timeout { .. } => {
                "the driver has hung (see the system's log), or the step is slower than the \
                 deadline (raise runtime.deadline, or lower runtime.prefill_chunk)"
            }
            Self::Device { .. } if self.is_device_lost() => {
                "the driver reset the device after a fault or a long step (see the system's log, \
                 and try a lower runtime.prefill_chunk)"
            }
            _ => return None,
        };
        Some(cause.into())
    }

    /// Returns whether the device has hung or is lost, so that it does no more work.
    pub fn is_device_lost(&self) -> bool {
        match self {
            Self::During { cause, .. } => cause.is_device_lost(),
            Self::Timeout { .. } => true,
            Self::Device { message, .. } => message.contains("lost"),
            _ => false,
        }
    }

    /// Returns whether a driver or a compiler declined one call, which leaves the device able to
    /// do the same work in another way.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Unsupported(_) | Self::Device { .. }) && !self.is_device_lost()
    }

    /// Returns whether a program whose recording failed in this way can still run eagerly.
    pub(crate) fn spares_eager_mode(&self) -> bool {
        matches!(self, Self::Wrong(_) | Self::OutOfMemory { .. } | Self::Unsupported(_))
    }
}
