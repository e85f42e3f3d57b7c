//! The engine's errors, and what a caller can do about each.

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files, its settings or a prompt could not be used.
    #[error(transparent)]
    Model(#[from] strata_models::Error),
    /// The graph could not be built, or put on the device.
    #[error(transparent)]
    Graph(#[from] strata_core::Error),
    /// A setting or a request cannot be honoured.
    #[error("{0}")]
    Input(String),
    /// The model does not fit. The message has the numbers, and what to try.
    #[error("{0}")]
    NoRoom(String),
    /// The device failed in the middle of a request.
    #[error("{cause}, in {step}")]
    Step { step: String, cause: strata_core::Error },
    /// The model computed a NaN or an infinity, so no token can be trusted.
    #[error(
        "the logits at position {position} are not finite: the weights are damaged, or the device \
         computed them wrongly; `parity` tells which"
    )]
    NonFinite { position: usize },
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file, a setting or the request has to change.
    Input,
    /// The device, the operating system or the engine itself failed, or a weights file changed.
    Failed,
    /// The results were wrong, and have been withheld.
    Wrong,
}

impl Error {
    /// Makes the error for a failure that no input of the caller's has caused.
    pub fn internal(message: impl Into<String>) -> Self {
        strata_core::Error::Internal(message.into()).into()
    }

    /// Returns the usual cause and what to try, if a device hung or was lost.
    pub fn likely_cause(&self) -> Option<String> {
        match self {
            Self::Graph(cause) | Self::Step { cause, .. } => cause.likely_cause(),
            _ => None,
        }
    }

    /// Returns whether a device has hung or is lost, so that it does no more work.
    pub fn is_device_lost(&self) -> bool {
        matches!(self, Self::Graph(cause) | Self::Step { cause, .. } if cause.is_device_lost())
    }

    /// Returns whether the input, the machine or the results are at fault.
    pub fn kind(&self) -> ErrorKind {
        use strata_core::Error::{Device, During, Internal, ShortOfRam, Timeout, Wrong};
        match self {
            Self::NonFinite { .. } | Self::Graph(Wrong(_)) | Self::Step { cause: Wrong(_), .. } => {
                ErrorKind::Wrong
            }
            Self::Step { .. }
            | Self::Model(strata_models::Error::Changed { .. })
            | Self::Graph(
                Device { .. } | During { .. } | Internal(_) | Timeout { .. } | ShortOfRam { .. },
            ) => ErrorKind::Failed,
            Self::Model(_) | Self::Graph(_) | Self::Input(_) | Self::NoRoom(_) => ErrorKind::Input,
        }
    }
}
