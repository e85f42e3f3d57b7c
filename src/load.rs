//! The one path from settings to an engine: open the devices, plan their memory, and start.

use std::sync::Arc;

use strata_backends::system::SystemMemory;
use strata_backends::{Backend, Selection};
use strata_core::{Device, DeviceKind, HostMemory, members};
use strata_engine::planner::{Budget, ExtraDevices, Machine};
use strata_engine::{Config, Engine};
use strata_models::{Checkpoint, Room};

use crate::{Download, ModelSettings, Result, RuntimeSettings, Settings};

/// A model and the machine for it, with nothing on a device yet. It is for callers who drive an
/// engine themselves, as the command line does; [`crate::Model`] is the usual way.
pub struct Setup {
    pub checkpoint: Checkpoint,
    pub config: Config,
    pub machine: Machine,
}

impl Setup {
    /// Opens the devices and the model that `settings` name. `progress` is called as files
    /// download.
    pub fn open(settings: &Settings, progress: impl FnMut(Download)) -> Result<Self> {
        Self::open_with(settings, |model| Checkpoint::open(model, progress))
    }

    /// Opens them for [`Self::budget`] alone, as [`Checkpoint::open_to_plan`] does.
    pub fn open_to_plan(settings: &Settings, progress: impl FnMut(Download)) -> Result<Self> {
        Self::open_with(settings, |model| Checkpoint::open_to_plan(model, progress))
    }

    fn open_with(
        settings: &Settings,
        open: impl FnOnce(&ModelSettings) -> strata_models::Result<Checkpoint>,
    ) -> Result<Self> {
        let runtime = &settings.runtime;
        let config = Config::from_settings(settings)?;
        let list = selections(runtime)?;
        let opened = strata_backends::open_all(&list)?;
        if let Some(card) = &runtime.kernels_for {
            strata_backends::select_kernels_for(&opened, card)?;
        }
        let model = with_room(settings, &opened);
        let devices = list.iter().map(label).zip(opened).collect();
        let first = runtime.device.is_none().then_some(list[0]);
        Self::of(open(&model)?, config, devices, first)
    }

    /// Opens the model for a device that is already open, or for a group of them.
    pub fn on(settings: &Settings, device: &Arc<dyn Device>) -> Result<Self> {
        let labelled =
            |(at, x): (usize, &Arc<dyn Device>)| (format!("{}:{at}", x.info().backend), x.clone());
        let devices = members(device).iter().enumerate().map(labelled).collect();
        let config = Config::from_settings(settings)?;
        let model = with_room(settings, members(device).iter());
        Self::of(Checkpoint::open(&model, |_| {})?, config, devices, None)
    }

    fn of(
        checkpoint: Checkpoint,
        config: Config,
        devices: Vec<(String, Arc<dyn Device>)>,
        first: Option<Selection>,
    ) -> Result<Self> {
        let machine = Machine::survey(SystemMemory::read("/"), devices, DeviceOpener(first));
        Ok(Self { checkpoint, config, machine })
    }

    /// Plans how the model will use the machine's memory.
    pub fn budget(&self) -> Result<Budget> {
        Budget::new(&self.checkpoint, &self.machine, &self.config)
    }

    /// Plans the memory, and starts an engine on that plan.
    pub fn engine(&self) -> Result<Engine> {
        self.budget()?.engine(&self.checkpoint)
    }
}

/// Downloads the newest version of the model that `settings` name, and returns its commit.
#[cfg(feature = "download")]
pub fn pull(settings: &Settings, progress: impl FnMut(Download)) -> Result<String> {
    let devices = strata_backends::open_all(&selections(&settings.runtime)?)?;
    Ok(strata_models::pull(&with_room(settings, &devices), progress)?)
}

/// Returns the model's settings, with the memory for which a quantization is to be chosen.
fn with_room<'a>(
    settings: &Settings,
    devices: impl IntoIterator<Item = &'a Arc<dyn Device>>,
) -> ModelSettings {
    let runtime = &settings.runtime;
    let available = SystemMemory::read("/").ram().map(|ram| ram.available);
    let ram = available.into_iter().chain(runtime.ram.map(|cap| cap.0)).min();
    // Any other device takes its memory from the RAM.
    let gpus = devices.into_iter().filter(|device| device.info().kind == DeviceKind::Discrete);
    let vram = gpus.filter_map(|gpu| {
        let free = gpu.memory_info().free.or(gpu.info().memory);
        free.into_iter().chain(runtime.vram.map(|cap| cap.0)).min()
    });
    let room = match vram.sum::<u64>() {
        0 => ram.map(|ram| Room { device: ram, total: ram }),
        vram => Some(Room { device: vram, total: vram + ram.unwrap_or(0) }),
    };
    let mut model = settings.model.clone();
    model.room = model.room.or(room);
    model
}

/// Surveys the machine of a device that was opened as `runtime` says.
#[cfg(feature = "serve")]
pub(crate) fn survey(runtime: &RuntimeSettings, device: &Arc<dyn Device>) -> Result<Machine> {
    let list = selections(runtime)?;
    let devices = list.iter().map(label).zip(members(device).iter().cloned()).collect();
    Ok(Machine::survey(SystemMemory::read("/"), devices, DeviceOpener(None)))
}

pub(crate) fn selections(runtime: &RuntimeSettings) -> Result<Vec<Selection>> {
    let backend = runtime.backend.as_deref();
    let devices = runtime.device.as_deref();
    let mut list = Selection::parse_list(backend, devices, runtime.threads)?;
    list.iter_mut().for_each(|selection| selection.deadline = runtime.deadline());
    Ok(list)
}

fn label(selection: &Selection) -> String {
    format!("{}:{}", selection.backend.resolve(), selection.device)
}

/// Opens the devices that the planner may add. It holds the default device, if the user named none.
struct DeviceOpener(Option<Selection>);

impl ExtraDevices for DeviceOpener {
    fn cpu(&self, threads: Option<usize>) -> Result<Arc<dyn Device>> {
        let mut selection = Selection::from(Backend::Cpu);
        selection.threads = threads;
        Ok(strata_backends::open(selection)?)
    }

    /// Returns the other discrete GPUs. An integrated one would only slow the first down.
    fn gpus(&self) -> Vec<(String, Arc<dyn Device>)> {
        let Some(first) = self.0 else { return Vec::new() };
        let listed = first.backend.resolve().devices().unwrap_or_default();
        // wgpu lists a GPU once for each interface that reaches it, and names that first.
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
