//! Reads a model's settings by one call for both formats.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::Value;

use super::limits::{MAX_CONTEXT, MAX_LAYERS, MAX_SIZE};
use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

/// The names of one setting in config.json and in GGUF. The GGUF name is without the architecture
/// before it. In a format that has no name for it, the setting reads as absent.
#[derive(Clone, Copy)]
pub(crate) struct ConfigKey {
    json: Option<&'static str>,
    gguf: Option<&'static str>,
}

/// Returns the key of a setting that both formats have.
pub(crate) const fn key(json: &'static str, gguf: &'static str) -> ConfigKey {
    ConfigKey { json: Some(json), gguf: Some(gguf) }
}

/// Returns the key of a setting that only config.json has.
pub(crate) const fn json_key(name: &'static str) -> ConfigKey {
    ConfigKey { json: Some(name), gguf: None }
}

/// Returns the key of a setting that only GGUF has.
pub(crate) const fn gguf_key(name: &'static str) -> ConfigKey {
    ConfigKey { json: None, gguf: Some(name) }
}

/// A model's settings, from config.json or from a GGUF.
///
/// A value of the wrong type is an error that names the file and the key. Every key of a GGUF
/// describes the computation, so this notes which ones the family reads, and the rest are refused.
#[derive(Clone)]
pub(crate) struct ModelConfig<'a> {
    /// The `model_type` or the GGUF architecture.
    pub architecture: String,
    pub hidden_size: usize,
    pub num_layers: usize,
    /// The rows of the embedding.
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub context_length: usize,
    pub(super) keys: Metadata,
    /// The tensors of a GGUF, in which some settings show only by a tensor being there.
    pub(super) gguf_weights: Option<&'a Weights>,
    read_keys: Rc<RefCell<Vec<&'static str>>>,
}

impl<'a> ModelConfig<'a> {
    pub fn from_json(model_type: &str, config: &Metadata) -> Result<Self> {
        let config = with_usual_names(config);
        Ok(Self {
            architecture: model_type.to_owned(),
            num_layers: config.require_size("num_hidden_layers", MAX_LAYERS)?,
            hidden_size: config.require_size("hidden_size", MAX_SIZE)?,
            vocab_size: config.require_size("vocab_size", MAX_SIZE)?,
            context_length: config.require_size("max_position_embeddings", MAX_CONTEXT)?,
            keys: config,
            gguf_weights: None,
            read_keys: Rc::default(),
        })
    }

    /// Returns the settings for `keys`, the result of [`super::gguf_keys::settings`].
    pub fn from_gguf(architecture: &str, keys: Metadata, weights: &'a Weights) -> Result<Self> {
        let embedding = weights.tensors.get("token_embd.weight");
        let read_keys = vec!["block_count", "context_length", "embedding_length", "vocab_size"];
        Ok(Self {
            architecture: architecture.to_owned(),
            num_layers: keys.require_size("block_count", MAX_LAYERS)?,
            hidden_size: keys.require_size("embedding_length", MAX_SIZE)?,
            vocab_size: embedding.map_or(0, |table| table.spec().rows()),
            context_length: keys.require_size("context_length", MAX_CONTEXT)?,
            keys,
            gguf_weights: Some(weights),
            read_keys: Rc::new(RefCell::new(read_keys)),
        })
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf_weights.is_some()
    }

    /// Fills in the keys of the object `defaults` where a config.json leaves them out. Each class
    /// of transformers has defaults of its own. A key that is null stays null.
    pub fn set_json_defaults(&mut self, defaults: Value) {
        if !self.is_gguf() {
            self.keys = self.keys.with_defaults(defaults);
        }
    }

    /// Fills in the keys of the object `defaults` where a GGUF leaves them out.
    pub fn set_gguf_defaults(&mut self, defaults: Value) {
        if self.is_gguf() {
            self.keys = self.keys.with_defaults(defaults);
        }
    }

    /// Returns the settings with other values for the keys of the object `json` or `gguf`, such as
    /// those of one kind of layer. Keys that are read from the result count as read from the file.
    pub fn with(&self, json: Value, gguf: Value) -> Self {
        let mut changed = self.clone();
        if let Value::Object(values) = if self.is_gguf() { gguf } else { json } {
            changed.keys.values.extend(values);
        }
        changed
    }

    /// Returns whether the file has the key, even if it is null.
    pub fn has(&self, key: ConfigKey) -> bool {
        self.read(key).is_some_and(|name| self.keys.values.contains_key(name))
    }

