//! The expert cache. Most of its logic is tried with the CPU in the place of a GPU.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use strata_core::compare::{MODEL_KL, MODEL_KL_QUANTIZED};
use strata_core::offload::Activity;
use strata_core::wrapper::Wrapper;
use strata_core::{
    Buffer, Builder, DType, Device, Error, Gate, Mode, Result, Session, Sizes, Tensor, dims,
};
use strata_engine::expert_cache::{Costs, ExpertCache, ExpertCacheOptions, Stacks};
use strata_engine::{Bucket, Config, Engine, Output, Sampler, StepPart, parity};

use crate::support::*;
use crate::watched::Watched;

/// A model that has 11 experts of 12 rows, which no tile divides, and chooses 3.
const QWEN: &str = "qwen3-moe/model.gguf";
/// A model that has 5 quantized experts with biases, and chooses 4.
const GPT_OSS: &str = "gpt-oss/model.gguf";

pub fn options(share: f64) -> ExpertCacheOptions {
    ExpertCacheOptions { share, bus_share: Some(0.5), ..ExpertCacheOptions::default() }
}

pub fn cached(gpu: &Arc<dyn Device>, options: ExpertCacheOptions) -> Arc<dyn Device> {
    ExpertCache::wrap(gpu.clone(), cpu(), options).unwrap()
}

fn activity(device: &Arc<dyn Device>) -> Activity {
    device.expert_cache().unwrap().activity()
}

fn tokens_of(model: &str) -> (Vec<u32>, Rows) {
    expected(model.split('/').next().unwrap())
}

/// The logits of the fixture's first `end` tokens, of which `split` are a prompt.
fn logits(engine: &mut Engine, model: &str, [split, end]: [usize; 2]) -> Rows {
    let tokens = tokens_of(model).0;
    let mut rows = if split > 0 { score(engine, &tokens[..split], 0) } else { Vec::new() };
    engine.prepare([Bucket::holding(1, 1, Output::Token)]).unwrap();
    for tokens in tokens[split..end].chunks(1) {
        let part = StepPart { sequence: 0, tokens, wanted: 1, sampler: Sampler::GREEDY };
        let step = engine.step(&[part], Output::Token).unwrap();
        rows.push(engine.logits_later(&step).unwrap().wait().unwrap());
    }
    rows
}

/// Runs both modes, each on a new expert cache, and returns the second one's activity.
fn check(
    model: &str,
    span: [usize; 2],
    device: impl Fn() -> Arc<dyn Device>,
    adjust: impl Fn(&mut Config),
) -> Activity {
    let run = |mode| {
        let device = device();
        let mut engine = engine(model, &device, |config| {
            config.mode = Some(mode);
            config.gate = Some(Gate::Refuse);
            adjust(config);
        });
        (logits(&mut engine, model, span), device.expert_cache().map(|cache| cache.activity()))
    };
    let (eager, _) = run(Mode::Eager);
    let (graph, activity) = run(Mode::Graph);
    assert!(bits(&eager) == bits(&graph), "{model}: the modes differ");
    // Rounding may change which expert comes last for a token, so only the mean is bounded.
    let kl = mean_kl(&graph, &tokens_of(model).1[..span[1]]);
    let bound = if model == GPT_OSS { MODEL_KL_QUANTIZED } else { MODEL_KL };
    assert!(kl < bound, "{model}: mean KL {kl:e}");
    activity.unwrap_or_default()
}

on_backends!(any_size_is_right_in_both_modes: cpu, wgpu);
pub fn any_size_is_right_in_both_modes(gpu: Arc<dyn Device>) {
    // Each size is other kernels, which only the CPU has at no cost. A GPU's prompt is streamed.
    let cases: &[_] = match gpu.info().backend {
        "cpu" => &[(QWEN, 20), (QWEN, 128), (GPT_OSS, 9), ("granite-moe", 100), ("mixtral", 3)],
        _ if is_slow(&gpu) => &[(GPT_OSS, 0)],
        _ => &[(QWEN, 100)],
    };
    let shares = if cases.len() > 1 { &[0.0, 0.1, 0.5, 1.0][..] } else { &[0.5] };
    for (&(model, split), &share) in cases.iter().flat_map(|x| shares.iter().map(move |y| (x, y))) {
        let done = check(model, [split, split + 8], || cached(&gpu, options(share)), |_| {});
        let used = [done.hits, done.sent, done.helped].map(|count| count > 0);
        let has_slots = share == 0.5 || (share == 0.1 && model == QWEN);
        assert_eq!(used, if share < 1.0 { [has_slots, true, true] } else { [false; 3] }, "{model}");
    }
}

