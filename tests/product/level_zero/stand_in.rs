//! The real backend and the real loader, over `driver.cpp`.

use std::time::Duration;

use strata_backends::Backend;
use strata_core::conformance::{self, random};
use strata_core::{Builder, DType, DeviceKind, Error, Mode, Session, Sizes, Tensor};

use super::rig::{Rig, open};
use crate::images;
use crate::support::stderr;
use crate::transformers;
use crate::watched::Watched;

/// The stand-in driver's devices.
const INTEGRATED: usize = 0;
const SUBGROUP_16: usize = 1;
const SUBGROUP_32: usize = 2;
const SUBGROUP_8: usize = 3;
const RUN: &str = "run qwen3 --raw --prompt a --greedy --max-new 2 --context 64 --device 1";

fn rig() -> Option<Rig> {
    Rig::find().map(Rig::with_test_driver)
}

fn in_child(body: impl FnOnce()) {
    if let Some(rig) = rig() {
        rig.in_child(body);
    }
}

/// Gives the names of the kernels that ran.
fn conform(device: usize, filter: &str, choice: usize) -> String {
    let report = conformance::run(&open(device), filter, choice);
    assert!(report.passed(), "{report}");
    println!("{report}");
    let passed = report.results.into_iter().flat_map(|(_, result)| result.unwrap().kernels);
    Vec::from_iter(passed).join(", ")
}

#[test]
fn conforms_at_subgroup_16_with_matrices() {
    in_child(|| {
        let kernels = conform(SUBGROUP_16, "", 0);
        assert!(kernels.contains("gemm") && kernels.contains("flash"), "{kernels}");
    });
}

#[test]
fn conforms_at_subgroup_32() {
    in_child(|| assert!(conform(SUBGROUP_32, "", 0).contains("tiled")));
}

#[test]
fn matrices_conform_at_subgroup_8() {
    in_child(|| {
        assert!(conform(SUBGROUP_8, "project/q8_0", 0).contains("gemm"));
        assert!(conform(SUBGROUP_8, "prefill of several", 0).contains("flash"));
    });
}

#[test]
fn each_family_at_subgroup_16() {
    in_child(|| transformers::each_family(open(SUBGROUP_16)));
}

#[test]
fn each_family_at_subgroup_32() {
    in_child(|| transformers::each_family(open(SUBGROUP_32)));
}

#[test]
fn models_that_see_at_subgroup_16() {
    if images::runs_all_families() {
        in_child(|| images::eager_and_graph_give_what_transformers_does(open(SUBGROUP_16)));
    }
}

/// As a software GPU it would be given only the first of them, so it poses as a GPU.
fn each_family_of_experts(device: usize) {
    in_child(|| transformers::each_family_of_experts(Watched::new(open(device)).share().1));
}

#[test]
fn each_family_of_experts_at_subgroup_16() {
    each_family_of_experts(SUBGROUP_16);
}

#[test]
fn each_family_of_experts_at_subgroup_32() {
    each_family_of_experts(SUBGROUP_32);
}

#[test]
fn the_expert_cache_is_right() {
    let gpu = || Watched::new(open(SUBGROUP_16)).share().1;
    in_child(|| {
        crate::experts::scattered_rows_land_in_their_places(gpu());
        crate::experts::any_size_is_right_in_both_modes(gpu());
    });
}

#[test]
fn kv_in_ram_is_right() {
    in_child(|| {
        crate::kv_memory::a_gpu_attends_to_kv_in_ram_beside_its_expert_cache(open(SUBGROUP_16));
    });
}

#[test]
fn drafts_change_no_token_of_a_hybrid() {
    in_child(|| {
        crate::drafts::assert_drafts_change_nothing(&open(SUBGROUP_16), &["flash-next"], 1)
    });
}

#[test]
fn describes_its_devices() {
    in_child(|| {
        let all = Backend::LevelZero.devices().unwrap();
        let features = Vec::from_iter(all.iter().map(|device| device.features.join(", ")));
        let expected = [
            "subgroups of 16, free memory unknown",
            "subgroups of 16, 16x16 matrices, 3072 MiB free",
            "subgroups of 32, 3072 MiB free",
            "subgroups of 8, 16x16 matrices, 3072 MiB free",
        ];
        assert_eq!(features, expected);
        let first = &all[INTEGRATED];
        assert_eq!((&*first.name, &*first.driver), ("integrated stand-in", "1.2.34567"));
        assert_eq!(first.kind, DeviceKind::Integrated);
        assert_eq!((first.memory, first.max_buffer), (Some(64 << 20), 1 << 20));
        assert_eq!(all[SUBGROUP_8].max_buffer, 4_294_959_104);
    });
}

