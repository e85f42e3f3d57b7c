//! Pieces of a template's output, with slots for what differs from call to call.
//!
//! A pattern is compared in units, so that two markers never seem to share their brackets. A unit
//! is a marker such as `</invoke>` or `[ARGS]`, a word, or any other single character.

/// The slot for a function's name.
pub(super) const NAME: &str = "\u{e000}";
/// The slot for a call's id, or for any other word that means nothing to us.
pub(super) const ID: &str = "\u{e001}";
/// The slot for a call's number.
pub(super) const INDEX: &str = "\u{e002}";
pub(super) const SLOTS: [char; 3] = ['\u{e000}', '\u{e001}', '\u{e002}'];

pub(super) fn units(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (unit, rest) = text.split_at(unit_len(text)?);
        text = rest;
        Some(unit)
    })
}

fn unit_len(text: &str) -> Option<usize> {
    let first = text.chars().next()?;
    let run = |is_inside: fn(char) -> bool| {
        text.len() - text[first.len_utf8()..].trim_start_matches(is_inside).len()
    };
    let (end, bracket) = match first {
        '<' => (run(|x| !x.is_whitespace() && !"<>".contains(x) && !SLOTS.contains(&x)), '>'),
        '[' => (run(|x| x.is_ascii_uppercase() || "_/ ".contains(x)), ']'),
        _ if is_in_word(first) => return Some(run(is_in_word)),
        _ => return Some(first.len_utf8()),
    };
    Some(if end > 1 && text[end..].starts_with(bracket) { end + 1 } else { 1 })
}

pub(super) fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

pub(super) fn is_marker(unit: &str) -> bool {
    unit.len() > 1 && unit.starts_with(['<', '['])
}

pub(super) fn markers(text: &str) -> impl Iterator<Item = &str> {
    units(text).filter(|unit| is_marker(unit))
}

/// Returns each start of `text` that ends with a marker, shortest first.
pub(super) fn marked_prefixes(text: &str) -> impl Iterator<Item = &str> {
    let mut len = 0;
    units(text).filter_map(move |unit| {
        len += unit.len();
        is_marker(unit).then(|| &text[..len])
    })
}

pub(super) fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    let shared = units(text).zip(units(other)).take_while(|(a, b)| a == b);
    &text[..shared.map(|(unit, _)| unit.len()).sum()]
}

/// Returns the text between the first `start` and the next `end`.
pub(super) fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// Returns the blank space at the start and at the end of `text`.
pub(super) fn margins(text: &str) -> (&str, &str) {
    (&text[..text.len() - text.trim_start().len()], &text[text.trim_end().len()..])
}
