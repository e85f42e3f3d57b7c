//! Keeps special tokens that were typed in a message from acting as such.
//!
//! The first character of each is swapped for a placeholder before rendering, and swapped back
//! after the tokenizer has looked for special tokens. Unlike encoding the message apart, this
//! leaves the merges across its edges as they would be in transformers.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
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
    tokens: HashSet<&'a str>,
    /// Every start of a special token, from its first character to the whole of it.
    starts: HashSet<&'a str>,
    /// For each character that starts a special token, one that the prompt does not have.
    placeholders: HashMap<char, char>,
}

impl<'a> Escaper<'a> {
    fn new(tokenizer: &'a Tokenizer, in_use: impl Iterator<Item = char>) -> Result<Self> {
        let tokens: HashSet<&str> = tokenizer.special_tokens().collect();
        let starts = tokens.iter().flat_map(|token| starts_of(token)).collect();
        let firsts: BTreeSet<char> =
            tokens.iter().filter_map(|token| token.chars().next()).collect();
        let taken: HashSet<char> = in_use.filter(|c| PLACEHOLDERS.contains(c)).collect();
        let free = PLACEHOLDERS.filter(|character| !taken.contains(character));
        let placeholders: HashMap<char, char> = firsts.iter().copied().zip(free).collect();
        if placeholders.len() < firsts.len() {
            return Err(Error::invalid("chat", "the prompt has too many distinct characters"));
        }
        Ok(Self { tokens, starts, placeholders })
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
        let escaped = |(at, character)| match self.placeholders.get(&character) {
            Some(&placeholder) if self.opens_token(trimmed.get(at..).unwrap_or("")) => placeholder,
            _ => character,
        };
        text.char_indices().map(escaped).collect()
    }

    /// Returns whether `rest` starts with a special token. One that the end of the text cuts short
    /// counts too, since the next text could complete it.
    fn opens_token(&self, rest: &str) -> bool {
        let mut starts = starts_of(rest).take_while(|start| self.starts.contains(start));
        starts.any(|start| start.len() == rest.len() || self.tokens.contains(start))
    }
}

fn starts_of(text: &str) -> impl Iterator<Item = &str> {
    text.char_indices().map(|(at, character)| &text[..at + character.len_utf8()])
}
