//! Decides where a command buffer needs a barrier. Commands between two barriers may overlap.

use std::ops::Range;

use ash::vk;

/// The most accesses between two barriers. Each is compared with all the others.
const MAX_ACCESSES: usize = 128;

/// A command's use of a part of a buffer.
#[derive(Clone)]
pub struct Access {
    pub buffer: vk::Buffer,
    pub bytes: Range<u64>,
    pub is_write: bool,
}

impl Access {
    fn conflicts_with(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && (self.is_write || other.is_write)
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

/// The accesses since the last barrier. Before the first one, they are unknown.
#[derive(Default)]
pub struct Hazards(Option<Vec<Access>>);

impl Hazards {
    /// Adds a command's accesses, and returns whether a barrier has to come before it.
    pub fn needs_barrier(&mut self, accesses: &[Access]) -> bool {
        let needs_barrier = self.0.as_ref().is_none_or(|earlier| {
            let conflicts = |access: &Access| earlier.iter().any(|x| x.conflicts_with(access));
            earlier.len() >= MAX_ACCESSES || accesses.iter().any(conflicts)
        });
        let earlier = self.0.get_or_insert_default();
        if needs_barrier {
            earlier.clear();
        }
        earlier.extend_from_slice(accesses);
        needs_barrier
    }
}

#[cfg(test)]
mod tests {
    use ash::vk::Handle;

    use super::*;

    #[test]
    fn only_a_write_and_another_use_of_the_same_bytes_need_a_barrier() {
        let mut hazards = Hazards::default();
        let mut next = |buffer, bytes, is_write| {
            let buffer = vk::Buffer::from_raw(buffer);
            hazards.needs_barrier(&[Access { buffer, bytes, is_write }])
        };
        assert!(next(1, 0..8, false), "the first follows another command buffer");
        assert!(!next(1, 0..8, false) && !next(1, 8..16, true) && !next(2, 0..8, true));
        assert!(next(1, 4..8, true), "a write after a read");
        assert!(!next(2, 0..8, false), "that barrier covered the other buffer");
        assert!(next(1, 7..9, false), "a read after a write");
        assert!(!next(3, 0..4, true) && next(3, 0..4, true), "two writes");
    }
}
