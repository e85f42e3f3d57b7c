//! Copies from one card to another that do not pass through the host.

use std::sync::Arc;

use strata_core::{Buffer, Result};

use super::driver::Own;
use super::gpu::Gpu;
use crate::common::lock;
use crate::native::{self, Card, Queue};

const ALREADY_ENABLED: i32 = 704;

impl Gpu {
    /// Whether the driver lets this card read the memory of `peer`, which may be the same card.
    pub fn reaches(&self, peer: &Self) -> bool {
        if self.driver.vendor != peer.driver.vendor {
            return false;
        }
        self.id == peer.id || *lock(&self.peers).entry(peer.id).or_insert_with(|| self.enable(peer))
    }

    fn enable(&self, peer: &Self) -> bool {
        // SAFETY: it writes one integer.
        let can =
            self.make("finding peers", |f, to| unsafe { (f.can_reach)(to, self.id, peer.id) });
        // SAFETY: the peer's context is never released.
        let enable = || {
            self.status(|_| unsafe {
                match self.driver.own {
                    Own::Hip { enable_peer, .. } => enable_peer(peer.id, 0),
                    Own::Cuda { enable_peer, .. } => enable_peer(peer.context, 0),
                }
            })
        };
        matches!(can, Ok(1)) && [0, ALREADY_ENABLED].contains(&enable())
    }

    /// This card pulls the bytes once `peer` has made them, and `peer` goes on once they are gone.
    pub fn pull(
        self: &Arc<Self>,
        peer: &Arc<Self>,
        [from, to]: [&Buffer; 2],
        len: usize,
    ) -> Result<()> {
        let (from, to) = (native::span(peer, from, 0, len)?, native::span(self, to, 0, len)?);
        // SAFETY: both have that many bytes. These drivers wait for an event as it was when the
        // wait was queued, so a mark need not be kept.
        unsafe {
            self.follow(Queue::Work, &peer.mark(Queue::Work)?)?;
            self.call("copying from a peer", |f| (f.copy)(to, from, len, self.stream))?;
            peer.follow(Queue::Work, &self.mark(Queue::Work)?)
        }
    }
}
