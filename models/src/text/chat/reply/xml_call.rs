//! One call in Qwen's XML form, given out as JSON. The tool's schema says what each value is.
//!
//! The form has no escapes, so a tag may be part of a value. Where the next few tags do not settle
//! that, the rest of the reply is awaited, and the tags are paired.

use serde_json::Value;

use super::json_repair::{escaped, literal, repaired};
use super::{CallProgress, ReplyPart, TextEnd};
use super::{keep_last, scan, take};
use crate::text::chat::markup::{CALL, END_CALL, END_FUNCTION, END_THINK, END_VALUE, FUNCTION};
use crate::text::chat::tools::{Tool, is_text};

pub(super) const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
const TAGS: [&str; 7] =
    [END_PARAMETER, PARAMETER, END_FUNCTION, END_CALL, CALL, FUNCTION, END_THINK];
/// Between parameters, each of these ends the call.
const END_TAGS: [&str; 5] = [END_FUNCTION, END_CALL, CALL, FUNCTION, END_THINK];
pub(super) const MAX_TAG_BYTES: usize = 1024;

/// The parser of what follows `<function=NAME>`.
#[derive(Debug, Default)]
pub(super) struct XmlCallParser {
    /// The function's place among the tools, if it is one of them.
    tool: Option<usize>,
    is_constrained: bool,
    keys: Vec<String>,
    /// What has been read of the last key's value, until that ends.
    value: Option<String>,
    /// Prose between parameters, which is given as text after the call.
    prose: String,
    awaits_end: bool,
}

/// Splits `text`, which starts with `opener`, into the name in that tag and the rest. The outer
/// `None` asks for more text, and the inner one means that this is no tag.
pub(super) fn split_tag<'a>(
    text: &'a str,
    opener: &str,
    ending: TextEnd,
) -> Option<Option<(&'a str, &'a str)>> {
    let inner = &text[opener.len()..];
    match inner.bytes().take(MAX_TAG_BYTES).position(|byte| byte == b'>' || byte == b'\n') {
        Some(at) => {
            let name = inner[..at].trim().trim_matches(['"', '\'']);
            Some(Some((name, inner[at..].strip_prefix('>').unwrap_or(&inner[at..]))))
        }
        None => (ending.is_final() || inner.len() >= MAX_TAG_BYTES).then_some(None),
    }
}

impl XmlCallParser {
    pub fn new(
        name: String,
        tools: &[Tool],
        is_constrained: bool,
        out: &mut Vec<ReplyPart>,
    ) -> Self {
        let tool = tools.iter().position(|tool| tool.name == name);
        out.extend([ReplyPart::Call(name), ReplyPart::Arguments("{".into())]);
        Self { tool, is_constrained, ..Self::default() }
    }

