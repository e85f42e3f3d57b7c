//! Elementwise functions, with broadcasting.

use strata_core::{Binary, DType, Dim, Op, Spec, Tensor, Unary, reference};

use super::emitter::partition;
use super::{Array, Data, Elem, Emitter, MAX_EXACT, Scalar, product, small};
use crate::formats::onnx::{Imported, refuse, require};

/// Defines shorthand for [`Emitter::binary`].
macro_rules! shorthand {
    ($($name:ident: $op:ident),*) => {$(
        pub fn $name(&self, a: impl Into<Array>, b: impl Into<Array>) -> Imported<Array> {
            self.binary(Binary::$op, a, b)
        }
    )*};
}

impl Emitter {
    shorthand!(add: Add, sub: Sub, mul: Mul, div: Div, max: Maximum, min: Minimum, less: Less);

    pub fn unary(&self, op: Unary, x: impl Into<Array>) -> Imported<Array> {
        let x = x.into();
        self.elementwise(Op::Unary(op), x.elem, &[x])
    }

    /// The result is a float if either input is one, and after any division.
    pub fn binary(&self, op: Binary, a: impl Into<Array>, b: impl Into<Array>) -> Imported<Array> {
        let inputs = [a.into(), b.into()];
        let elem = match op {
            Binary::Less | Binary::Equal => Elem::Bool,
            _ if op == Binary::Div || inputs[1].elem == Elem::Float => Elem::Float,
            _ => inputs[0].elem,
        };
        // Leaving these out keeps ids as they are, and lets a weight keep its type.
        match (op, inputs[1].number().filter(|_| inputs[1].rank() <= inputs[0].rank())) {
            (Binary::Add | Binary::Sub, Some(0.0)) | (Binary::Mul, Some(1.0)) => {
                Ok(inputs[0].clone().typed(elem))
            }
            _ => self.elementwise(Op::Binary(op), elem, &inputs),
        }
    }

    pub fn select(
        &self,
        condition: impl Into<Array>,
        a: impl Into<Array>,
        b: impl Into<Array>,
    ) -> Imported<Array> {
        let inputs = [condition.into(), a.into(), b.into()];
        self.elementwise(Op::Where, inputs[1].elem, &inputs)
    }

    pub fn not(&self, x: impl Into<Array>) -> Imported<Array> {
        Ok(self.sub(1, x)?.typed(Elem::Bool))
    }

    pub fn neg(&self, x: impl Into<Array>) -> Imported<Array> {
        let x = x.into();
        if x.elem == Elem::Float {
            self.unary(Unary::Neg, x)
        } else {
            Ok(self.sub(0, &x)?.typed(x.elem))
        }
    }

    pub fn ceil(&self, x: impl Into<Array>) -> Imported<Array> {
        self.neg(self.unary(Unary::Floor, self.neg(x)?)?)
    }

    pub fn clamp(
        &self,
        x: impl Into<Array>,
        low: impl Into<Array>,
        high: impl Into<Array>,
    ) -> Imported<Array> {
        self.min(self.max(x, low)?, high)
    }

    /// Divides whole numbers, rounding towards zero.
    pub fn quotient(&self, a: &Array, b: &Array) -> Imported<Array> {
        let inputs = [a.clone(), b.clone()];
        if let Some(known) = self.each_known(a.elem, &inputs, |x| x[0].quotient(x[1]))? {
            return Ok(known);
        }
        // A GPU's division is not exact, so its result is corrected by the remainder.
        let [above, below] = [self.unary(Unary::Abs, a)?, self.unary(Unary::Abs, b)?];
        let nearest = self.unary(Unary::Round, self.div(&above, &below)?)?;
        let size = self.sub(&nearest, self.less(&above, self.mul(&nearest, &below)?)?)?;
        Ok(self.select(self.less(self.mul(a, b)?, 0)?, self.neg(&size)?, &size)?.typed(a.elem))
    }

