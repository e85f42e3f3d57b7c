//! What we need from Vulkan and wgpu lacks: recordings that replay, pinned memory, and a second queue.

#[cfg(not(any(windows, target_os = "linux")))]
mod absent;
#[cfg(any(windows, target_os = "linux"))]
mod allocator;
#[cfg(any(windows, target_os = "linux"))]
mod api;
#[cfg(any(windows, target_os = "linux"))]
mod commands;
#[cfg(any(windows, target_os = "linux"))]
mod device;
#[cfg(any(windows, target_os = "linux"))]
mod hazards;
#[cfg(any(windows, target_os = "linux"))]
mod pipeline;
#[cfg(any(windows, target_os = "linux"))]
mod queue;

#[cfg(not(any(windows, target_os = "linux")))]
pub(super) use self::absent::*;
#[cfg(any(windows, target_os = "linux"))]
pub(super) use self::{allocator::*, api::VulkanApi, device::open};
use super::api::Command;

/// Copies that the copy queue runs together.
#[cfg_attr(not(any(windows, target_os = "linux")), allow(dead_code))]
pub(super) struct CopyBatch {
    /// The submission to the main queue that it waits for.
    pub wait: u64,
    /// The value that it signals.
    pub signal: u64,
    pub copies: Vec<Command>,
}
