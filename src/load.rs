//! The one path from settings to an engine: open the devices, plan their memory, and start.

use std::sync::Arc;

use strata_backends::system::SystemMemory;
use strata_backends::{Backend, Selection};
use strata_core::{Device, DeviceKind, members};
use strata_engine::planner::{Budget, ExtraDevices, Machine};
use strata_engine::{Config, Engine};
use strata_models::Checkpoint;

use crate::{Download, Result, RuntimeSettings, Settings};

/// A model and the machine for it, with nothing on a device yet. It is for callers who drive an
/// engine themselves, as the command line does; [`crate::Model`] is the usual way.
pub struct Setup {
    pub checkpoint: Checkpoint,
    pub config: Config,
    pub machine: Machine,
}

impl Setup {
    /// `progress` hears of downloads.
    pub fn open(settings: &Settings, progress: impl FnMut(Download)) -> Result<Self> {
        let runtime = &settings.runtime;
        let config = Config::from_settings(settings)?;
        let list = selections(runtime)?;
        let devices = list.iter().map(label).zip(strata_backends::open_all(&list)?).collect();
        let first = runtime.device.is_none().then_some(list[0]);
        Self::of(Checkpoint::open(&settings.model, progress)?, config, devices, first)
    }

    /// On a device that is already open, or a group of them.
    pub fn on(settings: &Settings, device: &Arc<dyn Device>) -> Result<Self> {
        let labelled =
            |(at, x): (usize, &Arc<dyn Device>)| (format!("{}:{at}", x.info().backend), x.clone());
        let devices = members(device).iter().enumerate().map(labelled).collect();
        let config = Config::from_settings(settings)?;
        Self::of(Checkpoint::open(&settings.model, |_| {})?, config, devices, None)
    }

    fn of(
        checkpoint: Checkpoint,
        config: Config,
        devices: Vec<(String, Arc<dyn Device>)>,
        first: Option<Selection>,
    ) -> Result<Self> {
        let machine = Machine::survey(SystemMemory::read("/"), devices, Unnamed(first));
        Ok(Self { checkpoint, config, machine })
    }

    pub fn budget(&self) -> Result<Budget> {
        Budget::new(&self.checkpoint, &self.machine, &self.config)
    }

    pub fn engine(&self) -> Result<Engine> {
        self.budget()?.engine(&self.checkpoint)
    }
}

fn selections(runtime: &RuntimeSettings) -> Result<Vec<Selection>> {
    let backend = runtime.backend.as_deref();
    let devices = runtime.device.as_deref();
    let mut list = Selection::parse_list(backend, devices, runtime.threads)?;
    list.iter_mut().for_each(|selection| selection.deadline = runtime.deadline());
    Ok(list)
}

fn label(selection: &Selection) -> String {
    format!("{}:{}", selection.backend.resolve(), selection.device)
}

/// It holds the device that was taken by default, where the user named none.
struct Unnamed(Option<Selection>);

impl ExtraDevices for Unnamed {
    fn cpu(&self, threads: Option<usize>) -> Result<Arc<dyn Device>> {
        let mut selection = Selection::from(Backend::Cpu);
        selection.threads = threads;
        Ok(strata_backends::open(selection)?)
    }

    /// An integrated GPU would only slow a card down.
    fn gpus(&self) -> Vec<(String, Arc<dyn Device>)> {
        let Some(first) = self.0 else { return Vec::new() };
        let listed = first.backend.resolve().devices().unwrap_or_default();
        // wgpu lists a card once for each interface that reaches it, and names that first.
        let interface = |at: usize| listed[at].driver.split_once(',').map(|(name, _)| name);
        let is_like =
            |&at: &usize| listed[at].kind == DeviceKind::Discrete && interface(at) == interface(0);
        let opened = (1..listed.len()).filter(is_like).filter_map(|at| {
            let mut selection = first;
            selection.device = at;
            let device = strata_backends::open(selection);
            let device =
                device.inspect_err(|why| tracing::warn!("passing over {}: {why}", listed[at]));
            Some((label(&selection), device.ok()?))
        });
        opened.collect()
    }
}
