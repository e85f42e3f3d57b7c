//! Text to token ids, and back.
//!
//! A [`Tokenizer`] encodes with the `tokenizers` crate, and is built from a tokenizer.json
//! ([`json`]) or from a GGUF's keys ([`gguf`]). It decodes from its own table of each token's
//! bytes, so that a [`TextStream`] can do so a token at a time.

mod encoders;
mod gguf;
mod json;
mod limit;
mod pieces;
mod pre_tokenizers;
mod stream;

use std::sync::Arc;

use tokenizers::pre_tokenizers::metaspace::Metaspace;
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use crate::error::{Error, Result};
pub use stream::TextStream;

/// Eight times Gemma's vocabulary, which is among the largest.
const MAX_TOKENS: usize = 1 << 21;

/// A model's tokenizer. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(
    Arc<TokenizerTables>,
    /// The limit that [`Self::with_limit`] has set.
    Option<usize>,
);

/// The encoder and the vocabulary, which the clones of a [`Tokenizer`] share.
struct TokenizerTables {
    encoder: tokenizers::Tokenizer,
    tokens: Vec<TokenInfo>,
    /// What goes before and after a raw prompt, beyond what the encoder adds itself.
    bos_eos: [Option<u32>; 2],
    /// For a GGUF's SentencePiece, the rule for spaces that replaces the encoder's own in a chat.
    chat_spaces: Option<Metaspace>,
}

/// The bytes that a token decodes to, and whether it is a control token.
#[derive(Clone, Default)]
struct TokenInfo {
    bytes: Box<[u8]>,
    is_special: bool,
}

/// How a vocabulary writes bytes in its tokens' names.
#[derive(Clone, Copy, PartialEq)]
enum ByteEncoding {
    /// A printable character for each byte, as in GPT-2.
    ByteLevel,
    /// Text with `▁` for a space, and `<0x0A>` for a lone byte.
    SentencePiece,
}

impl Tokenizer {
    fn new(tables: TokenizerTables) -> Self {
        Self(Arc::new(tables), None)
    }

    /// Returns one more than the highest id. A model's output head may have more rows; never sample
    /// those.
    pub fn vocab_size(&self) -> usize {
        self.0.tokens.len()
    }

