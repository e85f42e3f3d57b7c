//! Turns JSON as models write it into valid JSON, while it is still being written.
//!
//! Valid JSON comes out unchanged, byte for byte. docs/tool-calls.md lists the repairs.
//! [`strings`] finds where a string ends, [`backslashes`] what its backslashes mean, and [`words`]
//! where a key or a value without quotes ends.

mod backslashes;
mod strings;
mod words;

use std::sync::Arc;

use serde_json::Value;

use super::TextEnd;
use crate::text::chat::markup::{CALL, END_CALL, END_FUNCTION, END_THINK, FENCE};
use backslashes::Backslashes;
use strings::{OpenString, QUOTES, is_quote};
use words::OpenWord;

/// Outside a string, each of these shows that the model has left out the closing brackets.
const END_TAGS: [&str; 4] = [END_CALL, CALL, END_FUNCTION, END_THINK];
const COMMENTS: [&str; 2] = ["//", "/*"];

/// The repair of one object or list. A method that returns `None` needs more text.
#[derive(Debug)]
pub(super) struct JsonRepair {
    /// The valid JSON so far. What lies beyond [`Self::settled`] may still change.
    pub json: String,
    /// The offset in the text up to which it has been read.
    pub at: usize,
    /// The tags that count as [`END_TAGS`] for this model.
    pub own_end_tags: Arc<[String]>,
    /// The closing bracket of each open container, as the model would write it.
    closers: Vec<char>,
    expected: JsonExpected,
    /// Blank space, and perhaps a comma that is written only if a member follows it.
    gap: String,
    backslashes: Backslashes,
    word: OpenWord,
}

/// What valid JSON would have next.
#[derive(Clone, Copy, Debug, PartialEq)]
enum JsonExpected {
    Member,
    Colon,
    Value,
    RestOfString(OpenString),
}

/// Returns the repaired JSON, if `text` is one object or list and nothing else.
pub(super) fn repaired(text: &str) -> Option<String> {
    let text = text.trim();
    let mut repair = text.starts_with(['{', '[', '(']).then(|| JsonRepair::new(text, 0))?;
    while repair.step(text, TextEnd::Stop).is_some() {}
    text[repair.at..].chars().all(is_closing).then_some(repair.json)
}

/// Returns whether `character` is a closing bracket or blank space.
pub(super) fn is_closing(character: char) -> bool {
    character.is_whitespace() || matches!(character, '}' | ']')
}

/// Returns the JSON for a number or for a constant of JSON or Python.
pub(super) fn literal(word: &str) -> Option<&str> {
    match word {
        "true" | "True" => Some("true"),
        "false" | "False" => Some("false"),
        "null" | "None" => Some("null"),
        _ => word.parse::<serde_json::Number>().is_ok().then_some(word),
    }
}

impl JsonRepair {
    /// Starts at the opening bracket that `text` has at the offset `at`.
    pub fn new(text: &str, at: usize) -> Self {
        let mut repair = Self {
            json: String::new(),
            at,
            own_end_tags: Arc::default(),
            closers: Vec::new(),
            expected: JsonExpected::Value,
            gap: String::new(),
            backslashes: Backslashes::default(),
            word: OpenWord::default(),
        };
        repair.open(&text[at..]);
        repair
    }

    /// Returns how many containers are open, which is 0 once the JSON is whole.
    pub fn depth(&self) -> usize {
        self.closers.len()
    }

    /// Returns the start of the JSON that no later text can change.
    pub fn settled(&self) -> &str {
        &self.json[..self.backslashes.first_doubt().unwrap_or(self.json.len())]
    }

    /// Takes all the JSON so far as it stands.
    pub fn settle(&mut self) {
        self.backslashes.drop_doubts();
    }

