//! The graphs in examples/ against transformers and sentence-transformers. The expected values
//! come from tools/make_example_fixtures.py.
//!
//! A software GPU runs only the tiny twins. `STRATA_TEST_MODELS` may name a folder that holds
//! `gpt2` and `all-MiniLM-L6-v2`, for a machine that cannot download them.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, from_value};
use strata_core::compare::{MODEL_KL, log_softmax, relative_error};
use strata_core::{DType, Device, Mode};
use strata_engine::{Bucket, Config, Engine, Output, Sampler, StepPart};
use strata_graph::graph::Function;
use strata_models::{Checkpoint, Settings};

use crate::support::*;

fn tiny(name: &str) -> Settings {
    let mut settings = Settings::for_model(example(name)).unwrap();
    for constant in ["layers=2", "width=32", "heads=2"] {
        settings.set(&format!("constants.{constant}")).unwrap();
    }
    settings.model.weights = Some(fixture(&format!("examples/{name}-tiny")));
    settings
}

fn real(name: &str, repository: &str, device: &Arc<dyn Device>) -> Option<Settings> {
    if is_slow(device) {
        let note = format!("SKIPPED the real {name} on {}\n", device.info());
        std::io::stderr().write_all(note.as_bytes()).unwrap();
        return None;
    }
    let mut settings = Settings::for_model(example(name)).unwrap();
    if let Some(folder) = std::env::var_os("STRATA_TEST_MODELS") {
        settings.model.weights = Some(Path::new(&folder).join(repository));
    }
    Some(settings)
}

fn read_json(path: &str) -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(fixture(path)).unwrap()).unwrap()
}

#[test]
fn a_graph_file_has_a_layer_for_each_first_number_in_its_names() {
    let mut settings = tiny("gpt2");
    settings.set("graph.max_tokens=128").unwrap();
    let model = Checkpoint::open(&settings.model, |_| {}).unwrap();
    let engine = Engine::new(&model, cpu(), &Config::default()).unwrap();
    let names = Vec::from_iter(engine.graph().layers().into_iter().map(|layer| layer.name));
    assert_eq!(names, ["", "h.0", "h.1", ""]);
}

on_backends!(tiny_gpt2: reference, cpu, wgpu);
fn tiny_gpt2(device: Arc<dyn Device>) {
    let mut settings = tiny("gpt2");
    settings.set("graph.max_tokens=128").unwrap();
    check_gpt2(&settings, "examples/gpt2-tiny", &device);
}

on_backends!(gpt2: cpu, wgpu);
fn gpt2(device: Arc<dyn Device>) {
    if let Some(settings) = real("gpt2", "gpt2", &device) {
        check_gpt2(&settings, "examples/gpt2", &device);
    }
}

#[test]
fn the_built_in_gpt2_with_real_weights() {
    let settings = Settings::for_model("hf:openai-community/gpt2").unwrap();
    check_gpt2(&settings, "examples/gpt2", &cpu());
}

/// All but the last two tokens of each text are prefilled, and those are decoded in each mode.
fn check_gpt2(settings: &Settings, folder: &str, device: &Arc<dyn Device>) {
    let model = Checkpoint::open(&settings.model, |_| {}).unwrap();
    let mut config = Config::default();
    let is_reference = device.info().backend == "reference";
    config.kv = if is_reference { DType::F32 } else { DType::F16 };
    let mut engine = Engine::new(&model, device.clone(), &config).unwrap();
    let mut all_rows = read_rows(&fixture(&format!("{folder}/logits.npy"))).into_iter();
    for case in read_json(&format!("{folder}/cases.json")) {
        let ids: Vec<u32> = from_value(case["ids"].clone()).unwrap();
        if let Some(text) = case["text"].as_str() {
            assert_eq!(model.encode(text).unwrap(), ids);
        }
        let prefilled = ids.len() - 2;
        let mut logits = score(&mut engine, &ids[..prefilled], 0);
        let [eager, graph] = [Mode::Eager, Mode::Graph].map(|mode| {
            engine.set_mode(mode);
            engine.truncate(0, prefilled).unwrap();
            engine.prepare([Bucket::holding(1, 1, Output::Logits)]).unwrap();
            Rows::from_iter(ids[prefilled..].chunks(1).map(|tokens| {
                let part = StepPart { sequence: 0, tokens, wanted: 1, sampler: Sampler::GREEDY };
                let step = engine.step(&[part], Output::Logits).unwrap();
                engine.logits_later(&step).unwrap().wait().unwrap()
            }))
        });
        assert_eq!(bits(&eager), bits(&graph));
        logits.extend(graph);

        let places: Vec<usize> = from_value(case["rows"].clone()).unwrap();
        let found: Rows = places.iter().map(|&place| logits[place].clone()).collect();
        let expected: Rows = all_rows.by_ref().take(places.len()).collect();
        assert_close(&found, &expected, folder);
        let error = relative_error(&found.concat(), &expected.concat(), expected[0].len());
        assert!(!is_reference || error < 1e-4, "relative error {error:e}");

        // Half the mean square of these differences estimates the KL divergence at every position.
        let following: Vec<f64> = from_value(case["log_probabilities"].clone()).unwrap();
        let squares = following.iter().enumerate().map(|(at, expected)| {
            (log_softmax(&logits[at]).nth(ids[at + 1] as usize).unwrap() - expected).powi(2)
        });
        let estimate = squares.sum::<f64>() / (2 * following.len()) as f64;
        assert!(estimate < MODEL_KL, "{folder}: {estimate:e}");
        let kl = mean_kl(&found, &expected);
        let len = ids.len();
        println!(
            "{folder}, {len} tokens, {}: KL {kl:.1e}, estimated {estimate:.1e}",
            device.info()
        );
    }
}

