//! The code that all GPU backends share, since they all run the kernels of `strata_shaders`.
//!
//! A backend compiles a task by giving its kernel plan to [`build_kernel`], with an [`OnceMap`] so
//! that each shader is compiled once. Before every launch it calls [`checked_dispatches`]. The
//! functions in `transfer` cut uploads into chunks and dispatches, and those in `submission` keep
//! work within the driver's timeout.
//!
//! A weight that is larger than one binding is cut into slabs of whole rows or whole experts. Each
//! slab is one [`Allocation`].

mod kernel;
mod once_map;
mod submission;
mod transfer;

use std::time::Duration;

use strata_core::Error;

pub(crate) use self::kernel::*;
pub(crate) use self::once_map::OnceMap;
pub(crate) use self::submission::*;
pub(crate) use self::transfer::*;

/// The deadline of a wait for which the caller gives none.
pub(crate) const DEFAULT_DEADLINE: Duration = Duration::from_secs(120);

/// Returns the error for an object, such as a buffer, that another device made.
pub(crate) fn foreign(object: &str) -> Error {
    Error::Input(format!("a {object} was given to a device that did not make it"))
}
