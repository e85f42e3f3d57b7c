//! One device's part of a candidate plan, and the size of its expert cache.

use strata_core::Spec;
use strata_models::Amount;

use super::account::Account;
use super::limits::MemoryLimit;
use super::machine::TargetDevice;
use super::needs::MemoryNeeds;
use super::vision::VISION_PART;
use crate::expert_cache::{ExpertCacheOptions, Stacks};

/// A device, with what its part of the model needs and what it may use.
#[derive(Clone)]
pub(super) struct Assignment {
    pub target: TargetDevice,
    pub limit: MemoryLimit,
    pub needs: MemoryNeeds,
    /// The expert cache, if the device's experts stay on the host and only some are cached.
    pub expert_cache: Option<ExpertCacheOptions>,
    /// Whether the device runs no layer, and only caches more of the first device's experts.
    pub is_expert_only: bool,
    /// The part of the KV cache's memory that holds further experts at the start. The options of the
    /// expert cache are those beside a full KV cache.
    pub unused_kv: u64,
}

impl Assignment {
    fn expert_weights(&self) -> Stacks {
        self.needs.expert_weights.iter().cloned().collect()
    }

    /// Gives the device the expert cache that was requested, or else an empty one. Without a
    /// request it gets none if even an empty one would take as much as all its experts.
    pub fn start_expert_cache(&mut self, requested: Option<Amount>) {
        let default = ExpertCacheOptions::default();
        let staging_bytes = default.staging_bytes.min((self.limit.usable() / 16) as usize);
        self.expert_cache = Some(ExpertCacheOptions { share: 0.0, staging_bytes, ..default });
        let empty = self.expert_cache_bytes(0.0);
        let share = match requested {
            None => Some(0.0).filter(|_| self.is_expert_only || empty < self.needs.experts),
            Some(Amount::Percent(percent)) => Some(percent / 100.0).filter(|&share| share < 1.0),
            Some(Amount::Size(size)) if size.0 >= self.needs.experts => None,
            Some(Amount::Size(size)) => Some(self.share_within(empty + size.0)),
        };
        self.set_cached_share(share.filter(|_| !self.needs.expert_weights.is_empty()));
    }

    /// Lets the expert cache take `more` bytes. A device with room for all its experts needs none.
    pub fn grow_expert_cache(&mut self, more: u64) {
        let own = self.expert_cache_bytes(self.cached_share()) + self.uncovered_loan();
        let budget = own.saturating_add(more);
        let whole = self.needs.experts + self.needs.borrowed_scratch;
        let is_needed = self.is_expert_only || budget < whole;
        self.set_cached_share(is_needed.then(|| self.share_within(budget)));
    }

    /// Resizes the expert cache, or removes it if `share` is `None`.
    fn set_cached_share(&mut self, share: Option<f64>) {
        let kept = self.expert_cache.take().zip(share);
        self.expert_cache = kept.map(|(options, share)| ExpertCacheOptions { share, ..options });
    }

    /// Returns the fraction of its experts that the device holds.
    pub fn cached_share(&self) -> f64 {
        self.expert_cache.as_ref().map_or(1.0, |options| options.share)
    }

    /// Returns the fraction that it holds if the expert cache gets `more` bytes.
    pub fn share_with(&self, more: u64) -> f64 {
        match self.cached_share() {
            share if more == 0 => share,
            share => self.share_within(self.expert_cache_bytes(share) + more),
        }
    }

    /// Returns the part of the unused KV that there are experts to fill.
    pub fn lent_kv(&self) -> u64 {
        self.unused_kv.min(self.needs.experts.saturating_sub(self.slot_bytes()))
    }

    /// Returns the bytes of the cached experts.
    pub fn slot_bytes(&self) -> u64 {
        self.expert_cache_bytes(self.cached_share()) - self.expert_cache_bytes(0.0)
    }

    /// Returns the largest share, short of all, whose expert cache takes no more than `budget`.
    fn share_within(&self, budget: u64) -> f64 {
        let most = self.needs.expert_weights.iter().map(|spec| spec.shape[0]).max().unwrap_or(1);
        let shares = Vec::from_iter((0..most).map(|slots| slots as f64 / most as f64));
        shares[shares.partition_point(|&share| self.expert_cache_bytes(share) <= budget).max(1) - 1]
    }

    /// Returns what the expert cache would take with that share, staging buffers included.
    fn expert_cache_bytes(&self, share: f64) -> u64 {
        let options = self.expert_cache.clone().map(|x| ExpertCacheOptions { share, ..x });
        options.map_or(0, |options| self.cost_of(&options))
    }

    /// Returns what the longest step borrows: its scratch, and larger staging buffers.
    pub fn loan(&self) -> u64 {
        match (self.needs.borrowed_scratch, &self.expert_cache) {
            (scratch @ 1.., Some(options)) => scratch + self.cost_of(&options.for_loan()),
            (scratch, _) => scratch,
        }
    }

    /// Returns the part of the loan that the cached experts cannot lend, and that must be kept free.
    pub fn uncovered_loan(&self) -> u64 {
        self.loan().saturating_sub(self.slot_bytes())
    }

    /// Returns the device memory of an expert cache with these options.
    fn cost_of(&self, options: &ExpertCacheOptions) -> u64 {
        let cost = |(spec, count): (Spec, usize)| match spec.shape.len() {
            3 => count as u64 * self.target.weight_cost(&spec),
            _ => count as u64 * self.target.memory.cost(spec.bytes()),
        };
        self.expert_weights().buffers(options).into_iter().map(cost).sum()
    }

    /// Returns the bytes of the device's experts that the host reads.
    pub fn experts_on_host(&self) -> u64 {
        let is_read = !self.is_expert_only && (self.expert_cache.is_some() || self.target.is_cpu());
        if is_read { self.expert_weights().bytes() as u64 } else { 0 }
    }

    /// Returns the part of [`Self::experts_on_host`] that is converted, and so cannot stay on disk.
    pub fn converted_on_host(&self) -> u64 {
        self.needs.converted_experts.min(self.experts_on_host())
    }

    /// Returns how the device's memory is divided.
    pub fn account(&self) -> Account {
        let Self { target, needs, .. } = self;
        let parts = vec![
            ("weights", needs.weights),
            ("experts", if self.expert_cache.is_none() { needs.experts } else { 0 }),
            ("expert cache", self.slot_bytes() + self.lent_kv()),
            ("staging", self.expert_cache_bytes(0.0)),
            ("KV", needs.kv - self.lent_kv()),
            ("scratch", needs.scratch + self.uncovered_loan()),
            (VISION_PART, needs.vision),
            ("recordings", needs.recordings),
            ("driver", target.overhead()),
        ];
        Account::new(format!("{} {}", target.label, target.info().name), &self.limit, parts)
    }

    /// Returns the bytes by which the device is past its limit.
    pub fn excess(&self) -> u64 {
        self.account().excess()
    }
}
