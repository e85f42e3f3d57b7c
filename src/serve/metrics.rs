//! The values of metrics at one moment, and their way into a Prometheus registry.

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

/// The value of one metric for one set of labels.
pub struct Sample {
    name: &'static str,
    help: &'static str,
    labels: Labels,
    value: u64,
    is_counter: bool,
}

impl Sample {
    pub fn gauge(name: &'static str, help: &'static str, value: u64) -> Self {
        Self { name, help, labels: Labels::new(), value, is_counter: false }
    }

    pub fn counter(name: &'static str, help: &'static str, value: u64) -> Self {
        Self { is_counter: true, ..Self::gauge(name, help, value) }
    }

    /// Adds a label before those that it has.
    pub fn with_label(mut self, label: &'static str, value: &str) -> Self {
        self.labels.insert(0, (label, value.into()));
        self
    }
}

/// Registers the samples of each name as one metric.
pub fn register(registry: &mut Registry, mut samples: Vec<Sample>) {
    samples.sort_by_key(|sample| sample.name);
    for group in samples.chunk_by(|a, b| a.name == b.name) {
        let Sample { name, help, value, is_counter, .. } = group[0];
        match (is_counter, group[0].labels.is_empty()) {
            (true, true) => registry.register(name, help, ConstCounter::new(value)),
            (false, true) => registry.register(name, help, ConstGauge::new(value as i64)),
            (true, false) => {
                let family = Family::<Labels, Counter>::default();
                for sample in group {
                    family.get_or_create(&sample.labels).inc_by(sample.value);
                }
                registry.register(name, help, family);
            }
            (false, false) => {
                let family = Family::<Labels, Gauge>::default();
                for sample in group {
                    family.get_or_create(&sample.labels).set(sample.value as i64);
                }
                registry.register(name, help, family);
            }
        }
    }
}
