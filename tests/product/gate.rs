//! Injected faults: the gate or the guard catches each, and `parity` names its node.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use strata_core::{Device, Gate, Mode};
use strata_engine::parity::{Mismatch, check_nodes, replay};
use strata_engine::{Config, Engine, Error, ErrorKind, Request};

use crate::faulty::Fault::{self, *};
use crate::faulty::{Faulty, GLITCH};
use crate::support::*;

/// It has two layers, each with a sliding window.
const WINDOWED: &str = "mistral";
const QUANTIZED: &str = "llama3/model-q8_0.gguf";
/// Short of its bucket, so that there are padding rows.
const PROMPT: [u32; 12] = [3, 300, 5, 7, 260, 11, 13, 17, 19, 23, 29, 31];

struct Rig {
    engine: Engine,
    _cache: tempfile::TempDir,
}

fn rig(model: &str, fault: Fault, adjust: impl FnOnce(&mut Config)) -> Rig {
    let device: Arc<dyn Device> = Arc::new(Faulty::new(fault));
    let cache = tempfile::tempdir().unwrap();
    let engine = engine(model, &device, |config| {
        config.cache_folder = Some(cache.path().into());
        config.prefill_chunk = Some(32);
        adjust(config);
    });
    Rig { engine, _cache: cache }
}

fn request() -> Request {
    Request::new(PROMPT.to_vec(), 150)
}

fn refusal(model: &str, fault: Fault, mode: Option<Mode>) -> Error {
    let mut rig = rig(model, fault, |config| config.mode = mode);
    let error = rig.engine.generate(request(), |_, _| {}).err();
    error.unwrap_or_else(|| panic!("{fault:?} was let through"))
}

/// Graph mode must refuse, and auto mode give the bits of a sound device. It gives the mode that
/// auto ended in, and what `parity` found.
fn catch(model: &str, fault: Fault, node: &str) -> (Mode, Mismatch) {
    assert_eq!(refusal(model, fault, Some(Mode::Graph)).kind(), ErrorKind::Wrong, "{fault:?}");

    let sound = generate(&mut rig(model, Sound, |_| {}).engine, request()).1;
    let mut auto = rig(model, fault, |_| {});
    assert!(bits(&generate(&mut auto.engine, request()).1) == bits(&sound), "{fault:?}");

    let findings = check_nodes(&mut rig(model, fault, |_| {}).engine, &PROMPT, 8, None).unwrap();
    let mismatch = findings.mismatch.unwrap_or_else(|| panic!("parity missed {fault:?}"));
    let site = mismatch.site.as_ref().unwrap();
    assert_eq!(site.node, node, "{fault:?}: {mismatch:?}");
    assert_eq!(site.layer, node.strip_prefix("block.").map(|rest| rest[..1].parse().unwrap()));
    (auto.engine.mode(), mismatch)
}

#[test]
fn wrong_kernels_are_replaced_or_refused_and_parity_names_them() {
    let faults = [
        (QUANTIZED, OverflowsF16, "block.0.attn_q.matmul"),
        (QUANTIZED, AnglesDrift, "rotations"),
        (QUANTIZED, MultipliesStaleValuesByZero, "block.0.attention"),
        (QUANTIZED, EmptySoftmaxGivesNan, "block.0.attention"),
        (WINDOWED, WindowIsOneTooLong, "block.0.attention"),
        (QUANTIZED, PaddingWritesTheCache, "block.0.scatter"),
        (QUANTIZED, OffsetsWrap, "gather"),
        (QUANTIZED, SumsHalfTheSubgroup, "block.0.add"),
        (QUANTIZED, SkipsTheEdgeOfAChunk, "block.0.attn_q.matmul"),
        (WINDOWED, FusionLosesTheResidual, "block.0.add"),
        ("gpt-oss/model.gguf", TakesTheNextExpert, "block.0.mul"),
    ];
    for (model, fault, node) in faults {
        let (mode, mismatch) = catch(model, fault, node);
        assert_eq!((mode, mismatch.is_between_modes), (Mode::Graph, false), "{fault:?}");
        assert_eq!(
            mismatch.cured_without_fusion,
            Some(fault == FusionLosesTheResidual),
            "{fault:?}"
        );
    }
}

