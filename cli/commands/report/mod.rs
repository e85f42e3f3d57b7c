//! `report`: one Markdown file that tells what this machine is, and what its GPU does.
//!
//! A part that fails says why, and the others still run: a report is most useful where something
//! is wrong. `speed` times the device against its `peak`, and `privacy` has the last word on the
//! text.

mod peak;
mod privacy;
mod speed;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_backends::system::{HostInfo, read_ram};
use strata_backends::{Backend, Selection};
use strata_core::{Device, DeviceKind};
use strata_engine::Bytes;

use super::{devices, selftest};
use crate::args::output_file;
use crate::failure::{Failure, Result};
use crate::io::console::{note, print_line};

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, wgpu, hip, cuda or level-zero
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// A device's number, as `devices` lists it
    #[arg(long, value_name = "N")]
    device: Option<String>,
    /// The file to write
    #[arg(long, short, value_name = "FILE", default_value = "strata-graph-report.md", value_parser = output_file())]
    output: PathBuf,
    /// The selftest starts no case after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 70)]
    selftest_seconds: u16,
}

pub fn main(args: Args) -> Result {
    let selection = Selection::parse(args.backend.as_deref(), args.device.as_deref(), None)?;
    let path = args.output.display();
    let mut file = std::fs::File::create(&args.output)
        .map_err(|why| Failure::input(format!("cannot write {path}: {why}")))?;
    let host = HostInfo::read();
    let redactor = privacy::Redactor::new(&host);
    // Each part is written at once, so that after a driver's crash the file ends at that part's title.
    let mut section = |title: &str, body: &dyn Fn() -> Result<String>| {
        note(format_args!("report: {title}"));
        write!(file, "## {title}\n\n").map_err(Failure::writing(&path))?;
        let body = match body() {
            Err(Failure::Error(_, why)) => format!("This failed:\n\n{}", indented(&why)),
            body => body?,
        };
        let text = redactor.redact(&format!("{body}\n\n"));
        file.write_all(text.as_bytes()).map_err(Failure::writing(&path))
    };

    section("Machine", &|| Ok(machine(&host)))?;
    section("Devices", &|| Ok(device_list()))?;
    let opened = strata_backends::open(selection);
    section("Tested device", &|| Ok(opened.clone()?.info().to_string()))?;
    if let Ok(device) = &opened {
        section("Kernels", &|| speed::kernels(device))?;
        if device.info().kind != DeviceKind::Cpu {
            section("Bus", &|| speed::bus(device))?;
        }
        let time = Duration::from_secs(args.selftest_seconds.into());
        section("Selftest", &|| conformance(device, time))?;
    }
    if !opened.is_ok_and(|device| device.info().kind == DeviceKind::Cpu) {
        section("CPU", &|| speed::kernels(&strata_backends::open(Backend::Cpu)?))?;
    }
    print_line(path)
}

fn machine(host: &HostInfo) -> String {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let ram = read_ram("/".as_ref()).map_or("unknown".into(), |ram| {
        format!("{}, of which {} are available", Bytes(ram.total), Bytes(ram.available))
    });
    let build = if cfg!(debug_assertions) { ", a debug build" } else { "" };
    let lines = [
        format!("- strata-graph {}{build}", env!("CARGO_PKG_VERSION")),
        format!("- system: {}, kernel {}, {}", host.system, host.kernel, std::env::consts::ARCH),
        format!("- CPU: {}, {threads} threads", host.cpu),
        format!("- RAM: {ram}"),
    ];
    lines.join("\n")
}

/// Lists each backend's devices with their drivers, or why it has none.
fn device_list() -> String {
    let mut lines = Vec::new();
    for &backend in Backend::ALL.iter().filter(|&&backend| backend != Backend::Reference) {
        match backend.devices() {
            Ok(found) => lines.extend(found.iter().enumerate().map(|(index, info)| {
                format!("- {backend} {index}: {}; {}", info.name, devices::details(info))
            })),
            Err(why) => lines.push(format!("- {why}")),
        }
    }
    lines.join("\n")
}

/// Runs as much of the selftest as `time` allows, and lists the failures.
fn conformance(device: &Arc<dyn Device>, time: Duration) -> Result<String> {
    let cases = selftest::all_cases();
    let results = selftest::run(&cases, device, 0, Some(Instant::now() + time))?.results;
    let failures = results.iter().filter_map(|(name, result)| Some((name, result.as_ref().err()?)));
    let failures = Vec::from_iter(failures.map(|(name, why)| indented(&format!("{name}: {why}"))));
    let summary = format!(
        "Of {} cases, {} passed, {} failed, and {} did not start within {} s.",
        cases.len(),
        results.len() - failures.len(),
        failures.len(),
        cases.len() - results.len(),
        time.as_secs()
    );
    Ok([vec![summary], failures].concat().join("\n\n"))
}

/// Returns text as a Markdown code block.
fn indented(text: &str) -> String {
    Vec::from_iter(text.lines().map(|line| format!("    {line}"))).join("\n")
}
