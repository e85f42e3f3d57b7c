//! What `/v1/models`, `/health` and `/metrics` say of a pool's models.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::Pool;
use super::slots::Slot;
use crate::serve::kind::Task;
use crate::serve::metrics::Sample;
use crate::serve::monitor::Monitor;
use crate::serve::state::ModelStatus;

impl Pool {
    pub fn status(&self, index: usize) -> ModelStatus {
        let slots = self.shared.slots.lock();
        let slot = &slots.all[index];
        let state = match (&slot.resident, &slot.failure) {
            (Some(_), _) => "loaded",
            _ if slots.loading == Some(index) || slots.waiting_for(index) > 0 => "loading",
            (None, Some(_)) => "failed",
            (None, None) => "unloaded",
        };
        ModelStatus {
            state,
            context: slot.context,
            generates_text: slot.kind.may_do(Task::Generate),
            last_failure: slot.monitor.last_failure(),
        }
    }

    /// Returns the answer of `/health`. It is a 503 only if every model is failing, since a restart
    /// would cut off the requests for the others. It needs no key, so it lists no models.
    pub fn health(&self) -> (StatusCode, Value) {
        let reports: Vec<_> = self.monitors().iter().map(|(_, monitor)| monitor.health()).collect();
        let failing: Vec<_> = reports.iter().filter(|(code, _)| !code.is_success()).collect();
        let (code, status) = match failing.len() {
            0 => (StatusCode::OK, "ok"),
            count if count < reports.len() => (StatusCode::OK, "degraded"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "failing"),
        };
        let failures: u64 = reports.iter().filter_map(|(_, x)| x["failures"].as_u64()).sum();
        let failing_first = failing.iter().copied().chain(&reports);
        let last_failure = failing_first.map(|(_, x)| &x["last_failure"]).find(|x| !x.is_null());
        let loaded = self.shared.slots.lock().residents().count();
        let report = json!({
            "status": status,
            "failures": failures,
            "last_failure": last_failure,
            "models": {"total": reports.len(), "loaded": loaded, "failing": failing.len()},
        });
        (code, report)
    }

    /// Returns each model's metrics, labelled with its name, and the budget of each memory.
    pub fn samples(&self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for (name, monitor) in self.monitors() {
            let is_healthy = monitor.health().0.is_success().into();
            let healthy = Sample::gauge("model_healthy", "Whether the model works", is_healthy);
            let own = monitor.samples().into_iter().chain([healthy]);
            samples.extend(own.map(|sample| sample.with_label("model", &name)));
        }
        let slots = self.shared.slots.lock();
        for (index, slot) in slots.all.iter().enumerate() {
            let own = slot_samples(slot, slots.waiting_for(index)).into_iter();
            samples.extend(own.map(|sample| sample.with_label("model", &slot.name)));
        }
        let claims = slots.residents().flat_map(|(_, resident)| resident.footprint.claims());
        let limits: BTreeMap<_, _> = claims.map(|(memory, claim)| (memory, claim.limit)).collect();
        for (memory, limit) in limits.into_iter().filter(|&(_, limit)| limit < u64::MAX) {
            let budget = Sample::gauge("memory_budget_bytes", "What all models may take", limit);
            samples.push(budget.with_label("memory", memory));
        }
        samples
    }

    fn monitors(&self) -> Vec<(String, Arc<Monitor>)> {
        let slots = self.shared.slots.lock();
        slots.all.iter().map(|slot| (slot.name.clone(), slot.monitor.clone())).collect()
    }
}

fn slot_samples(slot: &Slot, waiting: usize) -> Vec<Sample> {
    let mut samples = vec![
        Sample::gauge(
            "model_loaded",
            "Whether the model is loaded",
            slot.resident.is_some().into(),
        ),
        Sample::gauge("model_requests_waiting", "Requests that wait for a load", waiting as u64),
        Sample::counter("model_loads", "Times that the model was loaded", slot.loads),
        Sample::counter("model_unloads", "Times that the model was unloaded", slot.unloads),
    ];
    for (memory, claim) in slot.resident.iter().flat_map(|resident| resident.footprint.claims()) {
        let bytes = Sample::gauge("model_memory_bytes", "What the model's plan takes", claim.bytes);
        samples.push(bytes.with_label("memory", memory));
    }
    samples
}
