//! Estimates what drafts add to the time of a step, from the bytes that the step reads.
//!
//! Decoding is bound by memory, so every cost is counted as bytes of the device's own memory.

use strata_core::offload::Activity;
use strata_core::{DeviceKind, Graph, Op, Sizes};

use crate::Engine;

/// What one more row adds to the time of the weights that all rows share, on a GPU and on the CPU.
const GPU_ROW_COST: f32 = 0.15;
const CPU_ROW_COST: f32 = 0.4;
/// The part of a row's experts that the rows before it have not chosen.
const NEW_EXPERTS: f32 = 0.8;
/// How many times longer a missed expert takes than a cached one.
const MISS_FACTOR: f32 = 16.0;
/// The time that a discrete GPU takes to start a matrix product and the small kernels around it.
const LAUNCH_BYTES: f32 = 8e6;
/// The extra cost of any step with drafts, in plain steps. It is a margin for the estimates, and
/// the price of not being queued ahead. A step that waits for the host anyway loses less.
const VERIFY_COST: f32 = 0.2;
const WAITING_VERIFY_COST: f32 = 0.05;
/// The miss rate of an expert cache until a decode step has been counted.
const FIRST_MISS_RATE: f32 = 0.5;
/// What is left of the counts of choices after each further step.
const COUNT_DECAY: f32 = 0.9;

/// The bytes that one token takes through the model, or through its MTP head.
#[derive(Clone, Copy, Default)]
struct Traffic {
    shared: f32,
    experts: f32,
}

impl Traffic {
    /// Returns the traffic of the model and of the head.
    fn of(graph: &Graph, launch_bytes: f32) -> [Self; 2] {
        let mut parts = [Self::default(); 2];
        for node in graph.nodes() {
            let input = |index: usize| &graph[node.inputs[index]].ty;
            let weights = || input(1).resolve(&Sizes::new()).ok();
            let traffic = &mut parts[node.part.min(1)];
            match node.op {
                Op::MatMul => {
                    traffic.shared += launch_bytes + weights().map_or(0.0, |x| x.bytes() as f32);
                }
                Op::ExpertMatMul { .. } => {
                    let chosen = input(2).shape.last().and_then(|len| len.fixed()).unwrap_or(1);
                    let bytes = weights().map_or(0, |x| x.bytes() / x.shape[0] * chosen);
                    traffic.shared += launch_bytes;
                    traffic.experts += bytes as f32;
                }
                _ => {}
            }
        }
        parts
    }
}

/// The costs of drafting for one request, as fractions of a plain decode step.
pub(super) struct DraftCosts {
    model: Traffic,
    head: Traffic,
    shared_row_cost: f32,
    /// The cost of a row, if the user has set it.
    set_row_cost: Option<f32>,
    pub verify: f32,
    /// The expert cache's totals when they were last counted.
    counted: Option<Activity>,
    /// Moving sums of the request's expert choices, and of those that missed the cache.
    choices: f32,
    misses: f32,
}

impl DraftCosts {
    pub fn new(engine: &Engine) -> Self {
        let kinds = || strata_core::members(engine.device()).iter().map(|x| x.info().kind);
        let uses_cpu = kinds().any(|kind| matches!(kind, DeviceKind::Cpu | DeviceKind::Software));
        let is_discrete = kinds().all(|kind| kind == DeviceKind::Discrete);
        let has_expert_cache = engine.activity().is_some();
        let is_waiting = has_expert_cache || (engine.host_rows.is_needed() && !uses_cpu);
        let [model, head] =
            Traffic::of(engine.graph(), if is_discrete { LAUNCH_BYTES } else { 0.0 });
        Self {
            model,
            head,
            shared_row_cost: if uses_cpu { CPU_ROW_COST } else { GPU_ROW_COST },
            set_row_cost: engine.layout().drafts.row_cost,
            verify: if is_waiting { WAITING_VERIFY_COST } else { VERIFY_COST },
            counted: None,
            choices: 1.0,
            misses: if has_expert_cache { FIRST_MISS_RATE } else { 0.0 },
        }
    }

    /// Counts the hits and misses since the last call. It is called before each decode step.
    pub fn count(&mut self, activity: Option<Activity>) {
        if let Some((now, then)) = activity.zip(self.counted) {
            let step = now - then;
            self.choices = COUNT_DECAY * self.choices + step.choices() as f32;
            self.misses = COUNT_DECAY * self.misses + (step.choices() - step.hits) as f32;
        }
        self.counted = activity;
    }

    /// Returns the cost of so many more `rows`, of which `drafts` are not padding. Rows share most
    /// weights, but few of their experts. Padding has no experts of its own.
    pub fn rows(&self, rows: usize, drafts: usize) -> f32 {
        let bytes = rows as f32 * self.shared_row_cost * self.model.shared
            + drafts as f32 * NEW_EXPERTS * self.experts(self.model);
        self.set_row_cost.map_or(bytes / self.total(self.model), |cost| rows as f32 * cost)
    }

    /// Returns the cost of one run of the MTP head.
    pub fn head(&self) -> f32 {
        self.total(self.head) / self.total(self.model)
    }

    fn experts(&self, traffic: Traffic) -> f32 {
        traffic.experts * (1.0 + (MISS_FACTOR - 1.0) * self.misses / self.choices)
    }

    fn total(&self, traffic: Traffic) -> f32 {
        (traffic.shared + self.experts(traffic)).max(1.0)
    }
}
