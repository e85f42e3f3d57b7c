//! A layer split gives one device's bits, a tensor split is within tolerance of them, and eager
//! mode equals graph mode in both.
//!
//! Emulated GPUs take seconds over each shape of each kernel, so they get a dense model, one
//! with experts and a hybrid, a token at a time. `STRATA_TEST_ALL_SPLITS=1` gives them every model,
//! and prompts in chunks.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use strata_backends::open_list;
use strata_core::Mode;
use strata_core::compare::{MODEL_KL, MODEL_KL_QUANTIZED};
use strata_engine::{Config, Engine, Request};
use strata_models::{Checkpoint, Split};

use crate::support::*;

const LAYERS: &str = "--device D,D --split layer";
const TENSOR_2: &str = "--device D,D --split tensor";
const TENSOR_4: &str = "--device D,D,D,D --split tensor";
const SPLITS: [&str; 3] = [LAYERS, TENSOR_2, TENSOR_4];
/// It has experts, biases, sinks, a window, blocks that do not divide, and too few KV heads for 4.
const HARDEST: &str = "gpt-oss/model.gguf";
const KINDS: [&str; 3] = ["llama", "gpt-oss", "flash-next"];

/// Starts the binary with the drivers of a backend.
struct Setup<'a> {
    backend: &'a str,
    /// It stands for each `D` in the flags.
    device: &'a str,
    binary: &'a dyn Fn() -> Command,
    /// Of the prompt, which is cut into chunks of `chunk`.
    tokens: usize,
    chunk: usize,
}

fn binary() -> Command {
    Command::new(env!("CARGO_BIN_EXE_strata-graph"))
}

const CPU: Setup = Setup { backend: "cpu", device: "0", binary: &binary, tokens: 96, chunk: 32 };

impl Setup<'_> {
    fn run(&self, model: &Path, flags: &str) -> (Value, Rows) {
        let folder = tempfile::tempdir().unwrap();
        let prompt = folder.path().join("tokens");
        let logits = folder.path().join("logits");
        let tokens = Vec::from_iter(expected("llama").0[..self.tokens].iter().map(u32::to_string));
        std::fs::write(&prompt, tokens.join(" ")).unwrap();
        let Self { backend, chunk, .. } = self;
        let flags = flags.replace('D', self.device);
        let line = format!(
            "--backend {backend} --threads 1 --context 128 --set runtime.prefill_chunk={chunk} \
             --set peer_copies=true --greedy --ignore-eos --max-new 4 --json {flags}"
        );
        let mut command = (self.binary)();
        command.arg("run").arg(model).args(line.split_whitespace());
        command.arg("--tokens-file").arg(prompt).arg("--logits-out").arg(&logits);
        let output = command.output().unwrap();
        let warnings = stderr(&output);
        assert!(
            output.status.success() && !warnings.contains("plainer"),
            "{model:?} {line}: {warnings}"
        );
        (serde_json::from_slice(&output.stdout).unwrap(), read_rows(&logits))
    }

    fn check(&self, model: &Path, splits: &[&str]) {
        let (alone, one_device) = self.run(model, "--device D --mode eager");
        let bound = bound(&checkpoint(model));
        for split in splits {
            let what = format!("{} on {} with {split}", model.display(), self.backend);
            let (result, graph) = self.run(model, &format!("{split} --mode graph"));
            let (_, eager) = self.run(model, &format!("{split} --mode eager"));
            assert_eq!(result["mode"], "graph");
            assert!(bits(&eager) == bits(&graph), "the modes differ for {what}");
            assert_eq!(result["tokens"], alone["tokens"], "{what}");
            let kl = mean_kl(&graph, &one_device);
            println!("{what}: mean KL {kl:.1e}");
            assert!(kl < bound, "{what}: {kl:e}");
            // Sums in another order round otherwise, so equal bits would mean that nothing was split.
            assert_eq!(bits(&graph) == bits(&one_device), !split.contains("tensor"), "{what}");
        }
    }

    fn check_each_kind(&self) {
        match std::env::var_os("STRATA_TEST_ALL_SPLITS") {
            Some(_) => {
                let setup = Self { tokens: CPU.tokens, chunk: CPU.chunk, ..*self };
                every_model().iter().for_each(|model| setup.check(model, &SPLITS));
            }
            None => KINDS.iter().for_each(|model| self.check(&fixture(model), &SPLITS)),
        }
    }
}

/// Each folder of the fixtures that holds a model, and some files whose weights are in blocks.
fn every_model() -> Vec<PathBuf> {
    let folders = std::fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path());
    let mut models = Vec::from_iter(folders.filter(|folder| folder.join("config.json").exists()));
    assert!(models.len() >= 12);
    models.sort();
    models.extend([HARDEST, "llama3/model-q4_0.gguf"].map(fixture));
    models
}

#[test]
fn every_family_on_the_cpu() {
    every_model().iter().for_each(|model| CPU.check(model, &SPLITS));
}

