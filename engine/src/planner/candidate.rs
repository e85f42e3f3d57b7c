//! One way to run a model, held against the limits.

use strata_core::Layer;
use strata_models::Residence;

use super::account::Account;
use super::assignment::Assignment;
use super::machine::{Machine, TargetDevice};
use super::needs::MemoryNeeds;
use super::vision::VISION_PART;
use crate::Config;
use crate::kv_cache::PromptCacheOptions;

/// The name by which users know the host's lookup table, as a part of RAM's account.
pub(super) const LOOKUP_TABLE_PART: &str = "n-gram table";

/// The largest prompt cache that the planner picks.
const MAX_CACHE_RAM: u64 = 8 << 30;
/// The same where the system does not tell how much RAM it has.
const BLIND_CACHE_RAM: u64 = 1 << 30;
/// The planner's prompt cache is at most this many times the KV cache, so a small model's is small.
const MAX_CACHE_RAM_PER_KV: u64 = 8;

/// One way to run a model on a machine, which may or may not fit.
#[derive(Clone)]
pub(super) struct CandidatePlan<'a> {
    pub machine: &'a Machine,
    /// The settings, with every choice so far filled in.
    pub config: Config,
    pub layers: Vec<Layer>,
    pub assignments: Vec<Assignment>,
    /// The size of the table whose rows the host looks up for each token, or 0 if there is none.
    pub lookup_table_bytes: u64,
    /// The RAM for the embeddings of images, and for a vision tower on the CPU.
    pub vision_ram: u64,
    /// The numbers of pages that the KV cache may have, in rising order. The last is counted.
    pub page_counts: Vec<usize>,
    /// How many layers of a full KV cache are in RAM while their attention stays on the devices.
    pub layers_in_ram: usize,
    /// Whether the context is the longest that the expert cache can make room for.
    pub has_borrowed_context: bool,
}

