//! Drafts change how many steps a reply takes, and nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::compare::argmax;
use strata_core::{Device, Gate};
use strata_engine::{Constraint, Finish, Request};
use strata_models::Draft;

use crate::faulty::{Fault, Faulty};
use crate::scheduler::{Answer, KINDS, Script, answer, drain, request, scheduler, simulated_gpu};
use crate::support::*;
use crate::watched::Watched;

/// Has a model "copy" its prompt, with some tokens changed. Returns the number of steps too.
fn copy_with_edits(
    model: &str,
    device: &Arc<dyn Device>,
    draft: Draft,
    sequences: usize,
) -> (Vec<Answer>, u64) {
    let mut scheduler = scheduler(model, device, |config| {
        config.draft = Some(draft);
        config.sequences = sequences;
        config.gate = Some(Gate::Open);
    });
    let text = expected(model).0;
    for skipped in 0..sequences {
        let mut copy = text[skipped..].to_vec();
        // The gaps differ, so that some change falls within a step's drafts.
        [20, 50, 81, 113].into_iter().for_each(|place| copy[place] ^= 1);
        scheduler.submit(request(&text, copy.len()), Some(Box::new(Script(copy)))).unwrap();
    }
    (drain(&mut scheduler), scheduler.counters().steps)
}

#[test]
fn rejected_drafts_leave_no_trace_in_windows_or_recurrent_state() {
    for (model, sequences) in KINDS.into_iter().flat_map(|model| [(model, 1), (model, 2)]) {
        let [(plain, all), (drafted, fewer)] = [Draft::None, Draft::Suffix]
            .map(|draft| copy_with_edits(model, &simulated_gpu(), draft, sequences));
        assert!(2 * fewer < all, "{model}: {fewer} steps for {all}");
        for (plain, drafted) in plain.iter().zip(&drafted) {
            let timings = drafted.summary().timings;
            assert!((1..timings.drafted_tokens).contains(&timings.accepted_tokens), "{timings:?}");
            assert!(bits(&plain.logits) == bits(&drafted.logits), "{model}");
        }
    }
}

#[test]
fn faults_in_recurrent_state_do_show_in_drafts_reuse_and_padding() {
    let faulty = |fault| -> Arc<dyn Device> { Arc::new(Faulty::new(fault)) };
    let model = "flash-next";
    let forgetful = faulty(Fault::StoresOnlyTheLastState);
    let [plain, drafted] = [Draft::None, Draft::Suffix]
        .map(|draft| copy_with_edits(model, &forgetful, draft, 1).0.remove(0).logits);
    assert!(bits(&plain) != bits(&drafted));

    let (tokens, expected) = expected(model);
    let is_right = |device: &Arc<dyn Device>, first: &[u32], second: &[u32]| {
        let mut scheduler = scheduler(model, device, |config| {
            config.gate = Some(Gate::Open);
            config.prefill_chunk = Some(256);
        });
        answer(&mut scheduler, request(first, 1));
        let found = answer(&mut scheduler, request(second, 1)).logits;
        mean_kl(&found, &expected[second.len() - 1..][..1]) < strata_core::compare::MODEL_KL
    };
    // The first goes back to a checkpoint, and the second on from a bucket with padding.
    let cases = [(&tokens[..], forgetful), (&tokens[..129], faulty(Fault::PaddingWritesTheState))];
    for (first, device) in cases {
        assert!(
            is_right(&simulated_gpu(), first, &tokens[..130])
                && !is_right(&device, first, &tokens[..130])
        );
    }
}

on_backends!(drafts_change_neither_greedy_nor_sampled_tokens: reference, cpu, wgpu);
pub fn drafts_change_neither_greedy_nor_sampled_tokens(device: Arc<dyn Device>) {
    let (models, length) = if is_slow(&device) { (&KINDS[2..], 1) } else { (&KINDS[..], 7) };
    assert_drafts_change_nothing(&device, models, length);
}

pub fn assert_drafts_change_nothing(device: &Arc<dyn Device>, models: &[&str], length: usize) {
    for model in models {
        let mut engine = engine(model, device, |config| {
            config.draft = Some(Draft::Suffix);
            config.draft_length = Some(length);
            config.draft_cost = Some(0.0);
        });
        for temperature in [0.0, 0.6] {
            let mut request = request(&[4, 5], 40);
            request.sampler.sampling.temperature = temperature;
            request.reuse = 0;
            // Random weights copy nothing, but among two tokens they often repeat themselves.
            request.logit_bias = vec![(4, 60.0), (5, 60.0)];
            request.penalties.frequency = 0.3;
            let mut generation = engine.generate(request.clone(), |_, _| {}).unwrap();
            let drafted: (Vec<_>, Rows) =
                generation.by_ref().map(Result::unwrap).map(|x| (x.id, x.logits)).unzip();
            let timings = generation.timings();
            assert!((1..timings.drafted_tokens).contains(&timings.accepted_tokens), "{timings:?}");
            request.drafts = false;
            let plain = generate(&mut engine, request);
            assert_eq!(plain.0, drafted.0, "{model}");
            assert!(bits(&plain.1) == bits(&drafted.1), "{model}");
        }
    }
}

