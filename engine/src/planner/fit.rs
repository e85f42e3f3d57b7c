//! One way to run a model, held against the limits.

use strata_core::{DeviceKind, Layer, Spec};
use strata_models::{Amount, Residence};

use super::account::Account;
use super::count::Need;
use super::limits::Limit;
use super::machine::{Card, Machine};
use crate::Config;
use crate::expert_cache::{ExpertCacheOptions, Stacks};

#[derive(Clone)]
pub(super) struct Fit<'a> {
    pub machine: &'a Machine,
    /// With every choice so far filled in.
    pub config: Config,
    pub layers: Vec<Layer>,
    pub members: Vec<Member>,
    /// The size of the model's table of n-grams.
    pub table: u64,
}

/// A device, and its part of the model.
#[derive(Clone)]
pub(super) struct Member {
    pub card: Card,
    pub limit: Limit,
    pub need: Need,
    /// Present if its experts stay on the host, with some of them cached.
    pub cache: Option<ExpertCacheOptions>,
    /// Whether it holds nothing but more of the first device's experts.
    pub is_annex: bool,
}

impl Member {
    pub fn stacks(&self) -> Stacks {
        self.need.stacks.iter().cloned().collect()
    }

    /// Gives it the cache that was asked for, or else an empty one. It gets none if that would
    /// take as much as all its experts, unless it was asked for.
    pub fn start_cache(&mut self, asked: Option<Amount>) {
        let usual = ExpertCacheOptions::default();
        let transit = usual.transit.min((self.limit.usable() / 16) as usize);
        self.cache = Some(ExpertCacheOptions { share: 0.0, transit, ..usual });
        let share = match asked {
            None => {
                Some(0.0).filter(|_| self.is_annex || self.cache_bytes(0.0) < self.need.experts)
            }
            Some(Amount::Percent(percent)) => Some(percent / 100.0).filter(|&share| share < 1.0),
            Some(Amount::Size(size)) if size.0 >= self.need.experts => None,
            Some(Amount::Size(size)) => Some(self.share_within(self.cache_bytes(0.0) + size.0)),
        };
        self.set_share(share.filter(|_| !self.need.stacks.is_empty()));
    }

    /// Lets its cache take `more` bytes. With room for all its experts it needs none.
    fn grow_cache(&mut self, more: u64) {
        let budget = self.cache_bytes(self.share()).saturating_add(more);
        let is_needed = self.is_annex || budget < self.need.experts;
        self.set_share(is_needed.then(|| self.share_within(budget)));
    }

    fn set_share(&mut self, share: Option<f64>) {
        self.cache =
            self.cache.take().zip(share).map(|(x, share)| ExpertCacheOptions { share, ..x });
    }

    /// The part of its experts that it holds.
    pub fn share(&self) -> f64 {
        self.cache.as_ref().map_or(1.0, |cache| cache.share)
    }

    /// The largest share, short of all, whose cache takes no more than `budget`.
    fn share_within(&self, budget: u64) -> f64 {
        let most = self.need.stacks.iter().map(|stack| stack.shape[0]).max().unwrap_or(1);
        let shares = Vec::from_iter((0..most).map(|slots| slots as f64 / most as f64));
        shares[shares.partition_point(|&share| self.cache_bytes(share) <= budget).max(1) - 1]
    }

    /// What its cache would take with that share.
    fn cache_bytes(&self, share: f64) -> u64 {
        let Some(cache) = self.cache.clone() else { return 0 };
        let cost = |(spec, count): (Spec, usize)| match spec.shape.len() {
            3 => count as u64 * self.card.weight_cost(&spec),
            _ => count as u64 * self.card.room.cost(spec.bytes()),
        };
        self.stacks().buffers(&ExpertCacheOptions { share, ..cache }).into_iter().map(cost).sum()
    }

    /// The bytes of its experts that the host reads.
    pub fn experts_on_host(&self) -> u64 {
        let is_read = !self.is_annex && (self.cache.is_some() || self.card.is_cpu());
        if is_read { self.stacks().bytes() as u64 } else { 0 }
    }

    /// Returns the part of [`Self::experts_on_host`] that is converted, and so cannot stay on disk.
    pub fn converted_on_host(&self) -> u64 {
        self.need.converted_experts.min(self.experts_on_host())
    }

    pub fn account(&self) -> Account {
        let (need, staging) = (&self.need, self.cache_bytes(0.0));
        let parts = vec![
            ("weights", need.weights),
            ("experts", if self.cache.is_none() { need.experts } else { 0 }),
            ("expert cache", self.cache_bytes(self.share()) - staging),
            ("staging", staging),
            ("KV", need.kv),
            ("scratch", need.scratch),
            ("recordings", need.recordings),
            ("driver", self.card.overhead()),
        ];
        Account::new(format!("{} {}", self.card.label, self.card.info().name), &self.limit, parts)
    }

    /// How far it is past its limit.
    pub fn excess(&self) -> u64 {
        self.account().excess()
    }
}