#[test]
fn keeps_within_memory_and_devices_apart() {
    in_child(|| {
        // The driver aborts if it is asked for more than is free.
        let small = open(INTEGRATED);
        let large = open(SUBGROUP_16);
        assert!(matches!(large.allocate(3 << 30), Err(Error::OutOfMemory { .. })));
        assert!(matches!(small.allocate((1 << 20) + 4), Err(Error::Unsupported(_))));
        let held = Vec::from_iter((0..60).map(|_| small.allocate(1 << 20).unwrap()));
        assert!(matches!(small.allocate(16), Err(Error::OutOfMemory { .. })));
        assert!(matches!(large.write(&held[0], 0, &[0; 4]), Err(Error::Input(_))));
        drop(held);
        small.allocate(1 << 20).unwrap();
    });
}

/// They are three slabs on the integrated device, and three uploads through two pinned buffers on a GPU.
#[test]
fn large_weights_arrive_whole() {
    in_child(|| {
        let rows = 40 << 10;
        let len = 256;
        let values = random::floats(&mut random::Rng::with_seed(1), rows * len, 1.0);
        let table = random::encode(DType::F32, &[rows, len], values.clone()).unwrap();
        let ids = Vec::from_iter((0..rows as u32).step_by(997));
        let wanted = ids.iter().flat_map(|&id| &values[id as usize * len..][..len]);
        let wanted = Vec::from_iter(wanted.copied());
        for (device, rows) in [(INTEGRATED, 3 << 10), (SUBGROUP_16, rows)] {
            let ids = Vec::from_iter(ids.iter().copied().filter(|&id| (id as usize) < rows));
            let g = Builder::new();
            let chosen = g.input("ids", DType::U32, strata_core::dims![ids.len()]).unwrap();
            let table = g.constant("table", table.narrow(0..rows).unwrap());
            g.output("rows", g.gather(table, chosen).unwrap()).unwrap();
            let mut session = Session::new(g.finish(), open(device)).unwrap();
            let mut program = session.prepare(&Sizes::new(), &["rows"]).unwrap();
            program.write("ids", &Tensor::from_u32(&[ids.len()], ids.clone()).unwrap()).unwrap();
            program.run(Mode::Eager).unwrap();
            let found = program.read_later("rows").unwrap().wait().unwrap().to_f32();
            assert!(found[..] == wanted[..ids.len() * len], "device {device}");
        }
    });
}

#[test]
fn the_validation_layer_finds_no_error_and_no_leak() {
    let Some(rig) = rig() else { return };
    let cache = tempfile::tempdir().unwrap();
    let plain = rig.with("STRATA_CACHE_DIR", cache.path());
    let checked = (plain.clone().on_debian().with("ZE_ENABLE_VALIDATION_LAYER", "1"))
        .with("ZE_ENABLE_PARAMETER_VALIDATION", "1")
        .with("ZEL_ENABLE_BASIC_LEAK_CHECKER", "1");
    let selftest =
        |rig: &Rig, case| rig.cli(&format!("selftest --device {SUBGROUP_32} --filter {case}"));
    // The layer refuses source. So the first case runs from cached binaries, and the second takes
    // the route through ocloc and SPIR-V. An error of the layer's is a failed call.
    assert!(selftest(&plain, "capture/padding").status.success());
    for case in ["capture/padding", "softmax/short"] {
        let output = selftest(&checked, case);
        let log = stderr(&output);
        assert!(output.status.success(), "{case}: {log}");
        assert!(log.contains("zeKernelCreate") && !log.contains("LEAK"), "{case}: {log}");
    }
    // Nothing is freed on a lost device, which the layer must notice.
    let log = stderr(&selftest(&checked.with("STAND_IN_FAULT", "lost"), "softmax/short"));
    assert!(log.contains("LEAK"), "{log}");
}

