//! Scratch allocation: lets values whose lifetimes do not overlap share a buffer.

use std::collections::BTreeSet;

/// An allocator of scratch slots. Each is a whole buffer rather than a range of one arena: WebGPU
/// cannot bind one buffer for both reading and writing, and kernels are faster when they know what
/// is read-only.
#[derive(Default)]
pub(crate) struct SlotAllocator {
    pub sizes: Vec<usize>,
    pub devices: Vec<usize>,
    /// The device, size and index of each free slot.
    free: BTreeSet<(usize, usize, usize)>,
}

impl SlotAllocator {
    /// Takes the device's smallest free slot that is large enough. Failing that, it grows the
    /// largest free one, or adds a slot.
    pub fn acquire(&mut self, device: usize, bytes: usize) -> usize {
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

    pub fn release(&mut self, slot: usize) {
        self.free.insert((self.devices[slot], self.sizes[slot], slot));
    }
}
