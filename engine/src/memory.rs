//! Counts the device memory that plans need.

use std::collections::HashSet;
use std::fmt;

use strata_core::{Place, Plan, Result};

/// The bytes that plans need, by purpose. Weights count as they are stored in the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    pub weights: usize,
    pub kv: usize,
    /// Values within a step, and each program's inputs and outputs.
    pub scratch: usize,
}

impl Memory {
    /// Counts the needs of plans that share one session and are loaded largest first.
    pub fn of<'a>(plans: impl IntoIterator<Item = &'a Plan>) -> Result<Self> {
        let mut memory = Self::default();
        let mut counted = HashSet::new();
        let mut shared = Vec::new();
        for plan in plans {
            for place in plan.places() {
                let share = match place {
                    Place::Port(_) => &mut memory.scratch,
                    Place::Slot(_) => continue,
                    _ if !counted.insert(place) => continue,
                    Place::State(_) => &mut memory.kv,
                    Place::Weight(_) | Place::Constant(_) => &mut memory.weights,
                };
                *share += plan.bytes(place)?;
            }
            share_slots(&mut shared, &plan.slots);
        }
        memory.scratch += shared.iter().sum::<usize>();
        Ok(memory)
    }

    pub fn total(&self) -> usize {
        self.weights + self.kv + self.scratch
    }
}

/// Adds to `buffers` the scratch that a plan with these `slots` needs beyond them. It follows the
/// session's rule: the largest slot takes the largest free buffer, or else gets a new one.
pub(crate) fn share_slots(buffers: &mut Vec<usize>, slots: &[usize]) {
    let mut unused = buffers.clone();
    let mut slots = slots.to_vec();
    unused.sort_unstable();
    slots.sort_unstable();
    let lacking = |slot: &usize| unused.pop_if(|buffer| *buffer >= *slot).is_none();
    buffers.extend(slots.into_iter().rev().filter(lacking));
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [total, weights, kv, scratch] =
            [self.total(), self.weights, self.kv, self.scratch].map(|len| Bytes(len as u64));
        write!(f, "{total} (weights {weights}, KV {kv}, scratch {scratch})")
    }
}

/// A size in bytes, which is displayed in KiB, MiB or GiB.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (shift, unit) = match self.0 {
            ..0x10_0000 => (10, "KiB"),
            0x10_0000..0x4000_0000 => (20, "MiB"),
            _ => (30, "GiB"),
        };
        f.pad(&format!("{:.1} {unit}", self.0 as f64 / f64::from(1 << shift)))
    }
}
