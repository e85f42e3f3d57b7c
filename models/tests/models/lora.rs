//! LoRA adapters, against PEFT.

use std::path::{Path, PathBuf};

use serde_json::json;
use strata_core::compare::relative_error;
use strata_models::{Checkpoint, EncoderModel, Lora, Result, Settings, export, read_token_ids};

use crate::families::BOUND;
use crate::support::*;

fn settings(model: &str, adapters: &[(PathBuf, f32)]) -> Settings {
    let mut settings = Settings::for_model(fixture(model)).unwrap();
    let adapters = adapters.iter().cloned().map(|(path, scale)| Lora { path, scale });
    settings.model.lora = Some(adapters.collect());
    settings
}

fn adapted(model: &str, adapter: PathBuf) -> Result<Checkpoint> {
    Checkpoint::open(&settings(model, &[(adapter, 1.0)]).model, |_| {})
}

fn adapter(name: &str) -> PathBuf {
    fixture("lora").join(name)
}

/// Returns how far a model is from the logits in one of the adapters' files.
fn error(model: &Checkpoint, expected: &str) -> f64 {
    let path = adapter(expected);
    let tokens = read_token_ids(path.with_file_name("tokens.txt")).unwrap();
    let found = logits(model, &tokens, &Vec::from_iter(0..tokens.len() as u32));
    relative_error(&found, &read_npy(path), model.hyperparameters().vocabulary_rows)
}

#[test]
fn adapters_match_peft() {
    for (model, name, expected) in [
        ("llama3", "llama3", "logits.npy"),
        ("llama3", "llama3/adapter_model.safetensors", "logits.npy"),
        ("llama3/model.gguf", "llama3", "logits.npy"),
        ("llama3/model.gguf", "llama3/adapter.gguf", "logits.npy"),
        ("llama3/model-q4_0.gguf", "llama3", "logits-q4_0.npy"),
        ("llama3/model-q4_0.gguf", "llama3/adapter.gguf", "logits-q4_0.npy"),
        ("llama3", "llama3-rslora", "logits.npy"),
        ("llama3/model.gguf", "llama3-rslora", "logits.npy"),
        ("examples/gpt2-tiny", "gpt2", "logits.npy"),
        ("phi3", "phi3", "logits.npy"),
        ("phi3/model.gguf", "phi3", "logits.npy"),
        ("phi3/model.gguf", "phi3/adapter.gguf", "logits.npy"),
        ("quantized/nvfp4-modelopt", "nvfp4", "logits.npy"),
        ("quantized/nvfp4-modelopt/model.gguf", "nvfp4", "logits.npy"),
    ] {
        let expected = format!("{}/{expected}", folder_of(name));
        let found = error(&adapted(model, adapter(name)).unwrap(), &expected);
        assert!(found < BOUND, "{model} with {name}: {found:e}");
        assert!(error(&open(model), &expected) > 100.0 * BOUND, "{name} changes too little");
    }
}

#[test]
fn several_adapters_add_up_by_their_scales() {
    let adapters = [(adapter("llama3/adapter.gguf"), 1.0), (adapter("llama3-rslora"), -0.5)];
    let model = Checkpoint::open(&settings("llama3/model.gguf", &adapters).model, |_| {});
    assert!(error(&model.unwrap(), "llama3/logits-both.npy") < BOUND);
}

#[test]
fn the_key_takes_one_adapter_or_a_list_beside_the_file() {
    let parse = |value: &str| {
        Settings::parse(&format!("[model]\nlora = {value}"), Path::new("models/model.toml"))
    };
    let lora = |path: &str, scale| Lora { path: path.into(), scale };
    assert_eq!(parse("'a'").unwrap().model.lora, Some(vec![lora("models/a", 1.0)]));
    let mut settings = parse("['a.gguf:-0.5', 'hf:me/b', 'hf:me/c:2']").unwrap();
    settings.set("context=9").unwrap();
    let expected = vec![lora("models/a.gguf", -0.5), lora("hf:me/b", 1.0), lora("hf:me/c", 2.0)];
    assert_eq!(settings.model.lora, Some(expected));
    assert_refused(parse("'a:nan'"), &["model.toml:2", "PATH:SCALE"]);
}

#[test]
fn other_kinds_of_adapter_are_refused_by_name() {
    for (key, value) in [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("alora_invocation_tokens", json!([5, 6])),
        ("init_lora_weights", json!("pissa")),
        ("target_parameters", json!(["mlp.experts.down_proj"])),
    ] {
        let copy = Copy::of("lora/llama3").with("adapter_config.json", json!({key: value}));
        assert_refused(adapted("llama3", copy.path("")), &[key, "not supported"]);
    }
    let renamed = |old: &'static [u8], new: &'static [u8]| {
        Copy::of("lora/llama3").edit("adapter_model.safetensors", |file| {
            while let Some(at) = file.windows(old.len()).position(|bytes| bytes == old) {
                file[at..][..old.len()].copy_from_slice(new);
            }
        })
    };
    let whole_layer = renamed(b"o_proj.lora_", b"o_proj.full_");
    assert_refused(adapted("llama3", whole_layer.path("")), &["o_proj.full_A", "merge"]);
    let other_layer = renamed(b"layers.1.", b"layers.7.");
    assert_refused(adapted("llama3", other_layer.path("")), &["layers.7.", "another model"]);
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    for (model, name, parts) in [
        ("llama3", "nvfp4", ["q_proj", "another model"]),
        ("llama3", "llama3/adapter.gguf", ["needs a GGUF model", "PEFT folder"]),
        ("qwen2/model.gguf", "llama3/adapter.gguf", ["`llama`", "`qwen2`"]),
        ("qwen35/model.gguf", "llama3", ["`qwen35`", "convert_lora_to_gguf.py"]),
        ("llama3/model.gguf", "../llama3/model.gguf", ["model.gguf", "no adapter"]),
        ("llama3", "../llama3", ["adapter_config.json", "missing"]),
    ] {
        assert_refused(adapted(model, adapter(name)), &parts);
    }
    for name in ["llama3", "llama3/adapter.gguf"] {
        assert_refused(try_open(adapter(name)), &["an adapter", "--lora"]);
    }
    let encoder = settings("encoders/bert", &[(adapter("llama3"), 1.0)]).model;
    assert_refused(EncoderModel::open(&encoder, |_| {}).map(drop), &["an adapter on an encoder"]);
    let with_adapter = settings("llama3", &[(adapter("llama3"), 1.0)]);
    assert_refused(export(&with_adapter, |_| {}), &["an adapter on a written graph"]);
}
