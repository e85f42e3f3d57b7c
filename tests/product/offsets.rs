//! Tensors that are too large for one binding, or for 32-bit offsets.

use std::sync::Arc;

use strata_backends::wgpu::{WgpuDevice, WgpuOptions};
use strata_core::compare::{TASK_ERROR, relative_error};
use strata_core::conformance::random::{Rng, tensor};
use strata_core::reference::{Interpreter, ReferenceDevice};
use strata_core::{Builder, DType, Gate, Graph, Mode, Result, Session, Sizes, Tensor, dims};
use strata_engine::expert_cache::{ExpertCache, ExpertCacheOptions};

use crate::support::{cpu, open_or_skip};

/// A row of `weight`, and its product with all of `weight`, as with a tied head.
fn tied_head(weight: Tensor) -> Result<Graph> {
    let g = Builder::new();
    let weight = g.constant("weight", weight);
    let row = g.gather(weight, g.input("id", DType::U32, dims![1])?)?;
    g.output("y", g.matmul(row, weight)?)?;
    Ok(g.finish())
}

fn run(mut session: Session, id: u32, gate: Gate) -> Result<Vec<f32>> {
    session.options.gate = gate;
    let mut program = session.prepare(&Sizes::new(), &["y"])?;
    program.write_u32("id", 0, &[id])?;
    program.run(Mode::Eager)?;
    Ok(program.read("y")?.to_f32())
}

/// Only the row that is written takes RAM.
#[test]
#[cfg(target_os = "linux")]
fn a_weight_beyond_4_gib_does_not_wrap() -> Result<()> {
    let (rows, len) = ((1 << 18) + 1, 1 << 12);
    let mut values = vec![0.0; rows * len];
    values[(rows - 1) * len..].fill(0.5);
    let graph = tied_head(Tensor::from_f32(&[rows, len], values)?)?;
    let y = run(Session::new(graph, cpu())?, rows as u32 - 1, Gate::Open)?;
    assert_eq!([y[0], y[rows - 1]], [0.0, 1024.0]);
    Ok(())
}

#[test]
fn a_weight_in_slabs_gives_the_same_results() -> Result<()> {
    if open_or_skip("wgpu", "a_weight_in_slabs_gives_the_same_results").is_none() {
        return Ok(());
    }
    let mut options = WgpuOptions::default();
    options.max_binding_bytes = Some(32 << 10);
    let device = Arc::new(WgpuDevice::open_with(0, &options)?);
    let graph = tied_head(tensor(&mut Rng::with_seed(1), DType::F16, &[700, 64], 1.0)?)?;
    for id in [0, 255, 256, 699] {
        let inputs = [("id", Tensor::from_u32(&[1], vec![id])?)];
        let expected = Interpreter::new(&graph).run(&Sizes::new(), &inputs)?["y"].to_f32();
        let found = run(Session::new(graph.clone(), device.clone())?, id, Gate::Refuse)?;
        assert!(relative_error(&found, &expected, 700) < TASK_ERROR, "row {id}");
    }
    Ok(())
}

/// Nine slots in three slabs, for experts of 20 rows, which share tiles with their neighbours.
#[test]
fn an_expert_cache_in_several_slabs_is_right() {
    let Some(_) = open_or_skip("wgpu", "an expert cache in several slabs") else { return };
    let mut rng = Rng::with_seed(3);
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims![1, 64]).unwrap();
    let stack = g.constant("stack", tensor(&mut rng, DType::F16, &[12, 20, 64], 1.0).unwrap());
    let ids = g.input("ids", DType::U32, dims![1, 4]).unwrap();
    g.output("y", g.expert_matmul(x, stack, ids, None).unwrap()).unwrap();

    let mut small = WgpuOptions::default();
    small.max_binding_bytes = Some(8192);
    small.checked = true;
    let gpu = Arc::new(WgpuDevice::open_with(0, &small).unwrap());
    let options = ExpertCacheOptions { share: 0.75, bus_share: Some(0.6), ..Default::default() };
    let graph = g.finish();
    let cache = ExpertCache::wrap(gpu, cpu(), options).unwrap();
    let mut programs = [cache.clone(), Arc::new(ReferenceDevice::default())].map(|device| {
        Session::new(graph.clone(), device).unwrap().prepare(&Sizes::new(), &["y"]).unwrap()
    });
    for _ in 0..60 {
        let ids = [0; 4].map(|_| rng.u32(..12));
        let x = tensor(&mut rng, DType::F32, &[1, 64], 1.0).unwrap();
        let [found, expected] = programs.each_mut().map(|program| {
            program.write("x", &x).unwrap();
            program.write_u32("ids", 0, &ids).unwrap();
            program.run(Mode::Eager).unwrap();
            program.read("y").unwrap().to_f32()
        });
        assert!(relative_error(&found, &expected, 20) < TASK_ERROR, "{ids:?}");
    }
    let done = cache.expert_cache().unwrap().activity();
    assert!(done.hits > 0 && done.sent > 0 && done.helped > 0, "{done:?}");
}
