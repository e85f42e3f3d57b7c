//! The planner, on described machines and with models in sparse files.

use std::fs;

use strata_backends::system::{SystemMemory, read_ram};
use strata_core::{DType, DeviceKind, Ram};
use strata_engine::planner::{Budget, Severity};
use strata_engine::{ErrorKind, Result};
use tempfile::TempDir;

use crate::described_machine::*;
use crate::sparse_files::*;
use crate::support::*;

fn value<'a>(budget: &'a Budget, key: &str) -> &'a str {
    budget.choice(key).map_or("", |choice| &choice.value)
}

#[track_caller]
fn assert_refused(plan: Result<Budget>, words: &[&str]) -> String {
    let error = plan.err().expect("it should be refused");
    assert_eq!(error.kind(), ErrorKind::Input);
    words.iter().for_each(|word| assert!(error.to_string().contains(word), "{error}"));
    error.to_string()
}

#[test]
fn a_dense_model_is_offloaded_step_by_step() {
    let model = sparse_file_model(false);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let plan = |gib, keys| host.plan(model.path(), idle_gpu("card", gib), keys).unwrap();

    let whole = plan(24, "");
    let weights = LAYERS * LAYER_BYTES
        + 2 * VOCABULARY * HIDDEN_SIZE * 2
        + (2 * LAYERS + 1) * HIDDEN_SIZE * 4;
    assert_eq!(whole.devices[0].part("weights"), weights);
    assert_eq!(whole.devices[0].part("KV"), 8192 * KV_BYTES);
    assert!(whole.choices.iter().all(|choice| choice.severity == Severity::Usual));

    // 13.1 GiB of weights, with 3 GiB of KV and then 8.
    assert_eq!(plan(16, "context=98304").config().kv, DType::Int8);
    let long = plan(16, "context=262144");
    assert_eq!((value(&long, "kv"), value(&long, "kv_in_ram")), ("int8", "6"));
    // RAM also has room to resize the keys of one layer.
    assert_eq!(long.ram.part("KV"), 262_144 * KV_BYTES * 36 / 64 * 13 / 16);
    let on_cpu = host.plan(model.path(), idle_gpu("DirectX", 16), "context=262144").unwrap();
    assert!(on_cpu.choice("kv_in_ram").unwrap().reason.contains("attend on the CPU"));
    assert_eq!(on_cpu.ram.part("KV"), 262_144 * KV_BYTES * 36 / 64 / 2);
    assert_eq!(long.choice("kv_in_ram").unwrap().severity, Severity::Costly);
    assert_eq!(plan(16, "context=262144 kv=f16").config().kv, DType::F16);

    let small = plan(8, "");
    assert_eq!((value(&small, "layers"), value(&small, "kv")), ("4", "f16"));
    assert_eq!(small.ram.part("weights") / LAYER_BYTES, 4);
    assert_eq!(value(&plan(24, "vram=8GiB"), "layers"), "4");
    assert_eq!(value(&plan(8, "layers=2"), "layers"), "2");
    let unused = plan(24, "bus_share=0.5 shares=1,2");
    assert_eq!([value(&unused, "bus_share"), value(&unused, "shares")], ["unused"; 2]);
}

#[test]
fn weights_that_are_converted_in_ram_are_counted_there() {
    let model = sparse_file_gpt_oss();
    let plan =
        |ram, devices, keys| FakeRoot::new(64 * GIB, ram * GIB).plan(model.path(), devices, keys);
    let cpus = |count| Vec::from_iter((0..count).map(|index| (format!("cpu:{index}"), cpu())));
    for devices in [cpus(1), idle_gpu("card", 8)] {
        for keys in ["", "experts=disk"] {
            assert_eq!(plan(60, devices.clone(), keys).unwrap().ram.part("experts"), 12 * GIB);
            assert_refused(
                plan(10, devices.clone(), keys),
                &["of RAM", "experts 12.0 GiB", "GGUF"],
            );
        }
    }
    // A GPU that has room for the experts leaves no copy on the host.
    assert_eq!(plan(10, idle_gpu("card", 24), "").unwrap().ram.part("experts"), 0);

    // A tensor split gathers each device's columns of the down projections.
    let dense = sparse_file_model(false);
    let keys = "split=tensor cpu_weights=disk";
    let split = FakeRoot::new(64 * GIB, 60 * GIB).plan(dense.path(), cpus(2), keys).unwrap();
    assert_eq!(split.ram.part("weights") / GIB, LAYERS * MLP_BYTES / 3 / GIB);
}