/// Bits alone would not tell a layer split from none.
#[test]
fn inspect_shows_what_each_split_sends() {
    // Two layers of width 64, each with four experts chosen, and 384 logits.
    let tensor = 16 * 64 * 2 + 4 * 64 + 4 * 384 / 2 + 2 * 8 * 4;
    for (split, bytes, in_series) in [("layer", 4 * 64, 1), ("tensor", tensor, 10)] {
        let facts = json_of(&format!("inspect {HARDEST} --device 0,0 --split {split}"), &[]);
        assert_eq!([&facts["transfer_bytes"], &facts["transfers_in_series"]], [bytes, in_series]);
        assert_eq!(facts["weight_bytes_by_device"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn eight_shards_uneven_shares_and_chosen_layers() {
    let splits = [
        "--device 0,0,0,0,0,0,0,0 --split tensor",
        "--device 0,0,0 --split tensor --set runtime.shares=3,1,2",
        "--device 0,0,0 --set runtime.layers=0,1,1",
    ];
    CPU.check(&fixture(HARDEST), &splits);
}

/// `STRATA_TEST_SPLIT_MODELS` lists other models, as `PATH` lists folders.
#[test]
fn real_weights() {
    let listed = std::env::var_os("STRATA_TEST_SPLIT_MODELS");
    let paths = listed.map(|list| Vec::from_iter(std::env::split_paths(&list)));
    for path in paths.unwrap_or_else(|| vec!["hf:HuggingFaceTB/SmolLM2-135M-Instruct".into()]) {
        let model = checkpoint(&path);
        let text = &model.encode(include_str!("../harbour.txt")).unwrap()[..64];
        let scored = |split, devices: usize| {
            let mut config = Config::default();
            config.context = Some(128);
            config.prefill_chunk = Some(32);
            config.split = Some(split);
            let device = open_list(Some("cpu"), Some(&vec!["0"; devices].join(",")), Some(1), None);
            let mut engine = Engine::new(&model, device.unwrap(), &config).unwrap();
            let [graph, eager] = [Mode::Graph, Mode::Eager].map(|mode| {
                engine.set_mode(mode);
                let logits = generate(&mut engine, Request::new(text[..1].to_vec(), 3)).1;
                assert_eq!(engine.mode(), mode);
                logits
            });
            assert!(bits(&graph) == bits(&eager), "{path:?}: the modes differ on {devices}");
            (score(&mut engine, text, 0), graph)
        };
        let (alone, layers) = (scored(Split::Layer, 1), scored(Split::Layer, 2));
        assert!(bits(&layers.0) == bits(&alone.0) && bits(&layers.1) == bits(&alone.1), "{path:?}");
        for devices in [2, 4] {
            let kl = mean_kl(&scored(Split::Tensor, devices).0, &alone.0);
            println!("{} in {devices} shards: mean KL {kl:.1e}", path.display());
            assert!(kl > 0.0 && kl < bound(&model), "{path:?} in {devices} shards: {kl:e}");
        }
    }
}

fn bound(model: &Checkpoint) -> f64 {
    let is_quantized = model.tensors().any(|(_, tensor)| tensor.dtype().is_quantized());
    if is_quantized { MODEL_KL_QUANTIZED } else { MODEL_KL }
}

#[cfg(feature = "wgpu")]
#[test]
fn on_wgpu_alone_and_beside_the_cpu() {
    if open_or_skip("wgpu", "splits").is_some() {
        let setup = Setup { backend: "wgpu", tokens: 3, chunk: 1, ..CPU };
        setup.check_each_kind();
        setup.check(&fixture(HARDEST), &["--device wgpu:0,cpu --split tensor"]);
    }
}

#[cfg(feature = "hip")]
#[test]
fn on_the_stand_in_for_rocm() {
    let Some(rocm) = needed("hip", "splits", crate::native::stand_in::installed()) else { return };
    let binary = || {
        let mut command = binary();
        command.env("ROCM_PATH", rocm).env("STRATA_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
        command
    };
    let setup = Setup { backend: "hip", binary: &binary, tokens: 3, chunk: 1, ..CPU };
    setup.check_each_kind();
    // These GPUs are peers, also under an expert cache. All misses are streamed, so every expert
    // is rounded alike.
    let cached = format!("{LAYERS} --set expert_cache=50% --set bus_share=1");
    setup.check(&fixture(HARDEST), &[&cached]);
}

#[cfg(all(feature = "level-zero", target_os = "linux", target_arch = "x86_64"))]
#[test]
fn on_the_stand_in_for_level_zero() {
    use crate::level_zero::rig::Rig;
    let Some(rig) = Rig::find().map(Rig::with_test_driver) else { return };
    let binary = || rig.command(env!("CARGO_BIN_EXE_strata-graph"));
    let setup = Setup { backend: "level-zero", device: "1", binary: &binary, tokens: 3, chunk: 1 };
    setup.check_each_kind();
}
