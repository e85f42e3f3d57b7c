//! Reads a JSON object a field at a time, so that each fault is named by its path.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::request::json;
use crate::serve::request::limits::{self, MAX_INPUTS, MAX_MESSAGES};

/// The fields of a JSON object that have not been taken yet. One that is null counts as absent.
pub struct JsonFields {
    prefix: String,
    pub values: Map<String, Value>,
}

impl JsonFields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        Ok(Self::new(String::new(), json::parse(body)?))
    }

    pub fn at(path: String, value: Value) -> Result<Self> {
        match value {
            Value::Object(values) => Ok(Self::new(path + ".", values)),
            _ => Err(ApiError::invalid(path, "expected an object")),
        }
    }

    fn new(prefix: String, mut values: Map<String, Value>) -> Self {
        values.retain(|_, value| !value.is_null());
        Self { prefix, values }
    }

    pub fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn invalid(&self, key: &str, problem: impl Display) -> ApiError {
        ApiError::invalid(self.path(key), abbreviate(problem))
    }

    pub fn peek(&self, key: &str) -> &Value {
        self.values.get(key).unwrap_or(&Value::Null)
    }

    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.values.shift_remove(key)
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.value(key).map(serde_json::from_value).transpose();
        value.map_err(|error| self.invalid(key, in_json_terms(&error)))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| self.invalid(key, "this field is required"))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    pub fn number(&mut self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        match self.take::<f64>(key)? {
            Some(number) if !range.contains(&number) => {
                let (least, most) = range.into_inner();
                // Unlike `Display`, `Debug` gives a huge number an exponent.
                let number = format!("{number:?}");
                let number = number.trim_end_matches(".0");
                Err(self.invalid(key, format!("must be from {least} to {most}, not {number}")))
            }
            number => Ok(number),
        }
    }

    /// Takes a whole number within `range`. It may be written `8.0`, as languages with one type of
    /// number do.
    pub fn integer(&mut self, key: &str, range: RangeInclusive<i32>) -> Result<Option<i32>> {
        let given = self.peek(key);
        if !given.is_null() && !given.is_number() {
            return Err(self.invalid(key, format!("must be a whole number, not {given}")));
        }
        match self.number(key, (*range.start()).into()..=(*range.end()).into())? {
            Some(number) if number.fract() != 0.0 => {
                Err(self.invalid(key, format!("must be a whole number, not {number}")))
            }
            number => Ok(number.map(|number| number as i32)),
        }
    }

    /// Takes an object, which is empty if it is absent.
    pub fn object(&mut self, key: &str) -> Result<Self> {
        Self::at(self.path(key), self.value(key).unwrap_or(Map::new().into()))
    }

    /// Takes a list of objects, which is empty if it is absent.
    pub fn objects(&mut self, key: &str) -> Result<Vec<Self>> {
        self.check_len(key, MAX_MESSAGES)?;
        let items = match self.value(key) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.invalid(key, "expected a list")),
        };
        let path = self.path(key);
        items.into_iter().enumerate().map(|(i, x)| Self::at(format!("{path}[{i}]"), x)).collect()
    }

    /// Takes one item or a list of them, where an item is a text or a list of token ids.
    pub fn inputs(&mut self, key: &str) -> Result<Vec<TextOrTokens>> {
        let (items, is_list) =
            match self.value(key).ok_or_else(|| self.invalid(key, "this field is required"))? {
                Value::Array(items) if !items.first().is_none_or(Value::is_number) => (items, true),
                item => (vec![item], false),
            };
        limits::check(key, items.len(), MAX_INPUTS, "items")?;
        limits::check_text(key, items.iter().filter_map(Value::as_str).map(str::len).sum())?;
        let input = |(index, item): (usize, Value)| match item {
            Value::String(text) => Ok(TextOrTokens::Text(text)),
            ids => match serde_json::from_value::<Vec<u32>>(ids) {
                Ok(ids) if !ids.is_empty() => Ok(TextOrTokens::Tokens(ids)),
                _ if is_list => {
                    Err(self.invalid(&format!("{key}[{index}]"), "expected a text or token ids"))
                }
                _ => Err(self.invalid(key, "expected a text, token ids, or a list of either")),
            },
        };
        items.into_iter().enumerate().map(input).collect()
    }

    /// Refuses a list or an object with more than `limit` items.
    pub fn check_len(&self, key: &str, limit: usize) -> Result<()> {
        let len = match self.peek(key) {
            Value::Array(items) => items.len(),
            Value::Object(entries) => entries.len(),
            _ => 0,
        };
        limits::check(self.path(key), len, limit, "items")
    }

    /// Refuses a field that would change the result, unless it has the value that changes nothing.
    pub fn refuse_unless(&mut self, key: &str, neutral: &Value) -> Result<()> {
        let Some(value) = self.value(key) else { return Ok(()) };
        let is_empty = value == "" || value.as_array().is_some_and(Vec::is_empty);
        let is_same = value.as_f64().map_or(value == *neutral, |x| Some(x) == neutral.as_f64());
        if is_empty || is_same {
            return Ok(());
        }
        let advice = if neutral.is_null() { String::new() } else { format!(" or give {neutral}") };
        let problem = format!("this route does not support it; leave it out{advice}");
        Err(self.invalid(key, problem).with_code("unsupported_parameter"))
    }
}

/// Returns serde's message without Rust's names for the types of number.
fn in_json_terms(error: &serde_json::Error) -> String {
    let message = error.to_string();
    match message.rsplit_once("expected ") {
        Some((start, "f32" | "f64")) => format!("{start}expected a number"),
        Some((start, "i32" | "i64" | "i128")) => format!("{start}expected a whole number"),
        Some((start, "u32")) => format!("{start}expected a whole number from 0 to {}", u32::MAX),
        _ => message,
    }
}

/// A prompt or an embedding input, as the client has given it.
pub enum TextOrTokens {
    Text(String),
    Tokens(Vec<u32>),
}
