//! The planner on machines that are only described: `/proc` and `/sys` are folders, the models are
//! files with a hole where their weights would be, and the GPUs fail a test if they are used.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use strata_backends::system::{SystemMemory, read_ram};
use strata_core::task::Task;
use strata_core::{Buffer, DType, Device, DeviceInfo, DeviceKind, Kernel, MemoryInfo, Ram, Tensor};
use strata_engine::planner::{Budget, ExtraDevices, Machine, Severity};
use strata_engine::{Config, ErrorKind, Request, Result};
use strata_models::Settings;
use tempfile::TempDir;

use crate::support::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

const LAYERS: u64 = 8;
const HIDDEN_SIZE: u64 = 4096;
const KV_SIZE: u64 = 1024;
const VOCABULARY: u64 = 32_768;
/// In f16, for each token.
const KV_BYTES: u64 = LAYERS * 2 * KV_SIZE * 2;
const INTERMEDIATE_SIZE: u64 = 65_536;
/// In BF16: the same for the dense MLP and for 32 experts.
const MLP_BYTES: u64 = 3 * INTERMEDIATE_SIZE * HIDDEN_SIZE * 2;
const LAYER_BYTES: u64 = MLP_BYTES + 2 * (HIDDEN_SIZE + KV_SIZE) * HIDDEN_SIZE * 2;

/// A model of 13.1 GiB, of which 12 GiB are MLPs or experts.
pub fn sparse_file_model(has_experts: bool) -> TempDir {
    let experts = if has_experts { 32 } else { 1 };
    let intermediate_size = INTERMEDIATE_SIZE / experts;
    let mut shapes = vec![("model.norm".to_owned(), vec![HIDDEN_SIZE])];
    shapes.extend(
        ["model.embed_tokens", "lm_head"].map(|x| (x.into(), vec![VOCABULARY, HIDDEN_SIZE])),
    );
    for layer in 0..LAYERS {
        let mut add = |name: &str, shape: &[u64]| {
            shapes.push((format!("model.layers.{layer}.{name}"), shape.to_vec()));
        };
        add("input_layernorm", &[HIDDEN_SIZE]);
        add("post_attention_layernorm", &[HIDDEN_SIZE]);
        for (name, rows) in [("q", HIDDEN_SIZE), ("k", KV_SIZE), ("v", KV_SIZE), ("o", HIDDEN_SIZE)]
        {
            add(&format!("self_attn.{name}_proj"), &[rows, HIDDEN_SIZE]);
        }
        let matrices = [
            ("gate", 1, [intermediate_size, HIDDEN_SIZE]),
            ("up", 3, [intermediate_size, HIDDEN_SIZE]),
            ("down", 2, [HIDDEN_SIZE, intermediate_size]),
        ];
        for (name, number, shape) in matrices {
            (0..experts).for_each(|expert| match has_experts {
                true => add(&format!("block_sparse_moe.experts.{expert}.w{number}"), &shape),
                false => add(&format!("mlp.{name}_proj"), &shape),
            });
        }
        if has_experts {
            add("block_sparse_moe.gate", &[experts, HIDDEN_SIZE]);
        }
    }
    let mut config = json!({"model_type": "llama", "intermediate_size": intermediate_size});
    if has_experts {
        config["model_type"] = "mixtral".into();
        config["num_local_experts"] = experts.into();
        config["num_experts_per_tok"] = 2.into();
    }
    sparse_file_folder(shapes.into_iter().map(|(name, shape)| (name + ".weight", shape)), config)
}

