//! Reports how far the slow parts of a first start have come.

use parking_lot::Mutex;

/// The `tracing` target of progress. An event has a message such as `compiling kernels`, and the
/// counts `done` and `total`. The two are equal in the last event, even after a failure.
pub const PROGRESS: &str = "strata::progress";

/// A count of finished items, which several threads may advance.
pub(crate) struct Progress {
    what: &'static str,
    done: Mutex<usize>,
    total: usize,
}

impl Progress {
    pub fn start(what: &'static str, total: usize) -> Self {
        let progress = Self { what, done: Mutex::new(0), total };
        progress.report(0);
        progress
    }

    pub fn advance(&self) {
        // The lock keeps the events in order.
        let mut done = self.done.lock();
        *done += 1;
        self.report(*done);
    }

    fn report(&self, done: usize) {
        tracing::trace!(target: PROGRESS, done, total = self.total, "{}", self.what);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if *self.done.get_mut() < self.total {
            self.report(self.total);
        }
    }
}
