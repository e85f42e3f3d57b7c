//! Runs a command as one MPI job. Rank 0 runs it as usual, and the other ranks lend it a device.

use std::sync::{Arc, OnceLock};

use strata_graph::graph::{self, Device, MpiWorld};
use strata_graph::{ErrorKind, RuntimeSettings};

use crate::failure::{Failure, Result};
use crate::io::console::note;

static WORLD: OnceLock<MpiWorld> = OnceLock::new();

/// Runs `command` on rank 0, or where no launcher started this process. Other ranks serve it.
pub fn run(command: impl FnOnce() -> Result) -> Result {
    let Some(world) = MpiWorld::join(exit_with)? else { return command() };
    let world = WORLD.get_or_init(|| world);
    let result = if world.rank() == 0 { command() } else { world.serve().map_err(Failure::from) };
    // After a failure a rank may be stuck. The launcher ends all when one exits without finalizing.
    if !matches!(result, Err(Failure::Error(ErrorKind::Failed, _))) {
        world.finalize();
    }
    result
}

/// Opens a device on each rank, as one group. Returns `None` where this process is alone.
pub fn device(runtime: &RuntimeSettings) -> Result<Option<Arc<dyn Device>>> {
    let Some(world) = WORLD.get().filter(|world| world.size() > 1) else { return Ok(None) };
    let backend = runtime.backend.as_deref();
    let devices = runtime.device.as_deref();
    Ok(Some(world.open(backend, devices, runtime.threads, runtime.deadline())?))
}

/// Returns whether this process is one of several ranks.
#[cfg(feature = "serve")]
pub fn is_job() -> bool {
    WORLD.get().is_some_and(|world| world.size() > 1)
}

fn exit_with(error: graph::Error) -> ! {
    note(format_args!("error: {error}"));
    std::process::exit(1)
}
