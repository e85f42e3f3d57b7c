//! How a command ends when it does not succeed.

use std::io;
use std::process::ExitCode;

use strata_graph::{Error, ErrorKind};

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// As shells report a process that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

#[derive(Debug)]
pub enum Failure {
    Error(ErrorKind, String),
    Interrupted,
    /// Whoever read stdout has had enough, as `head` does.
    OutputClosed,
}

impl Failure {
    pub fn input(message: impl Into<String>) -> Self {
        Self::Error(ErrorKind::Input, message.into())
    }

    /// Makes the failure for a fault of the operating system, which no input has caused.
    pub fn system(why: impl std::fmt::Display) -> Self {
        Self::Error(ErrorKind::Failed, why.to_string())
    }

    pub fn writing(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::Error(ErrorKind::Failed, format!("cannot write {what}: {error}")),
        }
    }

    pub fn exit_code(self) -> ExitCode {
        ExitCode::from(match self {
            Self::OutputClosed => 0,
            Self::Error(ErrorKind::Input, _) => 2,
            Self::Error(ErrorKind::Wrong, _) => 3,
            Self::Error(..) => 1,
            Self::Interrupted => INTERRUPTED,
        })
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let cause =
            strata_graph::diagnose(&error).map(|cause| format!("\n  likely cause: {cause}"));
        Self::Error(error.kind(), format!("{error}{}", cause.unwrap_or_default()))
    }
}
