//! Finds where a string ends, although its quotes may be missing, unescaped or curly.

use super::{COMMENTS, JsonExpected, JsonRepair, TextEnd, escaped, is_closing, lookahead};
use crate::text::chat::markup::{CALL, END_CALL, FENCE};

/// What may open a string.
pub(super) const QUOTES: [&str; 9] = ["\"\"\"", "'''", "\"", "'", "“", "”", "„", "‘", "’"];
/// Each kind has its straight quote first, and its closing curly quote second.
const DOUBLE_QUOTES: [char; 4] = ['"', '”', '“', '„'];
const SINGLE_QUOTES: [char; 3] = ['\'', '’', '‘'];
/// The most bytes after a quote that are awaited to learn whether it closes its string.
const MAX_LOOKAHEAD: usize = 4096;
/// The most bytes of punctuation and blank space that may follow a string with no closing quote.
const MAX_CLOSING_BYTES: usize = 64;

/// A string whose closing quote has not been read yet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct OpenString {
    quote: &'static str,
    is_key: bool,
    /// How many unescaped quotes have been taken as text.
    bare_quotes: usize,
    /// Whether an odd number of escaped quotes have been read.
    is_in_escaped_quotation: bool,
    has_curly_quotation: bool,
    /// How many brackets are open in the string's text.
    brackets: usize,
}

impl OpenString {
    pub fn new(quote: &'static str, is_key: bool) -> Self {
        Self { quote, is_key, ..Self::default() }
    }

    fn is_in_quotation(self) -> bool {
        self.bare_quotes % 2 == 1
    }

    /// Returns the quotes that pair with the opening one. Any of its kind pairs with a curly quote.
    fn closing_quotes(self) -> &'static [char] {
        let kind = quotes_like(self.quote);
        if self.quote.is_ascii() { &kind[..1] } else { kind }
    }

    /// Returns whether the string cannot go on through `rest`, because its next unescaped quote is
    /// missing or is followed by text. This is never so in valid JSON.
    fn cannot_continue(self, rest: &str, ending: TextEnd) -> Option<bool> {
        // Triple quotes may hold any single one.
        if QUOTES[..2].contains(&self.quote) {
            return Some(false);
        }
        let (rest, ending) = lookahead(rest, MAX_LOOKAHEAD, ending);
        let Some((_, after)) = splits_at_quotes(rest, self.closing_quotes()).next() else {
            return ending.is_final().then_some(ending == TextEnd::Stop);
        };
        match after.trim_start().chars().next() {
            Some(next) => Some(!matches!(next, ',' | ':' | '=' | '}' | ']' | ')')),
            None => ending.is_final().then_some(false),
        }
    }
}

impl JsonRepair {
    pub(super) fn continue_string(
        &mut self,
        mut string: OpenString,
        rest: &str,
        ending: TextEnd,
    ) -> Option<()> {
        if self.lacks_closing_quote(rest, ending)? || self.is_next_member(rest, string, ending)? {
            self.end_string(string);
            return Some(());
        }
        let first = rest.chars().next()?;
        if first == '\\' {
            return self.continue_at_backslash(string, rest, ending);
        }
        let kind = quotes_like(string.quote);
        let is_paired = if string.quote.is_ascii() {
            ending.starts(rest, &[string.quote])?
        } else {
            kind.contains(&first)
        };
        let len = if is_paired && string.quote.is_ascii() {
            string.quote.len()
        } else {
            first.len_utf8()
        };
        let after = &rest[len..];
        let is_closed = if is_paired {
            string.is_key || self.is_closed_before(after, string, ending)?
        } else {
            first == kind[1]
                && !string.has_curly_quotation
                && self.must_end(after, string, ending)?
        };
        if is_closed {
            self.at += len;
            self.end_string(string);
            return Some(());
        }
        string.bare_quotes += usize::from(is_paired);
        string.has_curly_quotation |= first == kind[2];
        match first {
            '{' | '[' | '(' => string.brackets += 1,
            '}' | ']' | ')' => string.brackets = string.brackets.saturating_sub(1),
            _ => {}
        }
        self.backslashes.note_character(first, &self.json);
        self.json += &escaped(&rest[..first.len_utf8()]);
        self.at += first.len_utf8();
        self.expected = JsonExpected::RestOfString(string);
        Some(())
    }