    /// Converts to another type as C does. Floats are not rounded to 16 bits.
    pub fn cast(&self, x: &Array, to: Elem) -> Imported<Array> {
        let is_whole = x.items().is_some_and(|items| items.iter().all(|x| x.size().is_some()));
        let x = match (x.elem, to) {
            _ if x.elem == to => return Ok(x.clone()),
            (_, Elem::Float) | (Elem::Bool, _) => return Ok(x.clone().typed(to)),
            (_, Elem::Bool) => return self.not(self.binary(Binary::Equal, x, 0)?),
            (Elem::Float, Elem::Int { bits: 4, .. }) => {
                return refuse("a cast of floats to 4 bits is not supported");
            }
            (Elem::Float, _) if !is_whole => {
                self.select(self.less(x, 0)?, self.ceil(x)?, self.unary(Unary::Floor, x)?)?
            }
            _ => x.clone(),
        };
        let fits =
            (x.elem.range().zip(to.range())).is_some_and(|(a, b)| b[0] <= a[0] && a[1] <= b[1]);
        if fits { Ok(x.typed(to)) } else { self.wrapped(x.typed(to)) }
    }

    /// Brings whole numbers into the range of their type, if that is one of 16 bits or fewer.
    pub fn wrapped(&self, x: Array) -> Imported<Array> {
        let Some([lowest, highest]) = x.elem.range() else { return Ok(x) };
        let count = highest - lowest + 1.0;
        let turns = self.unary(Unary::Floor, self.mul(self.sub(&x, lowest)?, count.recip())?)?;
        Ok(self.sub(&x, self.mul(turns, count)?)?.typed(x.elem))
    }

    /// Returns the shape that several broadcast to. Two sizes that are not both numbers are taken to
    /// be equal, which a plan then checks.
    pub fn broadcast(&self, shapes: &[&[Dim]]) -> Imported<Vec<Dim>> {
        let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
        let mut result = vec![Dim::Fixed(1); rank];
        for shape in shapes {
            for (dim, other) in result.iter_mut().rev().zip(shape.iter().rev()) {
                match (dim.fixed(), other.fixed()) {
                    (_, Some(1)) => {}
                    (Some(1), _) | (None, Some(_)) => *dim = other.clone(),
                    (Some(a), Some(b)) if a != b => {
                        return refuse(format_args!("lengths of {a} and {b} do not broadcast"));
                    }
                    _ => {}
                }
            }
        }
        Ok(result)
    }

    /// Returns `x` with the rank of `shape`, and each axis as long as there or of length 1.
    pub fn conformed(&self, x: &Array, shape: &[Dim]) -> Imported<Array> {
        let added = shape.len().checked_sub(x.rank()).ok_or("an input has too many axes")?;
        let own = std::iter::repeat_n(&Dim::Fixed(1), added).chain(&x.shape);
        let dims = own.zip(shape).map(|(own, dim)| if *own == Dim::Fixed(1) { own } else { dim });
        self.expand(x, dims.cloned().collect())
    }

    /// Computes a result at once, if the inputs are known and `compute` has each element.
    fn each_known(
        &self,
        elem: Elem,
        inputs: &[Array],
        compute: impl Fn(&[&Scalar]) -> Option<Scalar>,
    ) -> Imported<Option<Array>> {
        let shape = self.broadcast(&Vec::from_iter(inputs.iter().map(|x| &x.shape[..])))?;
        let Some(lens) = small(&shape).filter(|_| inputs.iter().all(|x| x.items().is_some()))
        else {
            return Ok(None);
        };
        let inputs: Vec<_> =
            inputs.iter().map(|x| self.expand(x, shape.clone())).collect::<Imported<_>>()?;
        let item = |index: usize| {
            compute(&inputs.iter().map(|x| x.items()?.get(index)).collect::<Option<Vec<_>>>()?)
        };
        let items: Option<_> = (0..lens.iter().product()).map(item).collect();
        Ok(items.map(|items| Array::known(elem, &lens, items)))
    }

