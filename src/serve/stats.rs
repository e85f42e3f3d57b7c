//! What `/stats` reports about a language model: its speed, its memory and its expert cache.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use strata_core::offload::Activity;
use strata_core::{Device, DeviceKind};
use strata_engine::{Counters, Engine, Memory};

/// The figures of one model, which its scheduler's thread updates after each step.
pub struct Stats {
    memory: Memory,
    sequences: usize,
    /// These are weak, so that a device is freed with its engine.
    devices: Vec<Weak<dyn Device>>,
    /// What the expert cache had done before the first request, such as for the gate.
    experts_at_start: Activity,
    totals: Mutex<Totals>,
}

/// The totals since the model was loaded.
#[derive(Clone, Copy, Default)]
struct Totals {
    counters: Counters,
    prefill: Phase,
    decode: Phase,
    experts: Option<Activity>,
    /// Whether prompt tokens have been queued since the last token was generated.
    is_prefilling: bool,
}

/// The tokens of prefill or of decoding, and the time that their steps took.
#[derive(Clone, Copy, Default)]
struct Phase {
    tokens: u64,
    time: Duration,
}

impl Stats {
    /// Starts counting for an engine whose buckets are prepared.
    pub fn new(engine: &Engine, counters: Counters) -> crate::Result<Self> {
        let experts = engine.activity();
        Ok(Self {
            memory: engine.memory()?,
            sequences: engine.sequences(),
            devices: strata_core::members(engine.device()).iter().map(Arc::downgrade).collect(),
            experts_at_start: experts.unwrap_or_default(),
            totals: Mutex::new(Totals { counters, experts, ..Totals::default() }),
        })
    }

    /// Records one step of the scheduler. A step that has any prompt tokens counts as prefill.
    pub fn record_step(&self, time: Duration, counters: Counters, experts: Option<Activity>) {
        let mut totals = self.totals.lock();
        let prefilled = counters.prefill_tokens - totals.counters.prefill_tokens;
        let generated = counters.generated_tokens - totals.counters.generated_tokens;
        // Prompt tokens are counted when they are queued, which may be a step before they run.
        let is_prefill = prefilled > 0 || totals.is_prefilling;
        let (phase, tokens) = match is_prefill {
            true => (&mut totals.prefill, prefilled),
            false => (&mut totals.decode, generated),
        };
        phase.tokens += tokens;
        // A step with no reply under way only serves the prompt cache.
        if generated > 0 || counters.running > 0 {
            phase.time += time;
        }
        totals.is_prefilling = is_prefill && generated == 0 && counters.running > 0;
        totals.counters = counters;
        totals.experts = experts;
    }

    /// Returns the model's entry in `/stats`. It asks the drivers for their free memory, so it may
    /// block.
    pub fn report(&self, names: &[String]) -> Value {
        let Totals { counters, prefill, decode, experts, .. } = *self.totals.lock();
        let devices = self.devices.iter().filter_map(Weak::upgrade);
        json!({
            "names": names,
            "prefill": {"tokens": prefill.tokens, "seconds": prefill.time.as_secs_f64()},
            "decode": {"tokens": decode.tokens, "seconds": decode.time.as_secs_f64()},
            "replies": {
                "running": counters.running,
                "waiting": counters.waiting,
                "sequences": self.sequences,
            },
            "kv_pages": {
                "total": counters.pages,
                "in_use": counters.pages_in_use,
                "cached": counters.pages_cached,
            },
            "memory": {
                "weights": self.memory.weights,
                "kv": self.memory.kv,
                "scratch": self.memory.scratch,
            },
            "devices": Vec::from_iter(devices.map(|device| device_report(&*device))),
            "experts": experts.map(|experts| experts_report(experts - self.experts_at_start)),
        })
    }
}

/// Returns the body of `/stats`, given the entry of each language model that is loaded.
pub fn report(models: Vec<Value>) -> Value {
    let ram = strata_backends::system::read_ram("/".as_ref());
    let ram = ram.map(|ram| json!({"total": ram.total, "free": ram.available}));
    json!({"models": models, "ram": ram})
}

fn device_report(device: &dyn Device) -> Value {
    let info = device.info();
    json!({
        "name": info.name,
        "backend": info.backend,
        "is_cpu": info.kind == DeviceKind::Cpu,
        "total": info.memory,
        "free": device.memory_info().free,
    })
}

fn experts_report(activity: Activity) -> Value {
    json!({
        "hits": activity.hits,
        "over_bus": activity.sent,
        "on_cpu": activity.helped,
        "bus_bytes": activity.bus_bytes,
        "gpu_s": activity.gpu.as_secs_f64(),
        "cpu_s": activity.cpu.as_secs_f64(),
        "transfer_s": activity.transfer.as_secs_f64(),
    })
}
