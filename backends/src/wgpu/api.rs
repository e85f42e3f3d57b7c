//! The interface through which commands reach the GPU: wgpu's own API, or Vulkan directly.

use std::time::Duration;

use strata_core::{Handle, Result};
use strata_shaders::Dispatch;
use wgpu::{BufferBinding, BufferUsages};

use super::bind_groups::Unbinder;

/// A compiled shader.
#[derive(Clone)]
pub(super) struct Pipeline(pub Handle);

/// A pipeline with its buffers and its grid. It keeps the buffers alive.
#[derive(Clone)]
pub(super) struct BoundDispatch(pub Handle);

/// The commands of one call to [`Api::submit`], which can be waited for.
pub(super) struct Submission(pub Handle);

/// One piece of work for the GPU.
#[derive(Clone)]
pub(super) enum Command {
    Dispatch(BoundDispatch),
    /// Copies some regions of one buffer to another.
    Copy {
        from: wgpu::Buffer,
        to: wgpu::Buffer,
        regions: Vec<Region>,
    },
    /// Runs what was encoded in [`Api::record`].
    #[cfg_attr(not(any(windows, target_os = "linux")), allow(dead_code))]
    Replay(Handle),
}

/// The bytes that a copy moves, and their offset in each buffer.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

/// Compiles kernels and runs commands, in order. All the buffers that it is given are its device's.
pub(super) trait Api: Send + Sync {
    /// Returns a name for the way that it compiles, which is part of a kernel's fingerprint.
    fn name(&self) -> &'static str;

    /// Returns about how long one small launch takes, with the host's time to encode and submit it.
    fn launch_time(&self) -> Duration;

    /// Allocates a buffer of zeros.
    fn allocate(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer>;

    /// Gives the host a buffer with a `MAP_` usage, once the GPU's work on it has ended.
    fn map(&self, buffer: &wgpu::Buffer) -> Result<()>;

    /// Gives a mapped buffer back to the GPU.
    fn unmap(&self, buffer: &wgpu::Buffer) -> Result<()>;

    fn compile(&self, dispatch: &Dispatch) -> Result<Pipeline>;

    /// Binds a dispatch's storage buffers, followed by the uniform with its row count if it has one.
    fn bind(
        &self,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        buffers: &[BufferBinding],
    ) -> Result<BoundDispatch>;

    /// Returns what each buffer must hold, so that dropping it releases its bind groups.
    fn unbinder(&self) -> Unbinder {
        Unbinder::default()
    }

    /// Returns commands that do what these do, and are as quick to submit as this API allows.
    fn record(&self, commands: Vec<Command>) -> Result<Vec<Command>> {
        Ok(commands)
    }

    /// Queues a write, which goes ahead of all the commands of the next submission.
    fn write(&self, to: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Submits commands. `last_writes` may wait for another device, so it runs as late as it can.
    fn submit(
        &self,
        commands: Vec<Command>,
        last_writes: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Submission>;

    /// Returns whether a submission ended before the timeout.
    fn wait(&self, submission: &Submission, timeout: Duration) -> Result<bool>;

    /// Returns whether all submissions have ended.
    fn is_idle(&self) -> Result<bool>;
}
