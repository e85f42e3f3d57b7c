//! Intel's own compiler and driver, which both run without a GPU.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use strata_backends::level_zero::IntelGeneration;
use strata_core::conformance::{self, TinyDecoder};
use strata_core::decoder::{KvCacheShape, LOGITS, SEQUENCES, TOKENS, WANTED};
use strata_core::reference::ReferenceDevice;
use strata_core::task::Task;
use strata_core::{DType, Gate, Mode, Session, Sizes};
use strata_shaders::{Shader, Shaders};

use super::rig::{Rig, open};
use crate::support::{cpu, stderr};
use crate::watched::Watched;

const CACHE: KvCacheShape =
    KvCacheShape { dtype: DType::F16, page_size: 64, pages: 8, pages_per_sequence: 8 };

macro_rules! generations {
    ($($name:ident: $product:literal, $generation:ident;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn ocloc_compiles_the_kernels() {
                compiles($product, IntelGeneration::$generation);
            }

            #[test]
            fn the_driver_builds_and_submits_and_the_gate_refuses() {
                submits($product, IntelGeneration::$generation);
            }
        }
    )*};
}

generations! {
    dg2: "acm-g10", Alchemist;
    bmg: "bmg-g21", Battlemage;
    ptl: "ptl-h", Battlemage;
}

fn sizes(rows: usize) -> Sizes {
    Sizes::new().with(SEQUENCES, 1).with(TOKENS, rows).with(WANTED, 1)
}

fn submits(product: &str, generation: IntelGeneration) {
    let Some(rig) = Rig::find() else { return };
    // These debug keys make the driver take a GPU for granted, and execute nothing.
    let rig = (rig.on_debian().with("NEOReadDebugKeys", "1"))
        .with("ZE_ENABLE_ALT_DRIVERS", "libze_intel_gpu.so.1")
        .with("SetCommandStreamReceiver", "5")
        .with("UseAubStream", "0")
        .with("UseExternalAllocatorForSshAndDsh", "0")
        .with("HardwareInfoOverride", "5x4x8")
        .with("ProductFamilyOverride", product)
        .with("NEO_CACHE_PERSISTENT", "0");
    let is_parent = rig.in_child(|| {
        let device = open(0);
        let subgroup = generation.target().subgroup[0];
        assert_eq!(device.info().features, [&format!("subgroups of {subgroup}"), "16x16 matrices"]);
        let model = TinyDecoder { weights: DType::Q8_0, layers: 1, ..TinyDecoder::default() };
        let mut session = Session::new(model.graph(CACHE).unwrap(), device.clone()).unwrap();
        session.options.gate = Gate::Open;
        for rows in [64, 1] {
            let mut program = session.prepare(&sizes(rows), &[LOGITS]).unwrap();
            for mode in [Mode::Eager, Mode::Graph, Mode::Graph, Mode::Graph] {
                program.run(mode).unwrap();
            }
        }
        device.wait(Duration::from_secs(60)).unwrap();
    });
    if is_parent {
        let output = rig.cli("run qwen3 --raw --prompt a --max-new 2 --context 64");
        println!("{}", stderr(&output));
        assert_eq!(
            (output.status.code(), &*output.stdout),
            (Some(3), &[][..]),
            "{}",
            stderr(&output)
        );
    }
}

fn compiles(product: &str, generation: IntelGeneration) {
    let Some(rig) = Rig::find() else { return };
    let shaders = Shaders::new(generation.target());
    let mut faults = Vec::new();
    let chosen = representatives(&shaders);
    for (kind, (shader, is_hot)) in &chosen {
        let (code, spills) = machine_code(&rig, product, generation, shader);
        let wanted = [("dpas", "coopMultiplyAdd"), ("dp4a", "fn dot_16(")];
        let missing = wanted.iter().find(|x| shader.source.contains(x.1) && !code.contains(x.0));
        faults.extend(missing.map(|(instruction, _)| format!("{kind} has no {instruction}")));
        faults.extend(spills.filter(|_| *is_hot).map(|spills| format!("{kind}: {spills}")));
    }
    println!("{product}: {} kernels: {:?}", chosen.len(), chosen.keys());
    assert!(faults.is_empty(), "{faults:#?}");
    let templates = HashSet::<&str>::from_iter(chosen.values().map(|(shader, _)| shader.name));
    assert!(["matvec", "gemm", "gemm_plain", "sample"].iter().all(|x| templates.contains(x)));
}