    fn continue_at_backslash(
        &mut self,
        mut string: OpenString,
        rest: &str,
        ending: TextEnd,
    ) -> Option<()> {
        let after = &rest[1..];
        let is_before_quote = string.quote.len() == 1 && ending.starts(after, &[string.quote])?;
        // A path may end with a backslash.
        if is_before_quote
            && !string.is_key
            && !string.is_in_escaped_quotation
            && self.must_end(&after[1..], string, ending)?
        {
            self.backslashes.write_literal(&mut self.json);
            self.at += r#"\""#.len();
            self.end_string(string);
            return Some(());
        }
        self.at += self.backslashes.write(rest, ending, &mut self.json)?;
        string.is_in_escaped_quotation ^= is_before_quote;
        self.expected = JsonExpected::RestOfString(string);
        Some(())
    }

    fn end_string(&mut self, string: OpenString) {
        self.backslashes.end_string(&mut self.json);
        self.json.push('"');
        self.expected = if string.is_key { JsonExpected::Colon } else { JsonExpected::Member };
    }

    /// Returns whether a quote that JSON takes as text has to be the end of its string, given what
    /// comes `after` it.
    fn must_end(&self, after: &str, string: OpenString, ending: TextEnd) -> Option<bool> {
        let may_end = if string.is_key {
            ending.starts(after, &[":"])?
        } else {
            self.is_closed_before(after, string, ending)?
        };
        Some(may_end && string.cannot_continue(after, ending)?)
    }

    /// Returns whether `rest`, which is inside a string, goes on to the next key, value or item, so
    /// that the model has left out the closing quote.
    fn is_next_member(&self, rest: &str, string: OpenString, ending: TextEnd) -> Option<bool> {
        if string.is_key {
            return Some(
                ending.starts(rest, &[": ", ":\"", ":'"])?
                    && string.cannot_continue(rest, ending)?,
            );
        }
        // Text with quotes or open brackets of its own may be code that only looks like a member.
        let is_in_brackets =
            string.brackets > 0 && !(rest.starts_with(',') && self.json.ends_with(['{', '[', '(']));
        if !rest.starts_with([',', '}', ']']) || string.bare_quotes > 0 || is_in_brackets {
            return Some(false);
        }
        let (window, window_end) = lookahead(rest, MAX_CLOSING_BYTES, ending);
        let next = window.trim_start_matches(|x| is_closing(x) || x == ',');
        let gap = &window[..window.len() - next.len()];
        let opens_object = next.starts_with('{');
        let next = next[usize::from(opens_object)..].trim_start();
        if !window_end.starts(next, &[string.quote])? || !gap.contains(',') {
            return Some(false);
        }
        let mut closers = self.closers.iter().rev();
        let are_paired =
            gap.chars().filter(|x| matches!(x, '}' | ']')).all(|x| closers.next() == Some(&x));
        let is_key = match (closers.next().filter(|_| are_paired), opens_object) {
            (Some('}'), false) | (Some(']'), true) => true,
            (Some(']'), false) => false,
            _ => return Some(false),
        };
        starts_member(
            &rest[window.len() - next.len() + string.quote.len()..],
            is_key,
            string,
            ending,
        )
    }

    /// Returns whether `rest`, which is inside a string, is only what ends the call.
    fn lacks_closing_quote(&self, rest: &str, ending: TextEnd) -> Option<bool> {
        let window = &rest[..rest.floor_char_boundary(MAX_CLOSING_BYTES)];
        let len = window.len() - window.trim_start_matches(is_closing).len();
        let closed = window[..len].matches(['}', ']']).count();
        let next = &rest[len..];
        if next.is_empty() {
            let is_all_closed = rest.is_empty() || closed == self.depth();
            return ending.is_final().then_some(ending == TextEnd::Stop && is_all_closed);
        }
        if self.is_only_own_end_tags(next, ending)? {
            return Some(true);
        }
        if closed > self.depth() || !ending.starts(next, &[END_CALL])? {
            return Some(false);
        }
        // A string of valid JSON may hold the tags, but not a line break.
        let after = &next[END_CALL.len()..];
        let is_next_call = ending.starts(after.trim_start(), &[CALL])? && after.starts_with('\n');
        Some(is_next_call || (ending == TextEnd::Stop && after.trim_start().is_empty()))
    }

    /// Returns whether the reply ends with `text`, which has nothing but the model's own end tags.
    fn is_only_own_end_tags(&self, text: &str, ending: TextEnd) -> Option<bool> {
        let (mut rest, ending) = lookahead(text, 4 * MAX_CLOSING_BYTES, ending);
        while !rest.is_empty() {
            if !ending.starts(rest, &self.own_end_tags[..])? {
                return Some(false);
            }
            rest = self.own_end_tags.iter().find_map(|tag| rest.strip_prefix(tag))?.trim_start();
        }
        ending.is_final().then_some(ending == TextEnd::Stop)
    }

