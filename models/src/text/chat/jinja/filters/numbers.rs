//! Filters that read or write numbers.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{State, Value, filters};

use super::{Result, bind, count_or, failure, is_set, python, text_or};

/// Turns a boolean into an integer, which it is in Python.
fn as_number(value: &Value) -> Value {
    if value.kind() == ValueKind::Bool { i64::from(value.is_true()).into() } else { value.clone() }
}

/// Returns a number's text without the whitespace and the underscores that Python allows in it.
fn digits(text: &str) -> Option<String> {
    let groups: Vec<&str> = text.trim_matches(python::is_space).split('_').collect();
    let is_digit = |character: char| character.is_ascii_alphanumeric();
    let is_valid =
        groups.windows(2).all(|x| x[0].ends_with(is_digit) && x[1].starts_with(is_digit));
    is_valid.then(|| groups.concat())
}

fn to_float(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(text) => digits(text)?.parse().ok(),
        None => as_number(value).try_into().ok(),
    }
}

/// Parses an integer as Python's `int` does. With a base of 0, a prefix such as `0x` gives the
/// base.
fn parse_int(text: &str, base: usize) -> Option<i128> {
    let text = digits(text)?.to_ascii_lowercase();
    let (sign, unsigned) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let prefixes = [("0b", 2), ("0o", 8), ("0x", 16)].into_iter();
    let prefixed = prefixes
        .filter(|&(_, radix)| base == radix || base == 0)
        .find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix)));
    let (unsigned, radix) = prefixed.unwrap_or((unsigned, if base == 0 { 10 } else { base }));
    let radix = u32::try_from(radix).ok().filter(|radix| (2..=36).contains(radix))?;
    i128::from_str_radix(&[sign, unsigned].concat(), radix).ok()
}

pub(super) fn int(_: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [default, base] = bind(arguments, ["default", "base"])?;
    if value.is_integer() {
        return Ok(value.clone());
    }
    let base = count_or(base, 10)?;
    let truncated = || to_float(value).filter(|x| x.is_finite()).map(|x| x as i128);
    let number = value.as_str().and_then(|text| parse_int(text, base)).or_else(truncated);
    let narrowest = |number: i128| i64::try_from(number).map_or(number.into(), Value::from);
    Ok(number.map(narrowest).or(default).unwrap_or(Value::from(0)))
}

pub(super) fn float(_: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [default] = bind(arguments, ["default"])?;
    Ok(to_float(value).map(Value::from).or(default).unwrap_or(Value::from(0.0)))
}

pub(super) fn abs(_: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [] = bind(arguments, [])?;
    filters::abs(as_number(value))
}

pub(super) fn round(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [precision, method] = bind(arguments, ["precision", "method"])?;
    let precision = precision.map(i32::try_from).transpose()?;
    let method = text_or(state, method, "common")?;
    let mut number = as_number(value);
    if method != "common" {
        number = f64::try_from(number)?.into();
    }
    filters::round(number, precision, Some(&method), Kwargs::from_iter(None::<(&str, Value)>))
}

pub(super) fn filesizeformat(_: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [binary] = bind(arguments, ["binary"])?;
    let bytes = to_float(value).ok_or_else(|| failure("filesizeformat takes a number"))?;
    let (base, prefixes, unit) =
        if is_set(&binary) { (1024_f64, "KMGTPEZY", "iB") } else { (1000.0, "kMGTPEZY", "B") };
    let reached = prefixes.chars().zip(1..).take_while(|&(_, power)| bytes >= base.powi(power));
    Ok(Value::from(match reached.last() {
        Some((prefix, power)) => format!("{:.1} {prefix}{unit}", bytes / base.powi(power)),
        None if bytes == 1.0 => "1 Byte".to_owned(),
        None => format!("{} Bytes", bytes as i128),
    }))
}
