//! The vendors' real compilers, and what they make of the kernels.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use strata_backends::cuda_hip::{Compiler, GpuArchitecture, Vendor};
use strata_shaders::print;

use crate::support::{ShaderSample, model_tasks, needed, samples, suite_tasks};

/// The kernels in which a model spends its time.
const HOT: [&str; 10] = [
    "matvec",
    "gemm_skinny",
    "gemm",
    "gemm_plain",
    "gemm_hopper",
    "flash",
    "flash_hopper",
    "flash_plain",
    "attention",
    "delta_chunks",
];

/// Returns an architecture's instructions for integer dot products and for matrices.
fn instructions(architecture: &str) -> (&'static str, Option<&'static str>) {
    match architecture {
        "gfx1030" => ("v_dot4c_i32_i8", None),
        "gfx942" => ("v_dot4c_i32_i8", Some("v_mfma_f32_16x16x16_f16")),
        "gfx1100" | "gfx1151" | "gfx1201" => ("v_dot4_i32_iu8", Some("v_wmma_f32_16x16x16_f16")),
        "sm_75" => ("IDP.4A.S8.S8", Some("HMMA.1688.F32")),
        _ => ("IDP.4A.S8.S8", Some("HMMA.16816.F32")),
    }
}

/// A vendor's compiler, and the folder with its disassembler.
struct Tools {
    vendor: Vendor,
    compiler: Compiler,
    folder: PathBuf,
}

impl Tools {
    fn find(vendor: Vendor) -> Option<Self> {
        let (backend, variable, tool) = match vendor {
            Vendor::Amd => ("hip", "ROCM_PATH", "llvm-objdump"),
            Vendor::Nvidia => ("cuda", "CUDA_PATH", "cuobjdump"),
        };
        let compiler = needed(backend, Compiler::load(vendor, &super::options(None)))?;
        let root = PathBuf::from(std::env::var_os(variable).unwrap_or_default());
        let folder =
            ["bin", "llvm/bin"].map(|x| root.join(x)).into_iter().find(|x| x.join(tool).exists());
        let folder = needed(backend, folder.ok_or(format!("{variable} has no bin/{tool}")))?;
        Some(Self { vendor, compiler, folder })
    }

    fn run(&self, tool: &str, flag: &str, binary: &Path) -> String {
        let mut command = Command::new(self.folder.join(tool));
        let output = command.env("PATH", &self.folder).arg(flag).arg(binary).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Returns a binary's disassembly, and the bytes that each thread spills from its registers.
    fn inspect(&self, binary: &[u8]) -> (String, usize) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, binary).unwrap();
        let run = |tool, flag| self.run(tool, flag, file.path());
        let (code, usage, label) = match self.vendor {
            Vendor::Amd => (
                run("llvm-objdump", "-d"),
                run("llvm-readelf", "--notes"),
                ".private_segment_fixed_size:",
            ),
            Vendor::Nvidia => (run("cuobjdump", "-sass"), run("cuobjdump", "-res-usage"), "STACK:"),
        };
        let bytes = usage.split_once(label).unwrap().1.split_whitespace().next().unwrap();
        (code, bytes.parse().unwrap())
    }
}

/// Returns a model's kernels at their real sizes, and then from the suite one of each template that
/// is left. With `every_format`, it returns one of each template for each weight format.
fn chosen(architecture: &GpuArchitecture, every_format: bool) -> Vec<ShaderSample> {
    let mut target = architecture.target();
    // Those of an H100.
    target.tuning.cores = target.warpgroups.then_some(132);
    let mut all = samples(&target, model_tasks());
    let real = all.len();
    all.extend(samples(&target, suite_tasks()));
    let mut seen = HashSet::new();
    let mut is_new = |sample: &ShaderSample| {
        let words = sample.kernel.split(' ').filter(|_| every_format).chain([""]);
        words.filter(|word| seen.insert((sample.shader.name, word.to_string()))).count() > 0
    };
    let keep = |(i, sample): &(usize, ShaderSample)| {
        // NVRTC has got its registers wrong for one length of head and not for another.
        let is_delicate = sample.shader.name == "flash_hopper";
        is_new(sample) || is_delicate || *i < real && HOT.contains(&sample.shader.name)
    };
    all.into_iter().enumerate().filter(keep).map(|(_, sample)| sample).collect()
}

/// Whether products with keys and products with values take their left operand from the same
/// registers, though the queries have to last through the loop.
fn shares_left_registers(code: &str) -> bool {
    let left = |with_values: bool| -> HashSet<&str> {
        let products = code.lines().filter(|line| line.contains("HGMMA"));
        let products = products.filter(|line| line.contains("tnspB") == with_values);
        products.filter_map(|line| line.split(", ").nth(1)).collect()
    };
    !left(true).is_disjoint(&left(false))
}

