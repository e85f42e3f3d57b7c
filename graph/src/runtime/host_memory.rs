//! What the planner and a session need to know of the host's RAM, in terms that name no operating
//! system and no vendor. The `strata-graph-system` crate implements both traits.

use std::fmt::Debug;
use std::sync::Arc;

use crate::{Device, DeviceInfo, Result};

/// A snapshot of the host's RAM, and of how the GPU drivers use it. Sizes are in bytes.
pub trait HostMemory: Send + Sync {
    /// Returns the size of RAM, or `None` if the system does not report it.
    fn ram(&self) -> Option<Ram>;

    /// Returns the RAM that this process holds already, without mapped files.
    fn process_ram(&self) -> u64;

    /// Returns the memory that the firmware has set aside for an integrated GPU, if that is known.
    fn carve_out(&self, device: &DeviceInfo) -> Option<CarveOut>;

    /// Returns a GPU's free memory, given what its driver reports, or `None` if that is known to
    /// mean nothing.
    fn free_memory(&self, device: &DeviceInfo, reported: u64) -> Option<u64>;

    /// Returns whether the driver of a discrete GPU pins a mirror in RAM of each buffer that
    /// another GPU reads.
    fn is_mirrored(&self, device: &DeviceInfo) -> bool;

    /// Returns the name of that RAM in the breakdown of a plan.
    fn mirror_name(&self) -> &'static str;

    /// Makes a watchdog that fails when fewer than `floor` bytes of RAM are available. Unlike the
    /// snapshot, it reads the current figures.
    fn watchdog(&self, floor: u64) -> Arc<dyn Watchdog>;
}

/// A check that stops work before the host runs out of RAM.
pub trait Watchdog: Debug + Send + Sync {
    /// Fails with [`crate::Error::ShortOfRam`] if too little RAM would be left once `bytes` more are
    /// taken. It must be cheap enough to call before every allocation and every step.
    fn check(&self, bytes: usize) -> Result<()>;

    /// Returns whether every buffer of a device comes out of the host's RAM.
    fn takes_ram(&self, device: &dyn Device) -> bool;
}

/// The size of RAM in bytes, within the limits of this process's control groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total: u64,
    /// What is free or can be reclaimed, such as the page cache and [`DriverPool::bytes`].
    pub available: u64,
    /// Whether it is a control group that sets [`Self::available`].
    pub is_confined: bool,
    pub driver_pool: DriverPool,
}

/// The pages that GPU drivers have freed and the kernel keeps for them. The kernel gives them up
/// on demand, but does not report them as available.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverPool {
    /// The pool's name in messages.
    pub name: &'static str,
    /// The pool's size, if it can be read.
    pub bytes: Option<u64>,
    /// The most that the pool keeps, if that can be read.
    pub limit: Option<u64>,
    /// The clause that follows the name where the size cannot be read: why not, and what to do.
    pub advice: &'static str,
}

/// The free bytes in the two kinds of memory of an integrated GPU that has a carve-out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CarveOut {
    /// The memory that the firmware has set aside for the GPU, which is no part of RAM.
    pub dedicated: u64,
    /// How much RAM the driver will still map for the GPU.
    pub mappable: u64,
}