impl CandidatePlan<'_> {
    /// Returns the assignments of all devices but a CPU that the planner has added.
    pub fn devices(&self) -> impl Iterator<Item = &Assignment> {
        self.assignments.iter().filter(|x| !x.target.is_added_cpu)
    }

    pub fn has_added_cpu(&self) -> bool {
        self.assignments.iter().any(|x| x.target.is_added_cpu)
    }

    /// Returns the size of the KV cache that all sequences share.
    pub fn cache_tokens(&self) -> usize {
        let config = &self.config;
        config.cache_tokens.unwrap_or(config.context.unwrap_or(0) * config.sequences)
    }

    fn targets(&self) -> Vec<TargetDevice> {
        self.assignments.iter().map(|x| x.target.clone()).collect()
    }

    /// Adds up a size over all assignments.
    pub fn sum(&self, bytes: impl Fn(&Assignment) -> u64) -> u64 {
        self.assignments.iter().map(bytes).fold(0, u64::saturating_add)
    }

    /// Returns the bytes of KV on the devices, without what has been moved to RAM.
    pub fn device_kv(&self) -> u64 {
        self.sum(|x| if x.target.is_added_cpu { 0 } else { x.needs.kv })
    }

    /// Returns by how much `bytes` exceed `1 / divisor` of a memory, summed over the memories that
    /// have a better use: an expert cache, or in RAM the page cache.
    pub fn excess_over_fraction(&self, bytes: fn(&MemoryNeeds) -> u64, divisor: u64) -> u64 {
        let ram = self.machine.ram_limit(&self.config).usable();
        self.sum(|x| {
            let own = x.expert_cache.as_ref().map(|_| x.limit.usable());
            let shared = (x.target.is_cpu() || self.machine.takes_ram(&x.target)).then_some(ram);
            let capacity = own.into_iter().chain(shared).min().unwrap_or(u64::MAX);
            bytes(&x.needs).saturating_sub(capacity / divisor)
        })
    }

    pub fn has_experts(&self) -> bool {
        self.assignments.iter().any(|x| x.needs.experts > 0)
    }

    pub fn has_expert_cache(&self) -> bool {
        self.assignments.iter().any(|x| x.expert_cache.is_some())
    }

    /// Returns the bytes by which the plan is past all its limits together. It is 0 if it fits.
    pub fn excess(&self) -> u64 {
        self.sum(Assignment::excess).saturating_add(self.ram().excess())
    }

    /// Returns whether a device is past its limit, and has too few cached experts for its loan.
    pub fn has_too_large_loan(&self) -> bool {
        self.sum(|x| x.excess().min(x.uncovered_loan())) > 0
    }

    /// Returns how RAM is divided. Experts that could stay in their file count only once they are
    /// chosen to be in RAM.
    pub fn ram(&self) -> Account {
        let Self { config, machine, .. } = self;
        let on_cpu = |bytes: fn(&MemoryNeeds) -> u64| {
            self.sum(|x| if x.target.is_cpu() { bytes(&x.needs) } else { 0 })
        };
        let shared_with_gpus = self.sum(|x| match machine.takes_ram(&x.target) {
            true => x.account().total().saturating_sub(machine.dedicated_bytes(&x.target)),
            false => 0,
        });
        let weights = self.sum(|Assignment { target, needs, .. }| match config.cpu_weights {
            _ if !target.is_cpu() => needs.folded,
            Some(Residence::Disk) => needs.converted_weights,
            _ => needs.weights,
        });
        let experts = match config.experts {
            Some(Residence::Ram) => self.sum(Assignment::experts_on_host),
            _ => self.sum(Assignment::converted_on_host),
        };
        let is_table_in_ram = config.ngram_table == Some(Residence::Ram);
        let prompt_cache = PromptCacheOptions::of(config).planned_ram();
        let parts = vec![
            ("weights", weights),
            ("experts", experts),
            (LOOKUP_TABLE_PART, if is_table_in_ram { self.lookup_table_bytes } else { 0 }),
            ("KV", on_cpu(|needs| needs.kv) + self.sum(|x| x.needs.kv_in_ram)),
            ("prompt cache", if config.serves { prompt_cache } else { 0 }),
            ("scratch", on_cpu(|needs| needs.scratch)),
            (VISION_PART, self.vision_ram),
            ("shared with the GPU", shared_with_gpus),
            (machine.host.mirror_name(), self.mirrored_bytes()),
            ("program", machine.process_overhead(&self.targets())),
        ];
        Account::new("RAM".into(), &machine.ram_limit(config), parts)
    }

    /// Returns the RAM in which drivers mirror what other GPUs read. A peer copy reads only scratch.
    fn mirrored_bytes(&self) -> u64 {
        let is_mirrored = |x: &&Assignment| {
            let is_safe = x.target.device.driver_limits().has_safe_peer_copies;
            self.config.peer_copies.unwrap_or(is_safe)
                && !x.target.memory.is_remote
                && self.machine.host.is_mirrored(x.target.info())
        };
        let peers = Vec::from_iter(self.devices().filter(is_mirrored).map(|x| x.needs.scratch));
        if peers.len() > 1 { peers.iter().sum() } else { 0 }
    }

    /// Gives the expert caches all memory that is left, and chooses where the host keeps experts.
    pub fn fill_expert_caches(&mut self) {
        let machine = self.machine;
        // Where a device's memory is RAM, experts on disk still need some for the page cache.
        let ram = self.ram();
        let spare_ram =
            ram.left().saturating_sub(ram.usable() / 4) / machine.ram_sharers(&self.targets());
        for assignment in self.assignments.iter_mut().filter(|_| self.config.expert_cache.is_none())
        {
            let account = assignment.account();
            let dedicated = machine.dedicated_bytes(&assignment.target);
            let most = spare_ram.saturating_add(dedicated.saturating_sub(account.total()));
            let most = if machine.takes_ram(&assignment.target) { most } else { u64::MAX };
            assignment.grow_expert_cache(account.left().min(most));
        }
        self.chain_expert_only_devices();
        let mapped =
            self.sum(Assignment::experts_on_host) - self.sum(Assignment::converted_on_host);
        let default = if mapped <= self.ram().left() { Residence::Ram } else { Residence::Disk };
        let was_requested = self.config.experts.is_some();
        let experts = *self.config.experts.get_or_insert(default);
        // Pinned pages cannot be reclaimed, so RAM of unknown size is pinned only on request.
        let may_pin = experts == Residence::Ram && (ram.limit.is_some() || was_requested);
        for Assignment { target, expert_cache, is_expert_only, .. } in &mut self.assignments {
            let can_pin = !*is_expert_only && target.device.bus().is_some_and(|x| x.can_pin());
            if let Some(options) = expert_cache {
                options.pin = can_pin && may_pin;
                options.is_on_disk = experts == Residence::Disk;
                options.reserved_rows = self.config.reserved_rows().filter(|_| !*is_expert_only);
            }
        }
    }

    /// Gives a server's prompt cache a part of the RAM that is left, unless its size was set.
    pub fn size_prompt_cache(&mut self) {
        let ram = self.ram();
        // Weights that stay on disk have a better use for that RAM, as the page cache.
        let is_paging =
            [self.config.experts, self.config.cpu_weights].contains(&Some(Residence::Disk));
        let spare = ram.left() / if is_paging { 16 } else { 4 };
        let most = if ram.limit.is_some() { MAX_CACHE_RAM } else { BLIND_CACHE_RAM };
        let useful =
            self.sum(|x| x.needs.kv + x.needs.kv_in_ram).saturating_mul(MAX_CACHE_RAM_PER_KV);
        if self.config.serves {
            self.config.cache_ram.get_or_insert(spare.min(most).min(useful));
        }
    }

    /// Has each expert-only device cache the experts that rank after those of the devices before
    /// it, and drops the devices for which none are left.
    fn chain_expert_only_devices(&mut self) {
        let mut held = self.assignments[0].cached_share();
        self.assignments.retain_mut(|assignment| {
            if !assignment.is_expert_only {
                return true;
            }
            let Some(options) = &mut assignment.expert_cache else { return false };
            let is_needed = held < 1.0;
            options.share = options.share.min(1.0 - held);
            options.held_elsewhere = held;
            held = (held + options.share).min(1.0);
            is_needed
        });
    }
}
