//! Many requests at once: batching, prefix reuse, pressure and failures.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use strata_core::sampling::Sampling;
use strata_core::{DType, Device};
use strata_engine::{
    Config, Constraint, Counters, Error, ErrorKind, Event, Finish, Request, RequestId, Scheduler,
    Summary,
};
use strata_models::Draft;

use crate::faulty::{Fault, Faulty, GLITCH};
use crate::support::*;
use crate::watched::Watched;

/// Full attention, windows in every other layer, and recurrent state with a host input.
pub const KINDS: [&str; 3] = ["qwen3", "gpt-oss", "flash-next"];

#[derive(Default)]
pub struct Answer {
    pub tokens: Vec<u32>,
    pub logits: Rows,
    pub end: Option<Result<Summary, Arc<Error>>>,
}

impl Answer {
    pub fn summary(&self) -> Summary {
        self.end.clone().unwrap().unwrap()
    }
}

type Answers = BTreeMap<RequestId, Answer>;

/// Allows only these tokens, in turn.
pub struct Script(pub Vec<u32>);

impl Constraint for Script {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        let token = self.0.first().ok_or("the script has run out")?;
        mask[*token as usize / 32] |= 1 << (token % 32);
        Ok(true)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        assert_eq!(token, self.0.remove(0));
        Ok(())
    }
}

/// Returns the CPU posing as a GPU, so that steps are queued ahead.
pub fn simulated_gpu() -> Arc<dyn Device> {
    Watched::new(cpu()).share().1
}

pub fn scheduler(
    model: &str,
    device: &Arc<dyn Device>,
    adjust: impl FnOnce(&mut Config),
) -> Scheduler {
    let engine = engine(model, device, |config| {
        // Long enough for windows to get a pool of their own. With f16, rounding flips routing.
        config.context = Some(1024);
        config.prefill_chunk = Some(64);
        config.kv = DType::F32;
        adjust(config);
    });
    Scheduler::new(engine).unwrap()
}

pub fn request(prompt: &[u32], max_new: usize) -> Request {
    let mut request = Request::new(prompt.to_vec(), max_new);
    request.logits = true;
    request.reuse = usize::MAX;
    request
}

fn step(scheduler: &mut Scheduler, answers: &mut Answers) {
    for (id, event) in scheduler.step() {
        let answer = answers.entry(id).or_default();
        assert!(answer.end.is_none(), "{event:?} after the end");
        match event {
            Event::Prefill { done, total } => assert!(done < total && answer.tokens.is_empty()),
            Event::Token(token) => {
                answer.tokens.push(token.id);
                answer.logits.push(token.logits);
            }
            Event::Finished(summary) => answer.end = Some(Ok(summary)),
            Event::Failed(error) => answer.end = Some(Err(error)),
        }
    }
    let x = scheduler.counters();
    assert_eq!(x.pages_in_use + x.pages_cached + x.pages_free, x.pages, "{x:?}");
    assert_eq!(x.states_in_use + x.states_cached + x.states_free, x.states, "{x:?}");
}

/// The answers to all that has been submitted, in its order.
pub fn drain(scheduler: &mut Scheduler) -> Vec<Answer> {
    let mut answers = Answers::new();
    while !scheduler.is_idle() {
        step(scheduler, &mut answers);
    }
    assert_idle(scheduler.counters());
    answers.into_values().collect()
}

fn assert_idle(x: Counters) {
    assert_eq!([x.running, x.waiting, x.pages_in_use, x.states_in_use], [0; 4], "{x:?}");
}

pub fn answer(scheduler: &mut Scheduler, request: Request) -> Answer {
    scheduler.submit(request, None).unwrap();
    drain(scheduler).remove(0)
}

/// Returns a function that compares an answer with the logits of a single sequence, which keeps
/// all its keys and reuses nothing.
pub fn answer_checker(model: &str) -> impl FnMut(&[u32], &Answer) {
    let mut engine =
        engine(model, &cpu(), |config| (config.context, config.kv) = (Some(320), DType::F32));
    assert!(engine.layout().window_pool.is_none());
    move |prompt, answer| {
        if let Some((_, earlier)) = answer.tokens.split_last() {
            let expected = score(&mut engine, &[prompt, earlier].concat(), prompt.len() - 1);
            assert_close(&answer.logits, &expected, model);
        }
    }
}

