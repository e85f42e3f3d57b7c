//! How much of each memory a plan may use, and why.

use strata_core::{DeviceKind, Ram};

use super::machine::{Card, Machine};
use crate::{Bytes, Config};

const MIB: u64 = 1 << 20;
/// What a GPU's driver, its compiler and its staging buffers are yet to take of RAM.
const RAM_PER_GPU: u64 = 256 * MIB;

#[derive(Clone, Debug)]
pub(super) struct Limit {
    /// `None` where nothing limits it, or nothing tells.
    pub bytes: Option<u64>,
    /// The part of `bytes` that stays unused.
    pub reserve: u64,
    pub basis: String,
}

impl Limit {
    fn new(bytes: u64, reserve: u64, basis: impl Into<String>) -> Self {
        Self { bytes: Some(bytes), reserve, basis: basis.into() }
    }

    fn tightest(limits: impl IntoIterator<Item = Option<Self>>, otherwise: &str) -> Self {
        let none = || Self { bytes: None, reserve: 0, basis: otherwise.into() };
        limits.into_iter().flatten().min_by_key(Self::usable).unwrap_or_else(none)
    }

    pub fn usable(&self) -> u64 {
        self.bytes.map_or(u64::MAX, |bytes| bytes.saturating_sub(self.reserve))
    }
}

impl Machine {
    /// The watchdog stops a run when less RAM than this is available.
    pub(super) fn floor(&self, config: &Config) -> u64 {
        config.ram_floor.unwrap_or(self.ram.map_or(0, |ram| (ram.total / 64).min(256 * MIB)))
    }

    /// The RAM that the program takes, whatever the model.
    pub(super) fn program(&self, cards: &[Card]) -> u64 {
        let gpus = cards.iter().filter(|card| !card.is_cpu() && !card.room.is_remote);
        self.held + RAM_PER_GPU * gpus.count() as u64
    }

    pub(super) fn ram_limit(&self, config: &Config) -> Limit {
        let available = self.ram.map(|ram| {
            let reserve = (ram.available / 10).min(4096 * MIB).max(self.floor(config));
            Limit::new(ram.available + self.held, reserve, describe(&ram))
        });
        let cap = config.ram.map(|cap| Limit::new(cap, 0, "set by --ram"));
        Limit::tightest([cap, available], "this system does not tell; --ram sets one")
    }

    /// Whether memory on the card takes as much RAM. The CPU's own is counted by what it holds.
    pub(super) fn takes_ram(&self, card: &Card) -> bool {
        let is_shared = matches!(card.info().kind, DeviceKind::Integrated | DeviceKind::Software);
        (is_shared || self.drivers.mirrors(card.info())) && !card.room.is_remote
    }

    /// The limit of one of `cards`.
    pub(super) fn limit(&self, card: &Card, cards: &[Card], config: &Config) -> Limit {
        let reserve = |bytes: u64| config.reserve.unwrap_or((bytes / 32).min(1024 * MIB));
        let cap = config.vram.map(|cap| Limit::new(cap, reserve(cap), "set by --vram"));
        if card.is_cpu() {
            // With no GPU in the list, the CPU stands in for one.
            let is_capped =
                !card.is_spare && cards.iter().all(|card| card.info().kind == DeviceKind::Cpu);
            return Limit::tightest([cap.filter(|_| is_capped)], "see RAM");
        }
        let shared = match card.sharers {
            1 => String::new(),
            sharers => format!(", shared by {sharers} entries of --device"),
        };
        let own = match (card.room.free, card.info().memory) {
            (Some(free), _) => {
                let bytes = (free + card.room.context) / card.sharers;
                Some(Limit::new(
                    bytes,
                    reserve(bytes),
                    format!("free, as the driver tells{shared}"),
                ))
            }
            (None, Some(total)) => {
                // A desktop may hold some of it.
                let bytes = total / card.sharers;
                let reserve = config.reserve.unwrap_or((bytes / 8).min(2048 * MIB));
                let basis =
                    format!("the total, since the driver does not tell what is free{shared}");
                Some(Limit::new(bytes, reserve, basis))
            }
            (None, None) => None,
        };
        let ram = self.part_of_ram(card, cards, config);
        let ram = ram.map(|(bytes, basis)| Limit::new(bytes, reserve(bytes), basis));
        Limit::tightest([cap, own, ram], "the driver does not tell its size; --vram sets one")
    }

    fn part_of_ram(&self, card: &Card, cards: &[Card], config: &Config) -> Option<(u64, String)> {
        let ram =
            Some(self.ram_limit(config)).filter(|x| x.bytes.is_some() && self.takes_ram(card))?;
        let takers = cards.iter().filter(|card| self.takes_ram(card)).count().max(1) as u64;
        let part = ram.usable().saturating_sub(self.program(cards)) / takers;
        Some(match self.drivers.apu(card.info()) {
            Some(apu) => (
                (part.min(apu.mappable / takers)) + apu.carved_out / takers,
                format!("the RAM that it can map, and {} set aside for it", Bytes(apu.carved_out)),
            ),
            None if self.drivers.mirrors(card.info()) => {
                (part, "its part of RAM, where the xe driver mirrors each card's memory".into())
            }
            None => (part, "the RAM that it shares with the host".into()),
        })
    }

    /// For an integrated GPU whose page pool cannot be read: what may be hidden there.
    pub(super) fn hidden_pool(&self) -> Option<String> {
        let ram = self.ram.filter(|ram| ram.pooled.is_none() && !ram.is_confined)?;
        let hidden = ram.pool_limit?.min(ram.total.saturating_sub(ram.available));
        let is_integrated = |card: &Card| card.info().kind == DeviceKind::Integrated;
        (hidden > 0 && self.named.iter().any(is_integrated)).then(|| {
            format!(
                "up to {} more RAM may lie unused in the kernel's TTM page pool, which only root \
                 can read; as root, `echo 2 > /proc/sys/vm/drop_caches` empties it",
                Bytes(hidden)
            )
        })
    }
}

fn describe(ram: &Ram) -> String {
    match ram.pooled.filter(|&pooled| pooled > 0) {
        _ if ram.is_confined => format!("left of the control group's {}", Bytes(ram.total)),
        Some(pooled) => format!("available, with {} in the TTM page pool", Bytes(pooled)),
        None => format!("available, of {}", Bytes(ram.total)),
    }
}
