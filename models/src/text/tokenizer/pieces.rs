//! Encodes a piece of a prompt, with none of the tokens that go around a whole one.

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use super::{Tokenizer, encoding_error};
use crate::error::Result;

impl Tokenizer {
    /// Encodes a text without adding BOS or the like. Unless `reads_special` is set, the names of
    /// special tokens stay text.
    pub fn encode_piece(&self, text: &str, reads_special: bool) -> Result<Vec<u32>> {
        self.check_limit(text, |piece| self.count(piece))?;
        let encoder = &self.0.encoder;
        if reads_special {
            return Ok(encoder.encode_fast(text, false).map_err(encoding_error)?.get_ids().into());
        }
        let mut added = encoder.get_added_vocabulary().clone();
        added.set_encode_special_tokens(true);
        let mut words = added.extract_and_normalize(encoder.get_normalizer(), text);
        if let Some(splitter) = encoder.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut words).map_err(encoding_error)?;
        }
        words.tokenize(|word| encoder.get_model().tokenize(word.get())).map_err(encoding_error)?;
        let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(words.iter().flat_map(|word| word.2.iter().flatten()).map(|token| token.id).collect())
    }

    /// Returns the tokens that [`Self::encode`] puts before a text, and those that it puts after.
    pub fn surrounding_tokens(&self) -> Result<[Vec<u32>; 2]> {
        let mut before = self.encode("")?;
        let after = before.split_off(before.len().saturating_sub(self.closing_len()?));
        Ok([before, after])
    }
}