#[test]
fn experts_get_all_that_is_left_and_stay_on_disk_when_ram_is_short() {
    let model = sparse_file_model(true);
    let plan = |ram, keys| {
        FakeRoot::new(64 * GIB, ram * GIB).plan(model.path(), idle_gpu("card", 8), keys)
    };
    let with_much_ram = plan(60, "").unwrap();
    let gpu = &with_much_ram.devices[0];
    let one_more = LAYERS * MLP_BYTES / 32;
    assert!(gpu.total() + gpu.reserve + one_more > 8 * GIB, "{gpu}");
    assert_eq!(
        (value(&with_much_ram, "experts"), with_much_ram.ram.part("experts")),
        ("ram", 12 * GIB)
    );
    for short in [plan(10, "").unwrap(), plan(60, "ram=10GiB").unwrap()] {
        assert_eq!((value(&short, "experts"), short.ram.part("experts")), ("disk", 0));
    }
    assert_eq!(plan(60, "expert_cache=25%").unwrap().devices[0].part("expert cache"), 3 * GIB);
    assert_eq!(
        plan(60, "expert_cache=1.5GiB").unwrap().devices[0].part("expert cache"),
        3 * GIB / 2
    );
    assert_refused(
        plan(60, "expert_cache=75%"),
        &["expert cache 9.0 GiB", "8.0 GiB", "`expert_cache`"],
    );
    for all in ["expert_cache=100%", "expert_cache=20GiB"] {
        assert_refused(plan(60, all), &["experts 12.0 GiB", "`expert_cache`"]);
    }
    assert_refused(plan(10, "experts=ram"), &["of RAM", "experts 12.0 GiB", "`experts`"]);
}

#[test]
fn beside_an_expert_cache_a_long_context_costs_nothing_until_it_is_used() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    for sequences in [1, 4] {
        let plan = |keys| {
            host.plan_with(model.path(), idle_gpu("card", 12), Vec::new(), keys, sequences).unwrap()
        };
        let short = plan("context=8192 cache_tokens=8192");
        let default = plan("");
        // The model's own context would take 32 GiB.
        assert!((131_072..=262_144).contains(&default.config().context.unwrap()));
        assert_eq!(value(&default, "reserved_tokens"), "8192");
        for key in ["kv", "kv_in_ram", "prefill_chunk", "experts", "draft"] {
            assert_eq!(value(&default, key), value(&short, key), "{key}");
        }
        let [short, default] = [short, default].map(|x| x.devices[0].part("expert cache"));
        assert!(default + LAYERS * MLP_BYTES / 32 >= short, "{default} of {short}");
    }
}

#[test]
fn the_plan_shows_no_expert_cache_that_is_larger_than_the_experts() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    // The 13.1 GiB of weights fit beside 8,192 tokens, but not beside these 8 GiB of KV.
    let budget = host.plan(model.path(), idle_gpu("card", 18), "context=262144 kv=f16").unwrap();
    assert_eq!(budget.devices[0].part("expert cache"), LAYERS * MLP_BYTES);
    assert!(budget.choice("expert_cache").unwrap().reason.contains("beside the KV cache"));
}

#[test]
fn a_chunk_that_is_set_borrows_nothing_before_layers_go_to_the_cpu() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let mut offloads = Vec::new();
    for mib in (2048..4096).step_by(128) {
        let is_offloaded = |keys| {
            let keys = format!("context=8192 prefill_chunk=8192 vram={mib}MiB {keys}");
            let plan = host.plan(model.path(), idle_gpu("card", 8), &keys);
            plan.ok().is_none_or(|budget| budget.choice("layers").is_some())
        };
        let [default, unlent, lent] =
            ["", "reserved_chunk=8192", "reserved_chunk=1024"].map(is_offloaded);
        assert_eq!(default, unlent && lent, "in {mib} MiB");
        offloads.push([unlent, lent]);
    }
    assert!(offloads.contains(&[false, true]), "no size has room only without a loan");
}

#[test]
fn a_refusal_names_a_ram_floor_that_leaves_no_room() {
    let host = FakeRoot::new(32 * GIB, 30 * GIB);
    let plan = host.plan(&fixture("qwen3"), vec![("cpu".into(), cpu())], "ram_floor=30GiB");
    assert_refused(plan, &["leave `ram_floor` to the planner"]);
}

#[test]
fn the_plan_names_no_depth_for_layers_that_always_attend_on_the_cpu() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let keys = "context=65536 kv_in_ram=2";
    let budget = host.plan(model.path(), idle_gpu("DirectX", 12), keys).unwrap();
    let reason = &budget.choice("kv_in_ram").unwrap().reason;
    assert!(reason.contains("attend on the CPU") && !reason.contains("past "), "{reason}");
}