    fn elementwise(&self, op: Op, elem: Elem, inputs: &[Array]) -> Imported<Array> {
        let is_integer = inputs.iter().all(|x| x.elem != Elem::Float) && elem != Elem::Float;
        if let Some(known) = self.each_known(elem, inputs, |x| compute(&op, is_integer, x))? {
            return Ok(known);
        }
        if is_integer && matches!(op, Op::Binary(Binary::Add | Binary::Sub | Binary::Mul)) {
            let mut known = inputs.iter().filter_map(Array::items).flatten();
            let is_large = known.any(|x| x.number().is_some_and(|x| x.abs() > MAX_EXACT as f32));
            require(!is_large, format_args!("it computes with integers beyond {MAX_EXACT}"))?;
        }
        let shape = self.broadcast(&Vec::from_iter(inputs.iter().map(|x| &x.shape[..])))?;
        let inputs: Vec<_> =
            inputs.iter().map(|x| self.conformed(x, &shape)).collect::<Imported<_>>()?;

        // The newest whole input keeps its order and its shape, so that the op can be fused with it.
        let whole = inputs.iter().filter(|x| x.shape == shape).filter_map(|x| match &x.data {
            Data::Stored { value, order } => Some((!self.is_constant(*value), *value, order)),
            Data::Known(_) => None,
        });
        let lead = whole.max();
        let order = lead.map_or_else(|| (0..shape.len()).collect(), |(.., order)| order.clone());
        let dims = Vec::from_iter(order.iter().map(|&axis| shape[axis].clone()));
        let shapes_within = |target: &[Dim]| -> Option<Vec<_>> {
            inputs.iter().map(|x| operand_shape(&x.dims(&order), &dims, target)).collect()
        };
        let kept = lead.and_then(|(_, value, _)| shapes_within(&self.shape_of(value).ok()?));
        let long = Vec::from_iter(dims.iter().filter(|dim| **dim != Dim::Fixed(1)).cloned());
        let shapes = kept.or_else(|| shapes_within(&long)).ok_or("the shapes do not broadcast")?;
        let values = inputs.iter().zip(shapes).map(|(x, own)| self.arranged(x, &order, own));
        let value = self.emit(op, &values.collect::<Imported<Vec<_>>>()?)?;
        Ok(Array::in_order(elem, order, shape, value))
    }
}

/// Returns the shape in which an operand of `own` broadcasts to a result of `dims`, if that result
/// is reshaped to `target`.
fn operand_shape(own: &[Dim], dims: &[Dim], target: &[Dim]) -> Option<Vec<Dim>> {
    if own == dims {
        return Some(target.to_vec());
    }
    let mut shape = Vec::new();
    let mut start = 0;
    if own.iter().any(|dim| *dim != Dim::Fixed(1)) {
        for (count, whole) in partition(dims, target)?.into_iter().zip(target) {
            let len = product(&own[start..start + count]).ok()?;
            let is_one = len == Dim::Fixed(1);
            if !is_one && len != *whole {
                return None;
            }
            shape.extend((!is_one || !shape.is_empty()).then_some(len));
            start += count;
        }
    }
    Some(shape)
}

/// Computes one element from known ones, if their values settle it.
fn compute(op: &Op, is_integer: bool, inputs: &[&Scalar]) -> Option<Scalar> {
    let has_size = inputs.iter().any(|x| matches!(x, Scalar::Size(_)));
    match (op, inputs) {
        (Op::Where, [condition, a, b]) => {
            Some(if condition.number()? != 0.0 { a } else { b }).map(|&x| x.clone())
        }
        (Op::Binary(op), [a, b]) if is_integer || has_size => a.combine(*op, b),
        (Op::Unary(Unary::Floor | Unary::Round), [x @ (Scalar::Int(_) | Scalar::Size(_))]) => {
            Some((*x).clone())
        }
        (Op::Unary(Unary::Abs), [x]) if is_integer => {
            x.combine(Binary::Maximum, &Scalar::Int(0).combine(Binary::Sub, x)?)
        }
        _ => {
            let numbers: Vec<_> =
                inputs.iter().map(|x| x.number().map(Tensor::scalar)).collect::<Option<_>>()?;
            let spec = Spec { dtype: DType::F32, shape: Vec::new() };
            let result = reference::evaluate(op, &Vec::from_iter(&numbers), &spec).ok()?;
            Some(Scalar::Float(result.to_f32()[0]))
        }
    }
}