    pub fn read(
        &mut self,
        text: &mut String,
        tools: &[Tool],
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> CallProgress {
        let tool = self.tool.map(|index| &tools[index]);
        while ending.is_final() || !self.awaits_end {
            let progress = match self.value {
                Some(_) => self.read_value(text, tool, ending, out).map(|()| false),
                None => self.read_tag(text, tool, ending, out),
            };
            match progress {
                Some(true) => {
                    ReplyPart::Arguments("}".into()).append_to(out);
                    ReplyPart::Text(self.prose.trim().into()).append_to(out);
                    return CallProgress::Done;
                }
                Some(false) => {}
                None => break,
            }
        }
        CallProgress::NeedsMore
    }

    /// Reads what stands between values, and returns whether the call has ended.
    fn read_tag(
        &mut self,
        text: &mut String,
        tool: Option<&Tool>,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<bool> {
        let next = text.trim_start();
        if ending.starts(next, &END_TAGS)? {
            return Some(true);
        }
        if ending.starts(next, &[PARAMETER])?
            && let Some((key, rest)) = split_tag(next, PARAMETER, ending)?
        {
            ending.starts(rest, &["\n", "\r\n"])?;
            let comma = if self.keys.is_empty() { "" } else { ", " };
            let quote = if takes_text(tool, key) { "\"" } else { "" };
            ReplyPart::Arguments(format!("{comma}{}: {quote}", Value::from(key))).append_to(out);
            let len = rest.strip_prefix('\n').or(rest.strip_prefix("\r\n")).unwrap_or(rest).len();
            self.keys.push(key.into());
            self.value = Some(String::new());
            keep_last(text, len);
            return Some(false);
        }
        self.awaits_end = true;
        if !ending.is_final() {
            return None;
        }
        let start = text.ceil_char_boundary(text.len() - next.len() + 1);
        match scan(&text[start..], &TAGS[1..]) {
            (at, Some(_)) => self.prose += &take(text, start + at),
            _ => return (ending == TextEnd::Stop).then_some(true),
        }
        Some(false)
    }

    fn read_value(
        &mut self,
        text: &mut String,
        tool: Option<&Tool>,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<()> {
        let (len, closer) = self.extent(text, tool, ending);
        let key = self.keys.last()?;
        let value = self.value.as_mut()?;
        let more = take(text, len);
        *value += &more;
        if takes_text(tool, key) {
            let quote = if closer.is_some() { "\"" } else { "" };
            ReplyPart::Arguments(escaped(&more) + quote).append_to(out);
        } else if closer.is_some() || ending.is_final() {
            ReplyPart::Arguments(typed(value, tool, key)).append_to(out);
        }
        text.drain(..closer?);
        self.value = None;
        Some(())
    }

    /// Returns how much of `text` is surely part of the value, and, if the value ends there, the
    /// length of what closes it.
    fn extent(
        &mut self,
        text: &str,
        tool: Option<&Tool>,
        ending: TextEnd,
    ) -> (usize, Option<usize>) {
        let tags: &[&str] = if self.is_constrained { &[END_VALUE] } else { &TAGS };
        let (at, tag) = scan(text, tags);
        // The line break before a tag is layout.
        let before = |at: usize| text[..at].strip_suffix('\n').map_or(at, str::len);
        let closed_at = |at: usize| {
            let closer = if text[at..].starts_with(END_PARAMETER) { END_PARAMETER } else { "" };
            (before(at), Some(at + closer.len() - before(at)))
        };
        if self.is_constrained && tag.is_some() {
            return (at, Some(END_VALUE.len()));
        } else if ending.is_final() {
            return match self.paired_end(text, tool, ending) {
                Some(at) => closed_at(at),
                None if ending == TextEnd::Stop => closed_at(text.len()),
                None => (text.len(), None),
            };
        }
        match tag.and_then(|_| is_plain_end(&text[at..])) {
            Some(true) => return closed_at(at),
            Some(false) => self.awaits_end = true,
            None => {}
        }
        (before(at), None)
    }

    /// Returns where the value ends in `text`, which is all the rest of the reply.
    fn paired_end(&self, text: &str, tool: Option<&Tool>, ending: TextEnd) -> Option<usize> {
        let tag_at = |at: usize| TAGS.into_iter().find(|tag| text[at..].starts_with(tag));
        let tags: Vec<_> =
            text.match_indices('<').filter_map(|(at, _)| Some((at, tag_at(at)?))).collect();
        let is_empty = self.value.as_deref() == Some("");
        let starts_line = |at: usize| text[..at].ends_with('\n') || (at == 0 && is_empty);
        // A tag ends the value only if it does not leave a `</parameter>` with nothing to close.
        let can_end = |index: usize| {
            let (at, tag) = tags[index];
            let after = text[at + tag.len()..].trim_start();
            let is_layout =
                starts_line(at) || after.is_empty() || TAGS.iter().any(|x| after.starts_with(x));
            let mut later = tags[index + 1..].iter().map(|(_, tag)| *tag);
            match later.find(|tag| [PARAMETER, END_PARAMETER].contains(tag)) {
                Some(END_PARAMETER) => false,
                None if tag == END_PARAMETER && ending == TextEnd::Stop => true,
                _ => is_layout,
            }
        };
        let mut nested = 0;
        for (index, &(at, tag)) in tags.iter().enumerate() {
            match tag {
                PARAMETER => nested += 1,
                END_PARAMETER if nested > 0 => nested -= 1,
                END_PARAMETER if can_end(index) => return Some(at),
                _ => {}
            }
        }
        // The tags do not pair, so the model has left a closer out, or the value has an opener.
        let is_awaited = |key: &str| {
            tool.is_some_and(|tool| !tool.parameter(key).is_null())
                && !self.keys.iter().any(|given| given == key)
        };
        let end = tags.iter().enumerate().find(|&(index, &(at, tag))| match tag {
            PARAMETER => {
                let tag = split_tag(&text[at..], PARAMETER, ending).flatten();
                starts_line(at) && tag.is_some_and(|(key, _)| is_awaited(key))
            }
            // The closer that a cut has taken away would have come later.
            _ => (ending == TextEnd::Stop || tag == END_PARAMETER) && can_end(index),
        });
        end.map(|(_, (at, _))| *at)
    }
}

/// Returns whether `text` is a `</parameter>` that the next parameter or the next call follows in
/// the usual way. `None` means that it could still become one.
fn is_plain_end(text: &str) -> Option<bool> {
    let has = |tags: &[&str]| {
        let mut rest = text;
        for tag in tags {
            if !TextEnd::Open.starts(rest, &[tag])? {
                return Some(false);
            }
            rest = rest[tag.len()..].trim_start();
        }
        Some(true)
    };
    Some(has(&[END_PARAMETER, PARAMETER])? || has(&[END_PARAMETER, END_FUNCTION, END_CALL, CALL])?)
}

pub(super) fn takes_text(tool: Option<&Tool>, key: &str) -> bool {
    tool.is_some_and(|tool| is_text(tool.parameter(key)))
}

/// Returns the JSON for a value that need not be a string. It is repaired only where the schema
/// takes no string, since text may look like broken JSON.
pub(super) fn typed(written: &str, tool: Option<&Tool>, key: &str) -> String {
    let allows = |value: &Value| tool.is_none_or(|tool| tool.allows_type_of(key, value));
    let fits = |json: &String| serde_json::from_str(json).is_ok_and(|value| allows(&value));
    let text = Value::from(written);
    let trimmed = written.trim();
    let as_written = Some(literal(trimmed).unwrap_or(trimmed).to_owned()).filter(fits);
    let json = as_written.or_else(|| repaired(trimmed).filter(|json| !allows(&text) && fits(json)));
    json.unwrap_or_else(|| text.to_string())
}