impl Fit<'_> {
    pub fn cards(&self) -> Vec<Card> {
        self.members.iter().map(|member| member.card.clone()).collect()
    }

    pub fn sum(&self, bytes: impl Fn(&Member) -> u64) -> u64 {
        self.members.iter().map(bytes).fold(0, u64::saturating_add)
    }

    /// The KV of the devices, without what has been moved to RAM.
    pub fn kv(&self) -> u64 {
        self.sum(|member| if member.card.is_spare { 0 } else { member.need.kv })
    }

    /// By how much `bytes` are more than one in `parts` of the room, where a cache wants it too:
    /// that of experts, or in RAM that of files.
    pub fn crowding(&self, bytes: fn(&Need) -> u64, parts: u64) -> u64 {
        let ram = self.machine.ram_limit(&self.config).usable();
        self.sum(|member| {
            let cached = member.cache.as_ref().map(|_| member.limit.usable());
            let shared =
                (member.card.is_cpu() || self.machine.takes_ram(&member.card)).then_some(ram);
            let room = cached.into_iter().chain(shared).min().unwrap_or(u64::MAX);
            bytes(&member.need).saturating_sub(room / parts)
        })
    }

    pub fn is_caching(&self) -> bool {
        self.members.iter().any(|member| member.cache.is_some())
    }

    /// How far it is past all its limits together. 0 if it fits.
    pub fn excess(&self) -> u64 {
        self.sum(Member::excess).saturating_add(self.ram().excess())
    }

    /// Experts that could stay in their file count only once they are chosen to be in RAM.
    pub fn ram(&self) -> Account {
        let (config, machine) = (&self.config, self.machine);
        let on_cpu = |bytes: fn(&Need) -> u64| {
            self.sum(|member| if member.card.is_cpu() { bytes(&member.need) } else { 0 })
        };
        let shadows = |is_mirror: bool| {
            self.sum(|member| {
                let (card, info) = (&member.card, member.card.info());
                let apart = machine.drivers.apu(info).map_or(0, |apu| apu.carved_out);
                let counts =
                    machine.takes_ram(card) && is_mirror == (info.kind == DeviceKind::Discrete);
                if counts { member.account().total().saturating_sub(apart) } else { 0 }
            })
        };
        let weights = self.sum(|Member { card, need, .. }| match config.cpu_weights {
            _ if !card.is_cpu() => need.folded,
            Some(Residence::Disk) => need.converted_weights,
            _ => need.weights,
        });
        let experts = match config.experts {
            Some(Residence::Ram) => self.sum(Member::experts_on_host),
            _ => self.sum(Member::converted_on_host),
        };
        let table = if config.ngram_table == Some(Residence::Ram) { self.table } else { 0 };
        let parts = vec![
            ("weights", weights),
            ("experts", experts),
            ("n-gram table", table),
            ("KV", on_cpu(|need| need.kv)),
            ("scratch", on_cpu(|need| need.scratch)),
            ("shared with the GPU", shadows(false)),
            ("xe's mirror", shadows(true)),
            ("program", machine.program(&self.cards())),
        ];
        Account::new("RAM".into(), &machine.ram_limit(config), parts)
    }

    /// Gives the caches all that is left, and chooses where the host keeps experts.
    pub fn fill(&mut self) {
        let cards = self.cards();
        // Where a device's memory is RAM, experts on disk still need some for the page cache.
        let ram = self.ram();
        let takers = cards.iter().filter(|card| self.machine.takes_ram(card)).count().max(1);
        let spare_ram = ram.left().saturating_sub(ram.usable() / 4) / takers as u64;
        for member in self.members.iter_mut().filter(|_| self.config.expert_cache.is_none()) {
            let (account, info) = (member.account(), member.card.info());
            let apart = self.machine.drivers.apu(info).map_or(0, |apu| apu.carved_out);
            let most = spare_ram.saturating_add(apart.saturating_sub(account.total()));
            let most = if self.machine.takes_ram(&member.card) { most } else { u64::MAX };
            member.grow_cache(account.left().min(most));
        }
        self.chain_annexes();
        let mapped = self.sum(Member::experts_on_host) - self.sum(Member::converted_on_host);
        let has_room = mapped <= self.ram().left();
        let usual = if has_room { Residence::Ram } else { Residence::Disk };
        let was_asked = self.config.experts.is_some();
        let experts = *self.config.experts.get_or_insert(usual);
        for member in &mut self.members {
            let can_pin = !member.is_annex && member.card.device.bus().is_some_and(|x| x.can_pin());
            // Pinned pages cannot be taken back, so RAM that nobody can count is not pinned unasked.
            let pin = can_pin && experts == Residence::Ram && (ram.limit.is_some() || was_asked);
            member.cache.iter_mut().for_each(|cache| cache.pin = pin);
        }
    }

    /// Each annex holds the experts that rank after those of the devices before it.
    fn chain_annexes(&mut self) {
        let mut held = self.members[0].share();
        self.members.retain_mut(|member| {
            let is_needed = !member.is_annex || held < 1.0;
            if let Some(cache) = member.cache.as_mut().filter(|_| member.is_annex) {
                (cache.share, cache.held_elsewhere) = (cache.share.min(1.0 - held), held);
                held = (held + cache.share).min(1.0);
            }
            is_needed && (!member.is_annex || member.cache.is_some())
        });
    }
}