#[test]
fn a_compiler_that_overwrites_the_queries_is_noticed() {
    let keys = "HGMMA.64x64x16.F32 R24, R104, gdesc[UR8], R24 ;";
    let values = |left| format!("{keys}\nHGMMA.64x64x16.F32 R56, {left}, gdesc[UR8].tnspB, R56 ;");
    assert!(shares_left_registers(&values("R104")) && !shares_left_registers(&values("R120")));
}

fn faults(tools: &Tools, name: &str, sample: &ShaderSample) -> Vec<String> {
    let architecture = GpuArchitecture::parse(name).unwrap();
    let source = print(&sample.shader, &sample.weights, tools.vendor.dialect()).unwrap();
    let binary = tools.compiler.compile(&source, &architecture).unwrap_or_else(|x| panic!("{x}"));
    if !HOT.contains(&sample.shader.name) {
        return Vec::new();
    }
    let (code, spilled) = tools.inspect(&binary);
    let (dot, matrix) = instructions(name);
    let uses = |builtin| sample.shader.source.contains(builtin);
    let wide_load = if tools.vendor == Vendor::Amd {
        ["_load_dwordx4", "_load_b128"]
    } else {
        ["LDG.E.128"; 2]
    };
    let checks = [
        (spilled > 0, format!("spills {spilled} bytes")),
        (uses("dot4I8Packed(a") && !code.contains(dot), format!("lacks {dot}")),
        (
            uses("coopMultiplyAdd") && !matrix.is_some_and(|x| code.contains(x)),
            format!("lacks {matrix:?}"),
        ),
        (
            // The smallest formats keep a group in less than 16 bytes.
            !sample.weights.is_empty()
                && uses("p0: vec4<u32>")
                && !wide_load.iter().any(|x| code.contains(x)),
            "has no 16-byte load".into(),
        ),
        // Where the compiler cannot prove that products may overlap, it waits for each in turn.
        (
            uses("native_dot_rows")
                && code.matches("HGMMA").count() <= 2 * code.matches("WARPGROUP.ARRIVE").count(),
            "has no run of warpgroup products".into(),
        ),
        (shares_left_registers(&code), "overwrites its queries".into()),
        // Such a load may be moved ahead of the wait for the kernel before.
        (
            code.contains("ACQBULK") && code.contains(".CONSTANT"),
            "has loads that ignore its wait".into(),
        ),
    ];
    let found = checks.into_iter().filter(|(is_wrong, _)| *is_wrong);
    found.map(|(_, fault)| format!("{} of {} {fault}", sample.shader.name, sample.kernel)).collect()
}

fn faults_on(name: &str, every_format: bool) -> Vec<String> {
    let architecture = GpuArchitecture::parse(name).unwrap();
    let Some(tools) = Tools::find(architecture.vendor()) else { return Vec::new() };
    let samples = match std::env::var_os("STRATA_EVERY_KERNEL") {
        Some(_) => samples(&architecture.target(), &[model_tasks(), suite_tasks()].concat()),
        None => chosen(&architecture, every_format),
    };
    let uses = |builtin| samples.iter().any(|sample| sample.shader.source.contains(builtin));
    assert!(uses("dot4I8Packed(a"), "no kernel has integer dots");
    assert_eq!(uses("coopMultiplyAdd") || uses("native_dot_rows"), instructions(name).1.is_some());
    println!("{name}: {} kernels", samples.len());
    let faults = samples.iter().flat_map(|sample| faults(&tools, name, sample));
    faults.map(|fault| format!("{name}: {fault}")).collect()
}

fn check(names: &[&str], with_every_format: &str) {
    let faults = Vec::from_iter(names.iter().flat_map(|&x| faults_on(x, x == with_every_format)));
    assert!(faults.is_empty(), "{faults:#?}");
}

/// hiprtc compiles one kernel at a time in a process, so a test for each would only hold up others.
#[test]
fn amd() {
    check(&["gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx942"], "gfx1100");
}

#[test]
fn amd_targets_without_tuned_kernels_compile_a_quantized_product() {
    let Some(tools) = Tools::find(Vendor::Amd) else { return };
    for name in ["gfx900", "gfx908", "gfx1010", "gfx1152"] {
        let architecture = GpuArchitecture::parse(name).unwrap();
        let samples = samples(&architecture.target(), model_tasks());
        let sample = samples.iter().find(|x| x.shader.source.contains("dot4I8Packed(a")).unwrap();
        let source = print(&sample.shader, &sample.weights, tools.vendor.dialect()).unwrap();
        tools.compiler.compile(&source, &architecture).unwrap_or_else(|x| panic!("{x}"));
    }
}

#[test]
fn nvidia() {
    check(&["sm_75", "sm_90", "sm_120"], "sm_90");
}