    /// Returns whether an unescaped quote closes its string, which it does if JSON goes on `after`
    /// it.
    fn is_closed_before(&self, after: &str, string: OpenString, ending: TextEnd) -> Option<bool> {
        let ending = if after.len() > MAX_LOOKAHEAD { TextEnd::Cut } else { ending };
        let is_punctuation = |x: char| x.is_whitespace() || x == ',' || self.is_closer(x);
        let next = after.trim_start_matches(is_punctuation);
        let gap = &after[..after.len() - next.len()];
        let closed = gap.matches(|character| self.is_closer(character)).count();
        if self.is_at_end_tag(next, ending)? || next.is_empty() {
            return Some(true);
        }
        if string.is_in_quotation() && string.brackets > 0 {
            return Some(false);
        }
        let has_comma = gap.contains(',');
        let has_space = gap.ends_with(char::is_whitespace);
        if (closed > 0 && ending.starts(next, &[FENCE])?)
            || (has_space && ending.starts(next, &COMMENTS)?)
        {
            return Some(true);
        }
        match self.closers.iter().rev().nth(closed) {
            None if gap.contains('\n') || next.starts_with(['{', ';']) => Some(true),
            // What follows the whole is prose, unless a later quote could close the string.
            None => match next.find(['\n', '<', '"', '\'']) {
                Some(at) => Some(!next[at..].starts_with(string.quote)),
                None => ending.is_final().then_some(true),
            },
            Some(_) if next.starts_with('{') => Some(has_comma || closed > 0),
            Some('}') if next.starts_with(is_quote) && (has_comma || has_space) => {
                starts_with_key(next, ending)
            }
            Some('}') if has_comma && !string.is_in_quotation() => {
                let rest = next.trim_start_matches(|x: char| x.is_alphanumeric() || x == '_');
                ending.starts(rest.trim_start(), &[":", "="])
            }
            Some('}') => Some(false),
            Some(_) => Some(has_comma || (has_space && next.starts_with(string.quote))),
        }
    }
}

pub(super) fn is_quote(character: char) -> bool {
    DOUBLE_QUOTES.contains(&character) || SINGLE_QUOTES.contains(&character)
}

/// Returns the quotes of the same kind as the one that opens `text`.
fn quotes_like(text: &str) -> &'static [char] {
    if text.starts_with(SINGLE_QUOTES) { &SINGLE_QUOTES } else { &DOUBLE_QUOTES }
}

/// Returns the text before and after each of `quotes` that is not escaped.
fn splits_at_quotes<'a>(
    text: &'a str,
    quotes: &'static [char],
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let mut is_escaped = false;
    text.char_indices().filter_map(move |(at, character)| {
        let is_split = !is_escaped && quotes.contains(&character);
        is_escaped = !is_escaped && character == '\\';
        is_split.then(|| (&text[..at], &text[at + character.len_utf8()..]))
    })
}

/// Returns whether `text`, which follows a quote inside `string`, is the rest of a key or of an
/// item of a list.
fn starts_member(text: &str, is_key: bool, string: OpenString, ending: TextEnd) -> Option<bool> {
    let (text, ending) = lookahead(text, MAX_LOOKAHEAD, ending);
    // In valid JSON, one of these follows the quote.
    if text.starts_with(|x| is_closing(x) || matches!(x, ',' | ':')) {
        return Some(false);
    }
    let Some((_, after)) = splits_at_quotes(text, string.closing_quotes()).next() else {
        return ending.is_final().then_some(false);
    };
    let after = after.trim_start();
    if !ending.starts(after, &[if is_key { ":" } else { "," }])? {
        return Some(!is_key && after.starts_with(']'));
    }
    let next = after[1..].trim_start();
    if is_key {
        Some(ending.starts(next, &["\"", "[", "{"])? || string.cannot_continue(next, ending)?)
    } else {
        ending.starts(next, &[string.quote])
    }
}

/// Returns whether the string that opens `text` is a key. One that the reply ends in counts as a
/// key.
pub(super) fn starts_with_key(text: &str, ending: TextEnd) -> Option<bool> {
    let (text, ending) = lookahead(text, MAX_LOOKAHEAD, ending);
    let (opener, inner) = text.split_at(text.ceil_char_boundary(1));
    for (key, after) in splits_at_quotes(inner, quotes_like(text)) {
        let next = after.trim_start();
        if next.starts_with([':', '=', '{']) {
            return Some(true);
        } else if next.is_empty() {
            break;
        } else if !opener.is_ascii() || inner[key.len()..].starts_with(opener) {
            // This quote opens the value, if the key has no closing quote.
            let name = key.trim_end().strip_suffix(':');
            return Some(name.is_some_and(|x| !x.contains(' ')) && !next.starts_with([',', '}']));
        }
    }
    ending.is_final().then_some(true)
}
