//! Stops work while the machine can still respond. Once RAM has run out, the kernel kills a process
//! of its own choosing, and Intel's xe driver livelocks.
//!
//! It acts only on Linux. Windows and macOS page memory out instead, and Windows counts the pages
//! of a mapped model as used, so little available RAM is no sign of danger there.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strata_core::{Device, DeviceKind, Error, Ram, Result, Watchdog};

use crate::drivers::GpuDrivers;
use crate::ram::{read_ram, read_ram_without_pool};

/// Reading the figures takes some 100 microseconds, so a check that has passed holds this long.
const INTERVAL: Duration = Duration::from_millis(50);

/// A [`Watchdog`] that fails when fewer than `floor` bytes of RAM would be available.
#[derive(Debug)]
pub(crate) struct RamWatchdog {
    root: PathBuf,
    floor: u64,
    drivers: GpuDrivers,
    /// When the figures were last read, and the bytes that may still be taken by them.
    spare: Mutex<Option<(Instant, u64)>>,
}

impl RamWatchdog {
    pub fn new(root: PathBuf, floor: u64, drivers: GpuDrivers) -> Self {
        Self { root, floor, drivers, spare: Mutex::default() }
    }

    /// Reads how many bytes over the floor would be left once `wanted` more are taken.
    fn read_spare(&self, wanted: u64) -> Result<u64> {
        let needed = self.floor.saturating_add(wanted);
        let Some(ram) = read_ram_without_pool(&self.root) else { return Ok(u64::MAX) };
        // Counting the TTM pool is slow, so that is done only when RAM is short without it.
        let Ram { available, is_confined, .. } =
            if ram.available < needed { read_ram(&self.root).unwrap_or(ram) } else { ram };
        let whose = if is_confined { "this control group" } else { "the machine" };
        let floor = self.floor;
        available.checked_sub(needed).ok_or(Error::ShortOfRam { whose, available, wanted, floor })
    }
}

impl Watchdog for RamWatchdog {
    fn check(&self, bytes: usize) -> Result<()> {
        let wanted = bytes as u64;
        let mut spare = self.spare.lock();
        *spare = Some(match *spare {
            Some((time, left)) if time.elapsed() < INTERVAL && wanted <= left => {
                (time, left - wanted)
            }
            _ => (Instant::now(), self.read_spare(wanted)?),
        });
        Ok(())
    }

    fn takes_ram(&self, device: &dyn Device) -> bool {
        let info = device.info();
        info.kind != DeviceKind::Discrete
            && self.drivers.carve_out(info).is_none()
            && !device.memory_info().is_remote
    }
}
