//! Finds the form in which a template writes tool calls.

use std::ops::Range;

use serde_json::{Value, json};

use super::layout::Layout;
use super::{FUNCTIONS, IDS, Probe, QUESTION, RESULT, TEXT, message, tools};
use crate::text::chat::call_form::{ArgumentForm, CDATA, CallForm, LiteralForm, PairForm};
use crate::text::chat::markup::{ARGUMENT_KEYS, CALL, END_CALL, NAME_KEYS, ToolCallFormat};
use crate::text::chat::pattern::{
    INDEX, NAME, SLOTS, between, common_prefix, is_marker, margins, marked_prefixes, markers, units,
};
use crate::text::chat::reply::{ReplyPart, parse_answer};
use crate::text::chat::tools::Tool;

/// The sample's keys. They are in order, since some templates sort them.
pub(super) const KEYS: [&str; 6] =
    ["probe_a", "probe_b", "probe_c", "probe_d", "probe_e", "probe_f"];
pub(super) const TYPES: [&str; 6] = ["string", "integer", "boolean", "array", "object", "string"];
const FIRST_VALUE: &str = "probe_opening";
const NUMBER: u32 = 7117;
const LAST_VALUE: &str = "probe_closing";

pub(super) fn arguments() -> Value {
    let values = json!([FIRST_VALUE, NUMBER, true, [1], {"x": 1}, LAST_VALUE]);
    KEYS.into_iter().enumerate().map(|(index, key)| (key, values[index].clone())).collect()
}

/// Returns the template's form of call, if it shows calls and their results in a way that we can
/// read back. It adds the markers between text and calls to `layout`.
pub(super) fn find_form(probe: &Probe, layout: &mut Layout) -> Option<CallForm> {
    let result =
        json!({"role": "tool", "tool_call_id": IDS[0], "name": FUNCTIONS[0], "content": RESULT});
    let history = probe.render(&[message("", &[arguments()]), result], json!({}));
    history.filter(|prompt| prompt.contains(RESULT))?;

    let reply = probe.reply(message("", &[arguments()]))?;
    let (span, mut argument_form) = locate(&reply)?;
    if let ArgumentForm::Pairs(pairs) = &mut argument_form {
        pairs.has_cdata = probe.source().contains(CDATA[0]);
    }
    let start = with_index(&reply[..span.start]);
    let (opener, head) = start.split_at(start.find(SLOTS).unwrap_or(start.len()));
    let mut form = CallForm {
        opener: without_empty_text(layout, opener),
        trigger: None,
        head: head.into(),
        arguments: argument_form,
        separator: separator(probe, head),
        closer: String::new(),
        sorts_keys: sorts_keys(probe),
        end_of_call: None,
    };
    set_closer(&mut form, &reply[span.end..], layout);
    add_preamble(probe, layout, &form);
    form.trigger = trigger(&form.opener, layout);

    let is_marked = form.trigger.is_some() || !layout.markup.answer_openers.is_empty();
    let has_stray_slot = form.separator.iter().chain([&form.closer]).any(|x| x.contains(SLOTS));
    (is_marked && !has_stray_slot && reads_back(probe, layout, &form)?).then_some(form)
}

/// Returns the format that `form` is, if it is one of those with a parser of their own.
pub(super) fn common_format(form: &CallForm) -> Option<ToolCallFormat> {
    let opener: String = form.opener.split_whitespace().collect();
    match &form.arguments {
        ArgumentForm::Object { before, .. }
            if opener == CALL && form.closer.trim() == END_CALL && before.contains("arguments") =>
        {
            Some(ToolCallFormat::Json)
        }
        ArgumentForm::Pairs(pairs)
            if opener == "<tool_call><function=" && pairs.key_opener.trim() == "<parameter=" =>
        {
            Some(ToolCallFormat::Xml)
        }
        _ => None,
    }
}

/// Returns where the first sample arguments are in `reply`, and how they are written.
fn locate(reply: &str) -> Option<(Range<usize>, ArgumentForm)> {
    let key = reply.find(KEYS[0])?;
    locate_json(reply, key).or_else(|| locate_literal(reply, key)).or_else(|| locate_pairs(reply))
}

