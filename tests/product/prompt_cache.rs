//! Conversations that leave the KV cache come back from RAM or from disk, and never wrong.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use strata_core::{DType, Device, Gate, Group};
use strata_engine::{Config, Error, Scheduler};
use strata_models::{Draft, Split};
use tempfile::tempdir;

use crate::faulty::{Fault, Faulty};
use crate::scheduler::{Answer, KINDS, answer, answer_checker, request, scheduler};
use crate::scheduler::{simulated_gpu, stress};
use crate::support::*;

const MIB: u64 = 1 << 20;
/// The tokens of a first turn's prompt. With its reply, they end within the third page.
const PROMPT: usize = 150;
const REPLY: usize = 5;
/// All of the first turn but its last token, which never ran.
const PARKED: usize = PROMPT + REPLY - 1;

fn tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(..300)).collect()
}

/// Runs a conversation's first turn, and returns the prompt of its second.
fn first_turn(scheduler: &mut Scheduler, seed: u64) -> Vec<u32> {
    let prompt = tokens(seed, PROMPT);
    let reply = answer(scheduler, request(&prompt, REPLY)).tokens;
    [prompt, reply, vec![7, 8, 9]].concat()
}

fn reused(answer: &Answer) -> usize {
    answer.summary().timings.reused_tokens
}

fn on_disk(folder: &Path) -> impl Fn(&mut Config) {
    |config| config.prompt_cache_dir = Some(folder.to_owned())
}

/// Returns the files of a prompt cache whose names contain `part`.
pub fn files(folder: &Path, part: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.join("strata-kv")).unwrap().map(Result::unwrap);
    let named = entries.filter(|entry| entry.file_name().to_str().unwrap().contains(part));
    named.map(|entry| entry.path()).collect()
}

/// Checks that a second turn gets the bits that it would have had if the first had stayed on the
/// device, both after an eviction and after a restart.
fn check_resumes(model: &str, device: &Arc<dyn Device>, adjust: impl Fn(&mut Config)) {
    let start = |tier: &dyn Fn(&mut Config)| {
        scheduler(model, device, |config| {
            adjust(config);
            tier(config);
        })
    };
    let mut resident = start(&|_| {});
    let prompt = first_turn(&mut resident, 1);
    let expected = answer(&mut resident, request(&prompt, 3));
    assert_eq!(reused(&expected), PARKED, "{model}");

    let mut evicted = start(&|config| config.cache_ram = Some(64 * MIB));
    first_turn(&mut evicted, 1);
    assert_eq!(evicted.counters().cache_ram_bytes, 0, "nothing has left the device yet");
    let filler = tokens(2, evicted.engine().context());
    answer(&mut evicted, request(&filler, 1));

    let folder = tempdir().unwrap();
    first_turn(&mut start(&on_disk(folder.path())), 1);
    for mut scheduler in [evicted, start(&on_disk(folder.path()))] {
        let found = answer(&mut scheduler, request(&prompt, 3));
        assert_eq!(scheduler.counters().restored_tokens, PARKED as u64, "{model}");
        assert_eq!(reused(&found), PARKED, "{model}");
        assert_eq!(bits(&found.logits), bits(&expected.logits), "{model}");
    }
}

#[test]
fn every_kind_of_state_resumes_with_the_same_bits() {
    for model in KINDS.into_iter().chain(["mistral"]) {
        let has_windows = scheduler(model, &cpu(), |_| {}).engine().layout().window_pool.is_some();
        assert_eq!(has_windows, ["gpt-oss", "mistral"].contains(&model));
        check_resumes(model, &simulated_gpu(), |_| {});
    }
    check_resumes("qwen3", &cpu(), |config| config.kv = DType::Int8);
}

#[test]
fn a_split_model_resumes_with_the_same_bits() {
    let device = Group::of(vec![cpu(), cpu()], Duration::from_secs(60)).unwrap();
    for split in [Split::Layer, Split::Tensor] {
        for model in ["gpt-oss", "flash-next"] {
            check_resumes(model, &device, |config| config.split = Some(split));
        }
    }
}

fn a_hybrid_resumes_with_the_same_bits(device: Arc<dyn Device>) {
    check_resumes("qwen35", &device, |config| {
        config.context = Some(192);
        config.prefill_chunk = Some(16);
        config.kv = DType::F16;
    });
}
on_backends!(a_hybrid_resumes_with_the_same_bits: cpu, wgpu);

