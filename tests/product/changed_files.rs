//! Weights files that change while a model is using them. Windows refuses most such changes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use strata_engine::{Error, ErrorKind};
use strata_graph::graph::{Function, Tensor};

use crate::scheduler::{answer, request, scheduler, simulated_gpu};
use crate::support::*;

fn for_writing(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

/// Keeps the file's length.
fn overwrite(path: &Path) {
    let middle = path.metadata().unwrap().len() / 2;
    for_writing(path).write_all_at(&[0; 4096], middle).unwrap();
}

fn truncate(path: &Path) {
    for_writing(path).set_len(100).unwrap();
}

#[track_caller]
fn assert_names(error: &Error, path: &Path) {
    let message = error.to_string();
    assert!(message.starts_with(&format!("{}: the file was changed", path.display())), "{message}");
    assert_eq!(error.kind(), ErrorKind::Failed);
}

#[test]
fn a_file_that_is_overwritten_or_truncated_fails_every_request_by_name() {
    for change in [overwrite, truncate] {
        for (name, model, file) in [
            ("qwen3", "", "model.safetensors"),
            ("qwen3", "model-00001-of-00002.gguf", "model-00002-of-00002.gguf"),
        ] {
            let copy = copy_of(name);
            let model = copy.path().join(model);
            let mut scheduler = scheduler(model.to_str().unwrap(), &cpu(), |_| {});
            assert_eq!(answer(&mut scheduler, request(&[1, 2], 3)).tokens.len(), 3);
            change(&copy.path().join(file));
            for _ in 0..2 {
                let failed = answer(&mut scheduler, request(&[1, 2], 3));
                assert!(failed.tokens.is_empty());
                assert_names(&failed.end.unwrap().unwrap_err(), &copy.path().join(file));
            }
            assert!(scheduler.broken().unwrap().contains(file));
        }
    }
}

#[test]
fn a_file_that_is_replaced_by_renaming_keeps_its_answers() {
    let copy = copy_of("qwen3");
    let mut scheduler = scheduler(copy.path().to_str().unwrap(), &cpu(), |_| {});
    let before = answer(&mut scheduler, request(&[1], 9));
    fs::write(copy.path().join("new"), "other weights").unwrap();
    fs::rename(copy.path().join("new"), copy.path().join("model.safetensors")).unwrap();
    assert_eq!(bits(&answer(&mut scheduler, request(&[1], 9)).logits), bits(&before.logits));
}

#[test]
fn a_gpu_that_holds_the_whole_model_needs_its_file_only_to_load() {
    let copy = copy_of("qwen3");
    let model = copy.path().to_str().unwrap();
    let mut loaded = scheduler(model, &simulated_gpu(), |_| {});
    let mut unloaded = engine(model, &simulated_gpu(), |_| {});
    let path = copy.path().join("model.safetensors");
    for_writing(&path).set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(answer(&mut loaded, request(&[1, 2], 3)).tokens.len(), 3);
    assert_names(&unloaded.generate(request(&[1, 2], 3), |_, _| {}).err().unwrap(), &path);
}

#[test]
fn a_failed_read_is_remembered_even_if_the_file_looks_unchanged() {
    let copy = copy_of("qwen3");
    let path = copy.path().join("model.safetensors");
    let original = path.metadata().unwrap();
    let model = checkpoint(copy.path());
    truncate(&path);
    assert!(model.tensors().all(|(_, tensor)| tensor.bytes().iter().all(|&byte| byte == 0)));
    for_writing(&path).set_len(original.len()).unwrap();
    for_writing(&path).set_modified(original.modified().unwrap()).unwrap();
    assert_names(&model.files().check().unwrap_err().into(), &path);
}

#[test]
fn a_function_notices_a_change_too() {
    let copy = copy_of("qwen3");
    let graph = "version = 1\n[model]\nweights = \".\"\n[inputs]\nx = \"f32[1, 64]\"\n[outputs]\n\
                 y = 'matmul(x, weight(\"model.embed_tokens.weight\"))'\n";
    fs::write(copy.path().join("graph.toml"), graph).unwrap();
    let mut settings = strata_graph::Settings::for_model(copy.path().join("graph.toml")).unwrap();
    settings.set("backend=cpu").unwrap();
    let mut function = Function::load_with(&settings, |_| {}).unwrap();
    let inputs = [("x", Tensor::from_f32(&[1, 64], vec![1.0; 64]).unwrap())];
    function.run(&inputs).unwrap();
    truncate(&copy.path().join("model.safetensors"));
    let error = function.run(&inputs).unwrap_err().to_string();
    assert!(error.contains("model.safetensors: the file was changed"), "{error}");
}
