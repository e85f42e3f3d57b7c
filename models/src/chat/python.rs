//! Python's methods and tests that templates use, where minijinja lacks them or differs.

use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};

use super::jinja::failure;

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

/// The parts between at most `most` separators, last first. With none given, any whitespace is one.
fn split_from_end<'a>(text: &'a str, separator: Option<&str>, most: usize) -> Vec<&'a str> {
    if let Some(separator) = separator {
        return text.rsplitn(most.saturating_add(1), separator).collect();
    }
    let (mut parts, mut rest) = (Vec::new(), text.trim_end());
    while parts.len() < most
        && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
    {
        parts.push(word);
        rest = before.trim_end();
    }
    parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
    parts
}

pub(super) fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// Anything with a length and items.
pub(super) fn is_sequence(value: &Value) -> bool {
    value.is_undefined() || value.len().is_some()
}
