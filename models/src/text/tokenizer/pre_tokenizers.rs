//! How byte-level BPE cuts a text into words. A GGUF only names its rules, in `tokenizer.ggml.pre`.

use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence as PreTokenizers;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

use crate::error::Result;
use crate::formats::metadata::Metadata;

const KEY: &str = "tokenizer.ggml.pre";

/// The rules that some names stand for.
pub(super) struct PreTokenizerRules {
    names: &'static [&'static str],
    /// Each pattern in turn cuts the text into words. A pattern is a list of alternatives.
    patterns: &'static [&'static [&'static str]],
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    ignore_merges: bool,
    /// Whether text is normalized to NFC, unless the file says otherwise.
    normalizes_nfc: bool,
    /// Whether a text starts with BOS, unless the file says otherwise.
    pub adds_bos: bool,
}

const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const WORD: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const MARKED_WORD: &str = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+";
const PUNCTUATION: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const UNMARKED_PUNCTUATION: &str = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*";
const PATH_PUNCTUATION: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const LINE_BREAK: &str = r"[\r\n]";
const SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &[&str] = &[CONTRACTION, WORD, THREE_DIGITS, PUNCTUATION, SPACE];

/// The Asian scripts of DeepSeek's first tokenizers.
const DEEPSEEK_ASIAN: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+";
/// The letters that have a case, as DeepSeek LLM lists them.
const DEEPSEEK_WORD: &str = concat!(
    r"\s?[",
    r"A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫ",
    r"ᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-\x{1F7D}ᾀ-ᾴᾶ-ᾼ\x{1FBE}ῂ-ῄῆ-ῌῐ-\x{1FD3}",
    r"ῖ-\x{1FDB}ῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤ\x{2126}ℨ\x{212A}-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳ",
    r"Ꙁ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻\x{10C80}-\x{10CB2}",
    r"\x{10CC0}-\x{10CF2}𑢠-𑣟\x{1E900}-\x{1E943}",
    r"]+",
);
const DEEPSEEK_PUNCTUATION: &str = r"\s?[!-/:-\~！-／：-～‘-‟\x{3000}-。]+";
/// Chinese characters, hiragana and katakana.
const HAN_AND_KANA: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";

/// Capitals and then small letters, so that "camelCase" is two words. `only` narrows both classes.
macro_rules! cased_word {
    (only = $only:literal, suffix = $suffix:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?",
            concat!(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $only, "]*"),
            concat!(r"[\p{Ll}\p{Lm}\p{Lo}\p{M}", $only, "]+"),
            $suffix,
            r"|[^\r\n\p{L}\p{N}]?",
            concat!(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $only, "]+"),
            concat!(r"[\p{Ll}\p{Lm}\p{Lo}\p{M}", $only, "]*"),
            $suffix,
        )
    };
}

