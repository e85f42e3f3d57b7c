//! Copies from one card to another that do not pass through the host.

use std::sync::Arc;

use strata_core::{Buffer, Result};

use super::gpu::Gpu;
use crate::common::lock;
use crate::native::{self, Queue};

impl Gpu {
    /// Whether the driver lets this card read the memory of `peer`, which may be the same card.
    pub fn reaches(&self, peer: &Self) -> bool {
        let (own, other) = (self.card.device, peer.card.device);
        // SAFETY: it writes one byte.
        let ask = || self.make("finding peers", |f, to| unsafe { (f.can_reach)(own, other, to) });
        let is_peer = || *lock(&self.peers).entry(other).or_insert_with(|| matches!(ask(), Ok(1)));
        self.context == peer.context && (own == other || is_peer())
    }

    /// This card pulls the bytes once `peer` has made them, and `peer` goes on once they are gone.
    pub fn pull(
        self: &Arc<Self>,
        peer: &Arc<Self>,
        [from, to]: [&Buffer; 2],
        len: usize,
    ) -> Result<()> {
        let (from, to) = (native::span(peer, from, 0, len)?, native::span(self, to, 0, len)?);
        self.follow_peer(peer)?;
        // SAFETY: both have that many bytes, and each is freed only once its card's queue is idle.
        unsafe { self.copy(Queue::Work, to, from, len) }?;
        peer.follow_peer(self)
    }
}
