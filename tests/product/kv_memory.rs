//! A KV cache that grows into the expert cache's memory and gives it back, or that lies in RAM.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use strata_core::{Device, Group};
use strata_engine::planner::Budget;
use strata_engine::{Bucket, Engine, Output, Request, Sampler, Scheduler, StepPart, parity};

use crate::budgets::setup;
use crate::metered::Metered;
use crate::scheduler::{answer, request, scheduler, simulated_gpu, stress};
use crate::support::*;

/// A KV cache that starts with one page. With f16, rounding would flip routing. The reserve is for
/// the inputs of further buckets, and is far less than a page.
const GROWING: &str = "reserved_tokens=64 kv=f32 reserve=2KiB prefill_chunk=16";

fn start(model: &str, device: &Arc<dyn Device>, keys: &str) -> (Budget, Engine) {
    let setup = setup(model, device, keys);
    let budget = setup.budget().unwrap();
    let engine = budget.engine(&setup.checkpoint).unwrap();
    (budget, engine)
}

/// Returns `keys` with a `vram` that is one byte less than the whole model needs.
fn short_of_memory(model: &str, device: &Arc<dyn Device>, keys: &str) -> String {
    let whole = &setup(model, device, &format!("{keys} vram=1GiB")).budget().unwrap().devices[0];
    format!("{keys} vram={}B", whole.total() + whole.reserve - 1)
}

/// Returns the logits of a fixture's first `end` tokens, of which `split` are a prompt.
fn logits(engine: &mut Engine, model: &str, [split, end]: [usize; 2]) -> Rows {
    let tokens = expected(model).0;
    let mut rows = score(engine, &tokens[..split], 0);
    engine.prepare([Bucket::holding(1, 1, Output::Token)]).unwrap();
    for tokens in tokens[split..end].chunks(1) {
        let part = StepPart { sequence: 0, tokens, wanted: 1, sampler: Sampler::GREEDY };
        let step = engine.step(&[part], Output::Token).unwrap();
        rows.push(engine.logits_later(&step).unwrap().wait().unwrap());
    }
    rows
}

fn two_gpus() -> Arc<dyn Device> {
    Group::of(vec![simulated_gpu(), simulated_gpu()], Duration::from_secs(60)).unwrap()
}

fn random_tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(..300)).collect()
}

#[track_caller]
fn assert_within(meter: &Metered, budget: &Budget) {
    let account = &budget.devices[0];
    let peak = meter.peak.load(Relaxed) as u64;
    assert!(peak <= account.total() + account.reserve, "{peak} of {}: {account}", account.total());
}

/// Runs both modes against transformers, and returns the second one's plan and engine.
fn check(model: &str, device: &Arc<dyn Device>, keys: &str, span: [usize; 2]) -> (Budget, Engine) {
    let eager = logits(&mut start(model, device, &format!("{keys} mode=eager")).1, model, span);
    let (budget, mut engine) = start(model, device, &format!("{keys} mode=graph"));
    assert_eq!(engine.allocated_tokens(), 64, "{model}: {:?}", budget.choices);
    let graph = logits(&mut engine, model, span);
    assert!(engine.allocated_tokens() >= span[1]);
    assert!(bits(&eager) == bits(&graph), "{model}: the modes differ");
    assert_close(&graph, &expected(model).1[..span[1]], model);
    (budget, engine)
}

#[test]
fn kv_grows_into_the_expert_cache_within_the_budget() {
    for model in ["qwen3-moe", "qwen35-moe"] {
        let device = simulated_gpu();
        let keys = format!("{GROWING} context=192 draft=none");
        let keys = short_of_memory(model, &device, &keys);
        // It grows once within the prompt, and once while decoding.
        let (budget, mut engine) = check(model, &device, &keys, [100, 150]);
        let reason = &budget.choice("reserved_tokens").unwrap().reason;
        assert!(reason.contains("from the expert cache"), "{model}: {reason}");
        let tokens = expected(model).0;
        let findings = parity::check_nodes(&mut engine, &tokens[..60], 8, Some(&tokens[..9]));
        let findings = findings.unwrap();
        assert!(findings.mismatch.is_none() && findings.eager_equals_graph == Some(true));

        let (meter, device) = Metered::open();
        let (budget, mut engine) = start(model, &device, &keys);
        for len in [16, 112, 176] {
            generate(&mut engine, Request::new(random_tokens(1, len), 3));
            assert_within(&meter, &budget);
        }
    }
}

