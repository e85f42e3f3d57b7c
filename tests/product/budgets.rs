//! Engines that the planner starts: they compute the model, within the bytes that were planned.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use strata_backends::cpu::{CpuDevice, CpuOptions};
use strata_core::task::Task;
use strata_core::{
    Device, DeviceInfo, DeviceKind, Group, Kernel, Kernels, Knob, Launch, Recording, Result, Spec,
    Tensor,
};
use strata_engine::Request;
use strata_engine::calibrate::{TrialVerdict, calibrate};
use strata_graph::{Draft, Settings, Setup};

use crate::support::*;
use crate::watched::Watched;

pub fn setup(model: &str, device: &Arc<dyn Device>, keys: &str) -> Setup {
    let mut settings = Settings::for_model(fixture(model)).unwrap();
    keys.split_whitespace().for_each(|key| settings.set(key).unwrap());
    Setup::on(&settings, device).unwrap()
}

#[test]
fn every_way_to_fit_gives_the_logits_of_transformers() {
    for (model, keys, choice) in [
        ("qwen3", "layers=1", "layers"),
        ("qwen3", "kv_in_ram=1", "kv_in_ram"),
        ("qwen3", "vram=500KiB reserve=0 kv=f16", "kv_in_ram"),
        ("qwen3-moe", "expert_cache=50%", "experts"),
        ("qwen3-moe", "expert_cache=50% layers=1 kv_in_ram=1", "experts"),
    ] {
        let keys = format!("context=1024 prefill_chunk=16 {keys}");
        let setup = setup(model, &Watched::new(cpu()).share().1, &keys);
        let budget = setup.budget().unwrap();
        let (tokens, logits) = expected(model);
        assert!(budget.choice(choice).is_some(), "{keys}: {:?}", budget.choices);
        let mut engine = budget.engine(&setup.checkpoint).unwrap();
        assert_close(&score(&mut engine, &tokens[..40], 0), &logits[..40], &keys);
    }
}

#[test]
fn the_budget_is_what_a_long_prompt_allocates() {
    for keys in ["", "layers=1", "kv_in_ram=2"] {
        let (watched, device) = Watched::new(cpu()).share();
        let keys = format!("context=256 prefill_chunk=64 draft=none {keys}");
        let setup = setup("llama3/model-q8_0.gguf", &device, &keys);
        let budget = setup.budget().unwrap();
        assert_eq!(watched.preparations.load(Relaxed), 0);
        generate(&mut budget.engine(&setup.checkpoint).unwrap(), Request::new(vec![1; 64], 2));
        assert_eq!(watched.allocated.load(Relaxed) as u64, budget.devices[0].total(), "{keys}");
    }
}

#[test]
fn drafts_are_on_by_default_unless_the_model_would_have_to_give_way() {
    let budget = |model, keys: &str| {
        let keys = format!("context=256 reserve=0 {keys}");
        setup(model, &Watched::new(cpu()).share().1, &keys).budget().unwrap()
    };
    assert_eq!(budget("qwen3", "").config().draft, Some(Draft::Suffix));
    for (source, chosen) in
        [("auto", Some(Draft::Auto)), ("suffix", Some(Draft::Suffix)), ("none", None)]
    {
        let exact = budget("flash-next", &format!("draft={source}")).devices[0].total();
        let default = budget("flash-next", &format!("vram={exact}B"));
        assert_eq!((default.config().draft, default.devices[0].total()), (chosen, exact));
    }
}

#[test]
fn prompts_of_many_lengths_do_not_add_up_in_memory() {
    let keys = "context=1024 prefill_chunk=768 vram=1GiB";
    let setup = setup("qwen3", &Watched::new(cpu()).share().1, keys);
    let mut engine = setup.budget().unwrap().engine(&setup.checkpoint).unwrap();
    let mut memory_after = |len| {
        generate(&mut engine, Request::new(vec![1; len], 2));
        engine.memory().unwrap().total()
    };
    let first = memory_after(768);
    assert!([640, 512, 384, 256].into_iter().all(|len| memory_after(len) < first));
    assert_eq!(memory_after(768), first);
}

fn a_device_tells_its_memory_and_what_a_weight_will_take(device: Arc<dyn Device>) {
    if cfg!(target_os = "linux") {
        let total = device.info().memory.unwrap();
        let free = device.memory_info().free.unwrap();
        assert!((1..=total).contains(&free), "{free} of {total}");
    }
    let weight = Tensor::from_f32(&[3, 40], vec![0.0; 120]).unwrap();
    let foreseen = device.kernels().unwrap().weight_bytes(weight.spec()).unwrap();
    assert_eq!(foreseen, device.load_weight(&weight).unwrap().bytes);
}
on_backends!(a_device_tells_its_memory_and_what_a_weight_will_take: cpu, wgpu);

