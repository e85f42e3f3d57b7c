//! Copies from one GPU to another that do not pass through the host.

use std::sync::Arc;

use strata_core::{Buffer, Result};

use super::gpu::LevelZeroGpu;
use crate::native::{self, QueueKind};

impl LevelZeroGpu {
    /// Returns whether the driver lets this GPU read the memory of `peer`, which may be the same
    /// GPU.
    pub fn reaches(&self, peer: &Self) -> bool {
        let own = self.physical.device;
        let other = peer.physical.device;
        // SAFETY: it writes one byte.
        let ask = || self.make("finding peers", |f, to| unsafe { (f.can_reach)(own, other, to) });
        let is_peer = || *self.peers.lock().entry(other).or_insert_with(|| matches!(ask(), Ok(1)));
        self.context == peer.context && (own == other || is_peer())
    }

    /// Queues a copy from `peer`. It starts after the work that `peer` has queued, and that GPU's
    /// later work waits for it.
    pub fn copy_from_peer(
        self: &Arc<Self>,
        peer: &Arc<Self>,
        [from, to]: [&Buffer; 2],
        len: usize,
    ) -> Result<()> {
        let from = native::address_of(peer, from, 0, len)?;
        let to = native::address_of(self, to, 0, len)?;
        self.wait_for_peer(peer)?;
        // SAFETY: both have that many bytes, and each is freed only once its GPU's queue is idle.
        unsafe { self.copy(QueueKind::Compute, to, from, len) }?;
        peer.wait_for_peer(self)
    }
}
