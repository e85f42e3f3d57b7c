//! Lets values whose lives do not overlap share a buffer.

use std::collections::BTreeSet;

/// Whole buffers rather than ranges of one arena: WebGPU cannot bind one buffer for both reading
/// and writing, and kernels are faster when they know what is read-only.
#[derive(Default)]
pub(crate) struct Slots {
    pub sizes: Vec<usize>,
    pub devices: Vec<usize>,
    /// Device, size, then slot.
    free: BTreeSet<(usize, usize, usize)>,
}

impl Slots {
    /// The device's smallest free slot that is large enough; failing that, its largest, grown.
    pub fn take(&mut self, device: usize, bytes: usize) -> usize {
        let from = |bytes| self.free.range((device, bytes, 0)..(device + 1, 0, 0));
        let Some(&(_, size, slot)) = from(bytes).next().or(from(0).next_back()) else {
            self.sizes.push(bytes);
            self.devices.push(device);
            return self.sizes.len() - 1;
        };
        self.free.remove(&(device, size, slot));
        self.sizes[slot] = size.max(bytes);
        slot
    }

    pub fn give_back(&mut self, slot: usize) {
        self.free.insert((self.devices[slot], self.sizes[slot], slot));
    }
}
