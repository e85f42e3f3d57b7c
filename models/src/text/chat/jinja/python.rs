//! Python's methods and its way of printing values, where minijinja lacks them or differs.

use std::borrow::Cow;

use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};

use super::failure;
use super::values::{checked, has_type, reserve};

/// Calls a method of Python's strings, lists or dicts.
pub(super) fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(text,)| text);
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => Ok(text.strip_prefix(argument()?).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(argument()?).unwrap_or(text).into()),
        (Some(text), "strip") if arguments.is_empty() => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip") if arguments.is_empty() => {
            Ok(text.trim_start_matches(is_space).into())
        }
        (Some(text), "rstrip") if arguments.is_empty() => {
            Ok(text.trim_end_matches(is_space).into())
        }
        (Some(text), "splitlines") if arguments.is_empty() => {
            Ok(lines(text).map(Value::from).collect())
        }
        (Some(text), "partition") => {
            let separator = argument()?;
            Ok(tuple(text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b])))
        }
        (Some(text), "rpartition") => {
            let separator = argument()?;
            Ok(tuple(
                text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]),
            ))
        }
        (Some(text), "rsplit") => {
            let (separator, most): (Option<&str>, Option<i64>) = from_args(arguments)?;
            let most = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(text.len());
            // Paid before the list is made, as minijinja does for its own methods.
            state.consume_fuel(most.min(text.len()) as u64 / 8)?;
            Ok(split_from_end(text, separator, most).into_iter().rev().map(Value::from).collect())
        }
        (Some(text), "index") => {
            let at = text.find(argument()?).ok_or_else(|| failure("substring not found"))?;
            Ok(text[..at].chars().count().into())
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            let at = value.try_iter()?.position(|item| item == *wanted);
            at.map(Value::from).ok_or_else(|| failure("the value is not in the list"))
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

fn tuple(parts: [&str; 3]) -> Value {
    Tuple::from(parts.map(Value::from).to_vec()).into()
}

/// Returns the parts between at most `most` separators, last first. With none given, any whitespace
/// is one.
fn split_from_end<'a>(text: &'a str, separator: Option<&str>, most: usize) -> Vec<&'a str> {
    if let Some(separator) = separator {
        return text.rsplitn(most.saturating_add(1), separator).collect();
    }
    let mut parts = Vec::new();
    let mut rest = text.trim_end();
    while parts.len() < most
        && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
    {
        parts.push(word);
        rest = before.trim_end();
    }
    parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
    parts
}

/// Returns whether Python takes a character for whitespace, which includes the four separator
/// controls.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Splits a text as Python's `str.splitlines` does.
pub(super) fn lines(text: &str) -> impl Iterator<Item = &str> {
    let is_break =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut rest = text;
    std::iter::from_fn(move || {
        let has_line = !rest.is_empty();
        let (line, end) = rest.split_at(rest.find(is_break).unwrap_or(rest.len()));
        rest = end.strip_prefix("\r\n").or(end.strip_prefix(is_break)).unwrap_or(end);
        has_line.then_some(line)
    })
}

/// Prints a value as Python's `str` does.
pub(super) fn text<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => {
            let text = repr(&checked(state, value)?, false)?;
            reserve(state, text.len())?;
            Ok(text.into())
        }
    }
}

/// Prints a value as Python's `repr` does. The value must have passed [`checked`].
pub(super) fn repr(value: &Value, sorts_keys: bool) -> Result<String, Error> {
    let Some(([open, close], entries)) = entries(value, sorts_keys)? else {
        return Ok(match value.kind() {
            ValueKind::String => quoted(value.as_str().unwrap_or_default()),
            ValueKind::Undefined => "Undefined".into(),
            ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
            _ => value.to_string(),
        });
    };
    let entries = entries.into_iter().map(|(key, item)| Ok(key + &repr(&item, sorts_keys)?));
    Ok([open, &entries.collect::<Result<Vec<_>, Error>>()?.join(", "), close].concat())
}

/// A collection's brackets, and its items with what is printed before each, such as `'key': `.
pub(super) type Entries = ([&'static str; 2], Vec<(String, Value)>);

/// Returns `None` for a value that is no collection.
pub(super) fn entries(value: &Value, sorts_keys: bool) -> Result<Option<Entries>, Error> {
    let brackets = match value.kind() {
        ValueKind::Map => ["{", "}"],
        _ if value.is_tuple() || has_type(value, "::GroupTuple") => {
            ["(", if value.len() == Some(1) { ",)" } else { ")" }]
        }
        ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
        _ => return Ok(None),
    };
    let mut items: Vec<Value> = value.try_iter()?.checked().collect::<Result<_, _>>()?;
    if value.kind() != ValueKind::Map {
        return Ok(Some((brackets, items.into_iter().map(|item| (String::new(), item)).collect())));
    }
    if sorts_keys {
        items.sort();
    }
    let entries = items.iter().map(|key| Ok((repr(key, false)? + ": ", value.get_item(key)?)));
    Ok(Some((brackets, entries.collect::<Result<_, Error>>()?)))
}

pub(super) fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut quoted = String::from(quote);
    for character in text.chars() {
        match character {
            '\t' | '\n' | '\r' | '\\' => quoted.extend(character.escape_default()),
            _ if character == quote => quoted.extend(['\\', quote]),
            _ if is_printable(character) => quoted.push(character),
            ..='\u{ff}' => quoted += &format!("\\x{:02x}", character as u32),
            '\u{100}'..='\u{ffff}' => quoted += &format!("\\u{:04x}", character as u32),
            _ => quoted += &format!("\\U{:08x}", character as u32),
        }
    }
    quoted.push(quote);
    quoted
}

/// Returns whether Python's `repr` leaves a character unescaped. Rust escapes the same characters
/// as Python, except a combining mark that starts a text.
fn is_printable(character: char) -> bool {
    matches!(character, ' '..='~')
        || format!("a{character}").escape_debug().nth(1) == Some(character)
}

/// Prints a float as Python does. Rust picks the same digits and notation, but Python gives an
/// exponent a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.to_lowercase(),
    }
}
