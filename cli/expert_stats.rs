//! What the expert cache did in some stretch of time, for `run`, `chat` and `bench`.

use std::time::Duration;

use serde_json::{Value, json};
use strata_core::offload::Activity;
use strata_engine::Bytes;

/// Returns the expert cache's activity over a stretch of time, for `--json`.
pub fn json((done, elapsed): (Activity, Duration)) -> Value {
    json!({
        "hit_rate": done.hit_rate(),
        "hits": done.hits,
        "over_bus": done.sent,
        "on_cpu": done.helped,
        "bus_bytes": done.bus_bytes,
        "gpu_s": done.gpu.as_secs_f64(),
        "cpu_s": done.cpu.as_secs_f64(),
        "transfer_s": done.transfer.as_secs_f64(),
        "idle_s": done.idle(elapsed).as_secs_f64(),
    })
}

/// Returns the same as one line of text. `name` is the phase, such as prefill.
pub fn line(name: &str, (done, elapsed): (Activity, Duration)) -> String {
    let [hits, sent, helped] = percents([done.hits, done.sent, done.helped].map(|x| x as f64));
    let times = [done.gpu, done.cpu, done.transfer, done.idle(elapsed)];
    let [gpu, cpu, transfer, idle] = percents(times.map(|time| time.as_secs_f64()));
    format!(
        "{name} experts: {hits} hits, {sent} over the bus ({}), {helped} on the CPU; \
         time: GPU {gpu}, CPU {cpu}, transfer {transfer}, idle {idle}",
        Bytes(done.bus_bytes)
    )
}

fn percents<const N: usize>(parts: [f64; N]) -> [String; N] {
    let whole = parts.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    parts.map(|part| format!("{:.0}%", 100.0 * part / whole))
}
