//! Copies from one GPU to another that do not pass through the host.

use std::sync::Arc;

use strata_core::{Buffer, Result};

use super::driver::VendorFunctions;
use super::gpu::CudaHipGpu;
use crate::native::{self, NativeGpu, QueueKind};

const ALREADY_ENABLED: i32 = 704;

impl CudaHipGpu {
    /// Returns whether the driver lets this GPU read the memory of `peer`, which may be the same
    /// GPU.
    pub fn reaches(&self, peer: &Self) -> bool {
        if self.driver.vendor != peer.driver.vendor {
            return false;
        }
        self.id == peer.id || *self.peers.lock().entry(peer.id).or_insert_with(|| self.enable(peer))
    }

    /// Turns on access to the memory of `peer`, and returns whether that worked.
    fn enable(&self, peer: &Self) -> bool {
        // SAFETY: it writes one integer.
        let can =
            self.make("finding peers", |f, to| unsafe { (f.can_reach)(to, self.id, peer.id) });
        // SAFETY: the peer's context is never released.
        let enable = || {
            self.status(|_| unsafe {
                match self.driver.vendor_functions {
                    VendorFunctions::Hip { enable_peer, .. } => enable_peer(peer.id, 0),
                    VendorFunctions::Cuda { enable_peer, .. } => enable_peer(peer.context, 0),
                }
            })
        };
        matches!(can, Ok(1)) && [0, ALREADY_ENABLED].contains(&enable())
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
        // SAFETY: both have that many bytes. These drivers wait for an event as it was when the
        // wait was queued, so an event need not be kept.
        unsafe {
            self.wait_for_event(QueueKind::Compute, &peer.record_event(QueueKind::Compute)?)?;
            self.call("copying from a peer", |f| (f.copy)(to, from, len, self.stream))?;
            peer.wait_for_event(QueueKind::Compute, &self.record_event(QueueKind::Compute)?)
        }
    }
}