#[test]
fn sparse_kv_goes_to_ram_before_the_chunk_is_shortened() {
    let model = sparse_file_flash_next();
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let plan = |mib: u64, keys| {
        let keys = format!("context=262144 draft=none vram={mib}MiB {keys}");
        let budget = host.plan(model.path(), idle_gpu("card", 1), &keys).unwrap();
        ["prefill_chunk", "kv_in_ram"].map(|key| value(&budget, key).to_owned())
    };
    let sizes = Vec::from_iter((150..560).step_by(4));
    let enough = sizes.partition_point(|&mib| plan(mib, "kv_in_ram=0")[0] != "8192");
    assert_eq!(plan(sizes[enough], ""), ["8192", ""]);
    assert_eq!(plan(sizes[enough - 1], ""), ["8192", "1"]);
}

#[test]
fn what_is_set_is_refused_rather_than_shrunk_and_the_suggestion_works() {
    let model = sparse_file_model(false);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let plan = |keys: &str| host.plan(model.path(), idle_gpu("card", 24), keys);
    let after =
        |text: &str, flag| text.split_once(flag).unwrap().1.split(',').next().unwrap().to_owned();

    let pinned = "layers=8 kv=f16 kv_in_ram=0";
    let refusal =
        assert_refused(plan(&format!("{pinned} context=262144 vram=16GiB")), &["KV 8.0 GiB"]);
    let context = after(&refusal, "--context ");
    let vram = after(&refusal, "or --vram ");
    plan(&format!("{pinned} context={context} vram=16GiB")).unwrap();
    plan(&format!("{pinned} context=262144 vram={vram}")).unwrap();

    let refusal =
        assert_refused(plan("vram=4GiB ram=4GiB"), &["on card", "of RAM", "cpu_weights=disk"]);
    plan(&format!("vram=4GiB ram={}", after(&refusal, "--ram "))).unwrap();
    plan("vram=4GiB ram=4GiB cpu_weights=disk").unwrap();
    assert_refused(plan("kv_in_ram=9"), &["8 layers have KV"]);
}

#[test]
fn more_gpus_are_used_only_when_one_is_too_small() {
    let model = sparse_file_model(false);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let plan =
        |gib| host.plan_with(model.path(), idle_gpu("a", gib), idle_gpu("b", 8), "", 1).unwrap();
    assert_eq!(plan(24).devices.len(), 1);
    assert_eq!((value(&plan(12), "split"), value(&plan(12), "layers")), ("layer", "5,3"));

    let twice = [idle_gpu("a", 24), idle_gpu("a", 24)].concat();
    let shards = host.plan(model.path(), twice, "split=tensor").unwrap();
    assert_eq!(Vec::from_iter(shards.devices.iter().map(|x| x.limit)), [Some(12 * GIB); 2]);
    let uneven =
        host.plan(model.path(), [idle_gpu("a", 24), idle_gpu("b", 12)].concat(), "split=tensor");
    assert_eq!(value(&uneven.unwrap(), "shares"), "4,2");
    let both = [idle_gpu("a", 24), idle_gpu("b", 24)].concat();
    let overruled = host.plan(model.path(), both, "shares=3,1 layers=2,6").unwrap();
    assert_eq!(value(&overruled, "shares"), "unused");
    let small = [idle_gpu("a", 8), idle_gpu("b", 8)].concat();
    let keys = "shares=1,1 context=262144 kv=f16";
    assert_refused(host.plan(model.path(), small, keys), &["the model needs", "leave `shares`"]);

    let model = sparse_file_model(true);
    let expert_split = host
        .plan(model.path(), [idle_gpu("a", 6), idle_gpu("b", 6)].concat(), "split=experts")
        .unwrap();
    assert_eq!(
        (expert_split.devices[1].part("weights"), expert_split.ram.part("experts")),
        (0, 12 * GIB)
    );
    assert!(
        expert_split.devices[1].part("expert cache") > expert_split.devices[0].part("expert cache")
    );
}

#[test]
fn several_sequences_get_as_large_a_kv_cache_as_fits() {
    let model = sparse_file_model(false);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let budget = host.plan_with(model.path(), idle_gpu("card", 20), Vec::new(), "", 16).unwrap();
    assert_eq!((budget.config().context, value(&budget, "kv")), (Some(32_768), "f16"));
    let gpu = &budget.devices[0];
    assert!((19 * GIB..=20 * GIB).contains(&(gpu.total() + gpu.reserve)), "{gpu}");
}

