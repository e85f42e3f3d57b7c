//! One call in Qwen's XML form, given out as JSON. The tool's schema says what each value is.

use serde_json::Value;

use super::{CALL, END_CALL, Piece, Progress, keep_last, scan, take};
use crate::chat::tools::{MAX_NAME_BYTES, Tool, is_name, is_text};

pub(super) const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: [&str; 2] = ["\n</parameter>", "</parameter>"];

#[derive(Debug, Default)]
pub(super) struct XmlCall {
    name: Option<String>,
    /// The parameter whose value is being read.
    key: Option<String>,
    has_parameters: bool,
}

impl XmlCall {
    pub fn read(
        &mut self,
        text: &mut String,
        tools: &[Tool],
        is_last: bool,
        out: &mut Vec<Piece>,
    ) -> Progress {
        loop {
            let tool = tools.iter().find(|tool| Some(&tool.name) == self.name.as_ref());
            let progress = if self.name.is_none() {
                self.read_name(text, tools, is_last, out)
            } else if self.key.is_none() {
                self.read_key(text, tool, out)
            } else {
                self.read_value(text, tool, out)
            };
            // A call that is cut short stays open, so that it cannot pass for a whole one.
            if let Some(progress) = progress {
                return progress;
            }
        }
    }

    fn read_name(
        &mut self,
        text: &mut String,
        tools: &[Tool],
        is_last: bool,
        out: &mut Vec<Piece>,
    ) -> Option<Progress> {
        let tagged = text.trim_start().strip_prefix(CALL);
        let element = tagged.unwrap_or(text).trim_start();
        let Some((name, rest)) = element.strip_prefix(FUNCTION).and_then(|x| x.split_once('>'))
        else {
            let may_come = !is_last && is_unfinished(element, FUNCTION);
            return Some(if may_come { Progress::NeedsMore } else { Progress::NotACall });
        };
        if !((tagged.is_some() && is_name(name)) || tools.iter().any(|tool| tool.name == name)) {
            return Some(Progress::NotACall);
        }
        out.extend([Piece::Call(name.into()), Piece::Arguments("{".into())]);
        let len = rest.len();
        self.name = Some(name.into());
        keep_last(text, len);
        None
    }

    fn read_key(
        &mut self,
        text: &mut String,
        tool: Option<&Tool>,
        out: &mut Vec<Piece>,
    ) -> Option<Progress> {
        let element = text.trim_start();
        let Some((key, rest)) = element.strip_prefix(PARAMETER).and_then(|x| x.split_once('>'))
        else {
            let rest = element.strip_prefix(END_FUNCTION);
            let may_close = END_FUNCTION.starts_with(element) || END_CALL.starts_with(element);
            let has_closed = rest.is_some() || element.starts_with(END_CALL);
            if !has_closed && (may_close || is_unfinished(element, PARAMETER)) {
                return Some(Progress::NeedsMore);
            }
            let len = rest.unwrap_or(element).len();
            keep_last(text, len);
            Piece::Arguments("}".into()).append_to(out);
            return Some(Progress::Done);
        };
        if rest.is_empty() {
            return Some(Progress::NeedsMore);
        }
        let comma = if self.has_parameters { ", " } else { "" };
        let quote = if takes_text(tool, key) { "\"" } else { "" };
        Piece::Arguments(format!("{comma}{}: {quote}", Value::from(key))).append_to(out);
        let len = rest.strip_prefix('\n').unwrap_or(rest).len();
        (self.key, self.has_parameters) = (Some(key.into()), true);
        keep_last(text, len);
        None
    }

    fn read_value(
        &mut self,
        text: &mut String,
        tool: Option<&Tool>,
        out: &mut Vec<Piece>,
    ) -> Option<Progress> {
        let key = self.key.as_deref().unwrap_or_default();
        let (len, end) = scan(text, &END_PARAMETER);
        if takes_text(tool, key) {
            let quoted = Value::from(take(text, len)).to_string();
            let inner = &quoted[1..quoted.len() - usize::from(end.is_none())];
            Piece::Arguments(inner.into()).append_to(out);
        } else if end.is_some() {
            Piece::Arguments(typed(take(text, len), tool, key)).append_to(out);
        }
        let Some(end) = end else { return Some(Progress::NeedsMore) };
        text.drain(..end.len());
        self.key = None;
        None
    }
}

/// Whether `element` is the start of a tag that opens with `opener` and still lacks its `>`.
fn is_unfinished(element: &str, opener: &str) -> bool {
    let is_short = |name: &str| name.len() <= MAX_NAME_BYTES && !name.contains('\n');
    opener.starts_with(element) || element.strip_prefix(opener).is_some_and(is_short)
}

fn takes_text(tool: Option<&Tool>, key: &str) -> bool {
    tool.is_some_and(|tool| is_text(tool.parameter(key)))
}

/// The JSON for a value that need not be a string. Templates print Python's constants.
fn typed(written: String, tool: Option<&Tool>, key: &str) -> String {
    let json = match written.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        json => json,
    };
    let fits = |value: Value| tool.is_none_or(|tool| tool.allows_type_of(key, &value));
    if serde_json::from_str(json).is_ok_and(fits) {
        json.into()
    } else {
        Value::from(written).to_string()
    }
}
