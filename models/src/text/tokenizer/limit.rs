//! Finds that a text has too many tokens without encoding all of it at once, which takes up to
//! 200 bytes of memory for each byte of text.

use super::{Tokenizer, encoding_error};
use crate::error::{Error, Result};

/// A text up to this long is cheap enough to encode whole.
const SHORT_BYTES: usize = 512 << 10;
/// A longer text is counted in pieces of this size. Each cut may add a few tokens to the count.
const CHUNK_BYTES: usize = 32 << 10;

impl Tokenizer {
    /// Returns a tokenizer that gives [`Error::TooLong`] for a long text with far more than
    /// `tokens` tokens. It is no exact limit: the caller still checks the length of the result.
    pub fn with_limit(&self, tokens: usize) -> Self {
        Self(self.0.clone(), Some(tokens))
    }

    pub(super) fn check_limit(&self, text: &str) -> Result<()> {
        match self.1.map(|limit| self.prefix_over_limit(text, limit)).transpose()?.flatten() {
            Some((_, tokens)) => Err(Error::TooLong { tokens }),
            None => Ok(()),
        }
    }

    /// Returns a prefix of a long text that has over twice `limit` tokens, if there is one, and
    /// about how many tokens it has.
    pub(crate) fn prefix_over_limit<'a>(
        &self,
        text: &'a str,
        limit: usize,
    ) -> Result<Option<(&'a str, usize)>> {
        let mut start = 0;
        let mut tokens = 0;
        while text.len() > SHORT_BYTES && start < text.len() {
            let end = text.floor_char_boundary(start + CHUNK_BYTES);
            let piece = self.0.encoder.encode_fast(&text[start..end], false);
            start = end;
            tokens += piece.map_err(encoding_error)?.len();
            if tokens / 2 > limit {
                return Ok(Some((&text[..end], tokens)));
            }
        }
        Ok(None)
    }
}