#[test]
fn the_gate_drops_matrices_that_multiply_nothing() {
    let Some(rig) = rig() else { return };
    let cache = tempfile::tempdir().unwrap();
    let line = "run llama3 --tokens-file llama3/tokens.txt --greedy --max-new 1 --context 256";
    let faulty = rig.with("STAND_IN_FAULT", "dpas").with("STRATA_CACHE_DIR", cache.path());
    let output = faulty.cli(&format!("{line} --device {SUBGROUP_16}"));
    let warnings = stderr(&output);
    assert!(output.status.success() && warnings.contains("\"gemm"), "{warnings}");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), crate::support::stdout_of(line, &[]));
}

#[test]
fn a_driver_that_cannot_replay_runs_eagerly_and_says_so_once() {
    let Some(rig) = rig() else { return };
    let output = rig.with("STAND_IN_FAULT", "replay").cli(RUN);
    let log = stderr(&output);
    assert!(output.status.success() && log.matches("24.17").count() == 1, "{log}");
    let expected = crate::support::stdout_of(&RUN.replace("--device 1", ""), &[]);
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}

#[test]
fn each_failure_says_what_to_do() {
    let Some(bare) = Rig::find() else { return };
    let empty = tempfile::tempdir().unwrap();
    let faulty = |fault| bare.clone().with_test_driver().with("STAND_IN_FAULT", fault);
    let nowhere = empty.path().join("absent.so");
    let failures = [
        (bare.clone().with("ZE_ENABLE_ALT_DRIVERS", nowhere), 2, "install the GPU driver"),
        (faulty("compiler").with("STRATA_CACHE_DIR", empty.path()), 2, "install libigc2"),
        (faulty("memory"), 2, "close other programs"),
        (faulty("lost"), 1, "the device was lost"),
        (faulty("hang"), 1, "gave no answer within 1 s"),
    ];
    for (rig, code, advice) in failures {
        let output = rig.cli(&format!("{RUN} --set runtime.deadline=1"));
        let message = stderr(&output);
        println!("{message}");
        assert!(message.contains(advice) && output.stdout.is_empty(), "{advice}: {message}");
        assert_eq!(output.status.code(), Some(code), "{message}");
    }
}

#[test]
fn a_missing_loader_is_named() {
    let Some(rig) = Rig::find() else { return };
    let folder = tempfile::tempdir().unwrap();
    // This hides any loader that the machine has.
    std::fs::write(folder.path().join("libze_loader.so.1"), "").unwrap();
    let output = rig.with("LD_LIBRARY_PATH", folder.path()).cli(RUN);
    assert!(stderr(&output).contains("install the Level Zero loader"), "{}", stderr(&output));
}

#[test]
fn a_read_keeps_its_place_among_writes() {
    in_child(|| {
        let device = open(SUBGROUP_16);
        let buffer = device.allocate(4).unwrap();
        // More than there are pinned buffers, and all queued before the first wait.
        let reads = Vec::from_iter((0..200_u32).map(|i| {
            device.write(&buffer, 0, &i.to_le_bytes()).unwrap();
            device.read(&buffer, 0, 4).unwrap()
        }));
        for (i, read) in (0..200_u32).zip(reads).rev() {
            assert_eq!(read.wait(Duration::from_secs(60)).unwrap(), i.to_le_bytes());
        }
    });
}

#[test]
fn a_peer_copy_takes_its_turn_in_both_queues() {
    in_child(|| {
        let [source, target, non_peer] = [SUBGROUP_16, SUBGROUP_8, SUBGROUP_32].map(open);
        let from = source.allocate(4).unwrap();
        let to = target.allocate(4).unwrap();
        assert!(target.reaches(&from) && !non_peer.reaches(&from));
        // The second round uses the events of the first again.
        for _ in 0..2 {
            let reads = Vec::from_iter((0..8_u32).map(|i| {
                source.write(&from, 0, &i.to_le_bytes()).unwrap();
                target.copy(&from, &to, 4).unwrap();
                target.read(&to, 0, 4).unwrap()
            }));
            source.wait(Duration::from_secs(60)).unwrap();
            for (i, read) in (0..8_u32).zip(reads) {
                assert_eq!(read.wait(Duration::from_secs(60)).unwrap(), i.to_le_bytes());
            }
        }
    });
}
