//! The tokenizer inside a GGUF file.

use std::collections::HashMap;

use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace, Sequence as Normalizers};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence as PreTokenizers;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::{ByteEncoding, TokenInfo, Tokenizer, TokenizerTables};
use crate::error::{Result, excerpt};
use crate::formats::metadata::Metadata;

// The values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// Bounds the number of merges, which grows with the square of a piece's length.
const MAX_PIECE_BYTES: usize = 256;

/// Phi-3's added tokens drop the whitespace after them, except these. A GGUF does not record that.
const PHI3_UNSTRIPPED: &[&str] = &["<unk>", "<s>", "<|endoftext|>"];

/// A token's name and its `tokenizer.ggml.token_type`.
pub(super) struct VocabEntry<'a> {
    pub name: &'a str,
    kind: i32,
}

impl Tokenizer {
    /// Builds the tokenizer of a GGUF, or returns `None` if the file says that it has none.
    pub(crate) fn from_gguf(file: &Metadata) -> Result<Option<Self>> {
        let byte_encoding = match file.get("tokenizer.ggml.model")? {
            None | Some("none" | "no_vocab") => return Ok(None),
            Some("gpt2") => ByteEncoding::ByteLevel,
            Some("llama") => ByteEncoding::SentencePiece,
            _ => return Err(file.unsupported("tokenizer.ggml.model", &["gpt2", "llama", "none"])),
        };
        let entries = entries(file)?;
        let (mut encoder, bos_by_default) = match byte_encoding {
            ByteEncoding::ByteLevel => byte_level(file, &entries)?,
            ByteEncoding::SentencePiece => (sentence_piece(file, &entries)?, true),
        };
        let is_phi3 = byte_encoding == ByteEncoding::SentencePiece
            && file.get("general.architecture")? == Some("phi3");
        let added = entries.iter().filter(|entry| entry.is_added()).map(|entry| {
            let rstrip = is_phi3 && !PHI3_UNSTRIPPED.contains(&entry.name);
            AddedToken::from(entry.name, entry.is_special()).normalized(false).rstrip(rstrip)
        });
        encoder.add_tokens(added).map_err(|error| file.invalid(error))?;

        let added_token = |role: &str, by_default: bool| {
            if !file.get(&format!("tokenizer.ggml.add_{role}_token"))?.unwrap_or(by_default) {
                return Ok(None);
            }
            match file.require::<u32>(&format!("tokenizer.ggml.{role}_token_id"))? {
                id if (id as usize) < entries.len() => Ok(Some(id)),
                id => Err(file.invalid(format!("the {role} token {id} is not in the vocabulary"))),
            }
        };
        let bos_eos = [added_token("bos", bos_by_default)?, added_token("eos", false)?];
        let tokens = entries.iter().map(|entry| entry.token(byte_encoding)).collect();
        let chat_spaces =
            (byte_encoding == ByteEncoding::SentencePiece).then(|| chat_spaces(file, is_phi3));
        let chat_spaces = chat_spaces.transpose()?;
        Ok(Some(Self::new(TokenizerTables { encoder, tokens, bos_eos, chat_spaces })))
    }
}

impl VocabEntry<'_> {
    pub fn is_special(&self) -> bool {
        matches!(self.kind, CONTROL | UNKNOWN)
    }

    /// Returns whether the token is found in the text before anything is merged.
    pub fn is_added(&self) -> bool {
        self.is_special() || self.kind == USER_DEFINED
    }

    pub fn token(&self, byte_encoding: ByteEncoding) -> TokenInfo {
        let bytes = match self.kind {
            UNUSED => Vec::new(),
            _ if self.is_added() => self.name.into(),
            _ => byte_encoding.bytes(self.name),
        };
        TokenInfo { bytes: bytes.into(), is_special: self.is_special() }
    }
}

pub(super) fn entries(file: &Metadata) -> Result<Vec<VocabEntry<'_>>> {
    let names: Vec<&str> = file.require("tokenizer.ggml.tokens")?;
    let kinds = file.get("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![NORMAL; names.len()]);
    if kinds.len() != names.len() {
        return Err(file.invalid(format!("{} tokens have {} types", names.len(), kinds.len())));
    }
    // The converter pads the list to the rows of the output head. Those are no tokens.
    let count = kinds.iter().rposition(|&kind| kind != UNUSED).map_or(0, |last| last + 1);
    super::check_size(count, &file.place)?;
    Ok(names
        .into_iter()
        .zip(kinds)
        .take(count)
        .map(|(name, kind)| VocabEntry { name, kind })
        .collect())
}

