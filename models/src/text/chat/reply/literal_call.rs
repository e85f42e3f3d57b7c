//! The arguments of one call as a programming language writes them, such as `(port='Oban')`. They
//! are rewritten as JSON, which is then repaired like any other.

use std::sync::Arc;

use serde_json::Value;

use super::json_call::{CallEvidence, JsonCallParser};
use super::json_repair::{escaped, literal};
use super::{CallProgress, ReplyPart, TextEnd};
use crate::text::chat::call_form::LiteralForm;

/// The parser of what follows the bracket that opens the arguments.
#[derive(Debug)]
pub(super) struct LiteralCallParser {
    /// What may open a string. The quotes of more than one character have no escapes.
    quotes: Vec<String>,
    end_tags: Arc<[String]>,
    json: String,
    json_parser: JsonCallParser,
    /// The JSON that closes each open container.
    closers: Vec<char>,
    /// The place among the quotes of the one that has opened a string.
    open_quote: Option<usize>,
    /// A key or a value without quotes, until it ends.
    word: String,
    expects_key: bool,
}

impl LiteralCallParser {
    pub fn new(
        name: String,
        form: &LiteralForm,
        end_tags: Arc<[String]>,
        out: &mut Vec<ReplyPart>,
    ) -> Self {
        let json_parser = JsonCallParser::new("{", 0, CallEvidence::Header(name), out);
        Self {
            quotes: form.raw_quote.iter().cloned().chain(["\"".into(), "'".into()]).collect(),
            json: "{".into(),
            json_parser: json_parser.with_end_tags(end_tags.clone()),
            end_tags,
            closers: vec!['}'],
            open_quote: None,
            word: String::new(),
            expects_key: true,
        }
    }

    pub fn read(
        &mut self,
        text: &mut String,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> CallProgress {
        let mut at = 0;
        while !self.closers.is_empty() {
            let len = match self.open_quote {
                Some(quote) => self.continue_string(quote, &text[at..], ending),
                None => self.step(&text[at..], ending),
            };
            let Some(len) = len else { break };
            at += len;
        }
        text.drain(..at);
        let ending = if self.closers.is_empty() { TextEnd::Stop } else { ending };
        if ending == TextEnd::Stop {
            self.end_word();
        }
        self.json_parser.read(&mut self.json, &[], ending, out)
    }

    /// Rewrites the start of `text`, which is outside any string, and returns how much it has read.
    fn step(&mut self, text: &str, ending: TextEnd) -> Option<usize> {
        let first = text.chars().next()?;
        if ending.starts(text, &self.end_tags[..])? {
            self.end_word();
            self.json.extend(self.closers.drain(..).rev());
            return Some(0);
        }
        if self.word.is_empty() && ending.starts(text, &self.quotes)? {
            let index = self.quotes.iter().position(|quote| text.starts_with(quote))?;
            self.open_quote = Some(index);
            self.json.push('"');
            return Some(self.quotes[index].len());
        }
        match first {
            '{' | '[' | '(' if self.word.is_empty() => {
                self.expects_key = first == '{';
                self.json.push(if self.expects_key { '{' } else { '[' });
                self.closers.push(if self.expects_key { '}' } else { ']' });
            }
            '}' | ']' | ')' => {
                self.end_word();
                self.json.extend(self.closers.pop());
            }
            ',' => {
                self.end_word();
                self.json += ", ";
                self.expects_key = self.closers.last() == Some(&'}');
            }
            ':' | '=' if self.expects_key => {
                self.end_word();
                self.json += ": ";
                self.expects_key = false;
            }
            _ if first.is_whitespace() && self.word.is_empty() => {}
            _ => self.word.push(first),
        }
        Some(first.len_utf8())
    }

    fn continue_string(&mut self, quote: usize, text: &str, ending: TextEnd) -> Option<usize> {
        let quote = self.quotes[quote].as_str();
        let is_raw = quote.len() > 1;
        let mut characters = text.chars();
        let first = characters.next()?;
        if ending.starts(text, &[quote])? && (is_raw || ends_string(&text[1..], ending)?) {
            self.open_quote = None;
            self.json.push('"');
            return Some(quote.len());
        }
        if first == '\\' && !is_raw {
            let second = characters.next()?;
            self.json.extend((second != '\'').then_some(first).into_iter().chain([second]));
            return Some(1 + second.len_utf8());
        }
        self.json += &escaped(&text[..first.len_utf8()]);
        Some(first.len_utf8())
    }

    fn end_word(&mut self) {
        let word = std::mem::take(&mut self.word);
        let word = word.trim_end();
        match literal(word).filter(|_| !self.expects_key) {
            Some(json) => self.json += json,
            None if word.is_empty() => {}
            None => self.json += &Value::from(word).to_string(),
        }
    }
}

/// Returns whether a quote closes its string, given the text after it. One that a word follows is
/// an apostrophe, or the like, which the model has not escaped.
fn ends_string(after: &str, ending: TextEnd) -> Option<bool> {
    match after.trim_start().chars().next() {
        Some(next) => Some(",:)]}".contains(next)),
        None => ending.is_final().then_some(true),
    }
}
