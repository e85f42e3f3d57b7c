//! The command line through the real HIP backend, on the stand-in for ROCm.

#[path = "../../backends/tests/devices/cuda_hip/stand_in/mod.rs"]
pub mod stand_in;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use serde_json::Value;
use strata_backends::cuda_hip::{CudaHipDevice, CudaHipOptions, Vendor};
use strata_core::{Device, Gate, Mode};
use strata_engine::Request;

use crate::images;
use crate::support::*;

const RUN: &str = "run llama3/model-q8_0.gguf --tokens-file llama3/tokens.txt --context 256 \
    --greedy --max-new 4 --logits-out {} --json --backend";

/// The binary on the stand-in, which shows only these GPUs.
fn command_on(gpus: &[&str], line: &str, paths: &[&Path]) -> Option<Command> {
    let rocm = needed("hip", line, stand_in::installed())?;
    let visible = Vec::from_iter(gpus.iter().map(|gpu| stand_in::gpu_index(gpu).to_string()));
    let mut command = command(line, paths);
    command
        .env("ROCM_PATH", rocm)
        .env("HIP_VISIBLE_DEVICES", visible.join(","))
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("STRATA_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")));
    Some(command)
}

/// The result, the logits and the warnings of a run with only these GPUs. `flags` start with the
/// backend.
fn run_on(gpus: &[&str], flags: &str) -> Option<(Value, Rows, String)> {
    let logits = tempfile::NamedTempFile::new().unwrap();
    let output = command_on(gpus, &format!("{RUN} {flags}"), &[logits.path()])?.output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let result = serde_json::from_slice(&output.stdout).unwrap();
    Some((result, read_rows(logits.path()), stderr(&output)))
}

#[track_caller]
fn assert_right(result: &Value, logits: &Rows) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let expected: Value =
        serde_json::from_str(&stdout_of(&format!("{RUN} reference"), &[file.path()])).unwrap();
    assert_eq!(result["tokens"], expected["tokens"]);
    let kl = mean_kl(logits, &read_rows(file.path()));
    assert!(kl < strata_core::compare::MODEL_KL_QUANTIZED, "mean KL {kl:e}");
}

#[test]
fn a_model_runs_in_waves_of_32_and_64_and_auto_chooses_hip() {
    for (gpu, backend) in [("gfx1100", "auto"), ("gfx942", "hip")] {
        let Some((result, logits, warnings)) = run_on(&[gpu], backend) else { return };
        assert_eq!((&result["backend"], &result["mode"]), (&"hip".into(), &"graph".into()));
        assert!(!warnings.contains("plainer"), "{warnings}");
        assert_right(&result, &logits);
    }
}

fn gpu(test: &str) -> Option<Arc<dyn Device>> {
    let rocm = needed("hip", test, stand_in::installed())?;
    let mut options = CudaHipOptions::default();
    options.root = Some(rocm.into());
    options.cache = Some(env!("CARGO_TARGET_TMPDIR").into());
    Some(Arc::new(
        CudaHipDevice::open(Vendor::Amd, stand_in::gpu_index("gfx1100"), &options).unwrap(),
    ))
}

#[test]
fn models_that_see_are_right() {
    let wanted = images::runs_all_families().then(|| gpu("models that see"));
    wanted.flatten().into_iter().for_each(images::eager_and_graph_give_what_transformers_does);
}

#[test]
fn the_expert_cache_is_right() {
    let Some(gpu) = gpu("the expert cache") else { return };
    crate::experts::scattered_rows_land_in_their_places(gpu.clone());
    crate::experts::costs_are_measured_and_stored_and_divide_the_misses(&gpu);
    crate::experts::predicted_experts_are_streamed_ahead(&gpu);
    crate::experts::misses_are_divided_alike_whether_or_not_launches_are_paired(&gpu);
    crate::experts::any_size_is_right_in_both_modes(gpu);
}

#[test]
fn kv_in_ram_is_right() {
    let Some(gpu) = gpu("KV in RAM") else { return };
    crate::kv_memory::a_gpu_attends_to_kv_in_ram_beside_its_expert_cache(gpu);
}

#[test]
fn drafts_change_no_token_of_a_hybrid() {
    let Some(gpu) = gpu("drafts") else { return };
    crate::drafts::assert_drafts_change_nothing(&gpu, &["flash-next"], 1);
}

