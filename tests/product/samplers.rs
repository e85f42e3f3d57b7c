//! DRY, the penalty window and the chain of samplers, against llama.cpp's definitions of them.

use std::collections::BTreeSet;

use strata_core::DType;
use strata_core::compare::{argmax, log_softmax};
use strata_engine::{Request, SamplerChain, SamplerStage};
use strata_models::{Settings, Tokenizer};

use crate::scheduler::simulated_gpu;
use crate::support::*;

/// Generates greedily after a prompt that repeats itself, and checks each token against `adjust`,
/// which is given the tokens so far and the logits.
fn follow(keys: &[&str], adjust: impl Fn(&[u32], &mut [f32])) -> Vec<u32> {
    let model = checkpoint(fixture("qwen3"));
    let mut settings = Settings::default();
    let usual = ["temperature=0", "max_new=60", "ignore_eos=true", "repetition_penalty=1"];
    usual.iter().chain(keys).for_each(|key| settings.set(key).unwrap());
    let prompt = model.encode("a b a: b a b a b").unwrap();
    let mut request = Request::from_settings(prompt.clone(), &settings.generate, &model);
    // These few tokens have to take turns, so runs of every length repeat.
    let favoured = model.encode("a:b").unwrap();
    request.logit_bias = favoured.iter().map(|&id| (id, 30.0)).collect();
    let (tokens, logits) = generate(&mut engine("qwen3", &simulated_gpu(), |_| {}), request);
    for (step, mut logits) in logits.into_iter().enumerate() {
        adjust(&[&prompt, &tokens[..step]].concat(), &mut logits);
        favoured.iter().for_each(|&id| logits[id as usize] += 30.0);
        assert_eq!(tokens[step], argmax(&logits) as u32, "{keys:?} at step {step}");
    }
    tokens
}

#[test]
fn a_window_counts_the_latest_tokens_of_prompt_and_output() {
    let mut outputs = BTreeSet::new();
    for window in [0, 1, 5, 30, 1000] {
        let key = format!("repeat_last_n={window}");
        let keys = [&key, "repetition_penalty=1.5", "presence_penalty=2", "frequency_penalty=1"];
        outputs.insert(follow(&keys, |tokens, logits| {
            for (id, logit) in (0..).zip(logits) {
                let count = tokens.iter().rev().take(window).filter(|&&x| x == id).count();
                if count > 0 {
                    *logit = if *logit < 0.0 { *logit * 1.5 } else { *logit / 1.5 };
                    *logit -= count as f32 + 2.0;
                }
            }
        }));
    }
    assert_eq!(outputs.len(), 5);
}

/// Returns the longest run that ends `tokens`, has no breaker, and was once followed by `next`.
fn longest_repeat(
    tokens: &[u32],
    next: u32,
    breaker: &str,
    tokenizer: &Tokenizer,
) -> Option<usize> {
    let breaks = |end: &usize| {
        let count = |tokens| tokenizer.decode(tokens).matches(breaker).count();
        count(&tokens[..*end]) > count(&tokens[..end - 1])
    };
    if !tokens[1..].contains(&next) || tokenizer.decode(&[next]).contains(breaker) {
        return None;
    }
    let unbroken = &tokens[(1..=tokens.len()).rfind(breaks).unwrap_or(0)..];
    let shared = |at: usize| {
        tokens[..at].iter().rev().zip(unbroken.iter().rev()).take_while(|(a, b)| a == b).count()
    };
    (1..tokens.len()).filter(|&at| tokens[at] == next).map(shared).max()
}