#[test]
fn a_gpu_that_does_not_tell_its_free_memory_still_gets_an_expert_cache() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    let plan =
        |free| host.plan(model.path(), gpu("A770", DeviceKind::Discrete, Some(12 * GIB), free), "");
    let untold = plan(None).unwrap();
    let told = plan(Some(5 * GIB)).unwrap();
    assert!(untold.devices[0].basis.contains("does not tell what is free"));
    assert!(untold.devices[0].part("expert cache") > 6 * GIB && untold.devices[0].reserve > GIB);
    assert!(told.devices[0].basis.starts_with("free") && told.devices[0].total() < 5 * GIB);
}

#[test]
fn the_ttm_page_pool_counts_where_it_can_be_read_and_is_named_where_not() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(32 * GIB, 10 * GIB);
    let plan =
        || host.plan(model.path(), gpu("iGPU", DeviceKind::Integrated, None, None), "").unwrap();
    host.write("sys/module/ttm/parameters/page_pool_size", 16 * GIB / 4096);
    let hidden = plan();
    assert!(hidden.remark.as_ref().unwrap().contains("up to 16.0 GiB"));
    assert_eq!(value(&hidden, "experts"), "disk");
    assert_eq!(hidden.ram.part("shared with the GPU"), hidden.devices[0].total());

    let pool = "\t --- 0--- --- 1---\nwc\t:       12        0\n\ntotal\t:  3932160 of  4194304";
    host.write("sys/kernel/debug/ttm/page_pool", pool);
    let counted = plan();
    assert!(
        counted.ram.basis.contains("15.0 GiB in the TTM page pool") && counted.remark.is_none()
    );
    assert_eq!(counted.devices[0].part("experts"), 12 * GIB);
}

#[test]
fn an_apu_has_the_memory_that_its_firmware_set_aside() {
    let model = sparse_file_model(false);
    let host = FakeRoot::new(8 * GIB, 6 * GIB);
    let plan = || host.plan(model.path(), gpu("AMD 8060S", DeviceKind::Integrated, None, None), "");
    assert_refused(plan(), &["of RAM"]);
    for (file, gib) in [("vram_total", 24), ("vram_used", 1), ("gtt_total", 4), ("gtt_used", 0)] {
        host.write(&format!("sys/class/drm/card1/device/mem_info_{file}"), gib * GIB);
    }
    let budget = plan().unwrap();
    assert_eq!(
        (budget.devices[0].limit, budget.ram.part("shared with the GPU")),
        (Some(27 * GIB), 0)
    );
}

#[test]
fn xe_mirrors_only_what_peers_read() {
    let model = sparse_file_model(false);
    let host = FakeRoot::new(8 * GIB, 6 * GIB);
    let mirror = |keys, count| {
        let gpus = (0..count).flat_map(|index| idle_gpu(&format!("Arc {index}"), 16));
        let budget = host.plan(model.path(), gpus.collect(), keys).unwrap();
        // The weights are twice the size of RAM, and none of them is left to the CPU.
        assert_eq!(budget.ram.part("weights"), 0);
        let scratch: u64 = budget.devices.iter().map(|gpu| gpu.part("scratch")).sum();
        (budget.ram.part("xe's mirror"), scratch)
    };
    for (gpu, slot) in [("card0", "00:02"), ("card1", "03:00"), ("card1-DP-1", "03:00")] {
        host.add_gpu(gpu, "xe", slot);
    }
    assert_eq!(mirror("peer_copies=true", 2).0, 0);
    host.add_gpu("card2", "xe", "04:00");
    assert_eq!([mirror("", 2).0, mirror("peer_copies=true", 1).0], [0, 0]);
    let (mirrored, scratch) = mirror("peer_copies=true", 2);
    assert!(mirrored > 0 && mirrored == scratch);
}

#[test]
fn i915_is_believed_only_by_a_process_that_may_monitor_it() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(64 * GIB, 60 * GIB);
    host.add_gpu("card1", "i915", "03:00");
    let reserve = |capabilities: &str| {
        host.write("proc/self/status", format!("CapEff:\t{capabilities}"));
        host.plan(model.path(), idle_gpu("Arc A770", 16), "").unwrap().devices[0].reserve
    };
    assert_eq!(["0000000000000000", "0000004000000000"].map(reserve), [2 * GIB, GIB / 2]);
}

