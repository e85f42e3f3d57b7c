//! What the host knows of how far a GPU's compute queue has come.
//!
//! An event costs the host about as much as a launch does. So a buffer does not end each use with
//! one. It notes the queue's [`Position`], and a later event, such as that of a read, covers it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use strata_core::Result;

use super::driver::{GpuEvent, NativeGpu, QueueKind};

/// A place in the compute queue, after all the work that had been queued when it was taken.
#[derive(Clone, Copy, Default)]
pub(super) struct Position(u64);

/// The progress of one GPU's compute queue.
pub(super) struct QueueProgress<G> {
    pub gpu: Arc<G>,
    /// The latest position that has been handed out.
    latest: AtomicU64,
    /// The latest position that the queue is known to have passed.
    passed: AtomicU64,
}

/// An event of the compute queue, and the position that it covers.
pub(super) struct Milestone<G: NativeGpu> {
    event: G::Event,
    position: Position,
}

impl<G: NativeGpu> QueueProgress<G> {
    pub fn new(gpu: &Arc<G>) -> Self {
        Self { gpu: gpu.clone(), latest: AtomicU64::new(0), passed: AtomicU64::new(0) }
    }

    pub fn position(&self) -> Position {
        Position(self.latest.fetch_add(1, SeqCst) + 1)
    }

    pub fn has_passed(&self, position: Position) -> bool {
        position.0 <= self.passed.load(SeqCst)
    }

    pub fn record(&self) -> Result<Milestone<G>> {
        let position = self.position();
        Ok(Milestone { event: self.gpu.record_event(QueueKind::Compute)?, position })
    }

    pub fn wait(&self, milestone: &Milestone<G>, deadline: Duration) -> Result<()> {
        milestone.event.wait(deadline)?;
        self.passed.fetch_max(milestone.position.0, SeqCst);
        Ok(())
    }
}
