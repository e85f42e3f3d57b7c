//! What `/health` and `/metrics` report.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use axum::http::StatusCode;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use strata_engine::Counters;
use strata_models::WeightFiles;
use tokio::sync::watch;

use crate::serve::error::{ApiError, Result, abbreviate, public_message};
use crate::serve::metrics::{self, Sample};
use crate::{Error, ErrorKind};

/// Clients choose the names of unknown fields, so there is a limit to how many are kept.
pub const MAX_UNKNOWN_FIELDS: usize = 100;

/// The health and metrics of a server or of one of its models, which handlers and the scheduler's
/// thread update.
pub struct Monitor {
    health: Mutex<Health>,
    /// The weights files that requests depend on.
    files: Mutex<WeightFiles>,
    counts: Mutex<Counts>,
    responses: Family<[(&'static str, u16); 1], Counter>,
    first_token: Histogram,
    embeddings: Counter,
    unknown_fields: Mutex<HashSet<String>>,
    /// Whether a broken model is unloaded, and then loaded again.
    is_reloaded: bool,
    /// Why only a new process can help. A server shares it with its models.
    fatal: watch::Sender<Option<String>>,
}

/// The counts of a model's schedulers.
#[derive(Default)]
struct Counts {
    /// Those of the last scheduler, if the model is a language model that has been loaded.
    current: Option<Counters>,
    /// The totals of the schedulers before it, by metric.
    earlier: HashMap<&'static str, u64>,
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
            files: files.into(),
            counts: Mutex::default(),
            responses: Family::default(),
            first_token: Histogram::new(exponential_buckets(0.005, 2.0, 16)),
            embeddings: Counter::default(),
            unknown_fields: Mutex::default(),
            is_reloaded: false,
            fatal: watch::Sender::new(None),
        }
    }

    /// Makes the monitor of one of this server's models. They share the time to the first token.
    pub fn for_model(&self) -> Self {
        Self {
            first_token: self.first_token.clone(),
            is_reloaded: true,
            fatal: self.fatal.clone(),
            ..Self::new(WeightFiles::default())
        }
    }

    /// Sets the weights files that requests depend on.
    pub fn watch(&self, files: WeightFiles) {
        *self.files.lock() = files;
    }

    /// Lets go of a model's files, and keeps its totals. One that was broken counts as failing
    /// until it is loaded again.
    pub fn record_unload(&self) {
        self.watch(WeightFiles::default());
        let Counts { current, earlier } = &mut *self.counts.lock();
        for (name, _, value) in current.as_mut().map(std::mem::take).into_iter().flat_map(totals) {
            *earlier.entry(name).or_default() += value;
        }
        let mut health = self.health.lock();
        if let Some(why) = health.broken.take() {
            health.is_failing = true;
            health.last_failure = Some(why);
        }
    }

    pub fn record_success(&self) {
        self.health.lock().is_failing = false;
    }

    /// Records a failed request, unless the request itself was at fault.
    pub fn record_failure(&self, error: &Error) {
        if error.kind() != ErrorKind::Input {
            tracing::error!("a request failed: {error}");
            self.record_fault(public_message(error));
        }
        if error.is_device_lost() {
            self.record_broken(&public_message(error));
        }
    }

    /// Records a failure that no request has caused.
    pub fn record_fault(&self, why: String) {
        let mut health = self.health.lock();
        health.is_failing = true;
        health.last_failure = Some(why);
        health.failures += 1;
    }

    /// Records that the model can run no more. That is fatal, unless it is loaded again or the cause
    /// is a changed file, which a new process would find changed too.
    pub fn record_broken(&self, why: &str) {
        self.mark_broken(why);
        if !self.is_reloaded && self.files.lock().check().is_ok() {
            self.record_fatal(why);
        }
    }

    fn mark_broken(&self, why: &str) {
        self.health.lock().broken.get_or_insert_with(|| why.into());
    }

    pub fn record_fatal(&self, why: &str) {
        self.fatal.send_modify(|first| _ = first.get_or_insert_with(|| why.into()));
    }

    /// Returns a future that is ready, with the cause, once only a new process can help.
    pub fn fatal_failure(&self) -> impl Future<Output = String> + Send + use<> {
        let mut fatal = self.fatal.subscribe();
        async move {
            let why = fatal.wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
            match why {
                Some(why) => why,
                None => std::future::pending().await,
            }
        }
    }

