use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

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
    /// The driver reported a failure, or the device was lost.
    #[error("{device} failed: {message}")]
    Device { device: String, message: String },
    #[error("{device} gave no answer within {:.0} s", waited.as_secs_f32())]
    Timeout { device: String, waited: Duration },
    /// The device computed something other than what the graph means.
    #[error("{0}")]
    Wrong(String),
}
