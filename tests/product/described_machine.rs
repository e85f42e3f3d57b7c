//! Machines that are only described: `/proc` and `/sys` are folders, and the GPUs fail a test if they
//! are used.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use strata_backends::system::SystemMemory;
use strata_core::task::Task;
use strata_core::{Buffer, Device, DeviceInfo, DeviceKind, Kernel, MemoryInfo, Tensor};
use strata_engine::planner::{Budget, ExtraDevices, Machine};
use strata_engine::{Config, Result};
use strata_models::Settings;
use tempfile::TempDir;

use crate::sparse_files::GIB;
use crate::support::*;

/// A device that only reports its memory, and panics if it is used.
struct DescribedGpu {
    cpu: Arc<dyn Device>,
    info: DeviceInfo,
    memory_info: MemoryInfo,
}

impl strata_core::wrapper::Wrapper for DescribedGpu {
    fn inner(&self) -> &dyn Device {
        &*self.cpu
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        self.memory_info
    }

    fn allocate(&self, _: usize) -> strata_core::Result<Buffer> {
        panic!("the planner allocates")
    }

    fn load_weight(&self, _: &Tensor) -> strata_core::Result<Buffer> {
        panic!("the planner loads a weight")
    }

    fn compile(&self, _: &Task, _: usize) -> strata_core::Result<Option<Kernel>> {
        panic!("the planner compiles")
    }
}

pub type Devices = Vec<(String, Arc<dyn Device>)>;

/// A GPU whose name starts with "Arc" is one of Level Zero's. One with "DirectX" cannot bind RAM.
pub fn gpu(name: &str, kind: DeviceKind, memory: Option<u64>, free: Option<u64>) -> Devices {
    let cpu = cpu();
    let backend = if name.starts_with("Arc") { "level-zero" } else { cpu.info().backend };
    let info = DeviceInfo { backend, name: name.into(), kind, memory, ..cpu.info().clone() };
    let memory_info =
        MemoryInfo { free, can_bind_ram: !name.contains("DirectX"), ..MemoryInfo::default() };
    let device: Arc<dyn Device> = Arc::new(DescribedGpu { cpu, info, memory_info });
    vec![(name.into(), device)]
}

pub fn idle_gpu(name: &str, gib: u64) -> Devices {
    gpu(name, DeviceKind::Discrete, Some(gib * GIB), Some(gib * GIB))
}

struct ExtraGpus(Devices);

impl ExtraDevices for ExtraGpus {
    fn cpu(&self, _: Option<usize>) -> Result<Arc<dyn Device>> {
        Ok(cpu())
    }

    fn gpus(&self) -> Devices {
        self.0.clone()
    }
}

/// A folder that stands for `/`.
pub struct FakeRoot(pub TempDir);

impl FakeRoot {
    pub fn new(total: u64, available: u64) -> Self {
        let host = Self(TempDir::new().unwrap());
        host.set_ram(total, available);
        host
    }

    pub fn set_ram(&self, total: u64, available: u64) {
        let [total, available] = [total, available].map(|bytes| bytes >> 10);
        let text =
            format!("MemTotal:  {total} kB\nMemFree:  4 kB\nMemAvailable:  {available} kB\n");
        self.write("proc/meminfo", text);
    }

    pub fn write(&self, path: &str, text: impl ToString) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string() + "\n").unwrap();
    }

    pub fn add_gpu(&self, card: &str, driver: &str, slot: &str) {
        let event = format!("DRIVER={driver}\nPCI_SLOT_NAME=0000:{slot}.0");
        self.write(&format!("sys/class/drm/{card}/device/uevent"), event);
    }

    pub fn plan(&self, model: &Path, devices: Devices, keys: &str) -> Result<Budget> {
        self.plan_with(model, devices, Vec::new(), keys, 1)
    }

    pub fn plan_with(
        &self,
        model: &Path,
        devices: Devices,
        extra: Devices,
        keys: &str,
        sequences: usize,
    ) -> Result<Budget> {
        let mut settings = Settings::for_model(model)?;
        keys.split_whitespace().try_for_each(|key| settings.set(key))?;
        let mut config = Config::from_settings(&settings)?;
        config.sequences = sequences;
        config.calibration = false;
        let machine = Machine::survey(SystemMemory::read(self.0.path()), devices, ExtraGpus(extra));
        let budget = Budget::new(&checkpoint(model), &machine, &config)?;
        for account in budget.devices.iter().chain([&budget.ram]) {
            assert!(
                account.total() + account.reserve <= account.limit.unwrap_or(u64::MAX),
                "{account}"
            );
        }
        Ok(budget)
    }
}