#[test]
fn logits_are_the_same_among_31_others_with_or_without_a_reused_prefix() {
    for model in KINDS {
        let (tokens, expected) = expected(model);
        let mut check = answer_checker(model);
        let mut scheduler = scheduler(model, &simulated_gpu(), |config| config.sequences = 32);
        assert_eq!(scheduler.engine().layout().window_pool.is_some(), model == "gpt-oss");
        for reuse in [0, usize::MAX] {
            let prompts = Vec::from_iter((0..32).map(|i| &tokens[..tokens.len() - 4 * i]));
            for (i, prompt) in prompts.iter().enumerate() {
                // The first ones last until the last ones have started.
                let mut request = request(prompt, 60 - 3 * i / 2);
                request.reuse = reuse;
                scheduler.submit(request, None).unwrap();
            }
            let mut answers = Answers::new();
            let mut most = 0;
            while !scheduler.is_idle() {
                step(&mut scheduler, &mut answers);
                most = most.max(scheduler.counters().running);
            }
            assert_eq!(most, 32);
            assert_eq!(scheduler.counters().reused_tokens >= 16 * 64, reuse > 0, "{model}");
            for (prompt, answer) in prompts.iter().zip(answers.values()) {
                assert_close(&answer.logits[..1], &expected[prompt.len() - 1..][..1], model);
                check(prompt, answer);
            }
        }
    }
}

#[test]
fn a_chats_next_turn_runs_only_what_is_new() {
    for model in KINDS {
        let tokens = expected(model).0;
        let mut check = answer_checker(model);
        let mut scheduler = scheduler(model, &simulated_gpu(), |config| config.sequences = 2);
        let reply = answer(&mut scheduler, request(&tokens, 70)).tokens;
        // A turn that ends at a stop token leaves a step in flight.
        let mut stopping = request(&[&tokens[..], &reply, &[5, 6]].concat(), 9);
        stopping.stop_tokens = (0..384).collect();
        let second = answer(&mut scheduler, stopping.clone());
        assert_eq!(second.summary().finish, Finish::Stop);
        assert_eq!(second.summary().timings.prefill_tokens, 3, "{model}");
        check(&stopping.prompt, &second);

        let next = [&stopping.prompt[..], &second.tokens, &[7, 8]].concat();
        let third = answer(&mut scheduler, request(&next, 3));
        assert!(third.summary().timings.prefill_tokens <= 3, "{model}");
        check(&next, &third);

        // A template that drops the reasoning of a reply changes the end of its prompt too.
        let edited = [&tokens[..tokens.len() - 4], &[1; 9]].concat();
        let fourth = answer(&mut scheduler, request(&edited, 3));
        assert_eq!(fourth.summary().timings.reused_tokens, 128, "{model}");
        check(&edited, &fourth);
    }
}

/// A request that goes on from part of `earlier`, repeats itself, and is sampled in some way.
fn random_request(random: &mut Rng, mut earlier: Vec<u32>) -> Request {
    earlier.truncate(random.usize(..250).min(200));
    let period = Vec::from_iter((0..random.usize(1..40)).map(|_| random.u32(..384)));
    earlier.extend(period.iter().cycle().take(random.usize(1..70)));
    let max_new = if random.u8(..4) == 0 { 200 } else { random.usize(1..40) };
    let mut request = request(&earlier, max_new);
    request.sampler.sampling.temperature = random.f32();
    request.stop_tokens = vec![random.u32(..384), random.u32(..384)];
    request.penalties.presence = if random.u8(..8) == 0 { 0.5 } else { 0.0 };
    request
}

