//! How much of each memory a plan may use, and why.

use strata_core::{DeviceKind, DriverPool, Ram};

use super::machine::{Machine, TargetDevice};
use super::sharing::RAM;
use crate::{Bytes, Config};

const MIB: u64 = 1 << 20;
/// The RAM that a GPU's driver, its compiler and its staging buffers are yet to take.
const RAM_PER_GPU: u64 = 256 * MIB;

/// The most bytes that a plan may use of one device's memory, or of RAM.
#[derive(Clone, Debug)]
pub(super) struct MemoryLimit {
    /// The limit, or `None` where there is none or it is unknown.
    pub bytes: Option<u64>,
    /// The part of `bytes` that stays unused.
    pub reserve: u64,
    /// Where the limit comes from, in words for the user.
    pub basis: String,
}

impl MemoryLimit {
    fn new(bytes: u64, reserve: u64, basis: impl Into<String>) -> Self {
        Self { bytes: Some(bytes), reserve, basis: basis.into() }
    }

    /// Returns the limit that leaves the least. With none, the basis is `otherwise`.
    fn tightest(limits: impl IntoIterator<Item = Option<Self>>, otherwise: &str) -> Self {
        let none = || Self { bytes: None, reserve: 0, basis: otherwise.into() };
        limits.into_iter().flatten().min_by_key(Self::usable).unwrap_or_else(none)
    }

    fn with_more_reserve(self, bytes: u64) -> Self {
        Self { reserve: self.reserve.saturating_add(bytes), ..self }
    }

    /// Returns the limit less the reserve, or `u64::MAX` where there is no limit.
    pub fn usable(&self) -> u64 {
        self.bytes.map_or(u64::MAX, |bytes| bytes.saturating_sub(self.reserve))
    }
}

impl Machine {
    /// Returns the available RAM below which the watchdog stops a run.
    pub(super) fn ram_floor(&self, config: &Config) -> u64 {
        let default = self.host.ram().map_or(0, |ram| (ram.total / 64).min(256 * MIB));
        config.ram_floor.unwrap_or(default)
    }

    /// Returns the RAM that the process takes on these devices, whatever the model.
    pub(super) fn process_overhead(&self, targets: &[TargetDevice]) -> u64 {
        let gpus = targets.iter().filter(|target| !target.is_cpu() && !target.memory.is_remote);
        self.host.process_ram() + RAM_PER_GPU * gpus.count() as u64
    }

    /// Returns the tighter of `--ram` and what is available.
    pub(super) fn ram_limit(&self, config: &Config) -> MemoryLimit {
        let available = self.host.ram().map(|ram| {
            let reserve = (ram.available / 10).min(4096 * MIB).max(self.ram_floor(config));
            MemoryLimit::new(ram.available + self.host.process_ram(), reserve, ram_basis(&ram))
        });
        let cap = config.ram.map(|cap| MemoryLimit::new(cap, 0, "set by --ram"));
        MemoryLimit::tightest([cap, available], "this system does not tell; --ram sets one")
            .with_more_reserve(self.set_aside.bytes_of(RAM))
    }

    /// Returns whether an allocation on the device takes as much RAM. It is false for the CPU,
    /// whose RAM is counted by what it holds.
    pub(super) fn takes_ram(&self, target: &TargetDevice) -> bool {
        let is_shared = matches!(target.info().kind, DeviceKind::Integrated | DeviceKind::Software);
        is_shared && !target.memory.is_remote
    }

    /// Returns among how many of the devices RAM is divided. It is at least 1.
    pub(super) fn ram_sharers(&self, targets: &[TargetDevice]) -> u64 {
        targets.iter().filter(|target| self.takes_ram(target)).count().max(1) as u64
    }

    /// Returns the bytes that the firmware has set aside for the device, which take no RAM.
    pub(super) fn dedicated_bytes(&self, target: &TargetDevice) -> u64 {
        self.host.carve_out(target.info()).map_or(0, |carve_out| carve_out.dedicated)
    }

