//! How the kernel's GPU drivers use RAM, from what they report in sysfs.

use std::path::Path;

use strata_core::{CarveOut, DeviceInfo, DeviceKind};

use crate::files::{read_number, read_text};

/// Every integrated GPU of Intel's has this PCI address.
const INTEL_INTEGRATED_SLOT: &str = "PCI_SLOT_NAME=0000:00:02.0";
/// The bits of `CAP_SYS_ADMIN` and `CAP_PERFMON`. Either lets a process see i915's free memory.
const MAY_MONITOR: u64 = 1 << 21 | 1 << 38;

/// The GPUs in `/sys/class/drm` whose drivers need special care in a memory plan.
#[derive(Clone, Debug, Default)]
pub(crate) struct GpuDrivers {
    /// The number of discrete GPUs that Intel's xe driver runs.
    xe_gpus: usize,
    /// Whether the i915 driver runs a discrete GPU, and tells this process that all of it is free.
    is_i915_blind: bool,
    /// The free VRAM and GTT of each AMD GPU. The VRAM of an APU is its carve-out.
    amd_gpus: Vec<CarveOut>,
}

impl GpuDrivers {
    pub fn read(root: &Path) -> Self {
        let mut drivers = Self::default();
        let entries = std::fs::read_dir(root.join("sys/class/drm")).into_iter().flatten().flatten();
        // Connectors, such as `card0-DP-1`, and render nodes are the same GPUs again.
        let is_gpu = |name: &str| name.strip_prefix("card").is_some_and(|x| !x.contains('-'));
        for entry in entries.filter(|entry| is_gpu(&entry.file_name().to_string_lossy())) {
            let folder = entry.path().join("device");
            let uevent = read_text(folder.join("uevent")).unwrap_or_default();
            let has = |wanted: &str| uevent.lines().any(|line| line == wanted);
            let free = |kind: &str| {
                let read = |part: &str| read_number(folder.join(format!("mem_info_{kind}_{part}")));
                Some(read("total")?.saturating_sub(read("used")?))
            };
            let is_discrete = !has(INTEL_INTEGRATED_SLOT);
            drivers.xe_gpus += usize::from(has("DRIVER=xe") && is_discrete);
            drivers.is_i915_blind |= has("DRIVER=i915") && is_discrete && !may_monitor(root);
            if let (Some(dedicated), Some(mappable)) = (free("vram"), free("gtt")) {
                drivers.amd_gpus.push(CarveOut { dedicated, mappable });
            }
        }
        drivers
    }

    /// Corrects the free memory that a GPU's driver has `reported`. `pooled` is the size of the TTM
    /// page pool.
    pub fn free_memory(&self, device: &DeviceInfo, reported: u64, pooled: u64) -> Option<u64> {
        let is_level_zero = device.backend == "level-zero";
        let is_intel = is_level_zero || device.name.contains("Intel");
        match device.kind {
            DeviceKind::Discrete if is_intel && self.is_i915_blind => None,
            // Level Zero derives its figure from `MemAvailable`, which leaves the pool out.
            DeviceKind::Integrated if is_level_zero => Some(reported.saturating_add(pooled)),
            _ => Some(reported),
        }
    }

    /// Returns whether the device is one of several discrete GPUs under the xe driver, which pins
    /// a copy in RAM of each buffer that Level Zero lets another GPU read.
    pub fn is_mirrored(&self, device: &DeviceInfo) -> bool {
        self.xe_gpus > 1 && device.backend == "level-zero" && device.kind == DeviceKind::Discrete
    }

    /// Returns the carve-out of an AMD APU. Beside a second AMD GPU it returns `None`, since
    /// nothing here tells which figures are whose.
    pub fn carve_out(&self, device: &DeviceInfo) -> Option<CarveOut> {
        let is_amd = device.backend == "hip" || device.name.contains("AMD");
        match self.amd_gpus[..] {
            [apu] if is_amd && device.kind == DeviceKind::Integrated => Some(apu),
            _ => None,
        }
    }
}

fn may_monitor(root: &Path) -> bool {
    let status = read_text(root.join("proc/self/status")).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok());
    mask.is_some_and(|mask| mask & MAY_MONITOR != 0)
}