/// Calibration sets a knob back after each value that loses.
fn a_knob_offers_the_same_choices_wherever_it_stands(device: Arc<dyn Device>) {
    let kernels = device.kernels().unwrap();
    let choices = || Vec::from_iter(kernels.knobs().into_iter().map(|knob| knob.choices));
    let at_first = choices();
    assert!(!at_first.is_empty());
    for knob in kernels.knobs() {
        for value in knob.choices.into_iter().chain([knob.value]) {
            kernels.set_knob(knob.name, value).unwrap();
            assert_eq!(choices(), at_first, "{}={value}", knob.name);
        }
    }
}

#[test]
fn the_cpu_can_go_back_to_an_unusual_number_of_threads() {
    let threads = Some(std::thread::available_parallelism().unwrap().get() + 1);
    let options = CpuOptions { threads, ..CpuOptions::default() };
    a_knob_offers_the_same_choices_wherever_it_stands(Arc::new(CpuDevice::new(options).unwrap()));
}

#[cfg(feature = "wgpu")]
#[test]
fn wgpu_can_go_back_to_its_own_tuning() {
    // Not the one that other tests share.
    let device = needed("wgpu", "knobs", strata_backends::open(strata_backends::Backend::Wgpu));
    device.into_iter().for_each(a_knob_offers_the_same_choices_wherever_it_stands);
}

/// Its knob makes it slow (2), faster (1), or faster still by doing nothing (0).
struct Paced {
    cpu: Arc<dyn Device>,
    info: DeviceInfo,
    pace: AtomicUsize,
}

impl Paced {
    fn open(driver: &str) -> (Arc<Self>, Arc<dyn Device>) {
        let cpu = cpu();
        let info =
            DeviceInfo { kind: DeviceKind::Discrete, driver: driver.into(), ..cpu.info().clone() };
        let paced = Arc::new(Self { cpu, info, pace: 2.into() });
        (paced.clone(), paced)
    }

    fn pace(&self) -> usize {
        self.pace.load(Relaxed)
    }
}

impl strata_core::wrapper::Wrapper for Paced {
    fn inner(&self) -> &dyn Device {
        &*self.cpu
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(self)
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let named = |x: Kernel| Kernel { name: format!("{} pace={}", x.name, self.pace()), ..x };
        Ok(self.cpu.compile(task, choice)?.map(named))
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        if self.pace() == 0 { Ok(()) } else { self.cpu.launch(launch) }
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        std::thread::sleep(Duration::from_millis([5, 10, 100][self.pace()]));
        if self.pace() == 0 { Ok(()) } else { self.cpu.replay(recording) }
    }
}

impl Kernels for Paced {
    fn weight_bytes(&self, weight: &Spec) -> Result<usize> {
        Ok(weight.bytes())
    }

    fn scratch(&self, _: &Task) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    fn knobs(&self) -> Vec<Knob> {
        vec![Knob {
            name: "pace",
            value: self.pace(),
            choices: vec![0, 1, 2],
            is_for_prefill: false,
        }]
    }

    fn set_knob(&self, knob: &str, value: usize) -> Result<()> {
        Knob::check(&self.knobs(), knob, value).map(|()| self.pace.store(value, Relaxed))
    }
}

#[test]
fn a_chunk_is_calibrated_only_where_it_speaks_for_every_model() {
    let folder = tempfile::tempdir().unwrap();
    for (context, expected) in [(256, &[][..]), (700, &[256.0]), (1024, &[1024.0, 256.0])] {
        let Setup { checkpoint, mut config, machine } =
            setup("qwen3", &cpu(), &format!("context={context}"));
        config.cache_folder = Some(folder.path().into());
        let report = calibrate(&checkpoint, &machine, &config, Duration::ZERO, |_, _| {}).unwrap();
        let tried = report.trials.iter().filter(|trial| trial.key == "prefill_chunk");
        assert_eq!(Vec::from_iter(tried.map(|trial| trial.to)), expected, "{context}");
    }
}

#[test]
fn a_busy_machine_calibrates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let Setup { checkpoint, mut config, machine } = setup("qwen3", &cpu(), "context=700");
    config.cache_folder = Some(folder.path().into());
    let is_done = AtomicBool::new(false);
    let report = std::thread::scope(|scope| {
        for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let report = calibrate(&checkpoint, &machine, &config, Duration::MAX, |_, _| {});
        is_done.store(true, Relaxed);
        report.unwrap()
    });
    assert!(!report.trials.is_empty());
    assert!(report.trials.iter().all(|trial| trial.verdict == TrialVerdict::Busy), "{report:?}");
    assert_eq!(report.saved, None);
}

