//! Prefill chunks that shrink, so that no launch comes near the driver's timeout.

use std::sync::Arc;

use strata_core::{Cost, Device, DriverLimits};
use strata_engine::{Config, Engine, Event, Request, Scheduler};

use crate::sparse_files::sparse_file_model;
use crate::support::*;

/// The CPU, as if its driver allowed this many operations in one submission.
pub struct Limited(pub Arc<dyn Device>, pub f64);

impl strata_core::wrapper::Wrapper for Limited {
    fn inner(&self) -> &dyn Device {
        &*self.0
    }

    fn driver_limits(&self) -> DriverLimits {
        let submission = Some(Cost { bytes: f64::INFINITY, flops: self.1 });
        DriverLimits { submission, ..DriverLimits::default() }
    }
}

#[test]
fn a_chunk_is_the_largest_within_the_bound_at_every_depth() {
    const CONTEXT: usize = 131_072;
    let model = sparse_file_model(false);
    let path = model.path().join("config.json");
    let mut settings: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    settings["max_position_embeddings"] = CONTEXT.into();
    std::fs::write(path, settings.to_string()).unwrap();
    let engine = |bound, driver_timeout| {
        let mut config = Config::default();
        config.context = Some(CONTEXT);
        config.prefill_chunk = Some(2048);
        config.driver_timeout = driver_timeout;
        Engine::new(&checkpoint(model.path()), Arc::new(Limited(cpu(), bound)), &config).unwrap()
    };
    // The model has 4,096 elements in a row of queries, and a gate and an up matrix of 65,536 rows.
    let largest_launch = |rows: usize, depth: usize| {
        let pairs: usize = (depth + 1..=depth + rows).sum();
        (4 * 4096 * pairs).max(2 * 2 * 65_536 * 4096 * rows) as f64
    };
    for (bound, timeout, allowed) in
        [(1e12, None, 1e12), (2.5e11, None, 2.5e11), (1e12, Some(1), 5e11)]
    {
        let engine = engine(bound, timeout);
        for depth in (0..CONTEXT).step_by(61) {
            let rows = engine.chunk_at(depth);
            assert!(largest_launch(rows, depth) <= allowed, "{rows} rows at {depth}");
            assert!(largest_launch(2 * rows, depth) > allowed, "{rows} rows at {depth}");
        }
    }
    assert_eq!(engine(1e12, Some(0)).chunk_at(CONTEXT - 2048), 2048);
}

#[test]
fn every_way_to_run_a_prompt_takes_the_smaller_chunks_and_is_right() {
    let (tokens, expected) = expected("qwen3");
    let device: Arc<dyn Device> = Arc::new(Limited(cpu(), 2e6));
    let start = || engine("qwen3", &device, |config| config.context = Some(1024));
    let mut engine = start();
    assert_close(&score(&mut engine, &tokens, 40), &expected[40..], "scored");

    let prompt = tokens.repeat(6);
    let mut ends = vec![0];
    while let Some(&done) = ends.last().filter(|&&done| done < prompt.len()) {
        ends.push((done + engine.chunk_at(done)).min(prompt.len()));
    }
    assert!(engine.chunk_at(prompt.len()) < engine.chunk_at(0));
    let inner = |mut all: Vec<usize>| {
        all.retain(|done| (1..prompt.len()).contains(done));
        all
    };
    let request = || Request::new(prompt.clone(), 1);
    let mut alone = Vec::new();
    start().generate(request(), |done, _| alone.push(done)).unwrap();
    assert_eq!(inner(alone), inner(ends.clone()));

    let mut scheduler = Scheduler::new(start()).unwrap();
    scheduler.submit(request(), None).unwrap();
    let mut served = Vec::new();
    while !scheduler.is_idle() {
        served.extend(scheduler.step().into_iter().filter_map(|(_, event)| match event {
            Event::Prefill { done, .. } => Some(done),
            _ => None,
        }));
    }
    assert_eq!(inner(served), inner(ends));
}
