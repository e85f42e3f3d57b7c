//! What every operating system tells, as the `sysinfo` crate reads it.

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

/// Returns the bytes of RAM, and how many of them are free or can be reclaimed.
pub(crate) fn total_and_available_ram() -> Option<(u64, u64)> {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let total = system.total_memory();
    // What macOS calls available includes the active pages of other programs.
    (total > 0).then(|| (total, total.saturating_sub(system.used_memory())))
}

/// Returns the bytes of RAM that this process holds.
pub(crate) fn process_ram() -> Option<u64> {
    let own = sysinfo::get_current_pid().ok()?;
    let mut system = System::new();
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.memory())
}

/// The names of the host's system and processor. A name that is not known is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostInfo {
    /// The operating system, with its version.
    pub system: String,
    pub kernel: String,
    pub cpu: String,
    /// The machine's name on the network.
    pub host_name: String,
}

impl HostInfo {
    pub fn read() -> Self {
        let mut system = System::new();
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        Self {
            system: System::long_os_version().unwrap_or_default(),
            kernel: System::kernel_version().unwrap_or_default(),
            cpu: system.cpus().first().map(|cpu| cpu.brand().trim().into()).unwrap_or_default(),
            host_name: System::host_name().unwrap_or_default(),
        }
    }
}
