//! Several sequences in one step, and the memory that steps take.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::Device;
use strata_engine::{Bucket, Engine, ErrorKind, Output, QueuedStep, Request, Sampler, StepPart};

use crate::support::*;
use crate::watched::Watched;

fn part(sequence: usize, tokens: &[u32]) -> StepPart<'_> {
    StepPart { sequence, tokens, wanted: 1, sampler: Sampler::GREEDY }
}

fn step(engine: &mut Engine, parts: &[StepPart]) -> QueuedStep {
    engine.prepare([Bucket::of(parts, Output::Token)]).unwrap();
    engine.step(parts, Output::Token).unwrap()
}

on_backends!(sequences_in_one_step_stay_apart: cpu, wgpu);
fn sequences_in_one_step_stay_apart(device: Arc<dyn Device>) {
    let (tokens, expected) = expected("qwen3");
    let other: Vec<_> = tokens.iter().rev().copied().collect();
    let mut engine = engine("qwen3", &device, |config| config.sequences = 3);
    // Three sequences in a bucket of four, which take their new pages at different times.
    step(&mut engine, &[part(2, &tokens[..60]), part(1, &other[..62]), part(0, &tokens[..5])]);
    for i in 0..10 {
        let parts = [
            part(0, &tokens[5 + i..][..1]),
            part(1, &other[i..=i]),
            part(2, &tokens[60 + i..][..1]),
        ];
        let step = step(&mut engine, &parts);
        let logits = engine.logits_later(&step).unwrap().wait().unwrap();
        let rows: Rows = logits.chunks(engine.logits_len()).step_by(2).map(Vec::from).collect();
        assert_close(&rows, &[expected[5 + i].clone(), expected[60 + i].clone()], "a shared step");
    }
}

on_backends!(tokens_fed_on_the_device_reach_their_own_sequence: cpu, wgpu);
fn tokens_fed_on_the_device_reach_their_own_sequence(device: Arc<dyn Device>) {
    let tokens = expected("qwen3").0;
    let prompts = [&tokens[..1], &tokens[10..12], &tokens[20..21]];
    let greedy = |prompt: &[u32]| Request::new(prompt.to_vec(), 6);
    let alone =
        prompts.map(|prompt| generate(&mut engine("qwen3", &cpu(), |_| {}), greedy(prompt)).0);

    let mut engine = engine("qwen3", &device, |config| config.sequences = 3);
    engine.prepare([Bucket::holding(3, 3, Output::Token)]).unwrap();
    let mut latest =
        step(&mut engine, &[0, 1, 2].map(|sequence| part(sequence, prompts[sequence])));
    for i in 0..6 {
        let sampled = engine.tokens_later(&latest).unwrap();
        latest = engine
            .step_after(&latest, &[0, 1, 2].map(|sequence| (sequence, Sampler::GREEDY)))
            .unwrap();
        assert_eq!(sampled.wait().unwrap(), alone.each_ref().map(|tokens| tokens[i]));
    }
}

#[test]
fn the_plan_counts_every_byte_that_is_allocated() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut engine =
        engine("llama3/model-q8_0.gguf", &device, |config| config.prefill_chunk = Some(64));
    generate(&mut engine, Request::new(expected("llama3").0, 2));
    assert_eq!(engine.memory().unwrap().total(), watched.allocated.load(Relaxed));
}

#[test]
fn the_chunk_shrinks_to_the_largest_buffer() {
    let mut small = Watched::new(cpu());
    // The widest value has 128 floats for each token.
    small.info.max_buffer = 300 * 128 * 4;
    let mut engine = engine("qwen3", &small.share().1, |config| config.context = Some(1024));
    assert_eq!(engine.chunk(), 256);
    let (tokens, expected) = expected("qwen3");
    assert_close(&score(&mut engine, &tokens.repeat(4), 0)[..150], &expected, "small buffers");
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_anything_is_allocated() {
    let mut small = Watched::new(cpu());
    small.info.memory = Some(400 << 10);
    let (watched, device) = small.share();
    let error = engine("qwen3", &device, |_| {})
        .generate(Request::new(vec![1], 1), |_, _| {})
        .err()
        .unwrap();
    assert_eq!(error.kind(), ErrorKind::Input);
    assert!(error.to_string().contains("has 400.0 KiB"), "{error}");
    assert_eq!(watched.allocated.load(Relaxed), 0);
}
