//! The suites through the backend that CUDA and HIP share, on the stand-in for HIP's runtime.

use std::sync::Arc;

use strata_backends::cuda_hip::{CudaHipDevice, Vendor};
use strata_core::{
    Builder, DType, Device, Gate, Graph, Mode, Result, Session, Sizes, Tensor, dims,
};

use strata_shaders::Tuning;

use super::{stand_in, stand_in_gpu, stand_in_options};
use crate::bounds;
use crate::support::{conform, suite_tasks};

/// Returns whether a case uses a generation's own instructions for integer dot products and
/// matrices.
fn is_particular(case: &str) -> bool {
    ["project/q4_k/gated", "project/qkv of mixed types"].contains(&case)
        || ["attention/paged/prefill", "blocks/attention from int8"].contains(&case)
}

#[test]
fn waves_of_32_conform() {
    let Some(gpu) = stand_in_gpu("gfx1100") else { return };
    conform(&(gpu as _), 0, |_| true);
}

#[test]
fn waves_of_64_conform() {
    let Some(gpu) = stand_in_gpu("gfx942") else { return };
    // `project/` has every format in the same kernels.
    conform(&(gpu as _), 0, |case| !(case.starts_with("experts/") && case.ends_with("/plain")));
}

#[test]
fn the_other_generations_conform() {
    for architecture in ["gfx1201", "gfx1030", "gfx906"] {
        let Some(gpu) = stand_in_gpu(architecture) else { return };
        conform(&(gpu as _), 0, is_particular);
    }
}

/// CUDA has no stand-in, so its own kernels run here, on the WGSL that stands for its instructions.
#[test]
fn the_kernels_with_ptx_conform() -> Result<()> {
    let Some(mut options) = stand_in_options() else { return Ok(()) };
    options.tuning = Some(Tuning { ptx: true, ..Tuning::default() });
    let gpu = CudaHipDevice::open(Vendor::Amd, stand_in::gpu_index("gfx1100"), &options)?;
    let has_skinny = |task| gpu.compile(task, 0).unwrap().unwrap().name.contains("skinny");
    assert!(suite_tasks().iter().any(has_skinny));
    let parts = ["iq4_", "fp4", "iq3_xxs", "gated", "deep", "beside"];
    conform(&(Arc::new(gpu) as _), 0, |case| parts.iter().any(|part| case.contains(part)));
    Ok(())
}

#[test]
fn the_plain_kernels_conform() {
    let Some(gpu) = stand_in_gpu("gfx1100") else { return };
    conform(&(gpu as _), 1, is_particular);
}

/// The stand-in ends each buffer at a guard page, so a kernel that leaves one crashes the test.
#[test]
fn no_call_reaches_outside_a_buffer() -> Result<()> {
    let Some(gpu) = stand_in_gpu("gfx1100") else { return Ok(()) };
    let launched = bounds::launch_with_ids_out_of_range(&*gpu, suite_tasks())?;
    for kernel in [
        "split attention",
        "flash attention",
        "tiled attention",
        "top blocks",
        "heads",
        "gather q8_0",
        "expert matvec q8_0",
        "expert gemm q8_0",
        "convolve",
        "delta rule",
        "chunked delta rule",
        "sample",
    ] {
        assert!(launched.contains(kernel), "{kernel} is not among {launched:?}");
    }
    bounds::check(&(gpu as _))
}

/// The stand-in runs a second queue's work as late as it may, so a missing wait changes the result.
#[test]
fn a_branch_runs_on_the_second_queue_until_it_is_needed() {
    let Some(gpu) = stand_in_gpu("gfx1100") else { return };
    let graph = || -> Result<Graph> {
        let g = Builder::new();
        let x = g.input("x", DType::F32, dims![3])?;
        let twice = |x| g.add(x, x);
        let both = twice(x)?;
        let shared = twice(twice(both)?)?;
        let routed = g.mul(both, both)?;
        g.output("y", g.add(twice(twice(routed)?)?, shared)?)?;
        Ok(g.finish())
    };
    for second_queue in [0, 1] {
        gpu.kernels().unwrap().set_knob("second_queue", second_queue).unwrap();
        let mut session = Session::new(graph().unwrap(), gpu.clone()).unwrap();
        session.options.fuse = false;
        session.options.gate = Gate::Open;
        let mut program = session.prepare(&Sizes::new(), &["y"]).unwrap();
        program.write("x", &Tensor::from_f32(&[3], vec![1.0, 2.0, -4.0]).unwrap()).unwrap();
        let before = stand_in::branches();
        program.run(Mode::Graph).unwrap();
        assert_eq!(stand_in::branches() - before, second_queue);
        // 16 x^2 + 8 x
        assert_eq!(program.read("y").unwrap().to_f32(), [24.0, 80.0, 224.0]);
    }
}