    pub fn record_counters(&self, counters: Counters) {
        self.counts.lock().current = Some(counters);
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

    pub fn is_broken(&self) -> bool {
        self.health.lock().broken.is_some()
    }

    pub fn last_failure(&self) -> Option<String> {
        let health = self.health.lock();
        health.broken.clone().or_else(|| health.last_failure.clone())
    }

    /// Finds out whether the last request failed because a weights file has changed.
    pub fn check_files_if_failing(&self) {
        let is_failing = self.health.lock().is_failing;
        if is_failing {
            self.check_files();
        }
    }

    fn check_files(&self) {
        // The lock is held throughout, so that the verdict cannot outlive the model.
        let files = self.files.lock();
        if let Err(changed) = files.check() {
            self.mark_broken(&public_message(&changed.into()));
        }
    }

    pub fn health(&self) -> (StatusCode, Value) {
        self.check_files();
        let Health { broken, is_failing, failures, last_failure } = &*self.health.lock();
        let (code, status) = match (broken, is_failing) {
            (Some(_), _) => (StatusCode::SERVICE_UNAVAILABLE, "broken"),
            (None, true) => (StatusCode::SERVICE_UNAVAILABLE, "failing"),
            (None, false) => (StatusCode::OK, "ok"),
        };
        let last_failure = broken.as_ref().or(last_failure.as_ref());
        (code, json!({"status": status, "failures": failures, "last_failure": last_failure}))
    }

    /// Returns the metrics of the model.
    pub fn samples(&self) -> Vec<Sample> {
        let embeddings = self.embeddings.get();
        let mut samples =
            vec![Sample::counter("embeddings", "Inputs embedded or reranked", embeddings)];
        let counts = self.counts.lock();
        for (name, help, value) in counts.current.into_iter().flat_map(gauges) {
            samples.push(Sample::gauge(name, help, value as u64));
        }
        for (name, help, value) in counts.current.into_iter().flat_map(totals) {
            let earlier = counts.earlier.get(name).unwrap_or(&0);
            samples.push(Sample::counter(name, help, earlier + value));
        }
        samples
    }

    /// Returns the server's metrics and those of its models, in the OpenMetrics text format.
    pub fn metrics(&self, is_healthy: bool, samples: Vec<Sample>) -> Result<String> {
        let mut registry = Registry::with_prefix("strata");
        let is_healthy = ConstGauge::new(i64::from(is_healthy));
        registry.register("healthy", "Whether /health answers 200", is_healthy);
        registry.register("http_responses", "Responses by status", self.responses.clone());
        let help = "From a request's arrival to its first token";
        registry.register("time_to_first_token_seconds", help, self.first_token.clone());
        metrics::register(&mut registry, samples);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .map_err(ApiError::internal)?;
        Ok(text)
    }
}

/// Returns the name, the description and the value of each count that goes up and down.
fn gauges(counters: Counters) -> Vec<(&'static str, &'static str, usize)> {
    let size = |bytes: u64| bytes.min(isize::MAX as u64) as usize;
    vec![
        ("requests_running", "Replies that are being generated", counters.running),
        ("requests_waiting", "Replies that wait for a place", counters.waiting),
        ("kv_pages", "Pages of the KV cache", counters.pages),
        ("kv_pages_in_use", "Pages that running replies hold", counters.pages_in_use),
        ("kv_pages_cached", "Pages that are kept for prefix reuse", counters.pages_cached),
        ("kv_pages_free", "Pages that hold nothing", counters.pages_free),
        ("states", "Slots of recurrent state", counters.states),
        ("states_in_use", "Slots that running replies hold", counters.states_in_use),
        ("states_cached", "Slots that are kept for prefix reuse", counters.states_cached),
        ("prompt_cache_pending", "Work that waits for the disk", counters.cache_pending),
        ("prompt_cache_ram_bytes", "The prompt cache in RAM", size(counters.cache_ram_bytes)),
        (
            "prompt_cache_ram_limit_bytes",
            "The most that it may take",
            size(counters.cache_ram_limit),
        ),
        ("prompt_cache_disk_bytes", "The prompt cache on disk", size(counters.cache_disk_bytes)),
        (
            "prompt_cache_disk_limit_bytes",
            "The most that it may take",
            size(counters.cache_disk_limit),
        ),
    ]
}

/// Returns the name, the description and the value of each count that only grows.
fn totals(counters: Counters) -> Vec<(&'static str, &'static str, u64)> {
    vec![
        ("restored_tokens", "Tokens that came from the prompt cache", counters.restored_tokens),
        ("prompt_cache_read_errors", "Files that were bad", counters.cache_read_errors),
        ("prompt_cache_write_errors", "Files that were not written", counters.cache_write_errors),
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
    ]
}
