//! ONNX models against onnxruntime. The fixtures come from tools/make_onnx_fixtures.py.

mod bad_files;
mod protobuf;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use strata_core::compare::relative_error;
use strata_graph::Settings;
use strata_graph::graph::{Device, Function, Mode, Tensor};

use crate::support::{command, cpu, fixture, is_slow, json_of, stderr, stdout_of};

/// Each model, and the relative error that is allowed in a row of its outputs. onnxruntime rounds
/// the values of an f16 model, and one tie that goes the other way shows in an int8 one.
const MODELS: [(&str, f64); 11] = [
    ("resnet", 1e-4),
    ("minilm", 1e-4),
    ("vit", 1e-4),
    ("bert-ner", 1e-4),
    ("detr", 1e-4),
    ("whisper", 1e-4),
    ("other-ops", 1e-4),
    ("minilm-int4", 1e-4),
    ("minilm-f16", 2e-3),
    ("minilm-int8", 1e-2),
    ("resnet-int8", 1e-2),
];

fn model(name: &str) -> PathBuf {
    fixture(&format!("onnx/{name}/model.onnx"))
}

/// The arrays of a model whose files start with `prefix`.
fn arrays(name: &str, prefix: &str) -> Vec<(String, Tensor)> {
    let read = |path: PathBuf| {
        let name = path.file_stem()?.to_str()?.strip_prefix(prefix)?.to_owned();
        let bytes = fs::read(&path).unwrap();
        let file = || npyz::NpyFile::new(&bytes[..]).unwrap();
        let shape = Vec::from_iter(file().shape().iter().map(|&len| len as usize));
        let tensor = match file().into_vec::<i64>() {
            Ok(ids) => Tensor::from_u32(&shape, ids.into_iter().map(|id| id as u32).collect()),
            Err(_) => Tensor::from_f32(&shape, file().into_vec().unwrap()),
        };
        Some((name, tensor.unwrap()))
    };
    let files = fs::read_dir(fixture(&format!("onnx/{name}"))).unwrap();
    files.filter_map(|entry| read(entry.unwrap().path())).collect()
}

fn load(path: &Path, device: &Arc<dyn Device>) -> Function {
    Function::load_on(&Settings::for_model(path).unwrap(), device.clone()).unwrap()
}

fn run(function: &mut Function, name: &str) -> HashMap<String, Tensor> {
    function.run(&arrays(name, "in_")).unwrap()
}

on_backends!(models_match_onnxruntime: cpu, wgpu);
fn models_match_onnxruntime(device: Arc<dyn Device>) {
    for &(name, bound) in &MODELS[..if is_slow(&device) { 2 } else { MODELS.len() }] {
        let mut function = load(&model(name), &device);
        let [eager, graph] = [Mode::Eager, Mode::Graph].map(|mode| {
            function.set_mode(mode);
            run(&mut function, name)
        });
        assert_eq!(function.mode(), Mode::Graph, "{name}");
        assert_eq!(arrays(name, "out_").len(), graph.len(), "{name}");
        for (output, expected) in arrays(name, "out_") {
            let found = &graph[&output];
            assert_eq!(eager[&output].bytes(), found.bytes(), "{name}: {output}");
            assert_eq!(found.shape(), expected.shape(), "{name}: {output}");
            let error = relative_error(&found.to_f32(), &expected.to_f32(), found.spec().row_len());
            assert!(error < bound, "{name}: {output} is off by {error:e}");
        }
    }
}

#[test]
fn attention_norms_and_gelu_become_one_op_each() {
    for name in ["minilm", "minilm-f16", "bert-ner", "vit", "whisper", "detr"] {
        let function = load(&model(name), &cpu());
        let has = |op| function.graph().nodes().iter().any(|node| node.op.name() == op);
        assert!(has("batch_attention") && has("layer_norm"), "{name}");
        assert!(!has("softmax") && !has("erf") && !has("sqrt"), "{name}");
    }
    // One copy puts the channels last, and the heads of attention need none.
    for (name, copies) in [("resnet", 1), ("minilm", 0), ("bert-ner", 0), ("vit", 1)] {
        let function = load(&model(name), &cpu());
        let transposes = function.graph().nodes().iter().filter(|x| x.op.name() == "transpose");
        assert_eq!(transposes.count(), copies, "{name}");
    }
}

#[test]
fn an_exported_model_gives_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.toml");
    for (name, _) in MODELS {
        fs::write(&path, stdout_of("export {}", &[&model(name)])).unwrap();
        let [imported, written] = [&model(name), &path].map(|x| run(&mut load(x, &cpu()), name));
        imported.iter().for_each(|(output, x)| assert_eq!(x.bytes(), written[output].bytes()));
    }
}

#[test]
fn every_command_takes_a_model() {
    let folder = tempfile::tempdir().unwrap();
    let settings = folder.path().join("model.toml");
    fs::write(&settings, format!("[model]\nweights = {:?}", model("vit"))).unwrap();
    let ran = json_of("run {} --input pixel_values=onnx/vit/in_pixel_values.npy", &[&settings]);
    assert_eq!(ran["outputs"]["logits"]["shape"], serde_json::json!([3, 2]));

    let minilm = "onnx/minilm/model.onnx --size batch=2";
    assert!(stdout_of(&format!("parity {minilm}"), &[]).contains("verdict: passed"));
    assert!(stdout_of(&format!("bench {minilm}"), &[]).contains("ms for each run"));
    assert!(stdout_of(&format!("inspect {minilm} --graph"), &[]).contains("batch * sequence"));
    assert!(json_of("bench ../../examples/mlp.toml", &[])["run_ms"].as_f64().unwrap() > 0.0);

    for (line, problem) in [
        (format!("bench {minilm} --size sequence=17"), "17 entries from 0 on, but there are 16"),
        (format!("bench {minilm} -n 4"), "not a language model"),
        ("chat onnx/vit/model.onnx".into(), "generates no text"),
    ] {
        let output = command(&line, &[]).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert!(stderr(&output).contains(problem), "{line}: {}", stderr(&output));
    }
}

#[test]
fn an_id_past_the_vocabulary_is_refused() {
    let ids = |id| Tensor::from_u32(&[1, 2], vec![1, id]).unwrap();
    let mut function = load(&model("minilm"), &cpu());
    let error = function.run(&[("input_ids", ids(50)), ("attention_mask", ids(1))]).unwrap_err();
    assert!(error.to_string().contains("has id 50"), "{error}");
    let large = [("input_ids", ids(1)), ("attention_mask", ids((1 << 24) + 1))];
    let error = function.run(&large).unwrap_err();
    assert!(error.to_string().contains("exact up to"), "{error}");
}
