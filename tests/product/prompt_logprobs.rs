//! The log-probabilities of a prompt, against the logits of transformers.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::DType;
use strata_core::compare::{argmax, log_softmax};
use strata_engine::{Error, Event, Logprobs, Request, Sampled};
use strata_models::Draft;

use crate::scheduler::{answer, request, scheduler, simulated_gpu};
use crate::support::*;
use crate::watched::Watched;

fn scoring(prompt: &[u32], max_new: usize) -> Request {
    let mut request = request(prompt, max_new);
    request.prompt_logprobs = Some(2);
    request
}

#[track_caller]
fn check(found: &[Logprobs], prompt: &[u32], logits: &[Vec<f32>], what: &str) {
    assert_eq!(found.len(), prompt.len() - 1, "{what}");
    for (at, ((found, &token), logits)) in found.iter().zip(&prompt[1..]).zip(logits).enumerate() {
        let due = Vec::from_iter(log_softmax(logits));
        let own = due[token as usize];
        let is_near = |found: f32, due: f64| (f64::from(found) - due).abs() < 0.02;
        assert!(is_near(found.chosen, own), "{what}: {found:?} for {own} at {at}");
        assert!(is_near(found.top[0].1, due[argmax(logits)]), "{what}: {found:?} at {at}");
        assert!(found.top.len() == 2 && found.top.iter().all(|x| is_near(x.1, due[x.0 as usize])));
        let rank = |margin: f64| 1 + due.iter().filter(|&&other| other > own + margin).count();
        assert!((rank(0.02)..=rank(-0.02)).contains(&found.rank), "{what}: {found:?} at {at}");
    }
}

#[test]
fn prompts_are_scored_among_other_requests_with_reuse_and_preemption() {
    // Full attention, windows with and without a pool of their own, and recurrent state.
    for (model, pages) in [("qwen3", 7), ("gpt-oss-floats", 7), ("mistral", 64), ("flash-next", 7)]
    {
        let (tokens, logits) = expected(model);
        let (watched, device) = Watched::new(cpu()).share();
        let mut scheduler = scheduler(model, &device, |config| {
            config.context = Some(if pages > 7 { 1024 } else { 320 });
            config.cache_tokens = Some(pages * 64);
            config.prefill_chunk = Some(24);
            config.draft = Some(Draft::Auto);
            config.sequences = 4;
        });
        assert_eq!(scheduler.engine().layout().window_pool.is_some(), pages > 7);
        let prepared = watched.preparations.load(Relaxed);
        // The cache now holds every prompt that follows.
        answer(&mut scheduler, request(&tokens, 1));
        let mut lens = BTreeMap::new();
        for (index, len) in
            [60, 62, 1, 58, 2, 130, tokens.len(), 65, 25, 129].into_iter().enumerate()
        {
            let is_scored = index % 4 != 3;
            let ask = if is_scored { scoring } else { request };
            let id = scheduler.submit(ask(&tokens[..len], if index < 4 { 80 } else { 2 }), None);
            lens.insert(id.unwrap(), (len, is_scored));
        }
        while !scheduler.is_idle() {
            for (id, event) in scheduler.step() {
                assert!(!matches!(event, Event::Failed(_)), "{event:?}");
                let Event::Token(token) = event else { continue };
                let first = lens.remove(&id);
                if let Some((len, _)) = first {
                    assert_close(&[token.logits], &logits[len - 1..len], model);
                }
                match first {
                    Some((len, true)) => {
                        check(&token.prompt_logprobs, &tokens[..len], &logits, model)
                    }
                    _ => assert!(token.prompt_logprobs.is_empty()),
                }
            }
        }
        let totals = scheduler.counters();
        assert!(lens.is_empty() && (totals.preemptions > 0 || pages > 7), "{model}: {totals:?}");
        assert_eq!(watched.preparations.load(Relaxed), prepared);

        // What a scored prompt leaves in the cache serves the next request.
        let fresh = Vec::from_iter(tokens.iter().rev().copied());
        answer(&mut scheduler, scoring(&fresh[..70], 1));
        let next = answer(&mut scheduler, request(&fresh[..80], 1));
        assert_eq!(next.summary().timings.reused_tokens, 70, "{model}");
    }
}

on_backends!(one_request_scores_its_prompt: cpu, wgpu);
fn one_request_scores_its_prompt(device: std::sync::Arc<dyn strata_core::Device>) {
    let (tokens, logits) = expected("llama");
    let mut engine = engine("llama", &device, |config| config.kv = DType::F32);
    // The second time, the sequence holds the whole prompt.
    for _ in 0..2 {
        let generation = engine.generate(scoring(&tokens[..100], 1), |_, _| {}).unwrap();
        let sampled: Vec<Sampled> = generation.map(Result::unwrap).collect();
        check(&sampled[0].prompt_logprobs, &tokens[..100], &logits, "llama");
    }
}

#[test]
fn what_cannot_be_scored_is_an_error() {
    let mut padded = scheduler("qwen2", &simulated_gpu(), |_| {});
    for (request, cause) in
        [(scoring(&[1, 400], 1), "no probability"), (scoring(&[1], 0), "max_new")]
    {
        let error = padded.submit(request, None).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let spoiled = model_with_nan();
    let mut spoiled = scheduler(spoiled.path().to_str().unwrap(), &simulated_gpu(), |_| {});
    let error = answer(&mut spoiled, scoring(&[1, 2, 3], 1)).end.unwrap().unwrap_err();
    assert!(matches!(*error, Error::NonFinite { position: 0 }), "{error}");
}
