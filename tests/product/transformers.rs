//! Logits against those of Hugging Face transformers in f32.

use std::sync::Arc;

use strata_core::compare::{
    MODEL_KL, MODEL_KL_QUANTIZED, kl_divergence, log_softmax, relative_error,
};
use strata_core::reference::ReferenceDevice;
use strata_core::{DType, Device};
use strata_engine::{Bucket, Config, Engine, Output, Sampler, StepPart};
use strata_models::read_token_ids;

use crate::support::*;

const TINY: [&str; 12] = [
    "llama",
    "llama/model.gguf",
    "llama3",
    "llama3/model.gguf",
    "mistral",
    "qwen2",
    "qwen2/model.gguf",
    "qwen3",
    "qwen3/model-00001-of-00002.gguf",
    "qwen3-yarn",
    "phi3",
    "phi3/model.gguf",
];

const EXPERTS: [(&str, f64); 11] = [
    ("gpt-oss/model.gguf", MODEL_KL_QUANTIZED),
    ("gpt-oss", MODEL_KL_QUANTIZED),
    ("gpt-oss-floats", MODEL_KL),
    ("mixtral", MODEL_KL),
    ("mixtral/model.gguf", MODEL_KL),
    ("qwen3-moe", MODEL_KL),
    ("qwen3-moe/model.gguf", MODEL_KL),
    ("qwen3-moe-f8/model.gguf", MODEL_KL),
    ("qwen3-moe-unnormalized", MODEL_KL),
    ("granite-moe", MODEL_KL),
    ("granite-moe/model.gguf", MODEL_KL),
];

const HYBRIDS: [&str; 8] = [
    "flash-next/model.gguf",
    "flash-next/apart-00001-of-00002.gguf",
    "flash-next",
    "flash-next-fp8/model.gguf",
    "qwen35-moe",
    "qwen35-moe/model.gguf",
    "qwen35",
    "qwen35/model.gguf",
];

/// The reference is held to its own, far tighter bound, which needs a cache in f32.
pub fn is_reference(device: &Arc<dyn Device>) -> bool {
    device.info().backend == "reference"
}

pub fn choose_kv(config: &mut Config, device: &Arc<dyn Device>) {
    config.kv = if is_reference(device) { DType::F32 } else { DType::F16 };
}

fn check(device: &Arc<dyn Device>, found: &[Vec<f32>], expected: &[Vec<f32>], what: &str) {
    assert_close(found, expected, what);
    let error = relative_error(&found.concat(), &expected.concat(), expected[0].len());
    assert!(!is_reference(device) || error < 1e-4, "{what}: relative error {error:e}");
}

/// Adds tokens to sequence 0 one step each, as decode does.
pub fn decode(engine: &mut Engine, tokens: &[u32]) -> Rows {
    engine.prepare([Bucket::holding(1, 1, Output::Token)]).unwrap();
    let step = |tokens| {
        let part = StepPart { sequence: 0, tokens, wanted: 1, sampler: Sampler::GREEDY };
        let step = engine.step(&[part], Output::Token).unwrap();
        engine.logits_later(&step).unwrap().wait().unwrap()
    };
    tokens.chunks(1).map(step).collect()
}

on_backends!(each_family: reference, cpu, wgpu);
pub fn each_family(device: Arc<dyn Device>) {
    // Between them these have both styles of RoPE, a window, biases and normed heads.
    let few = ["llama3/model.gguf", "mistral", "qwen2", "qwen3"];
    for model in TINY.into_iter().filter(|model| !is_slow(&device) || few.contains(model)) {
        let (tokens, expected) = expected(model.split('/').next().unwrap());
        let mut engine = engine(model, &device, |config| choose_kv(config, &device));
        // The change from prefill to decode falls just short of a page's end.
        let mut found = score(&mut engine, &tokens[..125], 0);
        found.extend(decode(&mut engine, &tokens[125..]));
        check(&device, &found, &expected, model);
    }
}

on_backends!(an_int8_cache: reference, cpu);
pub fn an_int8_cache(device: Arc<dyn Device>) {
    let (tokens, expected) = expected("qwen3");
    let mut engine = engine("qwen3", &device, |config| config.kv = DType::Int8);
    let mut found = score(&mut engine, &tokens[..125], 0);
    found.extend(decode(&mut engine, &tokens[125..]));
    let kl = mean_kl(&found, &expected);
    assert!(kl < MODEL_KL_QUANTIZED, "mean KL {kl:e}");
}

// Rounding may change which expert comes last for a token, so only the mean is bounded.
on_backends!(each_family_of_experts: reference, cpu, wgpu);
pub fn each_family_of_experts(device: Arc<dyn Device>) {
    // A software GPU only decodes one model past its window: prefill takes a minute to compile.
    let (count, split, end) = if is_slow(&device) { (1, 0, 30) } else { (EXPERTS.len(), 100, 150) };
    for (model, bound) in EXPERTS.into_iter().take(count) {
        let (tokens, expected) = expected(model.split('/').next().unwrap());
        let mut engine = engine(model, &device, |config| choose_kv(config, &device));
        let compare = |found: Rows, expected: &[Vec<f32>]| {
            let kl = mean_kl(&found, expected);
            assert!(kl < bound, "{model}: mean KL {kl:e}");
            if is_reference(&device) {
                check(&device, &found, expected, model);
            }
        };
        if split > 0 {
            compare(score(&mut engine, &tokens[..split], 0), &expected[..split]);
        }
        compare(decode(&mut engine, &tokens[split..end]), &expected[split..end]);
    }
}

