//! Stops work while the machine can still respond. Once RAM has run out, the kernel kills a process
//! of its own choosing, and Intel's xe driver livelocks.
//!
//! It acts only on Linux. Windows and macOS page memory out instead, and Windows counts the pages
//! of a mapped model as used, so little available RAM is no sign of danger there.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strata_core::{Error, Ram, Result, Watchdog};

use crate::ram::{read_ram, read_ram_without_pool};

/// Reading the figures takes some 100 microseconds, so a check that has passed holds this long.
const INTERVAL: Duration = Duration::from_millis(50);

/// A [`Watchdog`] that fails when fewer than `floor` bytes of RAM are available.
#[derive(Debug)]
pub(crate) struct RamWatchdog {
    root: PathBuf,
    floor: u64,
    last_passed: Mutex<Option<Instant>>,
}

impl RamWatchdog {
    pub fn new(root: PathBuf, floor: u64) -> Self {
        Self { root, floor, last_passed: Mutex::default() }
    }
}

impl Watchdog for RamWatchdog {
    fn check(&self) -> Result<()> {
        let mut last_passed = self.last_passed.lock();
        if last_passed.is_some_and(|time| time.elapsed() < INTERVAL) {
            return Ok(());
        }
        // Counting the TTM pool is slow, so that is done only when RAM is short without it.
        let is_short = |ram: &Ram| ram.available < self.floor;
        let short = read_ram_without_pool(&self.root).filter(is_short);
        let Some(ram) = short.and_then(|_| read_ram(&self.root)).filter(is_short) else {
            *last_passed = Some(Instant::now());
            return Ok(());
        };
        let whose = if ram.is_confined { "this control group" } else { "the machine" };
        Err(Error::ShortOfRam { whose, available: ram.available, floor: self.floor })
    }
}