fn locate_json(reply: &str, key: usize) -> Option<(Range<usize>, ArgumentForm)> {
    let object_before = |at: usize| {
        let start = reply[..at].rfind('{')?;
        let mut values = serde_json::Deserializer::from_str(&reply[start..]).into_iter::<Value>();
        let value = values.next()?.ok()?;
        Some((start..start + values.byte_offset(), value))
    };
    let (inner, _) = object_before(key).filter(|(_, value)| *value == arguments())?;
    let is_call = |(_, call): &(Range<usize>, Value)| {
        NAME_KEYS.iter().any(|key| call[key] == NAME)
            && ARGUMENT_KEYS.iter().any(|key| call[key] == arguments())
    };
    let outer = object_before(inner.start).filter(is_call);
    let Some((outer, _)) = outer.filter(|(outer, _)| outer.end > inner.end) else {
        return Some((inner, ArgumentForm::Json));
    };
    let before = with_index(&reply[outer.start..inner.start]);
    let after = with_index(&reply[inner.end..outer.end]);
    Some((outer, ArgumentForm::Object { before, after }))
}

fn locate_literal(reply: &str, key: usize) -> Option<(Range<usize>, ArgumentForm)> {
    let brackets = [['(', ')'], ['{', '}']].into_iter().find(|x| reply[..key].ends_with(x[0]))?;
    let gap = between(reply, KEYS[0], FIRST_VALUE)?;
    let quote = gap.strip_prefix([':', '='])?.trim();
    let literal = LiteralForm {
        brackets,
        assignment: gap.chars().next()?,
        comma: between(reply, &NUMBER.to_string(), KEYS[2])?.into(),
        raw_quote: is_marker(quote).then(|| quote.into()),
    };
    let rest = reply.split_once(LAST_VALUE)?.1.strip_prefix(quote)?.strip_prefix(brackets[1])?;
    Some((key - 1..reply.len() - rest.len(), ArgumentForm::Literal(literal)))
}

fn locate_pairs(reply: &str) -> Option<(Range<usize>, ArgumentForm)> {
    let between_pairs = between(reply, FIRST_VALUE, KEYS[1])?;
    let rest = reply.split_once(LAST_VALUE)?.1;
    let value_closer = common_prefix(between_pairs, rest);
    let key_opener = &between_pairs[value_closer.len()..];
    let before_string = between(reply, KEYS[0], FIRST_VALUE)?;
    let last_unit = units(before_string.trim_end()).last()?;
    let key_closer = |key: &&str| {
        Some([between(reply, key, last_unit)?, last_unit, margins(before_string).1].concat())
    };
    let others = KEYS[1..5].iter().map(key_closer);
    let pairs = PairForm {
        key_opener: key_opener.into(),
        key_closers: [Some(before_string.into())]
            .into_iter()
            .chain(others)
            .collect::<Option<_>>()?,
        value_closer: value_closer.into(),
        has_cdata: false,
    };
    markers(value_closer).next().filter(|_| !key_opener.trim().is_empty())?;
    let before = reply.split_once(KEYS[0])?.0;
    let before = before.strip_suffix(key_opener).or(before.strip_suffix(key_opener.trim()))?;
    let span = before.len()..reply.len() - rest.len() + value_closer.len();
    (span.start < span.end).then_some((span, ArgumentForm::Pairs(pairs)))
}

/// Puts a slot in place of each number.
fn with_index(text: &str) -> String {
    let is_number = |unit: &str| unit.bytes().all(|byte| byte.is_ascii_digit());
    units(text).map(|unit| if is_number(unit) { INDEX } else { unit }).collect()
}

/// Returns the opener of calls, given all that a sample has before them. Some templates write the
/// markers of an empty text first.
fn without_empty_text(layout: &mut Layout, start: &str) -> String {
    let start = layout.answer_part(start).trim_start();
    let opener = layout.markup.answer_openers.first();
    let Some(rest) = opener.and_then(|opener| start.strip_prefix(opener)) else {
        return start.into();
    };
    let rest = &rest[common_prefix(rest, &layout.after_answer).len()..];
    layout.markup.empty_text = start[..start.len() - rest.len()].trim().into();
    rest.trim_start().into()
}

