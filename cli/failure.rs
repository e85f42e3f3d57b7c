//! How a command ends when it does not succeed.

use std::io;
use std::process::ExitCode;

use strata_graph::{Error, ErrorKind};

/// A result whose error ends the command.
pub type Result<T = ()> = std::result::Result<T, Failure>;

/// The exit code by which shells report a process that Ctrl-C has ended.
pub const INTERRUPTED: u8 = 130;

/// The reason that a command ends early, which decides its exit code.
#[derive(Debug)]
pub enum Failure {
    Error(ErrorKind, String),
    Interrupted,
    /// The reader of stdout has closed it, as `head` does.
    OutputClosed,
}

impl Failure {
    /// Makes the failure for a mistake in the user's flags or files.
    pub fn input(message: impl Into<String>) -> Self {
        Self::Error(ErrorKind::Input, message.into())
    }

    /// Makes the failure for a fault of the operating system, which no input has caused.
    pub fn system(why: impl std::fmt::Display) -> Self {
        Self::Error(ErrorKind::Failed, why.to_string())
    }

    /// Returns a converter for the errors of writing `what`. A closed pipe is not reported.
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
