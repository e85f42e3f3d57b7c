//! The tensors of a model by name, whatever files they came from.

use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use strata_core::{Storage, Tensor};

use crate::error::{Error, Result, excerpt};
use crate::formats::lora::Adapter;
use crate::formats::mapped::WeightFiles;
use crate::formats::metadata::Metadata;
use crate::host_input::HostInput;

/// The kind of file that weights came from, which decides how tensors are named and laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WeightFormat {
    Safetensors,
    Gguf,
}

/// The tensors of a model by name, and the files that they are mapped from.
pub(crate) struct Weights {
    /// The file or folder, for messages.
    pub place: String,
    pub format: WeightFormat,
    pub files: WeightFiles,
    pub tensors: BTreeMap<String, Tensor>,
    /// The type of each tensor that is not floats. A graph may well have no use for it.
    pub unreadable: BTreeMap<String, String>,
    /// The tensors that [`Self::remove_if_copy`] took out.
    pub copies: Vec<String>,
    /// Whether [`Self::rename_all`] has changed a name.
    pub is_renamed: bool,
    /// The unreadable tensors that are bytes, until a family makes blocks of them.
    pub packed: BTreeMap<String, Packed>,
    /// The unreadable tensors that are 64-bit integers, which a family may take as settings.
    pub integers: BTreeMap<String, Packed>,
    /// The unreadable tensors that are 32-bit integers, in which quantized matrices are packed.
    pub words: BTreeMap<String, Packed>,
    /// The prefixes that [`Self::rename_all`] has replaced, and their replacements, in order.
    renamed: Vec<[String; 2]>,
    /// The keys that a GGUF has under its architecture's name.
    pub gguf_keys: Metadata,
    /// The LoRA adapters that change these weights.
    pub adapters: Vec<Adapter>,
    /// What a family took out of the tensors, to be looked up on the host.
    pub table: Option<Arc<dyn HostInput>>,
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

    /// Lets the bytes leave RAM. They stay readable.
    pub fn release(&self) {
        self.file.release(self.range.clone());
    }
}

impl Weights {
    pub fn new(place: &str, format: WeightFormat) -> Self {
        Self {
            place: place.to_owned(),
            format,
            files: WeightFiles::default(),
            tensors: BTreeMap::new(),
            unreadable: BTreeMap::new(),
            copies: Vec::new(),
            is_renamed: false,
            packed: BTreeMap::new(),
            integers: BTreeMap::new(),
            words: BTreeMap::new(),
            renamed: Vec::new(),
            gguf_keys: Metadata::default(),
            adapters: Vec::new(),
            table: None,
        }
    }

    /// Takes out the tensors whose names `is_taken` accepts.
    pub fn split_off(&mut self, is_taken: impl Fn(&str) -> bool) -> Self {
        let mut taken = Self { files: self.files.clone(), ..Self::new(&self.place, self.format) };
        (taken.tensors, self.tensors) =
            take(&mut self.tensors).into_iter().partition(|(name, _)| is_taken(name));
        (taken.unreadable, self.unreadable) =
            take(&mut self.unreadable).into_iter().partition(|(name, _)| is_taken(name));
        taken
    }

    /// Gives the tensors whose names start with `old` names that start with `new`.
    pub fn rename_all(&mut self, old: &str, new: &str) -> Result<()> {
        self.is_renamed |= self.tensors.keys().any(|name| name.starts_with(old));
        self.renamed.push([old, new].map(str::to_owned));
        let renamed =
            |name: String| name.strip_prefix(old).map(|x| [new, x].concat()).unwrap_or(name);
        self.unreadable =
            take(&mut self.unreadable).into_iter().map(|x| (renamed(x.0), x.1)).collect();
        self.integers = take(&mut self.integers).into_iter().map(|x| (renamed(x.0), x.1)).collect();
        take(&mut self.tensors).into_iter().try_for_each(|x| self.insert(&renamed(x.0), x.1))
    }

    /// Returns what [`Self::rename_all`] has made of a name in the file.
    pub fn current_name(&self, name: String) -> String {
        self.renamed.iter().fold(name, |name, [old, new]| {
            name.strip_prefix(old.as_str()).map(|rest| format!("{new}{rest}")).unwrap_or(name)
        })
    }

    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        self.refuse_if_unreadable(name)?;
        self.tensors.remove(name).ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub fn take_integers(&mut self, name: &str, len: usize) -> Result<Vec<u64>> {
        self.unreadable.remove(name);
        let found = self.integers.remove(name);
        let found = found.ok_or_else(|| self.invalid(name, "is missing, or is not I64"))?;
        self.check_shape(name, &found.shape, &[len])?;
        Ok(found.bytes().as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect())
    }

    pub fn insert(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        match self.tensors.insert(name.to_owned(), tensor) {
            Some(_) => Err(self.invalid(name, "appears twice")),
            None => Ok(()),
        }
    }

    /// Removes the tensor `name` if it equals `original`. Some files store a tied output head all
    /// the same, and the device should hold it once.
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
        self.unreadable.keys().try_for_each(|name| self.refuse_if_unreadable(name))
    }

    fn refuse_if_unreadable(&self, name: &str) -> Result<()> {
        self.unreadable.get(name).map_or(Ok(()), |dtype| {
            let what = format!("type {dtype} of tensor `{}`", excerpt(name));
            Err(Error::unsupported(&self.place, what, &["F32", "F16", "BF16", "F8_E4M3"]))
        })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Returns the tensor of that name, which must have this shape.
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

/// Returns the name of the scales that the matrix `NAME.weight` may have.
pub(crate) fn scale_name(matrix: &str) -> String {
    format!("{}scale", matrix.trim_end_matches("weight"))
}
