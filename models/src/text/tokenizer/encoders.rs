//! What encoders need of a tokenizer: WordPiece and Unigram from a GGUF, and pairs of texts.

use std::sync::Arc;

use tokenizers::models::bpe::Vocab;
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, Lowercase, Precompiled, Sequence as Normalizers};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence as PreTokenizers;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::{AddedToken, Encoding, NormalizerWrapper, Token};

use super::gguf::{VocabEntry, entries};
use super::{ByteEncoding, Tokenizer, TokenizerTables, encoding_error};
use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;

impl Tokenizer {
    /// Builds the tokenizer of an encoder's GGUF.
    pub(crate) fn from_encoder_gguf(file: &Metadata) -> Result<Self> {
        let entries = entries(file)?;
        let mut encoder = match file.require("tokenizer.ggml.model")? {
            "bert" => word_piece(file, &entries)?,
            "t5" => unigram(file, &entries)?,
            _ => return Err(file.unsupported("tokenizer.ggml.model", &["bert", "t5"])),
        };
        let added = entries.iter().filter(|entry| entry.is_added()).map(|entry| {
            let name = entry.name.strip_prefix('▁').unwrap_or(entry.name);
            AddedToken::from(name, entry.is_special()).normalized(!entry.is_special())
        });
        encoder.add_tokens(added).map_err(|error| file.invalid(error))?;
        let tokens = entries.iter().map(|entry| entry.token(ByteEncoding::SentencePiece)).collect();
        Ok(Self::new(TokenizerTables { encoder, tokens, bos_eos: [None; 2], chat_spaces: None }))
    }

    /// Applies what transformers lets tokenizer_config.json change in BERT's normalizer, and with
    /// `lowercases` turns all text to lower case first. The tokenizer must have no clones.
    pub(crate) fn with_encoder_settings(
        mut self,
        config: &Metadata,
        lowercases: bool,
    ) -> Result<Self> {
        let shared = || Error::invalid("tokenizer", "it is already in use");
        let encoder = &mut Arc::get_mut(&mut self.0).ok_or_else(shared)?.encoder;
        let mut normalizer = encoder.get_normalizer().cloned();
        let class: Option<&str> = config.get("tokenizer_class")?;
        if let Some(NormalizerWrapper::BertNormalizer(bert)) = &mut normalizer
            && class.is_none_or(|class| class.starts_with("BertTokenizer"))
        {
            bert.lowercase = config.get("do_lower_case")?.unwrap_or(bert.lowercase);
            bert.strip_accents = config.get("strip_accents")?.or(bert.strip_accents);
            bert.handle_chinese_chars =
                config.get("tokenize_chinese_chars")?.unwrap_or(bert.handle_chinese_chars);
        }
        let lowercase = lowercases.then(|| NormalizerWrapper::from(Lowercase));
        let steps = Normalizers::new(lowercase.into_iter().chain(normalizer).collect());
        encoder.with_normalizer(Some(steps)).map_err(encoding_error)?;
        Ok(self)
    }

    /// Returns the ids of two texts with the special tokens of a pair, and the segment of each id.
    pub(crate) fn join_pair(&self, first: &[u32], second: &[u32]) -> Result<(Vec<u32>, Vec<u32>)> {
        let encoding = |ids: &[u32], segment: u32| {
            let tokens = ids.iter().map(|&id| Token::new(id, String::new(), (0, 0)));
            Encoding::from_tokens(tokens.collect(), segment)
        };
        let pair = self.0.encoder.post_process(encoding(first, 0), Some(encoding(second, 1)), true);
        let pair = pair.map_err(encoding_error)?;
        Ok((pair.get_ids().to_vec(), pair.get_type_ids().to_vec()))
    }
}

/// Returns the name and the id of a special token: the first of `roles` that the file gives, or
/// else the token named `usual`.
fn special(
    file: &Metadata,
    entries: &[VocabEntry],
    roles: &[&str],
    usual: &str,
) -> Result<(String, u32)> {
    let mut id = None;
    for role in roles {
        id = id.or(file.get::<usize>(&format!("tokenizer.ggml.{role}_token_id"))?);
    }
    let id = id.or_else(|| entries.iter().position(|entry| entry.name == usual));
    let found = id.and_then(|id| Some((entries.get(id)?.name.to_owned(), id as u32)));
    found.ok_or_else(|| file.invalid(format!("the vocabulary has no token for {usual}")))
}

