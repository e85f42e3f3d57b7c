//! Copies of the small operands that a task of experts needs on the fallback device.

use std::collections::{HashMap, HashSet};

use strata_core::{Buffer, Result};

/// The fallback device's copies of biases and norms, which are ordinary buffers of the GPU.
#[derive(Default)]
pub(super) struct WeightCopies {
    /// Each GPU buffer and its copy, by the former's identity. Holding the buffer keeps another
    /// from taking that identity.
    copies: HashMap<usize, [Buffer; 2]>,
    /// The buffers that kernels write. A copy of one is valid only for the moment, so it is not
    /// kept.
    computed: HashSet<usize>,
}

impl WeightCopies {
    pub fn note_allocated(&mut self, buffer: &Buffer) {
        self.computed.remove(&buffer.handle.identity());
    }

    pub fn note_written(&mut self, buffer: &Buffer) {
        self.copies.remove(&buffer.handle.identity());
    }

    pub fn note_computed(&mut self, buffer: &Buffer) {
        self.note_written(buffer);
        self.computed.insert(buffer.handle.identity());
    }

    pub fn forget_copies(&mut self) {
        self.copies.clear();
    }

    /// Returns the copy of `buffer`, and calls `copy` to make one if there is none.
    pub fn get(
        &mut self,
        buffer: &Buffer,
        copy: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let identity = buffer.handle.identity();
        if let Some([_, known]) = self.copies.get(&identity) {
            return Ok(known.clone());
        }
        let copy = copy()?;
        if !self.computed.contains(&identity) {
            self.copies.insert(identity, [buffer.clone(), copy.clone()]);
        }
        Ok(copy)
    }
}