/// Submits and cancels requests at random, and checks each answer.
pub fn stress(model: &str, scheduler: &mut Scheduler, seed: u64, count: usize) -> Counters {
    let mut random = Rng::with_seed(seed);
    let mut check = answer_checker(model);
    let mut prompts = Vec::<(RequestId, Vec<u32>)>::new();
    let mut answers = Answers::new();
    while prompts.len() < count || !scheduler.is_idle() {
        if prompts.len() < count && scheduler.counters().waiting < 3 && random.u8(..6) == 0 {
            let earlier = random.choice(prompts.iter().rev().take(8)).map(|(id, prompt)| {
                [&prompt[..], answers.get(id).map_or(&[][..], |x| &x.tokens[..])].concat()
            });
            let request = random_request(&mut random, earlier.unwrap_or_default());
            prompts.push((scheduler.submit(request.clone(), None).unwrap(), request.prompt));
        }
        if let Some((id, _)) = prompts.iter().rev().nth(random.usize(..1000)) {
            scheduler.cancel(*id);
        }
        step(scheduler, &mut answers);
    }
    assert!(answers.values().any(|answer| answer.summary().finish == Finish::Cancelled));
    prompts.iter().for_each(|(id, prompt)| check(prompt, &answers[id]));
    let totals = scheduler.counters();
    assert_idle(totals);
    assert_eq!(totals.finished, count as u64);
    totals
}

#[test]
fn mixed_requests_under_pressure_get_right_answers_and_leak_nothing() {
    for model in KINDS {
        let (watched, device) = Watched::new(cpu()).share();
        let is_windowed = model == "gpt-oss";
        let mut scheduler = scheduler(model, &device, |config| {
            config.context = Some(320);
            config.draft = Some(Draft::Auto);
            config.sequences = if is_windowed { 3 } else { 6 };
            config.checkpoints = Some(1);
            config.cache_tokens = Some(if is_windowed { 14 * 64 } else { 6 * 64 });
        });
        assert_eq!(scheduler.engine().layout().window_pool.is_some(), is_windowed);
        let prepared = watched.preparations.load(Relaxed);
        let totals = stress(model, &mut scheduler, 9, 120);
        assert_eq!(watched.preparations.load(Relaxed), prepared);
        let rejected = totals.drafted_tokens - totals.accepted_tokens;
        assert!(totals.reused_tokens > 1000 && rejected > 0, "{totals:?}");
        assert!(totals.preemptions > 0 || is_windowed, "{totals:?}");
    }
}

#[test]
fn several_devices_serve_a_hybrid_with_no_checkpoints() {
    let device = strata_core::Group::of(vec![cpu(), cpu()], Duration::from_secs(60)).unwrap();
    let mut scheduler = scheduler("flash-next", &device, |config| {
        config.context = Some(320);
        config.draft = Some(Draft::Auto);
        config.prefill_chunk = Some(16);
        config.sequences = 2;
        config.checkpoints = Some(0);
        config.draft_cost = Some(0.0);
    });
    assert!(stress("flash-next", &mut scheduler, 1, 20).drafted_tokens > 0);
}

#[test]
fn a_window_keeps_little_of_a_long_sequence() {
    let tokens = Vec::from_iter(expected("mistral").0.into_iter().cycle().take(1500));
    let [(small, found), (whole, expected)] = [64, 2048].map(|chunk| {
        let mut engine = engine("mistral", &cpu(), |config| {
            config.context = Some(2048);
            config.prefill_chunk = Some(chunk);
        });
        let logits = score(&mut engine, &tokens, 1400);
        assert_eq!(engine.truncate(0, 700).is_err(), chunk == 64);
        (engine.memory().unwrap().kv, logits)
    });
    assert!(3 * small < whole, "{small} of {whole} bytes");
    assert_close(&found, &expected, "a pool for the window");
}

#[test]
fn a_stream_keeps_flowing_through_a_long_prompt() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut scheduler = scheduler("qwen3", &device, |config| config.sequences = 2);
    let stream = scheduler.submit(request(&[1, 2], 99), None).unwrap();
    let mut answers = Answers::new();
    (0..3).for_each(|_| step(&mut scheduler, &mut answers));
    assert_eq!(scheduler.counters().steps, 4, "one step is queued ahead");
    let long = scheduler.submit(request(&[3; 640], 1), None).unwrap();
    watched.replays.store(0, Relaxed);
    while answers.get(&long).is_none_or(|answer| answer.end.is_none()) {
        step(&mut scheduler, &mut answers);
    }
    assert!(answers[&stream].tokens.len() >= 3 + 10 && watched.replays.load(Relaxed) >= 9);
}