fn sorts_keys(probe: &Probe) -> bool {
    let reversed = json!({KEYS[5]: LAST_VALUE, KEYS[0]: FIRST_VALUE});
    let reply = probe.reply(message("", &[reversed]));
    reply.is_some_and(|reply| between(&reply, FIRST_VALUE, LAST_VALUE).is_some())
}

fn separator(probe: &Probe, head: &str) -> Option<String> {
    let reply = probe.reply(message("", &[arguments(), arguments()]))?;
    let rest = &reply[locate(&reply)?.0.end..];
    with_index(&rest[..locate(rest)?.0.start]).strip_suffix(head).map(String::from)
}

/// Finds the closer in `rest`, which follows the last arguments and goes on to end the turn.
fn set_closer(form: &mut CallForm, rest: &str, layout: &Layout) {
    let rest = rest.trim_end();
    let is_framed = !layout.markup.answer_openers.is_empty();
    let closer = rest.strip_suffix(&layout.after_answer).filter(|_| !is_framed).unwrap_or(rest);
    let pieces = form.pieces().concat();
    let is_own = |unit: &str| is_marker(unit) && !pieces.contains(unit);
    let after_answer = [layout.after_answer.as_str(), &layout.between_turns].concat();
    let mut kept: Vec<&str> =
        units(closer).take_while(|unit| !is_own(unit) || !after_answer.contains(unit)).collect();
    if kept.concat() == rest && !layout.after_answer.is_empty() {
        form.end_of_call = kept.pop_if(|unit| is_own(unit)).map(String::from);
    }
    form.closer = kept.concat().trim_end().into();
}

/// Notes the markers around a text that comes before calls.
fn add_preamble(probe: &Probe, layout: &mut Layout, form: &CallForm) {
    if !layout.after_answer.is_empty() && form.opener.starts_with(&layout.after_answer) {
        layout.add_answer_closers();
    }
    let reply = probe.reply(message(TEXT, &[arguments()])).unwrap_or_default();
    let Some((before, after)) = reply.split_once(TEXT) else { return };
    if layout.markup.answer_openers.is_empty() || before.contains(NAME) {
        return;
    }
    let opener = layout.answer_part(before).trim();
    if markers(opener).next().is_some() {
        layout.markup.answer_openers.push(opener.into());
        layout.markup.answer_openers.dedup();
    }
    let gap = after.split(SLOTS).next().unwrap_or_default();
    let closer = gap.rfind(&form.opener).map_or("", |at| gap[..at].trim());
    if markers(closer).next().is_some() {
        layout.markup.preamble_closer = Some(closer.into());
    }
}

/// Returns the shortest start of `opener` that no other markup has.
fn trigger(opener: &str, layout: &Layout) -> Option<String> {
    let markup = &layout.markup;
    let others = || markup.text_markers().chain([markup.think.as_str(), &markup.end_think]);
    let mut starts = marked_prefixes(opener).chain([opener.trim_end()]);
    starts.find(|start| !others().any(|other| other.contains(start))).map(String::from)
}

/// Returns whether the parser finds the calls of a sample that `form` was not made from.
fn reads_back(probe: &Probe, layout: &Layout, form: &CallForm) -> Option<bool> {
    let text = "a <b> & c,\nd";
    let nested = json!({KEYS[0]: text, KEYS[3]: ["d", {"e": [false]}], KEYS[4]: {"f": -1.5}});
    let sent = &[nested, json!({})][..1 + usize::from(form.separator.is_some())];
    let prompt = probe.render(&[message("", sent)], json!({}))?;
    let reply = prompt.split_once(QUESTION)?.1;
    let (start, _) = reply.split_once(FUNCTIONS[0])?;
    let answer = &reply[start.len() - layout.answer_part(start).len()..];
    let mut markup = layout.markup.clone();
    markup.form = Some(form.clone());
    let parts = parse_answer(markup, Tool::read_all(&mut tools()).ok()?, answer);
    let is_read = |(index, arguments): (usize, &Value)| match parts.get(2 * index..2 * index + 2) {
        Some([ReplyPart::Call(name), ReplyPart::Arguments(json)]) => {
            name == FUNCTIONS[index]
                && serde_json::from_str::<Value>(json).is_ok_and(|read| read == *arguments)
        }
        _ => false,
    };
    Some(sent.iter().enumerate().all(is_read))
}