/// A gpt-oss of the same sizes. Its experts are converted as they are read.
fn sparse_file_gpt_oss() -> TempDir {
    let experts = 32;
    let intermediate_size = INTERMEDIATE_SIZE / experts;
    let mut shapes = vec![("model.norm.weight".to_owned(), vec![HIDDEN_SIZE])];
    let tables = ["model.embed_tokens.weight", "lm_head.weight"];
    shapes.extend(tables.map(|name| (name.into(), vec![VOCABULARY, HIDDEN_SIZE])));
    for layer in 0..LAYERS {
        let mut add = |name: &str, shape: &[u64]| {
            shapes.push((format!("model.layers.{layer}.{name}"), shape.to_vec()));
        };
        add("input_layernorm.weight", &[HIDDEN_SIZE]);
        add("post_attention_layernorm.weight", &[HIDDEN_SIZE]);
        for (name, rows) in [("q", HIDDEN_SIZE), ("k", KV_SIZE), ("v", KV_SIZE), ("o", HIDDEN_SIZE)]
        {
            add(&format!("self_attn.{name}_proj.weight"), &[rows, HIDDEN_SIZE]);
        }
        add("self_attn.sinks", &[32]);
        add("mlp.router.weight", &[experts, HIDDEN_SIZE]);
        add("mlp.router.bias", &[experts]);
        add("mlp.experts.gate_up_proj", &[experts, HIDDEN_SIZE, 2 * intermediate_size]);
        add("mlp.experts.gate_up_proj_bias", &[experts, 2 * intermediate_size]);
        add("mlp.experts.down_proj", &[experts, intermediate_size, HIDDEN_SIZE]);
        add("mlp.experts.down_proj_bias", &[experts, HIDDEN_SIZE]);
    }
    let config = json!({
        "model_type": "gpt_oss", "intermediate_size": intermediate_size, "head_dim": 128,
        "attention_bias": false, "num_local_experts": experts, "num_experts_per_tok": 2,
    });
    sparse_file_folder(shapes.into_iter(), config)
}

