//! The watchdog, on machines whose RAM is described by a folder.

use std::sync::Arc;

use strata_backends::system::SystemMemory;
use strata_core::DeviceKind::{Cpu, Discrete, Integrated};
use strata_core::{Device, DeviceKind, HostMemory, Tensor};
use strata_engine::expert_cache::{ExpertCache, ExpertCacheOptions};
use strata_engine::{ErrorKind, Request};

use crate::described_machine::FakeRoot;
use crate::sparse_files::{GIB, MIB};
use crate::support::*;
use crate::watched::Watched;

#[test]
fn the_watchdog_stops_loading_and_decoding_before_ram_runs_out() {
    let model = fixture("qwen3");
    let host = FakeRoot::new(32 * GIB, 30 * GIB);
    let start = || {
        let budget = host.plan(&model, vec![("cpu".into(), cpu())], "").unwrap();
        budget.engine(&checkpoint(&model)).unwrap()
    };
    let mut unloaded = start();
    let mut running = start();
    let mut tokens = running.generate(Request::new(vec![1, 2], 100), |_, _| {}).unwrap();
    tokens.next().unwrap().unwrap();
    host.set_ram(32 * GIB, 200 * MIB);
    std::thread::sleep(std::time::Duration::from_millis(60));
    let loading = unloaded.generate(Request::new(vec![1], 1), |_, _| {}).err();
    for error in [loading.unwrap(), tokens.find_map(Result::err).unwrap()] {
        assert_eq!(error.kind(), ErrorKind::Failed);
        assert!(error.to_string().contains("200 MiB are left"), "{error}");
        assert!(error.likely_cause().unwrap().contains("--ram"));
    }
    drop(tokens);
    host.set_ram(32 * GIB, GIB);
    assert_eq!(generate(&mut running, Request::new(vec![1, 2], 3)).0.len(), 3);
}

fn posing_as(kind: DeviceKind, device: Arc<dyn Device>) -> Arc<dyn Device> {
    let mut watched = Watched::new(device);
    watched.info.kind = kind;
    Arc::new(watched)
}

#[test]
fn the_watchdog_stops_before_a_buffer_that_would_take_ram_below_the_floor() {
    let model = fixture("qwen3");
    let start = |kind, keys, spare: u64| {
        let host = FakeRoot::new(32 * GIB, 30 * GIB);
        let keys = format!("context=131072 {keys}");
        let budget =
            host.plan(&model, vec![("card".into(), posing_as(kind, cpu()))], &keys).unwrap();
        host.set_ram(32 * GIB, (256 + spare) * MIB);
        let mut engine = budget.engine(&checkpoint(&model)).unwrap();
        let mut tokens = engine.generate(Request::new(vec![1], 1), |_, _| {})?;
        tokens.try_for_each(|token| token.map(drop))
    };
    // A layer's keys are 64 values of 2 bytes for each token.
    let stop = "263 MiB are left, the next buffer takes 16 MiB, and ram_floor is 256 MiB";
    let in_ram = [(Cpu, ""), (Integrated, ""), (Discrete, "kv_in_ram=2 reserved_tokens=131072")];
    for (kind, keys) in in_ram {
        let error = start(kind, keys, 7).unwrap_err();
        assert!(error.to_string().contains(stop), "{kind:?}: {error}");
        start(kind, keys, 128).unwrap();
    }
    start(Discrete, "", 0).unwrap();
}

/// Returns whether an expert cache loads a stack of 8 experts, where RAM has room for 3.
fn loads_experts(gpu: Arc<dyn Device>, pin: bool, share: f64) -> bool {
    let host = FakeRoot::new(32 * GIB, 259 * MIB);
    let watchdog = Some(SystemMemory::read(host.0.path()).watchdog(256 * MIB));
    let options = ExpertCacheOptions { pin, share, watchdog, ..ExpertCacheOptions::default() };
    let stack = Tensor::from_f32(&[8, 512, 512], vec![0.0; 8 << 18]).unwrap();
    match ExpertCache::wrap(gpu, cpu(), options).unwrap().load_weight(&stack) {
        Err(strata_core::Error::ShortOfRam { .. }) => false,
        loaded => loaded.map(|_| true).unwrap(),
    }
}

#[test]
fn the_watchdog_counts_the_cached_experts_of_an_integrated_gpu() {
    let loads = |kind, share| loads_experts(posing_as(kind, cpu()), false, share);
    assert!(!loads(Integrated, 0.5));
    assert!(loads(Integrated, 0.25) && loads(Discrete, 0.5));
}

#[test]
fn the_watchdog_counts_pinned_experts() {
    let Some(gpu) = open_or_skip("wgpu", "the_watchdog_counts_pinned_experts") else { return };
    let can_pin = gpu.bus().unwrap().can_pin();
    let loads = |pin| loads_experts(posing_as(Discrete, gpu.clone()), pin, 0.5);
    assert_eq!([loads(true), loads(false)], [!can_pin, true]);
}

#[test]
fn the_watchdog_counts_the_ngram_table_only_until_it_is_in_ram() {
    let folder = fixture("flash-next");
    let model = checkpoint(&folder);
    let starts = |spare: u64| {
        let host = FakeRoot::new(32 * GIB, 30 * GIB);
        let budget = host.plan(&folder, vec![("cpu".into(), cpu())], "ngram_table=ram").unwrap();
        host.set_ram(32 * GIB, (256 + spare) * MIB);
        budget.engine(&model).is_ok()
    };
    // The last is a second engine for the same model, as `run` makes for a long prompt.
    assert_eq!([0, 64, 0].map(starts), [false, true, true]);
}
