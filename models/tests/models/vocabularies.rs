//! The tokenizers of GGUFs, against llama.cpp's ids.

use std::fs;
use std::path::{Path, PathBuf};

use strata_models::Tokenizer;

use crate::support::*;

const TEXT_SEPARATOR: &str = "\n__ggml_vocab_test__\n";

/// The fixture's merges cross every kind of boundary, so a wrong cut gives other ids.
#[test]
fn every_pre_tokenizer_cuts_words_as_llama_cpp() {
    let recorded = read_json(fixture("pre-tokenizers/ids.json"));
    let text = recorded["text"].as_str().unwrap();
    let cases = recorded["ids"].as_object().unwrap();
    assert!(!cases.is_empty());
    let mut wrong = Vec::new();
    for (name, ids) in cases {
        let copy = Copy::of("pre-tokenizers").edit("vocabulary.gguf", |file| {
            let old = as_stored("gpt-2");
            let at = file.windows(old.len()).position(|bytes| bytes == old).unwrap();
            file.splice(at..at + old.len(), as_stored(name));
        });
        let tokenizer = Tokenizer::read_gguf(copy.path("vocabulary.gguf")).unwrap();
        let expected = ids.as_str().unwrap();
        wrong.extend(difference(&tokenizer, text, expected).map(|x| format!("{name}: {x}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// Returns a string as a GGUF stores it.
fn as_stored(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat()
}

/// Returns the tokenizer of a vocabulary file, with one more key that turns normalization off.
fn without_nfc(path: &Path) -> Tokenizer {
    const KEY_COUNT_AT: usize = 16;
    const FALSE: [u8; 5] = [7, 0, 0, 0, 0];
    let mut file = fs::read(path).unwrap();
    file[KEY_COUNT_AT] += 1;
    let key = as_stored("tokenizer.ggml.normalizer.nfc").into_iter().chain(FALSE);
    file.splice(KEY_COUNT_AT + 8..KEY_COUNT_AT + 8, key);
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&copy, file).unwrap();
    Tokenizer::read_gguf(&copy).unwrap()
}

/// Describes where a text's ids first differ from those that `expected` lists.
fn difference(tokenizer: &Tokenizer, text: &str, expected: &str) -> Option<String> {
    let expected: Vec<u32> = expected.split_whitespace().map(|id| id.parse().unwrap()).collect();
    let found = tokenizer.encode_piece(text, false).unwrap();
    let same = found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
    let next = |ids: &[u32]| {
        Vec::from_iter(ids[same..].iter().take(6).map(|&id| (id, tokenizer.decode(&[id]))))
    };
    (found != expected).then(|| format!("found {:?}, expected {:?}", next(&found), next(&expected)))
}

#[test]
fn llama_cpps_test_vocabularies_give_its_ids() {
    let Some(source) = std::env::var_os("LLAMA_CPP_SOURCE") else {
        return eprintln!("skipped: LLAMA_CPP_SOURCE is not set");
    };
    let folder = PathBuf::from(source).join("models");
    let mut wrong = Vec::new();
    let mut vocabularies = 0;
    for entry in fs::read_dir(&folder).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if !name.starts_with("ggml-vocab-") || !name.ends_with(".gguf") {
            continue;
        }
        vocabularies += 1;
        // Only these texts have separate accents, which transformers joins and llama.cpp does not.
        let tokenizer = match name.contains("qwen35") {
            true => without_nfc(&folder.join(&name)),
            false => Tokenizer::read_gguf(folder.join(&name)).unwrap(),
        };
        let text = "Hello, 世界 123";
        let decoded = tokenizer.decode(&tokenizer.encode_piece(text, false).unwrap());
        assert_eq!(decoded.replace(' ', "").to_lowercase().get(..6), Some("hello,"), "{name}");

        // GPT-NeoX has no recorded ids, but MPT has its tokenizer.
        let recorded = name.replace("gpt-neox", "mpt");
        let read = |ending| fs::read_to_string(folder.join(format!("{recorded}.{ending}")));
        let (Ok(texts), Ok(ids)) = (read("inp"), read("out")) else { continue };
        let texts = Vec::from_iter(texts.split_terminator(TEXT_SEPARATOR));
        assert_eq!(texts.len(), ids.lines().count(), "{name}");
        for (text, expected) in texts.into_iter().zip(ids.lines()) {
            wrong.extend(difference(&tokenizer, text, expected).map(|x| format!("{name}: {x}")));
        }
    }
    assert!(vocabularies >= 19, "found only {vocabularies} vocabularies");
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
