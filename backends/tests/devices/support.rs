//! What the tests of native backends share.

#![allow(dead_code, reason = "a build may lack the backends that use it")]

use std::collections::HashSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};

use rayon::prelude::*;
use strata_core::conformance::{self, TinyDecoder};
use strata_core::decoder::{KvCacheShape, LOGITS, SEQUENCES, TOKENS, WANTED};
use strata_core::reference::ReferenceDevice;
use strata_core::task::{Access, Task};
use strata_core::{DType, Session, Sizes};
use strata_core::{Device, Kernel, Result};
use strata_shaders::{Dispatch, Shader, Shaders, Target, WeightLayout};

/// Returns what a test needs, or `None` after saying why the test is skipped. With the backend
/// listed in `STRATA_REQUIRE`, a skip is a failure.
pub fn needed<T>(backend: &str, found: std::result::Result<T, impl Display>) -> Option<T> {
    let required = std::env::var("STRATA_REQUIRE").unwrap_or_default();
    let skip = |why: &_| {
        assert!(!required.split(',').any(|name| name == backend), "{why}");
        // The harness hides `eprintln!` in a test that passes.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        std::io::stderr().write_all(format!("SKIPPED {test}: {why}\n").as_bytes()).unwrap();
    };
    found.inspect_err(skip).ok()
}

/// Runs the cases that `wanted` accepts, and fails with those that are wrong.
pub fn conform(device: &Arc<dyn Device>, choice: usize, wanted: impl Fn(&str) -> bool) {
    let mut cases = conformance::capture();
    cases.extend(conformance::ops());
    cases.retain(|case| wanted(&case.name));
    let results = cases.iter().map(|case| (case.name.clone(), case.run(device, choice)));
    let report = conformance::SuiteReport { results: results.collect() };
    println!("{}, choice {choice}:\n{report}", device.info());
    assert!(report.passed(), "{}: {:?}", device.info(), Vec::from_iter(report.failures()));
}

/// A shader as a backend would print it.
#[derive(Clone)]
pub struct ShaderSample {
    /// The name of a kernel that it is part of.
    pub kernel: String,
    pub shader: Arc<Shader>,
    pub weights: Vec<u32>,
}

/// Returns each shader that `tasks` need on a target, once.
pub fn samples(target: &Target, tasks: &[Task]) -> Vec<ShaderSample> {
    let shaders = Shaders::new(target.clone());
    let of_task = |task: &Task| {
        let plan = shaders.select(task, 0).unwrap().unwrap();
        let is_weight =
            |at: usize| task.operands.get(at).is_some_and(|x| x.access == Access::Weight);
        let sample = |dispatch: &Dispatch| {
            let bindings = (0..).zip(&dispatch.bindings);
            let weights = bindings.filter(|(_, x)| is_weight(x.buffer)).map(|(i, _)| i).collect();
            ShaderSample { kernel: plan.name.clone(), shader: dispatch.shader.clone(), weights }
        };
        let repacks = task.operands.iter().filter(|x| x.access == Access::Weight).map(|weight| {
            let repack =
                shaders.repack(&WeightLayout::new(&weight.spec, target).unwrap(), 64).unwrap();
            ShaderSample {
                kernel: weight.spec.dtype.to_string(),
                shader: repack.shader,
                weights: vec![],
            }
        });
        plan.dispatches.iter().map(sample).chain(repacks).collect::<Vec<_>>()
    };
    let mut all: Vec<_> = tasks.par_iter().flat_map(of_task).collect();
    let shader = shaders.scatter(64).unwrap().shader;
    all.push(ShaderSample { kernel: "scatter".into(), shader, weights: vec![] });
    let mut seen = HashSet::new();
    all.retain(|sample| seen.insert(sample.shader.clone()));
    all
}

/// Every task of the conformance suite.
pub fn suite_tasks() -> &'static [Task] {
    static TASKS: LazyLock<Vec<Task>> = LazyLock::new(|| {
        let spy = Arc::new(Spy::default());
        let report = conformance::run(&(spy.clone() as Arc<dyn Device>), "", 0);
        assert!(report.passed(), "{report}");
        spy.tasks()
    });
    &TASKS
}

/// The tasks of one layer of an 8B model, for decode and for prefill.
pub fn model_tasks() -> &'static [Task] {
    static TASKS: LazyLock<Vec<Task>> = LazyLock::new(|| {
        let layer = TinyDecoder {
            weights: DType::Q4_K,
            layers: 1,
            hidden_size: 4096,
            intermediate_size: 14336,
            heads: 32,
            kv_heads: 8,
            head_dim: 128,
            ..TinyDecoder::default()
        };
        let cache =
            KvCacheShape { dtype: DType::F16, page_size: 64, pages: 64, pages_per_sequence: 64 };
        let spy = Arc::new(Spy::default());
        let session = Session::new(layer.graph(cache).unwrap(), spy.clone()).unwrap();
        for tokens in [1, 2048] {
            let sizes = Sizes::new().with(TOKENS, tokens).with(SEQUENCES, 1).with(WANTED, 1);
            session.plan(&sizes, &[LOGITS]).unwrap();
        }
        spy.tasks()
    });
    &TASKS
}

/// The reference device, with a record of the tasks that it compiles.
#[derive(Default)]
pub struct Spy(ReferenceDevice, Mutex<Vec<Task>>);

impl Spy {
    /// Returns the tasks, in an order that does not depend on threads.
    pub fn tasks(&self) -> Vec<Task> {
        let mut tasks = self.1.lock().unwrap().clone();
        tasks.sort_by_cached_key(|task| format!("{:?} {:?}", task.operands, task.work));
        tasks
    }
}

impl strata_core::wrapper::Wrapper for Spy {
    fn inner(&self) -> &dyn Device {
        &self.0
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        self.1.lock().unwrap().push(task.clone());
        self.0.compile(task, choice)
    }
}
