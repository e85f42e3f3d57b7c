//! The memory limits of the control groups that hold this process.

use std::path::Path;

use crate::files::{field, read_number, read_text};

/// The memory limit of one control group, in bytes.
pub(crate) struct CgroupLimit {
    pub limit: u64,
    /// What the group uses, without the cached files that it could drop.
    pub used: u64,
}

/// The names of the files in one version of control groups.
struct CgroupFiles {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of cached files, which count as used but can be dropped.
    cached: [&'static str; 2],
}

const V1: CgroupFiles = CgroupFiles {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cached: ["total_active_file", "total_inactive_file"],
};
const V2: CgroupFiles = CgroupFiles {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cached: ["active_file", "inactive_file"],
};

/// Returns the limit of each group that holds this process. A container may see its own group at
/// the mount's root and under its full name in `/proc`, so all ancestors are tried.
pub(crate) fn limits(root: &Path) -> Vec<CgroupLimit> {
    let listed = read_text(root.join("proc/self/cgroup")).unwrap_or_default();
    let memberships = listed.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_memory = controllers.split(',').any(|name| name == "memory");
        let files = if has_memory { &V1 } else { controllers.is_empty().then_some(&V2)? };
        Some((files, Path::new(path.trim_start_matches('/'))))
    });
    let limits = memberships.flat_map(|(files, path)| {
        path.ancestors().filter_map(|group| files.read(&root.join(files.mount).join(group)))
    });
    limits.collect()
}

impl CgroupFiles {
    /// Reads the group in that folder. Returns `None` if it has no limit.
    fn read(&self, group: &Path) -> Option<CgroupLimit> {
        let limit = self.limits.iter().filter_map(|file| read_number(group.join(file))).min()?;
        let stat = read_text(group.join("memory.stat")).unwrap_or_default();
        let cached: u64 = self.cached.iter().filter_map(|key| field(&stat, key)).sum();
        let used = read_number(group.join(self.usage)).unwrap_or(0).saturating_sub(cached);
        Some(CgroupLimit { limit, used })
    }
}
