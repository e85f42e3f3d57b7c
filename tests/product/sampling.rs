//! Sampling from the logits, and the penalties.

use std::sync::atomic::Ordering::Relaxed;

use strata_core::DType;
use strata_core::compare::argmax;
use strata_engine::{Penalties, Request};
use strata_models::Settings;

use crate::scheduler::{drain, request, scheduler};
use crate::support::*;
use crate::watched::Watched;

const SAMPLES: usize = 6000;

/// The distribution after transformers' logits warpers, in its order.
fn intended(logits: &[f32], temperature: f64, top_k: usize, top_p: f64, min_p: f64) -> Vec<f64> {
    let weight = |id: usize| (f64::from(logits[id]) / temperature).exp();
    let mut kept: Vec<_> = (0..logits.len()).collect();
    kept.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    kept.truncate(top_k);
    let mass = |ids: &[usize]| ids.iter().map(|&id| weight(id)).sum::<f64>();
    let enough = (1..kept.len()).find(|&len| mass(&kept[..len]) >= top_p * mass(&kept));
    kept.truncate(enough.unwrap_or(kept.len()));
    let highest = weight(kept[0]);
    kept.retain(|&id| weight(id) >= min_p * highest);
    (0..logits.len())
        .map(|id| if kept.contains(&id) { weight(id) / mass(&kept) } else { 0.0 })
        .collect()
}

/// Pearson's test, with rare tokens pooled. A right sampler fails it about once in 10,000 seeds.
fn fits(counts: &[usize], probabilities: &[f64]) -> bool {
    let cells =
        counts.iter().zip(probabilities).map(|(&seen, p)| (seen as f64, p * SAMPLES as f64));
    let (mut common, rare): (Vec<_>, Vec<_>) = cells.partition(|&(_, due)| due >= 10.0);
    let pooled = rare.iter().fold((0.0, 0.0), |sum, cell| (sum.0 + cell.0, sum.1 + cell.1));
    common.extend((pooled.1 > 0.0).then_some(pooled));
    let statistic: f64 = common.iter().map(|(seen, due)| (seen - due).powi(2) / due).sum();
    let freedom = (common.len() - 1) as f64;
    let never_cut = rare.iter().all(|&(seen, due)| due > 0.0 || seen == 0.0);
    never_cut && statistic < freedom + 4.0 * (2.0 * freedom).sqrt() + 8.0
}

#[test]
fn frequencies_match_the_intended_distribution() {
    let model = checkpoint(fixture("llama"));
    let (tokens, logits) = expected("llama");
    let mut engine = engine("llama", &cpu(), |config| config.kv = DType::F32);
    let all = logits[0].len();
    for (keys, temperature, top_k, top_p, min_p) in [
        ("temperature=0.5", 0.5, all, 1.0, 0.0),
        ("temperature=1.6", 1.6, all, 1.0, 0.0),
        ("top_k=12", 1.0, 12, 1.0, 0.0),
        ("top_p=0.4", 1.0, all, 0.4, 0.0),
        ("min_p=0.2", 1.0, all, 1.0, 0.2),
        ("temperature=0.7 top_k=30 top_p=0.8 min_p=0.1", 0.7, 30, 0.8, 0.1),
    ] {
        let mut settings = Settings::default();
        let mut counts = vec![0; all];
        keys.split(' ').for_each(|key| settings.set(key).unwrap());
        settings.generate.max_new = Some(1);
        for seed in 0..SAMPLES {
            settings.generate.seed = Some(seed as u64);
            let request = Request::from_settings(tokens[..1].to_vec(), &settings.generate, &model);
            counts[generate(&mut engine, request).0[0] as usize] += 1;
        }
        let fits_at =
            |temperature| fits(&counts, &intended(&logits[0], temperature, top_k, top_p, min_p));
        assert!(fits_at(temperature), "{keys}");
        assert!(!fits_at(temperature * 0.6), "{keys}: the test cannot tell distributions apart");
    }
}

