//! A kernel is judged once, under the tight bound, by the rounding that it declares.

use std::sync::Arc;

use strata_core::compare::TASK_ERROR;
use strata_core::conformance::random::{self, Rng};
use strata_core::task::{Task, Work};
use strata_core::*;
use strata_engine::expert_cache::{ExpertCache, ExpertCacheOptions};
use strata_engine::parity::check_nodes;

use crate::support::*;

const DEPTH: usize = 256;

/// A device whose quantized products claim that rounding, whatever they do.
struct Declares(Arc<dyn Device>, Rounding, DeviceInfo);

fn declaring(device: Arc<dyn Device>, rounding: Rounding) -> Arc<dyn Device> {
    // The gate takes a device that is called the reference on trust.
    let info = DeviceInfo { backend: "test", ..device.info().clone() };
    Arc::new(Declares(device, rounding, info))
}

impl wrapper::Wrapper for Declares {
    fn inner(&self) -> &dyn Device {
        &*self.0
    }

    fn info(&self) -> &DeviceInfo {
        &self.2
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let is_quantized = task.operands.iter().any(|x| x.spec.dtype.is_quantized());
        let is_product = is_quantized && matches!(task.work, Work::Project(_));
        let rounding = if is_product { self.1 } else { Rounding::None };
        Ok(self.0.compile(task, choice)?.map(|kernel| Kernel { rounding, ..kernel }))
    }
}

fn load(g: Builder, device: Arc<dyn Device>) -> Result<Program> {
    let mut session = Session::new(g.finish(), device)?;
    session.options.gate = Gate::Refuse;
    session.options.cache = None;
    session.prepare(&Sizes::new(), &["y"])
}

/// A gated product of three rows, behind a norm with weights of 1.
fn gated(device: Arc<dyn Device>) -> Result<Program> {
    let g = Builder::new();
    let mut rng = Rng::with_seed(0);
    let ones = g.constant("norm", Tensor::from_f32(&[DEPTH], vec![1.0; DEPTH])?);
    let x = g.rms_norm(g.input("x", DType::F32, dims![3, DEPTH])?, ones, 1e-6)?;
    let mut product =
        || g.matmul(x, g.constant("w", random::tensor(&mut rng, DType::Q4_0, &[64, DEPTH], 0.06)?));
    g.output("y", g.mul(g.unary(Unary::Silu, product()?)?, product()?)?)?;
    load(g, device)
}

fn is_wrong(result: Result<Program>) -> bool {
    matches!(result, Err(Error::Wrong(_)))
}

on_backends!(a_kernel_passes_only_with_the_rounding_that_it_has: cpu, wgpu);
pub fn a_kernel_passes_only_with_the_rounding_that_it_has(device: Arc<dyn Device>) {
    let own =
        if device.info().backend == "cpu" { Rounding::Int8Per32 } else { Rounding::Int8Per16 };
    assert_eq!(gated(device.clone()).unwrap().launches()[0].kernel.rounding, own);
    for declared in [Rounding::None, Rounding::Int8Per16, Rounding::Int8Per32] {
        let device = declaring(device.clone(), declared);
        assert_eq!(is_wrong(gated(device.clone())), declared != own, "{declared:?}");
        if declared != own {
            let report = conformance::run(&device, "project/q8_0/plain", 0);
            assert!(!report.passed(), "{declared:?}: {report}");
        }
    }
}

#[test]
fn a_kernel_that_declares_a_rounding_and_is_exact_fails() {
    let exact = || Arc::new(reference::ReferenceDevice::default());
    assert!(is_wrong(gated(declaring(exact(), Rounding::Int8Per32))));
    assert!(gated(declaring(exact(), Rounding::None)).is_ok());
}

// Embeddings in 4 bits put many values exactly half way, where the last bit of a division decides.
on_backends!(ties_may_go_either_way_and_outliers_cost_nothing: cpu, wgpu);
pub fn ties_may_go_either_way_and_outliers_cost_nothing(device: Arc<dyn Device>) {
    let program = gated(device).unwrap();
    let mut rng = Rng::with_seed(1);
    let mut value = |i: usize| match (i / DEPTH, i % 16) {
        (0, 0) => 0.37 * 8.0,
        (0, _) => 0.37 * f32::from(rng.i8(-4..=4)),
        (1, 0) => 127.0,
        (1, _) => (f32::from(rng.i8(-3..3)) + 0.5).next_up(),
        (_, 0) if i.is_multiple_of(DEPTH) => 300.0,
        _ => rng.f32() - 0.5,
    };
    program.write_f32("x", 0, &Vec::from_iter((0..3 * DEPTH).map(&mut value))).unwrap();
    let audit = program.audit(0).unwrap();
    assert!(audit.bound == TASK_ERROR && audit.error < TASK_ERROR / 20.0, "{audit}");
}

/// Four rows that each choose three of eight experts.
fn experts(gpu: Arc<dyn Device>, helper: Arc<dyn Device>) -> Result<Program> {
    let g = Builder::new();
    let mut rng = Rng::with_seed(0);
    let stack = g.constant("w", random::tensor(&mut rng, DType::Q8_0, &[8, 64, DEPTH], 0.06)?);
    let x = g.input("x", DType::F32, dims![4, DEPTH])?;
    g.output("y", g.expert_matmul(x, stack, g.input("ids", DType::U32, dims![4, 3])?, None)?)?;
    let options =
        ExpertCacheOptions { share: 0.25, bus_share: Some(0.3), ..ExpertCacheOptions::default() };
    load(g, ExpertCache::wrap(gpu, helper, options)?)
}

on_backends!(each_row_under_an_expert_cache_is_judged_by_its_own_device: cpu, wgpu);
pub fn each_row_under_an_expert_cache_is_judged_by_its_own_device(gpu: Arc<dyn Device>) {
    experts(gpu.clone(), cpu()).unwrap();
    assert!(is_wrong(experts(gpu.clone(), declaring(cpu(), Rounding::Int8Per16))));
    // A second GPU, which passes some experts on to the CPU.
    let second = |helper| {
        let options = ExpertCacheOptions {
            share: 0.25,
            bus_share: Some(0.0),
            ..ExpertCacheOptions::default()
        };
        ExpertCache::wrap(gpu.clone(), helper, options).unwrap()
    };
    experts(gpu.clone(), second(cpu())).unwrap();
    assert!(is_wrong(experts(gpu.clone(), second(declaring(cpu(), Rounding::None)))));
}

#[test]
fn ordinary_files_sit_far_below_the_bound() {
    for model in ["llama3/model-q4_0.gguf", "llama3/model-q8_0.gguf", "gpt-oss/model.gguf"] {
        let mut engine = engine(model, &cpu(), |config| config.prefill_chunk = Some(32));
        let findings = check_nodes(&mut engine, &[3, 300, 5, 7], 4, None).unwrap();
        assert!(findings.mismatch.is_none(), "{model}: {:?}", findings.mismatch);
        let products = findings
            .kernels
            .iter()
            .filter(|x| x.kernel.contains("matvec") || x.kernel.contains("gemm"));
        let worst = products.map(|x| x.share_of_bound).reduce(f64::max).unwrap();
        assert!(worst < 0.05, "{model}: {worst}");
    }
}