#[test]
fn wrong_recordings_give_way_to_eager_mode_and_parity_names_the_launch() {
    let faults = [
        (BakesThePositionIn, "rotations"),
        (KeepsTheKernelForShortLengths, "block.0.attention"),
        (LeavesALaunchOut, "block.1.scatter"),
        (PointsAtFreedScratch, "block.1.add"),
        (KeepsACounter, "block.0.attention"),
    ];
    for (fault, node) in faults {
        let (mode, mismatch) = catch(QUANTIZED, fault, node);
        assert_eq!((mode, mismatch.is_between_modes), (Mode::Eager, true), "{fault:?}");
    }
}

#[test]
fn a_device_that_computes_nothing_is_refused_in_every_mode() {
    for (fault, words) in [(RunsNothing, "no other kernel"), (ReadsZeros, "does not keep")] {
        for mode in [None, Some(Mode::Eager)] {
            let error = refusal(QUANTIZED, fault, mode);
            assert!(
                error.kind() == ErrorKind::Wrong && error.to_string().contains(words),
                "{error}"
            );
        }
    }
}

#[test]
fn a_glitch_past_the_gate_stops_at_the_guard_and_a_replay_finds_it() {
    let mut glitchy = rig(QUANTIZED, GlitchesOnce, |_| {});
    let position = GLITCH as usize;
    let mut generation = glitchy.engine.generate(request(), |_, _| {}).unwrap();
    let error = generation.find_map(Result::err).unwrap();
    assert!(matches!(error, Error::NonFinite { position: at } if at == position), "{error}");
    let tokens = [generation.prompt(), generation.tokens()].concat();
    assert_eq!(tokens.len(), position + 1);

    let mut judge = rig(QUANTIZED, Sound, |_| {});
    let positions = replay(&mut glitchy.engine, &mut judge.engine, &tokens, 12, |_| {}).unwrap();
    assert_eq!(positions.iter().position(|x| x.kl > 1e-2), Some(position));
    let findings = check_nodes(&mut glitchy.engine, &PROMPT, 1, Some(&tokens)).unwrap();
    let mismatch = findings.mismatch.unwrap();
    assert_eq!(mismatch.step, format!("the step at position {position}"));
    assert_eq!(mismatch.site.unwrap().node, "block.0.attention");
}

/// The second turn brings new buckets, which the gate checks while the cache is in use.
#[test]
fn the_gate_leaves_no_state_behind() {
    let [gated, open] = [Gate::Refuse, Gate::Open].map(|gate| {
        let mut rig = rig(QUANTIZED, Sound, |config| config.gate = Some(gate));
        let (tokens, first) = generate(&mut rig.engine, request());
        let mut next = Request::new([&PROMPT[..], &tokens, &[4, 5]].concat(), 8);
        next.reuse = usize::MAX;
        bits(&[first, generate(&mut rig.engine, next).1].concat())
    });
    assert!(gated == open);
}

#[test]
fn verdicts_last_for_one_driver_and_a_bad_cache_is_only_slower() {
    let launches = |cache: &Path, driver: &str| {
        let mut device = Faulty::new(Sound);
        device.info.driver = driver.into();
        let device = Arc::new(device);
        let mut engine = engine(QUANTIZED, &(device.clone() as _), |config| {
            config.cache_folder = Some(cache.into());
            config.mode = Some(Mode::Eager);
        });
        generate(&mut engine, Request::new(vec![1], 1));
        device.launches.load(Relaxed)
    };
    let folder = tempfile::tempdir().unwrap();
    let cold = launches(folder.path(), "1.0");
    let one_step = 18;
    assert!(cold > one_step);
    assert_eq!(launches(folder.path(), "1.0"), one_step);
    assert_eq!(launches(folder.path(), "1.1"), cold);

    let file = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    std::fs::write(&file, b"\xff\0 not verdicts").unwrap();
    assert_eq!([0; 2].map(|_| launches(folder.path(), "1.1")), [cold, one_step]);
    assert_eq!([0; 2].map(|_| launches(&file.join("not a folder"), "1.1")), [cold; 2]);
}

#[test]
fn a_changed_kernel_inherits_no_verdict() {
    let folder = tempfile::tempdir().unwrap();
    let run = |fault, source| {
        let mut device = Faulty::new(fault);
        device.source = source;
        let mut engine = engine(QUANTIZED, &(Arc::new(device) as _), |config| {
            config.cache_folder = Some(folder.path().into());
            config.gate = Some(Gate::Refuse);
        });
        engine.generate(Request::new(vec![1], 1), |_, _| {}).err().map(|error| error.kind())
    };
    assert_eq!(run(Sound, "before"), None);
    assert_eq!(run(SumsHalfTheSubgroup, "before"), None, "the verdict is not in use");
    assert_eq!(run(SumsHalfTheSubgroup, "after"), Some(ErrorKind::Wrong));
}