#[test]
fn rows_past_the_tokenizer_are_never_sampled() {
    let mut engine = engine("qwen2", &cpu(), |_| {});
    assert_eq!((engine.vocabulary(), engine.logits_len()), (384, 416));
    let mut request = Request::new(vec![1], 250);
    request.sampler.sampling.temperature = 100.0;
    assert!(generate(&mut engine, request).0.iter().all(|&token| token < 384));
}

/// `RepetitionPenaltyLogitsProcessor`, and then the formula in OpenAI's API guide.
fn penalized(logits: &[f32], prompt: &[u32], output: &[u32], penalties: Penalties) -> Vec<f32> {
    let penalize = |(id, &logit): (u32, &f32)| {
        let count = output.iter().filter(|&&token| token == id).count() as f32;
        let scaled = match (count > 0.0 || prompt.contains(&id), logit < 0.0) {
            (false, _) => logit,
            (true, true) => logit * penalties.repetition,
            (true, false) => logit / penalties.repetition,
        };
        scaled - count * penalties.frequency - count.min(1.0) * penalties.presence
    };
    (0..).zip(logits).map(penalize).collect()
}

on_backends!(penalties_follow_their_definitions: cpu, wgpu);
fn penalties_follow_their_definitions(device: std::sync::Arc<dyn strata_core::Device>) {
    let mut engine = engine("llama", &Watched::new(device).share().1, |_| {});
    let prompt = &expected("llama").0[..100];
    let plain = generate(&mut engine, Request::new(prompt.to_vec(), 40)).0;
    for (repetition, presence, frequency) in
        [(1.3, 0.0, 0.0), (0.7, 0.0, 0.0), (1.0, -0.8, 0.0), (1.0, -1.5, 0.4), (1.1, 0.2, 0.1)]
    {
        let mut request = Request::new(prompt.to_vec(), 40);
        request.penalties = Penalties { repetition, presence, frequency, window: None };
        let (tokens, logits) = generate(&mut engine, request.clone());
        let due = |step: usize| {
            argmax(&penalized(&logits[step], prompt, &tokens[..step], request.penalties)) as u32
        };
        assert_eq!(tokens, (0..40).map(due).collect::<Vec<_>>(), "{:?}", request.penalties);
        assert_ne!(tokens, plain, "{:?}", request.penalties);
    }
}

on_backends!(each_request_of_a_batch_gets_its_own_edits: cpu, wgpu);
fn each_request_of_a_batch_gets_its_own_edits(device: std::sync::Arc<dyn strata_core::Device>) {
    let mut scheduler = scheduler("llama", &Watched::new(device).share().1, |x| x.sequences = 4);
    let prompt = &expected("llama").0[..20];
    let vocabulary = expected("llama").1[0].len() as u32;
    // The third has more edits than the device takes, and the second's row moves when the first ends.
    let requests = [(0.0, 0, 9), (-2.0, 5, 24), (0.7, vocabulary - 9, 6), (1.5, 0, 24)];
    let requests = requests.map(|(presence, biased, max_new)| {
        let mut request = request(prompt, max_new);
        request.drafts = false;
        request.penalties = Penalties { presence, ..Penalties::NONE };
        request.logit_bias = (0..biased).map(|id| (id, (id % 7) as f32)).collect();
        scheduler.submit(request.clone(), None).unwrap();
        request
    });
    for (request, answer) in requests.iter().zip(drain(&mut scheduler)) {
        let due = |step: usize| {
            let output = &answer.tokens[..step];
            let mut logits = penalized(&answer.logits[step], prompt, output, request.penalties);
            request.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
            argmax(&logits) as u32
        };
        assert_eq!(answer.tokens, Vec::from_iter((0..request.max_new).map(due)));
    }
}

#[test]
fn a_penalty_does_not_stop_steps_from_being_queued_ahead() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut engine = engine("qwen3", &device, |_| {});
    let mut request = Request::new(vec![9; 10], 20);
    request.penalties = Penalties { presence: 1.5, ..Penalties::NONE };
    let mut generation = engine.generate(request, |_, _| {}).unwrap();
    watched.replays.store(1, Relaxed);
    generation.next();
    for given in 2..20 {
        generation.next().unwrap().unwrap();
        assert_eq!(watched.replays.load(Relaxed), given);
    }
}