#[test]
fn calibrated_threads_hold_for_their_own_model_alone() {
    let folder = tempfile::tempdir().unwrap();
    let start = |model| {
        let options = CpuOptions { threads: Some(2), ..CpuOptions::default() };
        let cpu = Arc::new(CpuDevice::new(options).unwrap());
        let mut setup = setup(model, &(cpu.clone() as _), "context=64");
        setup.config.cache_folder = Some(folder.path().into());
        (cpu, setup)
    };
    let Setup { checkpoint, config, machine } = start("qwen3").1;
    let file = calibrate(&checkpoint, &machine, &config, Duration::ZERO, |_, _| {}).unwrap().file;
    let (cpu, _) = start("qwen3");
    let other = cpu.knobs()[0].choices.iter().copied().find(|&threads| threads != 2).unwrap();
    let sizes = Vec::from_iter(checkpoint.tensors().map(|(_, tensor)| tensor.spec().bytes()));
    let key = format!("{} tensors, {} bytes", sizes.len(), sizes.iter().sum::<usize>());
    let saved = serde_json::json!({"version": 1, "threads_by_model": {key: other}});
    std::fs::write(file, saved.to_string()).unwrap();
    for (model, threads) in [("qwen3", other), ("qwen3-moe", 2)] {
        let (cpu, setup) = start(model);
        setup.budget().unwrap();
        assert_eq!(cpu.knobs()[0].value, threads, "{model}");
    }
}

#[test]
fn calibration_keeps_what_is_faster_and_right_for_that_driver_alone() {
    let folder = tempfile::tempdir().unwrap();
    let start = |driver, keys: &str| {
        let (paced, device) = Paced::open(driver);
        let mut setup = setup("qwen3", &device, &format!("context=64 prefill_chunk=16 {keys}"));
        setup.config.cache_folder = Some(folder.path().into());
        (paced, setup)
    };
    let run = |seconds| {
        let Setup { checkpoint, config, machine } = start("1.0", "").1;
        calibrate(&checkpoint, &machine, &config, Duration::from_secs(seconds), |_, _| {}).unwrap()
    };
    assert!(run(0).trials.iter().all(|trial| trial.verdict == TrialVerdict::OutOfTime));
    let mut several = setup("qwen3", &cpu(), "context=16 sequences=4");
    several.config.cache_folder = Some(folder.path().join("several"));
    let Setup { checkpoint, config, machine } = several;
    calibrate(&checkpoint, &machine, &config, Duration::ZERO, |_, _| {}).unwrap();
    let report = run(600);
    let verdicts = Vec::from_iter(report.trials.iter().map(|trial| &trial.verdict));
    assert!(
        matches!(verdicts[..], [TrialVerdict::Rejected(why), TrialVerdict::Kept { .. }] if why.contains("is wrong")),
        "{verdicts:?}"
    );

    let later = |driver, keys| {
        let (paced, setup) = start(driver, keys);
        let said =
            setup.budget().unwrap().choice("calibration").map(|x| x.reason.contains("pace=1"));
        (paced.pace(), said)
    };
    assert_eq!(later("1.0", ""), (1, Some(true)));
    for (driver, keys) in [("1.1", ""), ("1.0", "calibration=false"), ("1.0", "tuning=pace=2")] {
        assert_eq!(later(driver, keys), (2, None), "{driver} {keys}");
    }
    let saved = std::fs::read_to_string(&report.file).unwrap();

    let named = Arc::new(CpuDevice::new(CpuOptions::default()).unwrap());
    let half = named.knobs()[0].choices[0];
    std::fs::write(
        &report.file,
        saved.replace("\"threads\": null", &format!("\"threads\": {half}")),
    )
    .unwrap();
    let both = Group::of(vec![Paced::open("1.0").1, named.clone()], Duration::from_secs(60));
    let mut split = setup("qwen3", &both.unwrap(), "context=64");
    split.config.cache_folder = Some(folder.path().into());
    split.budget().unwrap();
    assert_eq!(named.knobs()[0].value, half);

    let spoiled = [("\"version\": 1", "\"version\": 2"), ("\"pace\": 1", "\"pace\": 7"), ("}", "")];
    for (right, wrong) in spoiled {
        std::fs::write(&report.file, saved.replace(right, wrong)).unwrap();
        assert_eq!(later("1.0", ""), (2, None), "{wrong}");
    }
}