    /// Reads a little more of `text`. One step opens or closes one container at most.
    pub fn step(&mut self, text: &str, ending: TextEnd) -> Option<()> {
        let is_in_object = *self.closers.last()? == '}';
        let rest = &text[self.at..];
        if let JsonExpected::RestOfString(string) = self.expected {
            return self.continue_string(string, rest, ending);
        }
        let Some(first) = rest.chars().next() else {
            return (ending == TextEnd::Stop).then(|| self.close_missing_bracket());
        };
        let is_first_member = self.json.ends_with(['{', '[']);
        match (first, self.expected) {
            (' ' | '\t' | '\r' | '\n', _) => {
                self.gap.push(first);
                self.at += 1;
            }
            _ if first.is_whitespace() => self.at += first.len_utf8(),
            _ if self.is_at_end_tag(rest, ending)? || ending.starts(rest, &[FENCE])? => {
                self.close_missing_bracket();
            }
            ('/', JsonExpected::Member) if ending.starts(rest, &COMMENTS)? => {
                let end = if rest.starts_with("//") { "\n" } else { "*/" };
                let len = rest.find(end).map(|at| at + end.len());
                self.at += len.or(ending.is_final().then_some(rest.len()))?;
            }
            _ if self.closers.last() == Some(&first) => {
                self.close();
                self.at += 1;
            }
            _ if self.closers.contains(&first) => self.close_missing_bracket(),
            ('}' | ']', _) => self.at += 1,
            (',', JsonExpected::Member) => {
                if !is_first_member && !self.gap.contains(',') {
                    self.gap.push(',');
                }
                self.at += 1;
            }
            (',', _) => self.supply_value(),
            (_, JsonExpected::Colon) => {
                self.json.extend(self.gap.drain(..).chain([':']));
                self.at += usize::from(matches!(first, ':' | '='));
                self.expected = JsonExpected::Value;
            }
            // Some templates show the model doubled braces.
            ('{', JsonExpected::Member) if is_in_object && is_first_member => self.at += 1,
            ('{', JsonExpected::Member) if is_in_object => self.close_missing_bracket(),
            (_, JsonExpected::Member) if is_in_object => self.begin(rest, true, ending)?,
            ('{' | '[' | '(', _) => self.open(rest),
            _ => self.begin(rest, false, ending)?,
        }
        Some(())
    }

    /// Writes what comes before a key or a value.
    fn write_gap(&mut self) {
        let needs_comma = self.expected == JsonExpected::Member && !self.json.ends_with(['{', '[']);
        if needs_comma && !self.gap.contains(',') {
            self.json.push(',');
        }
        self.json.extend(self.gap.drain(..));
    }

    fn open(&mut self, rest: &str) {
        self.write_gap();
        let (opener, closer) = match rest.chars().next() {
            Some('{') => ('{', '}'),
            Some('(') => ('[', ')'),
            _ => ('[', ']'),
        };
        self.json.push(opener);
        self.closers.push(closer);
        self.at += 1;
        self.expected = JsonExpected::Member;
    }

    fn close(&mut self) {
        self.supply_value();
        self.json.extend(self.gap.drain(..).filter(|&character| character != ','));
        self.json.push(if self.closers.pop() == Some('}') { '}' } else { ']' });
    }

    /// Closes a container whose bracket the model has left out.
    fn close_missing_bracket(&mut self) {
        self.gap.clear();
        self.close();
    }

    /// Gives null to a key that has no value.
    fn supply_value(&mut self) {
        self.json += match std::mem::replace(&mut self.expected, JsonExpected::Member) {
            JsonExpected::Colon => ":null",
            JsonExpected::Value => "null",
            _ => "",
        };
    }

    /// Opens a string, or reads a word that has no quotes.
    fn begin(&mut self, rest: &str, is_key: bool, ending: TextEnd) -> Option<()> {
        // Two quotes may be an empty string, or the start of three.
        ending.starts(rest, &QUOTES[..2])?;
        if let Some(quote) = QUOTES.into_iter().find(|quote| rest.starts_with(quote)) {
            self.write_gap();
            self.json.push('"');
            self.at += quote.len();
            self.expected = JsonExpected::RestOfString(OpenString::new(quote, is_key));
            return Some(());
        }
        let word = self.read_word(rest, is_key, ending)?;
        self.write_gap();
        match literal(word).filter(|_| !is_key) {
            Some(json) => self.json += json,
            // The key lacks only its opening quote.
            None if is_key => {
                self.json += &Value::from(word.trim_end_matches(is_quote)).to_string()
            }
            None => self.json += &Value::from(word).to_string(),
        }
        self.at += word.len();
        self.expected = if is_key { JsonExpected::Colon } else { JsonExpected::Member };
        Some(())
    }

    fn is_at_end_tag(&self, text: &str, ending: TextEnd) -> Option<bool> {
        Some(ending.starts(text, &END_TAGS)? || ending.starts(text, &self.own_end_tags[..])?)
    }

    fn is_closer(&self, character: char) -> bool {
        matches!(character, '}' | ']') || (character == ')' && self.closers.contains(&')'))
    }
}

/// Returns at most `len` bytes of `text`, and how those end. This bounds the work of looking ahead.
fn lookahead(text: &str, len: usize, ending: TextEnd) -> (&str, TextEnd) {
    if text.len() > len {
        (&text[..text.floor_char_boundary(len)], TextEnd::Cut)
    } else {
        (text, ending)
    }
}

/// Returns `text` as it stands between the quotes of a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
