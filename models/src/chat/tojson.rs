//! The `tojson` filter as transformers defines it: Python's `json.dumps`, with no HTML escaping.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::jinja::{MAX_PROMPT_BYTES, failure};

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let flag =
        |name| Ok::<_, Error>(options.get::<Option<Value>>(name)?.is_some_and(|v| v.is_true()));
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(text) if text.as_str().is_some() => Some(text.to_string()),
        Some(width) => Some(" ".repeat(usize::try_from(width)?.min(MAX_INDENT))),
        None => None,
    };
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(failure("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = flag("ensure_ascii")? || ensure_ascii.is_some_and(|flag| flag.is_true());
    let sort_keys = flag("sort_keys")?;
    options.assert_all_used()?;
    let mut writer = Writer { json: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct Writer {
    json: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.json.len() > MAX_PROMPT_BYTES {
            return Err(failure("the value is too deep or too large for tojson"));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| Ok((None, item)));
                self.collection(['[', ']'], items, depth)?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| Ok((Some(scalar(key)?), value.get_item(key)?)));
                self.collection(['{', '}'], entries, depth)?;
            }
            _ => self.json += &scalar(value)?,
        }
        Ok(())
    }

    fn collection(
        &mut self,
        [open, close]: [char; 2],
        entries: impl Iterator<Item = Result<(Option<String>, Value), Error>>,
        depth: usize,
    ) -> Result<(), Error> {
        self.json.push(open);
        let mut is_empty = true;
        for entry in entries {
            let (key, item) = entry?;
            if !std::mem::take(&mut is_empty) {
                self.json += &self.comma;
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(&key);
                self.json += &self.colon;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.json.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' {
                let mut units = [0; 2];
                let units = letter.encode_utf16(&mut units).iter();
                self.json.extend(units.map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.json.push(letter);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if !value.is_integer() => Ok(python_float(f64::try_from(value.clone())?)),
        ValueKind::Number | ValueKind::String => Ok(value.to_string()),
        kind => Err(failure(format!("tojson cannot write a value that is {kind}"))),
    }
}

/// Rust picks the same digits and notation, but Python gives an exponent a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.replace("inf", "Infinity"),
    }
}
