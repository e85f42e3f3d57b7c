//! The decode loop: both modes, look-ahead, stopping, and failures.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::sampling::Sampling;
use strata_core::{Device, Gate, Mode};
use strata_engine::{Config, Engine, Error, ErrorKind, Finish, Request};

use crate::support::*;
use crate::watched::Watched;

fn sampled(prompt: &[u32], max_new: usize, seed: u64) -> Request {
    let mut request = Request::new(prompt.to_vec(), max_new);
    request.sampler.sampling = Sampling { temperature: 0.9, top_k: 50, top_p: 0.95, min_p: 0.01 };
    request.sampler.seed = seed;
    request
}

on_backends!(eager_equals_graph_over_512_tokens: cpu, wgpu);
fn eager_equals_graph_over_512_tokens(device: Arc<dyn Device>) {
    let (watched, device) = Watched::new(device).share();
    let [eager, graph] = [(Mode::Eager, 0), (Mode::Graph, 512)].map(|(mode, replays)| {
        let mut engine = engine("qwen3-yarn", &device, |config| {
            config.mode = Some(mode);
            config.context = Some(600);
            // Its probes would be counted as replays.
            config.gate = Some(Gate::Open);
        });
        let result = generate(&mut engine, sampled(&[5, 6, 7], 512, 1));
        assert_eq!(watched.replays.load(Relaxed), replays);
        result
    });
    assert_eq!((eager.0.len(), &eager.0), (512, &graph.0));
    assert!(bits(&eager.1) == bits(&graph.1));
}

on_backends!(a_seed_gives_the_same_tokens_ten_times: cpu, wgpu);
fn a_seed_gives_the_same_tokens_ten_times(device: Arc<dyn Device>) {
    let prompt = &expected("qwen3").0[..3];
    let first = generate(&mut engine("qwen3", &device, |_| {}), sampled(prompt, 16, 7)).0;
    let mut engine = engine("qwen3", &device, |_| {});
    for other_seed in 8..18 {
        assert_ne!(generate(&mut engine, sampled(prompt, 16, other_seed)).0, first);
        assert_eq!(generate(&mut engine, sampled(prompt, 16, 7)).0, first);
    }
}

#[test]
fn generated_logits_are_those_of_the_tokens_before_them() {
    let mut engine = engine("mistral", &Watched::new(cpu()).share().1, |_| {});
    let (tokens, logits) = generate(&mut engine, sampled(&[1, 2, 3], 100, 0));
    assert_close(&logits, &score(&mut engine, &[&[1, 2, 3], &tokens[..99]].concat(), 2), "decode");
}

#[test]
fn decoding_stays_one_step_ahead_and_prepares_nothing() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut engine = engine("qwen3", &device, |_| {});
    let mut generation = engine.generate(Request::new(vec![9; 10], 40), |_, _| {}).unwrap();
    // The step after the first token is on its way.
    watched.replays.store(1, Relaxed);
    let preparations = watched.preparations.load(Relaxed);
    generation.next();
    let writes = watched.writes.load(Relaxed);
    for given in 2..=40 {
        generation.next().unwrap().unwrap();
        assert_eq!(watched.replays.load(Relaxed), given.min(39));
    }
    assert_eq!(generation.finish(), Some(Finish::Length));
    assert_eq!(watched.preparations.load(Relaxed), preparations);
    // A position and a slot for each step.
    assert_eq!(watched.writes.load(Relaxed) - writes, 2 * 38);
}

#[test]
fn a_step_past_the_stop_token_leaves_no_trace() {
    let mut engine = engine("qwen3", &Watched::new(cpu()).share().1, |_| {});
    let prompt = &expected("qwen3").0[..60];
    let free = generate(&mut engine, sampled(prompt, 8, 0)).0;
    let mut request = sampled(prompt, 8, 0);
    request.stop_tokens = vec![free[4]];
    let mut generation = engine.generate(request, |_, _| {}).unwrap();
    assert_eq!(generation.by_ref().count(), 5);
    assert_eq!(generation.finish(), Some(Finish::Stop));

    // The next turn has another token where the step ahead wrote, on a page of its own.
    let next = [prompt, &free[..4], &[free[4] ^ 1, 3, 4]].concat();
    let mut request = Request::new(next.clone(), 1);
    request.reuse = usize::MAX;
    request.logits = true;
    let mut generation = engine.generate(request, |_, _| {}).unwrap();
    let logits = generation.next().unwrap().unwrap().logits;
    assert_eq!(generation.timings().prefill_tokens, 3);
    assert_close(&[logits], &score(&mut engine, &next, next.len() - 1), "a reused prefix");
}

#[test]
fn generation_ends_with_the_context() {
    let mut engine =
        engine("qwen3", &Watched::new(cpu()).share().1, |config| config.context = Some(64));
    let counts = [60, 64].map(|len| generate(&mut engine, Request::new(vec![1; len], 100)).0.len());
    assert_eq!(counts, [5, 1]);
    assert!(generate(&mut engine, Request::new(vec![1], 0)).0.is_empty());
}

#[test]
fn prefill_reports_progress_and_can_be_cancelled() {
    let mut engine = engine("qwen3", &cpu(), |config| config.prefill_chunk = Some(16));
    let request = Request::new(vec![1; 100], 4);
    let mut reports = Vec::new();
    let cancel = request.cancel.clone();
    let generation = engine.generate(request, |done, total| {
        reports.push((done, total));
        if done == 32 {
            cancel.cancel();
        }
    });
    assert_eq!(generation.unwrap().finish(), Some(Finish::Cancelled));
    assert_eq!(reports, [(0, 100), (16, 100), (32, 100)]);
}

on_backends!(non_finite_logits_give_an_error_and_no_token: reference, cpu, wgpu);
fn non_finite_logits_give_an_error_and_no_token(device: Arc<dyn Device>) {
    let folder = model_with_nan();
    let mut config = Config::default();
    config.context = Some(256);
    let mut engine = Engine::new(&checkpoint(folder.path()), device, &config).unwrap();
    let mut penalized = Request::new(vec![1, 2, 3], 4);
    penalized.penalties.repetition = 1.2;
    for request in [Request::new(vec![1, 2, 3], 4), sampled(&[1, 2, 3], 4, 0), penalized] {
        let items: Vec<_> = engine.generate(request, |_, _| {}).unwrap().collect();
        assert!(matches!(items[..], [Err(Error::NonFinite { position: 2 })]), "{items:?}");
    }
    assert_eq!(engine.score(&[1, 2], 0, |_, _| panic!()).unwrap_err().kind(), ErrorKind::Wrong);
}

#[test]
fn a_hung_device_is_named_with_the_step() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut engine = engine("qwen3", &device, |config| config.prefill_chunk = Some(8));
    generate(&mut engine, Request::new(vec![1; 30], 1));
    let mut generation = engine.generate(Request::new(vec![1; 5], 10), |_, _| {}).unwrap();
    generation.next();
    watched.is_hung.store(true, Relaxed);
    let in_decode = generation.find_map(Result::err).unwrap();
    let in_prefill = engine.generate(Request::new(vec![1; 30], 1), |_, _| {}).err().unwrap();
    for (error, step) in [(in_decode, "at position 6"), (in_prefill, "for positions 0 to 7")] {
        assert_eq!(error.kind(), ErrorKind::Failed);
        assert_eq!(
            error.to_string(),
            format!("the hung card gave no answer within 120 s, in the step {step}")
        );
    }
}
