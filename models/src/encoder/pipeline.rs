//! From texts to the checked inputs of an encoder.

use super::head::Head;
use crate::PromptInput;
use crate::error::{Error, Result};
use crate::families::bert::Bert;
use crate::nn::BatchShape;
use crate::text::tokenizer::Tokenizer;

/// The steps before and after an encoder's graph. It holds no weights, and is cheap to clone.
#[derive(Clone, Debug)]
pub struct EncoderPipeline {
    pub(super) place: String,
    pub(super) bert: Bert,
    pub(super) head: Head,
    pub(super) shape: BatchShape,
    pub(super) tokenizer: Tokenizer,
    /// Whether the second text of a pair is a segment of its own.
    pub(super) has_segments: bool,
}

/// The tokens of a text or of a pair, which are known to suit the model.
#[derive(Clone, Debug)]
pub struct EncoderInput {
    pub(super) ids: Vec<u32>,
    pub(super) types: Vec<u32>,
}

impl EncoderInput {
    /// Returns the token ids, special tokens included.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}

impl EncoderPipeline {
    /// Returns the length of an embedding, or `None` for a cross-encoder, which gives scores.
    pub fn dimensions(&self) -> Option<usize> {
        matches!(self.head, Head::Embedding { .. }).then_some(self.bert.layer.hidden_size)
    }

    /// Returns the most tokens in an input, special tokens included.
    pub fn max_tokens(&self) -> usize {
        self.shape.input_tokens
    }

    /// Returns what turns a single text into token ids.
    pub fn prompt(&self) -> PromptInput {
        PromptInput::of_encoder(&self.place, self.tokenizer.clone(), self.max_tokens())
    }

    /// Returns the input for the token ids of one text.
    pub fn single(&self, ids: Vec<u32>) -> Result<EncoderInput> {
        self.checked(EncoderInput { types: vec![0; ids.len()], ids })
    }

    /// Returns the ids of one text of a pair, without special tokens. Of a very long text, only a
    /// start that is past the model's limit is encoded.
    pub fn encode_part(&self, text: &str) -> Result<Vec<u32>> {
        let start = self.tokenizer.prefix_over_limit(text, self.max_tokens())?;
        self.tokenizer.encode_piece(start.map_or(text, |(start, _)| start), true)
    }

    /// Returns how many special tokens a pair has.
    pub fn pair_overhead(&self) -> Result<usize> {
        Ok(self.tokenizer.join_pair(&[], &[])?.0.len())
    }

    /// Returns the input for two results of [`Self::encode_part`], cut to `limit` tokens. As in
    /// transformers, the longer text loses its end first.
    pub fn pair(&self, first: &[u32], second: &[u32], limit: usize) -> Result<EncoderInput> {
        let overhead = self.pair_overhead()?;
        let room = limit.saturating_sub(overhead);
        if room < 2 {
            let problem = format!("a pair needs at least {} tokens, not {limit}", overhead + 2);
            return Err(Error::invalid(&self.place, problem));
        }
        let shorter = first.len().min(second.len()).min(room / 2);
        let first_len = if first.len() <= second.len() { shorter } else { room - shorter };
        let first = &first[..first_len.min(first.len())];
        let second = &second[..(room - first.len()).min(second.len())];
        let (ids, mut types) = self.tokenizer.join_pair(first, second)?;
        if !self.has_segments {
            types.fill(0);
        }
        self.checked(EncoderInput { ids, types })
    }

    fn checked(&self, input: EncoderInput) -> Result<EncoderInput> {
        let len = input.ids.len();
        let limit = self.max_tokens();
        let vocab_size = self.bert.vocab_size;
        let problem = match input.ids.iter().find(|&&id| id as usize >= vocab_size) {
            Some(id) => format!("token {id} is not in the vocabulary, which has {vocab_size}"),
            None if len == 0 => "the input has no tokens".to_owned(),
            None if len > limit => format!("the input has {len} tokens, and the limit is {limit}"),
            None => return Ok(input),
        };
        Err(Error::invalid(&self.place, problem))
    }
}