#[test]
fn a_server_gives_memory_back_to_the_experts_and_loses_no_conversation() {
    let model = "qwen3-moe";
    let (meter, device) = Metered::open();
    let keys =
        format!("{GROWING} context=1536 cache_tokens=1536 sequences=2 draft=none cache_ram=64MiB");
    let (budget, engine) = start(model, &device, &short_of_memory(model, &device, &keys));
    let mut growing = Scheduler::new(engine).unwrap();
    let mut plain = scheduler(model, &cpu(), |config| config.context = Some(1536));
    let mut ask = |prompt: &[u32], max_new| {
        let found = answer(&mut growing, request(prompt, max_new));
        let expected = answer(&mut plain, request(prompt, max_new));
        assert_eq!(found.tokens, expected.tokens);
        assert_close(&found.logits, &expected.logits, model);
        (found.summary().timings.reused_tokens, growing.engine().allocated_tokens())
    };
    let long = random_tokens(1, 1400);
    assert_eq!(ask(&long[..1300], 1), (0, 1536));
    // Its pages lie behind those of the first, so they have to move.
    assert_eq!(ask(&random_tokens(2, 20), 560), (0, 1024));
    assert_eq!(ask(&long, 2), (1300, 1536));
    assert_within(&meter, &budget);
}

on_backends!(a_gpu_attends_to_kv_in_ram_beside_its_expert_cache: cpu, wgpu);
pub fn a_gpu_attends_to_kv_in_ram_beside_its_expert_cache(gpu: Arc<dyn Device>) {
    let keys =
        format!("{GROWING} context=128 draft=none kv_in_ram=2 expert_cache=50% bus_share=0.5");
    let (budget, _) = check("qwen3-moe", &gpu, &keys, [64, 66]);
    assert!(budget.choice("kv_in_ram").unwrap().reason.contains("over the bus"));
}

#[test]
fn sparse_attention_is_right_while_its_kv_grows_in_ram() {
    let keys = format!("{GROWING} context=192 draft=none kv_in_ram=2 expert_cache=50%");
    check("flash-next", &simulated_gpu(), &keys, [100, 150]);
    // A chunk this long borrows its scratch, so the second resize interrupts a loan.
    let keys = format!("{keys} prefill_chunk=128 reserved_chunk=64");
    check("flash-next", &simulated_gpu(), &keys, [140, 150]);
}

#[test]
fn mixed_requests_get_right_answers_while_kv_grows_on_two_gpus() {
    let keys = "context=320 sequences=4 cache_tokens=1024 kv_in_ram=1 draft=auto expert_cache=50%";
    for (model, more) in [("flash-next", "cache_ram=0"), ("qwen3-moe", "cache_ram=64MiB")] {
        let engine = start(model, &two_gpus(), &format!("{GROWING} {keys} {more}")).1;
        let mut scheduler = Scheduler::new(engine).unwrap();
        assert!(stress(model, &mut scheduler, 9, 30).reused_tokens > 0);
        assert!(scheduler.engine().allocated_tokens() >= 256);
    }
}

/// On a GPU, the step that makes the KV cache grow is fed by one that is still in flight.
#[test]
fn kv_in_ram_changes_no_bit_with_steps_in_flight_drafts_or_a_split() {
    for (model, device, keys) in [
        ("qwen3", simulated_gpu(), "draft=none kv=int8"),
        ("gpt-oss", simulated_gpu(), "draft=none"),
        ("flash-next", simulated_gpu(), "draft=mtp"),
        ("qwen3", two_gpus(), "draft=none split=layer"),
        ("flash-next", two_gpus(), "draft=none split=tensor"),
    ] {
        let run = |in_ram| {
            let keys = format!("{GROWING} context=1024 kv_in_ram={in_ram} {keys}");
            let mut engine = start(model, &device, &keys).1;
            let found = generate(&mut engine, Request::new(random_tokens(3, 50), 90));
            (found.0, bits(&found.1), engine.allocated_tokens())
        };
        let [on_device, in_ram] = [0, 2].map(run);
        assert!((on_device.0, on_device.1) == (in_ram.0, in_ram.1), "{model} {keys}");
        assert_eq!([on_device.2, in_ram.2], [1024, 256], "{model} {keys}");
    }
}

#[test]
fn kv_moves_to_ram_only_once_it_outgrows_the_device() {
    let model = "qwen3";
    let (meter, device) = Metered::open();
    let keys = format!("{GROWING} context=1024 draft=none");
    let keys = short_of_memory(model, &device, &keys);
    let (budget, mut engine) = start(model, &device, &keys);
    let mut plain = start(model, &cpu(), &format!("{GROWING} context=1024 draft=none")).1;
    // The device has room for two of the four buffers at full size. That holds all four at 384
    // tokens, and a fifth for the resize.
    for (len, is_in_ram) in [(128, false), (368, false), (1008, true)] {
        let request = || Request::new(random_tokens(4, 1008)[..len].to_vec(), 3);
        let found = generate(&mut engine, request());
        assert!(bits(&found.1) == bits(&generate(&mut plain, request()).1));
        let in_ram = meter.in_ram.load(Relaxed) as u64;
        assert_eq!(in_ram > 0, is_in_ram);
        assert!(in_ram <= budget.ram.part("KV"));
        assert_within(&meter, &budget);
    }
}
