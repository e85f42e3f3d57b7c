//! The devices and the RAM that a plan may use, as they were before anything was loaded.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use strata_core::{Device, DeviceInfo, DeviceKind, MemoryInfo, Ram, Spec};

use crate::Result;

/// Devices that nobody named. They are opened only if a model needs them.
pub trait Spares: Send + Sync {
    /// With no number of threads, it has one for each core.
    fn cpu(&self, threads: Option<usize>) -> Result<Arc<dyn Device>>;

    /// More cards that the planner may add, each with a label as [`Machine::survey`] takes them.
    fn cards(&self) -> Vec<(String, Arc<dyn Device>)>;
}

/// What a model may run on. It keeps the figures of its survey, so that it can plan again while
/// an earlier plan's engine still holds its memory.
pub struct Machine {
    pub(super) root: PathBuf,
    pub(super) ram: Option<Ram>,
    /// The RAM that this process holds already.
    pub(super) held: u64,
    pub(super) drivers: Drivers,
    pub(super) named: Vec<Card>,
    spares: Box<dyn Spares>,
    more: OnceLock<Vec<Card>>,
}

#[derive(Clone)]
pub(super) struct Card {
    pub label: String,
    pub device: Arc<dyn Device>,
    pub room: MemoryInfo,
    /// How many entries of the list share this card, itself included.
    pub sharers: u64,
    /// Whether it is the CPU that the planner has added.
    pub is_spare: bool,
}

impl Machine {
    /// `/proc` and `/sys` are looked for under `root`. Devices with the same label, such as
    /// `cuda:0`, are one card, and divide its memory.
    pub fn survey(
        root: impl Into<PathBuf>,
        devices: Vec<(String, Arc<dyn Device>)>,
        spares: impl Spares + 'static,
    ) -> Self {
        let root = root.into();
        let status = fs::read_to_string(root.join("proc/self/status")).unwrap_or_default();
        let held = status.lines().find_map(|x| x.strip_prefix("RssAnon:")?.strip_suffix("kB"));
        Self {
            ram: Ram::read(&root),
            held: held.and_then(|kib| kib.trim().parse::<u64>().ok()).unwrap_or(0) << 10,
            drivers: Drivers::read(&root),
            named: cards(devices),
            spares: Box::new(spares),
            more: OnceLock::new(),
            root,
        }
    }

    /// The devices that were named.
    pub fn devices(&self) -> impl Iterator<Item = &Arc<dyn Device>> {
        self.named.iter().map(|card| &card.device)
    }

    pub(super) fn more(&self) -> &[Card] {
        self.more.get_or_init(|| cards(self.spares.cards()))
    }

    pub(super) fn cpu(&self, threads: Option<usize>) -> Result<Card> {
        let device = self.spares.cpu(threads)?;
        Ok(Card {
            label: "cpu".into(),
            device,
            room: MemoryInfo::default(),
            sharers: 1,
            is_spare: true,
        })
    }
}

fn cards(devices: Vec<(String, Arc<dyn Device>)>) -> Vec<Card> {
    let card = |(label, device): &(String, Arc<dyn Device>)| Card {
        label: label.clone(),
        room: device.memory_info(),
        device: device.clone(),
        sharers: devices.iter().filter(|(other, _)| other == label).count() as u64,
        is_spare: false,
    };
    devices.iter().map(card).collect()
}

impl Card {
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// Whether it is this host's CPU. That of another is planned as a card is.
    pub fn is_cpu(&self) -> bool {
        self.info().kind == DeviceKind::Cpu && !self.room.is_remote
    }

    /// What a weight takes of its memory.
    pub fn weight_cost(&self, weight: &Spec) -> u64 {
        // One that it cannot hold is refused when its kernel is planned.
        let laid_out = self.device.kernels().and_then(|kernels| kernels.weight_bytes(weight).ok());
        self.room.cost(laid_out.unwrap_or(weight.bytes()))
    }

    /// What its driver and its backend take for themselves.
    pub fn overhead(&self) -> u64 {
        self.room.context / self.sharers + self.room.working
    }
}

/// What the kernel's GPU drivers say in sysfs.
#[derive(Default)]
pub(super) struct Drivers {
    xe_cards: usize,
    amd: Vec<Apu>,
}

/// What is free of the two kinds of memory that an AMD APU has.
#[derive(Clone, Copy)]
pub(super) struct Apu {
    /// Set aside by the firmware, and so no part of RAM.
    pub carved_out: u64,
    /// How much RAM the driver will still map.
    pub mappable: u64,
}

impl Drivers {
    fn read(root: &Path) -> Self {
        let mut drivers = Self::default();
        let entries = fs::read_dir(root.join("sys/class/drm")).into_iter().flatten().flatten();
        // Connectors, such as `card0-DP-1`, and render nodes are the same cards again.
        let is_card = |name: &str| name.strip_prefix("card").is_some_and(|x| !x.contains('-'));
        for entry in entries.filter(|entry| is_card(&entry.file_name().to_string_lossy())) {
            let read = |file: &str| fs::read_to_string(entry.path().join("device").join(file));
            let event = read("uevent").unwrap_or_default();
            let has = |wanted: &str| event.lines().any(|line| line == wanted);
            let free = |kind: &str| {
                let [total, used] = ["total", "used"].map(|part| {
                    read(&format!("mem_info_{kind}_{part}")).ok()?.trim().parse::<u64>().ok()
                });
                Some(total?.saturating_sub(used?))
            };
            // Intel's integrated GPUs all have this address.
            drivers.xe_cards += usize::from(has("DRIVER=xe") && !has("PCI_SLOT_NAME=0000:00:02.0"));
            if let (Some(carved_out), Some(mappable)) = (free("vram"), free("gtt")) {
                drivers.amd.push(Apu { carved_out, mappable });
            }
        }
        drivers
    }

    /// With several cards, the xe driver pins as much RAM as is allocated on each.
    pub fn mirrors(&self, device: &DeviceInfo) -> bool {
        let is_intel = device.backend == "level-zero" || device.name.contains("Intel");
        self.xe_cards > 1 && is_intel && device.kind == DeviceKind::Discrete
    }

    /// Beside a second AMD device, nothing here tells which is which.
    pub fn apu(&self, device: &DeviceInfo) -> Option<Apu> {
        let is_amd = device.backend == "hip" || device.name.contains("AMD");
        match self.amd[..] {
            [apu] if is_amd && device.kind == DeviceKind::Integrated => Some(apu),
            _ => None,
        }
    }
}