#[test]
fn the_head_drafts_what_transformers_head_does() {
    for model in ["qwen35-moe", "flash-next"] {
        let mut scheduler =
            scheduler(model, &simulated_gpu(), |config| config.draft = Some(Draft::Mtp));
        let tokens = expected(model).0;
        let rows = read_rows(&fixture(model).join("draft-1.npy"));
        // The file has every seventh row, and the row of a position drafts the token two on.
        for (position, row) in (0..).step_by(7).zip(&rows).step_by(3) {
            for (second, accepted) in [(argmax(row) as u32, 1), (argmax(row) as u32 ^ 1, 0)] {
                let mut request = request(&tokens[..=position], 3);
                request.reuse = 0;
                let script = Script(vec![tokens[position + 1], second, 0]);
                scheduler.submit(request, Some(Box::new(script))).unwrap();
                let timings = drain(&mut scheduler)[0].summary().timings;
                let found = (timings.drafted_tokens, timings.accepted_tokens);
                assert_eq!(found, (1, accepted), "{model} at {position}");
            }
        }
    }
}

#[test]
fn the_mtp_head_samples_with_the_models_noise() {
    let mut engine =
        engine("flash-next", &simulated_gpu(), |config| config.draft = Some(Draft::Mtp));
    // So hot that the noise nearly always decides, whatever the random head thinks.
    let mut request = request(&expected("flash-next").0[..50], 120);
    request.sampler.sampling.temperature = 20.0;
    request.reuse = 0;
    let mut generation = engine.generate(request.clone(), |_, _| {}).unwrap();
    let drafted: (Vec<_>, Rows) =
        generation.by_ref().map(Result::unwrap).map(|x| (x.id, x.logits)).unzip();
    let timings = generation.timings();
    assert!((70..timings.drafted_tokens).contains(&timings.accepted_tokens), "{timings:?}");
    request.drafts = false;
    assert!(generate(&mut engine, request) == drafted);
}

#[test]
fn drafting_backs_off_where_drafts_are_rejected() {
    let mut scheduler =
        scheduler("qwen3", &simulated_gpu(), |config| config.draft = Some(Draft::Suffix));
    // Among four tokens in random order there is always a match, and it is seldom right.
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = |len| Vec::from_iter((0..len).map(|_| random.u32(..4)));
    scheduler.submit(request(&noise(400), 500), Some(Box::new(Script(noise(500))))).unwrap();
    let drafted = drain(&mut scheduler)[0].summary().timings.drafted_tokens;
    assert!((1..40).contains(&drafted), "{drafted} drafts in 500 tokens");
}

/// Allows only the tokens of a script, and then any.
struct Opening(Script);

impl Constraint for Opening {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        if self.0.0.is_empty() { Ok(false) } else { self.0.allow(mask) }
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        if self.0.0.is_empty() { Ok(()) } else { self.0.accept(token) }
    }
}

#[test]
fn a_head_that_is_wrong_pauses_and_comes_back_once_it_is_right() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut scheduler = scheduler("flash-next", &device, |config| config.draft = Some(Draft::Mtp));
    let mut run = |wrong: usize, len: usize| {
        let mut random = fastrand::Rng::with_seed(1);
        let script = Script(Vec::from_iter((0..wrong).map(|_| random.u32(..100))));
        // So hot that the head is right wherever the script leaves the choice to the noise.
        let mut request = request(&[1, 2, 3], len);
        request.sampler.sampling.temperature = 20.0;
        let before = watched.replays.load(Relaxed);
        scheduler.submit(request, Some(Box::new(Opening(script)))).unwrap();
        (drain(&mut scheduler)[0].summary().timings, watched.replays.load(Relaxed) - before)
    };
    let (timings, replays) = run(300, 300);
    assert!((1..8).contains(&timings.drafted_tokens), "{timings:?}");
    assert!((300..340).contains(&replays), "the model and the head ran {replays} times");
    let (timings, _) = run(50, 300);
    assert!(timings.accepted_tokens > 100, "{timings:?}");
}

#[test]
fn a_loop_is_flagged_and_its_drafts_are_not_counted() {
    let mut engine = engine("qwen3", &simulated_gpu(), |config| config.draft = Some(Draft::Suffix));
    let mut request = Request::new(vec![1, 2, 3], 200);
    request.logit_bias = vec![(9, 100.0)];
    let mut generation = engine.generate(request, |_, _| {}).unwrap();
    assert_eq!(generation.by_ref().take(60).count(), 60);
    assert!(generation.timings().accepted_tokens > 30);
    assert_eq!((generation.by_ref().count(), generation.finish()), (140, Some(Finish::Length)));
    assert_eq!(generation.found_loop().map(|found| found.period), Some(1));
    assert_eq!(generation.timings().drafted_tokens, 0);
}

#[test]
fn bench_drafts_only_when_it_is_told_to() {
    let line = "bench flash-next -p 0 -n 40 -r 1 --temperature 20 --top-k 0 --top-p 1 --seed 1";
    assert_eq!(json_of(line, &[])["drafted_tokens"], 0);
    let drafted = json_of(&format!("{line} --draft mtp --set draft_cost=0"), &[]);
    assert!(drafted["accepted_tokens"].as_u64() > Some(10), "{drafted}");
}

#[test]
fn run_reports_drafts_and_refuses_what_it_cannot_draft() {
    let line =
        "run qwen3 --prompt abababababababab --raw --max-new 40 --greedy --ignore-eos --draft";
    let [plain, drafted] = ["none", "suffix"].map(|x| json_of(&format!("{line} {x}"), &[]));
    assert_eq!(plain["tokens"], drafted["tokens"]);
    assert!(plain["drafted_tokens"] == 0 && drafted["drafted_tokens"].as_u64() > Some(0));
    for (flags, words) in [("mtp", "--draft-weights"), ("auto --set draft_length=8", "1 to 7")] {
        let output = command(&format!("{line} {flags}"), &[]).output().unwrap();
        assert!(output.status.code() == Some(2) && stderr(&output).contains(words), "{output:?}");
    }
}
