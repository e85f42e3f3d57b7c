//! What a device can report about its memory and its kernels before anything is allocated or
//! compiled.

use serde::{Deserialize, Serialize};

use crate::task::Task;
use crate::{Cost, Error, Result, Spec};

/// A device's memory at one moment. Its total is in [`crate::DeviceInfo`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryInfo {
    /// The bytes that can still be allocated, if the driver reports them.
    pub free: Option<u64>,
    /// What the driver holds for this process already, such as a context.
    pub context: u64,
    /// What the driver and the backend are yet to take beside buffers: code and staging.
    pub working: u64,
    /// The allocation granularity. A buffer of more than half a page takes a whole number of pages.
    pub page: u64,
    /// What a recording takes for each of its launches.
    pub per_launch: u64,
    /// Whether another process has the device, so that it takes none of this one's RAM.
    pub is_remote: bool,
    /// Whether it has [`crate::Device::allocate_in_ram`].
    pub can_bind_ram: bool,
}

impl MemoryInfo {
    /// Returns how much of the device's memory a buffer of that size takes.
    pub fn cost(&self, bytes: usize) -> u64 {
        match bytes as u64 {
            bytes if bytes > self.page / 2 => bytes.next_multiple_of(self.page.max(1)),
            bytes => bytes,
        }
    }
}

/// What a device's driver can safely be asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DriverLimits {
    /// The most work to submit at once, if the driver resets a GPU that stays busy for
    /// [`Self::TIMEOUT_SECONDS`]. See [`Cost::share_of`].
    pub submission: Option<Cost>,
    /// Whether its copies between GPUs are reliable enough to use without being asked.
    pub has_safe_peer_copies: bool,
}

impl DriverLimits {
    /// The shortest timeout among the drivers, which is that of Windows and of Linux's amdgpu.
    pub const TIMEOUT_SECONDS: f64 = 2.0;
}

/// A device's kernels, as far as they are known without its driver.
pub trait Kernels {
    /// Returns the size of the buffer that [`crate::Device::load_weight`] would give.
    fn weight_bytes(&self, weight: &Spec) -> Result<usize>;

    /// Returns the [`crate::Kernel::scratch`] of the fastest kernel for a task.
    fn scratch(&self, task: &Task) -> Result<Vec<usize>>;

    /// Returns the device's tunable settings, with their current values.
    fn knobs(&self) -> Vec<Knob>;

    /// Sets a knob for the kernels that are compiled from now on. Weights keep their layout.
    fn set_knob(&self, knob: &str, value: usize) -> Result<()>;

    /// From now on, selects the kernels that another GPU would get, as far as this device can run
    /// them. Weights keep their layout. A device that is not a GPU keeps its own kernels.
    fn select_for(&self, _card: &str) -> Result<()> {
        Ok(())
    }
}

/// A setting that changes speed, and results by no more than rounding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Knob {
    pub name: &'static str,
    pub value: usize,
    /// The values that it may be set to, in ascending order.
    pub choices: Vec<usize>,
    /// Whether it matters to prefill rather than to decode.
    pub is_for_prefill: bool,
}

impl Knob {
    /// Refuses a name or a value that `knobs` do not have.
    pub fn check(knobs: &[Self], name: &str, value: usize) -> Result<()> {
        let Some(knob) = knobs.iter().find(|knob| knob.name == name) else {
            let names = Vec::from_iter(knobs.iter().map(|knob| knob.name)).join(", ");
            return Err(Error::Input(format!("unknown tuning `{name}`; this device has: {names}")));
        };
        let wrong =
            || Error::Input(format!("{name} must be one of {:?}, not {value}", knob.choices));
        knob.choices.contains(&value).then_some(()).ok_or_else(wrong)
    }
}
