//! The arguments of one call as keys and values between tags, given out as JSON.
//!
//! Such a form has no escapes, so a value's closing tag ends it only if the next key or the end of
//! the call follows.

use serde_json::Value;

use super::json_repair::escaped;
use super::probed_call::{skip, skip_closer};
use super::xml_call::{MAX_TAG_BYTES, takes_text, typed};
use super::{CallProgress, ReplyPart, TextEnd, keep_last, scan, take};
use crate::text::chat::call_form::{CDATA, CallForm, PairForm};
use crate::text::chat::pattern::margins;
use crate::text::chat::tools::Tool;

/// The parser of what follows a call's head.
#[derive(Debug)]
pub(super) struct PairCallParser {
    pairs: PairForm,
    closer: String,
    end_tags: Vec<String>,
    /// What opens the next call, if the model does not close this one.
    reopener: Option<String>,
    /// The function's place among the tools, if it is one of them.
    tool: Option<usize>,
    has_pairs: bool,
    value: Option<OpenValue>,
}

/// A value whose end has not been read yet.
#[derive(Debug)]
struct OpenValue {
    key: String,
    /// Whether it is surely a string, which can be given out as it comes.
    is_text: bool,
    written: String,
    /// The tags at which it may end: its own closer, and then the call's.
    tags: Vec<String>,
}

impl PairCallParser {
    pub fn new(
        name: String,
        form: &CallForm,
        pairs: &PairForm,
        tools: &[Tool],
        out: &mut Vec<ReplyPart>,
    ) -> Self {
        let tool = tools.iter().position(|tool| tool.name == name);
        out.extend([ReplyPart::Call(name), ReplyPart::Arguments("{".into())]);
        Self {
            pairs: pairs.clone(),
            closer: form.closer.clone(),
            end_tags: form.end_tags(),
            reopener: form.separators().get(1).map(|&text| text.into()),
            tool,
            has_pairs: false,
            value: None,
        }
    }

    pub fn read(
        &mut self,
        text: &mut String,
        tools: &[Tool],
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> CallProgress {
        let tool = self.tool.map(|index| &tools[index]);
        loop {
            let has_ended = match self.value {
                Some(_) => self.read_value(text, tool, ending, out).map(|()| false),
                None => self.read_key(text, tool, ending, out),
            };
            match has_ended {
                Some(true) => break,
                Some(false) => {}
                None => return CallProgress::NeedsMore,
            }
        }
        ReplyPart::Arguments("}".into()).append_to(out);
        CallProgress::Done
    }

    /// Reads what stands between values, and returns whether the call has ended.
    fn read_key(
        &mut self,
        text: &mut String,
        tool: Option<&Tool>,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<bool> {
        let Some((key, is_named_text, rest)) = self.split_key(text, ending)? else {
            let is_closed = ending.starts(text.trim_start(), &self.end_tags)?;
            return (is_closed || ending != TextEnd::Cut).then_some(true);
        };
        let layout = margins(&self.pairs.key_closers[0]).1;
        ending.starts(rest, &[layout])?;
        let rest = rest.strip_prefix(layout).unwrap_or(rest);
        let is_cdata = self.pairs.has_cdata && ending.starts(rest, &CDATA[..1])?;
        let [opener, closer] = if is_cdata { CDATA } else { [""; 2] };
        let len = rest.len() - opener.len();
        let closer = [closer, self.pairs.value_closer.trim()].concat();
        let tags = [closer].into_iter().chain(self.end_tags.first().cloned()).collect();
        let is_text = is_named_text || is_cdata || takes_text(tool, key);
        let comma = if std::mem::replace(&mut self.has_pairs, true) { ", " } else { "" };
        let quote = if is_text { "\"" } else { "" };
        ReplyPart::Arguments(format!("{comma}{}: {quote}", Value::from(key))).append_to(out);
        self.value = Some(OpenValue { key: key.into(), is_text, written: String::new(), tags });
        keep_last(text, len);
        Some(false)
    }

    /// Returns the key that `text` starts with, whether its tag says that a string follows, and the
    /// rest. The outer `None` asks for more text, and the inner one means that there is no key.
    fn split_key<'a>(
        &self,
        text: &'a str,
        ending: TextEnd,
    ) -> Option<Option<(&'a str, bool, &'a str)>> {
        let Some(text) = skip(&self.pairs.key_opener, text, ending)? else { return Some(None) };
        let before_string = self.pairs.key_closers[0].trim();
        let window = &text[..text.floor_char_boundary(MAX_TAG_BYTES)];
        let Some(len) = window.find(before_string.chars().next()?) else {
            return (ending.is_final() || window.len() < text.len()).then_some(None);
        };
        let (key, rest) = text.split_at(len);
        Some(match skip(before_string, rest, ending)? {
            Some(rest) => Some((key.trim(), self.pairs.names_types(), rest)),
            None => {
                skip(&self.pairs.any_key_closer(), rest, ending)?.map(|x| (key.trim(), false, x))
            }
        })
    }

    fn read_value(
        &mut self,
        text: &mut String,
        tool: Option<&Tool>,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<()> {
        let (len, closer) = self.extent(text, &self.value.as_ref()?.tags, ending);
        let value = self.value.as_mut()?;
        let more = take(text, len);
        if value.is_text {
            let quote = if closer.is_some() { "\"" } else { "" };
            ReplyPart::Arguments(escaped(&more) + quote).append_to(out);
        } else {
            value.written += &more;
            if closer.is_some() {
                ReplyPart::Arguments(typed(&value.written, tool, &value.key)).append_to(out);
            }
        }
        text.drain(..closer?);
        self.value = None;
        Some(())
    }

    /// Returns how much of `text` is surely part of the value, and, if the value ends there, the
    /// length of what closes it.
    fn extent(&self, text: &str, tags: &[String], ending: TextEnd) -> (usize, Option<usize>) {
        let layout = margins(&self.pairs.value_closer).0;
        let before = |at: usize| text[..at].strip_suffix(layout).map_or(at, str::len);
        let mut from = 0;
        loop {
            let (offset, tag) = scan(&text[from..], tags);
            let at = from + offset;
            let closer = match tag {
                Some(_) => self.closer_len(&text[at..], &tags[0], ending),
                None if ending == TextEnd::Stop => return (before(text.len()), Some(0)),
                None => None,
            };
            match closer {
                Some(Some(len)) => return (before(at), Some(at + len - before(at))),
                Some(None) => from = text.ceil_char_boundary(at + 1),
                None => return (before(at), None),
            }
        }
    }

    /// Returns the length of the value's closing tag, if the value ends at the start of `text`. The
    /// outer `None` asks for more text.
    fn closer_len(&self, text: &str, closer: &str, ending: TextEnd) -> Option<Option<usize>> {
        let is_last = |rest: &str| match rest.trim_start() {
            "" => (ending == TextEnd::Stop).then_some(true),
            _ => Some(false),
        };
        if !ending.starts(text, &[closer])? {
            // The model may have left the tag out before the end of its last call.
            return Some(is_last(skip_closer(&self.closer, text, ending)?)?.then_some(0));
        }
        let rest = text[closer.len()..].trim_start();
        let ends = is_last(rest)?
            || ending.starts(rest, &self.end_tags)?
            || skip(&self.pairs.key_opener, rest, ending)?.is_some()
            || self.reopener.as_ref().map_or(Some(None), |x| skip(x, rest, ending))?.is_some();
        Some(ends.then_some(closer.len()))
    }
}
