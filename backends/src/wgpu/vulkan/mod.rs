//! What uploads of experts need from Vulkan and wgpu lacks: pinned memory, and a second queue.

#[cfg(not(any(windows, target_os = "linux")))]
mod absent;
#[cfg(any(windows, target_os = "linux"))]
mod allocator;
#[cfg(any(windows, target_os = "linux"))]
mod copy_queue;

#[cfg(not(any(windows, target_os = "linux")))]
pub(super) use self::absent::*;
#[cfg(any(windows, target_os = "linux"))]
pub(super) use self::{allocator::*, copy_queue::*};

/// Copies that the copy queue runs together.
#[cfg_attr(not(any(windows, target_os = "linux")), allow(dead_code))]
pub(super) struct CopyBatch {
    /// The value of [`CopyQueue::used`] that it waits for.
    pub wait: u64,
    /// The value of [`CopyQueue::copied`] that it signals.
    pub signal: u64,
    /// No two of these have the same target.
    pub copies: Vec<BufferCopy>,
}

/// A copy of some regions from one buffer to another.
#[cfg_attr(not(any(windows, target_os = "linux")), allow(dead_code))]
pub(super) struct BufferCopy {
    pub from: VulkanBuffer,
    pub to: VulkanBuffer,
    pub regions: Vec<Region>,
}

/// The bytes that a copy moves, and their offset in each buffer.
pub(super) struct Region {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}