#[test]
fn beside_a_stream_each_prompt_adds_a_quarter_to_the_chunk() {
    for (prompts, chunk) in [(1, 128), (2, 256), (3, 256), (4, 512), (8, 512)] {
        let mut scheduler = scheduler("qwen3", &cpu(), |config| {
            config.sequences = 9;
            config.prefill_chunk = Some(512);
        });
        scheduler.submit(request(&[1, 2], 99), None).unwrap();
        (0..2).for_each(|_| _ = scheduler.step());
        for token in 0..prompts {
            scheduler.submit(request(&[3 + token; 640], 1), None).unwrap();
        }
        scheduler.step();
        assert_eq!(scheduler.counters().prefill_tokens, 2 + chunk, "{prompts}");
    }
}

/// Returns how many steps it takes until a request has a token.
fn steps_to_token(scheduler: &mut Scheduler, answers: &mut Answers, id: RequestId) -> usize {
    let mut steps = 0;
    while answers.get(&id).is_none_or(|answer| answer.tokens.is_empty()) {
        step(scheduler, answers);
        steps += 1;
    }
    steps
}

#[test]
fn a_short_prompt_waits_for_one_chunk_at_most() {
    for model in KINDS {
        let (tokens, expected) = expected(model);
        // On a GPU, one chunk is already queued when the request comes.
        for (device, most_steps) in [(cpu(), 1), (simulated_gpu(), 2)] {
            let mut scheduler = scheduler(model, &device, |config| config.sequences = 4);
            let mut answers = Answers::new();
            // The copies wait for the first, and outnumber the sequences.
            for token in [3, 3, 3, 3, 3, 4] {
                scheduler.submit(request(&[token; 640], 1), None).unwrap();
            }
            step(&mut scheduler, &mut answers);
            let short = scheduler.submit(request(&tokens[..10], 1), None).unwrap();
            assert_eq!(steps_to_token(&mut scheduler, &mut answers, short), most_steps, "{model}");
            assert_close(&answers[&short].logits, &expected[9..10], model);
        }
    }
}

#[test]
fn a_long_prompt_goes_on_among_any_number_of_short_ones() {
    let mut scheduler = scheduler("qwen3", &cpu(), |config| config.sequences = 8);
    let prompt = Vec::from_iter((0..256).map(|position| position % 7));
    let long = scheduler.submit(request(&prompt, 1), None).unwrap();
    for token in 0..200 {
        scheduler.submit(request(&[token; 3], 1), None).unwrap();
    }
    let mut answers = Answers::new();
    // It has four chunks, and at most four other steps come before each.
    assert!(steps_to_token(&mut scheduler, &mut answers, long) <= 4 * 5);
    assert!(answers.values().filter(|answer| answer.end.is_some()).count() > 20);
    answer_checker("qwen3")(&prompt, &answers[&long]);
}

#[test]
fn requests_that_come_together_compute_their_shared_prefix_once() {
    let mut scheduler = scheduler("qwen3", &simulated_gpu(), |config| config.sequences = 8);
    for last in 0..8 {
        scheduler.submit(request(&[&[3; 640][..], &[last; 5]].concat(), 2), None).unwrap();
    }
    drain(&mut scheduler);
    assert_eq!(scheduler.counters().prefill_tokens, 640 + 8 * 5);
}

#[test]
fn the_host_samples_what_the_device_would() {
    let mut scheduler = scheduler("qwen2", &simulated_gpu(), |config| config.sequences = 2);
    for (temperature, top_k, top_p, min_p) in [
        (0.0, 0, 1.0, 0.0),
        (1.5, 0, 1.0, 0.0),
        (1.0, 3, 1.0, 0.0),
        (2.0, 0, 0.6, 0.0),
        (1.0, 0, 1.0, 0.2),
        (0.7, 40, 0.8, 0.05),
        (1.0, 0, 0.0, 0.0),
    ] {
        for bias in [vec![], vec![(0, 0.0)]] {
            let mut request = request(&[1, 2, 3], 60);
            request.sampler.sampling = Sampling { temperature, top_k, top_p, min_p };
            request.logit_bias = bias;
            request.reuse = 0;
            scheduler.submit(request, None).unwrap();
        }
        let answers = drain(&mut scheduler);
        assert_eq!(answers[0].tokens, answers[1].tokens, "{temperature} {top_k} {top_p} {min_p}");
    }
}

