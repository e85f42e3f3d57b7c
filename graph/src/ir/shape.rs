//! Shapes and types, with named sizes and without.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{DType, Error, Result, SizeExpr};

/// The length of an axis: a number, a name that gets its number when a plan is made, or an
/// expression of such names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Dim {
    Fixed(usize),
    Named(#[serde(with = "crate::ir::serde_arc")] Arc<str>),
    /// Make one with `Dim::try_from`, which gives another variant where that says the same.
    Derived(Box<SizeExpr>),
}

impl Dim {
    pub fn fixed(&self) -> Option<usize> {
        match self {
            Self::Fixed(len) => Some(*len),
            Self::Named(_) | Self::Derived(_) => None,
        }
    }
}

impl From<usize> for Dim {
    fn from(len: usize) -> Self {
        Self::Fixed(len)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(len) => len.fmt(f),
            Self::Named(name) => name.fmt(f),
            Self::Derived(size) => size.fmt(f),
        }
    }
}

/// Makes a shape from numbers and names: `dims!["tokens", 768]`.
#[macro_export]
macro_rules! dims {
    ($($dim:expr),* $(,)?) => { ::std::vec![$($crate::Dim::from($dim)),*] };
}

/// A number for each named size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sizes(BTreeMap<String, usize>);

impl Sizes {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn with(mut self, name: &str, len: usize) -> Self {
        self.0.insert(name.into(), len);
        self
    }

    pub fn get(&self, name: &str) -> Option<usize> {
        self.0.get(name).copied()
    }

    pub(crate) fn of(&self, dim: &Dim) -> Result<usize> {
        match dim {
            Dim::Fixed(len) => Ok(*len),
            Dim::Named(name) => {
                self.get(name).ok_or_else(|| Error::Input(format!("size \"{name}\" is not given")))
            }
            Dim::Derived(size) => usize::try_from(size.at(self)?)
                .map_err(|_| Error::Input(format!("the size {size} is negative at {self}"))),
        }
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(name, len)| format!("{name} = {len}")).collect();
        f.pad(&pairs.join(", "))
    }
}

/// The element type and the shape of a graph's value. The shape may have named sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl Type {
    /// Replaces each named size with its number.
    pub fn resolve(&self, sizes: &Sizes) -> Result<Spec> {
        let shape: Result<Vec<_>> = self.shape.iter().map(|dim| sizes.of(dim)).collect();
        Spec::new(self.dtype, shape?)
    }
}

impl From<&Spec> for Type {
    fn from(spec: &Spec) -> Self {
        Self { dtype: spec.dtype, shape: spec.shape.iter().map(|&len| len.into()).collect() }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{} {}", self.dtype, bracketed(&self.shape)))
    }
}

/// A [`Type`] whose sizes are all known. Elements are in row-major order, and a row is a run
/// along the last axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spec {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Spec {
    /// The limit on elements: far above any real tensor, and low enough that no size in bytes
    /// overflows.
    pub const MAX_ELEMENTS: u64 = 1 << 40;

    /// Checks that the shape is not empty, not too large, and has rows of whole blocks.
    pub fn new(dtype: DType, shape: Vec<usize>) -> Result<Self> {
        let spec = Self { dtype, shape };
        let count = spec.shape.iter().try_fold(1_u64, |count, &len| count.checked_mul(len as u64));
        let fault = match count {
            Some(0) => "is empty".into(),
            Some(..=Self::MAX_ELEMENTS) if spec.row_len().is_multiple_of(dtype.block_len()) => {
                return Ok(spec);
            }
            Some(..=Self::MAX_ELEMENTS) => {
                format!("has rows that are not whole blocks of {}", dtype.block_len())
            }
            _ => "has more than 2^40 elements".into(),
        };
        Err(Error::Input(format!("a tensor of {spec} {fault}")))
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.dtype.bytes(self.elements())
    }

    pub fn row_len(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.elements() / self.row_len()
    }

    /// Returns how many elements apart the neighbours along each axis are.
    pub fn strides(&self) -> Vec<usize> {
        (0..self.shape.len()).map(|axis| self.shape[axis + 1..].iter().product()).collect()
    }

    /// Returns the shape as three axes: all before `axis`, `axis` itself, and all after it.
    pub fn around(&self, axis: usize) -> [usize; 3] {
        let (before, rest) = self.shape.split_at(axis);
        [before.iter().product(), rest[0], rest[1..].iter().product()]
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Type::from(self).fmt(f)
    }
}

pub(crate) fn bracketed(shape: &[Dim]) -> String {
    let dims: Vec<_> = shape.iter().map(Dim::to_string).collect();
    format!("[{}]", dims.join(", "))
}
