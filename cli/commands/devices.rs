//! `devices`: lists the devices of each backend, and says why a backend is unavailable.

use serde_json::{Value, json};
use strata_backends::Backend;
use strata_core::{DeviceInfo, DeviceKind};
use strata_engine::Bytes;

use crate::failure::Result;
use crate::io::console::print_line;

#[derive(clap::Args)]
pub struct Args {
    /// List this backend's devices alone
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result {
    let automatic = Backend::Auto.resolve();
    let mut found = Vec::new();
    let mut absent = Vec::new();
    for backend in args.backend.map_or(Backend::ALL.to_vec(), |backend| vec![backend.resolve()]) {
        match backend.devices() {
            Ok(devices) => found.extend(devices.into_iter().enumerate().map(|(index, info)| {
                ListedDevice { info, index, is_default: backend == automatic && index == 0 }
            })),
            Err(reason) => absent.push((backend.name(), reason.to_string())),
        }
    }
    if args.json {
        let absent =
            absent.iter().map(|(backend, reason)| json!({"backend": backend, "reason": reason}));
        let devices: Value = found.iter().map(ListedDevice::to_json).collect();
        return print_line(json!({"devices": devices, "absent": absent.collect::<Value>()}));
    }
    found.iter().try_for_each(ListedDevice::print)?;
    absent.iter().try_for_each(|(_, reason)| print_line(reason))
}

/// A device, with the number by which `--device` selects it.
struct ListedDevice {
    info: DeviceInfo,
    index: usize,
    is_default: bool,
}

impl ListedDevice {
    fn to_json(&self) -> Value {
        json!({
            "backend": self.info.backend,
            "device": self.index,
            "name": self.info.name,
            "kind": kind(&self.info),
            "driver": self.info.driver,
            "memory_bytes": self.info.memory,
            "features": self.info.features,
            "default": self.is_default,
        })
    }

    fn print(&self) -> Result {
        let DeviceInfo { backend, name, .. } = &self.info;
        let suffix = if self.is_default { " (default)" } else { "" };
        print_line(format_args!("{backend} {}: {name}{suffix}", self.index))?;
        print_line(format_args!("    {}", details(&self.info)))
    }
}

/// Lists a device's kind, memory, driver and features.
pub(super) fn details(info: &DeviceInfo) -> String {
    let memory = info.memory.map(|bytes| Bytes(bytes).to_string()).unwrap_or_default();
    let mut details = vec![kind(info), &memory, &info.driver];
    details.extend(info.features.iter().map(String::as_str));
    details.retain(|detail| !detail.is_empty());
    details.join(", ")
}

fn kind(info: &DeviceInfo) -> &'static str {
    match info.kind {
        DeviceKind::Discrete => "discrete",
        DeviceKind::Integrated => "integrated",
        DeviceKind::Software => "software",
        DeviceKind::Cpu => "cpu",
    }
}
