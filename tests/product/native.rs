//! The command line through the real HIP backend, on the stand-in for ROCm.

#[path = "../../backends/tests/devices/cuda_hip/stand_in/mod.rs"]
pub mod stand_in;

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use strata_backends::cuda_hip::{CudaHipDevice, CudaHipOptions, Vendor};
use strata_core::{Device, Gate, Mode};
use strata_engine::Request;

use crate::support::*;

const RUN: &str = "run llama3/model-q8_0.gguf --tokens-file llama3/tokens.txt --context 256 \
    --greedy --max-new 4 --logits-out {} --json --backend";

/// The result, the logits and the warnings of a run with only that GPU.
fn run_on(gpu: &str, backend: &str) -> Option<(Value, Rows, String)> {
    let rocm = needed("hip", gpu, stand_in::installed())?;
    let logits = tempfile::NamedTempFile::new().unwrap();
    let output = command(&format!("{RUN} {backend}"), &[logits.path()])
        .env("ROCM_PATH", rocm)
        .env("HIP_VISIBLE_DEVICES", stand_in::gpu_index(gpu).to_string())
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("STRATA_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")))
        .output()
        .unwrap();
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
        let Some((result, logits, warnings)) = run_on(gpu, backend) else { return };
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
fn the_expert_cache_is_right() {
    let Some(gpu) = gpu("the expert cache") else { return };
    crate::experts::scattered_rows_land_in_their_places(gpu.clone());
    crate::experts::costs_are_measured_and_stored_and_divide_the_misses(&gpu);
    crate::experts::predicted_experts_are_streamed_ahead(&gpu);
    crate::experts::misses_are_divided_alike_whether_or_not_launches_are_paired(&gpu);
    crate::experts::any_size_is_right_in_both_modes(gpu);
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
    let Some((result, logits, warnings)) = run_on("has_another_layout", "hip") else { return };
    assert!(warnings.contains("gemm") && warnings.contains("(plain)"), "{warnings}");
    assert_right(&result, &logits);
}

#[test]
fn auto_passes_over_a_native_backend_that_fails_and_says_why() {
    let faults = [
        ("gfx803", "no native kernels"),
        ("cannot_compile", "does not compile"),
        ("is_lost", "719"),
    ];
    for (gpu, reason) in faults {
        let Some((result, _, warnings)) = run_on(gpu, "auto") else { return };
        assert_ne!(result["backend"], "hip");
        assert!(warnings.contains("passing over the hip backend"), "{warnings}");
        assert!(warnings.contains(reason), "{warnings}");
    }
}
