//! Filters on text. Lengths are in characters.

use minijinja::{State, Value};

use super::super::values::reserve;
use super::{Result, bind, count_or, failure, is_set, optional, python, required, text_or};

pub(super) fn center(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [width] = bind(arguments, ["width"])?;
    let width = count_or(width, 80)?;
    let text = python::text(state, value)?;
    let margin = width.saturating_sub(text.chars().count());
    reserve(state, margin)?;
    // Python puts an odd space on the left if the width is odd too.
    let left = margin / 2 + (margin & width & 1);
    Ok([" ".repeat(left).as_str(), &text, &" ".repeat(margin - left)].concat().into())
}

pub(super) fn indent(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let margin = match width.as_ref().and_then(Value::as_str) {
        Some(margin) => margin.to_owned(),
        None => {
            let width = count_or(width, 4)?;
            reserve(state, width)?;
            " ".repeat(width)
        }
    };
    let text = python::text(state, value)?.into_owned() + "\n";
    reserve(state, python::lines(&text).count().saturating_mul(margin.len()))?;
    let mut indented = if is_set(&first) { margin.clone() } else { String::new() };
    for (index, line) in python::lines(&text).enumerate() {
        if index > 0 {
            indented.push('\n');
            if is_set(&blank) || !line.is_empty() {
                indented += &margin;
            }
        }
        indented += line;
    }
    Ok(indented.into())
}

pub(super) fn replace(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [old, new, count] = bind(arguments, ["old", "new", "count"])?;
    let old = required(old)?;
    let old = python::text(state, &old)?;
    let new = required(new)?;
    let new = python::text(state, &new)?;
    let count = optional(count).map_or(Ok(-1), i64::try_from)?;
    let text = python::text(state, value)?;
    let count = text.matches(&*old).take(count.try_into().unwrap_or(usize::MAX)).count();
    reserve(state, count.saturating_mul(new.len()))?;
    Ok(text.replacen(&*old, &new, count).into())
}

pub(super) fn trim(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [characters] = bind(arguments, ["chars"])?;
    let text = python::text(state, value)?;
    Ok(Value::from(match characters.as_ref().and_then(Value::as_str) {
        Some(characters) => text.trim_matches(|character| characters.contains(character)),
        None => text.trim_matches(python::is_space),
    }))
}

pub(super) fn truncate(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [length, cuts_words, end, leeway] =
        bind(arguments, ["length", "killwords", "end", "leeway"])?;
    let length = count_or(length, 255)?;
    let end = text_or(state, end, "...")?;
    let room = length.checked_sub(end.chars().count());
    let room =
        room.ok_or_else(|| failure("the length for truncate is less than that of its end"))?;
    if value.len().unwrap_or(0) <= length.saturating_add(count_or(leeway, 5)?) {
        return Ok(value.clone());
    }
    let mut kept: String = python::text(state, value)?.chars().take(room).collect();
    if let Some(space) = kept.rfind(' ').filter(|_| !is_set(&cuts_words)) {
        kept.truncate(space);
    }
    Ok((kept + &end).into())
}

pub(super) fn wordcount(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [] = bind(arguments, [])?;
    let text = python::text(state, value)?;
    Ok(text.split(|character| !is_word(character)).filter(|word| !word.is_empty()).count().into())
}

pub(super) fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}