#[test]
fn logprobs_are_the_models_own_whatever_the_bias() {
    let (tokens, expected) = expected("qwen3");
    let total = expected[19].iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let mut ranked = Vec::from_iter((0..).zip(expected[19].iter().map(|logit| logit - total)));
    let biased = ranked[7].1;
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));

    let mut engine = engine("qwen3", &cpu(), |config| config.kv = DType::F32);
    let mut request = request(&tokens[..20], 1);
    request.logprobs = Some(5);
    request.logit_bias = vec![(7, 100.0)];
    let token = engine.generate(request.clone(), |_, _| {}).unwrap().next().unwrap().unwrap();
    let logprobs = token.logprobs.unwrap();
    assert!(token.id == 7 && (logprobs.chosen - biased).abs() < 1e-3 && logprobs.top.len() == 5);
    assert!(logprobs.top.iter().zip(ranked).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-3));
    for bias in [(384, 1.0), (1, f32::NAN)] {
        request.logit_bias = vec![bias];
        assert_eq!(
            engine.generate(request.clone(), |_, _| {}).err().unwrap().kind(),
            ErrorKind::Input
        );
    }
}

#[test]
fn a_fault_in_one_request_leaves_the_others_alone() {
    let device: Arc<dyn Device> = Arc::new(Faulty::new(Fault::GlitchesOnce));
    let mut scheduler = scheduler("qwen3", &device, |config| {
        config.sequences = 3;
        config.gate = Some(strata_core::Gate::Open);
    });
    let tokens = expected("qwen3").0;
    scheduler.submit(request(&tokens[..70], 20), None).unwrap();
    scheduler.submit(request(&tokens[..9], 20), Some(Box::new(Script(vec![300, 31, 32])))).unwrap();
    scheduler.submit(request(&tokens[..5], 20), None).unwrap();
    let answers = drain(&mut scheduler);
    let error = |index: usize| answers[index].end.clone().unwrap().unwrap_err();
    assert!(matches!(*error(0), Error::NonFinite { position } if position == GLITCH as usize));
    assert_eq!(
        (error(1).to_string(), &answers[1].tokens[..]),
        ("the script has run out".into(), &[300, 31, 32][..])
    );
    assert_eq!((answers[2].tokens.len(), scheduler.broken()), (20, None));
    answer_checker("qwen3")(&tokens[..5], &answers[2]);
}

#[test]
fn a_hung_device_fails_every_request_from_then_on() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut scheduler = scheduler("qwen3", &device, |_| {});
    watched.is_hung.store(true, Relaxed);
    for count in [2, 1] {
        (0..count).for_each(|_| _ = scheduler.submit(request(&[1, 2], 5), None).unwrap());
        let kinds = drain(&mut scheduler).into_iter().map(|x| x.end.unwrap().unwrap_err().kind());
        assert_eq!(Vec::from_iter(kinds), vec![ErrorKind::Failed; count]);
        assert!(scheduler.broken().unwrap().contains("the hung card"));
        watched.is_hung.store(false, Relaxed);
    }
}

#[test]
fn any_number_of_requests_up_to_the_limit_can_decode_together() {
    // Above 256 rows, buckets no longer double.
    let mut scheduler = scheduler("llama", &cpu(), |config| {
        config.context = Some(128);
        config.sequences = 400;
        config.prefill_chunk = Some(1024);
    });
    for token in 0..300 {
        scheduler.submit(Request::new(vec![token], 3), None).unwrap();
    }
    let answers = drain(&mut scheduler);
    assert!(answers.len() == 300 && answers.iter().all(|x| x.summary().new_tokens == 3));
}

#[test]
fn as_many_conversations_stay_cached_as_can_run_at_once() {
    let mut scheduler = scheduler("llama", &cpu(), |config| {
        config.context = Some(128);
        config.sequences = 300;
    });
    let ask_all = |scheduler: &mut Scheduler, len| {
        (0..300).for_each(|x| _ = scheduler.submit(request(&vec![x; len], 1), None).unwrap());
        drain(scheduler)
    };
    ask_all(&mut scheduler, 2);
    let answers = ask_all(&mut scheduler, 3);
    assert!(answers.iter().all(|answer| answer.summary().timings.reused_tokens == 2));
}
