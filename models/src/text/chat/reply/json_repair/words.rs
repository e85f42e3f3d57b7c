//! Finds where a key or a value without quotes ends.

use super::strings::{is_quote, starts_with_key};
use super::{COMMENTS, END_TAGS, JsonRepair, TextEnd, literal, lookahead};
use crate::text::chat::markup::FENCE;

/// The most bytes after a comma that are awaited to learn whether a key follows it.
const MAX_KEY_BYTES: usize = 256;

/// What has been read of a word whose end is not known yet.
#[derive(Debug, Default)]
pub(super) struct OpenWord {
    len: usize,
    /// The closing bracket of each bracket that is open in the word.
    closers: Vec<char>,
    has_comma: bool,
}

impl JsonRepair {
    /// Returns the word that opens `rest`.
    pub(super) fn read_word<'a>(
        &mut self,
        rest: &'a str,
        is_key: bool,
        ending: TextEnd,
    ) -> Option<&'a str> {
        loop {
            let (read, after) = rest.split_at(self.word.len);
            let Some(character) = after.chars().next() else {
                ending.is_final().then_some(())?;
                break;
            };
            if self.ends_word(read, after, is_key, ending)? {
                break;
            }
            match character {
                '[' if !is_key => self.word.closers.push(']'),
                '{' if !is_key => self.word.closers.push('}'),
                ',' => self.word.has_comma = true,
                _ => _ = self.word.closers.pop_if(|closer| *closer == character),
            }
            self.word.len += character.len_utf8();
        }
        Some(rest[..std::mem::take(&mut self.word).len].trim_end())
    }

    fn ends_word(&self, read: &str, after: &str, is_key: bool, ending: TextEnd) -> Option<bool> {
        let is_literal = || literal(read.trim_end()).is_some();
        let is_in_object = self.closers.last() == Some(&'}');
        Some(match after.chars().next()? {
            ',' | '\n' if is_key => true,
            ',' if is_in_object => starts_member(&after[1..], is_literal(), ending)?,
            ',' => !self.is_thousands_separator(read, &after[1..], ending)?,
            '\n' => !is_in_object || is_literal() || starts_member(after, false, ending)?,
            ':' | '=' => is_key,
            '<' => self.is_at_end_tag(after, ending)?,
            '/' => is_literal() && ending.starts(after, &COMMENTS)?,
            quote if is_quote(quote) => read.ends_with(char::is_whitespace) && is_literal(),
            other => self.is_closer(other) && self.word.closers.last() != Some(&other),
        })
    }

    /// Returns whether a comma in a list is part of a number. Only a group of digits that JSON
    /// cannot read as an item shows that.
    fn is_thousands_separator(&self, read: &str, after: &str, ending: TextEnd) -> Option<bool> {
        let is_first_group =
            || matches!(read.parse::<i16>(), Ok(-999..=999)) && !read.starts_with('0');
        let is_grouped =
            self.word.has_comma || (is_first_group() && ending.starts(after, &["0"])?);
        if !is_grouped {
            return Some(false);
        }
        let (after, ending) = lookahead(after, "000,".len(), ending);
        let digits = after.bytes().take_while(u8::is_ascii_digit).count();
        (digits < after.len() || ending.is_final()).then_some(digits == 3)
    }
}

/// Returns whether `text`, which follows a comma or a line of a value, starts the object's next
/// member or ends the object. After a number or a constant, less is needed to show that.
fn starts_member(text: &str, is_after_literal: bool, ending: TextEnd) -> Option<bool> {
    let (text, ending) = lookahead(text, MAX_KEY_BYTES, ending);
    let next = text.trim_start();
    if ending.starts(next, &[",", "}", "]", ")", "{", FENCE])?
        || ending.starts(next, &END_TAGS)?
        || ending.starts(next, &COMMENTS)?
        || next.is_empty()
    {
        return Some(true);
    } else if next.starts_with(is_quote) {
        return Some(is_after_literal || starts_with_key(next, ending)?);
    }
    let is_in_key =
        |x: char| x.is_alphanumeric() || "_-.$@".contains(x) || (is_after_literal && x == ' ');
    let after_key = next.trim_start_matches(is_in_key).trim_start_matches(is_quote).trim_start();
    if !ending.starts(after_key, &[":", "="])? {
        return Some(false);
    }
    // A URL, a path and a time have colons too.
    let value = &after_key[1..];
    let is_time = next.starts_with(char::is_numeric) && value.starts_with(char::is_numeric);
    Some(!ending.starts(value, &["//", "\\"])? && !is_time)
}
