//! A program that remembers its inputs, so that a step writes only what has changed.

use std::collections::HashMap;
use std::ops::Range;

use strata_core::{Program, Result};

pub(crate) struct Loaded {
    pub program: Program,
    written: HashMap<&'static str, Vec<u32>>,
}

impl Loaded {
    pub fn new(program: Program) -> Self {
        Self { program, written: HashMap::new() }
    }

    pub fn set_u32(&mut self, input: &'static str, values: &[u32]) -> Result<()> {
        self.set(input, values, |program, at| program.write_u32(input, at.start, &values[at]))
    }

    pub fn set_f32(&mut self, input: &'static str, values: &[f32]) -> Result<()> {
        let bits = bytemuck::cast_slice(values);
        self.set(input, bits, |program, at| program.write_f32(input, at.start, &values[at]))
    }

    /// For an input that something else is about to write.
    pub fn forget(&mut self, input: &str) {
        self.written.remove(input);
    }

    fn set(
        &mut self,
        input: &'static str,
        words: &[u32],
        write: impl FnOnce(&Program, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let Some(known) = self.written.get_mut(input) else {
            write(&self.program, 0..words.len())?;
            self.written.insert(input, words.to_vec());
            return Ok(());
        };
        let differences = || known.iter().zip(words).map(|(old, new)| old != new);
        let (first, last) = (differences().position(|x| x), differences().rposition(|x| x));
        if let Some((first, last)) = first.zip(last) {
            write(&self.program, first..last + 1)?;
            known[first..=last].copy_from_slice(&words[first..=last]);
        }
        Ok(())
    }
}
