//! Plans several models on one machine, and tells which of them fit together.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use strata_core::{HostMemory, MemoryInfo};
use strata_models::Checkpoint;

use super::budget::Budget;
use super::machine::{Machine, TargetDevice};
use crate::{Config, Memory, Result};

/// The name of RAM in a [`Footprint`]. A device is named by its label, such as `cuda:0`.
pub(super) const RAM: &str = "RAM";

/// A machine's memory as it was while no model was loaded. Every model is planned from these
/// figures, so its plan does not depend on which others are loaded at the time.
#[derive(Clone)]
pub struct SharedMachine {
    host: Arc<dyn HostMemory>,
    /// The memory of each device when it was first seen, which is before any model has used it.
    devices: Arc<Mutex<HashMap<String, MemoryInfo>>>,
    vram: Option<u64>,
    ram: Option<u64>,
}

/// What a model takes of each device's memory and of RAM.
#[derive(Clone, Debug, Default)]
pub struct Footprint(BTreeMap<String, Claim>);

/// The bytes that a model takes of one memory, and the most that all models may take of it. Neither
/// includes what the process holds once for all of them, such as a driver's context.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Claim {
    pub bytes: u64,
    /// It is `u64::MAX` where there is no limit.
    pub limit: u64,
}

impl SharedMachine {
    /// Starts from a snapshot of the host. `vram` and `ram` cap all models together.
    pub fn new(host: impl HostMemory + 'static, vram: Option<u64>, ram: Option<u64>) -> Self {
        Self { host: Arc::new(host), devices: Arc::default(), vram, ram }
    }

    /// Plans a language model as if it were alone. It then leaves room for the first of `neighbours`
    /// that costs it nothing but some of its KV cache, prefill chunk or expert cache, since those
    /// would otherwise take all the memory that is left.
    pub fn plan(
        &self,
        model: &Checkpoint,
        machine: &mut Machine,
        config: &Config,
        neighbours: &[Footprint],
    ) -> Result<(Budget, Footprint)> {
        self.adopt(machine);
        let alone = Budget::new(model, machine, config)?;
        let footprint = self.footprint(machine, config, &alone.usage, alone.ram.total());
        let is_small = |neighbour: &&Footprint| {
            neighbour.claims().all(|(_, claim)| claim.bytes <= claim.limit / 4)
        };
        for neighbour in neighbours.iter().filter(is_small) {
            if footprint.fits_beside(neighbour) {
                break;
            }
            machine.set_aside = neighbour.clone();
            let smaller = Budget::new(model, machine, config);
            machine.set_aside = Footprint::default();
            if let Some(smaller) = smaller.ok().filter(|smaller| smaller.is_placed_like(&alone)) {
                let footprint =
                    self.footprint(machine, config, &smaller.usage, smaller.ram.total());
                return Ok((smaller, footprint));
            }
        }
        Ok((alone, footprint))
    }

    /// Returns the footprint of a graph that needs `memory`. Of several devices, each is taken to
    /// hold all of it.
    pub fn graph_footprint(
        &self,
        memory: Memory,
        machine: &mut Machine,
        config: &Config,
    ) -> Footprint {
        self.adopt(machine);
        let with_bytes = |x: &TargetDevice| (x.clone(), memory.total() as u64 + x.overhead());
        let usage = Vec::from_iter(machine.named.iter().map(with_bytes));
        let in_ram = usage.iter().filter(|(x, _)| x.is_cpu() || machine.takes_ram(x));
        let in_ram: u64 = in_ram.map(|(_, bytes)| bytes).sum();
        self.footprint(machine, config, &usage, in_ram + machine.process_overhead(&machine.named))
    }

    /// Replaces the figures of a machine's own survey.
    fn adopt(&self, machine: &mut Machine) {
        machine.host = self.host.clone();
        machine.shared = Some(self.clone());
        self.restore(&mut machine.named);
        if let Some(gpus) = machine.extra_gpus.get_mut() {
            self.restore(gpus);
        }
    }

    /// Gives each device the memory that it had when it was first seen.
    pub(super) fn restore(&self, targets: &mut [TargetDevice]) {
        let mut devices = self.devices.lock();
        for target in targets {
            let first = devices.entry(target.label.clone());
            target.memory = *first.or_insert_with(|| target.device.memory_info());
        }
    }

    /// Holds the bytes on each device, and those in RAM, against the limits for all models.
    fn footprint(
        &self,
        machine: &Machine,
        config: &Config,
        usage: &[(TargetDevice, u64)],
        ram: u64,
    ) -> Footprint {
        let config = Config { vram: self.vram, ram: self.ram, ..config.clone() };
        let targets = Vec::from_iter(usage.iter().map(|(target, _)| target.clone()));
        let mut claims = BTreeMap::<String, Claim>::new();
        let mut add = |memory: &str, bytes: u64, limit: u64, common: u64| {
            let claim = claims.entry(memory.into()).or_default();
            let limit = if limit == u64::MAX { limit } else { limit.saturating_sub(common) };
            claim.bytes += bytes.saturating_sub(common);
            claim.limit = claim.limit.saturating_add(limit);
        };
        for (target, bytes) in usage {
            let limit = machine.device_limit(target, &targets, &config);
            if !target.is_cpu() || limit.bytes.is_some() {
                add(&target.label, *bytes, limit.usable(), target.memory.context / target.sharers);
            }
        }
        add(RAM, ram, machine.ram_limit(&config).usable(), machine.host.process_ram());
        Footprint(claims)
    }
}

impl Footprint {
    /// Returns the name of each memory, with the claim on it.
    pub fn claims(&self) -> impl Iterator<Item = (&str, Claim)> {
        self.0.iter().map(|(memory, claim)| (memory.as_str(), *claim))
    }

    /// Returns the bytes that it takes of one memory.
    pub fn bytes_of(&self, memory: &str) -> u64 {
        self.0.get(memory).map_or(0, |claim| claim.bytes)
    }

    /// Returns the footprint of both together.
    pub fn plus(mut self, other: &Self) -> Self {
        for (memory, claim) in other.claims() {
            self.0.entry(memory.into()).or_insert(Claim { bytes: 0, ..claim }).bytes += claim.bytes;
        }
        self
    }

    /// Returns whether each memory that both use has room for both.
    pub fn fits_beside(&self, other: &Self) -> bool {
        self.claims().all(|(memory, claim)| {
            let taken = other.bytes_of(memory);
            taken == 0 || claim.bytes.saturating_add(taken) <= claim.limit
        })
    }
}
