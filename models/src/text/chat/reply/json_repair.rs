//! Turns JSON as models write it into valid JSON, while it is still being written.
//!
//! Valid JSON comes out unchanged, byte for byte. docs/tool-calls.md lists the repairs.

use serde_json::Value;

use super::TextEnd;
use crate::text::chat::markup::{CALL, END_CALL, END_FUNCTION, END_THINK, FENCE};

/// Outside a string, each of these shows that the model has left out the closing brackets.
const END_TAGS: [&str; 4] = [END_CALL, CALL, END_FUNCTION, END_THINK];
const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];
const COMMENTS: [&str; 2] = ["//", "/*"];
/// The most bytes after a quote that are awaited to learn whether it closes its string.
const MAX_LOOKAHEAD: usize = 4096;
/// The most bytes of brackets and blank space that may follow a string with no closing quote.
const MAX_CLOSING_BYTES: usize = 64;

/// The repair of one object or list. A method that returns `None` needs more text.
#[derive(Debug)]
pub(super) struct JsonRepair {
    /// The valid JSON so far.
    pub json: String,
    /// The offset in the text up to which it has been read.
    pub at: usize,
    /// The closing bracket of each open container, as the model would write it.
    closers: Vec<char>,
    expected: JsonExpected,
    /// Blank space, and perhaps a comma that is written only if a member follows it.
    gap: String,
}

/// What valid JSON would have next.
#[derive(Clone, Copy, Debug, PartialEq)]
enum JsonExpected {
    Member,
    Colon,
    Value,
    RestOfString(OpenString),
}

