//! Tensors on the host, and the storage behind them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::quant;
use crate::{DType, Error, Result, Spec};

/// Where the bytes of a [`Storage`] are kept, from the least RAM to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backing {
    /// They are in a mapped file, so the system can drop them from RAM and read them again.
    File,
    /// They are computed from other bytes, and stay in RAM once the host uses them in place.
    Converted,
    /// They are always in RAM.
    Ram,
}

/// Bytes that tensors share, such as a mapped file.
pub trait Storage: Send + Sync {
    fn bytes(&self) -> &[u8];

    /// Returns the length of [`Self::bytes`]. Storage that computes its bytes lazily overrides
    /// this.
    fn size(&self) -> usize {
        self.bytes().len()
    }

    /// Returns where the bytes are kept, for a memory plan to count them.
    fn backing(&self) -> Backing {
        Backing::Ram
    }

    /// Returns whether [`Self::bytes`] has to make and keep a copy, which [`Self::copy_to`] avoids.
    fn is_strided(&self) -> bool {
        false
    }

    /// Fills `out` with the bytes from `offset` on.
    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(self.part(offset..offset + out.len()));
    }

    /// Returns a range of [`Self::bytes`]. Storage that is in several pieces does so without
    /// joining them.
    fn part(&self, range: Range<usize>) -> &[u8] {
        &self.bytes()[range]
    }

    /// Returns a range that is read only once, so bytes that have to be computed are not kept.
    fn read(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        self.part(range).into()
    }

    /// Hints that `range` is about to be read, and its surroundings are not.
    fn prefetch(&self, _range: Range<usize>) {}

    /// Hints that `range` need not stay in RAM. It stays readable.
    fn release(&self, _range: Range<usize>) {}
}

impl<T: bytemuck::Pod + Send + Sync> Storage for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// An immutable array on the host. Clones share their bytes, which may be unaligned.
#[derive(Clone)]
pub struct Tensor {
    spec: Spec,
    storage: Arc<dyn Storage>,
    offset: usize,
}

impl Tensor {
    /// Returns the tensor that starts `offset` bytes into `storage`.
    pub fn view(spec: Spec, storage: Arc<dyn Storage>, offset: usize) -> Result<Self> {
        let spec = Spec::new(spec.dtype, spec.shape)?;
        let available = storage.size().saturating_sub(offset);
        if spec.bytes() > available {
            return Err(wrong_size(&spec, available));
        }
        Ok(Self { spec, storage, offset })
    }

    /// Returns the tensor whose bytes are exactly those of `data`.
    pub fn new(dtype: DType, shape: &[usize], data: impl Storage + 'static) -> Result<Self> {
        let spec = Spec::new(dtype, shape.to_vec())?;
        if spec.bytes() != data.size() {
            return Err(wrong_size(&spec, data.size()));
        }
        Ok(Self { spec, storage: Arc::new(data), offset: 0 })
    }

    pub fn from_f32(shape: &[usize], values: Vec<f32>) -> Result<Self> {
        Self::new(DType::F32, shape, values)
    }

    pub fn from_u32(shape: &[usize], values: Vec<u32>) -> Result<Self> {
        Self::new(DType::U32, shape, values)
    }

    pub fn scalar(value: f32) -> Self {
        let spec = Spec { dtype: DType::F32, shape: Vec::new() };
        Self { spec, storage: Arc::new(vec![value]), offset: 0 }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.spec.shape
    }

    pub fn bytes(&self) -> &[u8] {
        self.storage.part(self.range())
    }

    /// Returns a range of [`Self::bytes`]. Within one expert of a stack, this never copies the
    /// others.
    pub fn part(&self, range: Range<usize>) -> &[u8] {
        assert!(range.end <= self.spec.bytes(), "bytes {range:?} are not within {}", self.spec);
        self.storage.part(self.offset + range.start..self.offset + range.end)
    }

    /// See [`Storage::read`].
    pub fn read(&self) -> Cow<'_, [u8]> {
        self.storage.read(self.range())
    }

    /// See [`Storage::prefetch`].
    pub fn prefetch(&self) {
        self.storage.prefetch(self.range());
    }

    /// See [`Storage::backing`].
    pub fn backing(&self) -> Backing {
        self.storage.backing()
    }

    pub(crate) fn is_strided(&self) -> bool {
        self.storage.is_strided()
    }

    /// Fills `out` with the bytes from `offset` on.
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) {
        self.storage.copy_to(self.offset + offset, out);
    }

    /// See [`Storage::release`].
    pub fn release(&self) {
        self.storage.release(self.range());
    }

    /// Returns the same bytes in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let spec = Spec::new(self.dtype(), shape.to_vec())?;
        if spec.elements() != self.spec.elements() {
            return Err(Error::Input(format!("cannot reshape {} to {shape:?}", self.spec)));
        }
        Ok(Self { spec, ..self.clone() })
    }

    /// Returns a range of the first axis, without a copy.
    pub fn narrow(&self, range: Range<usize>) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        match shape.first_mut() {
            Some(len) if range.end <= *len => *len = range.len(),
            _ => return Err(Error::Input(format!("{} has no range {range:?}", self.spec))),
        }
        let skipped = range.start * self.spec.strides()[0];
        if !skipped.is_multiple_of(self.dtype().block_len()) {
            return Err(Error::Input(format!("{range:?} cuts a block of {}", self.spec)));
        }
        let offset = self.offset + self.dtype().bytes(skipped);
        Self::view(Spec { dtype: self.dtype(), shape }, self.storage.clone(), offset)
    }

    /// Returns every element as a float, whatever the stored type.
    pub fn to_f32(&self) -> Vec<f32> {
        decode(self.dtype(), self.bytes())
    }

    pub fn to_u32(&self) -> Result<Vec<u32>> {
        if self.dtype() != DType::U32 {
            return Err(Error::Input(format!("{} does not hold ids", self.spec)));
        }
        Ok(bytemuck::pod_collect_to_vec(self.bytes()))
    }

    /// Returns a range of elements as floats. It must be whole blocks.
    pub(crate) fn decode(&self, range: Range<usize>) -> Vec<f32> {
        let dtype = self.dtype();
        decode(dtype, self.part(dtype.bytes(range.start)..dtype.bytes(range.end)))
    }

    /// Returns whether one tensor is a clone of the other.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
            && (self.offset, &self.spec) == (other.offset, &other.spec)
    }

    fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.spec.bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Tensor({})", self.spec)
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.spec(), self.bytes()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (spec, bytes) = <(Spec, Vec<u8>)>::deserialize(from)?;
        Self::new(spec.dtype, &spec.shape, bytes).map_err(de::Error::custom)
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    if dtype == DType::F32 {
        return bytemuck::pod_collect_to_vec(bytes);
    }
    let mut values = Vec::with_capacity(bytes.len() / dtype.block_bytes() * dtype.block_len());
    for block in bytes.chunks_exact(dtype.block_bytes()) {
        values.extend((0..dtype.block_len()).map(|i| quant::weight(dtype, block, i)));
    }
    values
}

fn wrong_size(spec: &Spec, found: usize) -> Error {
    Error::Input(format!("a tensor of {spec} needs {} bytes, found {found}", spec.bytes()))
}