const TEKKEN_WORD: &str = cased_word!(only = "", suffix = "");
const GPT4O_WORD: &str = cased_word!(only = "", suffix = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
const KIMI_WORD: &str =
    cased_word!(only = r"&&[^\p{Han}]", suffix = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
const GPT4O: &[&str] = &[GPT4O_WORD, THREE_DIGITS, PATH_PUNCTUATION, SPACE];

const PLAIN: PreTokenizerRules = PreTokenizerRules {
    names: &[],
    patterns: &[],
    ignore_merges: false,
    normalizes_nfc: false,
    adds_bos: false,
};

const GPT2_RULES: PreTokenizerRules = PreTokenizerRules {
    names: &["gpt-2", "phi-2", "granite-docling"],
    patterns: &[&[GPT2]],
    ..PLAIN
};

const PRE_TOKENIZERS: &[PreTokenizerRules] = &[
    GPT2_RULES,
    PreTokenizerRules { names: &["mpt", "olmo"], normalizes_nfc: true, ..GPT2_RULES },
    PreTokenizerRules {
        names: &["smollm", "starcoder", "refact"],
        patterns: &[&[DIGIT], &[GPT2]],
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["command-r"],
        patterns: &[&[DIGIT], &[GPT2]],
        normalizes_nfc: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["falcon"],
        patterns: &[&[r"[\p{P}$+<=>^~|`]+"], &[GPT2], &["[0-9]{3}"]],
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["dbrx", "smaug-bpe", "chatglm-bpe"],
        patterns: &[LLAMA3],
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["glm4", "glm5"],
        patterns: &[LLAMA3],
        ignore_merges: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["llama-bpe", "llama3", "llama-v3", "lfm2"],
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
        patterns: &[&[TEKKEN_WORD, DIGIT, PATH_PUNCTUATION, SPACE]],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["gpt-4o", "llama4", "inkling2"],
        patterns: &[GPT4O],
        ignore_merges: true,
        ..PLAIN
    },
    PreTokenizerRules { names: &["minimax-m2"], patterns: &[GPT4O], ..PLAIN },
    PreTokenizerRules {
        names: &["kimi-k2"],
        patterns: &[&[r"\p{Han}+", KIMI_WORD, THREE_DIGITS, PUNCTUATION, SPACE]],
        ignore_merges: true,
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["deepseek-llm"],
        patterns: &[
            &[LINE_BREAK],
            &[DEEPSEEK_WORD],
            &[DEEPSEEK_PUNCTUATION],
            &[r"\s+$"],
            &[DEEPSEEK_ASIAN],
            &[r"\p{N}+"],
        ],
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["deepseek-coder"],
        patterns: &[&[LINE_BREAK], &[r"\s?\p{L}+"], &[r"\s?\p{P}+"], &[DEEPSEEK_ASIAN], &[DIGIT]],
        ..PLAIN
    },
    PreTokenizerRules {
        names: &["deepseek-v3"],
        patterns: &[
            &[THREE_DIGITS],
            &[HAN_AND_KANA],
            &[
                r"[[:punct:]][A-Za-z]+",
                r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
                r" ?[\p{P}\p{S}]+[\r\n]*",
                SPACE,
            ],
        ],
        ..PLAIN
    },
];

impl PreTokenizerRules {
    /// Returns the rules that a file names.
    pub fn of(file: &Metadata) -> Result<&'static Self> {
        match file.get(KEY)? {
            None | Some("" | "default") => Self::of_unnamed(file),
            Some(name) => Self::named(name).ok_or_else(|| {
                let known = PRE_TOKENIZERS.iter().flat_map(|rules| rules.names).copied();
                file.unsupported(KEY, &Vec::from_iter(known))
            }),
        }
    }

    /// Returns the rules for a file from before the key existed. An architecture that has given its
    /// name to some rules gets those. Any other gets GPT-2's, which the converter then assumed.
    fn of_unnamed(file: &Metadata) -> Result<&'static Self> {
        let own = file.get("general.architecture")?.and_then(Self::named);
        Ok(own.unwrap_or_else(|| {
            tracing::warn!(
                "{}: `{KEY}` names no pre-tokenizer, so GPT-2's is used; if the model has \
                 another, its answers will be worse until it is converted again",
                file.place
            );
            &GPT2_RULES
        }))
    }

    fn named(name: &str) -> Option<&'static Self> {
        PRE_TOKENIZERS.iter().find(|rules| rules.names.contains(&name))
    }

    /// Returns the encoder that applies these rules before the merges.
    pub fn encoder(
        &self,
        file: &Metadata,
        vocabulary: Vocab,
        merges: Merges,
    ) -> Result<tokenizers::Tokenizer> {
        let nfc = file.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(self.normalizes_nfc);
        let build = || {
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
            encoder.with_normalizer(nfc.then_some(NFC))?;
            Ok(encoder)
        };
        build().map_err(|error: tokenizers::Error| file.invalid(error))
    }
}
