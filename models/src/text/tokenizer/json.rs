//! The tokenizer of a Hugging Face folder.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use tokenizers::{AddedToken, DecoderWrapper};

use super::{ByteEncoding, TokenInfo, Tokenizer, TokenizerTables};
use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;

impl Tokenizer {
    /// Reads tokenizer.json. `config` is tokenizer_config.json, and `named` the tokens to which
    /// that gives a role, such as `eos_token`.
    pub(crate) fn from_json<'a>(
        path: &Path,
        model_type: &str,
        config: &Metadata,
        named: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let mut file = Metadata::read_json(path)?;
        check_merges(&file)?;
        // These are left over from training, and would pad a prompt or cut it in silence.
        file.values.remove("padding");
        file.values.remove("truncation");
        if model_type == "llama" {
            follow_llama_class(&mut file, config)?;
        }

        let Metadata { place, values, .. } = file;
        let mut encoder: tokenizers::Tokenizer = serde_json::from_value(Value::Object(values))
            .map_err(|error| Error::invalid(&place, error))?;
        add_from_config(&mut encoder, config, named)?;
        let tokens = tokens(&encoder, &place)?;
        Ok(Self::new(TokenizerTables { encoder, tokens, bos_eos: [None; 2], chat_spaces: None }))
    }
}

/// Adds the tokens of tokenizer_config.json that tokenizer.json lacks, or has only as ordinary
/// ones.
fn add_from_config<'a>(
    encoder: &mut tokenizers::Tokenizer,
    config: &Metadata,
    named: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let mut wanted: BTreeMap<u32, AddedToken> =
        config.get("added_tokens_decoder")?.unwrap_or_default();
    for name in named {
        if let Some(id) = encoder.token_to_id(name) {
            wanted.entry(id).or_insert_with(|| AddedToken::from(name, true));
        }
    }
    let added = encoder.get_added_vocabulary().get_vocab();
    wanted.retain(|_, token| !added.contains_key(&token.content));
    encoder.add_tokens(wanted.values().cloned()).map_err(|error| config.invalid(error))?;
    match wanted.iter().find(|&(&id, token)| encoder.token_to_id(&token.content) != Some(id)) {
        Some((id, _)) => {
            Err(config.invalid(format!("added token {id} does not fit tokenizer.json")))
        }
        None => Ok(()),
    }
}

fn tokens(encoder: &tokenizers::Tokenizer, place: &str) -> Result<Vec<TokenInfo>> {
    let is_byte_level = encoder.get_decoder().is_some_and(decodes_byte_level);
    let byte_encoding =
        if is_byte_level { ByteEncoding::ByteLevel } else { ByteEncoding::SentencePiece };
    let vocabulary = encoder.get_vocab(true);
    let count = vocabulary.values().max().map_or(0, |&id| id as usize + 1);
    super::check_size(count, place)?;
    let added = encoder.get_added_vocabulary().get_added_tokens_decoder();
    let mut tokens = vec![TokenInfo::default(); count];
    for (name, id) in vocabulary {
        tokens[id as usize] = match added.get(&id) {
            Some(token) => TokenInfo { bytes: name.as_bytes().into(), is_special: token.special },
            None => TokenInfo { bytes: byte_encoding.bytes(&name).into(), is_special: false },
        };
    }
    Ok(tokens)
}

fn decodes_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(decodes_byte_level),
        decoder => matches!(decoder, DecoderWrapper::ByteLevel(_)),
    }
}

/// Refuses a merge whose result is longer than every token, on which `tokenizers` would panic.
fn check_merges(file: &Metadata) -> Result<()> {
    let model = file.values.get("model").unwrap_or(&Value::Null);
    let names = model["vocab"].as_object().into_iter().flat_map(|vocabulary| vocabulary.keys());
    let longest = names.map(String::len).max().unwrap_or(0);
    let prefix = model["continuing_subword_prefix"].as_str().unwrap_or("");
    let fits = |merge: &&Value| {
        let pair = || merge[0].as_str().zip(merge[1].as_str());
        let (left, right) = pair().or_else(|| merge.as_str()?.split_once(' ')).unwrap_or_default();
        right.strip_prefix(prefix).is_some_and(|right| left.len() + right.len() <= longest)
    };
    match model["merges"].as_array().into_iter().flatten().find(|merge| !fits(merge)) {
        Some(merge) => Err(file.invalid(format!("the merge {merge} gives no token"))),
        None => Ok(()),
    }
}

/// Replaces the rule for leading spaces where transformers would. For Llama 2's tokenizer class,
/// transformers takes the rule for leading spaces from tokenizer_config.json, whatever
/// tokenizer.json says.
fn follow_llama_class(file: &mut Metadata, config: &Metadata) -> Result<()> {
    let is_llama =
        matches!(config.get("tokenizer_class")?, Some("LlamaTokenizer" | "LlamaTokenizerFast"));
    if !is_llama || file.values.get("model").is_none_or(|model| model["byte_fallback"] != true) {
        return Ok(());
    }
    let scheme = match (config.get("add_prefix_space")?, config.get("legacy")?) {
        (Some(false), _) => "never",
        (_, Some(true)) => "always",
        _ => "first",
    };
    let spaces =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    file.values.insert("normalizer".into(), Value::Null);
    file.values.insert("pre_tokenizer".into(), spaces);
    Ok(())
}
