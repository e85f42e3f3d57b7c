//! Keeps special tokens that were typed in a message from acting as such.
//!
//! The first character of each is swapped for a placeholder before rendering, and swapped back
//! after the tokenizer has looked for special tokens. Unlike encoding the message apart, this
//! leaves the merges across its edges as they would be in transformers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::text::tokenizer::Tokenizer;

/// Rare ideographs: printable, without case, and left alone by Unicode normalization.
const PLACEHOLDERS: RangeInclusive<char> = '\u{20000}'..='\u{2a6d6}';

/// Puts placeholders into `context`, and returns the character that each one stands for. `source`
/// is the template, whose own characters cannot be placeholders.
pub(super) fn escape(
    tokenizer: &Tokenizer,
    context: &mut Value,
    source: &str,
) -> Result<BTreeMap<char, char>> {
    let escaper = Escaper::new(tokenizer, context.to_string().chars().chain(source.chars()))?;
    for value in context.as_object_mut().into_iter().flat_map(|variables| variables.values_mut()) {
        *value = escaper.value(value);
    }
    Ok(escaper
        .placeholders
        .into_iter()
        .map(|(character, placeholder)| (placeholder, character))
        .collect())
}

/// Replaces the first character of each special token in a text with its placeholder.
struct Escaper<'a> {
    /// The special tokens in order, without those that start with another.
    tokens: Vec<&'a str>,
    /// For each byte, whether a special token starts with it.
    is_first_byte: [bool; 256],
    /// For each character that starts a special token, one that the prompt does not have.
    placeholders: BTreeMap<char, char>,
}

impl<'a> Escaper<'a> {
    fn new(tokenizer: &'a Tokenizer, in_use: impl Iterator<Item = char>) -> Result<Self> {
        let mut tokens: Vec<&str> = tokenizer.special_tokens().filter(|x| !x.is_empty()).collect();
        tokens.sort_unstable();
        tokens.dedup_by(|later, earlier| later.starts_with(*earlier));
        let mut is_first_byte = [false; 256];
        for token in &tokens {
            is_first_byte[usize::from(token.as_bytes()[0])] = true;
        }
        let firsts: BTreeSet<char> =
            tokens.iter().filter_map(|token| token.chars().next()).collect();
        let taken: HashSet<char> = in_use.filter(|c| PLACEHOLDERS.contains(c)).collect();
        let free = PLACEHOLDERS.filter(|character| !taken.contains(character));
        let placeholders: BTreeMap<char, char> = firsts.iter().copied().zip(free).collect();
        if placeholders.len() < firsts.len() {
            return Err(Error::invalid("chat", "the prompt has too many distinct characters"));
        }
        Ok(Self { tokens, is_first_byte, placeholders })
    }

    fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(entries) => {
                entries.iter().map(|(key, item)| (self.text(key), self.value(item))).collect()
            }
            other => other.clone(),
        }
    }

    fn text(&self, text: &str) -> String {
        let trimmed = text.trim_end();
        let mut escaped = String::with_capacity(text.len());
        let mut copied = 0;
        for (at, &byte) in trimmed.as_bytes().iter().enumerate() {
            if self.is_first_byte[usize::from(byte)]
                && self.opens_token(&trimmed[at..])
                && let Some(character) = trimmed[at..].chars().next()
            {
                escaped.push_str(&text[copied..at]);
                escaped.push(self.placeholders[&character]);
                copied = at + character.len_utf8();
            }
        }
        escaped + &text[copied..]
    }

    /// Returns whether `rest` starts with a special token. One that the end of the text cuts short
    /// counts too, since the next text could complete it.
    fn opens_token(&self, rest: &str) -> bool {
        let (before, after) = self.tokens.split_at(self.tokens.partition_point(|x| *x <= rest));
        before.last().is_some_and(|token| rest.starts_with(token))
            || after.first().is_some_and(|token| token.starts_with(rest))
    }
}
