//! Functions of the builder that are made of several ops.

use crate::{Binary, Builder, Dim, Error, Reduce, Result, Unary, Value};

impl Builder {
    /// Adds a softmax along any axis.
    pub fn softmax_along(&self, x: Value, axis: usize) -> Result<Value> {
        let last = self.shape_with(x, axis)?.len() - 1;
        if axis == last {
            return self.softmax(x);
        }
        let mut axes = Vec::from_iter(0..=last);
        axes.swap(axis, last);
        self.transpose(self.softmax(self.transpose(x, &axes)?)?, &axes)
    }

    /// Adds the id of the first highest element along an axis, which keeps a length of 1.
    pub fn argmax(&self, x: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape_with(x, axis)?.split_off(axis);
        shape[1..].fill(Dim::Fixed(1));
        let places = self.reshape(self.to_float(self.iota(shape[0].clone())?)?, shape)?;
        let is_lower = self.binary(Binary::Less, x, self.reduce(Reduce::Max, x, axis)?)?;
        let ranks =
            self.select(is_lower, self.scalar(f32::MIN), self.unary(Unary::Neg, places)?)?;
        let first = self.reduce(Reduce::Max, ranks, axis)?;
        self.to_ids(self.unary(Unary::Abs, first)?)
    }

    /// Returns the shape of a value that must have `axis`.
    fn shape_with(&self, x: Value, axis: usize) -> Result<Vec<Dim>> {
        let ty = self.type_of(x)?;
        match axis < ty.shape.len() {
            true => Ok(ty.shape),
            false => Err(Error::Input(format!("{ty} has no axis {axis}"))),
        }
    }
}