on_backends!(scattered_rows_land_in_their_places: cpu, wgpu);
pub fn scattered_rows_land_in_their_places(gpu: Arc<dyn Device>) {
    let bus = gpu.bus().unwrap();
    let buffer = gpu.allocate(60 * 1204).unwrap();
    let rows = Vec::from_iter((1..=20).map(|row| [row; 1204]));
    let placed = Vec::from_iter((0..20).map(|row| ((57 - 3 * row) * 1204, &rows[row][..])));
    bus.scatter(&placed, &buffer).unwrap();
    let found = gpu.read(&buffer, 0, buffer.bytes).unwrap().wait(Duration::from_secs(120)).unwrap();
    let value = |row: u8| if row.is_multiple_of(3) { 20 - row / 3 } else { 0 };
    assert!(found == Vec::from_iter((0..60).flat_map(|row| [value(row); 1204])));
    let past_the_end = [(buffer.bytes - 1200, &rows[0][..]); 20];
    assert!(bus.scatter(&past_the_end, &buffer).is_err());
}

/// It needs a device that pins experts.
pub fn costs_are_measured_and_stored_and_divide_the_misses(gpu: &Arc<dyn Device>) {
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        let g = Builder::new();
        let x = g.constant("x", Tensor::from_f32(&[1, 128], vec![1.0; 128]).unwrap());
        let ids = g.input("ids", DType::U32, dims![1, 8]).unwrap();
        let weights = Vec::from_iter((0..8).flat_map(|expert| vec![expert as f32; 128 * 128]));
        let stack = g.constant("stack", Tensor::from_f32(&[8, 128, 128], weights).unwrap());
        g.output("y", g.expert_matmul(x, stack, ids, None).unwrap()).unwrap();
        let costs_folder = Some(folder.path().into());
        let device =
            cached(gpu, ExpertCacheOptions { costs_folder, ..ExpertCacheOptions::default() });
        let mut session = Session::new(g.finish(), device.clone()).unwrap();
        let mut program = session.prepare(&Sizes::default(), &["y"]).unwrap();
        program.write_u32("ids", 0, &[0, 1, 2, 3, 4, 5, 6, 7]).unwrap();
        program.run(Mode::Eager).unwrap();
        let expected = Vec::from_iter((0..8).flat_map(|expert| [128.0 * expert as f32; 128]));
        assert_eq!(program.read("y").unwrap().to_f32(), expected);
        activity(&device).sent
    };
    run();
    let file = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let stored: Costs = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    assert!(stored.bus > 0.0 && stored.cpu > 0.0, "{stored:?}");
    // No machine is faster than these, so they stand.
    for (bus, cpu, sent) in [(1e-15, 3e-15, 6), (3e-15, 1e-15, 2)] {
        let costs = Costs { bus, cpu, cpu_row: 0.0 };
        std::fs::write(&file, serde_json::to_vec(&costs).unwrap()).unwrap();
        assert_eq!(run(), sent);
    }
}

/// `parity` runs one launch at a time, so the two products of a layer are not paired as they are in a
/// whole step. It needs a device that pins experts.
pub fn misses_are_divided_alike_whether_or_not_launches_are_paired(gpu: &Arc<dyn Device>) {
    let folder = tempfile::tempdir().unwrap();
    let sent = |is_paired: bool| {
        let g = Builder::new();
        let ones = |name, shape: &[usize]| {
            g.constant(name, Tensor::from_f32(shape, vec![1.0; shape.iter().product()]).unwrap())
        };
        let x = ones("x", &[1, 128]);
        let ids = g.input("ids", DType::U32, dims![1, 8]).unwrap();
        let up = g.expert_matmul(x, ones("up", &[8, 256, 128]), ids, None).unwrap();
        let down = g.expert_matmul(up, ones("down", &[8, 128, 256]), ids, None).unwrap();
        g.output("y", down).unwrap();
        let costs_folder = Some(folder.path().into());
        let device =
            cached(gpu, ExpertCacheOptions { costs_folder, ..ExpertCacheOptions::default() });
        let mut session = Session::new(g.finish(), device.clone()).unwrap();
        let program = session.prepare(&Sizes::default(), &["y"]).unwrap();
        program.write_u32("ids", 0, &[0, 1, 2, 3, 4, 5, 6, 7]).unwrap();
        let together = if is_paired { program.launches().len() } else { 1 };
        program.launches().chunks(together).for_each(|some| device.launch_all(some).unwrap());
        assert_eq!(program.read("y").unwrap().to_f32(), [128.0 * 256.0; 8 * 128]);
        activity(&device).sent
    };
    sent(true);
    // One kind of stack is quicker over the bus, and the other as much quicker on the CPU.
    let files = Vec::from_iter(std::fs::read_dir(folder.path()).unwrap());
    assert_eq!(files.len(), 2);
    for (file, (bus, cpu)) in files.into_iter().zip([(1e-15, 3e-15), (3e-15, 1e-15)]) {
        let costs = Costs { bus, cpu, cpu_row: 0.0 };
        std::fs::write(file.unwrap().path(), serde_json::to_vec(&costs).unwrap()).unwrap();
    }
    assert_eq!([sent(true), sent(false)], [4, 4]);
}

