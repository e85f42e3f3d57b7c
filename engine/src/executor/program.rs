//! A program that remembers its inputs, so that a step writes only what has changed.

use std::collections::HashMap;

use strata_core::{Program, Result};

/// A bucket's program, with a copy of what was last written to each integer input.
pub(crate) struct LoadedProgram {
    pub program: Program,
    written: HashMap<&'static str, Vec<u32>>,
}

impl LoadedProgram {
    pub fn new(program: Program) -> Self {
        Self { program, written: HashMap::new() }
    }

    /// Sets an input to `words`, and writes only the range that differs from its last value.
    pub fn set(&mut self, input: &'static str, words: &[u32]) -> Result<()> {
        let Some(known) = self.written.get_mut(input) else {
            self.program.write_u32(input, 0, words)?;
            self.written.insert(input, words.to_vec());
            return Ok(());
        };
        // A page table is long and seldom changes, and this comparison is far quicker.
        if known[..] == *words {
            return Ok(());
        }
        let differences = || known.iter().zip(words).map(|(old, new)| old != new);
        let first = differences().position(|x| x);
        let last = differences().rposition(|x| x);
        if let Some((first, last)) = first.zip(last) {
            self.program.write_u32(input, first, &words[first..=last])?;
            known[first..=last].copy_from_slice(&words[first..=last]);
        }
        Ok(())
    }

    /// Returns what an input was last set to.
    pub fn written(&self, input: &str) -> &[u32] {
        self.written.get(input).map_or(&[], Vec::as_slice)
    }

    /// Drops the copy of an input, because the device is about to write that input itself.
    pub fn forget(&mut self, input: &str) {
        self.written.remove(input);
    }
}
