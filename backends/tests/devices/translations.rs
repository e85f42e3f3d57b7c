//! Every kernel as Metal's MSL and as DirectX 12's HLSL, which wgpu has naga write on those systems.

use std::collections::HashSet;
use std::process::Command;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{Expression, Module, TypeInner};
use rayon::prelude::*;
use strata_shaders::{Card, Target};

use crate::support::{ShaderSample, model_tasks, needed, samples, suite_tasks};

/// Returns the faults that `check` finds in the kernels of the conformance suite and of a model.
/// Each is first validated with only the `capabilities` that wgpu would enable.
fn faults(
    target: &Target,
    capabilities: Capabilities,
    check: impl Fn(&ShaderSample, &Module, &ModuleInfo) -> Result<(), String> + Sync,
) -> Vec<String> {
    let fault = |sample: &ShaderSample| {
        let module = naga::front::wgsl::parse_str(&sample.shader.source).unwrap();
        let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
        let checked =
            info.map_err(|why| format!("{why:?}")).and_then(|x| check(sample, &module, &x));
        checked.err().map(|why| format!("{} of {}: {why}", sample.shader.name, sample.kernel))
    };
    let all = samples(target, &[suite_tasks(), model_tasks()].concat());
    println!("{} kernels", all.len());
    all.par_iter().filter_map(fault).collect()
}

/// Returns whether every matrix is loaded from an array of scalars. naga passes the pointer and the
/// stride to `simdgroup_load` as they are, which compiles with no other.
fn loads_matrices_from_scalars(module: &Module, info: &ModuleInfo) -> bool {
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let main = (&module.entry_points[0].function, info.get_entry_point(0));
    functions.chain([main]).all(|(function, types)| {
        function.expressions.iter().all(|(_, expression)| {
            let Expression::CooperativeLoad { data, .. } = expression else { return true };
            let pointee = types[data.pointer].ty.inner_with(&module.types).pointer_base_type();
            pointee.is_some_and(|x| matches!(x.inner_with(&module.types), TypeInner::Scalar(_)))
        })
    })
}

#[test]
fn every_kernel_translates_to_msl() {
    let capabilities =
        Capabilities::SUBGROUP | Capabilities::SHADER_FLOAT16 | Capabilities::COOPERATIVE_MATRIX;
    // That of macOS 11, the first to run on Apple's own GPUs.
    let options = msl::Options { lang_version: (2, 3), ..msl::Options::default() };
    let faults = faults(&Card::Metal.target(), capabilities, |_, module, info| {
        if !loads_matrices_from_scalars(module, info) {
            return Err("it loads a matrix from vectors".into());
        }
        let written = msl::write_string(module, info, &options, &Default::default());
        let mut entries = written.map_err(|why| why.to_string())?.1.entry_point_names;
        entries.remove(0).map(drop).map_err(|why| why.to_string())
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

/// Translates each kernel, and has `STRATA_TEST_HLSL_COMPILER` compile one of each template.
fn check_hlsl(shader_model: hlsl::ShaderModel, subgroup: [usize; 2], capabilities: Capabilities) {
    let target = Target {
        subgroup,
        max_threads: 1024,
        workgroup_bytes: 32 << 10,
        max_bindings: 24,
        max_binding_bytes: i32::MAX as usize / 16 * 16,
        ..Target::default()
    };
    let compiler = std::env::var_os("STRATA_TEST_HLSL_COMPILER");
    let compiler = needed("hlsl", compiler.ok_or("STRATA_TEST_HLSL_COMPILER is not set"));
    let compiled = parking_lot::Mutex::new(HashSet::new());
    let zero_initialize_workgroup_memory = false;
    let options =
        hlsl::Options { shader_model, zero_initialize_workgroup_memory, ..Default::default() };
    let faults = faults(&target, capabilities, |sample, module, info| {
        let mut text = String::new();
        let written =
            hlsl::Writer::new(&mut text, &options, &Default::default()).write(module, info, None);
        let mut entries = written.map_err(|why| why.to_string())?.entry_point_names;
        entries.remove(0).map_err(|why| why.to_string())?;
        let kind = (sample.shader.name, sample.kernel.clone());
        let Some(compiler) = compiler.as_ref().filter(|_| compiled.lock().insert(kind)) else {
            return Ok(());
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut command = Command::new(compiler);
        let output = command.arg(file.path()).arg(shader_model.to_str()).output().unwrap();
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        output.status.success().then_some(()).ok_or(log)
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

/// The subgroups are those of AMD's driver.
#[test]
fn every_kernel_translates_to_hlsl_for_dxc() {
    check_hlsl(hlsl::ShaderModel::V6_0, [32, 64], Capabilities::SUBGROUP);
}

#[test]
fn every_kernel_translates_to_hlsl_for_fxc() {
    check_hlsl(hlsl::ShaderModel::V5_1, [1, 1], Capabilities::empty());
}