/// The hot kernels of a model with the sizes of a real one, then a kernel for each template and
/// weight format that those leave out. `STRATA_EVERY_KERNEL` asks for all of the suite's.
fn representatives(shaders: &Shaders) -> BTreeMap<String, (Arc<Shader>, bool)> {
    static TASKS: LazyLock<[Vec<Task>; 2]> = LazyLock::new(|| [model_tasks(), suite_tasks()]);
    let wants_all = std::env::var_os("STRATA_EVERY_KERNEL").is_some();
    let mut chosen = BTreeMap::new();
    let mut seen = HashSet::new();
    for (tasks, is_hot, choice) in
        [(&TASKS[0], true, 0), (&TASKS[1], false, 0), (&TASKS[1], false, 1)]
    {
        let plans = tasks.iter().filter_map(|task| shaders.select(task, choice).unwrap());
        for shader in plans.flat_map(|plan| plan.dispatches).map(|x| x.shader) {
            let reads = |dtype: &&DType| shader.source.contains(&format!("Packed_{dtype} "));
            let formats = Vec::from_iter(DType::WEIGHTS.iter().filter(reads).map(DType::to_string));
            let mut marks = vec![shader.name.to_owned()];
            match shader.name {
                _ if wants_all => marks.push(shader.source.clone()),
                // With one matrix, and gated with two.
                "matvec" | "gemm" if is_hot => {
                    marks.push(format!(
                        "{} {}",
                        shader.name,
                        shader.source.contains("weights_0_1(")
                    ));
                }
                _ => {}
            }
            marks.extend(formats.iter().filter(|_| shader.name == "matvec").cloned());
            if marks.into_iter().filter(|mark| seen.insert(mark.clone())).count() > 0 {
                let kind = format!("{} {} #{}", shader.name, formats.join("+"), chosen.len());
                chosen.insert(kind, (shader, is_hot));
            }
        }
    }
    chosen
}

fn model_tasks() -> Vec<Task> {
    let hidden_size = 2048;
    let intermediate_size = 4096;
    let heads = 16;
    let kv_heads = 4;
    let head_dim = 128;
    let small = TinyDecoder { weights: DType::Q4_K, layers: 1, ..TinyDecoder::default() };
    let model = TinyDecoder { hidden_size, intermediate_size, heads, kv_heads, head_dim, ..small };
    let session = Session::new(model.graph(CACHE).unwrap(), Arc::new(ReferenceDevice::default()));
    let plan = |rows| session.as_ref().unwrap().plan(&sizes(rows), &[LOGITS]).unwrap();
    [1, 512].into_iter().flat_map(|rows| plan(rows).stages).map(|stage| stage.task).collect()
}

fn suite_tasks() -> Vec<Task> {
    let (watched, device) = Watched::new(cpu()).share();
    for case in conformance::ops() {
        case.run(&device, 0).unwrap();
    }
    watched.compiled.lock().unwrap().clone()
}

/// The disassembly, and the compiler's warning of spills.
fn machine_code(
    rig: &Rig,
    product: &str,
    generation: IntelGeneration,
    shader: &Shader,
) -> (String, Option<String>) {
    let folder = tempfile::tempdir().unwrap();
    let source = strata_shaders::print(shader, &[], generation.dialect()).unwrap();
    fs::write(folder.path().join("k.cl"), source.text).unwrap();
    let ocloc = |line: &str, options: &[&str]| {
        let mut command = rig.ocloc();
        command.args(line.split(' ')).args(["-device", product]).args(options);
        let output = command.current_dir(&folder).output().unwrap();
        let log = format!("{}{}", String::from_utf8_lossy(&output.stdout), stderr(&output));
        assert!(output.status.success(), "{}: {log}", shader.name);
        log
    };
    let options = ["-options", generation.flags(shader)];
    let log = ocloc("compile -file k.cl -output k -output_no_suffix", &options);
    ocloc("disasm -file k.bin -dump .", &[]);
    let code = fs::read_to_string(folder.path().join(format!(".text.{}.asm", source.entry)));
    (code.unwrap(), log.lines().find(|line| line.contains("spill")).map(String::from))
}
