//! Recognizes the start and the end of calls in a [`CallForm`].

use std::sync::Arc;

use super::json_call::{CallEvidence, JsonCallParser};
use super::literal_call::LiteralCallParser;
use super::pair_call::PairCallParser;
use super::{CallProgress, ReplyPart, TextEnd, keep_last};
use crate::text::chat::call_form::{ArgumentForm, CallForm};
use crate::text::chat::pattern::{ID, INDEX, NAME, is_marker, units};
use crate::text::chat::tools::{MAX_NAME_BYTES, Tool, called_name, is_in_name};

/// Room for a name with the prefix and the number that some forms add to it.
const MAX_SLOT_BYTES: usize = MAX_NAME_BYTES + 32;

/// The parser of one call's arguments.
#[derive(Debug)]
pub(super) enum ProbedCallParser {
    Json(JsonCallParser),
    Pairs(PairCallParser),
    Literal(LiteralCallParser),
}

impl ProbedCallParser {
    /// Starts a call, if `text` has `opener` and then a call's head. The outer `None` asks for more
    /// text, and the inner one means that there is no call.
    pub fn begin(
        form: &CallForm,
        opener: &str,
        text: &mut String,
        tools: &[Tool],
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<Option<Self>> {
        let Some(after_opener) = skip(opener, text, ending)? else { return Some(None) };
        let mut found = None;
        for head in form.heads() {
            if let Some((name, rest)) = match_pattern(&head, after_opener, ending)?
                && opens_arguments(form, rest.trim_start(), ending)?
            {
                found = Some((name, rest.trim_start().len()));
                break;
            }
        }
        let Some((name, len)) = found else { return Some(None) };
        let name = called_name(name, tools, true);
        let at = text.len() - len;
        let end_tags = || Arc::from(form.end_tags());
        let mut json = |evidence| {
            Self::Json(JsonCallParser::new(text, at, evidence, out).with_end_tags(end_tags()))
        };
        Some(Some(match (&form.arguments, name) {
            (ArgumentForm::Object { .. }, _) => json(CallEvidence::Tag),
            (_, None) => return Some(None),
            (ArgumentForm::Json, Some(name)) => json(CallEvidence::Header(name)),
            (ArgumentForm::Pairs(pairs), Some(name)) => {
                keep_last(text, len);
                Self::Pairs(PairCallParser::new(name, form, pairs, tools, out))
            }
            (ArgumentForm::Literal(literal), Some(name)) => {
                keep_last(text, len - 1);
                Self::Literal(LiteralCallParser::new(name, literal, end_tags(), out))
            }
        }))
    }

    pub fn read(
        &mut self,
        text: &mut String,
        tools: &[Tool],
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> CallProgress {
        match self {
            Self::Json(call) => call.read(text, tools, ending, out),
            Self::Pairs(call) => call.read(text, tools, ending, out),
            Self::Literal(call) => call.read(text, ending, out),
        }
    }
}

/// Returns whether `text`, which follows a head, starts arguments. Prose may mention a head.
fn opens_arguments(form: &CallForm, text: &str, ending: TextEnd) -> Option<bool> {
    match &form.arguments {
        ArgumentForm::Pairs(pairs) => Some(
            skip(&pairs.key_opener, text, ending)?.is_some()
                || ending.starts(text, &form.end_tags())?
                || (text.is_empty() && ending == TextEnd::Stop),
        ),
        ArgumentForm::Literal(literal) => ending.starts(text, &[literal.brackets[0].to_string()]),
        ArgumentForm::Json | ArgumentForm::Object { .. } => ending.starts(text, &["{"]),
    }
}

/// Returns `text` without as much of `closer` as it starts with. Any of its markers may be missing.
pub(super) fn skip_closer<'a>(closer: &str, mut text: &'a str, ending: TextEnd) -> Option<&'a str> {
    let mut has_gap = false;
    for unit in units(closer).filter(|unit| !unit.trim().is_empty()) {
        if !has_gap || is_marker(unit) {
            let rest = skip(unit, text, ending)?;
            has_gap = rest.is_none();
            text = rest.unwrap_or(text);
        }
    }
    Some(text)
}

/// Returns what follows `pattern` at the start of `text`, in the way of [`match_pattern`].
pub(super) fn skip<'a>(pattern: &str, text: &'a str, ending: TextEnd) -> Option<Option<&'a str>> {
    Some(match_pattern(pattern, text, ending)?.map(|(_, rest)| rest))
}

/// Matches `pattern` at the start of `text`, with any blank space between its units. Returns the
/// name in it, and the rest. The outer `None` asks for more text, and the inner one is a mismatch.
fn match_pattern<'a>(
    mut pattern: &str,
    mut text: &'a str,
    ending: TextEnd,
) -> Option<Option<(&'a str, &'a str)>> {
    while let Some(unit) = units(pattern.trim_start()).next() {
        pattern = &pattern.trim_start()[unit.len()..];
        text = text.trim_start();
        if [NAME, ID, INDEX].contains(&unit) {
            return match_slot(unit, pattern, text, ending);
        } else if !ending.starts(text, &[unit])? {
            return Some(None);
        }
        text = &text[unit.len()..];
    }
    Some(Some(("", text)))
}

/// Matches a slot and then `pattern`, which may start with a character that a name can have.
fn match_slot<'a>(
    slot: &str,
    pattern: &str,
    text: &'a str,
    ending: TextEnd,
) -> Option<Option<(&'a str, &'a str)>> {
    let fits = |x: char| if slot == INDEX { x.is_ascii_digit() } else { is_in_name(x) };
    let window = &text[..text.floor_char_boundary(MAX_SLOT_BYTES)];
    let len = window.len() - window.trim_start_matches(fits).len();
    if len == text.len() && !ending.is_final() {
        return None;
    }
    let next = pattern.chars().next();
    let shorter = next.and_then(|next| text[..len].rfind(next));
    for len in [len].into_iter().chain(shorter).filter(|&len| len > 0) {
        if let Some((name, rest)) = match_pattern(pattern, &text[len..], ending)? {
            return Some(Some((if slot == NAME { &text[..len] } else { name }, rest)));
        }
    }
    Some(None)
}