/// The first layer adds nothing, so the second one's router gives the same ids for either's input.
/// It needs a device that pins experts.
pub fn predicted_experts_are_streamed_ahead(gpu: &Arc<dyn Device>) {
    let g = Builder::new();
    let constant = |shape: &[usize], value: &dyn Fn(usize) -> f32| {
        let values = (0..shape.iter().product()).map(value).collect();
        g.constant("weight", Tensor::from_f32(shape, values).unwrap())
    };
    let mut x = g.input("x", DType::F32, dims![1, 128]).unwrap();
    for layer in 0..2 {
        // The first router chooses experts 0 to 3, and the second 4 to 7.
        let router = constant(&[8, 128], &|at| (at / 128) as f32 * [-1.0, 1.0][layer]);
        let ids = g.top_k(g.matmul(x, router).unwrap(), 4).unwrap();
        let stack = constant(&[8, 128, 128], &|at| (layer * at / (128 * 128)) as f32);
        let results = g.expert_matmul(x, stack, ids, None).unwrap();
        x = g.add(x, g.mix(results, constant(&[1, 4], &|_| 1.0)).unwrap()).unwrap();
    }
    g.output("y", x).unwrap();
    let device = cached(gpu, options(0.0));
    let mut session = Session::new(g.finish(), device.clone()).unwrap();
    let mut program = session.prepare(&Sizes::default(), &["y"]).unwrap();
    program.write_f32("x", 0, &[1.0; 128]).unwrap();
    for mode in [Mode::Eager, Mode::Graph] {
        let before = activity(&device);
        program.run(mode).unwrap();
        assert_eq!(program.read("y").unwrap().to_f32(), [1.0 + 128.0 * 22.0; 128]);
        let done = activity(&device) - before;
        assert_eq!([done.sent, done.helped, done.bus_bytes], [6, 2, 6 * 4 * 128 * 128]);
    }
}

#[test]
fn a_long_step_borrows_from_the_cache_and_changes_no_result() {
    let run = |reserved_rows| {
        let device = cached(&cpu(), ExpertCacheOptions { reserved_rows, ..options(0.5) });
        let mut engine = engine(QWEN, &device, |config| config.reserved_chunk = reserved_rows);
        let mut found = logits(&mut engine, QWEN, [128, 128]);
        let prefill = activity(&device);
        found.extend(logits(&mut engine, QWEN, [128, 136]));
        (bits(&found), prefill.hits, activity(&device).hits)
    };
    let (expected, prefill_hits, _) = run(None);
    let (found, hits_on_loan, later_hits) = run(Some(64));
    assert!(found == expected);
    assert!(prefill_hits > 0 && hits_on_loan == 0 && later_hits > 0);
}

#[test]
fn any_division_of_the_misses_is_right() {
    let gpu = cpu();
    let run = |options: ExpertCacheOptions, fuse| {
        let device = || cached(&gpu, options.clone());
        check(GPT_OSS, [70, 80], device, |config| {
            config.fuse = Some(fuse);
            config.prefill_chunk = Some(64);
        })
    };
    assert_eq!(run(ExpertCacheOptions { bus_share: Some(1.0), ..options(0.4) }, true).helped, 0);
    // Then experts are uploaded one at a time, through two staging buffers.
    run(ExpertCacheOptions { staging_bytes: 0, ..options(0.4) }, true);
    run(options(0.4), false);
}

