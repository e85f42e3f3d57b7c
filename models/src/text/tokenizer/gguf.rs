//! The tokenizer inside a GGUF file.

use std::collections::HashMap;
use std::path::Path;

use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{Prepend, Replace, Sequence as Normalizers};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};

use super::pre_tokenizers::PreTokenizerRules;
use super::{ByteEncoding, TokenInfo, Tokenizer, TokenizerTables};
use crate::error::{Error, Result, excerpt};
use crate::formats::folder::{Download, Folder};
use crate::formats::gguf;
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
    /// Reads the tokenizer of a GGUF, whatever its architecture. The file needs no weights.
    pub fn read_gguf(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut no_progress = |_: Download| {};
        let (mut folder, Some(name)) = Folder::locate(path, &mut no_progress)? else {
            return Err(Error::invalid(path.display(), "expected a GGUF file, found a folder"));
        };
        let (file, _) = gguf::read(&mut folder, &name)?;
        match file.get("tokenizer.ggml.model")? {
            Some("bert" | "t5") => Self::from_encoder_gguf(&file),
            _ => Self::from_gguf(&file)?.ok_or_else(|| file.invalid("the file has no tokenizer")),
        }
    }

    /// Builds the tokenizer of a GGUF, or returns `None` if the file says that it has none.
    pub(crate) fn from_gguf(file: &Metadata) -> Result<Option<Self>> {
        let model = file.get("tokenizer.ggml.model")?.unwrap_or("none");
        let byte_encoding = match model {
            "none" | "no_vocab" => return Ok(None),
            "gpt2" => ByteEncoding::ByteLevel,
            "llama" | "gemma4" => ByteEncoding::SentencePiece,
            _ => {
                let known = ["gpt2", "llama", "gemma4", "none"];
                return Err(file.unsupported("tokenizer.ggml.model", &known));
            }
        };
        let entries = entries(file)?;
        let (mut encoder, bos_by_default) = match model {
            "gpt2" => byte_level(file, &entries)?,
            "gemma4" => (gemma4(file, &entries)?, true),
            _ => (sentence_piece(file, &entries)?, true),
        };
        let is_phi3 = model == "llama" && file.get("general.architecture")? == Some("phi3");
        let added = entries.iter().filter(|entry| entry.is_added()).map(|entry| {
            let rstrip = is_phi3 && !PHI3_UNSTRIPPED.contains(&entry.name);
            AddedToken::from(entry.name, entry.is_special()).normalized(false).rstrip(rstrip)
        });
        encoder.add_tokens(added).map_err(|error| file.invalid(error))?;

        let added_token = |role: &str, by_default: bool| {
            let is_asked_for = file.get(&format!("tokenizer.ggml.add_{role}_token"))?;
            // Gemma 4 needs its BOS, which the first GGUFs of it deny.
            let is_needed = (model, role) == ("gemma4", "bos");
            if !is_needed && !is_asked_for.unwrap_or(by_default) {
                return Ok(None);
            }
            match file.require::<u32>(&format!("tokenizer.ggml.{role}_token_id"))? {
                id if (id as usize) < entries.len() => Ok(Some(id)),
                id => Err(file.invalid(format!("the {role} token {id} is not in the vocabulary"))),
            }
        };
        let bos_eos = [added_token("bos", bos_by_default)?, added_token("eos", false)?];
        let tokens = entries.iter().map(|entry| entry.token(byte_encoding)).collect();
        let chat_spaces = (model == "llama").then(|| chat_spaces(file, is_phi3)).transpose()?;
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
    let rules = PreTokenizerRules::of(file)?;
    let vocabulary = vocabulary(entries);
    let merges = listed_merges(file, &vocabulary)?;
    Ok((rules.encoder(file, vocabulary, merges)?, rules.adds_bos))
}

/// Reads the merges of a file that lists them, best first.
fn listed_merges(file: &Metadata, vocabulary: &Vocab) -> Result<Merges> {
    let parse = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) if vocabulary.contains_key(&[left, right].concat()) => {
            Ok((left.to_owned(), right.to_owned()))
        }
        _ => Err(file.invalid(format!("the merge `{}` gives no token", excerpt(merge)))),
    };
    let merges: Vec<&str> = file.require("tokenizer.ggml.merges")?;
    merges.into_iter().map(parse).collect()
}

/// Gemma 4 has SentencePiece's vocabulary, with a list of merges in place of the scores.
fn gemma4(file: &Metadata, entries: &[VocabEntry]) -> Result<tokenizers::Tokenizer> {
    let vocabulary = vocabulary(entries);
    let merges = listed_merges(file, &vocabulary)?;
    piece_encoder(entries, vocabulary, merges, false).map_err(|error| file.invalid(error))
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
    let adds_space = file.get("tokenizer.ggml.add_space_prefix")? != Some(false);
    piece_encoder(entries, vocabulary(entries), merges_by_score(entries, &scores), adds_space)
        .map_err(|error| file.invalid(error))
}

/// Returns BPE over characters, with `▁` for a space and bytes for what the vocabulary lacks.
fn piece_encoder(
    entries: &[VocabEntry],
    vocabulary: Vocab,
    merges: Merges,
    adds_space: bool,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut model =
        BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = entries.iter().find(|entry| entry.kind == UNKNOWN) {
        model = model.unk_token(unknown.name.to_owned());
    }
    let mut steps = vec![Replace::new(" ", "▁")?.into()];
    if adds_space {
        steps.push(Prepend::new("▁".to_owned()).into());
    }
    let mut encoder = tokenizers::Tokenizer::new(model.build()?);
    encoder.with_normalizer(Some(Normalizers::new(steps)))?;
    Ok(encoder)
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
