//! How the kernel's GPU drivers use RAM, from what they report in sysfs.

use std::path::Path;

use strata_core::{CarveOut, DeviceInfo, DeviceKind, MirrorLabels};

use crate::files::{read_number, read_text};

pub(crate) const XE_MIRROR: MirrorLabels = MirrorLabels {
    part: "xe's mirror",
    limit: "its part of RAM, where the xe driver mirrors each card's memory",
};

/// Every integrated GPU of Intel's has this PCI address.
const INTEL_INTEGRATED_SLOT: &str = "PCI_SLOT_NAME=0000:00:02.0";

/// The GPUs in `/sys/class/drm` whose drivers need special care in a memory plan.
#[derive(Default)]
pub(crate) struct GpuDrivers {
    /// The number of discrete GPUs that Intel's xe driver runs.
    xe_gpus: usize,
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
            drivers.xe_gpus += usize::from(has("DRIVER=xe") && !has(INTEL_INTEGRATED_SLOT));
            if let (Some(dedicated), Some(mappable)) = (free("vram"), free("gtt")) {
                drivers.amd_gpus.push(CarveOut { dedicated, mappable });
            }
        }
        drivers
    }

    /// Returns whether the device is one of several discrete GPUs under the xe driver, which then
    /// pins as much RAM as is allocated on each.
    pub fn is_mirrored(&self, device: &DeviceInfo) -> bool {
        let is_intel = device.backend == "level-zero" || device.name.contains("Intel");
        self.xe_gpus > 1 && is_intel && device.kind == DeviceKind::Discrete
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
