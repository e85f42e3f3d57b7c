//! Direct copies between two members of a group, and the way back to the host when one fails.

use std::sync::atomic::Ordering::Relaxed;

use super::queue::Queues;
use crate::{Buffer, Result};

impl Queues {
    /// Returns whether member `target` can read another member's buffer directly.
    pub(super) fn may_copy_from_peer(&self, target: usize, from: &Buffer) -> bool {
        !self.shared.has_peer_copy_failed.load(Relaxed) && self.shared.members[target].reaches(from)
    }

    /// Queues a direct copy. Each buffer comes with its member. If the driver refuses, this copy
    /// and all later ones go through the host.
    pub(super) fn copy_from_peer(
        &self,
        (source, from): (usize, Buffer),
        (target, to): (usize, Buffer),
        len: usize,
    ) -> Result<()> {
        // The copy enters both drivers' queues, so both threads have to be at this very point.
        [source, target].iter().for_each(|&x| self.shared.is_coupled[x].store(true, Relaxed));
        let ready = self.request(source, |_| Ok(()))?;
        let shared = self.shared.clone();
        let copied = self.request(target, move |device| {
            ready.awaited_by(target)?;
            let refusal = match device.copy(&from, &to, len) {
                Err(error) if error.is_refusal() => shared.name_member(target, error),
                result => return result,
            };
            if !shared.has_peer_copy_failed.swap(true, Relaxed) {
                tracing::warn!("{refusal}; copying between GPUs through the host instead");
            }
            // The source's thread is waiting for this call, so its device is free to use.
            let bytes = shared.members[source].read(&from, 0, len)?.wait(shared.deadline)?;
            device.write(&to, 0, &bytes)
        })?;
        self.submit(source, move |_| copied.awaited_by(source))
    }
}
