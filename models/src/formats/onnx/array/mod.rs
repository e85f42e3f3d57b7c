//! The values of an ONNX graph while it is imported, and the few functions that all ops are made of.
//!
//! An [`Array`] is either known, or a value of the graph. Known arrays are small, and their elements
//! may be sizes, so the arithmetic of shapes leaves nothing in the graph.
//!
//! A value of the graph is stored with its axes in any order, and in any shape that has the same
//! elements. Reshapes and transposes only change that bookkeeping, and a copy is made once an op
//! needs a particular order. So images stay channels-last from one convolution to the next, and the
//! heads of attention stay where their projections put them.
//!
//! [`emitter`] adds nodes to the graph. [`layout`], [`elementwise`] and [`products`] have the
//! functions.

mod elementwise;
mod emitter;
mod layout;
mod products;
mod scalar;

use std::rc::Rc;

use strata_core::{Dim, SizeExpr, Value};

use super::{Imported, Refusal, refuse, require};
pub(super) use emitter::Emitter;
pub(super) use scalar::{Elem, Scalar};

/// The most elements in a known array.
pub(super) const MAX_KNOWN: usize = 256;
/// The most axes of an array. Neighbouring ones are merged, so the graph's own limit is seldom met.
pub(super) const MAX_RANK: usize = 12;
/// Integers are computed as floats, which are exact up to this size.
pub(super) const MAX_EXACT: u64 = 1 << 24;

/// A value of an ONNX graph.
#[derive(Clone)]
pub(super) struct Array {
    pub elem: Elem,
    pub shape: Vec<Dim>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    /// The elements in row-major order.
    Known(Rc<[Scalar]>),
    /// Floats or ids. `order` has the array's axes as they are stored, outermost first.
    Stored { value: Value, order: Vec<usize> },
}

impl Array {
    pub fn known(elem: Elem, shape: &[usize], items: Vec<Scalar>) -> Self {
        let shape = shape.iter().map(|&len| len.into()).collect();
        Self { elem, shape, data: Data::Known(items.into()) }
    }

    /// Returns a list of sizes as an array of integers.
    pub fn of_sizes(sizes: &[Dim]) -> Self {
        let items = sizes.iter().map(|dim| SizeExpr::from(dim).into()).collect();
        Self::known(Elem::INT64, &[sizes.len()], items)
    }

    /// Returns the array that a value holds in row-major order.
    pub fn new(elem: Elem, shape: Vec<Dim>, value: Value) -> Self {
        Self::in_order(elem, (0..shape.len()).collect(), shape, value)
    }

    /// Returns the array that a value holds with its axes in `order`.
    pub fn in_order(elem: Elem, order: Vec<usize>, shape: Vec<Dim>, value: Value) -> Self {
        Self { elem, shape, data: Data::Stored { value, order } }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Returns the same elements as another type, which must be able to hold them.
    pub fn typed(self, elem: Elem) -> Self {
        Self { elem, ..self }
    }

    /// Returns the length of an axis that must be a number.
    pub fn fixed(&self, axis: usize) -> Imported<usize> {
        let dim = self.shape.get(axis).ok_or("an input has too few axes")?;
        dim.fixed().ok_or_else(|| Refusal(format!("axis {axis} must be a number, not {dim}")))
    }

    /// Returns the elements, if they are known.
    pub fn items(&self) -> Option<&[Scalar]> {
        if let Data::Known(items) = &self.data { Some(items) } else { None }
    }

    /// Returns the only element, if it is a known number.
    pub fn number(&self) -> Option<f32> {
        if let [item] = self.items()? { item.number() } else { None }
    }

    /// Returns the elements as numbers. `what` names the input, which must be known.
    pub fn numbers(&self, what: &str) -> Imported<Vec<f32>> {
        self.each(what, Scalar::number)
    }

    /// Returns the elements as whole numbers or sizes.
    pub fn sizes(&self, what: &str) -> Imported<Vec<SizeExpr>> {
        self.each(what, Scalar::size)
    }

    /// Returns the only element as a whole number.
    pub fn integer(&self, what: &str) -> Imported<i64> {
        match self.each(what, |item| item.size()?.constant())?[..] {
            [integer] => Ok(integer),
            _ => refuse(format_args!("`{what}` must be one number")),
        }
    }

    fn each<T>(&self, what: &str, read: impl Fn(&Scalar) -> Option<T>) -> Imported<Vec<T>> {
        let unknown = || Refusal(format!("`{what}` must be known when the model is loaded"));
        self.items().and_then(|items| items.iter().map(read).collect()).ok_or_else(unknown)
    }

    /// Returns the axes as they are stored.
    fn order(&self) -> Vec<usize> {
        match &self.data {
            Data::Known(_) => (0..self.rank()).collect(),
            Data::Stored { order, .. } => order.clone(),
        }
    }

    /// Returns the lengths of some axes.
    fn dims(&self, axes: &[usize]) -> Vec<Dim> {
        axes.iter().map(|&axis| self.shape[axis].clone()).collect()
    }

    /// Returns the known array of `shape` that has, at each index, the element of this one at
    /// `source(index)`. There is none if this one is not known, or the result would be large.
    fn remap(&self, shape: &[Dim], source: impl Fn(&[usize]) -> Vec<usize>) -> Option<Self> {
        let items = self.items()?;
        let own = small(&self.shape)?;
        let item = |index: Vec<usize>| {
            let flat = own.iter().zip(source(&index)).fold(0, |flat, (len, at)| flat * len + at);
            items.get(flat).cloned()
        };
        let shape = small(shape)?;
        Some(Self::known(self.elem, &shape, indices(&shape).map(item).collect::<Option<_>>()?))
    }
}

impl From<&Self> for Array {
    fn from(array: &Self) -> Self {
        array.clone()
    }
}

impl From<f32> for Array {
    fn from(number: f32) -> Self {
        Self::known(Elem::Float, &[], vec![Scalar::Float(number)])
    }
}

impl From<i64> for Array {
    fn from(number: i64) -> Self {
        Self::known(Elem::INT64, &[], vec![Scalar::Int(number)])
    }
}

impl From<SizeExpr> for Array {
    fn from(size: SizeExpr) -> Self {
        Self::known(Elem::INT64, &[], vec![size.into()])
    }
}

impl From<&Dim> for Array {
    fn from(dim: &Dim) -> Self {
        SizeExpr::from(dim).into()
    }
}

/// Returns the number of elements in a shape.
pub(super) fn product(shape: &[Dim]) -> Imported<Dim> {
    Ok(SizeExpr::product(shape)?.try_into()?)
}

/// Returns sizes as a shape.
pub(super) fn to_dims(sizes: Vec<SizeExpr>) -> Imported<Vec<Dim>> {
    require(sizes.len() <= MAX_RANK, "the result has too many axes")?;
    Ok(sizes.into_iter().map(Dim::try_from).collect::<Result<_, _>>()?)
}

/// Returns a shape as numbers, if an array of it can be known.
fn small(shape: &[Dim]) -> Option<Vec<usize>> {
    let shape: Vec<_> = shape.iter().map(Dim::fixed).collect::<Option<_>>()?;
    let count = shape.iter().try_fold(1_usize, |count, &len| count.checked_mul(len.max(1)))?;
    (count <= MAX_KNOWN).then_some(shape)
}

/// Returns each index of a shape, in row-major order.
fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(|flat: usize| {
        let at = |axis: usize| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis];
        (0..shape.len()).map(at).collect()
    })
}