#[test]
fn dry_penalizes_the_token_that_would_extend_a_repeat() {
    let model = checkpoint(fixture("qwen3"));
    let tokenizer = model.tokenizer().unwrap();
    let mut outputs = BTreeSet::from([follow(&["dry_base=3"], |_, _| {})]);
    for (keys, base, allowed, window, breaker) in [
        (&[][..], 1.75, 2, 64, ":"),
        (&["dry_sequence_breakers=[]", "dry_penalty_last_n=-1"], 1.75, 2, 1000, "?"),
        (&["dry_sequence_breakers=[]", "dry_penalty_last_n=6"], 1.75, 2, 6, "?"),
        (
            &[r#"dry_sequence_breakers=["ab"]"#, "dry_base=3", "dry_allowed_length=1"],
            3.0,
            1,
            64,
            "ab",
        ),
    ] {
        outputs.insert(follow(&[keys, &["dry_multiplier=4"]].concat(), |tokens, logits| {
            let tokens = &tokens[tokens.len().saturating_sub(window)..];
            for (id, logit) in (0..).zip(logits) {
                let len = longest_repeat(tokens, id, breaker, tokenizer);
                if let Some(len) = len.filter(|&len| len >= allowed) {
                    *logit -= 4.0 * f32::powi(base, (len - allowed) as i32);
                }
            }
        }));
    }
    assert!(outputs.len() >= 4, "{outputs:?}");
}

#[test]
fn the_flags_set_what_the_keys_do() {
    let line =
        "run qwen3 --raw --prompt abab --greedy --max-new 60 --ignore-eos --presence-penalty=-9";
    let run = |more: &str| stdout_of(&format!("{line} {more}"), &[]);
    let flags = "--repeat-last-n 3 --dry-multiplier 2 --dry-base 2 --dry-allowed-length 3 \
                 --dry-penalty-last-n -1 --dry-sequence-breaker none";
    let keys = "--set repeat_last_n=3 --set dry_multiplier=2 --set dry_base=2 \
                --set dry_allowed_length=3 --set dry_penalty_last_n=-1 --set dry_sequence_breakers=[]";
    assert_eq!(run(flags), run(keys));
    assert_ne!(run(flags), run("--repeat-last-n 3"));
}

/// A stage gives the token that the plain sampler gives when the tokens that the stage should drop
/// are banned, since both draw the same noise.
#[test]
fn each_stage_of_a_chain_keeps_the_tokens_of_its_definition() {
    use SamplerStage::*;
    let (tokens, logits) = expected("llama");
    let p = Vec::from_iter(log_softmax(&logits[0]).map(f64::exp));
    let sorted_by = |key: &dyn Fn(usize) -> f64| {
        let mut ids = Vec::from_iter(0..p.len());
        ids.sort_by(|&a, &b| key(a).total_cmp(&key(b)));
        ids
    };
    let holding = |ids: &[usize], mass: f64| {
        let len = (1..).find(|&len| ids[..len].iter().map(|&id| p[id]).sum::<f64>() > mass);
        ids[..len.unwrap()].to_vec()
    };
    let likeliest = sorted_by(&|id| -p[id]);
    let entropy = |p: &[f64]| -p.iter().map(|p| p * p.ln()).sum::<f64>();
    let whole_entropy = entropy(&p);
    let typical = holding(&sorted_by(&|id| (p[id].ln() + whole_entropy).abs()), 0.3);
    let mean = p.iter().map(|p| p.ln()).sum::<f64>() / p.len() as f64;
    let sigma = (p.iter().map(|p| (p.ln() - mean).powi(2)).sum::<f64>() / p.len() as f64).sqrt();
    let mut near = likeliest.clone();
    near.retain(|&id| p[id].ln() >= p[likeliest[0]].ln() - 1.2 * sigma);
    let mut likely = likeliest.clone();
    likely.retain(|&id| p[id] >= 0.3 * p[likeliest[0]]);
    let threshold = ((p[likeliest[7]] + p[likeliest[8]]) / 2.0) as f32;
    let top = Vec::from_iter(likeliest[..20].iter().map(|&id| p[id]));
    let top = Vec::from_iter(top.iter().map(|p| p / top.iter().sum::<f64>()));
    let dynamic = 0.5 + 3.0 * (entropy(&top) / 20_f64.ln()).powi(20);
    let fixed = Temperature { range: 0.0, exponent: 1.0 };

    let mut engine = engine("llama", &cpu(), |config| config.kv = DType::F32);
    for (stages, min_keep, kept, temperature) in [
        (vec![Typical(0.3)], 0, &typical[..], 1.0),
        (vec![TopNSigma(1.2), fixed], 0, &near, 2.0),
        (vec![Xtc { probability: 1.0, threshold }], 0, &likeliest[7..], 1.0),
        (vec![TopK, Xtc { probability: 0.0, threshold }], 0, &likeliest[..20], 1.0),
        (vec![TopP, fixed], 0, &holding(&likeliest, 0.2), 2.0),
        (vec![MinP, fixed], 0, &likely, 2.0),
        (vec![TopP], 100, &likeliest[..100], 1.0),
        (vec![TopK, Temperature { range: 1.5, exponent: 20.0 }], 0, &likeliest[..20], dynamic),
    ] {
        for seed in 0..40 {
            let mut plain = Request::new(tokens[..1].to_vec(), 1);
            plain.sampler.seed = seed;
            let mut chained = plain.clone();
            chained.chain = Some(SamplerChain { stages: stages.clone(), min_keep });
            chained.sampler.sampling = strata_core::sampling::Sampling {
                temperature: 2.0,
                top_k: 20,
                top_p: 0.2,
                min_p: 0.3,
            };
            plain.sampler.sampling.temperature = temperature as f32;
            let dropped = (0..p.len()).filter(|id| !kept.contains(id));
            plain.logit_bias = dropped.map(|id| (id as u32, -1e6)).collect();
            assert_eq!(
                generate(&mut engine, chained).0,
                generate(&mut engine, plain).0,
                "{stages:?}"
            );
        }
    }
}