/// A string whose closing quote has not been read yet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct OpenString {
    quote: &'static str,
    is_key: bool,
    /// Whether an odd number of unescaped quotes have been taken as text.
    is_in_quotation: bool,
    /// How many brackets are open in the string's text.
    brackets: usize,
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
            closers: Vec::new(),
            expected: JsonExpected::Value,
            gap: String::new(),
        };
        repair.open(&text[at..]);
        repair
    }

    /// Returns how many containers are open, which is 0 once the JSON is whole.
    pub fn depth(&self) -> usize {
        self.closers.len()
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
            _ if ending.starts(rest, &END_TAGS)? || ending.starts(rest, &[FENCE])? => {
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
            self.expected =
                JsonExpected::RestOfString(OpenString { quote, is_key, ..OpenString::default() });
            return Some(());
        }
        let word = self.word(rest, is_key, ending)?;
        self.write_gap();
        match literal(word).filter(|_| !is_key) {
            Some(json) => self.json += json,
            None => self.json += &Value::from(word).to_string(),
        }
        self.at += word.len();
        self.expected = if is_key { JsonExpected::Colon } else { JsonExpected::Member };
        Some(())
    }

    fn word<'a>(&self, rest: &'a str, is_key: bool, ending: TextEnd) -> Option<&'a str> {
        for (at, character) in rest.char_indices() {
            let word = rest[..at].trim_end();
            let after = &rest[at..];
            let has_ended = match character {
                ',' | '\n' => true,
                ':' | '=' => is_key,
                '<' => ending.starts(after, &END_TAGS)?,
                '"' | '\'' => word.len() < at && literal(word).is_some(),
                '/' => literal(word).is_some() && ending.starts(after, &COMMENTS)?,
                _ => self.is_closer(character),
            };
            if has_ended {
                return Some(word);
            }
        }
        ending.is_final().then_some(rest.trim_end())
    }

    fn is_closer(&self, character: char) -> bool {
        matches!(character, '}' | ']') || (character == ')' && self.closers.contains(&')'))
    }

    fn continue_string(
        &mut self,
        mut string: OpenString,
        rest: &str,
        ending: TextEnd,
    ) -> Option<()> {
        if self.lacks_closing_quote(rest, ending)? {
            self.end_string(string);
            return Some(());
        }
        let first = rest.chars().next()?;
        if first == '\\' {
            let (json, len) = escape(rest, ending)?;
            self.json += json;
            self.at += len;
            return Some(());
        }
        if ending.starts(rest, &[string.quote])? {
            if string.is_key
                || self.is_closed_before(&rest[string.quote.len()..], string, ending)?
            {
                self.at += string.quote.len();
                self.end_string(string);
                return Some(());
            }
            string.is_in_quotation ^= true;
        }
        match first {
            '{' | '[' | '(' => string.brackets += 1,
            '}' | ']' | ')' => string.brackets = string.brackets.saturating_sub(1),
            _ => {}
        }
        self.json += &escaped(&rest[..first.len_utf8()]);
        self.at += first.len_utf8();
        self.expected = JsonExpected::RestOfString(string);
        Some(())
    }

    fn end_string(&mut self, string: OpenString) {
        self.json.push('"');
        self.expected = if string.is_key { JsonExpected::Colon } else { JsonExpected::Member };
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
        if closed > self.depth() || !ending.starts(next, &[END_CALL])? {
            return Some(false);
        }
        // A string of valid JSON may hold the tags, but not a line break.
        let after = &next[END_CALL.len()..];
        let is_next_call = ending.starts(after.trim_start(), &[CALL])? && after.starts_with('\n');
        Some(is_next_call || (ending == TextEnd::Stop && after.trim_start().is_empty()))
    }

    /// Returns whether an unescaped quote closes its string, which it does if JSON goes on `after`
    /// it.
    fn is_closed_before(&self, after: &str, string: OpenString, ending: TextEnd) -> Option<bool> {
        let ending = if after.len() > MAX_LOOKAHEAD { TextEnd::Cut } else { ending };
        let is_punctuation = |x: char| x.is_whitespace() || x == ',' || self.is_closer(x);
        let next = after.trim_start_matches(is_punctuation);
        let gap = &after[..after.len() - next.len()];
        let closed = gap.matches(|character| self.is_closer(character)).count();
        if ending.starts(next, &END_TAGS)? || next.is_empty() {
            return Some(true);
        }
        if string.is_in_quotation && string.brackets > 0 {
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
            Some('}') if next.starts_with(['"', '\'']) && (has_comma || has_space) => {
                starts_with_key(next, ending)
            }
            Some('}') if has_comma && !string.is_in_quotation => {
                let rest = next.trim_start_matches(|x: char| x.is_alphanumeric() || x == '_');
                ending.starts(rest.trim_start(), &[":", "="])
            }
            Some('}') => Some(false),
            Some(_) => Some(has_comma || (has_space && next.starts_with(string.quote))),
        }
    }
}

/// Returns whether the string that opens `text` is a key. One that the reply ends in counts as a
/// key.
fn starts_with_key(text: &str, ending: TextEnd) -> Option<bool> {
    let bytes = text.as_bytes();
    let mut at = 1;
    while at < bytes.len() && bytes[at] != bytes[0] {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    match text.get(at + 1..).map(str::trim_start) {
        None | Some("") => ending.is_final().then_some(true),
        Some(after) => Some(after.starts_with([':', '=', '{'])),
    }
}

/// Returns the JSON for the escape that opens `text`, and how many bytes that stands for. A
/// backslash that starts no escape of JSON's is text, as in a regular expression or a path.
fn escape(text: &str, ending: TextEnd) -> Option<(&str, usize)> {
    const UNIT_LEN: usize = r"\u0000".len();
    let is_valid = |json: &&str| serde_json::from_str::<String>(&format!("\"{json}\"")).is_ok();
    // A character beyond U+FFFF takes two escapes.
    for len in [r"\n".len(), UNIT_LEN, 2 * UNIT_LEN] {
        if text.len() < len && !ending.is_final() {
            return None;
        } else if let Some(json) = text.get(..len).filter(is_valid) {
            return Some((json, len));
        } else if !text.starts_with(r"\u") {
            break;
        }
    }
    Some(if text.starts_with(r"\'") { ("'", 2) } else { (r"\\", 1) })
}

/// Returns `text` as it stands between the quotes of a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