#[test]
fn a_second_gpu_serves_what_the_first_misses() {
    let first = || ExpertCacheOptions { bus_share: Some(0.0), ..options(0.3) };
    let alone = check(QWEN, [0, 60], || cached(&cpu(), first()), |_| {});
    for share in [0.5, 1.0] {
        let second =
            || cached(&cpu(), ExpertCacheOptions { held_elsewhere: 0.3, ..options(share) });
        let both = || ExpertCache::wrap(cpu(), second(), first()).unwrap();
        let together = check(QWEN, [0, 60], both, |_| {});
        assert_eq!(together.choices(), alone.choices());
        assert!(share == 1.0 || together.hit_rate() > alone.hit_rate() + 0.2, "{together:?}");
    }
}

/// A GPU that blocks in a write until the sender of `release` is dropped.
struct StuckGpu {
    inner: Arc<dyn Device>,
    stuck: Barrier,
    release: Mutex<Receiver<()>>,
}

impl Wrapper for StuckGpu {
    fn inner(&self) -> &dyn Device {
        &*self.inner
    }

    fn write(&self, _: &Buffer, _: usize, _: &[u8]) -> Result<()> {
        let release = self.release.lock().unwrap();
        self.stuck.wait();
        _ = release.recv_timeout(Duration::from_secs(20));
        Ok(())
    }

    fn wait(&self, waited: Duration) -> Result<()> {
        let timeout = |_| Error::Timeout { device: "the stuck card".into(), waited };
        self.release.try_lock().map(drop).map_err(timeout)
    }
}

#[test]
fn a_wait_keeps_its_deadline_while_another_thread_is_stuck_in_the_gpu() {
    let (release, receiver) = channel();
    let gpu = Arc::new(StuckGpu { inner: cpu(), stuck: Barrier::new(2), release: receiver.into() });
    let device = cached(&(gpu.clone() as _), options(0.5));
    std::thread::scope(|scope| {
        scope.spawn(|| device.write(&device.allocate(4)?, 0, &[0; 4]));
        gpu.stuck.wait();
        assert!(matches!(device.wait(Duration::ZERO), Err(Error::Timeout { .. })));
        drop(release);
    });
}

#[test]
fn the_gate_leaves_the_cache_as_it_was() {
    let run = |gate| {
        let device = cached(&cpu(), options(0.5));
        let verdicts = tempfile::tempdir().unwrap();
        let mut engine = engine(QWEN, &device, |config| {
            config.gate = Some(gate);
            config.cache_folder = Some(verdicts.path().into());
        });
        let found = bits(&logits(&mut engine, QWEN, [20, 40]));
        let done = activity(&device);
        (found, [done.hits, done.sent, done.helped, done.bus_bytes])
    };
    assert!(run(Gate::Refuse) == run(Gate::Open));
}

/// Were the cache left where graph mode took it, eager mode would run other experts on the CPU.
#[test]
fn parity_runs_both_modes_from_one_state() {
    let fallback = strata_backends::cpu::CpuOptions {
        isa: Some(strata_backends::cpu::Isa::Scalar),
        threads: Some(1),
    };
    let fallback = Arc::new(strata_backends::cpu::CpuDevice::new(fallback).unwrap());
    let device = ExpertCache::wrap(cpu(), fallback, options(0.3)).unwrap();
    let mut engine = engine(QWEN, &device, |_| {});
    let tokens = tokens_of(QWEN).0;
    let findings =
        parity::check_nodes(&mut engine, &tokens[..9], 12, Some(&tokens[..130])).unwrap();
    assert!(findings.mismatch.is_none() && findings.eager_equals_graph == Some(true));
}

#[test]
fn padding_rows_choose_no_experts_of_their_own() {
    // In a recurrent layer, each padding row differs from the one before.
    for model in [QWEN, "qwen35-moe", "flash-next"] {
        let activity_of = |chunk| {
            let device = cached(&cpu(), options(0.0));
            let mut engine = engine(model, &device, |config| config.prefill_chunk = Some(chunk));
            score(&mut engine, &tokens_of(model).0[..5], 0);
            activity(&device)
        };
        // There are fewer if the last two tokens choose alike, as the second then passes for padding.
        let [padded, unpadded] = [8, 1].map(|chunk| activity_of(chunk).choices());
        assert!((1..=unpadded).contains(&padded), "{model}: {padded} of {unpadded}");
    }
}

#[test]
fn a_streamed_chunk_sends_each_missing_expert_once() {
    let device = cached(&cpu(), options(0.5));
    let mut engine = engine(QWEN, &device, |_| {});
    score(&mut engine, &tokens_of(QWEN).0[..128], 0);
    let done = activity(&device);
    let all = Stacks::of(engine.graph()).bytes() as u64;
    assert_eq!((done.bus_bytes, done.helped), (all / 11 * 6, 0));
}

