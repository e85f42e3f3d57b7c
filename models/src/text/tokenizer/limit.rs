//! Finds that a text has too many tokens without encoding all of it at once, which takes up to
//! 200 bytes of memory for each byte of text.

use super::{Tokenizer, encoding_error};
use crate::error::{Error, Result};

/// A text up to this long is cheap enough to encode whole.
const SHORT_BYTES: usize = 512 << 10;
/// A longer text is counted in pieces of this size.
const CHUNK_BYTES: usize = 32 << 10;
/// More tokens than a cut between two pieces adds to the count.
const TOKENS_PER_CUT: usize = 32;
/// Prose and code have about 4 bytes to a token. A run of spaces may have hundreds, and so take
/// seconds to encode without reaching any limit on tokens.
const MAX_BYTES_PER_TOKEN: usize = 32;

impl Tokenizer {
    /// Returns a tokenizer that gives [`Error::TooLong`] for a long text with far more than
    /// `tokens` tokens, and that refuses a long text with hardly any tokens. It is no exact limit:
    /// the caller still checks the length of the result.
    pub fn with_limit(&self, tokens: usize) -> Self {
        Self(self.0.clone(), Some(tokens))
    }

    /// Returns whether a prompt has over twice as many tokens as the limit.
    pub(crate) fn is_far_past_limit(&self, tokens: usize) -> bool {
        self.1.is_some_and(|limit| tokens / 2 > limit)
    }

    /// Refuses a text that is past the limit. `count` gives the number of tokens in a piece of it.
    pub(super) fn check_limit(
        &self,
        text: &str,
        count: impl Fn(&str) -> Result<usize>,
    ) -> Result<()> {
        let Some(limit) = self.1 else { return Ok(()) };
        let is_sparse = |bytes, tokens| bytes > SHORT_BYTES + tokens * MAX_BYTES_PER_TOKEN;
        let is_past = |bytes, tokens| tokens / 2 > limit || is_sparse(bytes, tokens);
        match find_prefix(text, count, is_past)? {
            None => Ok(()),
            Some((_, tokens)) if tokens > limit => Err(Error::TooLong { tokens }),
            Some((prefix, _)) => {
                let problem = format!(
                    "its first {} bytes have very few tokens, as a run of spaces does; the limit \
                     is {SHORT_BYTES} bytes plus {MAX_BYTES_PER_TOKEN} for each token",
                    prefix.len()
                );
                Err(Error::invalid("prompt is too long", problem))
            }
        }
    }

    /// Returns a prefix of a long text that has over twice `limit` tokens, if there is one, and
    /// the least that it has.
    pub(crate) fn prefix_over_limit<'a>(
        &self,
        text: &'a str,
        limit: usize,
    ) -> Result<Option<(&'a str, usize)>> {
        find_prefix(text, |piece| self.count(piece), |_, tokens| tokens / 2 > limit)
    }

    pub(super) fn count(&self, text: &str) -> Result<usize> {
        Ok(self.0.encoder.encode_fast(text, false).map_err(encoding_error)?.len())
    }
}

/// Returns the first prefix of a long text whose bytes and tokens are past a limit, and a lower
/// bound on its tokens.
fn find_prefix(
    text: &str,
    count: impl Fn(&str) -> Result<usize>,
    is_past: impl Fn(usize, usize) -> bool,
) -> Result<Option<(&str, usize)>> {
    let mut start = 0;
    let mut tokens = 0;
    while text.len() > SHORT_BYTES && start < text.len() {
        let end = text.floor_char_boundary(start + CHUNK_BYTES);
        tokens += count(&text[start..end])?.saturating_sub(TOKENS_PER_CUT);
        if is_past(end, tokens) {
            return Ok(Some((&text[..end], tokens)));
        }
        start = end;
    }
    Ok(None)
}