fn vocabulary(entries: &[VocabEntry]) -> Vocab {
    entries.iter().zip(0..).map(|(entry, id)| (entry.name.to_owned(), id)).collect()
}

/// Returns the encoder, and whether it starts a text with BOS unless the file says otherwise.
fn byte_level(file: &Metadata, entries: &[VocabEntry]) -> Result<(tokenizers::Tokenizer, bool)> {
    let name = file.require("tokenizer.ggml.pre")?;
    let Some(scheme) = PRE_TOKENIZERS.iter().find(|scheme| scheme.names.contains(&name)) else {
        let known: Vec<&str> =
            PRE_TOKENIZERS.iter().flat_map(|scheme| scheme.names).copied().collect();
        return Err(file.unsupported("tokenizer.ggml.pre", &known));
    };
    let vocabulary = vocabulary(entries);
    let parse = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) if vocabulary.contains_key(&[left, right].concat()) => {
            Ok((left.to_owned(), right.to_owned()))
        }
        _ => Err(file.invalid(format!("the merge `{}` gives no token", excerpt(merge)))),
    };
    let merges: Vec<&str> = file.require("tokenizer.ggml.merges")?;
    let merges = merges.into_iter().map(parse).collect::<Result<_>>()?;
    let encoder = scheme.encoder(vocabulary, merges).map_err(|error| file.invalid(error))?;
    Ok((encoder, scheme.adds_bos))
}

fn sentence_piece(file: &Metadata, entries: &[VocabEntry]) -> Result<tokenizers::Tokenizer> {
    file.expect("tokenizer.ggml.remove_extra_whitespaces", false)?;
    let scores: Vec<f32> = file.require("tokenizer.ggml.scores")?;
    if scores.len() < entries.len() {
        return Err(file.invalid(format!("{} tokens have {} scores", entries.len(), scores.len())));
    }
    if entries.iter().any(|entry| entry.kind == NORMAL && entry.name.len() > MAX_PIECE_BYTES) {
        return Err(file.invalid(format!("a token is over the limit of {MAX_PIECE_BYTES} bytes")));
    }
    let prefix =
        if file.get("tokenizer.ggml.add_space_prefix")? == Some(false) { "" } else { "▁" };
    let build = || {
        let mut model = BPE::builder()
            .vocab_and_merges(vocabulary(entries), merges_by_score(entries, &scores))
            .byte_fallback(true)
            .fuse_unk(true);
        if let Some(unknown) = entries.iter().find(|entry| entry.kind == UNKNOWN) {
            model = model.unk_token(unknown.name.to_owned());
        }
        let mut steps = vec![Replace::new(" ", "▁")?.into()];
        if !prefix.is_empty() {
            steps.push(Prepend::new(prefix.to_owned()).into());
        }
        let mut encoder = tokenizers::Tokenizer::new(model.build()?);
        encoder.with_normalizer(Some(Normalizers::new(steps)))?;
        Ok(encoder)
    };
    build().map_err(|error: tokenizers::Error| file.invalid(error))
}

/// Returns the rule for leading spaces in a chat prompt. SentencePiece puts a space after every
/// special token, but templates are written for transformers. A GGUF does not record its folder's
/// rule, so this is the default there: Llama's tokenizer adds a space only at the start of a text,
/// and Mixtral's and Phi-3's wherever there is none.
fn chat_spaces(file: &Metadata, is_phi3: bool) -> Result<Metaspace> {
    let adds_space = file.get("tokenizer.ggml.add_space_prefix")? != Some(false);
    let is_mixtral = file.get::<u32>("llama.expert_count")?.is_some_and(|count| count > 0);
    let scheme = match (adds_space, is_mixtral || is_phi3) {
        (false, _) => PrependScheme::Never,
        (true, false) => PrependScheme::First,
        (true, true) => PrependScheme::Always,
    };
    Ok(Metaspace::new('▁', scheme, false))
}