#[test]
fn an_edited_turn_resumes_from_a_checkpoint_and_adds_only_its_own_blocks() {
    for model in KINDS {
        let folder = tempdir().unwrap();
        let start = || scheduler(model, &cpu(), on_disk(folder.path()));
        let mut prompt = first_turn(&mut start(), 1);
        prompt[PROMPT - 2] += 1;
        let found = answer(&mut start(), request(&prompt, 3));
        assert_eq!(reused(&found), 128, "{model}");
        answer_checker(model)(&prompt, &found);
        // Two whole pages that both share, and the last page of each.
        assert_eq!(files(folder.path(), "-page").len(), 4, "{model}");
    }
}

#[test]
fn a_bad_file_is_a_miss() {
    type Damage = fn(&mut Vec<u8>, Vec<u8>);
    let damages: [Damage; 5] = [
        |bytes, _| bytes[100] ^= 1,
        |bytes, _| bytes[11] += 1,
        |bytes, _| bytes.truncate(100),
        |bytes, _| bytes.push(0),
        |bytes, another| *bytes = another,
    ];
    let mut check = answer_checker("qwen35");
    // Without the last state, the checkpoint before it serves. Without a page, nothing does.
    let cases = [(PARKED, "state", 128), (64, "page", 0)].into_iter().cycle();
    for (damage, (end, pool, usable)) in damages.into_iter().zip(cases) {
        let folder = tempdir().unwrap();
        let start = || scheduler("qwen35", &cpu(), on_disk(folder.path()));
        let prompt = first_turn(&mut start(), 1);
        let is_hit = |path: &PathBuf| path.to_str().unwrap().contains(&format!("-{end}-"));
        let (hit, others): (Vec<_>, Vec<_>) =
            files(folder.path(), pool).into_iter().partition(is_hit);
        let mut bytes = fs::read(&hit[0]).unwrap();
        damage(&mut bytes, fs::read(&others[0]).unwrap());
        fs::write(&hit[0], &bytes).unwrap();

        let mut scheduler = start();
        let found = answer(&mut scheduler, request(&prompt, 3));
        assert_eq!((reused(&found), scheduler.counters().cache_read_errors), (usable, 1));
        check(&prompt, &found);
        assert_ne!(fs::read(&hit[0]).ok(), Some(bytes), "the bad file is gone");
    }
}

#[test]
fn other_weights_or_settings_are_a_miss() {
    let folder = tempdir().unwrap();
    let model = copy_of("qwen3");
    let prompt = tokens(1, PROMPT);
    let reused_with = |adjust: fn(&mut Config)| {
        let mut scheduler = scheduler(model.path().to_str().unwrap(), &cpu(), |config| {
            on_disk(folder.path())(config);
            adjust(config);
        });
        reused(&answer(&mut scheduler, request(&prompt, 1)))
    };
    assert_eq!(reused_with(|_| {}), 0);
    assert_eq!(reused_with(|config| config.sequences = 3), 128);
    assert_eq!(reused_with(|config| config.context = Some(512)), 128);
    assert_eq!(reused_with(|config| config.kv = DType::F16), 0);

    let config = model.path().join("config.json");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("1000000.0", "999.0")).unwrap();
    assert_eq!([reused_with(|_| {}), reused_with(|_| {})], [0, 128]);

    // One bit changes, in a file of the same length and, on Unix, the same time.
    let weights = model.path().join("model.safetensors");
    let modified = weights.metadata().unwrap().modified().unwrap();
    let mut bytes = fs::read(&weights).unwrap();
    let place = bytes.len() - 4;
    bytes[place] ^= 1;
    fs::write(&weights, bytes).unwrap();
    if cfg!(unix) {
        File::options().write(true).open(&weights).unwrap().set_modified(modified).unwrap();
    }
    assert_eq!(reused_with(|_| {}), 0);
}

#[test]
fn each_tier_keeps_the_latest_conversations_within_its_limit() {
    // A page of this model is 64 KiB in f32, so there is room for three conversations.
    let limit = 10 * 64 * 1024;
    let folder = tempdir().unwrap();
    let bytes_on_disk = || -> u64 {
        files(folder.path(), "").iter().map(|path| path.metadata().unwrap().len()).sum()
    };
    let start = |disk: u64, ram: u64| {
        scheduler("qwen3", &cpu(), |config| {
            on_disk(folder.path())(config);
            config.context = Some(192);
            config.cache_disk = Some(disk);
            config.cache_ram = Some(ram);
        })
    };
    for (disk, ram) in [(limit, 0), (0, limit)] {
        let mut scheduler = start(disk, ram);
        let prompts = Vec::from_iter((0..6).map(|seed| first_turn(&mut scheduler, seed)));
        let counters = scheduler.counters();
        assert!(counters.cache_ram_bytes <= ram && counters.cache_disk_bytes <= disk);
        assert!((limit / 2..=limit).contains(&bytes_on_disk()));
        assert_eq!(reused(&answer(&mut scheduler, request(&prompts[4], 1))), PARKED);
        assert_eq!(reused(&answer(&mut scheduler, request(&prompts[0], 1))), 0);
    }
    drop(start(limit / 4, 0));
    assert!((1..=limit / 4).contains(&bytes_on_disk()));
}