// The indexer chooses 16 tokens, so from position 19 on attention leaves some out.
on_backends!(each_hybrid: reference, cpu, wgpu);
pub fn each_hybrid(device: Arc<dyn Device>) {
    let (count, split, end) = if is_slow(&device) { (1, 0, 50) } else { (HYBRIDS.len(), 101, 150) };
    for model in HYBRIDS.into_iter().take(count) {
        let (tokens, expected) = expected(model.split('/').next().unwrap());
        let mut engine = engine(model, &device, |config| {
            choose_kv(config, &device);
            // Chunks end inside the indexer's blocks.
            config.prefill_chunk = Some(63);
        });
        let compare = |found: Rows, expected: &[Vec<f32>]| {
            let mut rows =
                Vec::from_iter(found.iter().zip(expected).map(|(a, b)| kl_divergence(a, b)));
            rows.sort_by(f64::total_cmp);
            let mean = mean_kl(&found, expected);
            let median = rows[rows.len() / 2];
            println!("{model}: mean KL {mean:.1e}");
            // Dense attention would stay within the bound for the mean: it costs 3e-4 here.
            assert!(mean < MODEL_KL && median < 5e-6, "{model}: KL {mean:e}, median {median:e}");
            if is_reference(&device) {
                check(&device, &found, expected, model);
            }
        };
        if split > 0 {
            compare(score(&mut engine, &tokens[..split], 0), &expected[..split]);
        }
        compare(decode(&mut engine, &tokens[split..end]), &expected[split..end]);
    }
}

on_backends!(smollm2: reference, cpu, wgpu);
fn smollm2(device: Arc<dyn Device>) {
    let (tokens, expected) = expected("smollm2");
    let mut positions = read_token_ids(fixture("smollm2/positions.txt")).unwrap();
    if is_slow(&device) {
        positions.truncate(2);
    }
    let last = positions[positions.len() - 1] as usize;
    let mut config = Config::default();
    config.context = Some(64);
    choose_kv(&mut config, &device);
    let model = checkpoint("hf:HuggingFaceTB/SmolLM2-135M-Instruct");
    let mut engine = Engine::new(&model, device.clone(), &config).unwrap();
    let mut rows = score(&mut engine, &tokens[..last], 0);
    rows.extend(decode(&mut engine, &tokens[last..=last]));
    let found: Rows = positions.iter().map(|&position| rows[position as usize].clone()).collect();
    check(&device, &found, &expected[..found.len()], "SmolLM2");
}

on_backends!(quantized_files_follow_the_reference: cpu, wgpu);
fn quantized_files_follow_the_reference(device: Arc<dyn Device>) {
    let reference: Arc<dyn Device> = Arc::new(ReferenceDevice::default());
    let tokens = &expected("llama3").0[..48];
    for model in ["llama3/model-q8_0.gguf", "llama3/model-q4_0.gguf"] {
        let expected = score(&mut engine(model, &reference, |_| {}), tokens, 0);
        let mut engine = engine(model, &device, |_| {});
        let prefill = mean_kl(&score(&mut engine, &tokens[..32], 0), &expected[..32]);
        let decode = mean_kl(&decode(&mut engine, &tokens[32..]), &expected[32..]);
        assert!(prefill.max(decode) < MODEL_KL_QUANTIZED, "{model}: KL {prefill:e}, {decode:e}");
    }
}

on_backends!(any_chunking: cpu, wgpu);
fn any_chunking(device: Arc<dyn Device>) {
    let (tokens, expected) = expected("qwen3-yarn");
    let chunks = if is_slow(&device) { &[5, 75][..] } else { &[1, 3, 7, 8, 33, 64, 65, 149, 150] };
    for &chunk in chunks {
        let mut engine = engine("qwen3-yarn", &device, |config| config.prefill_chunk = Some(chunk));
        let what = format!("chunks of {chunk}");
        assert_close(&score(&mut engine, &tokens, 75), &expected[75..], &what);
        let (_, last) = generate(&mut engine, strata_engine::Request::new(tokens.clone(), 1));
        assert_close(&last, &expected[149..], &what);
    }
}

// Rotations depend only on distance, and two windows of 23 reach back 44 tokens. Past those, the
// fixture's tokens must therefore give the fixture's logits wherever they stand.
on_backends!(holds_to_position_131072: cpu, wgpu);
fn holds_to_position_131072(device: Arc<dyn Device>) {
    const END: usize = 131_072;
    let (tail, expected) = expected("mistral");
    let filler = tail.iter().rev().cycle().take(END - tail.len());
    let tokens: Vec<_> = filler.chain(&tail).copied().collect();
    let mut engine = engine("mistral", &device, |config| config.context = Some(END));
    let mut found = score(&mut engine, &tokens[..END - 20], END - 100);
    found.extend(decode(&mut engine, &tokens[END - 20..]));
    assert_close(&found, &expected[50..], "the last 100 positions");
}

#[test]
fn perplexity_scores_the_second_half_of_each_window() {
    let (tokens, logits) = expected("qwen3");
    let loss = |at: usize| -log_softmax(&logits[at]).nth(tokens[at + 1] as usize).unwrap();
    let expected = ((75..149).map(loss).sum::<f64>() / 74.0).exp();
    // Two whole windows, and a rest that does not count.
    let text = [&tokens[..], &tokens, &tokens[..149]].concat();
    let mut engine = engine("qwen3", &cpu(), |config| config.context = Some(150));
    let found = engine.perplexity(&text, None, |_| {}).unwrap();
    assert_eq!(found.tokens(), 2 * 74);
    assert!((found.value() / expected - 1.0).abs() < 1e-3, "{found:?} against {expected}");
}
