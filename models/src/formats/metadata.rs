//! Keys and values from a JSON file or a GGUF header, read with errors that name both.

use std::fmt::Display;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{Error, Result, excerpt};
use crate::formats::text_file::read_text;

/// The keys and values of one file, or of one object in it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    /// The file, for messages.
    pub place: String,
    /// What the file has before each of these keys, for messages.
    prefix: String,
    pub values: Map<String, Value>,
}

impl Metadata {
    pub fn new(place: String, values: Map<String, Value>) -> Self {
        Self { place, prefix: String::new(), values }
    }

    pub fn read_json(path: &Path) -> Result<Self> {
        let place = path.display().to_string();
        let text = read_text(path)?;
        // Python writes a limit that is not set, such as Mamba's, with a word that JSON lacks.
        let without_infinity = |_| serde_json::from_str(&text.replace(" Infinity", " null"));
        match serde_json::from_str(&text).or_else(without_infinity) {
            Ok(values) => Ok(Self::new(place, values)),
            Err(error) => Err(Error::invalid(place, error)),
        }
    }

    /// Returns a key's value, or `None` if it is absent or null. A value of the wrong type is an
    /// error, never a default.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        Option::deserialize(value)
            .map_err(|error| self.invalid(format!("{}: {error}", self.quote(key))))
    }

    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    /// Returns a key's value, which must be a count from 1 to `limit`.
    pub fn size(&self, key: &str, limit: usize) -> Result<Option<usize>> {
        match self.get(key)? {
            Some(size) if !(1..=limit).contains(&size) => {
                Err(self.invalid(format!("{} = {size}; expected 1 to {limit}", self.quote(key))))
            }
            size => Ok(size),
        }
    }

    pub fn require_size(&self, key: &str, limit: usize) -> Result<usize> {
        self.size(key, limit)?.ok_or_else(|| self.missing(key))
    }

    /// Returns a key's value, which must be finite and above zero even as an `f32`.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(value) if value < 0.0 || !(value as f32).is_normal() => {
                Err(self
                    .invalid(format!("{} = {value:?}; expected a number above 0", self.quote(key))))
            }
            value => Ok(value),
        }
    }

    /// Returns the ids under a key that holds one token id or a list of them.
    pub fn token_ids(&self, key: &str) -> Result<Vec<u32>> {
        match self.values.get(key) {
            Some(Value::Array(_)) => self.require(key),
            _ => Ok(self.get(key)?.into_iter().collect()),
        }
    }

    /// Returns the object under `key`, if there is one.
    pub fn nested(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.map(|values| self.part(&format!("{key}."), values)))
    }

    /// Returns the keys that start with `prefix`, without it.
    pub fn under(&self, prefix: &str) -> Self {
        let values = self
            .values
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone())));
        self.part(prefix, values.collect())
    }

    /// Returns a copy that has the keys of the object `defaults` wherever the file leaves them out.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut values = defaults.as_object().cloned().unwrap_or_default();
        values.extend(self.values.clone());
        self.part("", values)
    }

    /// Returns a copy that lacks `keys`.
    pub fn without(&self, keys: &[&str]) -> Self {
        let mut values = self.values.clone();
        values.retain(|key, _| !keys.contains(&key.as_str()));
        self.part("", values)
    }

    fn part(&self, prefix: &str, values: Map<String, Value>) -> Self {
        Self { place: self.place.clone(), prefix: format!("{}{prefix}", self.prefix), values }
    }

    /// Refuses a setting that is present with any value but the one we implement.
    pub fn expect<'a, T>(&'a self, key: &str, implemented: T) -> Result<()>
    where
        T: Deserialize<'a> + PartialEq + Display,
    {
        match self.get::<T>(key)? {
            Some(value) if value != implemented => {
                Err(self.unsupported(key, &[&implemented.to_string()]))
            }
            _ => Ok(()),
        }
    }

    /// Refuses any key but those in `known`. One that ends in a dot stands for all keys under it.
    pub fn refuse_others(&self, known: &[&str]) -> Result<()> {
        let is_known = |key: &str| {
            known
                .iter()
                .any(|&known| key == known || known.ends_with('.') && key.starts_with(known))
        };
        match self.values.iter().find(|(key, value)| !value.is_null() && !is_known(key)) {
            Some((key, _)) => Err(self.unsupported(key, &[])),
            None => Ok(()),
        }
    }

    pub fn missing(&self, key: &str) -> Error {
        self.invalid(format!("{} is missing", self.quote(key)))
    }

    fn quote(&self, key: &str) -> String {
        format!("`{}{}`", self.prefix, excerpt(key))
    }

    pub fn invalid(&self, problem: impl Display) -> Error {
        Error::invalid(&self.place, problem)
    }

    /// Refuses the value that `key` has.
    pub fn unsupported(&self, key: &str, known: &[&str]) -> Error {
        let value = self.values.get(key).unwrap_or(&Value::Null).to_string();
        Error::unsupported(&self.place, format!("{} = {}", self.quote(key), excerpt(&value)), known)
    }
}