/// BERT's tokenizer. The converter marks the start of a word with `▁`, where WordPiece marks the
/// other pieces with `##`.
fn word_piece(file: &Metadata, entries: &[VocabEntry]) -> Result<tokenizers::Tokenizer> {
    let name = |entry: &VocabEntry| match entry.name.strip_prefix('▁') {
        Some(word) => word.to_owned(),
        None if entry.is_added() => entry.name.to_owned(),
        // Older converters leave any name in brackets as it is, such as `[unused0]`.
        None if entry.name.starts_with('[') && entry.name.ends_with(']') => entry.name.to_owned(),
        None => format!("##{}", entry.name),
    };
    let vocabulary: Vocab = entries.iter().map(name).zip(0..).collect();
    let (unknown, _) = special(file, entries, &["unknown"], "[UNK]")?;
    let model = WordPiece::builder().vocab(vocabulary).unk_token(unknown).build();
    let mut encoder = tokenizers::Tokenizer::new(model.map_err(|error| file.invalid(error))?);

    // An older file does not say whether it is cased, but only a cased vocabulary has capitals.
    let is_cased = || entries.iter().any(|entry| entry.name == "▁A");
    let settings = file.under("tokenizer.ggml.normalizer.");
    settings.expect("nfc", false)?;
    let lowercase = settings.get("lowercase")?.unwrap_or_else(|| !is_cased());
    let normalizer = BertNormalizer::new(true, true, settings.get("strip_accents")?, lowercase);
    encoder.with_normalizer(Some(normalizer)).map_err(|error| file.invalid(error))?;
    encoder.with_pre_tokenizer(Some(BertPreTokenizer));
    let first = special(file, entries, &["cls", "bos"], "[CLS]")?;
    let separator = special(file, entries, &["seperator", "eos"], "[SEP]")?;
    encoder.with_post_processor(Some(BertProcessing::new(separator, first)));
    Ok(encoder)
}

/// XLM-RoBERTa's tokenizer, as transformers builds it.
fn unigram(file: &Metadata, entries: &[VocabEntry]) -> Result<tokenizers::Tokenizer> {
    let scores: Vec<f64> = file.require("tokenizer.ggml.scores")?;
    if scores.len() < entries.len() {
        return Err(file.invalid(format!("{} tokens have {} scores", entries.len(), scores.len())));
    }
    let pieces = entries.iter().map(|entry| entry.name.to_owned()).zip(scores).collect();
    let (_, unknown) = special(file, entries, &["unknown"], "<unk>")?;
    let model = Unigram::from(pieces, Some(unknown as usize), false);
    let mut encoder = tokenizers::Tokenizer::new(model.map_err(|error| file.invalid(error))?);

    if let Some(table) = file.get::<Vec<u8>>("tokenizer.ggml.precompiled_charsmap")? {
        let damaged = || file.invalid("`tokenizer.ggml.precompiled_charsmap` is damaged");
        // The parser allocates the size that the table starts with.
        let size = table.first_chunk().map(|&bytes| u32::from_le_bytes(bytes) as usize);
        size.filter(|&size| size > 0 && size < table.len()).ok_or_else(damaged)?;
        let normalizer = Precompiled::from(&table).map_err(|_| damaged())?;
        encoder.with_normalizer(Some(normalizer)).map_err(|error| file.invalid(error))?;
    }
    let scheme = match file.get("tokenizer.ggml.add_space_prefix")? {
        Some(false) => PrependScheme::Never,
        _ => PrependScheme::Always,
    };
    let steps = vec![WhitespaceSplit.into(), Metaspace::new('▁', scheme, true).into()];
    encoder.with_pre_tokenizer(Some(PreTokenizers::new(steps)));
    let first = special(file, entries, &["bos"], "<s>")?;
    let separator = special(file, entries, &["eos"], "</s>")?;
    encoder.with_post_processor(Some(RobertaProcessing::new(separator, first).trim_offsets(false)));
    Ok(encoder)
}