#[test]
fn mixed_requests_under_pressure_get_right_answers_from_both_tiers() {
    for model in KINDS {
        let folder = tempdir().unwrap();
        let is_windowed = model == "gpt-oss";
        let mut scheduler = scheduler(model, &simulated_gpu(), |config| {
            on_disk(folder.path())(config);
            config.cache_ram = Some(MIB / 4);
            config.cache_disk = Some(2 * MIB);
            config.context = Some(320);
            config.draft = Some(Draft::Auto);
            config.sequences = 3;
            config.checkpoints = Some(1);
            config.cache_tokens = Some(if is_windowed { 14 * 64 } else { 6 * 64 });
        });
        let totals = stress(model, &mut scheduler, 9, 60);
        assert!(totals.restored_tokens > 0, "{model}: {totals:?}");
        assert_eq!([totals.cache_read_errors, totals.cache_write_errors], [0; 2]);
    }
}

#[test]
fn a_prefix_that_led_to_a_nan_is_forgotten() {
    let folder = tempdir().unwrap();
    let device: Arc<dyn Device> = Arc::new(Faulty::new(Fault::GlitchesOnce));
    let mut scheduler = scheduler("qwen3", &device, |config| {
        on_disk(folder.path())(config);
        config.cache_ram = Some(MIB);
        config.gate = Some(Gate::Open);
    });
    let prompt = tokens(1, 70);
    answer(&mut scheduler, request(&prompt, 1));
    assert_eq!(files(folder.path(), "").len(), 2);
    let failed = answer(&mut scheduler, request(&prompt, 20));
    assert!(matches!(*failed.end.unwrap().unwrap_err(), Error::NonFinite { .. }));
    assert_eq!((files(folder.path(), "").len(), scheduler.counters().cache_ram_bytes), (0, 0));
}

#[cfg(unix)]
#[test]
fn a_disk_that_hangs_delays_only_the_request_that_needs_it() {
    use strata_engine::Event;

    let folder = tempdir().unwrap();
    let start = || {
        scheduler("qwen3", &cpu(), |config| {
            on_disk(folder.path())(config);
            config.sequences = 2;
        })
    };
    let prompt = first_turn(&mut start(), 1);
    let mut scheduler = start();
    // Opening a pipe waits for its other end, and all later reads and writes wait behind that.
    let pipe = files(folder.path(), "-128-").remove(0);
    fs::remove_file(&pipe).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    scheduler.submit(request(&prompt, 3), None).unwrap();
    for seed in 2..5 {
        let id = scheduler.submit(request(&tokens(seed, 100), 9), None).unwrap();
        let mut events = (0..100).flat_map(|_| scheduler.step());
        assert!(events.any(|(own, event)| own == id && matches!(event, Event::Finished(_))));
    }
    assert!(scheduler.counters().waiting == 1 && scheduler.counters().cache_pending > 0);

    let _both_ends = File::options().read(true).write(true).open(&pipe).unwrap();
    let found = crate::scheduler::drain(&mut scheduler).remove(0);
    assert_eq!(reused(&found), 64);
    answer_checker("qwen3")(&prompt, &found);
}

#[test]
fn a_folder_that_cannot_be_used_is_refused_at_the_start() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let engine = engine("qwen3", &cpu(), on_disk(file.path()));
    let error = Scheduler::new(engine).err().unwrap().to_string();
    assert!(error.contains("prompt cache") && error.contains(file.path().to_str().unwrap()));
}

#[test]
fn the_plan_counts_a_servers_prompt_cache() {
    let planned = |flags: &str| {
        let plan = json_of(&format!("plan qwen3 --context 65536 {flags}"), &[]);
        let ram = &plan["ram"];
        let total = ram["total_bytes"].as_u64().unwrap();
        let own = ram["bytes"]["prompt_cache"].as_u64().unwrap();
        (own, total - own)
    };
    assert_eq!(planned("").0, 0);
    assert_eq!(planned("--sequences 1 --cache-ram 0").0, 0);
    assert_eq!(planned("--cache-ram 3MiB").0, 3 * MIB);
    let (own, others) = planned("--sequences 1 --ram 512MiB");
    assert_eq!(own, (512 * MIB - others) / 4);
}
