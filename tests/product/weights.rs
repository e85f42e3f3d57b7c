//! Quantized safetensors and LoRA adapters on the devices, against transformers and PEFT.

use std::sync::Arc;
use std::time::Duration;

use strata_core::compare::{MODEL_KL, MODEL_KL_QUANTIZED};
use strata_core::{Device, Group};
use strata_engine::{Config, Engine, Scheduler};
use strata_models::{Checkpoint, Settings, Split};

use crate::scheduler::{answer, request};
use crate::support::*;

const FORMATS: [(&str, f64); 8] = [
    ("quantized/nvfp4-modelopt", MODEL_KL_QUANTIZED),
    ("quantized/fp8-rows", MODEL_KL),
    ("quantized/fp8-rows-fused", MODEL_KL),
    ("quantized/fp8-blocks", MODEL_KL),
    ("quantized/awq", MODEL_KL_QUANTIZED),
    ("quantized/gptq", MODEL_KL_QUANTIZED),
    ("quantized/gptq-8", MODEL_KL_QUANTIZED),
    ("quantized/int4", MODEL_KL_QUANTIZED),
];

fn adapted(model: &str, adapter: &str) -> Checkpoint {
    let mut settings = Settings::for_model(fixture(model)).unwrap();
    settings.set(&format!("lora={}", fixture(adapter).display())).unwrap();
    Checkpoint::open(&settings.model, |_| {}).unwrap()
}

/// Compares a model with the logits in `folder`, in steps of a few rows and of many.
fn check(
    model: &Checkpoint,
    device: &Arc<dyn Device>,
    split: Option<Split>,
    folder: &str,
    bound: f64,
) {
    let (tokens, expected) = expected(folder);
    for chunk in if is_slow(device) { &[1][..] } else { &[1, 24] } {
        let mut config = Config::default();
        config.context = Some(64);
        config.prefill_chunk = Some(*chunk);
        config.split = split;
        let mut engine = Engine::new(model, device.clone(), &config).unwrap();
        let kl = mean_kl(&score(&mut engine, &tokens, 0), &expected);
        assert!(kl < bound, "{folder} in chunks of {chunk}: mean KL {kl:e}");
    }
}

fn check_all(device: &Arc<dyn Device>, split: Option<Split>) {
    // The conformance suite has every format, so a software GPU needs only the factors of rows.
    for (name, bound) in FORMATS.into_iter().filter(|x| !is_slow(device) || x.0.ends_with("rows")) {
        check(&checkpoint(fixture(name)), device, split, name, bound);
    }
    let model = adapted("quantized/nvfp4-modelopt", "lora/nvfp4");
    check(&model, device, split, "lora/nvfp4", MODEL_KL_QUANTIZED);
    if !is_slow(device) {
        for name in ["llama3", "phi3"] {
            let adapter = format!("lora/{name}");
            let model = adapted(&format!("{name}/model.gguf"), &adapter);
            check(&model, device, split, &adapter, MODEL_KL);
        }
    }
}

on_backends!(formats_and_adapters: cpu, wgpu);
fn formats_and_adapters(device: Arc<dyn Device>) {
    check_all(&device, None);
}

#[test]
fn formats_and_adapters_hold_in_a_tensor_split() {
    let device = Group::of(vec![cpu(), cpu()], Duration::from_secs(60)).unwrap();
    check_all(&device, Some(Split::Tensor));
}

#[test]
fn the_flag_takes_adapters_with_their_scales() {
    let folder = tempfile::tempdir().unwrap();
    let logits = folder.path().join("logits.npy");
    let line = "run llama3/model.gguf --lora lora/llama3/adapter.gguf --lora-scaled \
                lora/llama3-rslora:-1,lora/llama3-rslora:0.5 --tokens-file lora/llama3/tokens.txt \
                --greedy --max-new 1 --logits-out {}";
    stdout_of(line, &[logits.as_path()]);
    let found = read_rows(&logits);
    let expected = read_rows(&fixture("lora/llama3/logits-both.npy"));
    assert_close(&found[found.len() - 1..], &expected[23..], "two adapters");
}

#[test]
fn another_adapter_or_scale_misses_the_prompt_cache() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = expected("llama3").0;
    let reused = |model: Checkpoint| {
        let mut config = Config::default();
        config.context = Some(1024);
        config.prompt_cache_dir = Some(folder.path().to_owned());
        let mut scheduler = Scheduler::new(Engine::new(&model, cpu(), &config).unwrap()).unwrap();
        answer(&mut scheduler, request(&prompt, 1)).summary().timings.reused_tokens
    };
    assert_eq!(reused(checkpoint(fixture("llama3"))), 0);
    for adapter in ["lora/llama3", "lora/llama3:0.5", "lora/llama3-rslora"] {
        assert_eq!(reused(adapted("llama3", adapter)), 0, "{adapter}");
    }
    assert!(reused(adapted("llama3", "lora/llama3:0.5")) >= 128);
}
