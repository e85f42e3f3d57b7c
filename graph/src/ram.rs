//! The host's memory, as Linux tells it, and a watch on it.
//!
//! Everything is read from below a root, which is `/` outside of tests.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Where pages are larger, the pool is counted short, which is the safe side.
const PAGE: u64 = 4096;
/// A look takes some 100 microseconds, and this is how often the watchdog takes one.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// RAM, within the limits of this process's control groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ram {
    pub total: u64,
    /// What is free or can be taken back, such as the page cache and [`Self::pooled`].
    pub available: u64,
    /// Whether it is a control group that sets [`Self::available`].
    pub is_confined: bool,
    /// Pages that GPU drivers have freed into the kernel's TTM pool, if that can be read. The
    /// kernel gives them up on demand, but leaves them out of `MemAvailable`.
    pub pooled: Option<u64>,
    /// The most that the pool keeps.
    pub pool_limit: Option<u64>,
}

impl Ram {
    /// `None` where there is no `/proc`.
    pub fn read(root: &Path) -> Option<Self> {
        let pool = text(root.join("sys/kernel/debug/ttm/page_pool"));
        let pooled = pool.and_then(|pool| field(&pool, "total")).map(|x| x.saturating_mul(PAGE));
        let limit = number(root.join("sys/module/ttm/parameters/page_pool_size"));
        let pool_limit = limit.map(|pages| pages.saturating_mul(PAGE));
        Some(Self { pool_limit, ..Self::with_pool(root, pooled)? })
    }

    fn with_pool(root: &Path, pooled: Option<u64>) -> Option<Self> {
        let info = text(root.join("proc/meminfo"))?;
        let [total, available] =
            ["MemTotal", "MemAvailable"].map(|key| Some(field(&info, key)?.saturating_mul(1024)));
        let (total, available) = (total?, available?.saturating_add(pooled.unwrap_or(0)));
        let mut ram = Self { total, available, is_confined: false, pooled, pool_limit: None };
        // Version 1 writes "no limit" as a huge number.
        for (limit, used) in groups(root).into_iter().filter(|&(limit, _)| limit < total) {
            let left = limit.saturating_sub(used);
            ram.is_confined |= left < ram.available;
            (ram.total, ram.available) = (ram.total.min(limit), ram.available.min(left));
        }
        Some(ram)
    }
}

/// The files of one version of control groups.
struct Version {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of cached files, which count as used but can be dropped.
    cached: [&'static str; 2],
}

const V1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cached: ["total_active_file", "total_inactive_file"],
};
const V2: Version = Version {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cached: ["active_file", "inactive_file"],
};

/// The limit and the use of each group that holds this process. A container may see its own group
/// at the mount's root and under its full name in `/proc`, so all ancestors are tried.
fn groups(root: &Path) -> Vec<(u64, u64)> {
    let listed = text(root.join("proc/self/cgroup")).unwrap_or_default();
    let memberships = listed.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_memory = controllers.split(',').any(|name| name == "memory");
        let version = if has_memory { &V1 } else { controllers.is_empty().then_some(&V2)? };
        Some((version, Path::new(path.trim_start_matches('/'))))
    });
    let each = memberships.flat_map(|(version, path)| {
        path.ancestors().filter_map(|group| version.read(&root.join(version.mount).join(group)))
    });
    each.collect()
}

impl Version {
    fn read(&self, group: &Path) -> Option<(u64, u64)> {
        let limit = self.limits.iter().filter_map(|file| number(group.join(file))).min()?;
        let stat = text(group.join("memory.stat")).unwrap_or_default();
        let cached: u64 = self.cached.iter().filter_map(|key| field(&stat, key)).sum();
        Some((limit, number(group.join(self.usage)).unwrap_or(0).saturating_sub(cached)))
    }
}

fn text(path: PathBuf) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

fn number(path: PathBuf) -> Option<u64> {
    text(path)?.trim().parse().ok()
}

/// The first number on the line that starts with the word `key`.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split([' ', '\t', ':']).filter(|word| !word.is_empty());
        words.next().filter(|&word| word == key).and(words.next())?.parse().ok()
    })
}

/// Stops work while the machine can still respond. Past that point the kernel kills a process of
/// its own choosing, and Intel's xe driver livelocks.
#[derive(Debug)]
pub struct Watchdog {
    root: PathBuf,
    floor: u64,
    last_passed: Mutex<Option<Instant>>,
}

impl Watchdog {
    /// It objects when fewer than `floor` bytes are available.
    pub fn new(root: PathBuf, floor: u64) -> Self {
        Self { root, floor, last_passed: Mutex::default() }
    }

    /// Cheap enough to call before every allocation and every step.
    pub fn check(&self) -> Result<()> {
        let mut last_passed = self.last_passed.lock().unwrap_or_else(PoisonError::into_inner);
        if last_passed.is_some_and(|time| time.elapsed() < WATCH_INTERVAL) {
            return Ok(());
        }
        // Counting the pool walks all its pages, so that is done only when it matters.
        let is_short = |ram: &Ram| ram.available < self.floor;
        let short = Ram::with_pool(&self.root, None).filter(is_short);
        let Some(ram) = short.and_then(|_| Ram::read(&self.root)).filter(is_short) else {
            *last_passed = Some(Instant::now());
            return Ok(());
        };
        let whose = if ram.is_confined { "this control group" } else { "the machine" };
        Err(Error::ShortOfRam { whose, available: ram.available, floor: self.floor })
    }
}
