//! Decoding while tokens are still coming.

use super::Tokenizer;

/// Turns tokens into text one at a time, holding back a character until its last byte arrives.
/// Special tokens are left out, and bytes that can never form a character become U+FFFD.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    pending: Vec<u8>,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer) -> Self {
        Self { tokenizer, pending: Vec::new() }
    }

    /// Returns the characters that this token completes, which may be none.
    pub fn push(&mut self, id: u32) -> String {
        if !self.tokenizer.is_special(id) {
            self.pending.extend_from_slice(self.tokenizer.token_bytes(id));
        }
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.take(self.pending.len() - if is_unfinished { tail.len() } else { 0 })
    }

    /// Returns U+FFFD if the tokens ended inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        self.take(self.pending.len())
    }

    fn take(&mut self, bytes: usize) -> String {
        String::from_utf8_lossy(self.pending.drain(..bytes).as_slice()).into_owned()
    }
}