    /// Encodes a raw prompt: special tokens in it are read as such, and those that the model
    /// expects around any text, such as BOS, are added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_by(&self.0.encoder, text)
    }

    /// Encodes a text as [`Self::encode`] does, but the names of special tokens stay text. It
    /// copies the tokenizer's tables, so it suits a whole document rather than many lines.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let mut encoder = self.0.encoder.clone();
        encoder.set_encode_special_tokens(true);
        self.encode_by(&encoder, text)
    }

    /// Returns how many tokens [`Self::encode`] puts after a text.
    pub(crate) fn closing_len(&self) -> Result<usize> {
        let encoding = self.0.encoder.encode_fast("a", true).map_err(encoding_error)?;
        let added = encoding.get_special_tokens_mask().iter().rev().take_while(|&&mask| mask == 1);
        Ok(added.count() + self.0.bos_eos[1].iter().count())
    }

    fn encode_by(&self, encoder: &tokenizers::Tokenizer, text: &str) -> Result<Vec<u32>> {
        self.check_limit(text, |piece| self.count(piece))?;
        let encoding = encoder.encode_fast(text, true).map_err(encoding_error)?;
        let [first, last] = self.0.bos_eos;
        Ok(first.into_iter().chain(encoding.get_ids().iter().copied()).chain(last).collect())
    }

    /// Encodes a rendered chat template. `restore` maps each character once special tokens have
    /// been found, so that what it gives back stays text.
    pub(crate) fn encode_chat(
        &self,
        text: &str,
        restore: impl Fn(char) -> char,
    ) -> Result<Vec<u32>> {
        let ids = self.encode_chat_part(text, restore)?;
        let first = ids.iter().find(|&&id| !self.token_bytes(id).trim_ascii().is_empty());
        let missing_bos = self.0.bos_eos[0].filter(|bos| first != Some(bos));
        Ok(missing_bos.into_iter().chain(ids).collect())
    }

    /// Encodes a later part of a rendered chat template, before which no BOS goes.
    pub(crate) fn encode_chat_part(
        &self,
        text: &str,
        restore: impl Fn(char) -> char,
    ) -> Result<Vec<u32>> {
        self.check_limit(text, |piece| Ok(self.chat_ids(piece, &restore)?.len()))?;
        self.chat_ids(text, &restore)
    }

    /// Encodes a piece of a chat's markup, and adds nothing around it.
    pub(crate) fn encode_markup(&self, text: &str) -> Result<Vec<u32>> {
        self.chat_ids(text, |character| character)
    }

    fn chat_ids(&self, text: &str, restore: impl Fn(char) -> char) -> Result<Vec<u32>> {
        let TokenizerTables { encoder, chat_spaces, .. } = &*self.0;
        let normalizer = encoder.get_normalizer().filter(|_| chat_spaces.is_none());
        let mut pieces = encoder.get_added_vocabulary().extract_and_normalize(normalizer, text);
        let mut tokenize = || {
            pieces.normalize(|piece| {
                piece.map(&restore);
                Ok(())
            })?;
            if let Some(spaces) = chat_spaces {
                spaces.pre_tokenize(&mut pieces)?;
            } else if let Some(splitter) = encoder.get_pre_tokenizer() {
                splitter.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| encoder.get_model().tokenize(piece.get()))
        };
        tokenize().map_err(encoding_error)?;
        let pieces = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(pieces.iter().flat_map(|piece| piece.2.iter().flatten()).map(|token| token.id).collect())
    }

    /// Returns the text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut stream = self.stream();
        let text: String = ids.iter().map(|&id| stream.push(id)).collect();
        text + &stream.finish()
    }

    /// Returns a decoder that takes one token at a time.
    pub fn stream(&self) -> TextStream {
        TextStream::new(self.clone())
    }

    /// Returns the bytes that a token stands for, which may be part of a character. A special token
    /// gives its name, and an id past the vocabulary nothing.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.tokens.get(id as usize).map_or(&[], |token| &token.bytes)
    }

    /// Returns whether a token is a control token, which is left out of decoded text.
    pub fn is_special(&self, id: u32) -> bool {
        self.0.tokens.get(id as usize).is_some_and(|token| token.is_special)
    }

    /// Returns the id of the token with this name in the vocabulary, such as `<|im_end|>`.
    pub fn token_id(&self, name: &str) -> Option<u32> {
        self.0.encoder.token_to_id(name)
    }

    /// Returns the names of the tokens that are found in a text before anything is merged.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = &str> {
        self.0.encoder.get_added_vocabulary().get_vocab().keys().map(String::as_str)
    }

    pub(crate) fn special_tokens(&self) -> impl Iterator<Item = &str> {
        let added = self.0.encoder.get_added_vocabulary().get_added_tokens_decoder();
        added.values().filter(|token| token.special).map(|token| token.content.as_str())
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish()
    }
}

fn check_size(count: usize, place: &str) -> Result<()> {
    if !(1..=MAX_TOKENS).contains(&count) {
        let problem = format!("the vocabulary has {count} tokens; 1 to {MAX_TOKENS} are allowed");
        return Err(Error::invalid(place, problem));
    }
    Ok(())
}

fn encoding_error(error: tokenizers::Error) -> Error {
    Error::invalid("tokenizer", error)
}

impl ByteEncoding {
    fn bytes(self, name: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel => {
                name.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| name.into())
            }
            Self::SentencePiece => {
                let hex = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
                    Some(byte) => vec![byte],
                    None => name.replace('▁', " ").into(),
                }
            }
        }
    }
}

/// Returns the byte that a character stands for in a byte-level vocabulary. Printable Latin-1
/// stands for itself. The other 68 bytes were moved, in order, to U+0100.
fn byte_of(character: char) -> Option<u8> {
    match character as u32 {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
