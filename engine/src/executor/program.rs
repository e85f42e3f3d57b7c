//! A program that remembers its inputs, so that a step writes only what has changed.

use std::collections::HashMap;

use strata_core::{Program, Result};

pub(crate) struct Loaded {
    pub program: Program,
    written: HashMap<&'static str, Vec<u32>>,
}

impl Loaded {
    pub fn new(program: Program) -> Self {
        Self { program, written: HashMap::new() }
    }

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
        let (first, last) = (differences().position(|x| x), differences().rposition(|x| x));
        if let Some((first, last)) = first.zip(last) {
            self.program.write_u32(input, first, &words[first..=last])?;
            known[first..=last].copy_from_slice(&words[first..=last]);
        }
        Ok(())
    }

    /// For an input that something else is about to write.
    pub fn forget(&mut self, input: &str) {
        self.written.remove(input);
    }
}