on_backends!(tiny_minilm: reference, cpu, wgpu);
fn tiny_minilm(device: Arc<dyn Device>) {
    check_minilm(&tiny("minilm"), "examples/minilm-tiny", device);
}

on_backends!(minilm: cpu, wgpu);
fn minilm(device: Arc<dyn Device>) {
    if let Some(settings) = real("minilm", "all-MiniLM-L6-v2", &device) {
        check_minilm(&settings, "examples/minilm", device);
    }
}

fn check_minilm(settings: &Settings, folder: &str, device: Arc<dyn Device>) {
    // sentence-transformers cuts a long text.
    let mut settings = settings.clone();
    settings.set("graph.truncate=true").unwrap();
    let mut encoder = Function::load_on(&settings, device.clone()).unwrap();
    let texts = read_json(&format!("{folder}/texts.json"));
    let embeddings = read_rows(&fixture(&format!("{folder}/embeddings.npy")));
    assert_eq!(texts.len(), embeddings.len());
    for (text, expected) in texts.iter().zip(embeddings) {
        let inputs = [encoder.encode(text.as_str().unwrap()).unwrap()];
        let found = [Mode::Eager, Mode::Graph].map(|mode| {
            encoder.set_mode(mode);
            encoder.run(&inputs).unwrap()["embedding"].to_f32()
        });
        assert_eq!(bits(&found[..1]), bits(&found[1..]));
        let dot = |a: &[f32], b: &[f32]| -> f64 {
            a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
        };
        let norm = dot(&found[0], &found[0]).sqrt();
        let cosine = dot(&found[0], &expected) / norm / dot(&expected, &expected).sqrt();
        let len = inputs[0].1.shape()[0];
        println!("{folder}, {len} tokens, {}: 1 - cosine {:.1e}", device.info(), 1.0 - cosine);
        assert!(cosine >= 0.9999 && (norm - 1.0).abs() < 1e-5, "cosine {cosine}, norm {norm}");
    }
}

#[test]
fn a_long_text_is_refused_unless_the_cut_is_asked_for() {
    let line = "run {} --set weights=examples/minilm-tiny --set constants.layers=2 --prompt {} \
                --set constants.width=32 --set constants.heads=2";
    let text = "fog ".repeat(400);
    for (keys, code, message) in [
        ("", 2, "at least 402 tokens, and `max_tokens` is 256; shorten it"),
        ("--set graph.truncate=true", 0, "warning: the text has at least 402 tokens"),
        ("--set graph.max_tokens=500", 2, "counts to 402, but \"embeddings.position_embeddings"),
        ("--set constants.layers=1 --set graph.truncate=true", 0, "leaves out 16 of the weights"),
    ] {
        let paths = [&*example("minilm"), Path::new(&text)];
        let output = command(&format!("{line} {keys}"), &paths).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{keys}: {}", stderr(&output));
        assert!(stderr(&output).contains(message), "{keys}: {}", stderr(&output));
    }
}

#[test]
fn a_language_model_may_not_outrun_its_table_of_positions() {
    let error = Checkpoint::open(&tiny("gpt2").model, |_| {}).unwrap_err().to_string();
    assert!(error.contains("\"wpe.weight\" has 128 rows, too few for 1024"), "{error}");
}
