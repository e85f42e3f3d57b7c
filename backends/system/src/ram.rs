//! The RAM of the host and of this process.

use std::path::Path;

use strata_core::{DriverPool, Ram};

use crate::files::{field, read_number, read_text};
use crate::{cgroup, portable};

/// Where pages are larger than this, the TTM pool is undercounted, which is the safe side.
const PAGE_BYTES: u64 = 4096;

/// The kernel's pool of freed GPU pages, before it is read. `MemAvailable` leaves it out.
const TTM_POOL: DriverPool = DriverPool {
    name: "TTM page pool",
    bytes: None,
    limit: None,
    advice: "which only root can read; as root, `echo 2 > /proc/sys/vm/drop_caches` empties it",
};

/// Reads the size of RAM from `proc` and `sys` under `root`. A system without them is asked in its
/// own way.
pub fn read_ram(root: &Path) -> Option<Ram> {
    read_from_files(root).or_else(|| {
        let (total, available) = portable::total_and_available_ram()?;
        Some(Ram { total, available, is_confined: false, driver_pool: TTM_POOL })
    })
}

fn read_from_files(root: &Path) -> Option<Ram> {
    let report = read_text(root.join("sys/kernel/debug/ttm/page_pool"));
    let pages = report.and_then(|report| field(&report, "total"));
    let page_limit = read_number(root.join("sys/module/ttm/parameters/page_pool_size"));
    let [bytes, limit] = [pages, page_limit].map(|pages| Some(pages?.saturating_mul(PAGE_BYTES)));
    read_with_pool(root, DriverPool { bytes, limit, ..TTM_POOL })
}

/// Reads the size of RAM without the TTM pool, whose report makes the kernel walk all its pages.
pub(crate) fn read_ram_without_pool(root: &Path) -> Option<Ram> {
    read_with_pool(root, TTM_POOL)
}

fn read_with_pool(root: &Path, driver_pool: DriverPool) -> Option<Ram> {
    let meminfo = read_text(root.join("proc/meminfo"))?;
    let total = kib_field(&meminfo, "MemTotal")?;
    let pooled = driver_pool.bytes.unwrap_or(0);
    let available = kib_field(&meminfo, "MemAvailable")?.saturating_add(pooled);
    let mut ram = Ram { total, available, is_confined: false, driver_pool };
    // Version 1 of control groups writes "no limit" as a huge number.
    for group in cgroup::limits(root).into_iter().filter(|group| group.limit < total) {
        let left = group.limit.saturating_sub(group.used);
        ram.is_confined |= left < ram.available;
        ram.total = ram.total.min(group.limit);
        ram.available = ram.available.min(left);
    }
    Some(ram)
}

/// Returns the most bytes of RAM that this process has held. It is known on Linux only.
pub fn peak_rss() -> Option<u64> {
    process_field("/".as_ref(), "VmHWM")
}

/// Returns the bytes of RAM that this process holds. On Linux that is without mapped files.
pub(crate) fn process_ram(root: &Path) -> Option<u64> {
    if root.join("proc").exists() {
        process_field(root, "RssAnon")
    } else {
        portable::process_ram()
    }
}

fn process_field(root: &Path, key: &str) -> Option<u64> {
    kib_field(&read_text(root.join("proc/self/status"))?, key)
}

/// Returns in bytes a field that is written in KiB.
fn kib_field(text: &str, key: &str) -> Option<u64> {
    Some(field(text, key)?.saturating_mul(1024))
}
