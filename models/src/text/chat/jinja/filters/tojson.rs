//! The `tojson` filter as transformers defines it: Python's `json.dumps`, with no HTML escaping.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::super::values::checked;
use super::super::{MAX_PROMPT_BYTES, UNESCAPED, failure, past_limit, python};
use super::{bind, is_set, optional};

const MAX_INDENT: usize = 64;

pub(super) fn tojson(
    state: &mut State,
    value: &Value,
    arguments: &[Value],
) -> Result<Value, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match optional(indent) {
        Some(text) if text.as_str().is_some() => Some(text.to_string()),
        Some(width) => Some(" ".repeat(usize::try_from(width)?.min(MAX_INDENT))),
        None => None,
    };
    let (comma, colon) = match optional(separators) {
        Some(pair) if pair.len() == Some(2) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        Some(_) => return Err(failure("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut writer = JsonWriter {
        json: String::new(),
        indent,
        comma,
        colon,
        ensure_ascii: is_set(&ensure_ascii),
        unescaped: state.lookup(UNESCAPED).unwrap_or_default().to_string(),
        sort_keys: is_set(&sort_keys),
    };
    writer.value(&checked(state, value)?, 0)?;
    Ok(writer.json.into())
}

/// The JSON that has been written so far, and the options of `json.dumps`.
struct JsonWriter {
    json: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    unescaped: String,
    sort_keys: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if self.json.len() > MAX_PROMPT_BYTES {
            return Err(past_limit("the result of tojson is over the limit of 64 MiB"));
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
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && !self.unescaped.contains(character) {
                let mut units = [0; 2];
                let units = character.encode_utf16(&mut units).iter();
                self.json.extend(units.map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.json.push(character);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if !value.is_integer() => {
            let text = python::float(f64::try_from(value.clone())?);
            Ok(text.replace("inf", "Infinity").replace("nan", "NaN"))
        }
        ValueKind::Number | ValueKind::String => Ok(value.to_string()),
        kind => Err(failure(format!("tojson cannot write a value that is {kind}"))),
    }
}