#[test]
fn a_second_queue_changes_no_bit_of_a_model_with_a_shared_expert() {
    let Some(gpu) = gpu("the second queue") else { return };
    gpu.kernels().unwrap().set_knob("second_queue", 1).unwrap();
    let logits = |mode| {
        let mut engine = engine("qwen35-moe", &gpu, |config| {
            config.mode = Some(mode);
            config.gate = Some(Gate::Open);
            config.prefill_chunk = Some(1);
        });
        bits(&generate(&mut engine, Request::new(vec![1, 2], 4)).1)
    };
    let before = stand_in::branches();
    assert!(logits(Mode::Graph) == logits(Mode::Eager));
    assert!(stand_in::branches() > before);
}

#[test]
fn the_gate_gives_up_matrices_whose_layout_is_not_ours() {
    let Some((result, logits, warnings)) = run_on(&["has_another_layout"], "hip") else { return };
    assert!(warnings.contains("gemm") && warnings.contains("(plain)"), "{warnings}");
    assert_right(&result, &logits);
}

#[test]
fn auto_passes_over_a_native_backend_that_fails_and_says_why() {
    let faults = [
        ("gfx803", "cannot compile for gfx803"),
        ("cannot_compile", "does not compile"),
        ("is_lost", "719"),
    ];
    for (gpu, reason) in faults {
        let Some((result, _, warnings)) = run_on(&[gpu], "auto") else { return };
        assert_ne!(result["backend"], "hip");
        assert!(warnings.contains("passing over the hip backend"), "{warnings}");
        assert!(warnings.contains(reason), "{warnings}");
    }
}

#[test]
fn a_refusal_by_the_compiler_or_the_driver_ends_in_a_right_answer_and_one_warning() {
    // The first and the third are peers.
    let peers = ["gfx1100", "gfx1100", "refuses_peers"];
    let cases: [(&[&str], _, _); 4] = [
        (&["rejects_matrices"], "hip", Some("does not compile")),
        (&["cannot_record"], "hip", Some("running in eager mode")),
        (&peers, "hip --device 0,2 --set peer_copies=true", Some("through the host")),
        (&peers, "hip --device 0,2", None),
    ];
    for (gpus, flags, expected) in cases {
        let Some((result, logits, log)) = run_on(gpus, flags) else { return };
        assert_right(&result, &logits);
        let warnings = Vec::from_iter(log.lines().filter(|line| line.starts_with("warning")));
        assert_eq!(warnings.len(), usize::from(expected.is_some()), "{flags}: {log}");
        assert!(expected.is_none_or(|words| warnings[0].contains(words)), "{log}");
    }
}

#[test]
fn the_selftest_fails_a_kernel_that_does_not_compile() {
    let line = "selftest --backend hip --filter project/q4_k/gated";
    let Some(mut command) = command_on(&["rejects_matrices"], line, &[]) else { return };
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(String::from_utf8_lossy(&output.stdout).contains("no such instruction"));
}

#[test]
fn a_discrete_gpu_comes_before_an_integrated_one() {
    let line = "devices --backend hip --json";
    let Some(mut command) = command_on(&["gfx1036", "gfx1100"], line, &[]) else { return };
    let listed: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    let found = [0, 1].map(|at| ["name", "kind"].map(|key| listed["devices"][at][key].clone()));
    assert_eq!(found, [["Stand-in gfx1100", "discrete"], ["Stand-in gfx1036", "integrated"]]);
}

/// A server that can unload its model tries to load it again first.
#[cfg(feature = "serve")]
#[test]
fn a_server_whose_gpu_stays_lost_exits_with_1() {
    use crate::serve::http::{COMPLETIONS, start};

    for (flags, failures) in [("", 1), ("--idle-unload 3600", 2)] {
        let line = format!(
            "serve llama3/model-q8_0.gguf --backend hip --context 256 --sequences 1 \
             --set prefill_chunk=1 --port 0 --json {flags}"
        );
        let Some(mut command) = command_on(&["gfx1100"], &line, &[]) else { return };
        let folder = tempfile::tempdir().unwrap();
        let sign = folder.path().join("lost");
        let (client, mut process) = start(command.env("STAND_IN_LOST_IF", &sign));
        let ask = || client.post(COMPLETIONS, &serde_json::json!({"prompt": [5], "max_tokens": 1}));
        ask().json(200);
        std::fs::write(&sign, "").unwrap();
        for _ in 0..failures {
            assert!(ask().json(500).to_string().contains("lost"));
        }
        crate::serve::http::wait_until(|| process.0.try_wait().unwrap().is_some());
        assert_eq!(process.0.wait().unwrap().code(), Some(1));
    }
}
