//! Lets values whose lives do not overlap share a buffer.

use std::collections::BTreeSet;

/// Whole buffers rather than ranges of one arena: WebGPU cannot bind one buffer for both reading
/// and writing, and kernels are faster when they know what is read-only.
#[derive(Default)]
pub(crate) struct Slots {
    sizes: Vec<usize>,
    /// Size, then slot.
    free: BTreeSet<(usize, usize)>,
}

impl Slots {
    /// The smallest free slot that is large enough; failing that, the largest one, grown.
    pub fn take(&mut self, bytes: usize) -> usize {
        let fitting = self.free.range((bytes, 0)..).next().or(self.free.last()).copied();
        let Some((size, slot)) = fitting else {
            self.sizes.push(bytes);
            return self.sizes.len() - 1;
        };
        self.free.remove(&(size, slot));
        self.sizes[slot] = size.max(bytes);
        slot
    }

    pub fn give_back(&mut self, slot: usize) {
        self.free.insert((self.sizes[slot], slot));
    }

    pub fn into_sizes(self) -> Vec<usize> {
        self.sizes
    }
}