#[test]
fn level_zero_on_an_integrated_gpu_gets_the_ttm_page_pool_too() {
    let model = sparse_file_model(true);
    let host = FakeRoot::new(32 * GIB, 10 * GIB);
    host.write("sys/kernel/debug/ttm/page_pool", "total\t:  3932160 of  4194304");
    let b390 = gpu("Arc B390", DeviceKind::Integrated, Some(30 * GIB), Some(7 * GIB));
    assert_eq!(host.plan(model.path(), b390, "").unwrap().devices[0].part("experts"), 12 * GIB);
}

/// This is how Windows and macOS are asked, and Linux's own files tell what is right.
#[cfg(target_os = "linux")]
#[test]
fn ram_is_known_without_proc() {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let kib: u64 = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    let empty = TempDir::new().unwrap();
    let host = SystemMemory::read(empty.path());
    let ram = strata_core::HostMemory::ram(&host).unwrap();
    assert!(ram.total == kib << 10 && (1..ram.total).contains(&ram.available));
    assert!((MIB..ram.total).contains(&strata_core::HostMemory::process_ram(&host)));
}

#[test]
fn control_groups_limit_ram_and_their_cached_files_count_as_free() {
    let read = |files: &[(&str, String)]| {
        let host = FakeRoot::new(64 * GIB, 60 * GIB);
        files.iter().for_each(|(path, text)| host.write(path, text));
        let Ram { total, available, is_confined, .. } = read_ram(host.0.path()).unwrap();
        (total / GIB, available / GIB, is_confined)
    };
    let gib = |count: u64| (count * GIB).to_string();
    let v2 = [
        ("proc/self/cgroup", "0::/user.slice/job".into()),
        ("sys/fs/cgroup/user.slice/job/memory.max", "max".into()),
        ("sys/fs/cgroup/user.slice/memory.max", gib(16)),
        ("sys/fs/cgroup/user.slice/memory.current", gib(9)),
        (
            "sys/fs/cgroup/user.slice/memory.stat",
            format!("file {}\ninactive_file {}\nactive_file {}", gib(8), gib(2), gib(3)),
        ),
        ("sys/fs/cgroup/user.slice/job/memory.high", gib(6)),
    ];
    assert_eq!(
        [2, 5, 6].map(|len| read(&v2[..len])),
        [(64, 60, false), (16, 12, true), (6, 6, true)]
    );
    // A container sees its own group at the root of the mount.
    let v1 = |limit| {
        read(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f".into()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", limit),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", gib(5)),
            (
                "sys/fs/cgroup/memory/memory.stat",
                format!("inactive_file 0\ntotal_inactive_file {}", gib(2)),
            ),
        ])
    };
    assert_eq!([v1(gib(8)), v1("9223372036854771712".into())], [(8, 5, true), (64, 60, false)]);
}

#[test]
fn the_speed_estimate_counts_only_the_weights_that_a_token_reads() {
    // From config.json: attention, the router and 3 of 11 experts in two layers, and the output.
    let layer = 64 * (64 + 32 + 32 + 64) + 11 * 64 + 3 * 3 * 12 * 64;
    let bytes = 2 * (2 * layer + 384 * 64);
    for flags in ["", "--device 0,0", "--set expert_cache=50%"] {
        let estimate = &json_of(&format!("plan qwen3-moe {flags}"), &[])["decode_estimate"];
        assert_eq!(estimate["bytes_per_token"], bytes, "{flags}");
        assert!(estimate["tokens_per_second"].as_f64().unwrap() > 0.0);
    }
    assert!(stdout_of("plan qwen3-moe", &[]).contains("decode: roughly "));
}

#[test]
fn plan_prints_reasons_and_a_model_that_cannot_fit_exits_with_2() {
    let model = sparse_file_model(false);
    let line = "plan {} --vram 8GiB --set cpu_weights=disk";
    let plan = json_of(line, &[model.path()]);
    let text = stdout_of(line, &[model.path()]);
    assert_eq!(plan["choices"]["layers"]["value"], "4");
    assert_eq!(plan["devices"][0]["bytes"]["kv"], 8192 * KV_BYTES / 2);
    assert!(text.contains("4 of 8 run on the CPU") && text.contains("decode: at most"), "{text}");
    for name in ["plan", "bench", "run --prompt hi", "chat"] {
        let output = command(&format!("{name} {{}} --ram 1GiB"), &[model.path()]).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{name}");
        assert!(
            stderr(&output).contains("the limit is 1.0 GiB (set by --ram)"),
            "{}",
            stderr(&output)
        );
    }
}
