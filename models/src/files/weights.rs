//! The tensors of a model by name, whatever files they came from.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use strata_core::{Storage, Tensor};

use crate::error::{Error, Result, excerpt};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Safetensors,
    Gguf,
}

pub(crate) struct Weights {
    /// The file or folder, for messages.
    pub place: String,
    pub format: Format,
    pub tensors: BTreeMap<String, Tensor>,
    /// The type of each tensor that is not floats. A graph may well have no use for it.
    pub unreadable: BTreeMap<String, String>,
    /// The tensors that [`Self::remove_if_copy`] took out.
    pub copies: Vec<String>,
    /// The unreadable tensors that are bytes, until a family makes blocks of them.
    pub packed: BTreeMap<String, Packed>,
}

/// An array of bytes in a file.
#[derive(Clone)]
pub(crate) struct Packed {
    pub shape: Vec<usize>,
    pub file: Arc<dyn Storage>,
    pub range: Range<usize>,
}

impl Packed {
    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }
}

impl Weights {
    pub fn new(place: &str, format: Format) -> Self {
        let (tensors, unreadable, copies, packed) = Default::default();
        Self { place: place.to_owned(), format, tensors, unreadable, copies, packed }
    }

    pub fn insert(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        match self.tensors.insert(name.to_owned(), tensor) {
            Some(_) => Err(self.invalid(name, "appears twice")),
            None => Ok(()),
        }
    }

    /// Some files store a tied output head all the same, and the device should hold it once.
    pub fn remove_if_copy(&mut self, name: &str, original: &str) {
        let (Some(a), Some(b)) = (self.tensors.get(name), self.tensors.get(original)) else {
            return;
        };
        let is_copy = a.spec() == b.spec() && a.bytes() == b.bytes();
        a.release();
        b.release();
        if is_copy {
            self.tensors.remove(name);
            self.copies.push(name.into());
        }
    }

    pub fn refuse_unreadable(&self) -> Result<()> {
        self.unreadable.first_key_value().map_or(Ok(()), |(name, dtype)| {
            let what = format!("type {dtype} of tensor `{}`", excerpt(name));
            Err(Error::unsupported(&self.place, what, &["F32", "F16", "BF16"]))
        })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The tensor of that name, which must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.tensors.get(name).ok_or_else(|| self.invalid(name, "is missing"))?;
        self.check_shape(name, tensor.shape(), shape)?;
        Ok(tensor)
    }

    pub fn check_shape(&self, name: &str, found: &[usize], shape: &[usize]) -> Result<()> {
        if found != shape {
            let problem = format!("is {found:?}, but the model's settings call for {shape:?}");
            return Err(self.invalid(name, &problem));
        }
        Ok(())
    }

    pub fn invalid(&self, tensor: &str, problem: &str) -> Error {
        Error::invalid(&self.place, format!("tensor `{}` {problem}", excerpt(tensor)))
    }
}