#[test]
fn decoding_prepares_nothing_on_the_gpu() {
    let (watched, gpu) = Watched::new(cpu()).share();
    let mut engine = engine(QWEN, &cached(&gpu, options(0.5)), |_| {});
    engine.prepare([Bucket::holding(1, 1, Output::Token)]).unwrap();
    let before = watched.preparations.load(Relaxed);
    logits(&mut engine, QWEN, [0, 20]);
    assert_eq!(watched.preparations.load(Relaxed), before);
}

fn first_steps(model: &str, profile: Option<&Path>) -> Result<Arc<dyn Device>, String> {
    let options = ExpertCacheOptions { profile: profile.map(Path::to_owned), ..options(0.3) };
    let device = ExpertCache::wrap(cpu(), cpu(), options).map_err(|error| error.to_string())?;
    let mut engine = engine(model, &device, |_| {});
    let scored = engine.score(&tokens_of(model).0[..128], 0, |_, _| {});
    scored.map_err(|error| error.to_string())?;
    if let Some(path) = profile {
        device.expert_cache().unwrap().save_profile(&path.with_extension("again")).unwrap();
    }
    Ok(device)
}

#[test]
fn a_profile_gives_a_warm_start_or_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hot experts");
    let cold = cached(&cpu(), options(0.3));
    let mut engine = engine(QWEN, &cold, |_| {});
    score(&mut engine, &tokens_of(QWEN).0[..128], 0);
    cold.expert_cache().unwrap().save_profile(&path).unwrap();
    let warm = first_steps(QWEN, Some(&path)).unwrap();
    assert!(activity(&warm).hits > activity(&cold).hits);
    assert!(path.with_extension("again").exists());

    let refusal = |model| first_steps(model, Some(&path)).err().unwrap();
    assert!(refusal(GPT_OSS).contains("is for other weights"));
    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(activity(&first_steps(QWEN, Some(&path)).unwrap()).hits, activity(&warm).hits);
    let damages = [
        (text.replacen("profile 1", "profile 2", 1), "is of version 2"),
        (text.replace('\n', " 1\n").replacen("1 1", "1", 1), "lacks its 11 counts"),
        (text.clone() + "f00d x", "line 8 is damaged"),
        (String::new(), "is not an expert profile"),
    ];
    for (damaged, words) in damages {
        std::fs::write(&path, damaged).unwrap();
        assert!(refusal(QWEN).contains(words), "{}", refusal(QWEN));
    }
}

#[test]
fn run_and_bench_say_what_the_cache_did() {
    let folder = tempfile::tempdir().unwrap();
    let profile = folder.path().join("hot");
    let cache = "--set runtime.expert_cache=50%";
    let line = format!("run {QWEN} --tokens-file qwen3-moe/tokens.txt --max-new 9 --ignore-eos");
    let run =
        format!("{line} --seed 0 --context 256 --draft none {cache} --save-expert-profile {{}}");
    let [first, second] = [0; 2].map(|_| json_of(&run, &[&profile]));
    assert_eq!(first["tokens"], second["tokens"]);
    let bench = json_of(&format!("bench {QWEN} -p 0 -n 8 -r 1 {cache}"), &[]);
    for done in [&first["decode_experts"], &bench["decode_experts"]] {
        let [hits, sent, helped] =
            ["hits", "over_bus", "on_cpu"].map(|x| done[x].as_f64().unwrap());
        // Eight steps, two layers, three choices.
        assert_eq!([hits + sent + helped, done["hit_rate"].as_f64().unwrap()], [48.0, hits / 48.0]);
        assert!(["gpu_s", "cpu_s", "idle_s"].iter().all(|time| done[time].as_f64() > Some(0.0)));
    }
    assert!(
        std::fs::read_to_string(&profile).unwrap().starts_with("strata-graph expert profile 1")
    );
    let words = stderr(&command(&run, &[&profile]).output().unwrap());
    assert!(words.contains("decode experts: ") && words.contains("% hits"), "{words}");
}

#[test]
fn a_missing_folder_for_a_profile_or_logits_is_refused_before_the_run() {
    for flag in ["--save-expert-profile", "--logits-out"] {
        let line = format!("run {QWEN} --tokens-file qwen3-moe/tokens.txt {flag} absent/file");
        let output = command(&line, &[]).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
        assert!(stderr(&output).contains("there is no folder absent"), "{}", stderr(&output));
    }
}
