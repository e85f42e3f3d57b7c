//! Decides whether a backslash starts an escape or is literal, as in a path or a pattern.
//!
//! An escape such as the `\n` of `C:\new` is written as it stands, and noted as a doubt. It becomes
//! literal only if another backslash starts no escape, so valid JSON is never changed.

use super::TextEnd;

/// What the backslashes so far have shown.
#[derive(Debug, Default)]
pub(super) struct Backslashes {
    /// In the order of their offsets. Only those in paths outlast their string.
    doubts: Vec<Doubt>,
    /// How many of the doubts are from earlier strings.
    earlier: usize,
    has_literal_path: bool,
    string: StringEvidence,
}

/// What the open string has shown.
#[derive(Debug, Default)]
struct StringEvidence {
    /// Whether a backslash has started no escape.
    has_literal: bool,
    /// Whether a backslash has plainly started an escape.
    has_escape: bool,
    /// Whether a doubtful `\n` has followed a word.
    may_have_lines: bool,
    /// Whether a drive or a server has been named since the last quote or line break.
    is_in_path: bool,
}

/// A backslash that may yet turn out to be literal.
#[derive(Clone, Copy, Debug)]
struct Doubt {
    /// Its offset in the JSON.
    at: usize,
    kind: DoubtKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum DoubtKind {
    /// `\n`, `\r` or `\t`, which is an escape if its string has a plain one.
    Space,
    /// `\b` or `\f`, which models hardly ever mean as an escape.
    Control,
    /// Any of them in a Windows path.
    Path,
}

impl Backslashes {
    /// Returns the offset in the JSON from which it may still change.
    pub fn first_doubt(&self) -> Option<usize> {
        self.doubts.first().map(|doubt| doubt.at)
    }

    pub fn drop_doubts(&mut self) {
        self.doubts.clear();
        self.earlier = 0;
    }

    /// Notes a character of the string that is about to follow `json`.
    pub fn note_character(&mut self, character: char, json: &str) {
        self.string.is_in_path &= !matches!(character, '"' | '\'' | '\n');
        let is_code =
            character == '=' || (character == '(' && json.ends_with(char::is_alphanumeric));
        if is_code && self.string.may_have_lines && !self.string.has_literal {
            self.note_escape();
        }
    }

    /// Writes the backslash or the escape that opens `text`, and returns its length in `text`.
    pub fn write(&mut self, text: &str, ending: TextEnd, json: &mut String) -> Option<usize> {
        let (escape, len) = escape(text, ending)?;
        let after = &text[len..];
        let at = json.len();
        self.string.is_in_path |= ends_with_drive(json);
        match &text[1..len] {
            "" => self.note_literal(),
            "\"" | "'" => self.string.is_in_path = false,
            "/" => {}
            "n" if self.is_line_break(json, after, ending)? => {
                self.string.is_in_path = false;
                self.note_escape();
            }
            letter @ ("n" | "r" | "t") => {
                self.string.may_have_lines |= letter == "n"
                    && !self.string.is_in_path
                    && json.ends_with(char::is_alphanumeric);
                self.doubt(at, DoubtKind::Space);
            }
            "b" | "f" => self.doubt(at, DoubtKind::Control),
            "\\" if json.ends_with('"') && starts_with_server(after, ending)? => {
                // Another doubled backslash shows that these two stand for one.
                self.doubt(at, DoubtKind::Space);
                self.doubt(at + 1, DoubtKind::Space);
                self.string.is_in_path = true;
            }
            _ => self.note_escape(),
        }
        *json += escape;
        Some(len)
    }

    pub fn write_literal(&mut self, json: &mut String) {
        self.string.is_in_path |= ends_with_drive(json);
        self.note_literal();
        *json += r"\\";
    }

    /// Escapes each doubtful backslash in `json` that is now known to be literal.
    pub fn end_string(&mut self, json: &mut String) {
        let has_literal = std::mem::take(&mut self.string).has_literal;
        let mut doubts =
            self.doubts.split_off(if self.has_literal_path { 0 } else { self.earlier });
        doubts.retain(|doubt| has_literal || doubt.kind == DoubtKind::Path);
        if !has_literal && !self.has_literal_path {
            self.doubts.extend(doubts);
        } else if let Some(first) = doubts.first() {
            let tail = json.split_off(first.at);
            let ends = doubts[1..].iter().map(|doubt| doubt.at - first.at).chain([tail.len()]);
            for (doubt, end) in doubts.iter().zip(ends) {
                json.extend([r"\", &tail[doubt.at - first.at..end]]);
            }
        }
        self.earlier = self.doubts.len();
    }

    fn doubt(&mut self, at: usize, kind: DoubtKind) {
        let kind = if self.string.is_in_path { DoubtKind::Path } else { kind };
        if kind != DoubtKind::Space || !self.string.has_escape {
            self.doubts.push(Doubt { at, kind });
        }
    }

    fn note_literal(&mut self) {
        self.string.has_literal = true;
        self.has_literal_path |= self.string.is_in_path;
    }

    fn note_escape(&mut self) {
        if !std::mem::replace(&mut self.string.has_escape, true) {
            let own = self.doubts.split_off(self.earlier);
            self.doubts.extend(own.into_iter().filter(|doubt| doubt.kind != DoubtKind::Space));
        }
    }

    /// Returns whether a `\n` between `json` and `after` cannot be the start of a name.
    fn is_line_break(&self, json: &str, after: &str, ending: TextEnd) -> Option<bool> {
        if ending.starts(after, &[r"\n", r"\t"])? {
            return Some(true);
        }
        let is_in_name = after
            .starts_with(|x: char| (x.is_alphanumeric() && !x.is_uppercase()) || "_.".contains(x));
        Some(if self.string.is_in_path {
            !is_in_name && !after.starts_with(['\\', '"', '\'', '-'])
        } else {
            !is_in_name || json.ends_with([')', ';']) || json.ends_with(r#"\""#)
        })
    }
}

/// Returns whether `json` ends with a word such as `C:`.
fn ends_with_drive(json: &str) -> bool {
    let before =
        json.strip_suffix(':').and_then(|x| x.strip_suffix(|x: char| x.is_ascii_alphabetic()));
    before.is_some_and(|x| !x.ends_with(char::is_alphanumeric) || x.ends_with(r"\n"))
}

/// Returns whether `text` starts with a name, and not with a class such as the `d+` of `\\d+`.
fn starts_with_server(text: &str, ending: TextEnd) -> Option<bool> {
    match text.as_bytes().first_chunk::<2>() {
        Some(start) => Some(start.iter().all(u8::is_ascii_alphanumeric)),
        None => ending.is_final().then_some(false),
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