    /// Returns the first of a setting's `names` that the file has, or else the last.
    pub fn first_present(&self, names: &[&'static str]) -> &'static str {
        let present = names.iter().find(|name| self.keys.values.contains_key(**name));
        present.or(names.last()).copied().unwrap_or_default()
    }

    /// Returns the value, or `None` if the key is absent or null.
    pub fn get<'s, T: Deserialize<'s>>(&'s self, key: ConfigKey) -> Result<Option<T>> {
        self.read(key).map_or(Ok(None), |name| self.keys.get(name))
    }

    /// Returns the value of a key that must be there.
    pub fn require<'s, T: Deserialize<'s>>(&'s self, key: ConfigKey) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    /// Returns a boolean that is false where the key is absent.
    pub fn flag(&self, key: ConfigKey) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Returns a count, which must be from 1 to `limit`.
    pub fn size(&self, key: ConfigKey, limit: usize) -> Result<Option<usize>> {
        self.read(key).map_or(Ok(None), |name| self.keys.size(name, limit))
    }

    /// Returns a count that must be there, and be from 1 to `limit`.
    pub fn require_size(&self, key: ConfigKey, limit: usize) -> Result<usize> {
        self.size(key, limit)?.ok_or_else(|| self.missing(key))
    }

    /// Returns a number, which must be above zero and finite.
    pub fn positive(&self, key: ConfigKey) -> Result<Option<f32>> {
        let value = self.read(key).map_or(Ok(None), |name| self.keys.positive(name))?;
        Ok(value.map(|value| value as f32))
    }

    /// Returns the ids under a key that holds one token id or a list of them.
    pub fn token_ids(&self, key: ConfigKey) -> Result<Vec<u32>> {
        self.read(key).map_or(Ok(Vec::new()), |name| self.keys.token_ids(name))
    }

    /// Refuses a setting that is present with any value but the one that is implemented.
    pub fn expect<'s, T>(&'s self, key: ConfigKey, implemented: T) -> Result<()>
    where
        T: Deserialize<'s> + PartialEq + Display,
    {
        self.read(key).map_or(Ok(()), |name| self.keys.expect(name, implemented))
    }

    /// Accepts GGUF keys that have no effect on this model. A name that ends in a dot stands for
    /// all keys under it.
    pub fn ignore_gguf_keys(&self, names: &[&'static str]) {
        self.read_keys.borrow_mut().extend(names);
    }

    /// Returns whether this is a GGUF that has a tensor of this full name.
    pub fn gguf_has_tensor(&self, name: &str) -> bool {
        self.gguf_weights.is_some_and(|weights| weights.contains(name))
    }

    /// Refuses a GGUF that has a key which was neither read nor ignored. A config.json has many
    /// keys for training and for tools, so there a family checks those that matter.
    pub fn refuse_unread_keys(&self) -> Result<()> {
        if self.is_gguf() { self.keys.refuse_others(&self.read_keys.borrow()) } else { Ok(()) }
    }

    /// Returns the key's name for a message: in this format, or else in the other.
    pub fn name(&self, key: ConfigKey) -> &'static str {
        self.read(key).or(key.json).or(key.gguf).unwrap_or_default()
    }

    /// Returns the path of the file, for a message.
    pub fn place(&self) -> &str {
        &self.keys.place
    }

    /// Returns the error for a key that is absent.
    pub fn missing(&self, key: ConfigKey) -> Error {
        self.keys.missing(self.name(key))
    }

    /// Returns the error for a key whose value is not implemented. `known` lists those that are.
    pub fn unsupported(&self, key: ConfigKey, known: &[&str]) -> Error {
        self.keys.unsupported(self.name(key), known)
    }

    /// Returns the error for settings that contradict each other.
    pub fn invalid(&self, problem: impl Display) -> Error {
        self.keys.invalid(problem)
    }

    /// Returns the key's name in this format, and notes that it was read.
    fn read(&self, key: ConfigKey) -> Option<&'static str> {
        let name = if self.is_gguf() { key.gguf } else { key.json };
        self.read_keys.borrow_mut().extend(name);
        name
    }
}

/// Adds the sizes that GPT-2 has under other names, and that Nemotron-H may leave to a list.
fn with_usual_names(config: &Metadata) -> Metadata {
    let names = [
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ];
    let given =
        |(usual, own): (&str, &str)| Some((usual.to_owned(), config.values.get(own)?.clone()));
    let mut sizes = serde_json::Map::from_iter(names.into_iter().filter_map(given));
    if let Some(Value::Array(layers)) = config.values.get("layers_block_type") {
        sizes.insert("num_hidden_layers".into(), layers.len().into());
    }
    config.with_defaults(sizes.into())
}
