//! Shows progress while kernels are compiled and checked.

use std::fmt;

use parking_lot::Mutex;
use strata_core::PROGRESS;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::io::console::Progress;

/// Returns the layer that turns the library's events into a bar.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    KernelBar::default().with_filter(Targets::new().with_target(PROGRESS, Level::TRACE))
}

#[derive(Default)]
struct KernelBar(Mutex<Option<Progress>>);

impl<S: Subscriber> Layer<S> for KernelBar {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut report = Report::default();
        event.record(&mut report);
        let Report { what, done, total } = report;
        let mut bar = self.0.lock();
        if done < total {
            bar.get_or_insert_with(|| Progress::counting("done")).show(&what, done, total);
        } else {
            *bar = None;
        }
    }
}

/// The fields of one event.
#[derive(Default)]
struct Report {
    what: String,
    done: u64,
    total: u64,
}

impl Visit for Report {
    fn record_u64(&mut self, field: &Field, value: u64) {
        *if field.name() == "done" { &mut self.done } else { &mut self.total } = value;
    }

    fn record_debug(&mut self, _: &Field, message: &dyn fmt::Debug) {
        self.what = format!("{message:?}");
    }
}
