//! The devices and the RAM that a plan may use, as they were before anything was loaded.

use std::sync::{Arc, OnceLock};

use strata_core::{Device, DeviceInfo, DeviceKind, HostMemory, MemoryInfo, Spec};

use super::sharing::{Footprint, SharedMachine};
use crate::Result;

/// A source of the devices that the user did not name. They are opened only if a model needs them.
pub trait ExtraDevices: Send + Sync {
    /// Opens the CPU. With no number of threads, it has one for each core.
    fn cpu(&self, threads: Option<usize>) -> Result<Arc<dyn Device>>;

    /// Opens the GPUs that the planner may add, each with a label as [`Machine::survey`] takes it.
    fn gpus(&self) -> Vec<(String, Arc<dyn Device>)>;
}

/// The devices and the RAM that a model may run on. It keeps the figures of its survey, so that it
/// can plan again while the engine of an earlier plan still holds its memory.
pub struct Machine {
    pub(super) host: Arc<dyn HostMemory>,
    /// The devices that the user named, or the default one.
    pub(super) named: Vec<TargetDevice>,
    extra: Box<dyn ExtraDevices>,
    pub(super) extra_gpus: OnceLock<Vec<TargetDevice>>,
    /// The source of its figures, if other models use the machine too.
    pub(super) shared: Option<SharedMachine>,
    /// What a plan has to leave free for other models.
    pub(super) set_aside: Footprint,
}

/// A device on which the planner may place work, with its memory at the time of the survey.
#[derive(Clone)]
pub(super) struct TargetDevice {
    pub label: String,
    pub device: Arc<dyn Device>,
    pub memory: MemoryInfo,
    /// How many entries of the device list share this physical device, this one included.
    pub sharers: u64,
    /// Whether it is the CPU that the planner has added.
    pub is_added_cpu: bool,
}

impl Machine {
    /// Records what each device has free. Devices with the same label, which has the form
    /// `backend:index`, are one physical device and divide its memory.
    pub fn survey(
        host: impl HostMemory + 'static,
        devices: Vec<(String, Arc<dyn Device>)>,
        extra: impl ExtraDevices + 'static,
    ) -> Self {
        Self {
            host: Arc::new(host),
            named: survey_devices(devices),
            extra: Box::new(extra),
            extra_gpus: OnceLock::new(),
            shared: None,
            set_aside: Footprint::default(),
        }
    }

    /// Returns the devices that were named.
    pub fn devices(&self) -> impl Iterator<Item = &Arc<dyn Device>> {
        self.named.iter().map(|target| &target.device)
    }

    /// Returns the GPUs that the planner may add. The first call opens them.
    pub(super) fn extra_gpus(&self) -> &[TargetDevice] {
        self.extra_gpus.get_or_init(|| {
            let mut gpus = survey_devices(self.extra.gpus());
            self.shared.iter().for_each(|shared| shared.restore(&mut gpus));
            gpus
        })
    }

    /// Opens a CPU device for the work that the GPUs have no room for.
    pub(super) fn add_cpu(&self, threads: Option<usize>) -> Result<TargetDevice> {
        Ok(TargetDevice {
            label: "cpu".into(),
            device: self.extra.cpu(threads)?,
            memory: MemoryInfo::default(),
            sharers: 1,
            is_added_cpu: true,
        })
    }
}

fn survey_devices(devices: Vec<(String, Arc<dyn Device>)>) -> Vec<TargetDevice> {
    let survey = |(label, device): &(String, Arc<dyn Device>)| TargetDevice {
        label: label.clone(),
        memory: device.memory_info(),
        device: device.clone(),
        sharers: devices.iter().filter(|(other, _)| other == label).count() as u64,
        is_added_cpu: false,
    };
    devices.iter().map(survey).collect()
}

impl TargetDevice {
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// Returns whether it is this host's CPU. The CPU of another host is planned like a GPU.
    pub fn is_cpu(&self) -> bool {
        self.info().kind == DeviceKind::Cpu && !self.memory.is_remote
    }

    /// Returns the bytes that a weight takes on the device, in the layout of its kernels.
    pub fn weight_cost(&self, weight: &Spec) -> u64 {
        // A weight that the device cannot hold is refused when its kernel is planned.
        let laid_out = self.device.kernels().and_then(|kernels| kernels.weight_bytes(weight).ok());
        self.memory.cost(laid_out.unwrap_or(weight.bytes()))
    }

    /// Returns the bytes that the driver and the backend take for themselves.
    pub fn overhead(&self) -> u64 {
        self.memory.context / self.sharers + self.memory.working
    }
}
