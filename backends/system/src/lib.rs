//! What the operating system tells of RAM and of GPU drivers, and the quirks of each vendor.
//!
//! The graph and the engine know only the [`HostMemory`] and [`Watchdog`] traits. [`SystemMemory`]
//! implements the first from Linux's `/proc` and `/sys`, and makes the second. Other systems tell
//! only the size of RAM, through `portable`. [`likely_cause`] adds what is known of a vendor's
//! driver to the advice for a failed device.
//!
//! The files are read from below a root folder, which is `/` outside of tests.

mod cgroup;
mod drivers;
mod files;
mod hangs;
mod portable;
mod ram;
mod watchdog;

use std::path::PathBuf;
use std::sync::Arc;

use strata_core::{CarveOut, DeviceInfo, HostMemory, Ram, Watchdog};

use drivers::GpuDrivers;
pub use hangs::likely_cause;
pub use portable::HostInfo;
pub use ram::{peak_rss, read_ram};
use watchdog::RamWatchdog;

/// The host's RAM and GPU drivers, as they were when it was read.
pub struct SystemMemory {
    root: PathBuf,
    ram: Option<Ram>,
    process_ram: u64,
    drivers: GpuDrivers,
}

impl SystemMemory {
    /// Reads `proc` and `sys` under `root`.
    pub fn read(root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        Self {
            ram: read_ram(&root),
            process_ram: ram::process_ram(&root).unwrap_or(0),
            drivers: GpuDrivers::read(&root),
            root,
        }
    }
}

impl HostMemory for SystemMemory {
    fn ram(&self) -> Option<Ram> {
        self.ram
    }

    fn process_ram(&self) -> u64 {
        self.process_ram
    }

    fn carve_out(&self, device: &DeviceInfo) -> Option<CarveOut> {
        self.drivers.carve_out(device)
    }

    fn free_memory(&self, device: &DeviceInfo, reported: u64) -> Option<u64> {
        let pooled = self.ram.and_then(|ram| ram.driver_pool.bytes).unwrap_or(0);
        self.drivers.free_memory(device, reported, pooled)
    }

    fn is_mirrored(&self, device: &DeviceInfo) -> bool {
        self.drivers.is_mirrored(device)
    }

    fn mirror_name(&self) -> &'static str {
        "xe's mirror"
    }

    fn watchdog(&self, floor: u64) -> Arc<dyn Watchdog> {
        Arc::new(RamWatchdog::new(self.root.clone(), floor, self.drivers.clone()))
    }
}