#[test]
fn the_digest_of_a_crate_follows_its_files_and_not_their_place() {
    let digest = |name: &str, text: &str| {
        let folder = tempfile::tempdir().unwrap();
        let mut hasher = DefaultHasher::new();
        std::fs::create_dir(folder.path().join("lib")).unwrap();
        std::fs::write(folder.path().join("lib").join(name), text).unwrap();
        strata_digest::hash_tree(folder.path(), &mut hasher).unwrap();
        hasher.finish()
    };
    assert_eq!(digest("dot.wgsl", "a + b"), digest("dot.wgsl", "a + b"));
    assert_ne!(digest("dot.wgsl", "a + b"), digest("dot.wgsl", "a - b"));
    assert_ne!(digest("dot.wgsl", "a + b"), digest("sum.wgsl", "a + b"));
}

#[test]
fn no_memory_to_record_means_eager_mode_or_a_clear_error() {
    let mut auto = rig(QUANTIZED, HasNoRoomToRecord, |_| {});
    assert_eq!(generate(&mut auto.engine, request()).0.len(), 150);
    assert_eq!(auto.engine.mode(), Mode::Eager);
    let error = refusal(QUANTIZED, HasNoRoomToRecord, Some(Mode::Graph)).to_string();
    assert!(
        error.starts_with("Radeon of the tests (cpu) ran out of memory while recording"),
        "{error}"
    );
}

#[test]
fn a_hung_or_lost_device_is_named_with_the_step_and_a_likely_cause() {
    let faults = [
        (Hangs, "gave no answer within 7 s, while checking kernel"),
        (IsLostOnReplay, "failed: the device was lost, while probing the step"),
    ];
    for (fault, words) in faults {
        let mut rig = rig(QUANTIZED, fault, |x| x.deadline = Some(Duration::from_secs(7)));
        let error = rig.engine.generate(request(), |_, _| {}).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Failed);
        assert!(
            error.to_string().starts_with(&format!("Radeon of the tests (cpu) {words}")),
            "{error}"
        );
        assert!(strata_graph::diagnose(&error).unwrap().contains("GFXOFF"));
    }
}

#[test]
fn parity_reaches_every_kernel_of_a_whole_chunk_and_of_decode() {
    let result =
        json_of("parity llama3/model-q4_0.gguf --threads 1 --set runtime.prefill_chunk=64", &[]);
    assert_eq!((&result["verdict"], &result["against"]), (&"sound".into(), &"reference".into()));
    let kernels = result["kernels"].as_array().unwrap();
    assert!(kernels.iter().all(|kernel| kernel["checked"].as_u64() > Some(0)), "{result}");
    let steps = result["steps"].to_string();
    assert!(steps.contains("positions 64 to 127") && steps.contains("position 128"), "{steps}");
}

#[test]
fn parity_replays_a_file_by_position_and_plots_it() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("kl.svg");
    let line = "parity qwen3 --context 200 --tokens-file qwen3/tokens.txt --prefill 20 --plot {}";
    let result = json_of(line, &[&plot]);
    let len = expected("qwen3").0.len();
    assert_eq!(result["passed"], true);
    assert_eq!(result["kl_by_position"].as_array().unwrap().len(), len);
    let svg = std::fs::read_to_string(plot).unwrap();
    let lines = svg.lines().filter(|line| line.starts_with("<polyline"));
    assert_eq!(Vec::from_iter(lines.map(|line| line.matches(',').count())), [len; 2]);
}

#[test]
fn parity_blames_the_model_for_damaged_weights() {
    let model = model_with_nan();
    let output = command("parity {} --context 64 --json", &[model.path()]).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{}", stderr(&output));
    let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(result["verdict"], "model");
    assert!(result["first_non_finite"]["fused"].to_string().contains("output_norm"), "{result}");
}

#[test]
fn selftest_reports_each_case() {
    let result = json_of("selftest --filter softmax", &[]);
    assert_eq!(result["passed"], true);
    assert_eq!(result["cases"][0]["name"], "softmax/short");
    let output = command("selftest --filter nothing", &[]).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
}