/// The tiny Qwen3.8-Flash-Next without its MTP head, and with 576 MiB of experts that are a hole.
fn sparse_file_flash_next() -> TempDir {
    let [experts, width] = [1024, 1024];
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.safetensors");
    let bytes = fs::read(fixture("flash-next/model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let mut header: Map<String, Value> = serde_json::from_slice(&bytes[8..start]).unwrap();
    header.retain(|name, _| !name.starts_with("mtp.") && name != "__metadata__");
    let wider = |name: &str| match name.split_once(".mlp.")?.1 {
        "experts.down_proj" => Some(vec![experts, 32, width]),
        "experts.gate_up_proj" => Some(vec![experts, 2 * width, 32]),
        "gate.weight" => Some(vec![experts, 32]),
        _ => None,
    };
    let mut data = Vec::new();
    for (_, tensor) in header.iter_mut().filter(|(name, _)| wider(name).is_none()) {
        let [from, to] = [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap() as usize);
        tensor["data_offsets"] = json!([data.len(), data.len() + to - from]);
        data.extend(&bytes[start + from..start + to]);
    }
    let mut end = data.len() as u64;
    for (shape, tensor) in header.iter_mut().filter_map(|(name, x)| Some((wider(name)?, x))) {
        let offsets = [end, end + 2 * shape.iter().product::<u64>()];
        end = offsets[1];
        *tensor = json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets});
    }
    let header = serde_json::to_vec(&header).unwrap();
    fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    let config = fs::read(fixture("flash-next/config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    config["text_config"]["num_experts"] = experts.into();
    config["text_config"]["moe_intermediate_size"] = width.into();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// `own` has the keys of config.json that differ between the models.
fn sparse_file_folder(shapes: impl Iterator<Item = (String, Vec<u64>)>, own: Value) -> TempDir {
    let mut header = Map::new();
    let mut end = 0;
    for (name, shape) in shapes {
        let offsets = [end, end + 2 * shape.iter().product::<u64>()];
        end = offsets[1];
        header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
    }
    let folder = TempDir::new().unwrap();
    let header = serde_json::to_vec(&header).unwrap();
    let path = folder.path().join("model.safetensors");
    fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    let mut config = json!({
        "hidden_size": HIDDEN_SIZE, "rms_norm_eps": 1e-5,
        "num_hidden_layers": LAYERS, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": VOCABULARY, "max_position_embeddings": 1 << 20, "rope_theta": 1e4,
    });
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// A device that only reports its memory, and panics if it is used.
struct DescribedGpu {
    cpu: Arc<dyn Device>,
    info: DeviceInfo,
    memory_info: MemoryInfo,
}

impl strata_core::wrapper::Wrapper for DescribedGpu {
    fn inner(&self) -> &dyn Device {
        &*self.cpu
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        self.memory_info
    }

    fn allocate(&self, _: usize) -> strata_core::Result<Buffer> {
        panic!("the planner allocates")
    }

    fn load_weight(&self, _: &Tensor) -> strata_core::Result<Buffer> {
        panic!("the planner loads a weight")
    }

    fn compile(&self, _: &Task, _: usize) -> strata_core::Result<Option<Kernel>> {
        panic!("the planner compiles")
    }
}

type Devices = Vec<(String, Arc<dyn Device>)>;

/// A GPU whose name starts with "Arc" is one of Level Zero's. One with "DirectX" cannot bind RAM.
fn gpu(name: &str, kind: DeviceKind, memory: Option<u64>, free: Option<u64>) -> Devices {
    let cpu = cpu();
    let backend = if name.starts_with("Arc") { "level-zero" } else { cpu.info().backend };
    let info = DeviceInfo { backend, name: name.into(), kind, memory, ..cpu.info().clone() };
    let memory_info =
        MemoryInfo { free, can_bind_ram: !name.contains("DirectX"), ..MemoryInfo::default() };
    let device: Arc<dyn Device> = Arc::new(DescribedGpu { cpu, info, memory_info });
    vec![(name.into(), device)]
}

fn idle_gpu(name: &str, gib: u64) -> Devices {
    gpu(name, DeviceKind::Discrete, Some(gib * GIB), Some(gib * GIB))
}

struct ExtraGpus(Devices);

impl ExtraDevices for ExtraGpus {
    fn cpu(&self, _: Option<usize>) -> Result<Arc<dyn Device>> {
        Ok(cpu())
    }

    fn gpus(&self) -> Devices {
        self.0.clone()
    }
}

/// A folder that stands for `/`.
struct FakeRoot(TempDir);

impl FakeRoot {
    fn new(total: u64, available: u64) -> Self {
        let host = Self(TempDir::new().unwrap());
        host.set_ram(total, available);
        host
    }

    fn set_ram(&self, total: u64, available: u64) {
        let [total, available] = [total, available].map(|bytes| bytes >> 10);
        let text =
            format!("MemTotal:  {total} kB\nMemFree:  4 kB\nMemAvailable:  {available} kB\n");
        self.write("proc/meminfo", text);
    }

    fn write(&self, path: &str, text: impl ToString) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string() + "\n").unwrap();
    }

    fn add_gpu(&self, card: &str, driver: &str, slot: &str) {
        let event = format!("DRIVER={driver}\nPCI_SLOT_NAME=0000:{slot}.0");
        self.write(&format!("sys/class/drm/{card}/device/uevent"), event);
    }

    fn plan(&self, model: &Path, devices: Devices, keys: &str) -> Result<Budget> {
        self.plan_with(model, devices, Vec::new(), keys, 1)
    }

    fn plan_with(
        &self,
        model: &Path,
        devices: Devices,
        extra: Devices,
        keys: &str,
        sequences: usize,
    ) -> Result<Budget> {
        let mut settings = Settings::for_model(model)?;
        keys.split_whitespace().try_for_each(|key| settings.set(key))?;
        let mut config = Config::from_settings(&settings)?;
        config.sequences = sequences;
        config.calibration = false;
        let machine = Machine::survey(SystemMemory::read(self.0.path()), devices, ExtraGpus(extra));
        let budget = Budget::new(&checkpoint(model), &machine, &config)?;
        for account in budget.devices.iter().chain([&budget.ram]) {
            assert!(
                account.total() + account.reserve <= account.limit.unwrap_or(u64::MAX),
                "{account}"
            );
        }
        Ok(budget)
    }
}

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