    /// Returns the limit of one of `targets`: the tightest of `--vram`, its own memory, and its
    /// part of RAM.
    pub(super) fn device_limit(
        &self,
        target: &TargetDevice,
        targets: &[TargetDevice],
        config: &Config,
    ) -> MemoryLimit {
        let reserve = |bytes: u64| config.reserve.unwrap_or((bytes / 32).min(1024 * MIB));
        let set_aside = self.set_aside.bytes_of(&target.label) / target.sharers;
        let cap = config.vram.map(|cap| MemoryLimit::new(cap, reserve(cap), "set by --vram"));
        if target.is_cpu() {
            // With no GPU in the list, the CPU stands in for one.
            let is_capped =
                !target.is_added_cpu && targets.iter().all(|x| x.info().kind == DeviceKind::Cpu);
            return MemoryLimit::tightest([cap.filter(|_| is_capped)], "see RAM")
                .with_more_reserve(set_aside);
        }
        let shared = match target.sharers {
            1 => String::new(),
            sharers => format!(", shared by {sharers} entries of --device"),
        };
        let free = target.memory.free.and_then(|reported| match target.memory.is_remote {
            true => Some(reported),
            false => self.host.free_memory(target.info(), reported),
        });
        let own = match (free, target.info().memory) {
            (Some(free), _) => {
                let bytes = (free + target.memory.context) / target.sharers;
                let basis = format!("free, as the driver tells{shared}");
                Some(MemoryLimit::new(bytes, reserve(bytes), basis))
            }
            (None, Some(total)) => {
                let bytes = total / target.sharers;
                // A desktop may hold some of the total, so the reserve is larger.
                let reserve = config.reserve.unwrap_or((bytes / 8).min(2048 * MIB));
                let basis =
                    format!("the total, since the driver does not tell what is free{shared}");
                Some(MemoryLimit::new(bytes, reserve, basis))
            }
            (None, None) => None,
        };
        let ram = self.part_of_ram(target, targets, config);
        let ram = ram.map(|(bytes, basis)| MemoryLimit::new(bytes, reserve(bytes), basis));
        MemoryLimit::tightest([cap, own, ram], "the driver does not tell its size; --vram sets one")
            .with_more_reserve(set_aside)
    }

    /// Returns the limit that RAM puts on a device that takes RAM, and its basis.
    fn part_of_ram(
        &self,
        target: &TargetDevice,
        targets: &[TargetDevice],
        config: &Config,
    ) -> Option<(u64, String)> {
        let ram = self.ram_limit(config);
        if ram.bytes.is_none() || !self.takes_ram(target) {
            return None;
        }
        let sharers = self.ram_sharers(targets);
        let part = ram.usable().saturating_sub(self.process_overhead(targets)) / sharers;
        Some(match self.host.carve_out(target.info()) {
            Some(carve_out) => {
                let bytes = part.min(carve_out.mappable / sharers) + carve_out.dedicated / sharers;
                let dedicated = Bytes(carve_out.dedicated);
                (bytes, format!("the RAM that it can map, and {dedicated} set aside for it"))
            }
            None => (part, "the RAM that it shares with the host".into()),
        })
    }

    /// Returns a remark on the RAM that may lie in the drivers' pool, where an integrated GPU is
    /// used and the size of the pool cannot be read.
    pub(super) fn driver_pool_remark(&self) -> Option<String> {
        let ram = self.host.ram().filter(|x| x.driver_pool.bytes.is_none() && !x.is_confined)?;
        let DriverPool { name, limit, advice, .. } = ram.driver_pool;
        let hidden = limit?.min(ram.total.saturating_sub(ram.available));
        let is_integrated = |target: &TargetDevice| target.info().kind == DeviceKind::Integrated;
        (hidden > 0 && self.named.iter().any(is_integrated)).then(|| {
            let hidden = Bytes(hidden);
            format!("up to {hidden} more RAM may lie unused in the kernel's {name}, {advice}")
        })
    }
}

/// Says where the figure for available RAM comes from.
fn ram_basis(ram: &Ram) -> String {
    match ram.driver_pool.bytes.filter(|&pooled| pooled > 0) {
        _ if ram.is_confined => format!("left of the control group's {}", Bytes(ram.total)),
        Some(pooled) => {
            format!("available, with {} in the {}", Bytes(pooled), ram.driver_pool.name)
        }
        None => format!("available, of {}", Bytes(ram.total)),
    }
}