/// Returns the BPE merges that stand for SentencePiece's scores. SentencePiece joins the neighbours
/// whose union scores highest. As a list of merges, that is every way to cut each piece in two,
/// best piece first.
fn merges_by_score(entries: &[VocabEntry], scores: &[f32]) -> Merges {
    let pieces = entries.iter().zip(scores).filter(|(entry, _)| entry.kind == NORMAL);
    let scores: HashMap<&str, f32> = pieces.map(|(entry, &score)| (entry.name, score)).collect();
    let mut merges = Vec::new();
    for (piece, &score) in &scores {
        let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        let cuts =
            cuts.filter(|(left, right)| scores.contains_key(left) && scores.contains_key(right));
        merges.extend(cuts.map(|(left, right)| (score, left, right)));
    }
    // Runs of spaces share one score. Growing the longest first takes them from the left.
    merges.sort_by(|a, b| {
        let tie_break = |&(_, left, right): &(f32, &str, &str)| (left.len(), right.len());
        b.0.total_cmp(&a.0).then(tie_break(b).cmp(&tie_break(a))).then((a.1, a.2).cmp(&(b.1, b.2)))
    });
    merges.into_iter().map(|(_, left, right)| (left.to_owned(), right.to_owned())).collect()
}

/// The rules that a name in `tokenizer.ggml.pre` stands for. A GGUF does not hold them itself.
struct PreTokenizerRules {
    names: &'static [&'static str],
    /// Each pattern in turn cuts the text into words. A pattern is a list of alternatives.
    patterns: &'static [&'static [&'static str]],
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    ignore_merges: bool,
    normalizes_nfc: bool,
    adds_bos: bool,
}

const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const WORD: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const MARKED_WORD: &str = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+";
const PUNCTUATION: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const UNMARKED_PUNCTUATION: &str = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*";
const PATH_PUNCTUATION: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &[&str] = &[CONTRACTION, WORD, THREE_DIGITS, PUNCTUATION, SPACE];

/// Capitals and then small letters, so that "camelCase" is two words.
macro_rules! cased_word {
    ($suffix:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $suffix,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $suffix,
        )
    };
}

const PLAIN: PreTokenizerRules = PreTokenizerRules {
    names: &[],
    patterns: &[],
    ignore_merges: false,
    normalizes_nfc: false,
    adds_bos: false,
};

const PRE_TOKENIZERS: &[PreTokenizerRules] = &[
    PreTokenizerRules { names: &["gpt-2", "phi-2"], patterns: &[&[GPT2]], ..PLAIN },
    PreTokenizerRules {
        names: &["smollm", "starcoder", "refact"],
        patterns: &[&[DIGIT], &[GPT2]],
        ..PLAIN
    },
    PreTokenizerRules { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], ..PLAIN },
    PreTokenizerRules {
        names: &["llama-bpe", "llama3", "llama-v3"],
        patterns: &[LLAMA3],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["qwen2", "deepseek-r1-qwen"],
        patterns: &[&[CONTRACTION, WORD, DIGIT, PUNCTUATION, SPACE]],
        normalizes_nfc: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["qwen35"],
        patterns: &[&[CONTRACTION, MARKED_WORD, DIGIT, UNMARKED_PUNCTUATION, SPACE]],
        normalizes_nfc: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["tekken", "pixtral"],
        patterns: &[&[cased_word!(""), DIGIT, PATH_PUNCTUATION, SPACE]],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["gpt-4o"],
        patterns: &[&[
            cased_word!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
            THREE_DIGITS,
            PATH_PUNCTUATION,
            SPACE,
        ]],
        ignore_merges: true,
        ..PLAIN
    },
];

impl PreTokenizerRules {
    fn encoder(
        &self,
        vocabulary: Vocab,
        merges: Merges,
    ) -> tokenizers::Result<tokenizers::Tokenizer> {
        let model = BPE::builder().vocab_and_merges(vocabulary, merges);
        let mut encoder =
            tokenizers::Tokenizer::new(model.ignore_merges(self.ignore_merges).build()?);
        let mut steps: Vec<PreTokenizerWrapper> = Vec::new();
        for alternatives in self.patterns {
            let pattern = SplitPattern::Regex(alternatives.join("|"));
            steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
        }
        steps.push(ByteLevel::default().add_prefix_space(false).use_regex(false).into());
        encoder.with_pre_tokenizer(Some(PreTokenizers::new(steps)));
        encoder.with_normalizer(self.normalizes_nfc.then_some(NFC))?;
        Ok(encoder)
    }
}
