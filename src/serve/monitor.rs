//! What `/health` and `/metrics` report.

use std::collections::HashSet;
use std::time::Duration;

use axum::http::StatusCode;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use strata_engine::Counters;
use strata_models::WeightFiles;

use crate::serve::error::{ApiError, Result, abbreviate, public_message};
use crate::{Error, ErrorKind};

/// Clients choose the names of unknown fields, so there is a limit to how many are kept.
pub const MAX_UNKNOWN_FIELDS: usize = 100;

/// The server's health and metrics, which handlers and the scheduler's thread update.
pub struct Monitor {
    health: Mutex<Health>,
    /// The weights files that requests depend on.
    files: WeightFiles,
    counters: Mutex<Option<Counters>>,
    responses: Family<[(&'static str, u16); 1], Counter>,
    first_token: Histogram,
    embeddings: Counter,
    unknown_fields: Mutex<HashSet<String>>,
}

/// The failures that decide what `/health` answers.
#[derive(Default)]
struct Health {
    /// Why no request can succeed any more.
    broken: Option<String>,
    /// Whether no request has succeeded since the last failure.
    is_failing: bool,
    failures: u64,
    last_failure: Option<String>,
}

impl Monitor {
    pub fn new(files: WeightFiles) -> Self {
        Self {
            health: Mutex::default(),
            files,
            counters: Mutex::default(),
            responses: Family::default(),
            first_token: Histogram::new(exponential_buckets(0.005, 2.0, 16)),
            embeddings: Counter::default(),
            unknown_fields: Mutex::default(),
        }
    }

    pub fn record_success(&self) {
        self.health.lock().is_failing = false;
    }

    /// Records a failed request, unless the request itself was at fault.
    pub fn record_failure(&self, error: &Error) {
        if error.kind() != ErrorKind::Input {
            tracing::error!("a request failed: {error}");
            let mut health = self.health.lock();
            health.is_failing = true;
            health.last_failure = Some(public_message(error));
            health.failures += 1;
        }
    }

    pub fn record_broken(&self, why: &str) {
        self.health.lock().broken.get_or_insert_with(|| why.into());
    }

    pub fn record_counters(&self, counters: Counters) {
        *self.counters.lock() = Some(counters);
    }

    pub fn record_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn record_first_token(&self, waited: Duration) {
        self.first_token.observe(waited.as_secs_f64());
    }

    pub fn record_embedding(&self) {
        self.embeddings.inc();
    }

    /// Warns of a field that has no effect, once for each name.
    pub fn record_unknown_field(&self, name: &str) {
        let mut known = self.unknown_fields.lock();
        let name = abbreviate(name);
        if known.len() < MAX_UNKNOWN_FIELDS && known.insert(name.clone()) {
            tracing::warn!("a request has the field {name:?}, which is unknown and has no effect");
        }
    }

    pub fn refuse_if_broken(&self) -> Result<()> {
        let Some(why) = self.health.lock().broken.clone() else { return Ok(()) };
        let message = format!("the server has to be restarted: {why}");
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code("device_failed"))
    }

    pub fn health(&self) -> (StatusCode, Value) {
        if let Err(changed) = self.files.check() {
            self.record_broken(&public_message(&changed.into()));
        }
        let Health { broken, is_failing, failures, last_failure } = &*self.health.lock();
        let (code, status) = match (broken, is_failing) {
            (Some(_), _) => (StatusCode::SERVICE_UNAVAILABLE, "broken"),
            (None, true) => (StatusCode::SERVICE_UNAVAILABLE, "failing"),
            (None, false) => (StatusCode::OK, "ok"),
        };
        let last_failure = broken.as_ref().or(last_failure.as_ref());
        (code, json!({"status": status, "failures": failures, "last_failure": last_failure}))
    }

    /// Returns the metrics in the OpenMetrics text format.
    pub fn metrics(&self) -> Result<String> {
        let mut registry = Registry::with_prefix("strata");
        let is_healthy = ConstGauge::new(i64::from(self.health().0.is_success()));
        registry.register("healthy", "Whether /health answers 200", is_healthy);
        registry.register("http_responses", "Responses by status", self.responses.clone());
        let help = "From a request's arrival to its first token";
        registry.register("time_to_first_token_seconds", help, self.first_token.clone());
        registry.register("embeddings", "Inputs embedded or reranked", self.embeddings.clone());
        if let Some(counters) = *self.counters.lock() {
            register(&mut registry, counters);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .map_err(ApiError::internal)?;
        Ok(text)
    }
}

fn register(registry: &mut Registry, counters: Counters) {
    for (name, help, value) in [
        ("requests_running", "Replies that are being generated", counters.running),
        ("requests_waiting", "Replies that wait for a place", counters.waiting),
        ("kv_pages", "Pages of the KV cache", counters.pages),
        ("kv_pages_in_use", "Pages that running replies hold", counters.pages_in_use),
        ("kv_pages_cached", "Pages that are kept for prefix reuse", counters.pages_cached),
        ("kv_pages_free", "Pages that hold nothing", counters.pages_free),
        ("states", "Slots of recurrent state", counters.states),
        ("states_in_use", "Slots that running replies hold", counters.states_in_use),
        ("states_cached", "Slots that are kept for prefix reuse", counters.states_cached),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    for (name, help, value) in [
        ("steps", "Passes through the model", counters.steps),
        ("prefill_tokens", "Prompt tokens that were computed", counters.prefill_tokens),
        ("reused_tokens", "Prompt tokens that were in the cache", counters.reused_tokens),
        ("generated_tokens", "Tokens that were generated", counters.generated_tokens),
        ("drafted_tokens", "Tokens that were drafted", counters.drafted_tokens),
        ("accepted_tokens", "Drafted tokens that were right", counters.accepted_tokens),
        ("requests_finished", "Replies that ended or were cancelled", counters.finished),
        ("requests_failed", "Replies that failed", counters.failed),
        ("preemptions", "Times that a reply gave up its pages", counters.preemptions),
        ("loops", "Replies that began to repeat themselves", counters.loops),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
}
