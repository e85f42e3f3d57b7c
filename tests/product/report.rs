//! `report`, and the layers that it times.

use std::fs;

use strata_backends::benchmark::{Benchmark, Layers};
use strata_backends::system::HostInfo;

use crate::support::*;

#[test]
fn a_report_has_every_part_and_nothing_private() {
    let folder = tempfile::Builder::new().prefix("clients of acme").tempdir().unwrap();
    let home = folder.path().join("wilhelmina");
    // The errors of these libraries quote their paths.
    for library in ["rocm/lib/libamdhip64.so", "../acme-cuda/lib/libcuda.so.1"] {
        fs::create_dir_all(home.join(library).parent().unwrap()).unwrap();
        fs::write(home.join(library), "").unwrap();
    }
    let path = folder.path().join("report.md");
    let mut command = command("report --selftest-seconds 1 --output {}", &[&path]);
    command.env("HOME", &home).env("USER", "wilhelmina").env("ROCM_PATH", home.join("rocm"));
    let output = command.env("CUDA_PATH", folder.path().join("acme-cuda")).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let report = fs::read_to_string(path).unwrap();

    let parts = ["- RAM: ", "- cpu 0: ", "libamdhip64.so does not load", "iq3_xxs", " 0 failed"];
    assert!(parts.iter().all(|part| report.contains(part)), "{report}");
    assert!(!report.contains("This failed"), "{report}");
    let serials = ["/etc/machine-id", "/sys/class/dmi/id/product_serial"];
    let serials = serials.iter().filter_map(|file| fs::read_to_string(file).ok());
    let private = ["wilhelmina".into(), "acme".into(), HostInfo::read().host_name];
    let words = Vec::from_iter(report.split(|x: char| !x.is_alphanumeric() && x != '-'));
    for secret in serials.chain(private).filter(|secret| secret.trim().len() > 1) {
        let is_in = |word: &&str| {
            word.strip_prefix(secret.trim()).is_some_and(|x| !x.starts_with(char::is_alphanumeric))
        };
        assert!(!words.iter().any(is_in), "{secret} is in {report}");
    }
}

#[test]
fn the_request_that_auto_times_runs_its_decode_steps_from_a_recording() {
    let mut software = crate::watched::Watched::new(cpu());
    software.info.kind = strata_core::DeviceKind::Software;
    let (watched, device) = software.share();
    Benchmark::new(&device, Layers::Dense).unwrap().time_request().unwrap();
    assert!(watched.replays.load(std::sync::atomic::Ordering::Relaxed) >= 20);
}
